//! The snapshot store: sparse files kept as compressed, sealed chunks of their changed pages.
//!
//! ```text
//! TENANT/SNAPSHOT/PART.manifest    where each page of the file is; written last
//! TENANT/SNAPSHOT/HASH             a chunk: up to 1 MiB of the pages that this snapshot wrote
//! ```
//!
//! A manifest maps the whole file, so a restore never walks history. It refers only to its own
//! chunks and to those of its parent's manifest, so collection is exact and needs no clock.
//! `docs/snapshot-store.md` has the format.

mod collect;
mod compact;
mod error;
mod export;
mod extents;
mod get;
mod manifest;
mod put;
mod reseal;
mod seal;
mod sparse;
mod uploads;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use bulkhead_protocol::{PartRef, TenantId, node::TenantKeys};
use object_store::{ObjectStore, ObjectStoreExt, local::LocalFileSystem, path::Path as ObjectPath};

pub use collect::{Collected, Inventory, Live};
pub use error::Error;
pub use export::Needed;
use manifest::Manifest;
pub use put::Delta;
use seal::Sealer;

/// The unit in which changes are tracked.
const PAGE_BYTES: u32 = 4096;
/// The most pages in one chunk.
const CHUNK_PAGES: u32 = 256;
/// How many chunks one transfer holds in memory at a time.
const CHUNKS_IN_FLIGHT: usize = 4;

#[derive(Debug, Clone)]
pub struct Store {
    objects: Arc<dyn ObjectStore>,
    directory: Arc<PathBuf>,
}

impl Store {
    /// A store in a directory that exists. Every write is synced before it counts.
    pub fn local(dir: &Path) -> Result<Self, Error> {
        let objects = LocalFileSystem::new_with_prefix(dir)
            .map_err(|source| Error::unavailable("open", dir.display(), source))?;
        Ok(Self {
            objects: Arc::new(objects.with_fsync(true)),
            directory: Arc::new(dir.to_owned()),
        })
    }

    pub fn tenant(&self, keys: &TenantKeys) -> TenantStore {
        TenantStore {
            store: self.clone(),
            tenant: keys.tenant,
            sealer: Arc::new(Sealer::new(keys.version, &keys.snapshots)),
        }
    }

    /// A directory that has gone must not read as lost snapshots, nor be made again by a write.
    async fn check_reachable(&self) -> Result<(), Error> {
        match tokio::fs::read_dir(&*self.directory).await {
            Ok(_) => Ok(()),
            Err(source) => Err(Error::unavailable("open", self.directory.display(), source)),
        }
    }

    async fn read(&self, object: &ObjectPath) -> Result<Vec<u8>, Error> {
        let bytes = async { self.objects.get(object).await?.bytes().await }.await;
        Ok(bytes.map_err(Error::reading(object))?.into())
    }

    /// Returns how many bytes the object takes.
    async fn write(&self, object: &ObjectPath, bytes: Vec<u8>) -> Result<u64, Error> {
        let length = bytes.len() as u64;
        match self.objects.put(object, bytes.into()).await {
            Ok(_) => Ok(length),
            Err(source) => Err(Error::unavailable("write", object, source)),
        }
    }
}

/// The store as seen with one tenant's key.
#[derive(Debug, Clone)]
pub struct TenantStore {
    store: Store,
    tenant: TenantId,
    sealer: Arc<Sealer>,
}

impl TenantStore {
    async fn manifest(&self, part: PartRef) -> Result<Manifest, Error> {
        let object = manifest::path(self.tenant, part);
        let bytes = self.store.read(&object).await?;
        let sealer = self.sealer.clone();
        blocking(move || Manifest::open(bytes, &object, &sealer)).await
    }

    /// The manifest of a part that only saves work, so that its loss is no failure.
    async fn manifest_if_intact(&self, part: PartRef) -> Result<Option<Manifest>, Error> {
        match self.manifest(part).await {
            Ok(manifest) => Ok(Some(manifest)),
            Err(error) if error.is_damaged() => {
                tracing::debug!(%part, %error, "copying the whole file");
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }
}

/// Keeps compression, encryption and file access off the async threads.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| Error::Local(error.into()))?
}
