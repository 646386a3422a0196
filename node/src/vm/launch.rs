//! From a snapshot's files to a guest that answers.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use bulkhead_protocol::{
    Part, Slot,
    node::{Platform, Size},
};
use nix::sys::signal::Signal;
use tokio::sync::Semaphore;

use super::{Vm, discard, volumes::EMPTY_SLOT_BYTES};
use crate::{
    error::{Context, Error, Result},
    guest::Guest,
    host,
    network::{Namespace, Namespaces},
    storage::extents::clone_file,
    system::{MIB, blocking, cgroup::Cgroup, files, process::Process},
    vmm::{
        Launch, Vmm, drives,
        jail::{self, Jail},
    },
};

/// What stays free for the host. Guests touch a fraction of their memory, so a start asks only
/// for that fraction on top.
const HOST_MEMORY_MIB: u64 = 512;

/// The files that a VM starts from. It gets private clones of them.
#[derive(Debug, Clone)]
pub struct Origin {
    pub size: Size,
    /// What it is to run on.
    pub platform: Platform,
    pub disk: PathBuf,
    pub volumes: Vec<(Slot, PathBuf)>,
    /// The device state and the memory image. Without them the guest boots.
    pub machine: Option<(PathBuf, PathBuf)>,
}

#[derive(Debug)]
pub struct Launcher {
    vmm: Arc<dyn Vmm>,
    /// They only restore what they made.
    older: Vec<Arc<dyn Vmm>>,
    kernel: PathBuf,
    initramfs: PathBuf,
    cgroup: Cgroup,
    namespaces: Namespaces,
    /// A burst of starts queues here, so that each one that runs finishes in time.
    starting: Semaphore,
}

impl Launcher {
    pub fn new(
        vmm: Arc<dyn Vmm>,
        older: Vec<Arc<dyn Vmm>>,
        kernel: PathBuf,
        initramfs: PathBuf,
        cgroup: Cgroup,
    ) -> Self {
        Self {
            vmm,
            older,
            kernel,
            initramfs,
            cgroup,
            namespaces: Namespaces::start(),
            starting: Semaphore::new(4 * host::cpus()),
        }
    }

    pub fn platform(&self) -> &Platform {
        self.vmm.platform()
    }

    pub fn older_versions(&self) -> Vec<String> {
        let older = self.older.iter().map(|vmm| vmm.platform());
        let older = older.filter(|older| older.vmm == self.platform().vmm);
        older.map(|older| older.vmm_version.clone()).collect()
    }

    /// The platform that loads a memory image from `made_on`, or else the one to boot on.
    pub fn platform_for(&self, made_on: &Platform) -> &Platform {
        self.vmm_for(made_on).platform()
    }

    fn vmm_for(&self, made_on: &Platform) -> &dyn Vmm {
        let mut all = [&self.vmm].into_iter().chain(&self.older);
        let able = all.find(|vmm| vmm.platform().can_load(made_on));
        able.unwrap_or(&self.vmm).as_ref()
    }

    /// Starts a VM in a new jail under `base`, and waits for `first_call` to its guest.
    /// An error leaves nothing behind.
    pub async fn launch<F: Future<Output = Result<()>>>(
        self: &Arc<Self>,
        base: &Path,
        origin: Origin,
        first_call: impl FnOnce(Guest) -> F,
    ) -> Result<Vm> {
        let _turn = self.starting.acquire().await;
        let (size, launch) = (
            origin.size,
            if origin.machine.is_some() {
                Launch::Restore
            } else {
                Launch::Boot
            },
        );
        check_memory(
            size.memory_mib.into(),
            host::total_memory_mib()?,
            host::available_memory_mib()?,
        )?;
        let namespace = self.namespaces.take().await?;
        let vmm = self.vmm_for(&origin.platform);
        let jail = Jail::new(base, vmm.program_name(), &self.cgroup);
        let spawned = blocking({
            let (launcher, jail, namespace) = (self.clone(), jail.clone(), namespace.clone());
            move || {
                launcher.furnish(&jail, &origin, namespace.uid())?;
                launcher
                    .vmm_for(&origin.platform)
                    .spawn(&jail, &namespace, size, launch)
            }
        });
        let process = match spawned.await {
            Ok(process) => process,
            Err(error) => {
                discard(&jail, None).await;
                return Err(error);
            }
        };
        tracing::debug!(step = "node.vmm_spawned");

        let guest = Guest::new(namespace);
        let started = async {
            let mut machine = vmm.connect(&jail, &process).await?;
            machine.start(size, launch).await?;
            tracing::debug!(step = "node.vmm_running");
            first_call(guest.clone()).await?;
            Ok(machine)
        };
        let started = tokio::select! {
            started = started => started,
            () = process.exited() => Err(Error::VmmExited),
        };
        match started {
            Ok(machine) => Ok(Vm::running(jail, guest, process, machine)),
            Err(error) => {
                let console = files::tail(&jail.file(jail::CONSOLE));
                discard(&jail, Some(&process)).await;
                Err(Error::Launch {
                    console,
                    source: Box::new(error),
                })
            }
        }
    }

    /// Takes over a VM that an earlier node started, and freezes it: that node may have died
    /// in the middle of anything, and this one has no run lease yet.
    pub async fn adopt(&self, jail: Jail) -> Result<Vm> {
        let process: Process = jail.cgroup.process().ok_or(Error::VmmExited)?;
        let guest = Guest::new(Namespace::of_process(process.pid()).await?);
        // The watchdog may have stopped it. No gateway runs yet, so the guest reaches nothing.
        process.signal(Signal::SIGCONT)?;
        let machine = self.vmm.connect(&jail, &process).await?;
        let mut vm = Vm::running(jail, guest, process, machine);
        vm.freeze().await?;
        Ok(vm)
    }

    fn furnish(&self, jail: &Jail, origin: &Origin, uid: u32) -> Result<()> {
        jail.create(origin.size)?;
        clone_file(&origin.disk, &jail.file(Part::Disk))?;
        // A template's image is smaller than the disk. The guest grows its filesystem at boot.
        let disk_bytes = u64::from(origin.size.disk_mib) * MIB;
        if origin.disk.metadata().on("measure", &origin.disk)?.len() < disk_bytes {
            files::set_length(&jail.file(Part::Disk), disk_bytes)?;
        }
        for slot in Slot::all() {
            let drive = jail.file(Part::Volume(slot));
            match origin.volumes.iter().find(|(filled, _)| *filled == slot) {
                Some((_, content)) => clone_file(content, &drive)?,
                None => files::set_length(&drive, EMPTY_SLOT_BYTES)?,
            }
        }

        let mut own = vec![jail::SAVED_STATE, jail::SAVED_MEMORY, jail::CONSOLE];
        if let Some((state, memory)) = &origin.machine {
            jail.lend(jail::STATE, state, 0o444)?;
            jail.lend(jail::MEMORY, memory, self.vmm.memory_mode())?;
            // Cloning it into the saved memory can wait for the first capture.
            std::fs::hard_link(memory, jail.file(jail::MEMORY)).on("link", memory)?;
        } else {
            clone_file(&self.kernel, &jail.file(jail::KERNEL))?;
            clone_file(&self.initramfs, &jail.file(jail::INITRAMFS))?;
            files::set_length(
                &jail.file(jail::MEMORY),
                u64::from(origin.size.memory_mib) * MIB,
            )?;
            own.extend([jail::KERNEL, jail::INITRAMFS, jail::MEMORY]);
        }
        let mut names = own
            .into_iter()
            .map(str::to_owned)
            .chain(drives().map(String::from));
        names.try_for_each(|name| jail.give(name, uid))
    }
}

fn check_memory(wanted_mib: u64, total_mib: u64, available_mib: u64) -> Result<()> {
    // The kernel refuses one mapping of that size, however little of it is touched.
    if wanted_mib > total_mib {
        return Err(Error::LargerThanHost(total_mib));
    }
    if available_mib < HOST_MEMORY_MIB + wanted_mib / 4 {
        return Err(Error::OutOfMemory);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_is_overcommitted_but_no_vm_outgrows_its_host() {
        let check = |wanted, available| check_memory(wanted, 24_000, available);
        assert!(check(16_384, 8_000).is_ok());
        assert!(matches!(check(16_384, 4_000), Err(Error::OutOfMemory)));
        assert!(matches!(
            check(65_536, 20_000),
            Err(Error::LargerThanHost(24_000))
        ));
    }
}
