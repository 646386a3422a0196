//! The operations on a sandbox that has a VM.

use std::{pin::pin, sync::Arc, time::Duration};

use bulkhead_protocol::{
    Part, Slot, SnapshotId,
    guest::Request,
    node::{Attach, Capture, Captured, Generation, Saved, Started, VmStatus},
};
use tokio::time::sleep;
use tokio_util::{sync::DropGuard, task::task_tracker::TaskTrackerToken};

use super::record::Record;
use crate::{
    Node,
    error::{Error, Result},
    gateway::Admission,
    guest::Guest,
    storage::{Container, snapshots::Held},
    system::{blocking, files},
    vm::Vm,
    vmm::jail::{self, Jail},
};

/// A guest cannot hold up its own snapshot for longer. Its memory has the unflushed files anyway.
const SYNC_PATIENCE: Duration = Duration::from_secs(10);
const CONSOLE_CHECK_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct Running {
    node: Arc<Node>,
    container: Arc<Container>,
    vm: Vm,
    record: Record,
    /// The snapshot that the next one will be compared with.
    parent: Arc<Held>,
    _counted: TaskTrackerToken,
    /// Takes the VM's network away, as the locking of its container does.
    admitted: DropGuard,
}

impl Running {
    pub(super) fn new(
        node: &Arc<Node>,
        container: Arc<Container>,
        mut vm: Vm,
        record: Record,
    ) -> Self {
        vm.halt = container.ending.clone();
        let parent = container.snapshots.hold(record.started.base);
        let _counted = container.sandboxes.token();
        let admission = Admission {
            tenant: record.status.tenant,
            sockets: vm.guest.namespace.sockets.clone(),
        };
        let end = container.ending.child_token();
        node.gateway
            .admit(record.status.sandbox, admission, end.clone());
        Self {
            node: node.clone(),
            container,
            vm,
            record,
            parent,
            _counted,
            admitted: end.drop_guard(),
        }
    }

    pub async fn adopt(node: &Arc<Node>, container: Arc<Container>, jail: Jail) -> Result<Self> {
        let record = Record::read(&jail)?;
        let vm = node.launcher.adopt(jail).await?;
        // If it was saved just before the last node died, it may yet run on from there.
        node.saved
            .forget(record.status.sandbox, record.status.generation)?;
        Ok(Self::new(node, container, vm, record))
    }

    pub fn generation(&self) -> Generation {
        self.record.status.generation
    }

    pub fn status(&self) -> VmStatus {
        self.record.status.clone()
    }

    pub fn started(&self) -> Started {
        self.record.started.clone()
    }

    pub fn guest(&self) -> Guest {
        self.vm.guest.clone()
    }

    /// Keeps the VM in step with the run lease until `next` is ready. An error means that the VM
    /// is beyond use.
    pub async fn tend_until<T>(&mut self, next: impl Future<Output = T>) -> Result<T> {
        let mut next = pin!(next);
        let mut lease = self.node.lease.watch();
        loop {
            self.settle().await?;
            tokio::select! {
                biased;
                () = self.vm.process.exited() => {
                    self.keep_console().await;
                    return Err(Error::VmmExited);
                }
                () = self.container.lost.cancelled() => return Err(Error::ContainerClosing),
                () = self.container.ending.cancelled() => {
                    self.save_locally().await?;
                    return Err(Error::ContainerClosing);
                }
                _ = lease.changed() => {}
                next = &mut next => return Ok(next),
                () = sleep(CONSOLE_CHECK_INTERVAL) => {
                    let jail = self.vm.jail.clone();
                    // A failing container shows above.
                    let _ = blocking(move || jail.trim_console()).await;
                }
            }
        }
    }

    pub async fn set_paused(&mut self, paused: bool) -> Result<()> {
        if !paused {
            self.node.lease.require().await?;
        }
        self.update(|status| status.paused = paused).await?;
        self.settle().await
    }

    pub async fn capture(
        &mut self,
        Capture {
            snapshot,
            sync,
            pause,
        }: Capture,
    ) -> Result<Captured> {
        if sync && self.is_leased() {
            self.vm.thaw().await?;
            if let Err(error) = self
                .while_leased(self.vm.guest.call(SYNC_PATIENCE, || Request::Sync))
                .await
            {
                tracing::warn!(sandbox = %self.record.status.sandbox, error = error.for_log(), "a guest did not flush");
            }
        }
        let snapshot = self.container.snapshots.hold(snapshot);
        let volumes = self.record.status.slots.iter().copied().map(Part::Volume);
        let parts: Vec<_> = Part::MACHINE.into_iter().chain(volumes).collect();
        let frozen = self
            .vm
            .capture(&snapshot, &parts, self.may_run() && !pause)
            .await?;
        tracing::debug!(step = "node.captured");
        if pause {
            self.update(|status| status.paused = true).await?;
        }
        self.parent = snapshot;
        Ok(Captured {
            parts,
            platform: self.record.platform.clone(),
            frozen_micros: frozen.as_micros().try_into().unwrap_or(u64::MAX),
        })
    }

    /// For a slot that is filled already, this only mounts it again.
    pub async fn attach(
        &mut self,
        Attach {
            keys,
            mount,
            size_mib,
            content,
        }: Attach,
    ) -> Result<()> {
        self.require_answering().await?;
        let slot = mount.slot;
        if self.record.status.slots.contains(&slot) {
            return self.while_leased(self.vm.mount(mount)).await;
        }
        let held =
            content.map(|content| (self.container.snapshots.hold(content.snapshot), content));
        if let Some(content) = content {
            let store = self.node.store.tenant(&keys).await;
            self.while_leased(self.container.snapshots.fetch(&store, content, None))
                .await?;
        }
        // Recorded first, so that the server finds the slot if the node dies from here on.
        self.update(|status| status.slots.push(slot)).await?;
        let attached = async {
            let file = held
                .as_ref()
                .map(|(snapshot, content)| snapshot.path(content.part));
            self.vm.fill_slot(slot, file, size_mib).await?;
            self.while_leased(self.vm.mount(mount)).await
        }
        .await;
        if attached.is_err() {
            self.detach(slot).await?;
        }
        attached
    }

    pub async fn unmount(&mut self, slot: Slot) -> Result<()> {
        self.require_answering().await?;
        self.while_leased(self.vm.unmount(slot)).await
    }

    /// Takes the volume's content away, whether or not the guest lets go of it.
    pub async fn detach(&mut self, slot: Slot) -> Result<()> {
        if self.may_run() {
            let _ = self.while_leased(self.vm.unmount(slot)).await;
        }
        self.vm.empty_slot(slot).await?;
        self.update(|status| status.slots.retain(|&filled| filled != slot))
            .await
    }

    pub async fn destroy(self) {
        drop(self.admitted);
        self.vm.destroy().await;
    }

    /// The console says why a VM died, but a guest wrote it, so it stays in the container.
    async fn keep_console(&self) {
        let (console, kept) = (
            self.vm.jail.file(jail::CONSOLE),
            self.container.last_crash(),
        );
        let path = kept.display().to_string();
        if blocking(move || files::rename(&console, &kept))
            .await
            .is_ok()
        {
            tracing::warn!(sandbox = %self.record.status.sandbox, path, "kept the console of a VM that died");
        }
    }

    /// Saves the VM into its container, which is about to be locked.
    async fn save_locally(&mut self) -> Result<()> {
        self.vm.freeze().await?;
        self.vm.guest.gone.cancel();
        let snapshot = SnapshotId::random();
        let captured = self
            .capture(Capture {
                snapshot,
                sync: false,
                pause: true,
            })
            .await?;
        let (notes, saved) = (
            self.node.saved.clone(),
            Saved {
                vm: self.status(),
                snapshot,
                captured,
            },
        );
        blocking(move || notes.add(&saved)).await
    }

    /// Whether the node has both the run lease and the tenant's key lease.
    fn is_leased(&self) -> bool {
        self.node.lease.is_held() && !self.container.ending.is_cancelled()
    }

    async fn while_leased<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.container
            .while_in_use(self.node.lease.while_held(work))
            .await
    }

    fn may_run(&self) -> bool {
        !self.record.status.paused && self.is_leased()
    }

    async fn settle(&mut self) -> Result<()> {
        if self.may_run() {
            self.vm.thaw().await
        } else {
            self.vm.freeze().await
        }
    }

    async fn require_answering(&mut self) -> Result<()> {
        if self.record.status.paused {
            return Err(Error::Paused);
        }
        self.node.lease.require().await?;
        self.settle().await
    }

    async fn update(&mut self, change: impl FnOnce(&mut VmStatus)) -> Result<()> {
        let mut record = self.record.clone();
        change(&mut record.status);
        record.write(&self.vm.jail).await?;
        self.record = record;
        Ok(())
    }
}
