//! Keeps each node's VMs and local snapshots in line with the database.
//!
//! A heartbeat is old by the time it is read, so it only raises a suspicion. The repair takes the
//! sandbox's claim and looks at the node again before it does anything.

mod plan;
mod repair;

use std::collections::{HashMap, HashSet};

use bulkhead_protocol::{
    NodeId, SandboxId, SnapshotId,
    node::{Heartbeat, Lease, LocalSnapshot, VmStatus},
};
use sqlx::PgConnection;

pub use self::repair::{repair, settle};
use crate::{
    App, Result, custody,
    lifecycle::spawn_chore,
    node_client::NodeClient,
    sandboxes::{Claim, Operation, Sandbox, Target},
    scheduling::loss,
};

#[derive(sqlx::FromRow)]
struct Placed {
    #[sqlx(flatten)]
    sandbox: Sandbox,
    claimed: bool,
    claimed_elsewhere: bool,
}

/// Answers at once, and leaves repairs to the background.
pub async fn heartbeat(app: &App, node: NodeId, beat: Heartbeat) -> Result<Lease> {
    let mut vms: HashMap<SandboxId, VmStatus> =
        beat.vms.into_iter().map(|vm| (vm.sandbox, vm)).collect();
    loss::outwait_fences(app, node).await?;
    let mut db = app.db.lookup().await?;
    // In random order, so that sandboxes that cannot be repaired do not starve the others.
    let placed: Vec<Placed> = sqlx::query_as(
        "SELECT *, claimed_by IS NOT NULL AS claimed,
                   claimed_by IS DISTINCT FROM $3 AND is_present(claimed_by) AS claimed_elsewhere
         FROM sandboxes
         WHERE node_id = $1 AND (holds_memory OR unsettled OR claimed_by IS NOT NULL OR id = ANY($2))
         ORDER BY random()",
    )
    .bind(node)
    .bind(vms.keys().copied().collect::<Vec<_>>())
    .bind(app.lifecycle.presence)
    .fetch_all(&mut *db)
    .await?;

    let mut stale = Vec::new();
    for Placed {
        sandbox,
        claimed,
        claimed_elsewhere,
    } in placed
    {
        let seen = vms.remove(&sandbox.id);
        let generation = seen.as_ref().map(|vm| vm.generation);
        let unwanted = generation.filter(|&generation| !sandbox.stands_for(generation));
        stale.extend(unwanted.map(|generation| (sandbox.id, generation)));
        let differs =
            !plan::repairs(sandbox.expected_vm().as_ref(), seen.as_ref(), false).is_empty();
        let busy = claimed_elsewhere || app.lifecycle.turns.take_if_free(sandbox.id).is_none();
        if !busy && (differs || claimed || sandbox.unsettled) {
            in_background(
                app,
                "repair a sandbox",
                look_again(app.clone(), sandbox.target()),
            );
        }
    }
    for stranger in vms.into_values() {
        stale.push((stranger.sandbox, stranger.generation));
        in_background(
            app,
            "stop a stray VM",
            stop_stranger(app.clone(), node, stranger),
        );
    }
    let evict = evictable(&mut db, node, beat.snapshots).await?;
    drop(db);
    let containers = custody::heartbeat(app, node, beat.containers, beat.saved).await?;
    Ok(Lease {
        evict,
        containers,
        stale,
        store_directory: app.store.directory_id(),
    })
}

/// What finds no room now comes up again with the next heartbeat.
pub fn in_background(
    app: &App,
    what: &'static str,
    work: impl Future<Output = Result<()>> + Send + 'static,
) {
    if let Ok(permit) = app.lifecycle.repairs.clone().try_acquire_owned() {
        spawn_chore(app, permit, what, work);
    }
}

async fn look_again(app: App, target: Target) -> Result<()> {
    match Claim::take_if_free(&app, Operation::Repair, target).await? {
        Some(mut claim) => repair(&mut claim).await,
        None => Ok(()),
    }
}

/// The VM's sandbox is deleted or on another node. A row names its node before any start there,
/// and no generation is used twice, so this one can never be wanted again.
async fn stop_stranger(app: App, node: NodeId, vm: VmStatus) -> Result<()> {
    tracing::info!(sandbox = %vm.sandbox, generation = %vm.generation, "stopping a stray VM");
    let node = NodeClient::of(&app, node).await?;
    Ok(node.vm(vm.sandbox, vm.generation).stop().await?)
}

/// A node keeps what its sandboxes build on, and what is likely to be started from again.
///
/// It does not keep a free volume's content. That lies beside the memory and disk of the sandbox
/// that had it last, which no quota counts any more.
async fn evictable(
    db: &mut PgConnection,
    node: NodeId,
    mut local: Vec<LocalSnapshot>,
) -> Result<Vec<LocalSnapshot>> {
    if local.is_empty() {
        return Ok(local);
    }
    let wanted: Vec<SnapshotId> = sqlx::query_scalar(
        "SELECT files_id FROM snapshots p
         WHERE files_id = ANY($2) AND (
             status = 'pending' OR status = 'kept' AND kind = 'named'
             OR EXISTS (SELECT FROM sandboxes WHERE node_id = $1 AND base = p.id)
             OR EXISTS (SELECT FROM sandboxes WHERE node_id = $1 AND starting_from = p.id))
         UNION SELECT boot FROM sandboxes WHERE node_id = $1 AND boot = ANY($2) AND base IS NULL
         UNION SELECT content_snapshot FROM volumes WHERE content_snapshot = ANY($2) AND sandbox_id IS NOT NULL",
    )
    .bind(node)
    .bind(local.iter().map(|snapshot| snapshot.id).collect::<Vec<_>>())
    .fetch_all(db)
    .await?;
    let wanted: HashSet<_> = wanted.into_iter().collect();
    local.retain(|snapshot| !wanted.contains(&snapshot.id));
    Ok(local)
}
