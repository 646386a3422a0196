//! A tenant's sandboxes, snapshots, volumes and quarantines, across its apps.

use axum::{extract::State, http::StatusCode};
use bulkhead_protocol::{AppId, SandboxId, SnapshotId, VolumeId};
use serde::Deserialize;
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};

use super::{Admin, Created, Listed, created, done, whole};
use crate::{
    App, Result,
    api::{
        extract::{Json, Path, Query},
        sandboxes::Rollback,
    },
    manage::{
        Page, PageQuery,
        audit::AuditEntry,
        quarantine::{self, Quarantine, Subject},
        sandboxes::{self, Act, Moment, Search, SnapshotInfo, TenantSandbox},
        volumes::{self, TenantVolume},
    },
};

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(search_sandboxes))
        .routes(routes!(inspect_sandbox, remove_sandbox))
        .routes(routes!(get_timeline, take_snapshot))
        .routes(routes!(get_activity))
        .routes(routes!(pause_any_sandbox))
        .routes(routes!(suspend_any_sandbox))
        .routes(routes!(resume_any_sandbox))
        .routes(routes!(roll_back_any_sandbox))
        .routes(routes!(remove_snapshot))
        .routes(routes!(list_tenant_volumes))
        .routes(routes!(inspect_volume, remove_volume))
        .routes(routes!(list_quarantines))
        .routes(routes!(quarantine_sandbox, release_sandbox))
        .routes(routes!(quarantine_app, release_app))
}

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct SnapshotLabel {
    /// It need not be unique.
    name: Option<String>,
}

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewQuarantine {
    /// For admins and the audit log. It is stored in clear, and the app does not see it.
    #[serde(default)]
    reason: String,
}

/// Search the tenant's sandboxes
#[utoipa::path(get, path = "/v1/admin/sandboxes", tag = "admin", params(Search, PageQuery),
    responses((status = OK, description = "Newest first", body = Page<TenantSandbox>)))]
async fn search_sandboxes(
    State(app): State<App>,
    Admin(actor, tenant): Admin,
    Query(search): Query<Search>,
    Query(page): Query<PageQuery>,
) -> Listed<TenantSandbox> {
    sandboxes::search(&app, &actor, tenant, &search, &page)
        .await
        .map(Json)
}

/// Describe a sandbox of any app
#[utoipa::path(get, path = "/v1/admin/sandboxes/{id}", tag = "admin",
    responses((status = OK, description = "The sandbox", body = TenantSandbox)))]
async fn inspect_sandbox(
    State(app): State<App>,
    Admin(actor, tenant): Admin,
    Path(id): Path<SandboxId>,
) -> Result<Json<TenantSandbox>> {
    sandboxes::get(&app, &actor, tenant, id).await.map(Json)
}

/// Delete a sandbox of any app
#[utoipa::path(delete, path = "/v1/admin/sandboxes/{id}", tag = "admin",
    responses((status = NO_CONTENT, description = "It is gone")))]
async fn remove_sandbox(
    State(app): State<App>,
    Admin(actor, tenant): Admin,
    Path(id): Path<SandboxId>,
) -> Result<StatusCode> {
    sandboxes::delete(&app, &actor, tenant, id).await.map(done)
}

/// List a sandbox's snapshots, with the forks of each
#[utoipa::path(get, path = "/v1/admin/sandboxes/{id}/snapshots", tag = "admin", params(PageQuery),
    responses((status = OK, description = "Newest first", body = Page<Moment>)))]
async fn get_timeline(
    State(app): State<App>,
    Admin(actor, tenant): Admin,
    Path(id): Path<SandboxId>,
    Query(page): Query<PageQuery>,
) -> Listed<Moment> {
    sandboxes::timeline(&app, &actor, tenant, id, &page)
        .await
        .map(Json)
}

/// Take a snapshot of a sandbox of any app
#[utoipa::path(post, path = "/v1/admin/sandboxes/{id}/snapshots", tag = "admin", request_body = SnapshotLabel,
    responses((status = CREATED, description = "It is stored", body = SnapshotInfo)))]
async fn take_snapshot(
    State(app): State<App>,
    Admin(actor, tenant): Admin,
    Path(id): Path<SandboxId>,
    Json(new): Json<SnapshotLabel>,
) -> Created<SnapshotInfo> {
    sandboxes::snapshot(&app, &actor, tenant, id, new.name)
        .await
        .map(created)
}

/// List a sandbox's commands and file transfers
#[utoipa::path(get, path = "/v1/admin/sandboxes/{id}/activity", tag = "admin", params(PageQuery),
    responses((status = OK, description = "Newest first", body = Page<AuditEntry>)))]
async fn get_activity(
    State(app): State<App>,
    Admin(actor, tenant): Admin,
    Path(id): Path<SandboxId>,
    Query(page): Query<PageQuery>,
) -> Listed<AuditEntry> {
    sandboxes::activity(&app, &actor, tenant, id, &page)
        .await
        .map(Json)
}

/// Pause a sandbox of any app
#[utoipa::path(post, path = "/v1/admin/sandboxes/{id}/pause", tag = "admin",
    responses((status = OK, description = "The sandbox", body = TenantSandbox)))]
async fn pause_any_sandbox(
    State(app): State<App>,
    Admin(actor, tenant): Admin,
    Path(id): Path<SandboxId>,
) -> Result<Json<TenantSandbox>> {
    sandboxes::act(&app, &actor, tenant, id, Act::Pause)
        .await
        .map(Json)
}

/// Suspend a sandbox of any app
#[utoipa::path(post, path = "/v1/admin/sandboxes/{id}/suspend", tag = "admin",
    responses((status = OK, description = "The sandbox", body = TenantSandbox)))]
async fn suspend_any_sandbox(
    State(app): State<App>,
    Admin(actor, tenant): Admin,
    Path(id): Path<SandboxId>,
) -> Result<Json<TenantSandbox>> {
    sandboxes::act(&app, &actor, tenant, id, Act::Suspend)
        .await
        .map(Json)
}

/// Resume a sandbox of any app
#[utoipa::path(post, path = "/v1/admin/sandboxes/{id}/resume", tag = "admin",
    responses((status = OK, description = "The sandbox", body = TenantSandbox)))]
async fn resume_any_sandbox(
    State(app): State<App>,
    Admin(actor, tenant): Admin,
    Path(id): Path<SandboxId>,
) -> Result<Json<TenantSandbox>> {
    sandboxes::act(&app, &actor, tenant, id, Act::Resume)
        .await
        .map(Json)
}

/// Roll back a sandbox of any app
#[utoipa::path(post, path = "/v1/admin/sandboxes/{id}/rollback", tag = "admin", request_body = Rollback,
    responses((status = OK, description = "The sandbox", body = TenantSandbox)))]
async fn roll_back_any_sandbox(
    State(app): State<App>,
    Admin(actor, tenant): Admin,
    Path(id): Path<SandboxId>,
    Json(to): Json<Rollback>,
) -> Result<Json<TenantSandbox>> {
    sandboxes::act(&app, &actor, tenant, id, Act::Rollback(to.snapshot))
        .await
        .map(Json)
}

/// Delete a snapshot of any app
#[utoipa::path(delete, path = "/v1/admin/snapshots/{id}", tag = "admin",
    responses((status = NO_CONTENT, description = "It is gone")))]
async fn remove_snapshot(
    State(app): State<App>,
    Admin(actor, tenant): Admin,
    Path(id): Path<SnapshotId>,
) -> Result<StatusCode> {
    sandboxes::delete_snapshot(&app, &actor, tenant, id)
        .await
        .map(done)
}

/// List the tenant's volumes
#[utoipa::path(get, path = "/v1/admin/volumes", tag = "admin", params(PageQuery),
    responses((status = OK, description = "Newest first", body = Page<TenantVolume>)))]
async fn list_tenant_volumes(
    State(app): State<App>,
    Admin(actor, tenant): Admin,
    Query(page): Query<PageQuery>,
) -> Listed<TenantVolume> {
    volumes::list(&app, &actor, tenant, &page).await.map(Json)
}

/// Describe a volume of any app
#[utoipa::path(get, path = "/v1/admin/volumes/{id}", tag = "admin",
    responses((status = OK, description = "The volume", body = TenantVolume)))]
async fn inspect_volume(
    State(app): State<App>,
    Admin(actor, tenant): Admin,
    Path(id): Path<VolumeId>,
) -> Result<Json<TenantVolume>> {
    volumes::get(&app, &actor, tenant, id).await.map(Json)
}

/// Delete a volume of any app
#[utoipa::path(delete, path = "/v1/admin/volumes/{id}", tag = "admin",
    responses((status = NO_CONTENT, description = "It is gone")))]
async fn remove_volume(
    State(app): State<App>,
    Admin(actor, tenant): Admin,
    Path(id): Path<VolumeId>,
) -> Result<StatusCode> {
    volumes::delete(&app, &actor, tenant, id).await.map(done)
}

/// List the quarantines in force
#[utoipa::path(get, path = "/v1/admin/quarantines", tag = "admin",
    responses((status = OK, description = "Newest first", body = Page<Quarantine>)))]
async fn list_quarantines(
    State(app): State<App>,
    Admin(actor, tenant): Admin,
) -> Listed<Quarantine> {
    quarantine::list(&app, &actor, tenant).await.map(whole)
}

/// Put a sandbox in quarantine
#[utoipa::path(put, path = "/v1/admin/sandboxes/{id}/quarantine", tag = "admin", request_body = NewQuarantine,
    responses((status = OK, description = "It is in force", body = Quarantine)))]
async fn quarantine_sandbox(
    State(app): State<App>,
    Admin(actor, tenant): Admin,
    Path(id): Path<SandboxId>,
    Json(new): Json<NewQuarantine>,
) -> Result<Json<Quarantine>> {
    quarantine::impose(&app, &actor, tenant, Subject::Sandbox(id), &new.reason)
        .await
        .map(Json)
}

/// Lift a sandbox's quarantine
#[utoipa::path(delete, path = "/v1/admin/sandboxes/{id}/quarantine", tag = "admin",
    responses((status = NO_CONTENT, description = "It is lifted")))]
async fn release_sandbox(
    State(app): State<App>,
    Admin(actor, tenant): Admin,
    Path(id): Path<SandboxId>,
) -> Result<StatusCode> {
    quarantine::lift(&app, &actor, tenant, Subject::Sandbox(id))
        .await
        .map(done)
}

/// Put an app in quarantine
#[utoipa::path(put, path = "/v1/admin/apps/{id}/quarantine", tag = "admin", request_body = NewQuarantine,
    responses((status = OK, description = "It is in force", body = Quarantine)))]
async fn quarantine_app(
    State(app): State<App>,
    Admin(actor, tenant): Admin,
    Path(id): Path<AppId>,
    Json(new): Json<NewQuarantine>,
) -> Result<Json<Quarantine>> {
    quarantine::impose(&app, &actor, tenant, Subject::App(id), &new.reason)
        .await
        .map(Json)
}

/// Lift an app's quarantine
#[utoipa::path(delete, path = "/v1/admin/apps/{id}/quarantine", tag = "admin",
    responses((status = NO_CONTENT, description = "It is lifted")))]
async fn release_app(
    State(app): State<App>,
    Admin(actor, tenant): Admin,
    Path(id): Path<AppId>,
) -> Result<StatusCode> {
    quarantine::lift(&app, &actor, tenant, Subject::App(id))
        .await
        .map(done)
}
