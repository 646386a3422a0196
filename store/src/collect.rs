//! Deleting what no snapshot uses, without the tenant's key and while snapshots are being written.
//!
//! The order makes it safe: first an [`Inventory`], then the question of what is [`Live`].
//! Whatever starts after that question writes only objects that the inventory lacks, and refers
//! only to chunks of a parent that was live or pending when it was asked.

use std::{
    collections::{HashMap, HashSet},
    fs, io,
    path::PathBuf,
};

use bulkhead_protocol::{PartRef, SnapshotId, TenantId};
use futures::{StreamExt, stream};
use object_store::path::Path;

use crate::{
    Error, Objects, Store, blocking,
    manifest::{self, Header, PREAMBLE_BYTES},
};

const HEADERS_IN_FLIGHT: usize = 8;

/// What must stay, as the database had it at one moment after the inventory was taken.
#[derive(Debug, Clone, Default)]
pub struct Live {
    /// Snapshots that are being written. Their parents belong in `parts`.
    pub pending: HashSet<SnapshotId>,
    pub parts: HashSet<PartRef>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Collected {
    /// What the inventory's objects still take, apart from those of pending snapshots.
    pub used_bytes: u64,
    pub freed_bytes: u64,
    /// Live parts whose manifests are missing or damaged. While there is one, no chunk is
    /// deleted, since it might be theirs.
    pub unreadable: Vec<PartRef>,
}

/// One tenant's objects at one time.
#[derive(Debug)]
pub struct Inventory {
    pub(crate) store: Store,
    tenant: TenantId,
    pub(crate) sizes: HashMap<Path, u64>,
    directories: Vec<(SnapshotId, PathBuf)>,
}

impl Store {
    pub async fn inventory(&self, tenant: TenantId) -> Result<Inventory, Error> {
        self.check_reachable().await?;
        let objects = self.list(tenant.as_str()).await?.into_iter();
        let sizes = objects.map(|it| (it.location, it.size)).collect();
        let root = self.directory().map(|dir| dir.join(tenant.as_str()));
        let directories = blocking(move || {
            let found = root.map_or(Ok(Vec::new()), snapshot_directories);
            found.map_err(|source| Error::unavailable("list", tenant, source))
        });
        Ok(Inventory {
            store: self.clone(),
            tenant,
            sizes,
            directories: directories.await?,
        })
    }
}

impl Inventory {
    /// Deletes every object of the inventory that `live` does not need.
    pub async fn collect(mut self, live: &Live) -> Result<Collected, Error> {
        let settled = |snapshot: SnapshotId| !live.pending.contains(&snapshot);
        self.sizes
            .retain(|object, _| snapshot_of(object).is_some_and(settled));
        let all_bytes: u64 = self.sizes.values().sum();

        let mut unreadable = Vec::new();
        let mut headers = stream::iter(live.parts.iter().copied())
            .map(|part| read_header(&self.store, self.tenant, part))
            .buffer_unordered(HEADERS_IN_FLIGHT);
        while let Some((part, header)) = headers.next().await {
            self.sizes.remove(&manifest::path(self.tenant, part));
            match header {
                Ok(header) => header.chunks.iter().for_each(|chunk| {
                    self.sizes.remove(&chunk.path(self.tenant));
                }),
                Err(error) if error.is_damaged() => unreadable.push(part),
                Err(error) => return Err(error),
            }
        }

        // Manifests go first, so that an interruption leaves none that lacks its chunks.
        let (manifests, mut chunks): (Vec<_>, Vec<_>) = (self.sizes.drain())
            .partition(|(object, _)| object.extension() == Some(manifest::EXTENSION));
        if !unreadable.is_empty() {
            chunks.clear();
        }
        let mut freed_bytes = 0;
        for garbage in [manifests, chunks] {
            let (objects, sizes): (Vec<_>, Vec<u64>) = garbage.into_iter().unzip();
            self.store.delete(objects).await?;
            freed_bytes += sizes.iter().sum::<u64>();
        }

        self.directories.retain(|(snapshot, _)| settled(*snapshot));
        let directories = self.directories;
        blocking(move || {
            directories.iter().try_for_each(|(_, directory)| {
                tidy(directory)
                    .map_err(|error| Error::unavailable("tidy", directory.display(), error))
            })
        })
        .await?;
        Ok(Collected {
            used_bytes: all_bytes - freed_bytes,
            freed_bytes,
            unreadable,
        })
    }
}

/// Nothing for an object that this store did not write, which is then left alone.
fn snapshot_of(object: &Path) -> Option<SnapshotId> {
    object.parts().nth(1)?.as_ref().parse().ok()
}

pub(crate) async fn read_header(
    store: &Store,
    tenant: TenantId,
    part: PartRef,
) -> (PartRef, Result<Header, Error>) {
    let object = manifest::path(tenant, part);
    let header = async {
        let Some(size) = store.size(&object).await? else {
            return Err(store.missing(&object).await);
        };
        let first = async |bytes: usize| {
            if bytes as u64 > size {
                return Err(Error::corrupt(&object));
            }
            store.read_range(&object, Some(0..bytes as u64)).await
        };
        let clear_bytes = Header::clear_bytes(&object, &first(PREAMBLE_BYTES).await?)?;
        let (clear, object) = (first(clear_bytes).await?, object.clone());
        blocking(move || Header::decode(&object, &clear)).await
    };
    (part, header.await)
}

fn snapshot_directories(root: PathBuf) -> io::Result<Vec<(SnapshotId, PathBuf)>> {
    let named = |path: PathBuf| Some((path.file_name()?.to_str()?.parse().ok()?, path));
    Ok(entries(&root)?.into_iter().filter_map(named).collect())
}

/// Removes what a listing of objects does not show: the temporary files (`NAME#1`) of a writer
/// that was killed, and the directory itself once it is empty.
fn tidy(directory: &std::path::Path) -> io::Result<()> {
    let temporary = |path: &PathBuf| {
        (path.file_name()).is_some_and(|name| name.as_encoded_bytes().contains(&b'#'))
    };
    let (litter, objects): (Vec<_>, Vec<_>) = entries(directory)?.into_iter().partition(temporary);
    litter.iter().try_for_each(fs::remove_file)?;
    if objects.is_empty() {
        fs::remove_dir(directory)?;
    }
    Ok(())
}

fn entries(directory: &std::path::Path) -> io::Result<Vec<PathBuf>> {
    match fs::read_dir(directory) {
        Ok(entries) => entries.map(|entry| Ok(entry?.path())).collect(),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        Err(error) => Err(error),
    }
}
