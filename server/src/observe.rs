//! What the operator sees of requests: an id, a log line and metrics.
//!
//! Only a route's pattern is recorded. The path's values and the query may be a tenant's secrets.

use std::{fmt, time::Instant};

use axum::{
    extract::{MatchedPath, Request, State},
    http::{HeaderValue, Method, header},
    middleware::Next,
    response::Response,
};
use prometheus_client::{
    encoding::EncodeLabelSet,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};
use tracing::{Instrument, field::Empty};

use crate::{App, Error, Result, ports::Relayed};

/// Machines call these all day, so only failures are logged.
const QUIET_ROUTES: &[&str] = &[
    "/healthz",
    "/nodes",
    "/readyz",
    "/store",
    "/metrics",
    bulkhead_protocol::node::HEARTBEAT_PATH,
    "/cluster/v1/gateway/call",
    "/cluster/v1/gateway/changes",
    "/cluster/v1/gateway/decisions",
    "/cluster/v1/gateway/policy",
    "/cluster/v1/store/{*object}",
];

tokio::task_local! {
    static REQUEST_ID: RequestId;
}

#[derive(Debug, Clone, Copy)]
pub struct RequestId([u8; 12]);

impl RequestId {
    /// That of the request which this task is answering.
    pub fn current() -> Option<Self> {
        REQUEST_ID.try_get().ok()
    }
}

impl fmt::Display for RequestId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, EncodeLabelSet)]
pub(crate) struct Route {
    pub method: String,
    pub route: String,
}

/// What to call the route of a request that matches no pattern.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Unrouted(pub &'static str);

impl Route {
    /// Callers cannot add to the set of these by making up paths or methods.
    pub(crate) fn of(request: &Request) -> Self {
        const METHODS: [Method; 6] = [
            Method::GET,
            Method::HEAD,
            Method::POST,
            Method::PUT,
            Method::PATCH,
            Method::DELETE,
        ];
        let method = Some(request.method()).filter(|method| METHODS.contains(method));
        let route = request.extensions().get::<MatchedPath>();
        let other = request
            .extensions()
            .get()
            .map_or("other", |Unrouted(name)| name);
        Self {
            method: method.map_or("other", Method::as_str).to_owned(),
            route: route.map_or(other, MatchedPath::as_str).to_owned(),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, EncodeLabelSet)]
struct Outcome {
    status: u16,
    #[prometheus(flatten)]
    route: Route,
}

#[derive(Debug)]
pub struct Metrics {
    registry: Registry,
    requests: Family<Outcome, Counter>,
    durations: Family<Route, Histogram>,
    pub(crate) database_up: Gauge,
    pub(crate) nodes_ready: Gauge,
    pub(crate) audit_sealed: Counter,
}

impl Metrics {
    pub(crate) fn new(registry: Registry) -> Self {
        let mut metrics = Self {
            registry,
            requests: Family::default(),
            durations: Family::new_with_constructor(|| {
                Histogram::new(exponential_buckets(0.001, 2.0, 17))
            }),
            database_up: Gauge::default(),
            nodes_ready: Gauge::default(),
            audit_sealed: Counter::default(),
        };
        let registry = &mut metrics.registry;
        let help = "Requests answered";
        registry.register("http_requests", help, metrics.requests.clone());
        let help = "Time until the reply's headers";
        registry.register(
            "http_request_duration_seconds",
            help,
            metrics.durations.clone(),
        );
        let help = "Whether PostgreSQL answers";
        registry.register("database_up", help, metrics.database_up.clone());
        let help = "Nodes that can run sandboxes";
        registry.register("nodes_ready", help, metrics.nodes_ready.clone());
        let help = "Audit entries that this server has sealed";
        registry.register("audit_entries_sealed", help, metrics.audit_sealed.clone());
        metrics
    }

    /// `current` has what was read for this scrape alone.
    pub(crate) fn render(&self, current: &Registry) -> Result<String> {
        use prometheus_client::encoding::text::{encode, encode_registry};
        let mut text = String::new();
        encode_registry(&mut text, &self.registry).map_err(Error::internal)?;
        encode(&mut text, current).map_err(Error::internal)?;
        Ok(text)
    }
}

pub(crate) async fn middleware(State(app): State<App>, request: Request, next: Next) -> Response {
    let (id, started) = (RequestId(bulkhead_protocol::random_bytes()), Instant::now());
    let route = Route::of(&request);
    // At this level the id stays on warnings and errors when the log leaves out the rest.
    let span = tracing::error_span!(
        "request",
        request_id = %id,
        method = %route.method,
        route = %route.route,
        tenant = Empty,
        key = Empty,
    );
    let answering = next.run(request).instrument(span.clone());
    let mut response = REQUEST_ID.scope(id, answering).await;

    let (status, elapsed) = (response.status().as_u16(), started.elapsed());
    let ms = u64::try_from(elapsed.as_millis()).unwrap_or(u64::MAX);
    span.in_scope(|| match response.extensions().get::<Error>() {
        Some(error) if status >= 500 => tracing::warn!(status, ms, %error, "failed"),
        Some(error) => tracing::info!(status, ms, %error, "refused"),
        None if QUIET_ROUTES.contains(&&*route.route) => tracing::debug!(status, ms, "answered"),
        None => tracing::info!(status, ms, "answered"),
    });
    let Metrics {
        durations,
        requests,
        ..
    } = &app.metrics;
    durations
        .get_or_create(&route)
        .observe(elapsed.as_secs_f64());
    let is_asset = route.route.starts_with("/assets/");
    requests.get_or_create(&Outcome { status, route }).inc();

    if response.extensions().get::<Relayed>().is_some() {
        return response;
    }
    let headers = response.headers_mut();
    if let Ok(id) = HeaderValue::try_from(id.to_string()) {
        headers.insert("x-request-id", id);
    }
    if !is_asset {
        headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    }
    headers.insert(
        header::X_CONTENT_TYPE_OPTIONS,
        HeaderValue::from_static("nosniff"),
    );
    response
}
