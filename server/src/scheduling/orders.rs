//! What the operator decides for a node. Each order is a change to its row, which any server follows.

use bulkhead_protocol::{NodeId, TenantId};
use serde_json::json;
use sqlx::{Postgres, postgres::PgArguments, query::Query};

use super::placement;
use crate::{
    Actor, App, Code, Error, Result, Right,
    audit::{self, Chain, Entry},
    manage::fleet::{self, NodeSummary},
    nodes,
};

/// The node keeps its sandboxes and takes no new ones. A drain stops where it is.
pub async fn cordon(app: &App, actor: &Actor, node: NodeId) -> Result<NodeSummary> {
    let entry = Entry::new("node.cordon", node);
    apply(app, actor, node, entry, close(node, true, false)).await
}

/// Cordons the node and returns. Its sandboxes move in the background.
pub async fn drain(app: &App, actor: &Actor, node: NodeId) -> Result<NodeSummary> {
    let entry = Entry::new("node.drain", node);
    apply(app, actor, node, entry, close(node, true, true)).await
}

pub async fn uncordon(app: &App, actor: &Actor, node: NodeId) -> Result<NodeSummary> {
    let entry = Entry::new("node.uncordon", node);
    apply(app, actor, node, entry, close(node, false, false)).await
}

/// Other tenants' sandboxes move off the node. Without a tenant, it is shared again.
pub async fn reserve(
    app: &App,
    actor: &Actor,
    node: NodeId,
    tenant: Option<TenantId>,
) -> Result<NodeSummary> {
    let entry = Entry::new("node.reserve", node).detail(json!({ "tenant": tenant }));
    let change =
        sqlx::query("UPDATE nodes SET reserved_for = $2, drain_error = NULL WHERE id = $1");
    apply(app, actor, node, entry, change.bind(node).bind(tenant)).await
}

type Change = Query<'static, Postgres, PgArguments>;

fn close(node: NodeId, cordoned: bool, draining: bool) -> Change {
    sqlx::query("UPDATE nodes SET cordoned = $2, draining = $3, drain_error = NULL WHERE id = $1")
        .bind(node)
        .bind(cordoned)
        .bind(draining)
}

async fn apply(
    app: &App,
    actor: &Actor,
    node: NodeId,
    entry: Entry,
    change: Change,
) -> Result<NodeSummary> {
    actor.require(Right::Operate)?;
    let mut tx = app.db.system().await?;
    // So that no placement that saw the node as it was commits after this.
    placement::lock(&mut tx).await?;
    if nodes::get(&mut tx, node).await?.revoked {
        return Err(Error::new(Code::Conflict, "that node is revoked"));
    }
    match change.execute(&mut *tx).await {
        Err(sqlx::Error::Database(error)) if error.is_foreign_key_violation() => {
            return Err(Error::not_found("tenant"));
        }
        changed => changed?,
    };
    audit::record(app, &mut tx, Chain::Operator, actor, entry).await?;
    tx.commit().await?;
    fleet::node(app, actor, node).await
}
