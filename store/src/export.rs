//! Reading objects as they are stored, for a backup. It needs no key, and opens nothing.

use std::collections::{BTreeMap, HashSet};

use bulkhead_protocol::{PartRef, TenantId};

use crate::{Error, Objects, Store, collect::read_header, manifest};

/// What it takes to restore some parts.
#[derive(Debug, Default)]
pub struct Needed {
    /// Each object's path in the store, and about how many bytes it has.
    pub objects: BTreeMap<String, u64>,
    /// Parts whose manifests are missing or damaged.
    pub unreadable: Vec<PartRef>,
}

impl Store {
    pub async fn needed(&self, tenant: TenantId, parts: HashSet<PartRef>) -> Result<Needed, Error> {
        self.check_reachable().await?;
        let mut needed = Needed::default();
        for part in parts {
            match read_header(self, tenant, part).await.1 {
                Ok(header) => {
                    let chunks = header.chunks.iter();
                    let chunks =
                        chunks.map(|chunk| (chunk.path(tenant).into(), chunk.stored_bytes));
                    needed.objects.extend(chunks);
                    let manifest = manifest::path(tenant, part);
                    needed.objects.insert(manifest.into(), 0);
                }
                Err(error) if error.is_damaged() => needed.unreadable.push(part),
                Err(error) => return Err(error),
            }
        }
        Ok(needed)
    }

    /// One of [`Needed::objects`], still sealed. Nothing if it is missing.
    pub async fn sealed(&self, object: &str) -> Result<Option<Vec<u8>>, Error> {
        match self.read(&object.into()).await {
            Ok(bytes) => Ok(Some(bytes)),
            Err(Error::Missing { .. }) => Ok(None),
            Err(error) => Err(error),
        }
    }
}
