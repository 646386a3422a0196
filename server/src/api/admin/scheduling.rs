//! The operator's routes for where sandboxes run.

use axum::extract::State;
use bulkhead_protocol::{NodeId, TenantId};
use serde::Deserialize;
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};

use super::Operator;
use crate::{
    App, Result,
    api::extract::{Json, Path},
    manage::fleet::{self, NodeSummary},
};

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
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
