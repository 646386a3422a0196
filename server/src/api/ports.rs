//! `/v1/sandboxes/{id}/ports`.

use axum::{
    extract::{Request, State},
    http::{HeaderMap, StatusCode, Uri},
    response::Response,
};
use bulkhead_protocol::SandboxId;
use time::OffsetDateTime;
use utoipa_axum::{router::OpenApiRouter, routes};

use super::extract::{Json, Path};
use crate::{
    App, Caller, Error, Result,
    ports::{self, Address, Directions, Link, NewLink},
};

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(get_port))
        .routes(routes!(create_port_link))
        .routes(routes!(open_port_tunnel))
}

/// Say how to reach an HTTP or WebSocket server in a sandbox
#[utoipa::path(get, path = "/v1/sandboxes/{id}/ports/{port}", tag = "ports",
    params(("id" = SandboxId, Path), ("port" = u16, Path)),
    responses((status = OK, description = "Whether or not the port is open", body = Directions)))]
async fn get_port(
    State(app): State<App>,
    caller: Caller,
    Path((id, port)): Path<(SandboxId, String)>,
    uri: Uri,
    headers: HeaderMap,
) -> Result<Json<Directions>> {
    let host = ports::authority(&uri, &headers);
    let host = host.ok_or_else(|| Error::invalid("the request names no host"))?;
    let address = Address::new(id, &port)?;
    let directions = ports::directions(&app, &caller, address, host.as_str()).await;
    directions.map(Json)
}

/// Make a link that admits a browser to a port
#[utoipa::path(post, path = "/v1/sandboxes/{id}/ports/{port}/links", tag = "ports", request_body = NewLink,
    params(("id" = SandboxId, Path), ("port" = u16, Path)),
    responses((status = CREATED, description = "Valid for five minutes", body = Link)))]
async fn create_port_link(
    State(app): State<App>,
    caller: Caller,
    Path((id, port)): Path<(SandboxId, String)>,
    Json(new): Json<NewLink>,
) -> Result<(StatusCode, Json<Link>)> {
    let address = Address::new(id, &port)?;
    let link = ports::link(&app, &caller, address, new, OffsetDateTime::now_utc()).await?;
    Ok((StatusCode::CREATED, Json(link)))
}

/// Connect to a TCP port, with `Upgrade: bulkhead-tcp` over HTTP/1.1
#[utoipa::path(get, path = "/v1/sandboxes/{id}/ports/{port}/tunnel", tag = "ports",
    params(("id" = SandboxId, Path), ("port" = u16, Path)),
    responses((status = SWITCHING_PROTOCOLS, description = "Raw bytes follow, both ways")))]
async fn open_port_tunnel(
    State(app): State<App>,
    caller: Caller,
    Path((id, port)): Path<(SandboxId, String)>,
    request: Request,
) -> Result<Response> {
    let address = Address::new(id, &port)?;
    Box::pin(ports::tunnel::open(&app, &caller, address, request)).await
}
