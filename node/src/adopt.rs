//! What a node does about the VMs that it finds running when it starts.

use std::{collections::HashSet, sync::Arc};

use futures::future::join_all;

use crate::{
    Node, error::Result, sandbox::Running, storage::Container, system::cgroup::Cgroup, vm,
    vmm::jail::Jail, watchdog,
};

/// Takes over the VMs that belong to a sandbox, and ends the rest: warm ones, those that were
/// still starting, and those whose container has failed.
pub async fn adopt_or_sweep(node: &Arc<Node>, cgroup: &Cgroup) -> Result<()> {
    watchdog::dismiss(cgroup).await?;
    let jails = node.storage.containers().into_iter().flat_map(|container| {
        container
            .jails()
            .into_iter()
            .map(move |jail| (container.clone(), jail))
    });
    let adopted = join_all(jails.map(|(container, jail)| adopt(node, container, jail))).await;
    sweep(cgroup, &adopted.into_iter().flatten().collect()).await
}

/// Returns the name of the VM's cgroup if it stays.
async fn adopt(node: &Arc<Node>, container: Arc<Container>, jail: Jail) -> Option<String> {
    match Running::adopt(node, container, jail.clone()).await {
        Ok(running) => {
            tracing::info!(sandbox = %running.status().sandbox, "adopted a VM");
            node.adopt_sandbox(running);
            Some(jail.id.to_string())
        }
        Err(error) => {
            tracing::info!(vm = %jail.id, reason = error.for_log(), "sweeping a VM");
            vm::discard(&jail, None).await;
            None
        }
    }
}

/// Kills every VMM but those in the cgroups named in `keep`.
pub async fn sweep(cgroup: &Cgroup, keep: &HashSet<String>) -> Result<()> {
    let strays = cgroup
        .child_names()
        .into_iter()
        .filter(|name| !Container::owns_cgroup(name) && !keep.contains(name));
    join_all(strays.map(async |name| cgroup.child(&name).destroy().await))
        .await
        .into_iter()
        .collect()
}
