//! The system-wide templates that the operator has built: disks in clear, each named `NAME@BUILD`.

use std::{
    fs,
    path::{Path, PathBuf},
};

use bulkhead_protocol::{BuildId, Part, node::Install};
use bulkhead_store::TenantStore;
use tokio::sync::Mutex;

use crate::{
    error::{Context, Error, Result},
    host,
    system::{blocking, files},
};

const UNFINISHED: &str = "unfinished";

#[derive(Debug)]
pub struct Built {
    dir: PathBuf,
    changing: Mutex<()>,
}

#[derive(Debug)]
pub struct Disk {
    pub name: String,
    pub build: BuildId,
    pub path: PathBuf,
}

impl Built {
    pub fn open(dir: PathBuf) -> Result<Self> {
        files::ensure_dir(&dir)?;
        files::remove_file(&dir.join(UNFINISHED))?;
        let changing = Mutex::default();
        Ok(Self { dir, changing })
    }

    pub fn disks(&self) -> Vec<Disk> {
        let disk = |path: PathBuf| {
            let (name, build) = path.file_name()?.to_str()?.split_once('@')?;
            let (name, build) = (name.to_owned(), build.parse().ok()?);
            Some(Disk { name, build, path })
        };
        host::list(&self.dir).into_iter().filter_map(disk).collect()
    }

    /// The earlier build of that name is in use until this one is whole. `full` ends the attempt.
    pub async fn install(
        &self,
        store: &TenantStore,
        name: &str,
        install: &Install,
        full: impl Future<Output = ()>,
    ) -> Result<()> {
        let is_allowed = |it: char| it.is_ascii_alphanumeric() || "-_.:".contains(it);
        if !name.chars().all(is_allowed) {
            return Err(Error::UnknownTemplate(name.to_owned()));
        }
        let _turn = self.changing.lock().await;
        let path = self.dir.join(format!("{name}@{}", install.build));
        match self.disks().iter().find(|it| it.build == install.build) {
            _ if path.exists() => {}
            Some(twin) => fs::hard_link(&twin.path, &path).on("link", &path)?,
            None => {
                let unfinished = self.dir.join(UNFINISHED);
                let fetched = tokio::select! {
                    biased;
                    () = full => Err(Error::OutOfDisk),
                    fetched = fetch(store, install, &unfinished, &path) => fetched,
                };
                fetched.and(files::remove_file(&unfinished))?;
            }
        }
        self.remove_but(name, Some(install.build))
    }

    pub async fn remove(&self, name: &str) -> Result<()> {
        let _turn = self.changing.lock().await;
        self.remove_but(name, None)
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    fn remove_but(&self, name: &str, kept: Option<BuildId>) -> Result<()> {
        let mut disks = self.disks();
        disks.retain(|it| it.name == name && Some(it.build) != kept);
        disks.iter().try_for_each(|it| files::remove_file(&it.path))
    }
}

async fn fetch(
    store: &TenantStore,
    install: &Install,
    unfinished: &Path,
    path: &Path,
) -> Result<()> {
    // An attempt that was given up may still be writing to the old file.
    files::remove_file(unfinished)?;
    let (part, file) = (
        Part::Disk.of(install.snapshot),
        files::open_writable(unfinished)?,
    );
    store.get(part, file, None).await?;
    let (unfinished, path) = (unfinished.to_owned(), path.to_owned());
    blocking(move || files::publish(&unfinished, &path)).await
}
