//! Volumes: disks that outlive sandboxes, and that one sandbox at a time mounts.
//!
//! A volume's content is one part in the store. Each snapshot of its sandbox advances it.

pub mod access;
mod attach;
mod holding;

use bulkhead_protocol::{AppId, SandboxId, TenantId, VolumeId};
use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::PgConnection;
use time::OffsetDateTime;
use utoipa::ToSchema;

pub use self::{
    attach::{attach, detach, mount, plug_in},
    holding::{
        Attachment, Mounted, advance, content, contents, copy, release, release_unmounted, reserve,
        reserve_for_rollback,
    },
};
use crate::{
    Actor, App, Caller, Code, Error, Result, Scope, audit,
    idempotency::Idempotency,
    manage::quarantine,
    names,
    paging::{Created, Page, PageQuery},
    sandboxes::within,
    snapshots::collection,
    tenants,
    usage::Usage,
};

const DEFAULT_SIZE_MIB: u32 = 1024;
const SIZE_MIB: std::ops::RangeInclusive<u32> = 16..=1024 * 1024;

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewVolume {
    /// Unique within the app.
    pub name: String,
    /// 1024 by default.
    pub size_mib: Option<u32>,
}

#[derive(Debug, Serialize, ToSchema, sqlx::FromRow)]
pub struct Volume {
    pub id: VolumeId,
    pub name: String,
    #[sqlx(try_from = "i32")]
    pub size_mib: u32,
    /// The sandbox that has it.
    #[sqlx(rename = "sandbox_id")]
    pub sandbox: Option<SandboxId>,
    /// It is a fork's copy of a volume, and is deleted with this sandbox unless it is detached first.
    pub private_to: Option<SandboxId>,
    #[serde(with = "time::serde::rfc3339")]
    pub created_at: OffsetDateTime,
}

fn not_found() -> Error {
    Error::not_found("volume")
}

pub async fn create(
    app: &App,
    caller: &Caller,
    request: NewVolume,
    mut idempotency: Idempotency,
) -> Result<Volume> {
    caller.require(Scope::Lifecycle)?;
    names::check("volume", &request.name)?;
    let size_mib = within(
        "size_mib",
        request.size_mib.unwrap_or(DEFAULT_SIZE_MIB),
        SIZE_MIB,
    )?;
    let earlier = idempotency.earlier(app).await?;
    let mut tx = app.db.tenant(caller.tenant).await?;
    if let Some(id) = earlier {
        return find(&mut tx, caller, id).await;
    }
    let quotas = tenants::lock(&mut tx, caller.tenant).await?.quotas;
    Usage::of(&mut tx, caller.tenant)
        .await?
        .check_disk(&quotas, size_mib.into())?;
    let volume: Volume = sqlx::query_as(
        "INSERT INTO volumes (id, tenant_id, app_id, name, size_mib) VALUES ($1, $2, $3, $4, $5)
         ON CONFLICT (tenant_id, app_id, name) DO NOTHING RETURNING *",
    )
    .bind(VolumeId::random())
    .bind(caller.tenant)
    .bind(caller.app)
    .bind(&request.name)
    .bind(i64::from(size_mib))
    .fetch_optional(&mut *tx)
    .await?
    .ok_or_else(|| {
        Error::new(
            Code::Conflict,
            format!("the app has a volume {:?} already", request.name),
        )
    })?;
    idempotency.record(&mut tx, &volume.id).await?;
    let entry = audit::Entry::new("volume.create", volume.id)
        .detail(json!({ "name": volume.name, "size_mib": size_mib }));
    audit::record(app, &mut tx, caller.tenant, &caller.actor(), entry).await?;
    tx.commit().await?;
    Ok(volume)
}

pub async fn get(app: &App, caller: &Caller, id: VolumeId) -> Result<Volume> {
    caller.require(Scope::Read)?;
    find(&mut *app.db.tenant(caller.tenant).await?, caller, id).await
}

async fn find(db: &mut PgConnection, caller: &Caller, id: VolumeId) -> Result<Volume> {
    let found = sqlx::query_as("SELECT * FROM volumes WHERE id = $1 AND app_id = $2");
    found
        .bind(id)
        .bind(caller.app)
        .fetch_optional(db)
        .await?
        .ok_or_else(not_found)
}

pub async fn list(app: &App, caller: &Caller, page: &PageQuery) -> Result<Page<Volume>> {
    caller.require(Scope::Read)?;
    let (limit, (time, id)) = (page.limit()?, Created::before(page)?);
    let volumes = sqlx::query_as(
        "SELECT * FROM volumes WHERE app_id = $1 AND (created_at, id) < ($2, $3)
         ORDER BY created_at DESC, id DESC LIMIT $4 + 1",
    )
    .bind(caller.app)
    .bind(time)
    .bind(id)
    .bind(i64::from(limit))
    .fetch_all(&mut *app.db.tenant(caller.tenant).await?)
    .await?;
    Ok(Page::new(volumes, limit, |last: &Volume| {
        Created::key(last.created_at, last.id)
    }))
}

/// Snapshots that were taken with the volume keep their copy of it.
pub async fn delete(app: &App, caller: &Caller, id: VolumeId) -> Result<()> {
    caller.require(Scope::Lifecycle)?;
    delete_as(app, &caller.actor(), caller.tenant, caller.app, id).await
}

/// The actor's right is for the caller of this to check.
pub async fn delete_as(
    app: &App,
    actor: &Actor,
    tenant: TenantId,
    owner: AppId,
    id: VolumeId,
) -> Result<()> {
    let mut tx = app.db.tenant(tenant).await?;
    let deleted = sqlx::query_as("DELETE FROM volumes WHERE id = $1 AND app_id = $2 RETURNING *");
    let deleted = deleted
        .bind(id)
        .bind(owner)
        .fetch_optional(&mut *tx)
        .await?;
    deleted
        .ok_or_else(not_found)
        .and_then(|volume: Volume| volume.check_free())?;
    quarantine::check(&mut tx, tenant, owner, None).await?;
    collection::request(&mut tx, tenant).await?;
    let entry = audit::Entry::new("volume.delete", id);
    audit::record(app, &mut tx, tenant, actor, entry).await?;
    Ok(tx.commit().await?)
}

impl Volume {
    fn check_free(&self) -> Result<()> {
        self.sandbox.map_or(Ok(()), |sandbox| {
            let detail = format!(
                "volume {:?} is attached to sandbox {sandbox}; detach it first",
                self.name
            );
            Err(Error::new(Code::VolumeInUse, detail))
        })
    }
}
