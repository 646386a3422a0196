//! Boot snapshots: each template is booted once for each size, and every sandbox restores that.
//!
//! They hold nothing of any tenant, so they are cached in clear. A tenant's VMs restore from a
//! copy in its own container, so that tenants never share a page.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use bulkhead_protocol::{
    Part, SnapshotId,
    node::{BUILT_PREFIX, INTERPRETER_TEMPLATE, Size},
    software::Versions,
};
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    built::Built,
    error::{Context, Error, Result},
    guest::Guest,
    host,
    storage::{Container, snapshots::Held},
    system::{blocking, files, turns::Turns},
    vm::{Launcher, Origin},
};

/// Changes whenever the VMMs' devices or the kernel's arguments do.
const MACHINE_VERSION: u32 = 2;
/// The least recently used beyond these are dropped, and booted again when asked for.
const MAX_CACHED: usize = 8;
const ID_FILE: &str = "id";
pub const IMPORTED_IMAGE: &str = "disk.ext4";

#[derive(Debug)]
pub struct Templates {
    dir: PathBuf,
    /// Where templates boot.
    jails: PathBuf,
    built_in: BTreeMap<String, PathBuf>,
    imported_dir: PathBuf,
    pub built: Built,
    launcher: Arc<Launcher>,
    /// Stands for the kernel and the daemon that a boot snapshot has in its memory.
    guest_version: u64,
    /// One for each boot snapshot, held while it is made, copied or dropped.
    turns: Turns<PathBuf>,
}

impl Templates {
    pub fn new(
        node_dir: &Path,
        built_in: BTreeMap<String, PathBuf>,
        imported_dir: PathBuf,
        launcher: Arc<Launcher>,
        guest_version: u64,
    ) -> Result<Self> {
        let (dir, jails) = (node_dir.join("templates"), node_dir.join("boot"));
        files::ensure_dir(&dir)?;
        files::remove_tree(&jails)?;
        files::ensure_dir(&jails)?;
        Ok(Self {
            dir,
            jails,
            built_in,
            imported_dir,
            built: Built::open(node_dir.join("built"))?,
            launcher,
            guest_version,
            turns: Turns::default(),
        })
    }

    pub fn names(&self) -> Vec<String> {
        self.images().into_keys().collect()
    }

    pub fn versions(&self) -> Versions {
        let platform = self.launcher.platform();
        let built = self.built.disks();
        let version = |(name, image): (String, PathBuf)| {
            let version = match built.iter().find(|disk| disk.path == image) {
                Some(disk) => format!("{BUILT_PREFIX}{}", disk.build),
                None => build_of(&image).ok()?,
            };
            Some((name, version))
        };
        Versions {
            kernel: format!("{:016x}", self.guest_version),
            templates: self.images().into_iter().filter_map(version).collect(),
            vmm: format!("{} {}", platform.vmm, platform.vmm_version),
        }
    }

    pub fn cached_ids(&self) -> Vec<SnapshotId> {
        host::list(&self.dir)
            .iter()
            .filter_map(|entry| read_id(entry))
            .collect()
    }

    /// Boots each built-in template at the default size, unless that is cached. An imported one
    /// waits for its first use, so that a broken one cannot keep the node from starting. So does
    /// the interpreter, which takes several times as long and which many sites never use.
    pub async fn prepare(&self) -> Result<()> {
        for name in (self.built_in.keys()).filter(|&name| name != INTERPRETER_TEMPLATE) {
            self.boot_once(name, Size::default(), &self.entry(name, Size::default())?)
                .await?;
        }
        Ok(())
    }

    /// The template's boot snapshot in `container`, booted and copied in as needed.
    pub async fn snapshot_in(
        &self,
        container: &Container,
        name: &str,
        size: Size,
    ) -> Result<Arc<Held>> {
        let entry = self.entry(name, size)?;
        let is_whole = |snapshot: &Arc<Held>| Part::MACHINE.iter().all(|&part| snapshot.has(part));
        if let Some(snapshot) = read_id(&entry)
            .map(|id| container.snapshots.hold(id))
            .filter(is_whole)
        {
            mark_used(&entry);
            return Ok(snapshot);
        }

        let _turn = self.turns.take(entry.clone()).await;
        let snapshot = container
            .snapshots
            .hold(self.boot_once(name, size, &entry).await?);
        for part in Part::MACHINE {
            snapshot.copy_in(part, entry.join(part.to_string())).await?;
        }
        Ok(snapshot)
    }

    async fn boot_once(&self, name: &str, size: Size, entry: &Path) -> Result<SnapshotId> {
        if let Some(id) = read_id(entry) {
            mark_used(entry);
            return Ok(id);
        }
        tracing::info!(template = name, ?size, vmm = %self.launcher.platform().vmm, "booting a template");
        self.make_room().await?;
        let origin = Origin {
            size,
            platform: self.launcher.platform().clone(),
            disk: self.image(name)?,
            volumes: Vec::new(),
            machine: None,
        };
        files::remove_tree(entry)?;
        files::ensure_dir(entry)?;
        let booted = async {
            self.launcher
                .launch(&self.jails, origin, Guest::boot)
                .await?
                .retire_into(entry.to_owned())
                .await
        };
        if let Err(error) = booted.await {
            files::remove_tree(entry)?;
            // No tenant has touched this guest, so its console may go into the log.
            if let Error::Launch { console, .. } = &error {
                tracing::error!(template = name, console, "a template did not boot");
            }
            return Err(error);
        }

        // The id comes last: it says that the entry is whole.
        let id = SnapshotId::random();
        files::sync(entry)?;
        fs::write(entry.join(ID_FILE), id.as_str()).on("finish", entry)?;
        Ok(id)
    }

    async fn make_room(&self) -> Result<()> {
        let mut entries = host::list(&self.dir);
        entries
            .sort_by_cached_key(|entry| entry.metadata().and_then(|entry| entry.modified()).ok());
        for entry in entries.into_iter().rev().skip(MAX_CACHED - 1) {
            if let Some(_unused) = self.turns.try_take(entry.clone()) {
                blocking(move || {
                    files::remove_file(&entry.join(ID_FILE))
                        .and_then(|()| files::remove_tree(&entry))
                })
                .await?;
            }
        }
        Ok(())
    }

    /// The entry's name covers all that went into it, so a stale one is simply never asked for.
    fn entry(&self, name: &str, size: Size) -> Result<PathBuf> {
        let image = self.image(name)?;
        let file = image.metadata().on("find", &image)?;
        let platform = self.launcher.platform();
        let inputs = (
            (MACHINE_VERSION, self.guest_version),
            (image, file.len(), file.modified().ok()),
            (platform.vmm, &platform.vmm_version, &platform.cpu),
        );
        let digest = xxh3_64(format!("{inputs:?}").as_bytes());
        Ok(self.dir.join(format!(
            "{name}-{}-{}-{}-{digest:016x}",
            size.vcpus, size.memory_mib, size.disk_mib
        )))
    }

    fn image(&self, name: &str) -> Result<PathBuf> {
        let image = self.images().remove(name);
        image.ok_or_else(|| Error::UnknownTemplate(name.to_owned()))
    }

    fn images(&self) -> BTreeMap<String, PathBuf> {
        let imported = host::list(&self.imported_dir)
            .into_iter()
            .filter_map(|dir| {
                let name = dir.file_name()?.to_str()?.to_owned();
                (!name.starts_with('.')).then(|| (name, dir.join(IMPORTED_IMAGE)))
            });
        let built = self.built.disks().into_iter().map(|it| (it.name, it.path));
        built.chain(imported).chain(self.built_in.clone()).collect()
    }
}

/// Tells images apart without reading them: ext4's superblock has a random id, and the time of the
/// last write.
fn build_of(image: &Path) -> io::Result<String> {
    let mut superblock = [0; 1024];
    File::open(image)?.read_exact_at(&mut superblock, 1024)?;
    Ok(format!("{:016x}", xxh3_64(&superblock)))
}

fn read_id(entry: &Path) -> Option<SnapshotId> {
    fs::read_to_string(entry.join(ID_FILE)).ok()?.parse().ok()
}

fn mark_used(entry: &Path) {
    // At worst the entry is dropped early.
    let _ = File::open(entry).and_then(|entry| entry.set_modified(SystemTime::now()));
}
