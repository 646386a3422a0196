//! Talking to a guest daemon, which root in the sandbox may have replaced: no wait is endless and
//! no reply is taken on trust.

use std::{pin::pin, time::Duration};

use bulkhead_protocol::guest::{Channel, ChannelError, Codec, Frame, Reply, Request};
use bytes::{Bytes, BytesMut};
use futures::{SinkExt, Stream, StreamExt};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::timeout,
};
use tokio_util::codec::Encoder;

use crate::{
    Code, Error, Result,
    node_client::{Tunnel, Vm},
};

/// For what the daemon does at once, even under emulation on a busy host.
pub const PROMPTLY: Duration = Duration::from_secs(60);
/// For what takes as long as there is data: flushing an upload, removing a tree.
pub const EVENTUALLY: Duration = Duration::from_secs(600);
/// For what a program in the sandbox decides, until the caller hangs up.
pub const WHENEVER: Duration = Duration::MAX;

/// Linux's limits.
pub const MAX_PATH_BYTES: usize = 4095;
pub const MAX_USER_BYTES: usize = 255;

/// A byte stream to a guest daemon.
pub trait Wire: AsyncRead + AsyncWrite + Unpin + Send + 'static {}

impl<S: AsyncRead + AsyncWrite + Unpin + Send + 'static> Wire for S {}

pub async fn within<T>(
    patience: Duration,
    answer: impl Future<Output = Result<T, ChannelError>>,
) -> Result<T> {
    let silent = |_| {
        let seconds = patience.as_secs();
        let detail = format!("the sandbox gave no answer for {seconds} s; is it paused or stuck?");
        Error::new(Code::SandboxUnreachable, detail)
    };
    Ok(timeout(patience, answer).await.map_err(silent)??)
}

/// Sends `request` to this very VM. It wakes nothing, and keeps no sandbox from being idle.
pub async fn open(vm: &Vm, request: Request) -> Result<Channel<Tunnel>> {
    let mut first = BytesMut::new();
    let encoded = Codec::<Reply>::default().encode(Frame::Message(request), &mut first);
    encoded.map_err(ChannelError::from)?;
    Ok(Channel::over(vm.tunnel(first.freeze(), ()).await?))
}

/// Waits for the start and ready commands of the guest's image.
pub async fn ready(vm: &Vm, patience: Duration) -> Result<()> {
    within(patience, open(vm, Request::Ready).await?.done()).await
}

pub fn nonsense() -> Error {
    let detail = "the sandbox's daemon gave an answer that makes no sense";
    Error::new(Code::SandboxUnreachable, detail)
}

/// Sends `data` and an end frame, and waits for the guest to be done. A refusal ends this at once,
/// however much is unsent. If `data` fails, the guest never sees an end frame.
pub async fn feed(
    mut channel: Channel<impl Wire>,
    data: impl Stream<Item = Result<Bytes>>,
    patience: Duration,
) -> Result<()> {
    let (sink, done) = channel.split();
    let (mut sink, mut done) = (pin!(sink), pin!(done));
    let send = async {
        let frames = data.map(|data| data.map(Frame::Data));
        let mut frames = pin!(frames.chain(futures::stream::iter([Ok(Frame::End)])));
        while let Some(frame) = frames.next().await {
            // If the guest has stopped listening, its reply says why.
            let frame = frame?;
            if !within(patience, async { Ok(sink.send(frame).await.is_ok()) }).await? {
                break;
            }
        }
        Ok::<_, Error>(())
    };
    tokio::select! {
        biased;
        sent = send => sent?,
        early = &mut done => return Err(early.map_or_else(Error::from, |()| nonsense())),
    }
    within(patience, done).await
}

/// Refuses text that a system call would refuse or cut short.
pub fn check_text<'a>(field: &str, text: impl Into<Option<&'a str>>, max: usize) -> Result<()> {
    let (code, fault) = match text.into() {
        Some("") => (Code::InvalidRequest, "is empty".to_owned()),
        Some(text) if text.contains('\0') => (Code::InvalidRequest, "has a NUL character".into()),
        Some(text) if text.len() > max => (Code::TooLarge, format!("is longer than {max} bytes")),
        _ => return Ok(()),
    };
    Err(Error::new(code, format!("`{field}` {fault}")))
}

pub fn time(unix_micros: impl Into<i128>) -> time::OffsetDateTime {
    time::OffsetDateTime::from_unix_timestamp_nanos(unix_micros.into() * 1000)
        .ok()
        // RFC 3339 has no earlier years.
        .filter(|time| time.year() >= 0)
        .unwrap_or(time::OffsetDateTime::UNIX_EPOCH)
}

#[cfg(test)]
pub mod tests {
    use bulkhead_protocol::guest::{Codec, Failure, FailureKind, Reply, Request};
    use futures::stream;
    use tokio::io::DuplexStream;
    use tokio_util::codec::Framed;

    use super::*;

    type Daemon = Framed<DuplexStream, Codec<Request>>;

    /// A guest that has sent `frames`, and from then on neither reads nor writes.
    pub async fn replaying(frames: Vec<Frame<Reply>>) -> (Channel<DuplexStream>, Daemon) {
        let (ours, theirs) = tokio::io::duplex(1 << 20);
        let mut daemon = Framed::new(theirs, Codec::default());
        for frame in frames {
            daemon.send(frame).await.unwrap();
        }
        (Channel::over(ours), daemon)
    }

    pub fn data(bytes: impl AsRef<[u8]>) -> Frame<Reply> {
        Frame::Data(Bytes::copy_from_slice(bytes.as_ref()))
    }

    async fn endless_upload(replies: Vec<Reply>, patience: Duration) -> Code {
        let (channel, _guest) = replaying(replies.into_iter().map(Frame::Message).collect()).await;
        let endless = stream::repeat(Ok(Bytes::from_static(&[0; 4096])));
        feed(channel, endless, patience).await.unwrap_err().code
    }

    #[tokio::test]
    async fn an_upload_ends_when_the_guest_refuses_lies_or_stalls() {
        let full = Reply::Failed(Failure::new(FailureKind::DiskFull, "full"));
        assert_eq!(endless_upload(vec![full], WHENEVER).await, Code::DiskFull);
        let too_soon = endless_upload(vec![Reply::Done], WHENEVER).await;
        assert_eq!(too_soon, Code::SandboxUnreachable);
        let stalled = endless_upload(vec![], Duration::from_millis(50)).await;
        assert_eq!(stalled, Code::SandboxUnreachable);
    }

    #[tokio::test]
    async fn an_upload_that_breaks_off_has_no_end_frame() {
        let (channel, guest) = replaying(vec![]).await;
        let broken = stream::iter([Ok("half".into()), Err(Error::invalid("gone"))]);
        assert!(feed(channel, broken, WHENEVER).await.is_err());
        let frames: Vec<_> = guest.map(Result::unwrap).collect().await;
        assert!(matches!(frames[..], [Frame::Data(_)]));
    }
}
