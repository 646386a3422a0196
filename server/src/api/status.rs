//! The routes that need no key.

use axum::{extract::State, http::header, response::IntoResponse};
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{App, Code, Error, Result, nodes};

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(health))
        .routes(routes!(readiness))
        .routes(routes!(metrics))
}

/// Check that the server runs
#[utoipa::path(get, path = "/healthz", tag = "status", security(()),
    responses((status = OK, description = "It runs", body = String)))]
async fn health() -> &'static str {
    "ok\n"
}

/// Check that sandboxes can start
#[utoipa::path(get, path = "/readyz", tag = "status", security(()),
    responses((status = OK, description = "It has its database and a ready node", body = String)))]
async fn readiness(State(app): State<App>) -> Result<&'static str> {
    match count_ready(&app, &all_nodes(&app).await?) {
        0 => Err(Error::new(
            Code::NodeUnavailable,
            "no node is ready; see `bulkhead node ls`",
        )),
        _ => Ok("ok\n"),
    }
}

/// Read the metrics
#[utoipa::path(get, path = "/metrics", tag = "status", security(()),
    responses((status = OK, description = "OpenMetrics text, for Prometheus", body = String,
        content_type = "application/openmetrics-text")))]
pub(crate) async fn metrics(State(app): State<App>) -> Result<impl IntoResponse> {
    let (metrics, nodes) = (&app.metrics, all_nodes(&app).await.unwrap_or_default());
    metrics.nodes_ready.set(count_ready(&app, &nodes));
    metrics.database_up.set(app.db.is_up().into());
    let format = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    let text = metrics.render(&nodes::metrics::of(&app, &nodes))?;
    Ok(([(header::CONTENT_TYPE, format)], text))
}

async fn all_nodes(app: &App) -> Result<Vec<nodes::Node>> {
    nodes::list(&mut *app.db.lookup().await?).await
}

fn count_ready(app: &App, nodes: &[nodes::Node]) -> i64 {
    let ready = |node: &nodes::Node| i64::from(node.is_ready_since(app.started_at));
    nodes.iter().map(ready).sum()
}
