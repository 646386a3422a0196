//! A TCP connection to a sandbox's port, carried in the guest protocol's frames.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bulkhead_protocol::guest::{
    ChannelError, Codec, FailureKind, Frame, MAX_DATA_BYTES, Reply, Request,
};
use bytes::Bytes;
use futures::{Sink, StreamExt};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::codec::Framed;

use super::{
    Address,
    ledger::{self, Slot},
};
use crate::{
    Actor, App, Error, Result,
    guest::{PROMPTLY, within},
    node_client::Tunnel,
    sandboxes::Guest,
};

type Frames = Framed<Tunnel, Codec<Reply>>;

/// A connection that breaks gives an error, never an end of file.
#[derive(Debug)]
pub struct Socket {
    /// `None` only while it is dropped.
    frames: Option<Frames>,
    unread: Bytes,
    has_read_end: bool,
    has_sent_end: bool,
    _slot: Slot,
}

impl Socket {
    /// `via` tells the audit log what it carries.
    pub(super) async fn open(
        app: &App,
        guest: &Guest,
        port: u16,
        loopback: bool,
        via: &'static str,
    ) -> Result<Self> {
        let (target, actor) = (guest.target(), guest.actor());
        let (tenant, sandbox) = (target.tenant_id, target.id);
        let is_stranger = matches!(actor, Actor::Anonymous);
        let slot = app.ports.ledger.slot(tenant, sandbox, is_stranger)?;
        let mut channel = guest.open(Request::Connect { port, loopback }).await?;
        let answer = async {
            match channel.done().await {
                Err(ChannelError::Failed(failure)) if failure.kind == FailureKind::Unsupported => {
                    Ok(false)
                }
                answer => answer.map(|()| true),
            }
        };
        if !within(PROMPTLY, answer).await? {
            return Err(Error::invalid(
                "this sandbox booted under a release that had no ports; create a new one",
            ));
        }
        ledger::audit(app, tenant, actor, Address { sandbox, port }, via).await?;
        Ok(Self {
            frames: Some(channel.into_frames()),
            unread: Bytes::new(),
            has_read_end: false,
            has_sent_end: false,
            _slot: slot,
        })
    }

    fn frames(&mut self) -> io::Result<&mut Frames> {
        self.frames.as_mut().ok_or_else(broken)
    }

    fn sink(&mut self) -> io::Result<Pin<&mut impl Sink<Frame<Request>, Error: Send>>> {
        self.frames().map(Pin::new)
    }

    fn poll_send(
        &mut self,
        context: &mut Context<'_>,
        frame: impl FnOnce() -> Frame<Request>,
    ) -> Poll<io::Result<()>> {
        ready!(self.sink()?.poll_ready(context)).map_err(|_| broken())?;
        Poll::Ready(self.sink()?.start_send(frame()).map_err(|_| broken()))
    }
}

fn broken() -> io::Error {
    io::ErrorKind::ConnectionReset.into()
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while self.unread.is_empty() && !self.has_read_end {
            match ready!(self.frames()?.poll_next_unpin(context)) {
                Some(Ok(Frame::Data(data))) if !data.is_empty() => self.unread = data,
                Some(Ok(Frame::End)) => self.has_read_end = true,
                _ => return Poll::Ready(Err(broken())),
            }
        }
        let length = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread.split_to(length));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let bytes = &bytes[..bytes.len().min(MAX_DATA_BYTES)];
        let sent = self.poll_send(context, || Frame::Data(Bytes::copy_from_slice(bytes)));
        sent.map_ok(|()| bytes.len())
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.sink()?.poll_flush(context).map_err(|_| broken())
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.has_sent_end {
            ready!(self.poll_send(context, || Frame::End))?;
            self.has_sent_end = true;
        }
        self.poll_flush(context)
    }
}

impl Drop for Socket {
    /// Closing the tunnel would discard what is still on its way, so the guest gets to confirm.
    fn drop(&mut self) {
        if self.has_read_end
            && self.has_sent_end
            && let Some(mut frames) = self.frames.take()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let confirmed = async move { frames.next().await.map(drop) };
            runtime.spawn(tokio::time::timeout(PROMPTLY, confirmed));
        }
    }
}
