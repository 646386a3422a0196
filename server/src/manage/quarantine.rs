//! Quarantine: stopping a sandbox, or all of an app's, and keeping it as evidence.
//!
//! ```text
//! imposed ──────────────► frozen ───────────────► saved ──────────────► lifted
//! one commit; every       the VM stands still,    suspended, in the     it stays suspended
//! request is refused      so nothing leaves it    background            until it is wanted
//! ```
//!
//! Only the first step needs to succeed. The time-outs take up every quarantined sandbox that
//! still has a VM, until it has none, and nothing starts a VM for one.

use bulkhead_protocol::{AppId, SandboxId, TenantId};
use futures::{FutureExt, StreamExt, stream};
use serde::Serialize;
use serde_json::json;
use sqlx::{FromRow, PgConnection};
use time::OffsetDateTime;
use utoipa::ToSchema;

use crate::{
    Actor, App, Code, Error, Result, Right,
    audit::{self, Entry},
    connectors::permits,
    db::Tx,
    network,
    node_client::NodeClient,
    sandboxes::{self, Claim, Operation, Sandbox, State},
    tenants,
};

const MAX_REASON_CHARS: usize = 1000;
const FREEZES_AT_ONCE: usize = 16;
/// What the app is told. The admin's reason is not for its eyes.
pub(crate) const REASON: &str = "an admin put it in quarantine";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Subject {
    Sandbox(SandboxId),
    App(AppId),
}

#[derive(Debug, Clone, Serialize, ToSchema, FromRow)]
pub struct Quarantine {
    pub app_id: AppId,
    /// The app's name.
    pub app: String,
    /// Null if it covers the whole app.
    #[sqlx(rename = "sandbox_id")]
    pub sandbox: Option<SandboxId>,
    pub reason: String,
    pub imposed_by: String,
    #[serde(with = "time::serde::rfc3339")]
    pub imposed_at: OffsetDateTime,
    /// How many it covers.
    pub sandboxes: i64,
    /// How many of those are not known to be frozen, because their node has not answered.
    pub running: i64,
}

pub(crate) fn refusal() -> Error {
    let detail = "this is in quarantine; only an admin of the tenant can lift that";
    Error::new(Code::Quarantined, detail)
}

/// Refuses if a quarantine covers the app, or this sandbox of it.
pub(crate) async fn check(
    db: &mut PgConnection,
    tenant: TenantId,
    app: AppId,
    sandbox: Option<SandboxId>,
) -> Result<()> {
    let covered = sqlx::query_scalar("SELECT in_quarantine($1, $2, $3)");
    let covered = covered.bind(tenant).bind(app).bind(sandbox);
    match covered.fetch_one(db).await? {
        true => Err(refusal()),
        false => Ok(()),
    }
}

/// Refuses if the tenant has any.
pub(crate) async fn check_none(db: &mut PgConnection, tenant: TenantId) -> Result<()> {
    let any = sqlx::query("SELECT FROM quarantines WHERE tenant_id = $1 LIMIT 1").bind(tenant);
    let detail = "the tenant has something in quarantine; its admin must lift that first";
    match any.fetch_optional(db).await? {
        Some(_) => Err(Error::new(Code::Quarantined, detail)),
        None => Ok(()),
    }
}

/// Newest first.
pub async fn list(app: &App, actor: &Actor, tenant: TenantId) -> Result<Vec<Quarantine>> {
    actor.require(Right::Inspect(tenant))?;
    let query = sqlx::query_as(
        "SELECT q.*, a.name AS app, covered.* FROM quarantines q JOIN apps a ON a.id = q.app_id, LATERAL (
             SELECT count(*) AS sandboxes, count(*) FILTER (WHERE state IN ('creating', 'running')) AS running
             FROM sandboxes WHERE app_id = q.app_id AND id = coalesce(q.sandbox_id, id)) covered
         ORDER BY imposed_at DESC",
    );
    Ok(query.fetch_all(&mut *app.db.tenant(tenant).await?).await?)
}

/// Answers once the VMs are frozen. Imposing it again keeps the first reason.
pub async fn impose(
    app: &App,
    actor: &Actor,
    tenant: TenantId,
    subject: Subject,
    reason: &str,
) -> Result<Quarantine> {
    actor.require(Right::Administer(tenant))?;
    if reason.chars().count() > MAX_REASON_CHARS {
        let detail = format!("`reason` can have at most {MAX_REASON_CHARS} characters");
        return Err(Error::invalid(detail).in_field("reason"));
    }
    let (mut tx, owner) = subject.lock(app, tenant).await?;
    sqlx::query(
        "INSERT INTO quarantines (tenant_id, app_id, sandbox_id, reason, imposed_by)
         VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING",
    )
    .bind(tenant)
    .bind(owner)
    .bind(subject.sandbox())
    .bind(reason.trim())
    .bind(actor.to_string())
    .execute(&mut *tx)
    .await?;
    let covered = mark(&mut tx, owner).await?;
    let ids: Vec<_> = covered.iter().map(|sandbox| sandbox.id).collect();
    let detail = json!({ "reason": reason.trim(), "sandboxes": ids });
    let entry = subject.entry("quarantine.impose").detail(detail);
    audit::record(app, &mut tx, tenant, actor, entry).await?;
    network::changed(&mut tx, Some(tenant)).await?;
    tx.commit().await?;

    let freezes = covered.into_iter().map(|each| freeze(app, actor, each));
    let freezes = stream::iter(Vec::from_iter(freezes));
    let frozen = freezes.buffer_unordered(FREEZES_AT_ONCE).count();
    tokio::join!(frozen, permits::outlast());
    let mut all = list(app, actor, tenant).await?.into_iter();
    all.find(|each| (each.app_id, each.sandbox) == (owner, subject.sandbox()))
        .ok_or_else(|| Error::new(Code::Conflict, "the quarantine has been lifted meanwhile"))
}

/// A sandbox's own quarantine and its app's are lifted one by one.
pub async fn lift(app: &App, actor: &Actor, tenant: TenantId, subject: Subject) -> Result<()> {
    actor.require(Right::Administer(tenant))?;
    let (mut tx, owner) = subject.lock(app, tenant).await?;
    let lifted = sqlx::query(
        "DELETE FROM quarantines WHERE app_id = $1 AND sandbox_id IS NOT DISTINCT FROM $2",
    );
    let lifted = lifted.bind(owner).bind(subject.sandbox());
    if lifted.execute(&mut *tx).await?.rows_affected() == 0 {
        let detail = match check(&mut tx, tenant, owner, None).await {
            Ok(()) => "it is not in quarantine",
            Err(error) if error.code != Code::Quarantined => return Err(error),
            Err(_) => "its whole app is in quarantine; lift that",
        };
        return Err(Error::new(Code::InvalidState, detail));
    }
    mark(&mut tx, owner).await?;
    let entry = subject.entry("quarantine.lift");
    audit::record(app, &mut tx, tenant, actor, entry).await?;
    network::changed(&mut tx, Some(tenant)).await?;
    Ok(tx.commit().await?)
}

impl Subject {
    fn sandbox(self) -> Option<SandboxId> {
        match self {
            Self::Sandbox(id) => Some(id),
            Self::App(_) => None,
        }
    }

    fn entry(self, action: &'static str) -> Entry {
        match self {
            Self::Sandbox(id) => Entry::new(action, id),
            Self::App(id) => Entry::new(action, id),
        }
    }

    /// Finds its app. New sandboxes are admitted under the same lock, so none slips past.
    async fn lock(self, app: &App, tenant: TenantId) -> Result<(Tx, AppId)> {
        let mut tx = app.db.tenant(tenant).await?;
        tenants::lock(&mut tx, tenant).await?;
        let (query, missing) = match self {
            Self::Sandbox(id) => (
                sqlx::query_scalar("SELECT app_id FROM sandboxes WHERE id = $1 FOR KEY SHARE")
                    .bind(id),
                sandboxes::not_found(),
            ),
            Self::App(id) => (
                sqlx::query_scalar("SELECT id FROM apps WHERE id = $1").bind(id),
                Error::not_found("app"),
            ),
        };
        let owner = query.fetch_optional(&mut *tx).await?.ok_or(missing)?;
        Ok((tx, owner))
    }
}

/// Makes the rows of the app's sandboxes agree with the quarantines, and returns those that changed.
async fn mark(db: &mut PgConnection, owner: AppId) -> Result<Vec<Sandbox>> {
    let marked = sqlx::query_as(
        "UPDATE sandboxes SET quarantined = NOT quarantined, timed_out_at = NULL,
             active_at = CASE WHEN quarantined THEN now() ELSE active_at END,
             reason = CASE WHEN quarantined AND reason = $2 THEN 'it was in quarantine' ELSE reason END
         WHERE app_id = $1 AND quarantined <> in_quarantine(tenant_id, app_id, id) RETURNING *",
    );
    Ok(marked.bind(owner).bind(REASON).fetch_all(db).await?)
}

async fn freeze(app: &App, actor: &Actor, sandbox: Sandbox) {
    let frozen = async {
        if sandbox.state == State::Running {
            // Without waiting for the claim, which a long upload may hold. If the operation under
            // way changes the VM, the pause below finds the new one.
            let node = NodeClient::of(app, sandbox.node_id).await?;
            let vm = node.vm(sandbox.id, sandbox.generation);
            vm.set_paused(true).await.ok();
        }
        let (actor, target) = (actor.clone(), sandbox.target());
        Operation::Pause
            .perform(app, actor, target, |claim| claim.freeze().boxed())
            .await
    };
    if let Err(error) = frozen.await {
        tracing::warn!(sandbox = %sandbox.id, %error, "cannot freeze a quarantined sandbox yet");
    }
}

impl Claim {
    async fn freeze(&mut self) -> Result<()> {
        if self.sandbox.quarantined && self.sandbox.state == State::Running {
            self.pause(Some(REASON.into())).await?;
        }
        Ok(())
    }

    /// Saves a quarantined sandbox as it stands, memory and all, and ends its VM.
    pub(crate) async fn put_away(&mut self) -> Result<()> {
        self.freeze().await?;
        self.suspend(Some(REASON.into())).await.map(drop)
    }
}
