//! The nodes, and the templates that they offer.

use std::collections::{BTreeMap, HashMap};

use bulkhead_protocol::{
    NodeId, TenantId,
    node::{VERSION, VmmKind},
};
use serde::Serialize;
use serde_json::json;
use time::OffsetDateTime;
use utoipa::ToSchema;

use crate::{
    Actor, App, Error, Result, Right,
    audit::{self, Chain, Entry},
    lifecycle,
    nodes::{self, Node},
};
pub use crate::{
    nodes::{
        NodeState,
        enrolment::revoke,
        tokens::{NewNodeToken, NodeToken, create as create_token},
    },
    scheduling::orders::{cordon, drain, reserve, uncordon},
};

#[derive(Debug, Serialize, ToSchema)]
#[schema(as = Node)]
pub struct NodeSummary {
    pub id: NodeId,
    pub name: String,
    pub state: NodeState,
    #[serde(with = "time::serde::rfc3339::option")]
    pub heartbeat_at: Option<OffsetDateTime>,
    pub address: Option<String>,
    pub vmm: Option<VmmKind>,
    /// What opens its tenants' containers.
    pub encryption: Option<String>,
    pub memory_mib: u64,
    pub used_memory_mib: i64,
    /// Those that have a VM on it.
    pub sandboxes: i64,
    pub templates: Vec<String>,
    /// It takes no new sandboxes.
    pub cordoned: bool,
    /// Why the last move off it failed. Moves are tried again.
    pub drain_error: Option<String>,
    /// The name of the only tenant whose sandboxes it takes.
    pub reserved_for: Option<String>,
    /// It speaks the last release's protocol.
    pub needs_upgrade: bool,
    /// Why its last heartbeat was refused.
    pub refusal: Option<String>,
    /// The node renews its certificate by itself.
    #[serde(with = "time::serde::rfc3339::option")]
    pub certified_until: Option<OffsetDateTime>,
}

#[derive(Debug)]
pub struct Template {
    pub name: String,
    /// The names of the nodes that offer it.
    pub nodes: Vec<String>,
    pub sandboxes: i64,
}

/// How many of a tenant's sandboxes, awake or not, have something that an upgrade has replaced.
#[derive(Debug, Serialize, ToSchema, sqlx::FromRow)]
pub struct Outdated {
    pub tenant_id: TenantId,
    /// The tenant's name.
    pub tenant: String,
    /// Those that have any of the three.
    pub sandboxes: i64,
    pub kernel: i64,
    pub template: i64,
    pub vmm: i64,
}

pub async fn nodes(app: &App, actor: &Actor) -> Result<Vec<NodeSummary>> {
    actor.require(Right::Operate)?;
    let mut db = app.db.lookup().await?;
    let summarise = |node: Node| {
        let (state, report) = (node.state(app.started_at), node.report.as_ref());
        NodeSummary {
            id: node.id,
            state,
            heartbeat_at: node.heartbeat_at,
            address: report.map(|report| report.address.to_string()),
            vmm: report.map(|report| report.platform.vmm),
            encryption: report.and_then(|r| json!(r.encryption).as_str().map(str::to_owned)),
            memory_mib: report.map_or(0, |report| report.memory_mib),
            used_memory_mib: node.schedule.used_mib,
            sandboxes: node.schedule.sandboxes(),
            cordoned: node.schedule.cordoned,
            drain_error: node.schedule.last_error(),
            reserved_for: node.schedule.owner,
            templates: report.map(|r| r.templates.clone()).unwrap_or_default(),
            needs_upgrade: report.is_some_and(|report| report.version < VERSION),
            refusal: node.refusal,
            certified_until: node.certified_until,
            name: node.name,
        }
    };
    let nodes = nodes::list(&mut db).await?;
    Ok(nodes.into_iter().map(summarise).collect())
}

pub async fn node(app: &App, actor: &Actor, id: NodeId) -> Result<NodeSummary> {
    let found = nodes(app, actor).await?.into_iter().find(|it| it.id == id);
    found.ok_or_else(|| Error::not_found("node"))
}

/// Suspends every sandbox on the node, and returns how many that was.
pub async fn suspend_node(app: &App, actor: &Actor, node: NodeId) -> Result<u32> {
    actor.require(Right::Operate)?;
    nodes::get(&mut *app.db.lookup().await?, node).await?;
    let entry = Entry::new("node.suspend", node);
    audit::record_alone(app, Chain::Operator, actor, entry).await?;
    lifecycle::suspend_node(app, node).await
}

pub async fn templates(app: &App, actor: &Actor) -> Result<Vec<Template>> {
    let mut offers = BTreeMap::<_, Vec<_>>::new();
    let nodes = nodes(app, actor).await?.into_iter();
    for node in nodes.filter(|node| node.state != NodeState::Revoked) {
        for template in node.templates {
            offers.entry(template).or_default().push(node.name.clone());
        }
    }
    let counts =
        sqlx::query_as("SELECT template, sum(count)::bigint FROM sandbox_counts GROUP BY 1");
    let counts = counts.fetch_all(&mut *app.db.lookup().await?).await?;
    let counts: HashMap<String, i64> = counts.into_iter().collect();
    let describe = |(name, nodes)| Template {
        sandboxes: counts.get(&name).copied().unwrap_or(0),
        name,
        nodes,
    };
    Ok(offers.into_iter().map(describe).collect())
}

/// Only the tenants that have any, by name.
pub async fn outdated(app: &App, actor: &Actor) -> Result<Vec<Outdated>> {
    actor.require(Right::Operate)?;
    let query = sqlx::query_as(
        "SELECT t.id AS tenant_id, t.name AS tenant, sum(count)::bigint AS sandboxes,
                sum(count * ('kernel' = ANY(parts))::integer)::bigint AS kernel,
                sum(count * ('template' = ANY(parts))::integer)::bigint AS template,
                sum(count * ('vmm' = ANY(parts))::integer)::bigint AS vmm
         FROM sandbox_counts s JOIN tenants t ON t.id = s.tenant_id, outdated(s) AS parts
         WHERE parts <> '{}' GROUP BY t.id ORDER BY t.name",
    );
    Ok(query.fetch_all(&mut *app.db.lookup().await?).await?)
}
