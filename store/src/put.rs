//! Storing a file: its changed pages, then what compaction rewrites, and last its manifest.

use std::{collections::HashSet, fs::File, mem, ops::Range, sync::Arc};

use bulkhead_protocol::{Part, PartRef, node::Uploaded};
use futures::{StreamExt, TryStreamExt, stream};

use crate::{
    Error, LOOKUPS_IN_FLIGHT, TenantStore, blocking,
    extents::{self, Pages},
    manifest::{self, Chunk, Manifest},
    sparse::SparseFile,
    twins::Twins,
    writer::Writer,
};

/// How a file relates to a part that is in the store.
#[derive(Debug, Clone)]
pub struct Delta {
    pub parent: PartRef,
    /// The byte ranges that may differ from the parent.
    pub changed: Vec<Range<u64>>,
    /// Looks up each of the parent's chunks, and stores the pages of those that are lost again.
    pub verify: bool,
}

impl TenantStore {
    /// Stores `file`, which must not change meanwhile, as `part`. Without a usable parent it
    /// stores all the file's data. A part that is in the store already is left as it is.
    pub async fn put(
        &self,
        part: PartRef,
        file: File,
        parent: Option<Delta>,
    ) -> Result<Uploaded, Error> {
        (self.put_beside(part, file, parent, &mut Twins::default())).await
    }

    /// As [`Self::put`], for parts of one snapshot, which all pass the same `twins`. A memory that
    /// comes after the disk does not store again what has changed in both.
    pub async fn put_beside(
        &self,
        part: PartRef,
        file: File,
        parent: Option<Delta>,
        twins: &mut Twins,
    ) -> Result<Uploaded, Error> {
        self.store.check_reachable().await?;
        let object = manifest::path(self.tenant, part);
        if self.store.size(&object).await?.is_some() {
            return Ok(Uploaded::default());
        }
        let parent = match parent {
            Some(delta) => self.build_on(delta).await?,
            None => None,
        };
        // Of a whole disk, too little is in memory to be worth the search.
        let is_change = parent.is_some();
        let (file, manifest, changed) = blocking(move || {
            let file = SparseFile::open(file)?;
            let (manifest, changed) = inherit(parent, file.bytes);
            let changed = file.data_within(&changed)?;
            Ok((Arc::new(file), manifest, changed))
        })
        .await?;

        let inherited = manifest.chunks.len();
        let mut writer = Writer {
            store: self,
            part,
            file,
            manifest,
            totals: Uploaded::default(),
        };
        match part.part {
            Part::Disk if is_change => writer.store(changed, Some(twins)).await?,
            Part::Memory => (writer.store_unless_twinned(changed, mem::take(twins))).await?,
            _ => writer.store(changed, None).await?,
        }
        writer.compact(inherited).await?;

        let Writer {
            manifest,
            mut totals,
            ..
        } = writer;
        let (sealer, path) = (self.sealer.clone(), object.clone());
        let sealed = blocking(move || manifest.seal(&path, &sealer)).await?;
        totals.stored_bytes += sealed.len() as u64;
        self.store.write(&object, sealed).await?;
        Ok(totals)
    }

    /// The parent's manifest, if it is usable, and the byte ranges that it cannot supply.
    async fn build_on(&self, delta: Delta) -> Result<Option<(Manifest, Vec<Range<u64>>)>, Error> {
        let Some(parent) = self.manifest_if_intact(delta.parent).await? else {
            return Ok(None);
        };
        let mut changed = delta.changed;
        if delta.verify {
            let lost = self.lost_among(parent.chunks.clone()).await?;
            let orphans = (parent.extents.iter()).filter(|extent| lost.contains(&extent.chunk));
            changed.extend(orphans.map(|extent| {
                extents::position(extent.pages.start)..extents::position(extent.pages.end)
            }));
        }
        Ok(Some((parent, changed)))
    }

    /// The indexes of the chunks that are missing or have the wrong size. It reads none of them.
    async fn lost_among(&self, chunks: Vec<Chunk>) -> Result<HashSet<u32>, Error> {
        let look = |(index, chunk): (u32, Chunk)| async move {
            let object = chunk.path(self.tenant);
            if self.store.size(&object).await? == Some(chunk.stored_bytes) {
                return Ok::<_, Error>(None);
            }
            tracing::error!(%object, "a chunk is lost, and so are the older snapshots that list it");
            Ok(Some(index))
        };
        let looks = stream::iter((0..).zip(chunks)).map(look);
        let found: Vec<_> = looks
            .buffer_unordered(LOOKUPS_IN_FLIGHT)
            .try_collect()
            .await?;
        Ok(found.into_iter().flatten().collect())
    }
}

/// What a file of `file_bytes` keeps of its parent, and the pages that it has to supply.
fn inherit(parent: Option<(Manifest, Vec<Range<u64>>)>, file_bytes: u64) -> (Manifest, Vec<Pages>) {
    let (parent, mut changed) = parent.unwrap_or_default();
    if parent.file_bytes != file_bytes {
        changed.push(parent.file_bytes.min(file_bytes)..u64::MAX);
    }
    let changed = extents::merged(changed.into_iter().map(extents::touched));
    let manifest = Manifest {
        file_bytes,
        extents: extents::without(&parent.extents, &changed),
        chunks: parent.chunks,
    };
    (manifest, changed)
}
