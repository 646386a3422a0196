//! The daemon's end of one operation.

use std::io::{self, PipeReader};

use bulkhead_protocol::guest::{
    Codec, Failure, FailureKind, Frame, FrameError, MAX_DATA_BYTES, Reply, Request, data_header,
};
use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use tokio::{
    io::{AsyncWriteExt, Interest},
    net::TcpStream,
};
use tokio_util::codec::Framed;

use crate::{
    failure::{Context, Result, invalid},
    kernel,
};

/// Each read, write and trip to another thread has its price, and frames may be small.
const BATCH_BYTES: usize = 2 * MAX_DATA_BYTES;

#[derive(Debug)]
pub struct Connection(Framed<TcpStream, Codec<Request>>);

impl Connection {
    pub fn new(stream: TcpStream) -> Self {
        Self(Framed::new(stream, Codec::default()))
    }

    pub async fn request(&mut self) -> Result<Request> {
        match self.frame().await? {
            Frame::Message(request) => Ok(request),
            Frame::Data(_) | Frame::End => Err(invalid("an operation must begin with a request")),
        }
    }

    /// The next bytes of an upload, or `None` at its proper end.
    pub async fn data(&mut self) -> Result<Option<Bytes>> {
        match self.frame().await? {
            Frame::Data(data) => Ok(Some(data)),
            Frame::End => Ok(None),
            Frame::Message(_) => Err(invalid("a request came in the middle of an upload")),
        }
    }

    /// The next frames of an upload, and whether they are its last.
    pub async fn batch(&mut self) -> Result<(Vec<Bytes>, bool)> {
        // The last batch has been dropped, so this takes its place, whose pages are mapped.
        let buffer = self.0.read_buffer_mut();
        buffer.reserve((BATCH_BYTES + MAX_DATA_BYTES).saturating_sub(buffer.len()));
        let (mut batch, mut bytes) = (Vec::new(), 0);
        loop {
            let Some(data) = self.data().await? else {
                return Ok((batch, true));
            };
            bytes += data.len() + size_of::<Bytes>();
            // What stays in the buffer has to be moved, so frames that are there come along.
            let has_another = self.0.read_buffer().len() > data.len() && bytes < 2 * BATCH_BYTES;
            batch.push(data);
            if bytes >= BATCH_BYTES && !has_another {
                return Ok((batch, false));
            }
        }
    }

    /// Queues a frame, so that neighbours leave in one packet.
    pub async fn queue(&mut self, frame: Frame<Reply>) -> Result<()> {
        self.0.feed(frame).await.map_err(broken)
    }

    /// Sends `bytes` that are waiting in a pipe.
    pub async fn drain(&mut self, pipe: &PipeReader, mut bytes: usize) -> Result<()> {
        self.flush().await?;
        let stream = self.0.get_mut();
        while bytes > 0 {
            let mut left = bytes.min(MAX_DATA_BYTES);
            bytes -= left;
            let header = data_header(left).map_err(broken)?;
            stream.write_all(&header).await.context("send")?;
            while left > 0 {
                let splice = || Ok(kernel::splice(pipe, &*stream, left)?);
                left -= (stream.async_io(Interest::WRITABLE, splice).await).context("send")?;
            }
        }
        Ok(())
    }

    pub async fn reply(&mut self, reply: Reply) -> Result<()> {
        self.queue(Frame::Message(reply)).await
    }

    /// Sends what is queued and waits for `event`, unless the caller hangs up first.
    pub async fn wait_for<T>(&mut self, event: impl Future<Output = T>) -> Result<T> {
        self.flush().await?;
        tokio::select! {
            biased;
            value = event => Ok(value),
            frame = self.frame() => frame.and(Err(invalid("the caller spoke out of turn"))),
        }
    }

    /// Sends the last frame, then waits for the caller to hang up. Closing on a caller who is
    /// still sending would reset the connection, and the answer could be lost.
    pub async fn finish(mut self, last: Frame<Reply>) {
        if self.queue(last).await.is_err() || self.flush().await.is_err() {
            return;
        }
        let mut stream = self.0.into_inner();
        if stream.shutdown().await.is_ok() {
            let _ = tokio::io::copy(&mut stream, &mut tokio::io::sink()).await;
        }
    }

    /// For an operation in which both sides speak at once.
    pub fn frames(&mut self) -> &mut Framed<TcpStream, Codec<Request>> {
        &mut self.0
    }

    pub async fn flush(&mut self) -> Result<()> {
        SinkExt::<Frame<Reply>>::flush(&mut self.0)
            .await
            .map_err(broken)
    }

    async fn frame(&mut self) -> Result<Frame<Request>> {
        let hung_up = || Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
        self.0.next().await.unwrap_or_else(hung_up).map_err(broken)
    }
}

fn broken(error: FrameError) -> Failure {
    let kind = match error {
        FrameError::Version(_) | FrameError::Kind(_) | FrameError::Message => {
            FailureKind::Unsupported
        }
        FrameError::TooLong(_) => FailureKind::Invalid,
        FrameError::Io(_) => FailureKind::Internal,
    };
    Failure::new(kind, error.to_string())
}
