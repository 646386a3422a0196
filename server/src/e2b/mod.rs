//! E2B's API, for its SDKs: a thin adapter over the same modules as `/v1`.
//!
//! Some of its paths are the portal's too, so a request is told apart by its credential.

mod agent;
mod create;
mod describe;
mod network;
mod sandboxes;
mod snapshots;
mod templates;
mod volume_files;
mod volumes;
pub mod wire;

use axum::{
    Router,
    extract::Request,
    middleware::{from_fn, from_fn_with_state},
};
use tower::ServiceExt;

use crate::{App, api, observe, ports::Addressed};

pub const API_KEY: &str = "x-api-key";
/// The version of E2B's agent whose features the server has. The SDKs hold back newer ones.
const AGENT_VERSION: &str = "0.6.4";
const DEFAULT_TIMEOUT_S: u32 = 300;
/// What comes without an API key, or deserves an answer in E2B's form when that is forgotten.
const OWN_PATHS: [&str; 3] = ["/v2/", "/v3/", "/volumecontent/"];

/// The routes that need an API key.
fn control() -> Router<App> {
    Router::new()
        .merge(sandboxes::routes())
        .merge(snapshots::routes())
        .merge(volumes::routes())
        .merge(templates::routes())
}

/// Answers what is meant for E2B, and leaves the rest to `others`.
pub(crate) fn before(app: &App, others: Router) -> Router {
    let unknown = async || {
        wire::unsupported(
            "this call",
            "its manual lists those that it does, under \"E2B SDKs\"",
        )
    };
    let own = control()
        .layer(from_fn_with_state(app.clone(), api::auth::by_header))
        .merge(agent::routes(app))
        .merge(volume_files::routes(app))
        .merge(templates::signed_routes())
        .fallback(unknown)
        .method_not_allowed_fallback(unknown)
        .layer(from_fn_with_state(app.clone(), crate::trial::refuse))
        .layer(from_fn(wire::restate_errors))
        .layer(from_fn_with_state(app.clone(), observe::middleware))
        .with_state(app.clone());
    Router::new().fallback(async move |request: Request| {
        let chosen = if is_own(&request) { own } else { others };
        chosen.oneshot(request).await
    })
}

fn is_own(request: &Request) -> bool {
    let path = request.uri().path();
    let is_native = path.starts_with("/v1/") || path == "/mcp";
    request.extensions().get::<Addressed>().is_some()
        || path == agent::FILES_PATH
        || OWN_PATHS.iter().any(|own| path.starts_with(own))
        || (request.headers().contains_key(API_KEY) && !is_native)
}
