//! The operator's routes for nodes.

use axum::extract::State;
use bulkhead_protocol::{NodeId, TenantId};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};

use super::{Created, Listed, Operator, created, whole};
use crate::{
    App, Result,
    api::extract::{Json, Path},
    manage::fleet::{self, NewNodeToken, NodeSummary, NodeToken},
    paging::Page,
};

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(list_nodes))
        .routes(routes!(create_node_token))
        .routes(routes!(suspend_node))
        .routes(routes!(revoke_node))
        .routes(routes!(cordon_node))
        .routes(routes!(drain_node))
        .routes(routes!(uncordon_node))
        .routes(routes!(reserve_node, release_node))
}

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NodeReservation {
    tenant: TenantId,
}

#[derive(Debug, Serialize, ToSchema)]
struct Suspended {
    sandboxes: u32,
}

/// List the nodes
#[utoipa::path(get, path = "/v1/admin/nodes", tag = "operator",
    responses((status = OK, description = "By name", body = Page<NodeSummary>)))]
async fn list_nodes(State(app): State<App>, Operator(actor): Operator) -> Listed<NodeSummary> {
    fleet::nodes(&app, &actor).await.map(whole)
}

/// Suspend every sandbox on a node
#[utoipa::path(post, path = "/v1/admin/nodes/{id}/suspend", tag = "operator",
    responses((status = OK, description = "They are saved", body = Suspended)))]
async fn suspend_node(
    State(app): State<App>,
    Operator(actor): Operator,
    Path(id): Path<NodeId>,
) -> Result<Json<Suspended>> {
    let sandboxes = fleet::suspend_node(&app, &actor, id).await?;
    Ok(Json(Suspended { sandboxes }))
}

/// Make a one-time token with which a host joins as a node
#[utoipa::path(post, path = "/v1/admin/node-tokens", tag = "operator", request_body = NewNodeToken,
    responses((status = CREATED, description = "The token, shown only this once", body = NodeToken)))]
async fn create_node_token(
    State(app): State<App>,
    Operator(actor): Operator,
    Json(new): Json<NewNodeToken>,
) -> Created<NodeToken> {
    fleet::create_token(&app, &actor, new).await.map(created)
}

/// Shut a node out for good
#[utoipa::path(post, path = "/v1/admin/nodes/{id}/revoke", tag = "operator",
    responses((status = OK, description = "The node. Its sandboxes come back elsewhere.", body = NodeSummary)))]
async fn revoke_node(
    State(app): State<App>,
    Operator(actor): Operator,
    Path(id): Path<NodeId>,
) -> Result<Json<NodeSummary>> {
    fleet::revoke(&app, &actor, id).await?;
    fleet::node(&app, &actor, id).await.map(Json)
}

/// Keep new sandboxes off a node
#[utoipa::path(post, path = "/v1/admin/nodes/{id}/cordon", tag = "operator",
    responses((status = OK, description = "The node", body = NodeSummary)))]
async fn cordon_node(
    State(app): State<App>,
    Operator(actor): Operator,
    Path(id): Path<NodeId>,
) -> Result<Json<NodeSummary>> {
    fleet::cordon(&app, &actor, id).await.map(Json)
}

/// Cordon a node, and begin to move its sandboxes to others
#[utoipa::path(post, path = "/v1/admin/nodes/{id}/drain", tag = "operator",
    responses((status = OK, description = "The node. Its state becomes `drained`.", body = NodeSummary)))]
async fn drain_node(
    State(app): State<App>,
    Operator(actor): Operator,
    Path(id): Path<NodeId>,
) -> Result<Json<NodeSummary>> {
    fleet::drain(&app, &actor, id).await.map(Json)
}

/// End a node's cordon or drain
#[utoipa::path(post, path = "/v1/admin/nodes/{id}/uncordon", tag = "operator",
    responses((status = OK, description = "The node", body = NodeSummary)))]
async fn uncordon_node(
    State(app): State<App>,
    Operator(actor): Operator,
    Path(id): Path<NodeId>,
) -> Result<Json<NodeSummary>> {
    fleet::uncordon(&app, &actor, id).await.map(Json)
}

/// Reserve a node for one tenant
#[utoipa::path(put, path = "/v1/admin/nodes/{id}/reservation", tag = "operator", request_body = NodeReservation,
    responses((status = OK, description = "The node. Other tenants' sandboxes move off it.", body = NodeSummary)))]
async fn reserve_node(
    State(app): State<App>,
    Operator(actor): Operator,
    Path(id): Path<NodeId>,
    Json(new): Json<NodeReservation>,
) -> Result<Json<NodeSummary>> {
    let reserved = fleet::reserve(&app, &actor, id, Some(new.tenant));
    reserved.await.map(Json)
}

/// Share a node among all tenants again
#[utoipa::path(delete, path = "/v1/admin/nodes/{id}/reservation", tag = "operator",
    responses((status = OK, description = "The node", body = NodeSummary)))]
async fn release_node(
    State(app): State<App>,
    Operator(actor): Operator,
    Path(id): Path<NodeId>,
) -> Result<Json<NodeSummary>> {
    fleet::reserve(&app, &actor, id, None).await.map(Json)
}
