//! Create, resume, fork and rollback are all this: bring a snapshot here, then restore it.

use std::sync::Arc;

use bulkhead_protocol::{
    Env, Part, SandboxId,
    node::{Generation, Mount, Source, Start, Started, VmStatus},
    software::Software,
};

use super::{Running, record::Record};
use crate::{
    Node,
    error::{Error, Result},
    guest::Guest,
    lease::Term,
    pool::Kind,
    storage::{Container, snapshots::Held},
    vm::{Origin, Vm},
};

/// A start whose files are all in the container, so that the store can no longer fail it.
#[derive(Debug)]
pub struct Prepared {
    container: Arc<Container>,
    snapshot: Arc<Held>,
    origin: Origin,
    env: Env,
    authorities: String,
    mounts: Vec<Mount>,
    software: Software,
    /// For a template: how many VMs of it to keep warm.
    warm_pool: Option<u8>,
}

pub async fn prepare(
    node: &Node,
    Start {
        keys,
        size,
        source,
        env,
        authorities,
    }: Start,
) -> Result<Prepared> {
    let container = node.storage.open(&keys).await?;
    node.storage.check_room(&container)?;
    let mut runs_on = node.launcher.platform();
    let software = node.templates.versions().of(match &source {
        Source::Template { name, .. } => Some(name.as_str()),
        Source::Snapshot { .. } => None,
    });
    let (snapshot, with_memory, mounts, warm_pool) = match source {
        Source::Template { name, warm_pool } => (
            container.unless_closing(node.templates.snapshot_in(&container, &name, size).await)?,
            true,
            Vec::new(),
            warm_pool,
        ),
        Source::Snapshot {
            id,
            platform,
            boot,
            mounts,
            relative,
            warm_pool,
        } => {
            let snapshot = container.snapshots.hold(id);
            if !boot {
                runs_on = node.launcher.platform_for(&platform);
            }
            let with_memory = !boot && runs_on.can_load(&platform);
            let machine = Part::MACHINE
                .into_iter()
                .filter(|&part| with_memory || part == Part::Disk);
            let parts: Vec<_> = machine
                .chain(mounts.iter().map(|mount| Part::Volume(mount.slot)))
                .collect();
            let store = node.store.tenant(&keys).await;
            for part in parts {
                container
                    .while_in_use(container.snapshots.fetch(&store, part.of(id), relative))
                    .await?;
            }
            (
                snapshot,
                with_memory,
                mounts,
                warm_pool.filter(|_| with_memory),
            )
        }
    };
    let origin = Origin {
        size,
        platform: runs_on.clone(),
        disk: snapshot.path(Part::Disk),
        volumes: mounts
            .iter()
            .map(|mount| (mount.slot, snapshot.path(Part::Volume(mount.slot))))
            .collect(),
        machine: with_memory.then(|| (snapshot.path(Part::State), snapshot.path(Part::Memory))),
    };
    Ok(Prepared {
        container,
        snapshot,
        origin,
        env,
        authorities,
        mounts,
        software,
        warm_pool,
    })
}

impl Prepared {
    pub async fn launch(
        self,
        node: &Arc<Node>,
        sandbox: SandboxId,
        generation: Generation,
        term: Term,
    ) -> Result<Running> {
        if self.container.ending.is_cancelled() {
            return Err(Error::ContainerClosing);
        }
        let (vm, warm) = match self.claim_warm(node, sandbox).await {
            Some(vm) => (vm, true),
            None => (self.restore(node, sandbox).await?, false),
        };
        let booted = self.origin.machine.is_none();
        let record = Record {
            status: VmStatus {
                sandbox,
                tenant: self.container.id.tenant,
                generation,
                paused: false,
                slots: self.mounts.iter().map(|mount| mount.slot).collect(),
            },
            started: Started {
                base: self.snapshot.id,
                booted,
                warm,
                software: self.software.clone(),
            },
            platform: self.origin.platform.clone(),
        };
        let finished = async {
            // A restored guest still has its volumes mounted.
            for mount in self.mounts.iter().filter(|_| booted) {
                vm.mount(mount.clone()).await?;
            }
            record.write(&vm.jail).await?;
            node.lease.check(term)
        };
        if let Err(error) = finished.await {
            vm.destroy().await;
            return Err(error);
        }
        if let Some(count) = self.warm_pool {
            let kind = Kind {
                container: self.container.clone(),
                snapshot: self.snapshot,
                origin: self.origin,
                authorities: self.authorities,
            };
            node.pool.keep(kind, count);
        }
        Ok(Running::new(node, self.container, vm, record))
    }

    async fn claim_warm(&self, node: &Node, sandbox: SandboxId) -> Option<Vm> {
        self.warm_pool.filter(|&count| count > 0)?;
        let vm = node.pool.take(&self.container, self.snapshot.id)?;
        let woken = tokio::select! {
            woken = vm.guest.wake(sandbox, self.env.clone(), &self.authorities) => woken.is_ok(),
            () = vm.process.exited() => false,
        };
        if woken {
            return Some(vm);
        }
        vm.destroy().await;
        None
    }

    async fn restore(&self, node: &Node, sandbox: SandboxId) -> Result<Vm> {
        let wake = |guest: Guest| async move {
            self.container
                .while_in_use(guest.wake(sandbox, self.env.clone(), &self.authorities))
                .await
        };
        let turn = async { Ok(self.container.starting.acquire().await) };
        let _turn = self.container.while_in_use(turn).await?;
        let jails = self.container.vms_dir();
        let launched = node
            .launcher
            .launch(&jails, self.origin.clone(), wake)
            .await;
        if let Err(Error::Launch { console, source }) = &launched
            && matches!(**source, Error::VmmExited)
        {
            let kept = self.container.last_crash();
            if tokio::fs::write(&kept, console).await.is_ok() {
                let path = kept.display().to_string();
                tracing::warn!(%sandbox, path, "kept the console of a VM that died as it started");
            }
        }
        launched
    }
}
