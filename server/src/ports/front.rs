//! The layer in front of every other route, which takes the requests that are for a sandbox.

use axum::{
    Json, Router,
    extract::{Request, State},
    http::{HeaderValue, StatusCode, header},
    middleware::from_fn_with_state,
    response::{IntoResponse, Response},
};
use bulkhead_net::Peer;
use bulkhead_protocol::SandboxId;
use serde_json::json;
use time::OffsetDateTime;
use tower::ServiceExt;

use super::{
    AGENT_PORT, Address,
    access::{self, Credential},
    address::{self, Naming},
    headers, links, proxy,
};
use crate::{Actor, App, Code, Error, Result, audit, observe, observe::Route, trial};

const AGENT_SERVICES: [&str; 2] = ["/process.Process/", "/filesystem.Filesystem/"];

/// Among the extensions of a request for a sandbox's E2B agent. Nothing has been authenticated.
#[derive(Debug, Clone, Copy)]
pub struct Addressed {
    pub sandbox: SandboxId,
}

/// Among the extensions of a response that a sandbox has written.
#[derive(Debug, Clone, Copy)]
pub struct Relayed;

#[derive(Debug, Clone)]
struct Destination(Naming, Result<Address>);

pub fn in_front_of(app: &App, appliance: Router) -> Router {
    let ports = Router::new()
        .fallback(answer)
        .layer(from_fn_with_state(app.clone(), observe::middleware))
        .layer(from_fn_with_state(app.clone(), trial::refuse))
        .with_state(app.clone());
    let app = app.clone();
    Router::new().fallback(async move |mut request: Request| {
        let domain = app.ports.domain.as_ref();
        match address::of(domain, request.uri(), request.headers()) {
            None => appliance.oneshot(request).await,
            Some((naming, Ok(Address { sandbox, port })))
                if port == AGENT_PORT
                    && (naming == Naming::Headers || is_agents(request.uri().path())) =>
            {
                request.headers_mut().remove(header::COOKIE);
                request.extensions_mut().insert(Addressed { sandbox });
                let Ok(mut response) = appliance.oneshot(request).await;
                headers::confine(response.headers_mut());
                Ok(response)
            }
            Some((naming, address)) => {
                let extensions = request.extensions_mut();
                extensions.insert(Destination(naming, address));
                extensions.insert(observe::Unrouted("port"));
                ports.oneshot(request).await
            }
        }
    })
}

fn is_agents(path: &str) -> bool {
    let method = AGENT_SERVICES.iter().find_map(|s| path.strip_prefix(s));
    let is_word = |word: &str| !word.is_empty() && word.bytes().all(|b| b.is_ascii_alphabetic());
    matches!(path, "/health" | "/files") || method.is_some_and(is_word)
}

async fn answer(State(app): State<App>, request: Request) -> Response {
    let route = Route::of(&request);
    let from = request.extensions().get().map(|peer: &Peer| peer.address);
    let wants_problem = request.headers().contains_key(address::OWN_HEADERS[0]);
    let mut actor = Actor::Anonymous;
    let error = match Box::pin(serve(&app, request, &mut actor)).await {
        Ok(response) => return response,
        Err(error) => error,
    };
    audit::record_if_denial(&app, &actor, &error, &route, from).await;
    let mut response = match wants_problem {
        true => error.into_response(),
        false => as_e2b(error),
    };
    headers::confine(response.headers_mut());
    response
}

async fn serve(app: &App, mut request: Request, actor: &mut Actor) -> Result<Response> {
    let destination = request.extensions_mut().remove();
    let Destination(naming, address) =
        destination.ok_or_else(|| Error::internal("a request for a port has no destination"))?;
    let address = address?;
    if address.port == AGENT_PORT {
        let detail = format!("port {AGENT_PORT} is the E2B agent's, which has no such path");
        return Err(Error::new(Code::FileNotFound, detail));
    }
    if let (Naming::Host(host), links::PATH) = (&naming, request.uri().path()) {
        return links::enter(app, address, host, request.uri(), OffsetDateTime::now_utc());
    }
    let credential = Credential::of(request.method(), request.headers(), &naming);
    let pass = access::admit(app, address, credential, actor).await?;
    proxy::forward(app, pass, &naming, request).await
}

/// The SDKs tell these cases apart by their status and their words.
fn as_e2b(error: Error) -> Response {
    let (status, message) = match error.code {
        Code::NotFound => (StatusCode::BAD_GATEWAY, "The sandbox was not found".into()),
        Code::InvalidState => (
            StatusCode::BAD_GATEWAY,
            format!("A running sandbox was not found: {}", error.detail),
        ),
        Code::PortClosed => (
            StatusCode::BAD_GATEWAY,
            "The sandbox is running but the port is not open".into(),
        ),
        Code::Unauthenticated => (StatusCode::FORBIDDEN, error.detail.to_string()),
        code => (code.status(), error.detail.to_string()),
    };
    let body = json!({ "code": status.as_u16(), "message": message });
    let mut response = (status, Json(body)).into_response();
    if let StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE = status {
        let soon = HeaderValue::from_static("1");
        response.headers_mut().insert(header::RETRY_AFTER, soon);
    }
    response.extensions_mut().insert(error);
    response
}
