//! The snapshots in a container: a directory each, with a file for each part.
//!
//! They are a cache of the store, and the parents against which later snapshots are compared.
//! A part gets its name only once it is whole and flushed, and never changes afterwards.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, Weak},
};

use bulkhead_protocol::{
    Part, PartRef, SnapshotId,
    node::{UploadPart, Uploaded},
};
use bulkhead_store::{Delta, TenantStore, Twins};

use super::extents::{changed_ranges, clone_file};
use crate::{
    error::{Error, Result},
    host,
    system::{blocking, files, lock},
};

const EVICTED: &str = "evicted";

#[derive(Debug)]
pub struct Snapshots {
    dir: PathBuf,
    held: Mutex<HashMap<SnapshotId, Weak<Held>>>,
}

/// A snapshot that is not evicted while this value lives. Its parts may not be here yet.
#[derive(Debug)]
pub struct Held {
    pub id: SnapshotId,
    dir: PathBuf,
    /// Many starts may want the same part at once; one fetches it.
    filling: tokio::sync::Mutex<()>,
    uploading: tokio::sync::Mutex<()>,
}

impl Snapshots {
    pub fn at(dir: PathBuf) -> Self {
        Self {
            dir,
            held: Mutex::default(),
        }
    }

    /// Makes the directory, and finishes evictions that a crash cut short.
    pub async fn prepare(&self) -> Result<()> {
        let dir = self.dir.clone();
        blocking(move || {
            files::ensure_dir(&dir)?;
            let is_evicted = |path: &&PathBuf| {
                path.extension()
                    .is_some_and(|extension| extension == EVICTED)
            };
            host::list(&dir)
                .iter()
                .filter(is_evicted)
                .try_for_each(|path| files::remove_tree(path))
        })
        .await
    }

    pub fn list(&self) -> Vec<SnapshotId> {
        host::list(&self.dir)
            .iter()
            .filter_map(|path| files::parse_name(path))
            .collect()
    }

    pub fn hold(&self, id: SnapshotId) -> Arc<Held> {
        let mut held = lock(&self.held);
        held.retain(|_, snapshot| snapshot.strong_count() > 0);
        held.get(&id).and_then(Weak::upgrade).unwrap_or_else(|| {
            let dir = self.dir.join(id.as_str());
            let snapshot = Arc::new(Held {
                id,
                dir,
                filling: Default::default(),
                uploading: Default::default(),
            });
            held.insert(id, Arc::downgrade(&snapshot));
            snapshot
        })
    }

    /// Removes a snapshot unless it is held. Blocks.
    pub fn evict(&self, id: SnapshotId) -> Result<()> {
        let dir = self.dir.join(id.as_str());
        let evicted = dir.with_extension(EVICTED);
        {
            let held = lock(&self.held);
            if held
                .get(&id)
                .is_some_and(|snapshot| snapshot.strong_count() > 0)
                || !dir.exists()
            {
                return Ok(());
            }
            files::rename(&dir, &evicted)?;
        }
        files::remove_tree(&evicted)
    }

    /// Brings a part from the store unless it is here. With the same part of a `relative`
    /// snapshot here, the two share their common blocks and only the rest is read.
    pub async fn fetch(
        &self,
        store: &TenantStore,
        wanted: PartRef,
        relative: Option<SnapshotId>,
    ) -> Result<()> {
        let relative = relative.map(|id| self.hold(id));
        let fetch = async |unfinished: &Path| {
            let relative = relative.filter(|relative| relative.has(wanted.part));
            if let Some(relative) = &relative {
                let (from, to) = (relative.path(wanted.part), unfinished.to_owned());
                blocking(move || clone_file(&from, &to)).await?;
            }
            let holds = relative.map(|relative| wanted.part.of(relative.id));
            Ok(store
                .get(wanted, files::open_writable(unfinished)?, holds)
                .await?)
        };
        self.hold(wanted.snapshot).fill(wanted.part, fetch).await
    }

    /// Stores the blocks in which each part differs from its parent, or all of them if the parent
    /// is not here to compare with.
    pub async fn upload(
        &self,
        store: &TenantStore,
        id: SnapshotId,
        parts: &[UploadPart],
        verify: bool,
    ) -> Result<Uploaded> {
        let snapshot = self.hold(id);
        let _alone = snapshot.uploading.lock().await;
        let (mut total, mut twins) = (Uploaded::default(), Twins::default());
        let mut parts = parts.to_vec();
        parts.sort_by_key(|each| each.part == Part::Memory);
        for UploadPart { part, parent } in parts {
            if !snapshot.has(part) {
                return Err(Error::NotOnNode(part.of(id)));
            }
            let delta = match parent {
                Some(parent) => self.delta(parent, snapshot.path(part), verify).await?,
                None => None,
            };
            let file = files::open(&snapshot.path(part))?;
            let uploaded = (store.put_beside(part.of(id), file, delta, &mut twins)).await?;
            total.read_bytes += uploaded.read_bytes;
            total.stored_bytes += uploaded.stored_bytes;
            tracing::debug!(step = "node.part_uploaded", %part);
        }
        Ok(total)
    }

    async fn delta(&self, parent: PartRef, new: PathBuf, verify: bool) -> Result<Option<Delta>> {
        let old = self.hold(parent.snapshot);
        if !old.has(parent.part) {
            return Ok(None);
        }
        blocking(move || {
            Ok(Some(Delta {
                parent,
                changed: changed_ranges(&old.path(parent.part), &new)?,
                verify,
            }))
        })
        .await
    }
}

impl Held {
    pub fn path(&self, part: Part) -> PathBuf {
        self.dir.join(part.to_string())
    }

    pub fn has(&self, part: Part) -> bool {
        self.path(part).exists()
    }

    /// Adds a part as a copy of `file`, unless it is here.
    pub async fn copy_in(&self, part: Part, file: PathBuf) -> Result<()> {
        self.fill(part, async |unfinished| {
            let unfinished = unfinished.to_owned();
            blocking(move || clone_file(&file, &unfinished)).await
        })
        .await
    }

    async fn fill(&self, part: Part, write: impl AsyncFnOnce(&Path) -> Result<()>) -> Result<()> {
        if self.has(part) {
            return Ok(());
        }
        let _alone = self.filling.lock().await;
        if self.has(part) {
            return Ok(());
        }
        let (unfinished, finished) = (self.unfinished(part)?, self.path(part));
        let written = write(&unfinished).await;
        blocking(move || {
            let published = written.and_then(|()| files::publish(&unfinished, &finished));
            published.or_else(|error| files::remove_file(&unfinished).and(Err(error)))
        })
        .await
    }

    /// A fresh place for a part's content, to be passed to [`files::publish`].
    pub fn unfinished(&self, part: Part) -> Result<PathBuf> {
        files::ensure_dir(&self.dir)?;
        let path = self.path(part).with_extension("new");
        files::remove_file(&path)?;
        Ok(path)
    }
}
