//! Tells the server what is here, and gets its leases in return.

use std::{
    fs,
    mem::discriminant,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bulkhead_protocol::{
    membership::Greeting,
    node::{HEARTBEAT_INTERVAL, Heartbeat, LocalSnapshot, Run},
};
use tokio::time::{Instant, sleep};

use crate::{Node, Server, ServerError, answer, error::with_causes};

const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
/// Without a lease every VM is frozen, so the node asks more often.
const RETRY_INTERVAL: Duration = Duration::from_millis(250);

/// Returns only when the node has been revoked.
pub async fn run(node: &Arc<Node>, server: &Server, listening: SocketAddr) -> ServerError {
    let (mut address, mut last_failure) = (listening, None);
    let run = Run {
        boot: fs::read_to_string(BOOT_ID).unwrap_or_default(),
        began_millis: (Greeting::at(SystemTime::now()).clock_millis).unwrap_or_default(),
    };
    loop {
        if address.ip().is_unspecified() {
            address = server.way_back_to(listening).await;
        }
        let sent = Instant::now();
        let pause = match server.heartbeat(&report(node, &run, address)).await {
            Ok(lease) => {
                last_failure = None;
                answer::accept(node, lease, sent).await;
                HEARTBEAT_INTERVAL
            }
            Err(revoked @ ServerError::Revoked) => return revoked,
            Err(error) => {
                let kind = discriminant(&error);
                if last_failure.replace(kind) != Some(kind) {
                    tracing::warn!(error = with_causes(&error), "a heartbeat got no lease");
                }
                // The host may have a new address.
                address = listening;
                match error.is_transient() {
                    true => RETRY_INTERVAL,
                    false => HEARTBEAT_INTERVAL,
                }
            }
        };
        sleep(pause).await;
    }
}

fn report(node: &Node, run: &Run, address: SocketAddr) -> Heartbeat {
    // In this order, a VM that is being saved shows as one or the other, and its snapshot is never
    // offered for eviction.
    let vms = node.sandboxes.statuses();
    let saved = node.saved.list();
    let mut kept = node.templates.cached_ids();
    kept.extend(saved.iter().map(|saved| saved.snapshot));
    let snapshots = node.storage.containers().into_iter().flat_map(|container| {
        let tenant = container.id.tenant;
        container
            .snapshots
            .list()
            .into_iter()
            .map(move |id| LocalSnapshot { tenant, id })
    });
    let greeting = Greeting::at(SystemTime::now());
    Heartbeat {
        version: greeting.version,
        clock_millis: greeting.clock_millis,
        run: Some(run.clone()),
        address,
        platform: node.launcher.platform().clone(),
        older_vmms: node.launcher.older_versions(),
        encryption: node.storage.encryption,
        memory_mib: node.memory_mib,
        templates: node.templates.names(),
        versions: node.templates.versions(),
        vms,
        snapshots: snapshots
            .filter(|snapshot| !kept.contains(&snapshot.id))
            .collect(),
        containers: node.storage.on_disk(),
        saved,
    }
}
