//! Giving a node up, and bringing its sandboxes back elsewhere.
//!
//! Silence alone proves that a node's VMs are frozen, but not that the node is at fault: while the
//! servers or the database are away, every node is silent. So a node is given up only if another
//! has been heard all the while. After an outage, each therefore has the full time to come back.

use std::time::Duration;

use bulkhead_protocol::{NodeId, node::NODE_LOST_AFTER};
use futures::FutureExt;
use sqlx::PgConnection;

use crate::{
    Actor, App, Code, Error, Result,
    lifecycle::Due,
    reconciler,
    sandboxes::{Operation, Target},
};

/// A longer gap between a node's heartbeats is a break.
pub const BREAK: Duration = Duration::from_secs(15);
/// For a sandbox that found no room.
const RETRY_AFTER: Duration = Duration::from_secs(10);

pub async fn is_given_up(db: &mut PgConnection, node: NodeId) -> Result<bool> {
    Ok(!given_up(db, Some(node)).await?.is_empty())
}

async fn given_up(db: &mut PgConnection, only: Option<NodeId>) -> Result<Vec<NodeId>> {
    let query = sqlx::query_scalar(
        "SELECT id FROM nodes
         WHERE ($1::text IS NULL OR id = $1) AND coalesce(heartbeat_at < now() - $2, true)
             AND EXISTS (SELECT FROM nodes WHERE heartbeat_at > now() - $3 AND heard_since < now() - $2)",
    );
    let query = query.bind(only).bind(NODE_LOST_AFTER).bind(BREAK);
    Ok(query.fetch_all(db).await?)
}

/// For a transaction that writes off what a node has of a sandbox. It fails if the node has been
/// heard again. Otherwise the node gets no lease before the transaction ends, and learns from that
/// lease what is stale.
pub async fn fence(tx: &mut PgConnection, node: NodeId) -> Result<()> {
    sqlx::query(
        "SELECT pg_advisory_xact_lock_shared('sandboxes'::regclass::integer, hashtext($1))",
    )
    .bind(node)
    .execute(&mut *tx)
    .await?;
    if is_given_up(tx, node).await? {
        return Ok(());
    }
    let detail = "the sandbox's node is coming back; try again shortly";
    Err(Error::new(Code::NodeUnavailable, detail))
}

/// The other side of [`fence`]: call it after recording a heartbeat, and before reading the rows
/// from which to answer it.
pub async fn outwait_fences(app: &App, node: NodeId) -> Result<()> {
    sqlx::query("SELECT pg_advisory_xact_lock('sandboxes'::regclass::integer, hashtext($1))")
        .bind(node)
        .execute(&mut *app.db.connection().await?)
        .await?;
    Ok(())
}

/// Fails this server's calls to the nodes that are given up, which frees the claims behind them.
pub async fn hang_up(app: &App) -> Result<()> {
    for node in given_up(&mut *app.db.lookup().await?, None).await? {
        app.lifecycle.connections.give_up(node);
    }
    Ok(())
}

/// Takes up one sandbox of a node that is given up.
pub async fn next_due(app: &App, busy: Vec<NodeId>) -> Result<Option<Due>> {
    let mut db = app.db.chore().await?;
    let mut nodes = given_up(&mut db, None).await?;
    nodes.retain(|node| !busy.contains(node));
    if nodes.is_empty() {
        return Ok(None);
    }
    let due = sqlx::query_as(
        "UPDATE sandboxes SET uprooted_at = now() WHERE id = (
             SELECT id FROM sandboxes
             WHERE node_id = ANY($1) AND holds_memory AND NOT is_present(claimed_by)
                 AND coalesce(uprooted_at < now() - $2, true)
             ORDER BY uprooted_at NULLS FIRST LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED)
         RETURNING tenant_id, id, node_id",
    );
    let due = due.bind(nodes).bind(RETRY_AFTER);
    Ok(due.fetch_optional(&mut *db).await?)
}

/// A repair finds the node given up, and so the sandbox without a VM.
pub async fn fail_over(app: App, target: Target) -> Result<()> {
    Operation::Failover
        .perform(&app, Actor::System, target, |claim| {
            reconciler::repair(claim).boxed()
        })
        .await
}
