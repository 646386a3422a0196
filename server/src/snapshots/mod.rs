//! Snapshots: a sandbox's device state, memory, disk and volumes at one moment.
//!
//! ```text
//! pending ─ commit ─► kept ─ deleted or expired ─► hidden ─ no sandbox builds on it ─► no row
//!    └─ abandoned ─► no row                        Collection frees what no row accounts for.
//! ```

pub mod collection;
pub mod expiry;
pub mod named;
mod retention;
pub mod rolling;
mod take;
mod write;

use bulkhead_protocol::{
    AppId, SandboxId, SnapshotId, TenantId, egress::Narrowing, node::Platform, software::Software,
};
use futures::FutureExt;
use serde::Serialize;
use sqlx::PgConnection;
use time::{Duration, OffsetDateTime};
use utoipa::ToSchema;

pub use self::{
    take::{Order, named, take},
    write::{Written, write_volumes},
};
use crate::{
    Actor, App, Caller, Error, Result, Scope, audit,
    idempotency::Idempotency,
    manage::quarantine,
    names,
    paging::{Created, Page, PageQuery},
    sandboxes::{self, Operation, Sandbox, Shape},
    scheduling::placement::Boot,
    tenants::Settings,
    volumes::Mounted,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, ToSchema, sqlx::Type)]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
pub enum SnapshotKind {
    /// The app asked for it. It stays until the app deletes it.
    Named,
    Rolling,
    Suspend,
    Fork,
    /// Taken just before a rollback, to undo it.
    Rollback,
    /// Taken when a volume was attached or detached.
    Volume,
}

/// A snapshot that has been committed.
#[derive(Debug, Clone, sqlx::FromRow)]
pub struct Snapshot {
    pub id: SnapshotId,
    pub sandbox_id: SandboxId,
    pub kind: SnapshotKind,
    pub name: Option<String>,
    pub parent_id: Option<SnapshotId>,
    /// What nodes and the store know it as.
    pub files_id: SnapshotId,
    /// Where it was taken.
    pub node_id: Option<bulkhead_protocol::NodeId>,
    #[sqlx(flatten)]
    pub shape: Shape,
    /// Sealed for `sandbox_id`.
    pub sealed_env: Option<Vec<u8>>,
    #[sqlx(json)]
    pub network: Narrowing,
    #[sqlx(json)]
    pub mounts: Vec<Mounted>,
    #[sqlx(json)]
    pub platform: Platform,
    #[sqlx(json)]
    pub software: Software,
    /// Without it, a sandbox that starts from it boots its disk.
    pub has_memory: bool,
    pub stored_bytes: i64,
    pub read_bytes: i64,
    pub frozen_ms: f64,
    pub created_at: OffsetDateTime,
}

/// A snapshot, as its app sees it.
#[derive(Debug, Serialize, ToSchema)]
#[schema(as = Snapshot)]
pub struct SnapshotInfo {
    pub id: SnapshotId,
    pub sandbox: SandboxId,
    pub name: Option<String>,
    pub kind: SnapshotKind,
    /// The snapshot that the sandbox had last taken or been restored from.
    pub parent: Option<SnapshotId>,
    /// What it added to the store.
    pub stored_bytes: i64,
    /// What the node read to store it.
    pub read_bytes: i64,
    /// How long the VM stood still for the capture.
    pub frozen_ms: f64,
    #[serde(with = "time::serde::rfc3339")]
    pub created_at: OffsetDateTime,
    /// Null for a named snapshot. A rolling one may be thinned out sooner.
    #[serde(with = "time::serde::rfc3339::option")]
    pub expires_at: Option<OffsetDateTime>,
}

impl Snapshot {
    /// Where its memory image was made, if a sandbox of this shape would be restored from that.
    pub fn image(&self, shape: &Shape, boot: Boot) -> Option<(&Platform, Boot)> {
        (self.has_memory && self.shape.size() == shape.size()).then_some((&self.platform, boot))
    }

    /// What copies of its volumes take of the disk quota.
    pub fn volumes_mib(&self) -> u64 {
        self.mounts
            .iter()
            .map(|mount| u64::from(mount.size_mib))
            .sum()
    }

    pub fn info(self, settings: &Settings) -> SnapshotInfo {
        let retention = Duration::seconds(settings.snapshot_retention_s.into());
        SnapshotInfo {
            id: self.id,
            sandbox: self.sandbox_id,
            name: self.name,
            kind: self.kind,
            parent: self.parent_id,
            stored_bytes: self.stored_bytes,
            read_bytes: self.read_bytes,
            frozen_ms: self.frozen_ms,
            created_at: self.created_at,
            expires_at: (self.kind != SnapshotKind::Named).then(|| self.created_at + retention),
        }
    }
}

fn not_found() -> Error {
    Error::not_found("snapshot")
}

pub async fn create(
    app: &App,
    caller: &Caller,
    sandbox: SandboxId,
    name: Option<String>,
    memory: bool,
    mut idempotency: Idempotency,
) -> Result<Snapshot> {
    caller.require(Scope::Lifecycle)?;
    name.iter()
        .try_for_each(|name| names::check("snapshot", name))?;
    if let Some(id) = idempotency.earlier(app).await? {
        return find(app, caller, id).await;
    }
    let order = Order {
        name,
        memory,
        idempotency,
        ..SnapshotKind::Named.order()
    };
    Operation::Snapshot
        .request(app, caller, sandbox, |claim| {
            take::named(claim, order).boxed()
        })
        .await
}

pub async fn get(app: &App, caller: &Caller, id: SnapshotId) -> Result<Snapshot> {
    caller.require(Scope::Read)?;
    find(app, caller, id).await
}

/// One of the caller's own snapshots. The scope is for the caller of this to check.
pub async fn find(app: &App, caller: &Caller, id: SnapshotId) -> Result<Snapshot> {
    find_in(&mut *app.db.tenant(caller.tenant).await?, caller.app, id).await
}

pub async fn find_in(db: &mut PgConnection, owner: AppId, id: SnapshotId) -> Result<Snapshot> {
    let found =
        sqlx::query_as("SELECT * FROM snapshots WHERE id = $1 AND app_id = $2 AND status = 'kept'");
    found
        .bind(id)
        .bind(owner)
        .fetch_optional(db)
        .await?
        .ok_or_else(not_found)
}

/// All of the caller's snapshots, or those of one sandbox.
pub async fn list(
    app: &App,
    caller: &Caller,
    sandbox: Option<SandboxId>,
    page: &PageQuery,
) -> Result<Page<Snapshot>> {
    caller.require(Scope::Read)?;
    if let Some(sandbox) = sandbox {
        sandboxes::find(app, caller, sandbox).await?;
    }
    let (limit, (time, id)) = (page.limit()?, Created::before(page)?);
    let snapshots = sqlx::query_as(
        "SELECT * FROM snapshots
         WHERE app_id = $1 AND status = 'kept' AND ($2::text IS NULL OR sandbox_id = $2)
             AND (created_at, id) < ($3, $4)
         ORDER BY created_at DESC, id DESC LIMIT $5 + 1",
    )
    .bind(caller.app)
    .bind(sandbox)
    .bind(time)
    .bind(id)
    .bind(i64::from(limit))
    .fetch_all(&mut *app.db.tenant(caller.tenant).await?)
    .await?;
    Ok(Page::new(snapshots, limit, |last: &Snapshot| {
        Created::key(last.created_at, last.id)
    }))
}

/// A sandbox that builds on the snapshot stays whole.
pub async fn delete(app: &App, caller: &Caller, id: SnapshotId) -> Result<()> {
    caller.require(Scope::Lifecycle)?;
    delete_as(app, &caller.actor(), caller.tenant, caller.app, id).await
}

/// The actor's right is for the caller of this to check.
pub async fn delete_as(
    app: &App,
    actor: &Actor,
    tenant: TenantId,
    owner: AppId,
    id: SnapshotId,
) -> Result<()> {
    let mut tx = app.db.tenant(tenant).await?;
    let sandbox = find_in(&mut tx, owner, id).await?.sandbox_id;
    quarantine::check(&mut tx, tenant, owner, Some(sandbox)).await?;
    crate::templates::check_unused(&mut tx, id).await?;
    let hide = sqlx::query(
        "UPDATE snapshots SET status = 'hidden'
         WHERE id = $1 AND app_id = $2 AND status = 'kept' RETURNING id",
    );
    hide.bind(id)
        .bind(owner)
        .fetch_optional(&mut *tx)
        .await?
        .ok_or_else(not_found)?;
    let entry = audit::Entry::new("snapshot.delete", id);
    audit::record(app, &mut tx, tenant, actor, entry).await?;
    Ok(tx.commit().await?)
}

/// The sandbox's base, even if the app has deleted it.
pub async fn base_of(app: &App, sandbox: &Sandbox) -> Result<Option<Snapshot>> {
    let mut tx = app.db.tenant(sandbox.tenant_id).await?;
    let base = sqlx::query_as("SELECT * FROM snapshots WHERE id = $1").bind(sandbox.base);
    Ok(base.fetch_optional(&mut *tx).await?)
}

/// Keeps the row from going before this transaction has made a sandbox refer to it.
pub async fn pin(db: &mut PgConnection, id: SnapshotId) -> Result<()> {
    let row = sqlx::query("SELECT FROM snapshots WHERE id = $1 FOR KEY SHARE").bind(id);
    row.fetch_optional(db)
        .await?
        .map(drop)
        .ok_or_else(not_found)
}

/// Gives up whatever snapshot an earlier holder of the sandbox's claim was writing.
pub async fn abandon_pending(db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
    let pending = sqlx::query("DELETE FROM snapshots WHERE sandbox_id = $1 AND status = 'pending'");
    if pending
        .bind(sandbox.id)
        .execute(&mut *db)
        .await?
        .rows_affected()
        > 0
    {
        collection::request(db, sandbox.tenant_id).await?;
    }
    Ok(())
}

/// Only named snapshots outlive their sandbox.
pub async fn drop_with_sandbox(db: &mut PgConnection, sandbox: &Sandbox) -> Result<()> {
    sqlx::query(
        "UPDATE snapshots SET status = 'hidden'
         WHERE sandbox_id = $1 AND status = 'kept' AND kind <> 'named'",
    )
    .bind(sandbox.id)
    .execute(&mut *db)
    .await?;
    abandon_pending(db, sandbox).await?;
    collection::request(db, sandbox.tenant_id).await
}

/// The VMM versions that it takes to load every snapshot's memory.
pub(crate) async fn vmm_versions(app: &App) -> Result<Vec<String>> {
    let query =
        "SELECT DISTINCT platform->>'vmm_version' FROM snapshots WHERE platform IS NOT NULL";
    Ok(sqlx::query_scalar(query).fetch_all(app.db.pool()).await?)
}
