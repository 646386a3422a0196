//! The connections to the server behind one of the guest's. No other uses them.

use std::sync::{Arc, Mutex};

use bulkhead_protocol::egress::Grant;
use bytes::Bytes;
use hyper::{
    Uri, Version,
    body::{Body as _, Incoming},
    client::conn::{TrySendError, http1, http2},
    header::{HOST, HeaderValue},
};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::timeout,
};
use tokio_rustls::TlsConnector;

use super::{
    BUFFER_BYTES, Body, CONNECTION_WINDOW, MAX_HEADER_BYTES, Request, Response, STREAM_WINDOW,
    Transport, boxed, head,
};
use crate::{
    connection::HANDSHAKE_TIMEOUT, destination::Destination, failure::Failure, limits::Slot, lock,
    scope::Scope, site::certified_name,
};

pub struct Upstream {
    destination: Arc<Destination>,
    tls: bool,
    /// The host in its one spelling, whatever the guest's was.
    authority: Bytes,
    scope: Scope,
    http1: Mutex<Vec<http1::SendRequest<Body>>>,
    http2: tokio::sync::Mutex<Http2>,
}

enum Http2 {
    Untried,
    Open(http2::SendRequest<Body>),
    /// The guest or the server does not speak it.
    Unused,
}

enum Sender {
    Http1(http1::SendRequest<Body>),
    Http2(http2::SendRequest<Body>),
}

impl Upstream {
    pub fn new(destination: Arc<Destination>, transport: &Transport, scope: Scope) -> Self {
        let http2 = match transport.http2 {
            true => Http2::Untried,
            false => Http2::Unused,
        };
        let authority = match (destination.port, transport.tls) {
            (443, true) | (80, false) => destination.host.to_string(),
            (port, _) => format!("{}:{port}", destination.host),
        };
        Self {
            authority: authority.into(),
            destination,
            tls: transport.tls,
            scope,
            http1: Mutex::default(),
            http2: http2.into(),
        }
    }

    /// A server may close a kept connection at any moment, so a request that was not sent, or
    /// that changes nothing, is tried once more.
    pub async fn send(&self, grant: &Grant, request: Request) -> Result<Response, Failure> {
        let mut request = request;
        let mut is_last = false;
        loop {
            let (head, body) = request.into_parts();
            let copy = (head.method.is_safe() && body.is_end_stream())
                .then(|| Request::from_parts(head.clone(), Body::default()));
            let mut sender = self.sender(grant).await?;
            let addressed = self.address(Request::from_parts(head, body), &sender)?;
            let mut error = match sender.send(addressed).await {
                Ok(response) => {
                    if let Sender::Http1(sender) = sender {
                        lock(&self.http1).push(sender);
                    }
                    return Ok(response.map(boxed));
                }
                Err(error) => error,
            };
            request = match error.take_message().or(copy) {
                Some(again) if !is_last => again,
                // Not the error's source, in which the server's own words may echo a secret.
                _ => return Err(self.failed(error.into_error())),
            };
            is_last = true;
        }
    }

    fn address(&self, mut request: Request, sender: &Sender) -> Result<Request, Failure> {
        let mut uri = match request.uri().path_and_query() {
            Some(path) if path.as_str().starts_with('/') => {
                Uri::builder().path_and_query(path.clone())
            }
            _ => Uri::builder().path_and_query(head::path(request.uri())),
        };
        if let Sender::Http1(_) = sender {
            let authority = HeaderValue::from_maybe_shared(self.authority.clone());
            (request.headers_mut()).insert(HOST, authority.map_err(Failure::invalid)?);
        } else {
            let scheme = if self.tls { "https" } else { "http" };
            uri = uri.scheme(scheme).authority(&*self.authority);
            request.headers_mut().remove(HOST);
        }
        *request.uri_mut() = uri.build().map_err(Failure::invalid)?;
        *request.version_mut() = Version::HTTP_11;
        Ok(request)
    }

    /// A handshake's future is boxed, or each request would carry its kilobytes around.
    async fn sender(&self, grant: &Grant) -> Result<Sender, Failure> {
        let mut http2 = self.http2.lock().await;
        match &*http2 {
            Http2::Unused => drop(http2),
            Http2::Open(sender) if !sender.is_closed() => return Ok(Sender::Http2(sender.clone())),
            Http2::Open(_) | Http2::Untried => {
                let sender = Box::pin(self.connect(grant, true)).await?;
                *http2 = match &sender {
                    Sender::Http1(_) => Http2::Unused,
                    Sender::Http2(sender) => Http2::Open(sender.clone()),
                };
                return Ok(sender);
            }
        }
        match self.take_idle() {
            Some(sender) => Ok(Sender::Http1(sender)),
            None => Box::pin(self.connect(grant, false)).await,
        }
    }

    fn take_idle(&self) -> Option<http1::SendRequest<Body>> {
        let mut senders = lock(&self.http1);
        senders.retain(|sender| !sender.is_closed());
        let place = senders.iter().position(http1::SendRequest::is_ready)?;
        Some(senders.swap_remove(place))
    }

    async fn connect(&self, grant: &Grant, http2: bool) -> Result<Sender, Failure> {
        let Destination { sandbox, host, .. } = &*self.destination;
        let (stream, slot) = self.destination.dial(grant).await?;
        if !self.tls {
            return self.greet(stream, slot, http2).await;
        }
        let site = sandbox.gateway.site().await?;
        let config = if http2 { &site.tls } else { &site.tls_http1 };
        let name = ServerName::try_from(certified_name(host)).map_err(Failure::invalid)?;
        let handshake = TlsConnector::from(config.clone()).connect(name, stream);
        let stream = (timeout(HANDSHAKE_TIMEOUT, handshake).await)
            .unwrap_or_else(|elapsed| Err(elapsed.into()))
            .map_err(|error| Failure::upstream(format!("TLS with {host} failed: {error}")))?;
        let http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
        self.greet(stream, slot, http2).await
    }

    async fn greet(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        slot: Slot,
        http2: bool,
    ) -> Result<Sender, Failure> {
        let stream = TokioIo::new(stream);
        if http2 {
            let handshake = http2::Builder::new(self.scope.clone())
                .max_header_list_size(MAX_HEADER_BYTES)
                .max_send_buf_size(BUFFER_BYTES)
                .initial_stream_window_size(STREAM_WINDOW)
                .initial_connection_window_size(CONNECTION_WINDOW)
                .handshake(stream);
            let (sender, connection) = handshake.await.map_err(|error| self.failed(error))?;
            self.scope.spawn(async move { (connection.await, slot) });
            return Ok(Sender::Http2(sender));
        }
        let handshake = http1::Builder::new()
            .max_buf_size(BUFFER_BYTES)
            .preserve_header_case(true)
            .handshake(stream);
        let (sender, connection) = handshake.await.map_err(|error| self.failed(error))?;
        let connection = connection.with_upgrades();
        self.scope.spawn(async move { (connection.await, slot) });
        Ok(Sender::Http1(sender))
    }

    fn failed(&self, error: hyper::Error) -> Failure {
        let host = &self.destination.host;
        Failure::upstream(format!("the exchange with {host} failed: {error}"))
    }
}

impl Sender {
    async fn send(
        &mut self,
        request: Request,
    ) -> Result<hyper::Response<Incoming>, TrySendError<Request>> {
        match self {
            Self::Http1(sender) => sender.try_send_request(request).await,
            Self::Http2(sender) => sender.try_send_request(request).await,
        }
    }
}
