//! Sandboxes. A sandbox is its row; the VM that runs it is disposable.
//!
//! ```text
//! creating ─► running ◄─► paused       running, paused ─ VM dies ─► recovered in the same state,
//!                ▲  │       │                                       or else failed
//!                │  ▼       ▼          failed ─ resume, rollback ─► running
//!                suspended             any state ─► deleted: the row is gone
//! ```
//!
//! Every change is an [`Operation`] under the sandbox's [`Claim`], and takes effect with one
//! commit. Whatever an operation did on a node without reaching that commit, the reconciler undoes.

pub mod activity;
mod blueprint;
mod claim;
mod connect;
mod create;
mod delete;
mod impatient;
mod operation;
mod record;
mod search;
mod spec;
mod start;
pub mod term;
pub mod timeouts;
pub mod tokens;
mod transitions;
pub mod vitals;

use std::collections::BTreeMap;

use bulkhead_protocol::{
    PersonId, SandboxId, SnapshotId, VolumeId, egress::Narrowing, node::VmmKind,
};
use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::types::Json;
use time::OffsetDateTime;
use utoipa::{IntoParams, ToSchema};

pub use self::{
    claim::{Claim, Target},
    connect::{Guest, connect, connect_as},
    create::{Owner, create, create_builder, fork, fork_for},
    delete::{delete, remove},
    impatient::create_within,
    operation::{Operation, Work},
    record::{Cause, Displaced, LastStart, Sandbox, State, env_context},
    search::{Search, search},
    spec::{Metadata, NewSandbox, OnIdle, Policy, SandboxChanges, Shape, within},
    start::restart_from_base,
    transitions::{pause, resume, rollback, suspend, suspend_node},
};
use crate::{
    App, Caller, Error, Result, Scope, audit,
    connectors::{SandboxConnector, access},
    paging::{Created, Page, PageQuery},
    ports::Exposure,
};

/// A sandbox, as its app sees it.
#[derive(Debug, Serialize, ToSchema)]
#[schema(as = Sandbox)]
pub struct SandboxInfo {
    pub id: SandboxId,
    pub state: State,
    /// Why it is in that state, if the app did not ask for it.
    pub reason: Option<String>,
    /// An admin has stopped it. Until that is lifted, it can only be looked at.
    pub quarantined: bool,
    #[serde(flatten)]
    pub shape: Shape,
    pub vmm: VmmKind,
    pub metadata: BTreeMap<String, String>,
    pub volumes: Vec<MountInfo>,
    pub network: Narrowing,
    pub ports: Exposure,
    /// The member for whom it works.
    pub user: Option<PersonId>,
    pub connectors: Vec<SandboxConnector>,
    #[serde(flatten)]
    pub policy: Policy,
    pub parent: Option<Parent>,
    /// What it would come back from, were its VM to die.
    pub last_snapshot: Option<SnapshotId>,
    pub last_start: Option<LastStart>,
    #[serde(with = "time::serde::rfc3339")]
    pub created_at: OffsetDateTime,
}

#[derive(Debug, Serialize, ToSchema)]
#[schema(as = Mount)]
pub struct MountInfo {
    pub volume: VolumeId,
    pub name: String,
    pub path: String,
}

/// Where a fork, or a sandbox made from a snapshot, came from.
#[derive(Debug, Serialize, ToSchema)]
pub struct Parent {
    pub sandbox: SandboxId,
    pub snapshot: SnapshotId,
}

#[derive(Debug, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct SandboxFilter {
    #[param(inline)]
    pub state: Option<State>,
    /// Only those that came from this sandbox, or from this snapshot.
    #[param(value_type = Option<String>)]
    pub parent: Option<SandboxId>,
}

impl Sandbox {
    pub fn target(&self) -> Target {
        Target {
            tenant_id: self.tenant_id,
            id: self.id,
        }
    }

    fn parent(&self) -> Option<Parent> {
        Some(Parent {
            sandbox: self.parent_sandbox?,
            snapshot: self.parent_snapshot?,
        })
    }
}

impl SandboxInfo {
    pub(crate) async fn of(app: &App, sandbox: Sandbox) -> Result<Self> {
        Self::all(app, vec![sandbox])
            .await?
            .pop()
            .ok_or_else(not_found)
    }

    /// They are all of one tenant.
    pub(crate) async fn all(app: &App, sandboxes: Vec<Sandbox>) -> Result<Vec<Self>> {
        let states = access::states(app, &sandboxes).await?;
        Ok(sandboxes.into_iter().zip(states).map(Self::new).collect())
    }

    fn new((sandbox, connectors): (Sandbox, Vec<SandboxConnector>)) -> Self {
        let parent = sandbox.parent();
        let volumes = sandbox.mounts.into_iter().map(|mount| MountInfo {
            volume: mount.volume,
            name: mount.name,
            path: mount.path,
        });
        Self {
            id: sandbox.id,
            state: sandbox.state,
            reason: sandbox.reason,
            quarantined: sandbox.quarantined,
            shape: sandbox.shape,
            vmm: sandbox.vmm,
            metadata: sandbox.metadata,
            volumes: volumes.collect(),
            network: sandbox.network,
            ports: sandbox.ports,
            user: sandbox.access.person_id,
            connectors,
            policy: sandbox.policy,
            parent,
            last_snapshot: sandbox.base,
            last_start: sandbox.last_start,
            created_at: sandbox.created_at,
        }
    }
}

pub fn not_found() -> Error {
    Error::not_found("sandbox")
}

/// One of the caller's own sandboxes. The scope is for the caller of this to check.
pub async fn find(app: &App, caller: &Caller, id: SandboxId) -> Result<Sandbox> {
    let mut tx = app.db.tenant(caller.tenant).await?;
    let found = sqlx::query_as("SELECT * FROM sandboxes WHERE id = $1 AND app_id = $2")
        .bind(id)
        .bind(caller.app)
        .fetch_optional(&mut *tx);
    // Dropping the transaction ends it, without a round trip to wait for.
    found.await?.ok_or_else(not_found)
}

pub async fn get(app: &App, caller: &Caller, id: SandboxId) -> Result<Sandbox> {
    caller.require(Scope::Read)?;
    find(app, caller, id).await
}

pub async fn list(
    app: &App,
    caller: &Caller,
    filter: SandboxFilter,
    page: &PageQuery,
) -> Result<Page<Sandbox>> {
    caller.require(Scope::Read)?;
    let (limit, (time, id)) = (page.limit()?, Created::before(page)?);
    let mut tx = app.db.tenant(caller.tenant).await?;
    let sandboxes = sqlx::query_as(
        "SELECT * FROM sandboxes
         WHERE app_id = $1 AND ($2::text IS NULL OR state = $2)
             AND ($3::text IS NULL OR $3 IN (parent_sandbox, parent_snapshot)) AND (created_at, id) < ($4, $5)
         ORDER BY created_at DESC, id DESC LIMIT $6 + 1",
    )
    .bind(caller.app)
    .bind(filter.state)
    .bind(filter.parent)
    .bind(time)
    .bind(id)
    .bind(i64::from(limit))
    // Which index serves depends on the filters.
    .persistent(false)
    .fetch_all(&mut *tx)
    .await?;
    Ok(Page::new(sandboxes, limit, |last: &Sandbox| {
        Created::key(last.created_at, last.id)
    }))
}

/// Needs no claim, since it touches neither the node nor the columns of a claim's holder.
pub async fn change(
    app: &App,
    caller: &Caller,
    id: SandboxId,
    changes: SandboxChanges,
) -> Result<Sandbox> {
    caller.require(Scope::Lifecycle)?;
    let mut tx = app.db.tenant(caller.tenant).await?;
    let locked =
        sqlx::query_as("SELECT * FROM sandboxes WHERE id = $1 AND app_id = $2 FOR NO KEY UPDATE");
    let locked = locked
        .bind(id)
        .bind(caller.app)
        .fetch_optional(&mut *tx)
        .await?;
    let mut sandbox: Sandbox = locked.ok_or_else(not_found)?;
    sandbox.check_not_quarantined()?;
    (sandbox.metadata, sandbox.policy) = changes.apply(sandbox.metadata, sandbox.policy)?;
    let policy = sandbox.policy;
    sqlx::query(
        "UPDATE sandboxes SET metadata = $2, idle_timeout_s = $3, on_idle = $4, max_lifetime_s = $5,
             wake_on_access = $6, rolling_snapshots = $7
         WHERE id = $1",
    )
    .bind(id)
    .bind(Json(&sandbox.metadata))
    .bind(i64::from(policy.idle_timeout_s))
    .bind(policy.on_idle)
    .bind(i64::from(policy.max_lifetime_s))
    .bind(policy.wake_on_access)
    .bind(policy.rolling_snapshots)
    .execute(&mut *tx)
    .await?;
    let entry = audit::Entry::new("sandbox.change", id).detail(json!(policy));
    audit::record(app, &mut tx, caller.tenant, &caller.actor(), entry).await?;
    tx.commit().await?;
    Ok(sandbox)
}
