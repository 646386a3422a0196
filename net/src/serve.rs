//! The accept loop: TLS, then HTTP/1.1 or HTTP/2, then an axum router.

use std::{io, net::SocketAddr, pin::pin, sync::Arc, time::Duration};

use axum::{Router, body::Body, http::Request};
use hyper::body::Incoming;
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto::Builder,
};
use rustls::{ServerConfig, ServerConnection, server::Acceptor};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_rustls::{LazyConfigAcceptor, server::TlsStream};
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;
use x509_parser::extensions::GeneralName;

use crate::{
    CONNECTION_WINDOW, Error, FRAME_BYTES, Identity, PING_INTERVAL, PING_TIMEOUT, STREAM_WINDOW,
    identity::H2, linger::Lingering,
};

const MAX_CONNECTIONS: usize = 16_384;
const MAX_PUBLIC_STREAMS: u32 = 1024;
const MAX_CLUSTER_STREAMS: u32 = 65_536;
const MAX_HEADER_BYTES: u32 = 64 * 1024;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(20);
/// Also how long an HTTP/1.1 connection may idle, so it is longer than clients keep theirs.
const HEADER_TIMEOUT: Duration = Duration::from_secs(120);
/// How long requests in progress get to finish at shutdown.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
const USE_HTTPS: &[u8] =
    b"HTTP/1.1 400 Bad Request\r\nconnection: close\r\n\r\nThis port speaks HTTPS: use https://.\n";

/// The other end of a connection. Every request has one among its extensions.
#[derive(Debug, Clone)]
pub struct Peer {
    pub address: SocketAddr,
    /// The name in its verified certificate, under mutual TLS.
    pub name: Option<Arc<str>>,
}

/// What is known of a client before it is shown a certificate.
#[derive(Debug, Clone, Copy)]
pub struct Hello<'a> {
    /// The name that it asks for. A client that dialled an address asks for none.
    pub name: Option<&'a str>,
    /// It runs on this host.
    pub is_local: bool,
}

/// A certificate, who may connect, and the routes that they get.
#[derive(Debug, Clone)]
pub struct Site {
    tls: Arc<ServerConfig>,
    router: Router,
    admits: fn(&Peer) -> bool,
    max_streams: u32,
}

/// A certificate chain and its key, ready to be shown to anyone.
#[derive(Debug, Clone)]
pub struct SiteKey(Arc<ServerConfig>);

impl SiteKey {
    /// Both are PEM.
    pub fn new(chain: &str, key: &secrecy::SecretString) -> Result<Self, Error> {
        let identity = Identity {
            certificate: chain.to_owned(),
            key: key.clone(),
            ca: String::new(),
        };
        Ok(Self(identity.server_config(false)?.into()))
    }
}

impl Site {
    /// The same public site under another certificate.
    pub fn showing(self, SiteKey(tls): SiteKey) -> Self {
        Self { tls, ..self }
    }

    /// Open to anyone.
    pub fn public(identity: &Identity, router: Router) -> Result<Self, Error> {
        Ok(Self {
            tls: identity.server_config(false)?.into(),
            router,
            admits: |_| true,
            max_streams: MAX_PUBLIC_STREAMS,
        })
    }

    pub(crate) fn mutual(tls: ServerConfig, router: Router, admits: fn(&Peer) -> bool) -> Self {
        Self {
            tls: tls.into(),
            router,
            admits,
            max_streams: MAX_CLUSTER_STREAMS,
        }
    }

    fn http(&self, h2: bool) -> Builder<TokioExecutor> {
        let mut http = Builder::new(TokioExecutor::new());
        http.http1()
            .timer(TokioTimer::new())
            .header_read_timeout(HEADER_TIMEOUT);
        http.http2()
            .timer(TokioTimer::new())
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(FRAME_BYTES)
            .max_header_list_size(MAX_HEADER_BYTES)
            .max_concurrent_streams(self.max_streams)
            .max_pending_accept_reset_streams(self.max_streams as usize)
            .keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT);
        if h2 {
            http.http2_only()
        } else {
            http.http1_only()
        }
    }
}

/// Serves until `shutdown`. `choose` picks each connection's site.
pub async fn serve(
    listener: TcpListener,
    choose: impl Fn(Hello<'_>) -> Site + Send + Sync + 'static,
    shutdown: CancellationToken,
) {
    let choose = Arc::new(choose);
    let mut connections = JoinSet::new();
    loop {
        let accepted = tokio::select! {
            () = shutdown.cancelled() => break,
            Some(_) = connections.join_next() => continue,
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => accepted,
        };
        match accepted {
            Ok((stream, address)) => {
                let (choose, shutdown) = (choose.clone(), shutdown.clone());
                connections.spawn(async move {
                    if let Err(error) = connection(stream, address, &*choose, shutdown).await {
                        tracing::debug!(%address, %error, "a connection ended early");
                    }
                });
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                sleep(ACCEPT_RETRY).await;
            }
        }
    }
    drop(listener);
    if timeout(DRAIN_TIMEOUT, connections.join_all())
        .await
        .is_err()
    {
        tracing::debug!("closed connections that were still in use");
    }
}

async fn connection(
    stream: TcpStream,
    address: SocketAddr,
    choose: &impl Fn(Hello<'_>) -> Site,
    shutdown: CancellationToken,
) -> io::Result<()> {
    let (stream, site) = timeout(HANDSHAKE_TIMEOUT, handshake(stream, choose)).await??;
    let tls = stream.get_ref().1;
    let name = verified_name(tls);
    let peer = Peer { address, name };
    if !(site.admits)(&peer) {
        return Err(io::Error::other("the peer may not use these routes"));
    }

    let is_h2 = tls.alpn_protocol() == Some(H2);
    let http = site.http(is_h2);
    let first_request = CancellationToken::new();
    let service = hyper::service::service_fn(|mut request: Request<Incoming>| {
        first_request.cancel();
        request.extensions_mut().insert(peer.clone());
        // HTTP/2 can refuse the rest of a body without losing the reply.
        let request = request.map(|body| match is_h2 {
            true => Body::new(body),
            false => Body::new(Lingering(Some(body))),
        });
        site.router.clone().oneshot(request)
    });
    let mut serving = pin!(http.serve_connection_with_upgrades(TokioIo::new(stream), service));
    tokio::select! {
        result = &mut serving => return result.map_err(io::Error::other),
        // HTTP/2 has no time-out for a client that never finishes its preface.
        Err(silent) = timeout(HEADER_TIMEOUT, first_request.cancelled()) => return Err(silent.into()),
        () = shutdown.cancelled() => serving.as_mut().graceful_shutdown(),
    }
    serving.await.map_err(io::Error::other)
}

async fn handshake(
    mut stream: TcpStream,
    choose: &impl Fn(Hello<'_>) -> Site,
) -> io::Result<(TlsStream<TcpStream>, Site)> {
    stream.set_nodelay(true)?;
    let mut first = [0];
    stream.peek(&mut first).await?;
    if first[0].is_ascii_uppercase() {
        stream.write_all(USE_HTTPS).await?;
        stream.shutdown().await?;
        // Closing with the request unread would reset the connection and lose the answer.
        let mut request = stream.take(MAX_HEADER_BYTES.into());
        tokio::io::copy(&mut request, &mut tokio::io::sink()).await?;
        return Err(io::Error::other("the peer spoke plain HTTP"));
    }
    let from = stream.peer_addr()?.ip();
    let is_local = from.to_canonical().is_loopback() || from == stream.local_addr()?.ip();
    let start = LazyConfigAcceptor::new(Acceptor::default(), stream).await?;
    let site = choose(Hello {
        name: start.client_hello().server_name(),
        is_local,
    });
    Ok((start.into_stream(site.tls.clone()).await?, site))
}

fn verified_name(tls: &ServerConnection) -> Option<Arc<str>> {
    let der = tls.peer_certificates()?.first()?;
    let (_, certificate) = x509_parser::parse_x509_certificate(der).ok()?;
    let names = certificate.subject_alternative_name().ok()??.value;
    match names.general_names[..] {
        [GeneralName::DNSName(name)] => Some(name.into()),
        _ => None,
    }
}
