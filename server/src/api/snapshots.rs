//! `/v1/snapshots`, and those of one sandbox.

use axum::{extract::State, http::StatusCode};
use bulkhead_protocol::{SandboxId, SnapshotId};
use serde::Deserialize;
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};

use super::extract::{Idempotent, Json, Path, Query};
use crate::{
    App, Caller, Result,
    paging::{Page, PageQuery},
    snapshots::{self, SnapshotInfo},
};

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(create_snapshot, list_sandbox_snapshots))
        .routes(routes!(list_snapshots))
        .routes(routes!(get_snapshot, delete_snapshot))
}

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewSnapshot {
    /// A label, which need not be unique.
    name: Option<String>,
    /// With `false` it has the disk alone, from which a sandbox boots.
    memory: Option<bool>,
}

/// Take a snapshot
///
/// It stays until it is deleted, even if its sandbox goes.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/snapshots", tag = "snapshots", request_body = NewSnapshot,
    params(("id" = String, Path), ("Idempotency-Key" = Option<String>, Header)),
    responses((status = CREATED, description = "It is in the store", body = SnapshotInfo)))]
async fn create_snapshot(
    State(app): State<App>,
    caller: Caller,
    Path(id): Path<SandboxId>,
    Idempotent(NewSnapshot { name, memory }, idempotency): Idempotent<NewSnapshot>,
) -> Result<(StatusCode, Json<SnapshotInfo>)> {
    let memory = memory.unwrap_or(true);
    let snapshot = snapshots::create(&app, &caller, id, name, memory, idempotency).await?;
    Ok((StatusCode::CREATED, Json(snapshot.info(&caller.settings))))
}

/// List a sandbox's snapshots
#[utoipa::path(get, path = "/v1/sandboxes/{id}/snapshots", tag = "snapshots",
    params(("id" = String, Path), PageQuery),
    responses((status = OK, description = "Newest first", body = Page<SnapshotInfo>)))]
async fn list_sandbox_snapshots(
    State(app): State<App>,
    caller: Caller,
    Path(id): Path<SandboxId>,
    Query(page): Query<PageQuery>,
) -> Result<Json<Page<SnapshotInfo>>> {
    let page = snapshots::list(&app, &caller, Some(id), &page).await?;
    Ok(Json(page.map(|snapshot| snapshot.info(&caller.settings))))
}

/// List snapshots
#[utoipa::path(get, path = "/v1/snapshots", tag = "snapshots", params(PageQuery),
    responses((status = OK, description = "Newest first", body = Page<SnapshotInfo>)))]
async fn list_snapshots(
    State(app): State<App>,
    caller: Caller,
    Query(page): Query<PageQuery>,
) -> Result<Json<Page<SnapshotInfo>>> {
    let page = snapshots::list(&app, &caller, None, &page).await?;
    Ok(Json(page.map(|snapshot| snapshot.info(&caller.settings))))
}

/// Describe a snapshot
#[utoipa::path(get, path = "/v1/snapshots/{id}", tag = "snapshots", params(("id" = String, Path)),
    responses((status = OK, description = "The snapshot", body = SnapshotInfo)))]
async fn get_snapshot(
    State(app): State<App>,
    caller: Caller,
    Path(id): Path<SnapshotId>,
) -> Result<Json<SnapshotInfo>> {
    let snapshot = snapshots::get(&app, &caller, id).await?;
    Ok(Json(snapshot.info(&caller.settings)))
}

/// Delete a snapshot
///
/// Sandboxes and snapshots that build on it stay whole.
#[utoipa::path(delete, path = "/v1/snapshots/{id}", tag = "snapshots", params(("id" = String, Path)),
    responses((status = NO_CONTENT, description = "It is gone")))]
async fn delete_snapshot(
    State(app): State<App>,
    caller: Caller,
    Path(id): Path<SnapshotId>,
) -> Result<StatusCode> {
    snapshots::delete(&app, &caller, id).await?;
    Ok(StatusCode::NO_CONTENT)
}
