//! Hashing, decompressing and reading a tar happen on a thread of their own.

use std::io::{self, Read};

use bytes::{Buf, Bytes};
use futures::{StreamExt, stream};
use tokio::{runtime::Handle, sync::mpsc, task::spawn_blocking};

use super::{Chunks, quoted};
use crate::{Error, Result};

const CHUNK_BYTES: usize = 256 * 1024;
const CHUNKS_IN_FLIGHT: usize = 4;

/// For such a thread only.
pub(super) struct Reader {
    chunks: stream::Fuse<Chunks>,
    rest: Bytes,
}

impl Reader {
    pub fn new(chunks: Chunks) -> Self {
        Self {
            chunks: chunks.fuse(),
            rest: Bytes::new(),
        }
    }
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.rest.is_empty() {
            match Handle::current().block_on(self.chunks.next()) {
                Some(chunk) => self.rest = chunk.map_err(io::Error::other)?,
                None => return Ok(0),
            }
        }
        let count = buffer.len().min(self.rest.len());
        self.rest.copy_to_slice(&mut buffer[..count]);
        Ok(count)
    }
}

pub(super) struct Output(mpsc::Sender<Bytes>);

impl Output {
    pub fn copy(&self, from: &mut impl Read) -> io::Result<()> {
        loop {
            let mut chunk = Vec::with_capacity(CHUNK_BYTES);
            if from.take(CHUNK_BYTES as u64).read_to_end(&mut chunk)? == 0 {
                return Ok(());
            }
            let sent = self.0.blocking_send(chunk.into());
            sent.map_err(|_| io::ErrorKind::BrokenPipe)?;
        }
    }
}

/// What `work` puts out, and then its error. Dropping the stream stops it.
pub(super) fn produce(
    what: String,
    work: impl FnOnce(Output) -> io::Result<()> + Send + 'static,
) -> Chunks {
    let (sender, mut receiver) = mpsc::channel(CHUNKS_IN_FLIGHT);
    let done = spawn_blocking(move || work(Output(sender)).map_err(|error| blame(&what, error)));
    let end = stream::once(done)
        .filter_map(|done| async { done.map_err(Error::internal).flatten().err().map(Err) });
    let chunks = stream::poll_fn(move |context| receiver.poll_recv(context));
    chunks.map(Ok).chain(end).boxed()
}

pub(super) async fn run<T: Send + 'static>(
    what: &str,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T> {
    let done = spawn_blocking(work).await.map_err(Error::internal)?;
    done.map_err(|error| blame(what, error))
}

/// An error of ours passes through the readers unchanged. Any other is the data's fault.
fn blame(what: &str, error: io::Error) -> Error {
    error.downcast().unwrap_or_else(|error| {
        let cause = match error.kind() {
            io::ErrorKind::UnexpectedEof => "it is cut short".into(),
            _ => quoted(&error.to_string()),
        };
        Error::invalid(format!("{what} is damaged: {cause}"))
    })
}
