//! The routes by which nodes reach the snapshot store.

use axum::{
    Router,
    body::Body,
    extract::{FromRequestParts, State},
    http::{StatusCode, header::CONTENT_LENGTH, request::Parts},
    response::{IntoResponse, Response},
    routing::get,
};
use bulkhead_protocol::{NodeId, node::STORE_PATH};
use bulkhead_store::Name;

use super::cluster::node_of;
use crate::{App, Error, Result, store::relay};

pub(super) fn routes() -> Router<App> {
    let object = get(read).head(size).put(write);
    Router::new().route(&format!("{STORE_PATH}/{{*object}}"), object)
}

/// The node that asks, and the object that it asks about.
struct Asked(NodeId, Name);

impl FromRequestParts<App> for Asked {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &App) -> Result<Self> {
        let node = node_of(parts.extensions.get())?;
        let path = parts.uri.path().strip_prefix(STORE_PATH);
        let name = path.and_then(|path| Name::parse(path.strip_prefix('/')?));
        let name = name.ok_or_else(|| Error::invalid("that is neither a chunk nor a manifest"))?;
        Ok(Self(node, name))
    }
}

async fn read(State(app): State<App>, Asked(node, name): Asked) -> Result<Response> {
    let sealed = relay::read(&app, node, &name).await?;
    Ok(sealed.ok_or(StatusCode::GONE).into_response())
}

async fn size(State(app): State<App>, Asked(node, name): Asked) -> Result<Response> {
    let size = relay::size(&app, node, &name).await?;
    let head = size.map(|size| [(CONTENT_LENGTH, size)]);
    Ok(head.ok_or(StatusCode::GONE).into_response())
}

async fn write(State(app): State<App>, Asked(node, name): Asked, body: Body) -> Result<()> {
    relay::write(&app, node, &name, body).await
}
