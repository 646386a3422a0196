//! The caller's end of one operation, over a stream that someone else opened.

use futures::{Sink, SinkExt, StreamExt};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::codec::Framed;

use super::{Codec, Failure, Frame, FrameError, Reply, Request};

#[derive(Debug, thiserror::Error)]
pub enum ChannelError {
    #[error(transparent)]
    Failed(Failure),
    #[error("the guest closed the connection")]
    Closed,
    #[error("the guest answered out of turn")]
    Unexpected,
    #[error(transparent)]
    Frame(#[from] FrameError),
}

#[derive(Debug)]
pub struct Channel<S>(Framed<S, Codec<Reply>>);

impl<S: AsyncRead + AsyncWrite + Unpin> Channel<S> {
    /// For a stream that has carried its [`Request`] already.
    pub fn over(stream: S) -> Self {
        Self(Framed::new(stream, Codec::default()))
    }

    pub async fn open(stream: S, request: Request) -> Result<Self, ChannelError> {
        let mut channel = Self::over(stream);
        channel.send(Frame::Message(request)).await?;
        Ok(channel)
    }

    pub async fn send(&mut self, frame: Frame<Request>) -> Result<(), ChannelError> {
        Ok(self.0.send(frame).await?)
    }

    /// The next frame, with [`Reply::Failed`] turned into an error. Safe to cancel.
    pub async fn frame(&mut self) -> Result<Frame<Reply>, ChannelError> {
        checked(self.0.next().await)
    }

    pub async fn reply(&mut self) -> Result<Reply, ChannelError> {
        match self.frame().await? {
            Frame::Message(reply) => Ok(reply),
            Frame::Data(_) | Frame::End => Err(ChannelError::Unexpected),
        }
    }

    /// For sending while waiting for [`Reply::Done`], since a refusal may come at any time.
    pub fn split(
        &mut self,
    ) -> (
        impl Sink<Frame<Request>, Error = FrameError>,
        impl Future<Output = Result<(), ChannelError>>,
    ) {
        let (sink, mut replies) = (&mut self.0).split();
        (
            sink,
            async move { expect_done(checked(replies.next().await)?) },
        )
    }

    /// For an operation in which both sides speak at once.
    pub fn into_frames(self) -> Framed<S, Codec<Reply>> {
        self.0
    }

    pub async fn done(&mut self) -> Result<(), ChannelError> {
        expect_done(self.frame().await?)
    }
}

fn checked(next: Option<Result<Frame<Reply>, FrameError>>) -> Result<Frame<Reply>, ChannelError> {
    match next.ok_or(ChannelError::Closed)?? {
        Frame::Message(Reply::Failed(failure)) => Err(ChannelError::Failed(failure)),
        frame => Ok(frame),
    }
}

fn expect_done(frame: Frame<Reply>) -> Result<(), ChannelError> {
    match frame {
        Frame::Message(Reply::Done) => Ok(()),
        _ => Err(ChannelError::Unexpected),
    }
}
