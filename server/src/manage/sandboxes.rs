//! A tenant's sandboxes, across its apps. An admin can watch and stop them, but not reach inside.

use bulkhead_protocol::{AppId, SandboxId, SnapshotId, TenantId};
use futures::FutureExt;
use serde::{Deserialize, Serialize};
use sqlx::FromRow;
use time::OffsetDateTime;
use utoipa::{IntoParams, ToSchema};

use super::{Page, PageQuery};
use crate::{
    Actor, App, Error, Result, Right,
    audit::{self, AuditEntry, Filter},
    names,
    paging::Created,
    sandboxes::{Operation, Sandbox, Target, Work, not_found},
    snapshots::{self, Order, Snapshot},
    tenants,
};
pub use crate::{
    sandboxes::{Cause, LastStart, MountInfo, OnIdle, Parent, Policy, SandboxInfo, Shape, State},
    snapshots::{SnapshotInfo, SnapshotKind},
};

const BY_ADMIN: &str = "an admin asked for it";

#[derive(Debug, Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Search {
    /// Any part of its id, its app's name, its template, or a `key=value` of its metadata.
    pub q: Option<String>,
    #[param(value_type = Option<String>)]
    pub app: Option<AppId>,
    #[param(inline)]
    pub state: Option<State>,
    pub quarantined: Option<bool>,
    /// Whether anything is in its `outdated`.
    pub outdated: Option<bool>,
    /// Only those that came from this sandbox.
    #[param(value_type = Option<String>)]
    pub parent: Option<SandboxId>,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct TenantSandbox {
    pub app_id: AppId,
    /// The app's name.
    pub app: String,
    /// When it was last used.
    #[serde(with = "time::serde::rfc3339")]
    pub active_at: OffsetDateTime,
    /// What it runs, or would resume, that a new sandbox would get another version of.
    pub outdated: Vec<Component>,
    #[serde(flatten)]
    pub sandbox: SandboxInfo,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, ToSchema, sqlx::Type)]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
pub enum Component {
    /// The guest's kernel, or its daemon.
    Kernel,
    Template,
    Vmm,
}

/// A snapshot on a sandbox's timeline.
#[derive(Debug, Serialize, ToSchema)]
pub struct Moment {
    #[serde(flatten)]
    pub snapshot: SnapshotInfo,
    /// A quarantine keeps it from expiring and from being deleted.
    pub held: bool,
    /// The sandboxes that were made from it.
    pub forks: Vec<SandboxId>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Act {
    Pause,
    Suspend,
    Resume,
    Rollback(SnapshotId),
}

#[derive(FromRow)]
struct Row {
    app: String,
    active_at: OffsetDateTime,
    outdated: Vec<Component>,
    #[sqlx(flatten)]
    sandbox: Sandbox,
}

async fn describe(app: &App, rows: Vec<Row>) -> Result<Vec<TenantSandbox>> {
    let sandboxes = rows.iter().map(|row| row.sandbox.clone()).collect();
    let described = rows
        .into_iter()
        .zip(SandboxInfo::all(app, sandboxes).await?);
    Ok(Vec::from_iter(described.map(|(row, sandbox)| {
        TenantSandbox {
            app_id: row.sandbox.app_id,
            app: row.app,
            active_at: row.active_at,
            outdated: row.outdated,
            sandbox,
        }
    })))
}

/// Newest first.
pub async fn search(
    app: &App,
    actor: &Actor,
    tenant: TenantId,
    search: &Search,
    page: &PageQuery,
) -> Result<Page<TenantSandbox>> {
    actor.require(Right::Inspect(tenant))?;
    let (limit, (time, id)) = (page.limit()?, Created::before(page)?);
    let text = search.q.as_deref().map(str::trim);
    let candidates = match text {
        Some(text) => candidates(app, tenant, text).await?,
        None => None,
    };
    let rows: Vec<Row> = sqlx::query_as(
        "SELECT s.*, a.name AS app, outdated(s) FROM sandboxes s JOIN apps a ON a.id = s.app_id
         WHERE s.tenant_id = $1 AND (s.created_at, s.id) < ($2, $3) AND ($11::text[] IS NULL OR s.id = ANY($11))
             AND ($5::text IS NULL OR app_id = $5) AND ($6::text IS NULL OR state = $6)
             AND ($7::boolean IS NULL OR quarantined = $7) AND ($8::text IS NULL OR parent_sandbox = $8)
             AND ($10::boolean IS NULL OR (outdated(s) <> '{}') = $10)
             AND ($9::text IS NULL OR EXISTS (
                 SELECT FROM (VALUES (s.id), (a.name), (template)
                              UNION ALL SELECT key || '=' || value FROM jsonb_each_text(metadata)) texts (text)
                 WHERE strpos(lower(text), lower($9)) > 0))
         ORDER BY s.created_at DESC, s.id DESC LIMIT $4 + 1",
    )
    .bind(tenant)
    .bind(time)
    .bind(id)
    .bind(i64::from(limit))
    .bind(search.app)
    .bind(search.state)
    .bind(search.quarantined)
    .bind(search.parent)
    .bind(text)
    .bind(search.outdated)
    .bind(candidates)
    // Which index serves depends on the filters.
    .persistent(false)
    .fetch_all(&mut *app.db.tenant(tenant).await?)
    .await?;
    let key = |Row { sandbox, .. }: &Row| Created::key(sandbox.created_at, sandbox.id);
    let Page { items, next } = Page::new(rows, limit, key);
    let items = describe(app, items).await?;
    Ok(Page { items, next })
}

/// The only sandboxes that can have `text`, if they are few. If they are many, reading the newest
/// soon fills a page. It runs outside row-level security, under which `LIKE` may use no index.
async fn candidates(app: &App, tenant: TenantId, text: &str) -> Result<Option<Vec<SandboxId>>> {
    const MANY: u16 = 1000;
    let literal = (text.replace('\\', r"\\").replace('%', r"\%")).replace('_', r"\_");
    let found = sqlx::query_scalar(
        "SELECT id FROM sandboxes WHERE tenant_id = $1 AND searched_text(id, template, metadata) LIKE lower($2)
         UNION ALL
         SELECT s.id FROM apps a, LATERAL (SELECT id FROM sandboxes WHERE app_id = a.id LIMIT $3) s
         WHERE a.tenant_id = $1 AND lower(a.name) LIKE lower($2)
         LIMIT $3",
    )
    .bind(tenant)
    .bind(format!("%{literal}%"))
    .bind(i64::from(MANY))
    .persistent(false)
    .fetch_all(&mut *app.db.connection().await?)
    .await?;
    Ok((found.len() < MANY.into()).then_some(found))
}

pub async fn get(
    app: &App,
    actor: &Actor,
    tenant: TenantId,
    id: SandboxId,
) -> Result<TenantSandbox> {
    actor.require(Right::Inspect(tenant))?;
    let row: Option<Row> = sqlx::query_as(
        "SELECT s.*, a.name AS app, outdated(s) FROM sandboxes s JOIN apps a ON a.id = s.app_id WHERE s.id = $1",
    )
    .bind(id)
    .fetch_optional(&mut *app.db.tenant(tenant).await?)
    .await?;
    let described = describe(app, Vec::from_iter(row)).await?.pop();
    described.ok_or_else(not_found)
}

/// Its snapshots, newest first.
pub async fn timeline(
    app: &App,
    actor: &Actor,
    tenant: TenantId,
    id: SandboxId,
    page: &PageQuery,
) -> Result<Page<Moment>> {
    #[derive(FromRow)]
    struct Row {
        forks: Vec<SandboxId>,
        #[sqlx(flatten)]
        snapshot: Snapshot,
    }

    let held = get(app, actor, tenant, id).await?.sandbox.quarantined;
    let (limit, (time, before)) = (page.limit()?, Created::before(page)?);
    let mut tx = app.db.tenant(tenant).await?;
    let settings = tenants::get(&mut tx, tenant).await?.settings;
    let rows: Vec<Row> = sqlx::query_as(
        "SELECT *, ARRAY(SELECT id FROM sandboxes WHERE parent_snapshot = p.id ORDER BY created_at) AS forks
         FROM snapshots p WHERE sandbox_id = $1 AND status = 'kept' AND (created_at, id) < ($2, $3)
         ORDER BY created_at DESC, id DESC LIMIT $4 + 1",
    )
    .bind(id)
    .bind(time)
    .bind(before)
    .bind(i64::from(limit))
    .fetch_all(&mut *tx)
    .await?;
    let key = |Row { snapshot, .. }: &Row| Created::key(snapshot.created_at, snapshot.id);
    Ok(Page::new(rows, limit, key).map(|row| Moment {
        snapshot: row.snapshot.info(&settings),
        held,
        forks: row.forks,
    }))
}

/// One snapshot on its timeline.
pub async fn get_snapshot(
    app: &App,
    actor: &Actor,
    tenant: TenantId,
    id: SandboxId,
    snapshot: SnapshotId,
) -> Result<SnapshotInfo> {
    actor.require(Right::Inspect(tenant))?;
    let mut tx = app.db.tenant(tenant).await?;
    let settings = tenants::get(&mut tx, tenant).await?.settings;
    let query = "SELECT * FROM snapshots WHERE id = $1 AND sandbox_id = $2 AND status = 'kept'";
    let query = sqlx::query_as(query).bind(snapshot).bind(id);
    let found: Option<Snapshot> = query.fetch_optional(&mut *tx).await?;
    let found = found.ok_or_else(|| Error::not_found("snapshot"))?;
    Ok(found.info(&settings))
}

/// The commands that it ran and the files that it was sent or asked for, newest first.
pub async fn activity(
    app: &App,
    actor: &Actor,
    tenant: TenantId,
    id: SandboxId,
    page: &PageQuery,
) -> Result<Page<AuditEntry>> {
    get(app, actor, tenant, id).await?;
    let filter = Filter {
        action: Some("code.,command.,file.".into()),
        object: Some(id.to_string()),
        ..Filter::default()
    };
    audit::search(app, tenant.into(), &filter, page).await
}

pub async fn act(
    app: &App,
    actor: &Actor,
    tenant: TenantId,
    id: SandboxId,
    act: Act,
) -> Result<TenantSandbox> {
    let operation = match act {
        Act::Pause => Operation::Pause,
        Act::Suspend => Operation::Suspend,
        Act::Resume => Operation::Resume,
        Act::Rollback(_) => Operation::Rollback,
    };
    let reason = Some(BY_ADMIN.into());
    perform(app, actor, tenant, id, operation, move |claim| match act {
        Act::Pause => claim.pause(reason).boxed(),
        Act::Suspend => claim.suspend(reason).boxed(),
        Act::Resume => claim.resume().boxed(),
        Act::Rollback(to) => claim.rewind(to, Cause::Rollback).boxed(),
    })
    .await?;
    get(app, actor, tenant, id).await
}

pub async fn snapshot(
    app: &App,
    actor: &Actor,
    tenant: TenantId,
    id: SandboxId,
    name: Option<String>,
) -> Result<SnapshotInfo> {
    let taken = perform(app, actor, tenant, id, Operation::Snapshot, |claim| {
        async {
            if let Some(name) = &name {
                names::check("snapshot", name).map_err(|error| error.in_field("name"))?;
            }
            let order = Order {
                name,
                ..SnapshotKind::Named.order()
            };
            snapshots::named(claim, order).await
        }
        .boxed()
    })
    .await?;
    let tenant = tenants::get(&mut *app.db.lookup().await?, tenant).await?;
    Ok(taken.info(&tenant.settings))
}

pub async fn delete(app: &App, actor: &Actor, tenant: TenantId, id: SandboxId) -> Result<()> {
    perform(app, actor, tenant, id, Operation::Delete, |claim| {
        claim.delete(Some(BY_ADMIN.into())).boxed()
    })
    .await
}

pub async fn delete_snapshot(
    app: &App,
    actor: &Actor,
    tenant: TenantId,
    id: SnapshotId,
) -> Result<()> {
    actor.require(Right::Administer(tenant))?;
    let owner = sqlx::query_scalar("SELECT app_id FROM snapshots WHERE id = $1").bind(id);
    let owner = owner
        .fetch_optional(&mut *app.db.tenant(tenant).await?)
        .await?;
    let owner = owner.ok_or_else(|| Error::not_found("snapshot"))?;
    snapshots::delete_as(app, actor, tenant, owner, id).await
}

async fn perform<T: Send + 'static>(
    app: &App,
    actor: &Actor,
    tenant_id: TenantId,
    id: SandboxId,
    operation: Operation,
    work: impl Work<T>,
) -> Result<T> {
    actor.require(Right::Administer(tenant_id))?;
    // Before waiting, so that someone else's sandbox never shows as busy.
    get(app, actor, tenant_id, id).await?;
    let target = Target { tenant_id, id };
    operation.perform(app, actor.clone(), target, work).await
}
