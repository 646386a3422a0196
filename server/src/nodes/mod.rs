//! The hosts that run VMs: enrolment and heartbeats.
//!
//! ```text
//! enrolled ─ heartbeat ─► ready ─ 30 s of silence ─► silent ─ 15 s more ─► lost
//!                           ▲──────────── heartbeat ────┴──────────────────┘
//! ```

pub(crate) mod admission;
pub mod enrolment;
pub(crate) mod metrics;
pub mod tokens;

use std::{fmt, net::SocketAddr};

use bulkhead_protocol::{
    NodeId,
    node::{
        Encryption, Heartbeat, Lease, NODE_LOST_AFTER, Platform, RUN_LEASE, Run, STALE_VERSION,
    },
    software::Versions,
};
use serde::{Deserialize, Serialize};
use sqlx::{FromRow, PgConnection, types::Json};
use time::OffsetDateTime;

use crate::{
    App, Code, Error, Result, lifecycle,
    network::epochs,
    scheduling::{Schedule, loss},
};

/// The name of the node beside a site's first server.
pub const LOCAL: &str = "local";

#[derive(Debug, Clone, FromRow)]
pub struct Node {
    pub id: NodeId,
    pub name: String,
    /// It holds a run lease.
    pub ready: bool,
    /// Its VMs are certainly frozen, so their sandboxes may start elsewhere.
    pub lost: bool,
    /// No server hears or calls it, ever again.
    pub revoked: bool,
    pub certified_until: Option<OffsetDateTime>,
    /// Why its last heartbeat was refused.
    pub refusal: Option<String>,
    pub heartbeat_at: Option<OffsetDateTime>,
    /// `None` until its first heartbeat.
    #[sqlx(json(nullable))]
    pub report: Option<Report>,
    #[sqlx(flatten)]
    pub schedule: Schedule,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum NodeState {
    /// It has never sent a heartbeat.
    Enrolled,
    Ready,
    /// It runs its sandboxes, and takes no new ones.
    Cordoned,
    /// It is cordoned, and its sandboxes are being moved.
    Draining,
    /// It is cordoned, and nothing is lost if it stops.
    Drained,
    /// Its run lease has lapsed, or this server has not heard from it yet.
    Silent,
    /// Its sandboxes may start elsewhere.
    Lost,
    /// Its certificates are refused.
    Revoked,
}

impl NodeState {
    /// Whether it holds a run lease.
    pub fn is_up(self) -> bool {
        matches!(
            self,
            Self::Ready | Self::Cordoned | Self::Draining | Self::Drained
        )
    }
}

impl fmt::Display for NodeState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// What a node says of itself.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Report {
    pub version: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<Run>,
    pub address: SocketAddr,
    pub platform: Platform,
    #[serde(default)]
    pub older_vmms: Vec<String>,
    pub encryption: Encryption,
    pub memory_mib: u64,
    pub templates: Vec<String>,
    #[serde(default)]
    pub versions: Versions,
}

impl Node {
    /// As a server that started at `start` sees it.
    pub(crate) fn state(&self, start: OffsetDateTime) -> NodeState {
        match self.heartbeat_at {
            _ if self.revoked => NodeState::Revoked,
            None => NodeState::Enrolled,
            Some(_) if self.is_ready_since(start) => self.schedule.state(),
            Some(_) if self.lost => NodeState::Lost,
            Some(_) => NodeState::Silent,
        }
    }

    /// Ready, and not just by a heartbeat from before the whole appliance was restarted.
    pub(crate) fn is_ready_since(&self, start: OffsetDateTime) -> bool {
        self.ready && self.heartbeat_at >= Some(start)
    }
}

pub async fn list(connection: &mut PgConnection) -> Result<Vec<Node>> {
    select(connection, None).await
}

pub async fn get(connection: &mut PgConnection, id: NodeId) -> Result<Node> {
    let node = select(connection, Some(id)).await?.pop();
    node.ok_or_else(|| Error::not_found("node"))
}

/// Whether the node is ready, and its report unless it is revoked: all that a call to it needs.
pub(crate) async fn contact(
    connection: &mut PgConnection,
    id: NodeId,
) -> Result<(bool, Option<Report>)> {
    let query = sqlx::query_as(
        "SELECT coalesce(heartbeat_at > now() - $2 AND revoked_at IS NULL, false),
                CASE WHEN revoked_at IS NULL THEN report END
         FROM nodes WHERE id = $1",
    );
    let row = query.bind(id).bind(RUN_LEASE).fetch_optional(connection);
    let (ready, report): (_, Option<Json<_>>) =
        row.await?.ok_or_else(|| Error::not_found("node"))?;
    Ok((ready, report.map(|Json(report)| report)))
}

pub(crate) fn too_old() -> Error {
    let detail = "this needs a node of the current release; the operator must upgrade one";
    Error::new(Code::NodeUnavailable, detail)
}

/// A revoked node has given up its name.
pub async fn named(app: &App, name: &str) -> Result<NodeId> {
    let query = sqlx::query_scalar("SELECT id FROM nodes WHERE name = $1 AND revoked_at IS NULL");
    let query = query.bind(name);
    let node = query.fetch_optional(&mut *app.db.lookup().await?).await?;
    let detail = format!("there is no node named {name}; `bulkhead node ls` lists them");
    node.ok_or_else(|| Error::new(Code::NotFound, detail))
}

/// Ages are the database's, so that servers need not agree on the time.
async fn select(connection: &mut PgConnection, id: Option<NodeId>) -> Result<Vec<Node>> {
    let query = sqlx::query_as(
        "SELECT *, revoked_at IS NOT NULL AS revoked,
                coalesce(heartbeat_at > now() - $2 AND revoked_at IS NULL, false) AS ready,
                coalesce(heartbeat_at < now() - $3, false) AS lost,
                (SELECT name FROM tenants WHERE id = reserved_for) AS owner,
                (SELECT count(*) FROM sandboxes
                 WHERE drained_off = nodes.id AND displaced = 'moved' AND holds_memory) AS leaving,
                EXISTS (SELECT FROM sandboxes WHERE node_id = nodes.id AND saved_on_node) AS keeps_saved
         FROM nodes WHERE $1::text IS NULL OR id = $1 ORDER BY name",
    );
    let query = query.bind(id).bind(RUN_LEASE).bind(NODE_LOST_AFTER);
    Ok(query.fetch_all(connection).await?)
}

/// `from` is where the heartbeat came from, which stands in for a wildcard address.
pub(crate) async fn heartbeat(
    app: &App,
    node: NodeId,
    from: SocketAddr,
    mut beat: Heartbeat,
) -> Result<Lease> {
    if beat.address.ip().is_unspecified() {
        beat.address.set_ip(from.ip().to_canonical());
    }
    let report = Report {
        version: beat.version,
        run: beat.run.clone(),
        address: beat.address,
        platform: beat.platform.clone(),
        older_vmms: beat.older_vmms.clone(),
        encryption: beat.encryption,
        memory_mib: beat.memory_mib,
        templates: beat.templates.clone(),
        versions: beat.versions.clone(),
    };
    admission::check_run(app, node, &report).await?;
    let mut tx = app.db.system().await?;
    let heard: Option<(bool, Option<Json<SocketAddr>>)> = sqlx::query_as(
        "UPDATE nodes SET heartbeat_at = now(), report = $2, refusal = NULL,
             stopping = coalesce(stopping AND report->'run' = $2->'run', false),
             heard_since = coalesce(CASE WHEN heartbeat_at > now() - $3 THEN heard_since END, now())
         FROM (SELECT report->'address' AS address FROM nodes WHERE id = $1) earlier
         WHERE id = $1 AND revoked_at IS NULL RETURNING heard_since > now() - $4, earlier.address",
    )
    .bind(node)
    .bind(Json(report))
    .bind(loss::BREAK)
    .bind(RUN_LEASE)
    .fetch_optional(&mut *tx)
    .await?;
    let (is_returning, earlier) = heard.ok_or_else(admission::revoked)?;
    // Gateways keep sandboxes away from every node's address.
    if earlier.is_none_or(|earlier| earlier.ip() != beat.address.ip()) {
        epochs::changed(&mut tx, None).await?;
    }
    tx.commit().await?;
    if app.trial.is_on() {
        return Ok(Lease::default());
    }
    let would_thaw_stale_vms = is_returning && beat.version < STALE_VERSION;
    let lease = lifecycle::heartbeat(app, node, beat).await?;
    if would_thaw_stale_vms && !lease.stale.is_empty() {
        let detail = "the node's stale VMs are being stopped";
        return Err(Error::new(Code::NodeUnavailable, detail));
    }
    Ok(lease)
}
