//! The HTTP API: thin handlers over the subject modules, each with its OpenAPI description.

mod admin;
pub(crate) mod auth;
pub(crate) mod cluster;
mod commands;
mod connectors;
mod events;
pub mod extract;
mod files;
mod key;
mod network;
mod objects;
mod openapi;
mod output;
mod ports;
mod sandboxes;
mod snapshots;
pub(crate) mod status;
pub(crate) mod stream;
mod templates;
mod volumes;

use std::sync::Arc;

use axum::{
    Extension, Router,
    middleware::from_fn_with_state,
    routing::{any, get},
};
use utoipa::OpenApi;
use utoipa_axum::router::OpenApiRouter;

use crate::{Actor, App, Code, Error, audit::Chain, observe, trial};

/// Every route that needs an API key.
fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::with_openapi(openapi::Base::openapi())
        .merge(sandboxes::routes())
        .merge(snapshots::routes())
        .merge(volumes::routes())
        .merge(templates::routes())
        .merge(connectors::routes())
        .merge(events::routes())
        .merge(commands::routes())
        .merge(files::routes())
        .merge(ports::routes())
        .merge(network::routes())
        .merge(admin::routes())
        .merge(key::routes())
}

pub(crate) fn router(app: &App) -> Router {
    let (keyed, mut document) = routes().split_for_parts();
    let (open, status) = status::routes().split_for_parts();
    document.merge(status);
    openapi::complete(&mut document);
    let document = Arc::new(document);

    let parameters = from_fn_with_state(document.clone(), openapi::refuse_unknown_parameters);
    let describe = async move || extract::Json(document.as_ref().clone());
    let router = keyed
        .route_layer(parameters)
        .merge(crate::mcp::routes())
        .route_layer(from_fn_with_state(app.clone(), auth::middleware))
        .merge(open)
        .route("/openapi.json", get(describe));
    finish(app, router)
}

/// For root on the admin socket, who builds system-wide templates as an operator does.
pub(crate) fn system_templates() -> Router<App> {
    let root = admin::gate::Owner(Actor::Operator, Chain::Operator);
    Router::from(templates::routes()).layer(Extension(root))
}

/// The API, and the portal for the paths that it leaves.
pub(crate) fn beside(app: &App, portal: Router<App>) -> Router {
    let portal = portal
        .route("/v1/{*unknown}", any(no_route))
        .layer(from_fn_with_state(app.clone(), observe::middleware))
        .with_state(app.clone());
    let router = router(app).reset_fallback().merge(portal);
    let router = router.layer(from_fn_with_state(app.clone(), trial::refuse));
    crate::e2b::before(app, router)
}

async fn no_route() -> Error {
    let detail = "there is no such route; /openapi.json lists them";
    Error::new(Code::NotFound, detail)
}

/// Gives a router what all of the server's have: problems for unknown routes, logs and metrics.
pub(crate) fn finish(app: &App, router: Router<App>) -> Router {
    let no_method = "this route does not take that method; /openapi.json lists those it does";
    router
        .fallback(no_route)
        .method_not_allowed_fallback(async move || Error::new(Code::MethodNotAllowed, no_method))
        .layer(from_fn_with_state(app.clone(), observe::middleware))
        .with_state(app.clone())
}
