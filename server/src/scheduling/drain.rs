//! Moving sandboxes off a node that is draining, or is reserved for another tenant.
//!
//! ```text
//! freeze and save it ─► its row names the new node ─► restore it there
//! ```
//!
//! The sandbox keeps its state throughout, so a move that is cut short is repaired like any other
//! operation: before the second step its VM thaws, and after it the new node restores the snapshot.

use std::time::Duration;

use bulkhead_protocol::{NodeId, node::RUN_LEASE};
use futures::FutureExt;

use super::placement::{self, Boot, Need};
use crate::{
    Actor, App, Code, Error, Result, keys,
    lifecycle::Due,
    node_client::NodeClient,
    nodes,
    sandboxes::{Cause, Claim, Operation, State, Target, restart_from_base},
    snapshots::{self, SnapshotKind},
    templates::BUILDERS,
};

const RETRY_AFTER: Duration = Duration::from_secs(15);

/// Takes up one sandbox that has to leave. A build would not survive a move and is waited for, as
/// is the suspend that follows a quarantine.
pub async fn next_due(app: &App, busy: Vec<NodeId>) -> Result<Option<Due>> {
    let due = sqlx::query_as(
        "UPDATE sandboxes SET uprooted_at = now(), drained_off = node_id WHERE id = (
             SELECT s.id FROM nodes n JOIN sandboxes s ON s.node_id = n.id
             WHERE (draining OR reserved_for IS NOT NULL) AND (draining OR reserved_for <> s.tenant_id)
                 AND n.id <> ALL($1) AND heartbeat_at > now() - $2
                 AND holds_memory AND state IN ('running', 'paused') AND NOT quarantined
                 AND NOT EXISTS (SELECT FROM apps a WHERE (a.tenant_id, a.id, a.name) = (s.tenant_id, app_id, $3))
                 AND coalesce(uprooted_at < now() - $4, true)
             ORDER BY uprooted_at NULLS FIRST LIMIT 1 FOR NO KEY UPDATE OF s SKIP LOCKED)
         RETURNING tenant_id, id, node_id",
    );
    let due = due.bind(busy).bind(RUN_LEASE).bind(BUILDERS);
    let mut db = app.db.chore().await?;
    Ok(due.bind(RETRY_AFTER).fetch_optional(&mut *db).await?)
}

pub async fn move_off(app: App, target: Target) -> Result<()> {
    Operation::Move
        .perform(&app, Actor::System, target, |claim| {
            move_and_report(claim).boxed()
        })
        .await
}

async fn move_and_report(claim: &mut Claim) -> Result<()> {
    let node = claim.sandbox.node_id;
    let moved = move_claimed(claim).await;
    sqlx::query("UPDATE nodes SET drain_error = $2 WHERE id = $1")
        .bind(node)
        .bind(moved.as_ref().err().map(for_operator))
        .execute(&mut *claim.app.db.connection().await?)
        .await?;
    moved
}

/// Other details may quote a guest.
fn for_operator(error: &Error) -> String {
    match error.code {
        Code::NodeUnavailable | Code::NoCapacity | Code::StoreUnavailable | Code::KeyRevoked => {
            error.detail.to_string()
        }
        code => format!("a move failed with `{code}`; the server's log has more"),
    }
}

async fn move_claimed(claim: &mut Claim) -> Result<()> {
    let (app, sandbox) = (claim.app.clone(), claim.sandbox.clone());
    let node = nodes::get(&mut *app.db.lookup().await?, sandbox.node_id).await?;
    let is_unwanted = node.schedule.draining
        || (node.schedule.reserved_for).is_some_and(|owner| owner != sandbox.tenant_id);
    let Some(report) = node.report.filter(|_| is_unwanted) else {
        return Ok(());
    };
    if !sandbox.state.has_vm() {
        return Ok(());
    }

    // A sandbox that could not start elsewhere is not frozen for nothing.
    let need = Need {
        tenant: sandbox.tenant_id,
        memory_mib: sandbox.shape.memory_mib,
        template: None,
        image: Some((&report.platform, Boot::Never)),
        prefer: None,
        is_build: false,
    };
    let mut tx = app.db.tenant(sandbox.tenant_id).await?;
    let likely = placement::place_one(&mut tx, need).await?;
    tx.commit().await?;
    NodeClient::of(&app, likely.node).await?.ping().await?;
    keys::for_node(&app, sandbox.tenant_id, sandbox.node_id).await?;

    snapshots::take(claim, SnapshotKind::Suspend.order()).await?;
    let left = claim.vm().await?;
    restart_from_base(claim, Cause::Move).await?;
    if sandbox.state == State::Paused {
        claim.vm().await?.set_paused(true).await?;
    }
    // If this fails, the node's next heartbeat gives the VM away.
    left.stop().await.ok();
    Ok(())
}
