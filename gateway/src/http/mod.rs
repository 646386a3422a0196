//! The requests on one of the guest's connections. Each is decided by itself, and written out
//! anew, so the server never sees a byte that the gateway has read differently.

mod connector;
mod head;
mod problem;
mod redact;
mod screen;
mod tools;
mod upstream;

use std::{
    convert::Infallible,
    io,
    pin::pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use bulkhead_net::Lingering;
use bulkhead_protocol::egress::{Denial, Grant, Host, Protocol, Reason};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, combinators::BoxBody};
use hyper::{
    StatusCode, Version,
    body::Incoming,
    header::{ALT_SVC, HeaderValue, LOCATION},
    server::conn::{http1, http2},
    service::service_fn,
    upgrade::{self, OnUpgrade},
};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    io::{AsyncRead, AsyncWrite, copy_bidirectional_with_sizes},
    time::sleep,
};

pub use self::redact::Redactor;
use self::{head::Intent, upstream::Upstream};
use crate::{
    connection::SPLICE_BYTES, destination::Destination, failure::Failure, limits::Slot, lock,
    scope::Scope,
};

/// Longer than clients keep a connection, so that they are the ones to close it.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_HEADER_BYTES: u32 = 64 * 1024;
const MAX_STREAMS: u32 = 128;
/// How much of a body waits in memory for a slow reader.
const BUFFER_BYTES: usize = 128 * 1024;
const STREAM_WINDOW: u32 = 512 * 1024;
const CONNECTION_WINDOW: u32 = 4 * STREAM_WINDOW;

type Body = BoxBody<Bytes, io::Error>;
type Request = hyper::Request<Body>;
type Response = hyper::Response<Body>;

/// How the guest has connected. The server is spoken to likewise.
pub struct Transport {
    pub tls: bool,
    pub sni: Option<Host>,
    pub http2: bool,
}

struct Session {
    destination: Arc<Destination>,
    transport: Transport,
    upstream: Upstream,
    requests: AtomicU64,
    websocket: Mutex<Option<WebSocket>>,
}

struct WebSocket {
    guest: OnUpgrade,
    server: OnUpgrade,
    _slot: Option<Slot>,
}

/// Returns the number of requests.
pub async fn serve(
    destination: Arc<Destination>,
    transport: Transport,
    guest: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> u64 {
    let (scope, _guard) = Scope::new();
    let session = Arc::new(Session {
        upstream: Upstream::new(destination.clone(), &transport, scope.clone()),
        destination,
        transport,
        requests: AtomicU64::default(),
        websocket: Mutex::default(),
    });
    let shared = session.clone();
    let service = service_fn(move |request| shared.clone().respond(request));
    let guest = TokioIo::new(guest);
    if session.transport.http2 {
        let serving = http2::Builder::new(scope)
            .max_concurrent_streams(MAX_STREAMS)
            .max_header_list_size(MAX_HEADER_BYTES)
            .max_send_buf_size(BUFFER_BYTES)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .serve_connection(guest, service);
        let _ = session.until_idle(serving).await;
    } else {
        let serving = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE_TIMEOUT)
            .max_buf_size(BUFFER_BYTES)
            .preserve_header_case(true)
            .serve_connection(guest, service);
        let _ = serving.with_upgrades().await;
        let websocket = lock(&session.websocket).take();
        if let Some(websocket) = websocket {
            websocket.splice().await;
        }
    }
    session.requests.load(Relaxed)
}

impl Session {
    /// Each request holds the session until its response has ended.
    async fn until_idle<T>(self: &Arc<Self>, serving: impl Future<Output = T>) -> Option<T> {
        let (mut serving, holders) = (pin!(serving), Arc::strong_count(self));
        loop {
            let requests = self.requests.load(Relaxed);
            let was_busy = Arc::strong_count(self) > holders;
            tokio::select! {
                ended = &mut serving => return Some(ended),
                () = sleep(IDLE_TIMEOUT) => {}
            }
            if !was_busy && self.requests.load(Relaxed) == requests {
                return None;
            }
        }
    }

    async fn respond(
        self: Arc<Self>,
        request: hyper::Request<Incoming>,
    ) -> Result<Response, Infallible> {
        self.requests.fetch_add(1, Relaxed);
        let request = request.map(|body| match self.transport.http2 {
            true => boxed(body),
            false => boxed(Lingering(Some(body))),
        });
        let Destination {
            sandbox,
            host,
            port,
            ..
        } = &*self.destination;
        let slot = sandbox.limits.slot();
        let result = match slot {
            Some(_) => self.handle(request).await,
            None => Err(Denial::Limit.into()),
        };
        let response = result.unwrap_or_else(|failure| {
            if let Failure::Denied(denial) = &failure {
                self.destination.record(Err(denial.clone()));
            }
            problem::response(failure, host, *port)
        });
        let held = (self, slot);
        // Unlike other adapters, this one keeps the body's length.
        let hold = move |error| {
            let _ = &held;
            error
        };
        Ok(response.map(|body| body.map_err(hold).boxed()))
    }

    async fn handle(&self, mut request: Request) -> Result<Response, Failure> {
        let Destination {
            sandbox,
            host,
            port,
            ..
        } = &*self.destination;
        sandbox.limits.requests.turn().await;
        let intent = head::intent(&request)?;
        head::check_names(&request, host, *port, &self.transport)?;
        let uri = request.uri();
        let (grant, location) = (sandbox.decide(|briefing| {
            let grant = briefing.policy.decide(host, *port)?;
            let location = match grant.reason {
                Reason::Redirect => Some(briefing.policy.redirect(host, &head::path(uri))?),
                Reason::Connector => {
                    connector::check(&briefing.policy, host, *port, self.transport.tls, intent)?;
                    None
                }
                _ if grant.protocol == Protocol::Tls => return Err(Denial::WrongProtocol),
                _ => None,
            };
            let protocol = Protocol::Http;
            Ok((Grant { protocol, ..grant }, location))
        }))
        .await?;
        if let Some(location) = location {
            self.destination.record(Ok(Reason::Redirect));
            return redirect(location);
        }

        head::prepare(request.headers_mut(), intent);
        let guest = (intent == Intent::WebSocket).then(|| upgrade::on(&mut request));
        let mut response = match grant.reason {
            Reason::Connector => connector::call(self, &grant, request).await?,
            _ => self.upstream.send(&grant, request).await?,
        };
        *response.version_mut() = Version::HTTP_11;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let guest = guest.filter(|_| head::upgrades_to(response.headers(), "websocket"));
            *lock(&self.websocket) = Some(WebSocket {
                guest: guest.ok_or(Denial::WrongProtocol)?,
                server: upgrade::on(&mut response),
                _slot: sandbox.limits.slot(),
            });
        } else {
            head::remove_hop_by_hop(response.headers_mut());
            // It would send the client to HTTP/3 or to another host.
            response.headers_mut().remove(ALT_SVC);
        }
        Ok(response)
    }
}

impl WebSocket {
    async fn splice(self) {
        if let (Ok(guest), Ok(server)) = (self.guest.await, self.server.await) {
            let (guest, server) = (&mut TokioIo::new(guest), &mut TokioIo::new(server));
            let _ = copy_bidirectional_with_sizes(guest, server, SPLICE_BYTES, SPLICE_BYTES).await;
        }
    }
}

fn redirect(location: String) -> Result<Response, Failure> {
    let location = HeaderValue::try_from(location).map_err(Failure::invalid)?;
    let mut response = Response::default();
    *response.status_mut() = StatusCode::TEMPORARY_REDIRECT;
    response.headers_mut().insert(LOCATION, location);
    Ok(response)
}

fn boxed(
    body: impl hyper::body::Body<Data = Bytes, Error = hyper::Error> + Send + Sync + 'static,
) -> Body {
    body.map_err(io::Error::other).boxed()
}

fn full(bytes: impl Into<Bytes>) -> Body {
    let body = Full::new(bytes.into());
    body.map_err(|never| match never {}).boxed()
}
