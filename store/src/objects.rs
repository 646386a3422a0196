//! What saving and restoring a snapshot need of a store, which is all that a node may ask of one.

use std::fmt::Debug;

use async_trait::async_trait;
use bulkhead_protocol::{Part, PartRef, SnapshotId, TenantId};
use object_store::path::Path;

use crate::{CHUNK_PAGES, Error, PAGE_BYTES, manifest, seal::Hash};

/// Pages that do not compress come out a little larger than they were.
const MAX_CHUNK_BYTES: u32 = 2 * CHUNK_PAGES * PAGE_BYTES;
const MAX_MANIFEST_BYTES: u32 = 128 << 20;

/// Each call can be repeated without harm.
#[async_trait]
pub trait Objects: Debug + Send + Sync {
    /// Fails if the store is known to be away. It costs next to nothing.
    async fn check_reachable(&self) -> Result<(), Error>;

    /// [`Error::Missing`] means that the store is there, and lacks the object.
    async fn read(&self, object: &Path) -> Result<Vec<u8>, Error>;

    async fn size(&self, object: &Path) -> Result<Option<u64>, Error>;

    /// Afterwards the object is whole and durable. Until then it is as it was.
    async fn write(&self, object: &Path, bytes: Vec<u8>) -> Result<(), Error>;
}

/// The path of a chunk or a manifest, and of nothing else that a store holds.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Name {
    pub tenant: TenantId,
    /// The snapshot that wrote it.
    pub snapshot: SnapshotId,
    pub path: Path,
    pub max_bytes: u32,
}

impl Name {
    pub fn parse(text: &str) -> Option<Self> {
        let (tenant, rest) = text.split_once('/')?;
        let (snapshot, file) = rest.split_once('/')?;
        let (tenant, snapshot) = (tenant.parse().ok()?, snapshot.parse().ok()?);
        if let Some((part, manifest::EXTENSION)) = file.split_once('.') {
            return Some(Self::of_manifest(
                tenant,
                part.parse::<Part>().ok()?.of(snapshot),
            ));
        }
        let is_digit = |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
        (file.len() == 2 * size_of::<Hash>() && file.bytes().all(is_digit)).then(|| Self {
            tenant,
            snapshot,
            path: text.into(),
            max_bytes: MAX_CHUNK_BYTES,
        })
    }

    pub fn of_manifest(tenant: TenantId, part: PartRef) -> Self {
        Self {
            tenant,
            snapshot: part.snapshot,
            path: manifest::path(tenant, part),
            max_bytes: MAX_MANIFEST_BYTES,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_chunks_and_manifests_have_names() {
        let (tenant, snapshot) = (TenantId::random(), SnapshotId::random());
        let path = |file: &str| format!("{tenant}/{snapshot}/{file}");
        let hash = "0123456789abcdef".repeat(2);
        for file in ["disk.manifest", "volume3.manifest", &hash] {
            assert_eq!(Name::parse(&path(file)).unwrap().path.as_ref(), path(file));
        }
        for file in [
            "",
            "0.upload",
            "other.manifest",
            "../disk.manifest",
            &hash[1..],
            &hash.to_uppercase(),
            &format!("{hash}/more"),
        ] {
            assert_eq!(Name::parse(&path(file)), None, "{file}");
        }
        assert_eq!(Name::parse(crate::LABEL_FILE), None);
    }
}
