//! The snapshot store: sparse files kept as compressed, sealed chunks of their changed pages.
//!
//! ```text
//! TENANT/SNAPSHOT/PART.manifest    where each page of the file is; written last
//! TENANT/SNAPSHOT/HASH             a chunk: up to 1 MiB of the pages that this snapshot wrote
//! ```
//!
//! A manifest maps the whole file, so a restore never walks history. It refers only to chunks of
//! its own snapshot and of its parent's manifest, so collection is exact and needs no clock.
//! `docs/snapshot-store.md` has the format.
//!
//! A [`Store`] is a directory or a bucket, and works on sealed objects without a key. A
//! [`TenantStore`] seals and opens them, over any [`Objects`].

mod anchors;
mod bucket;
mod collect;
mod compact;
mod error;
mod export;
mod extents;
mod get;
mod label;
mod manifest;
mod mirror;
mod objects;
mod put;
mod reseal;
mod seal;
mod sparse;
mod store;
mod twins;
mod uploads;
mod writer;

use std::sync::Arc;

use bulkhead_protocol::{PartRef, TenantId, node::TenantKeys};

pub use bucket::{Address, Credentials, InvalidSettings, Settings};
pub use collect::{Collected, Inventory, Live};
pub use error::Error;
pub use export::Needed;
pub use label::{LABEL_FILE, Label};
use manifest::Manifest;
pub use mirror::{Mirror, Progress};
pub use object_store::path::Path as ObjectPath;
pub use objects::{Name, Objects};
pub use put::Delta;
use seal::Sealer;
pub use store::Store;
pub use twins::Twins;

/// The unit in which changes are tracked.
const PAGE_BYTES: u32 = 4096;
/// The most pages in one chunk.
const CHUNK_PAGES: u32 = 256;
/// How many chunks one transfer holds in memory at a time.
const CHUNKS_IN_FLIGHT: usize = 4;
/// For requests that carry no data.
const LOOKUPS_IN_FLIGHT: usize = 16;

/// The store as seen with one tenant's key.
#[derive(Debug, Clone)]
pub struct TenantStore {
    store: Arc<dyn Objects>,
    tenant: TenantId,
    sealer: Arc<Sealer>,
}

impl TenantStore {
    pub fn new(objects: impl Objects + 'static, keys: &TenantKeys) -> Self {
        Self {
            store: Arc::new(objects),
            tenant: keys.tenant,
            sealer: Arc::new(Sealer::new(keys.version, &keys.snapshots)),
        }
    }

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
