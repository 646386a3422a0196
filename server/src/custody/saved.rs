//! Sandboxes whose node locked their container.
//!
//! ```text
//! running ─ the key lease ends ─► suspended, saved on its node ─ the key is back ─► suspended
//!               │                                                (the snapshot goes to the store)
//!               └─ not saved in time ─► suspended, as of its last snapshot
//! ```
//!
//! Until it is stored, such a snapshot has no row. The node keeps a note of it, and the
//! sandbox's row says only that there is one.

use std::collections::HashMap;

use bulkhead_protocol::{NodeId, SandboxId, TenantId, node::Saved};
use futures::FutureExt;
use futures::future::BoxFuture;
use serde_json::json;

use super::rekey;
use crate::{
    Actor, App, Code, Result,
    events::EventType,
    keys,
    node_client::NodeClient,
    reconciler::in_background,
    sandboxes::{Claim, Operation, Sandbox, State},
    snapshots::{self, Order, SnapshotKind},
};

const NODE_LOST: &str = " Its node was lost, so it resumes from its last snapshot.";

/// For a sandbox whose VM is gone. Returns whether a lock explains that or a rekey stands in the
/// way, in which case the sandbox is now suspended and there is nothing to recover.
pub async fn suspend_if_locked(claim: &mut Claim) -> Result<bool> {
    let saved_on_node = note(claim).await?.is_some();
    let is_rekeying = rekey::blocks_starts(&claim.app, claim.sandbox.tenant_id).await?;
    let cause = match keys::secrets(&claim.app, claim.sandbox.tenant_id)
        .await
        .map_err(|error| error.code)
    {
        Err(Code::KeyRevoked) => "Its tenant's key was revoked.",
        // A recovery would wait for the rekey, and the rekey for the recovery.
        _ if is_rekeying && !saved_on_node => rekey::REASON,
        // A mere outage is no reason not to recover, once it is over.
        _ if !saved_on_node => return Ok(false),
        Err(_) => "Its tenant's key was unavailable for longer than the grace period.",
        Ok(_) => "Its node locked it, having lost its tenant's key for a time.",
    };
    let loss = if saved_on_node {
        ""
    } else if claim.has_lost_node() {
        NODE_LOST
    } else {
        " It was not saved in time, and resumes from its last snapshot."
    };
    let reason = format!("{cause}{loss}");
    let data = json!({ "reason": reason });
    let suspended = Sandbox {
        saved_on_node,
        displaced: claim.displaced(),
        ..claim.sandbox.with_state(State::Suspended, Some(reason))
    };
    claim
        .transition(suspended, EventType::Suspended, data)
        .await?;
    Ok(true)
}

/// Makes what the node saved into the sandbox's latest snapshot. This needs the tenant's key.
pub fn store_saved(claim: &mut Claim) -> BoxFuture<'_, Result<()>> {
    Box::pin(async move {
        if !claim.sandbox.saved_on_node {
            return Ok(());
        }
        let mut next = Sandbox {
            saved_on_node: false,
            ..claim.sandbox.clone()
        };
        let stored = match note(claim).await? {
            Some(saved) => {
                let order = Order {
                    saved: Some(saved),
                    next: Some(next.clone()),
                    ..SnapshotKind::Suspend.order()
                };
                match snapshots::take(claim, order).await {
                    Err(error) if error.code == Code::SnapshotDamaged => false,
                    taken => taken.map(|_| true)?,
                }
            }
            None => false,
        };
        if !stored {
            // Without the key it cannot start anyway, and its node may yet return.
            keys::secrets(&claim.app, next.tenant_id).await?;
            tracing::error!(sandbox = %next.id, "the node has lost a saved sandbox, which falls back to its last snapshot");
            next.displaced = claim.displaced();
            if claim.has_lost_node() {
                next.reason.get_or_insert_default().push_str(NODE_LOST);
            }
            let mut tx = claim.begin().await?;
            claim.save(&mut tx, &next).await?;
            snapshots::abandon_pending(&mut tx, &next).await?;
            claim.commit(tx, next).await?;
        }
        // Stopping drops the note. If it fails, the next heartbeat brings the note up again.
        claim.discard_vm().await;
        Ok(())
    })
}

/// The node's note of the sandbox's VM, unless that was caught in the middle of a change of volumes.
async fn note(claim: &mut Claim) -> Result<Option<Saved>> {
    if claim.has_lost_node() || claim.check_for_loss().await? {
        return Ok(None);
    }
    let saved = claim.node().await?.saved(claim.sandbox.id).await?;
    let Sandbox {
        generation, mounts, ..
    } = &claim.sandbox;
    Ok(saved.filter(|Saved { vm, .. }| {
        vm.generation == *generation
            && vm.slots.len() == mounts.len()
            && mounts.iter().all(|mount| vm.slots.contains(&mount.slot))
    }))
}

/// Stores the saved VMs of the tenants that have their key, and drops the notes that nothing needs.
pub async fn follow_up(
    app: &App,
    node: NodeId,
    notes: Vec<Saved>,
    has_key: impl Fn(TenantId) -> bool,
) -> Result<()> {
    if notes.is_empty() {
        return Ok(());
    }
    let rows: Vec<Sandbox> =
        sqlx::query_as("SELECT * FROM sandboxes WHERE node_id = $1 AND id = ANY($2)")
            .bind(node)
            .bind(notes.iter().map(|note| note.vm.sandbox).collect::<Vec<_>>())
            .fetch_all(&mut *app.db.lookup().await?)
            .await?;
    let rows: HashMap<SandboxId, Sandbox> = rows.into_iter().map(|row| (row.id, row)).collect();

    for Saved { vm, .. } in notes {
        let own = app.clone();
        match rows
            .get(&vm.sandbox)
            .filter(|row| row.generation == vm.generation)
        {
            // The reconciler is about to find that its VM is gone.
            Some(row) if row.state.has_vm() => {}
            Some(row) if row.saved_on_node => {
                let target = row.target();
                if has_key(target.tenant_id)
                    && app.lifecycle.turns.take_if_free(target.id).is_some()
                {
                    // Every operation begins by storing it.
                    in_background(app, "store a saved sandbox", async move {
                        Operation::Repair
                            .perform(&own, Actor::System, target, |_| async { Ok(()) }.boxed())
                            .await
                    });
                }
            }
            _ => in_background(app, "drop a saved VM", async move {
                Ok(NodeClient::of(&own, node)
                    .await?
                    .vm(vm.sandbox, vm.generation)
                    .stop()
                    .await?)
            }),
        }
    }
    Ok(())
}
