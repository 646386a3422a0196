//! Acting on the server's answer to a heartbeat.

use std::{sync::Arc, time::Duration};

use bulkhead_protocol::{
    SandboxId,
    node::{ContainerId, Generation, Lease, LocalSnapshot, Verdict},
};
use futures::{FutureExt, future::join_all};
use tokio::time::{Instant, timeout};

use crate::{Node, system::blocking};

/// Then the next heartbeat is due, and its answer names what is left.
const DISCARD_PATIENCE: Duration = Duration::from_secs(5);

/// A node that has been away thaws nothing before it has caught up with what happened meanwhile:
/// its sandboxes may run elsewhere by now, and a key may have been revoked.
pub async fn accept(node: &Arc<Node>, lease: Lease, sent: Instant) {
    node.store.follow(lease.store_directory);
    for (container, verdict) in lease.containers {
        node.storage.end_if_due(container, verdict);
        tokio::spawn(obey(node.clone(), container, verdict, sent));
    }
    if node.lease.has_run_out() {
        let discards = join_all(lease.stale.into_iter().map(|vm| discard(node, vm)));
        if timeout(DISCARD_PATIENCE, discards).await.is_err() {
            return;
        }
    }
    node.lease.renew(sent);
    tokio::spawn(evict(node.clone(), lease.evict));
}

async fn discard(node: &Arc<Node>, (sandbox, generation): (SandboxId, Generation)) {
    tracing::info!(%sandbox, %generation, "discarding a stale VM");
    let stopped = node.with_sandbox(sandbox, move |owner| owner.stop(generation).map(Ok).boxed());
    // It fails only if the sandbox's task is gone.
    stopped.await.ok();
}

async fn obey(node: Arc<Node>, container: ContainerId, verdict: Verdict, sent: Instant) {
    if let Err(error) = node.storage.obey(container, verdict, sent).await {
        tracing::error!(%container, ?verdict, error = error.for_log(), "cannot carry out a verdict");
    }
}

async fn evict(node: Arc<Node>, snapshots: Vec<LocalSnapshot>) {
    for container in node.storage.containers() {
        for &LocalSnapshot { tenant, id } in snapshots
            .iter()
            .filter(|snapshot| snapshot.tenant == container.id.tenant)
        {
            let container = container.clone();
            if let Err(error) = blocking(move || container.snapshots.evict(id)).await {
                tracing::warn!(%tenant, snapshot = %id, error = error.for_log(), "cannot evict a snapshot");
            }
        }
    }
}
