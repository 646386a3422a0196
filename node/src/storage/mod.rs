//! Tenants' encrypted storage on this node.
//!
//! Containers are sparse files that start small and grow while the host's disk has room beyond
//! its reserve. A tenant that fills the node therefore runs out of space inside its own
//! container, while the others keep the room that they were given.

mod btrfs;
mod cipher;
mod container;
pub mod extents;
mod key_lease;
mod loop_device;
mod luks;
pub mod snapshots;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use bulkhead_protocol::node::{ContainerId, Encryption, TenantKeys, Verdict};
pub use container::Container;
use tokio::time::{Instant, sleep, timeout};

use crate::{
    error::{Error, Result},
    host,
    instance::Instance,
    system::{GIB, blocking, files, lock, turns::Turns},
};

/// How long VMs get to save themselves once the key lease has ended.
pub const SAVE_PATIENCE: Duration = Duration::from_secs(40);
const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// A container grows when less than this is unallocated in it.
const HEADROOM: u64 = 2 * GIB;
const GROWTH: u64 = 2 * GIB;
/// A container with less free space than this takes no new VM.
const ROOM_TO_START: u64 = GIB;
/// Space that a container has handed back to the host beyond this is no longer kept for it.
const MAX_PROMISE: u64 = 8 * GIB;

#[derive(Debug)]
pub struct Storage {
    instance: Instance,
    pub encryption: Encryption,
    pub reserve_bytes: u64,
    open: Mutex<HashMap<ContainerId, Arc<Container>>>,
    /// For opening and closing.
    turns: Turns<ContainerId>,
}

impl Storage {
    /// Takes over the containers that an earlier node left mounted. One that has failed since is
    /// marked as lost, and closes once its VMs have been swept.
    pub fn adopt(instance: &Instance, reserve_bytes: u64) -> Result<Arc<Self>> {
        files::ensure_dir(&instance.containers_dir())?;
        files::ensure_dir(&instance.run_dir())?;
        let encryption = host::encryption();
        let storage = Arc::new(Self {
            instance: instance.clone(),
            encryption,
            reserve_bytes,
            open: Mutex::default(),
            turns: Turns::default(),
        });
        for container in Container::unlocked(instance, encryption) {
            if !container.is_healthy() {
                container.lost.cancel();
            }
            storage.watch(Arc::new(container));
        }
        Ok(storage)
    }

    pub async fn close_all(instance: &Instance) -> Result<()> {
        let containers = Container::unlocked(instance, host::encryption());
        let closed = futures::future::join_all(containers.iter().map(Container::close)).await;
        closed.into_iter().collect::<Result<()>>()?;
        files::remove_empty_dir(&instance.run_dir())
    }

    /// The containers that are in use.
    pub fn containers(&self) -> Vec<Arc<Container>> {
        lock(&self.open)
            .values()
            .filter(|container| !container.ending.is_cancelled())
            .cloned()
            .collect()
    }

    pub fn on_disk(&self) -> Vec<ContainerId> {
        Container::on_disk(&self.instance)
    }

    /// The tenant's container, opened or made if need be.
    pub async fn open(self: &Arc<Self>, keys: &TenantKeys) -> Result<Arc<Container>> {
        let id = keys.container_id();
        let _turn = self.turns.take(id).await;
        if let Some(known) = self.get(id) {
            if !known.is_healthy() {
                known.lost.cancel();
            } else if !known.ending.is_cancelled() {
                return Ok(known);
            }
            self.close(&known).await?;
        }

        let container = Arc::new(Container::locate(&self.instance, id, self.encryption));
        if !container.exists() && self.spare_bytes()? < container::INITIAL_BYTES {
            return Err(Error::OutOfDisk);
        }
        if let Err(error) = container.open(&keys.container).await {
            container.close().await?;
            return Err(error);
        }
        tracing::info!(container = %id, "unlocked a container");
        self.watch(container.clone());
        Ok(container)
    }

    /// The part of [`Self::obey`] that cannot wait: from here on no VM in the container thaws.
    pub fn end_if_due(&self, id: ContainerId, verdict: Verdict) {
        match (self.get(id), verdict) {
            (Some(container), Verdict::Destroy) => container.lost.cancel(),
            (Some(container), Verdict::Keep { millis: 0 }) if !container.ending.is_cancelled() => {
                // The watchdog goes by the file. Without it the lease merely runs down.
                container.lease.expire_in(Duration::ZERO).ok();
                container.ending.cancel();
            }
            _ => {}
        }
    }

    /// Carries out the server's answer to a heartbeat that was `sent` then.
    pub async fn obey(&self, id: ContainerId, verdict: Verdict, sent: Instant) -> Result<()> {
        match verdict {
            Verdict::Keep { millis } => match self
                .get(id)
                .filter(|container| !container.ending.is_cancelled())
            {
                Some(container) => container
                    .lease
                    .expire_in(Duration::from_millis(millis).saturating_sub(sent.elapsed())),
                None => Ok(()),
            },
            Verdict::Destroy => {
                let _turn = self.turns.take(id).await;
                if let Some(container) = self.get(id) {
                    container.lost.cancel();
                    self.close(&container).await?;
                }
                let container = Container::locate(&self.instance, id, self.encryption);
                blocking(move || container.erase()).await?;
                tracing::info!(container = %id, "destroyed a container");
                Ok(())
            }
        }
    }

    /// Refuses a new VM where it would take the last of the space that the running ones need.
    pub fn check_room(&self, container: &Container) -> Result<()> {
        let host_has_room = host::available_disk_bytes(&self.instance.dir)? >= self.reserve_bytes;
        if host_has_room && container.free_bytes()? >= ROOM_TO_START {
            Ok(())
        } else {
            Err(Error::OutOfDisk)
        }
    }

    /// What is left of the host's disk after the reserve and what containers may yet write.
    fn spare_bytes(&self) -> Result<u64> {
        let promised: u64 = self
            .containers()
            .iter()
            .map(|container| container.unbacked_bytes().min(MAX_PROMISE))
            .sum();
        Ok(host::available_disk_bytes(&self.instance.dir)?
            .saturating_sub(self.reserve_bytes + promised))
    }

    /// Grows a container while it is in use, and closes it when its lease ends or it fails.
    fn watch(self: &Arc<Self>, container: Arc<Container>) {
        lock(&self.open).insert(container.id, container.clone());
        let storage = self.clone();
        tokio::spawn(async move {
            // Apart from maintenance, which may stall on a slow disk.
            let lease_ended = async {
                while container.lease.overdue().is_none() && !container.ending.is_cancelled() {
                    sleep(CHECK_INTERVAL).await;
                }
                container.ending.cancel();
            };
            tokio::join!(
                lease_ended,
                container.watch_device(),
                storage.maintain(&container)
            );

            let _turn = storage.turns.take(container.id).await;
            // If this fails, the watchdog and the tenant's next start try again.
            if let Err(error) = storage.close(&container).await {
                tracing::error!(container = %container.id, error = error.for_log(), "cannot lock a container");
            }
        });
    }

    async fn maintain(&self, container: &Arc<Container>) {
        let mut was_failing = false;
        while !container.ending.is_cancelled() {
            let grown = self.grow_if_needed(container).await;
            if let (Err(error), false) = (&grown, was_failing) {
                tracing::warn!(container = %container.id, error = error.for_log(), "cannot grow a container");
            }
            was_failing = grown.is_err();
            sleep(CHECK_INTERVAL).await;
        }
    }

    async fn grow_if_needed(&self, container: &Arc<Container>) -> Result<()> {
        let checked = container.clone();
        match blocking(move || {
            checked
                .is_healthy()
                .then(|| checked.unallocated_bytes())
                .transpose()
        })
        .await?
        {
            None => {
                tracing::error!(container = %container.id, "a container has failed");
                container.lost.cancel();
                Ok(())
            }
            Some(bytes) if bytes >= HEADROOM => Ok(()),
            Some(_) if self.spare_bytes()? < GROWTH => Err(Error::OutOfDisk),
            Some(_) => container.grow(GROWTH).await,
        }
    }

    /// Call this in the container's turn, once it is ending. If it has been closed and opened
    /// again meanwhile, the new one is left alone.
    async fn close(&self, container: &Arc<Container>) -> Result<()> {
        if self
            .get(container.id)
            .is_some_and(|open| Arc::ptr_eq(&open, container))
        {
            container.sandboxes.close();
            let saved = container
                .lost
                .run_until_cancelled(container.sandboxes.wait());
            if timeout(SAVE_PATIENCE, saved).await.is_err() {
                tracing::warn!(container = %container.id, "not every VM was saved in time");
            }
            container.close().await?;
            lock(&self.open).remove(&container.id);
            tracing::info!(container = %container.id, "locked a container");
        }
        Ok(())
    }

    fn get(&self, id: ContainerId) -> Option<Arc<Container>> {
        lock(&self.open).get(&id).cloned()
    }
}
