//! Storing a file: its changed pages, then what compaction rewrites, and last its manifest.

use std::{
    collections::{HashSet, VecDeque},
    fs::File,
    io,
    ops::Range,
    pin::pin,
    sync::Arc,
};

use bulkhead_protocol::{PartRef, node::Uploaded};
use futures::{Stream, StreamExt, TryStreamExt, stream};

use crate::{
    CHUNKS_IN_FLIGHT, Error, LOOKUPS_IN_FLIGHT, TenantStore, blocking,
    compact::{self, Occupancy},
    extents::{self, Extent, Pages},
    manifest::{self, Chunk, Manifest},
    seal::FORMAT,
    sparse::{Batch, SparseFile},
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
        self.store.check_reachable().await?;
        let object = manifest::path(self.tenant, part);
        if self.store.size(&object).await?.is_some() {
            return Ok(Uploaded::default());
        }
        let parent = match parent {
            Some(delta) => self.build_on(delta).await?,
            None => None,
        };
        let (file, manifest, changed) = blocking(move || {
            let file = SparseFile::open(file)?;
            let (manifest, changed) = inherit(parent, file.bytes);
            let changed = file.data_within(&changed)?;
            Ok((Arc::new(file), manifest, changed))
        })
        .await?;

        let mut upload = Upload {
            store: self,
            part,
            file,
            inherited_chunks: manifest.chunks.len(),
            manifest,
            totals: Uploaded::default(),
        };
        upload.add(changed).await?;
        let rewritten = upload.drop_sparse_chunks();
        upload.add(rewritten).await?;

        let Upload {
            manifest,
            mut totals,
            ..
        } = upload;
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

struct Upload<'a> {
    store: &'a TenantStore,
    part: PartRef,
    file: Arc<SparseFile>,
    manifest: Manifest,
    /// The manifest's chunks from this index on are the part's own.
    inherited_chunks: usize,
    totals: Uploaded,
}

impl Upload<'_> {
    /// Stores these pages in new chunks.
    async fn add(&mut self, pages: VecDeque<Pages>) -> Result<(), Error> {
        let (store, part) = (self.store, self.part);
        let chunks = batches(self.file.clone(), pages)
            .map_ok(|batch| write_chunk(store, part, batch))
            .try_buffered(CHUNKS_IN_FLIGHT);
        let mut chunks = pin!(chunks);
        while let Some((batch, chunk)) = chunks.try_next().await? {
            self.totals.read_bytes += batch.read_bytes;
            let Some(chunk) = chunk else { continue };
            self.totals.stored_bytes += chunk.stored_bytes;
            let index = u32::try_from(self.manifest.chunks.len()).map_err(io::Error::other)?;
            self.manifest.chunks.push(chunk);
            let mut offset = 0;
            for pages in batch.runs {
                let extent = Extent {
                    pages,
                    chunk: index,
                    offset,
                };
                offset += extent.count();
                self.manifest.extents.push(extent);
            }
        }
        Ok(())
    }

    /// Lets go of the inherited chunks that compaction picks, and returns the pages they held.
    fn drop_sparse_chunks(&mut self) -> VecDeque<Pages> {
        let (inherited, own) = self.manifest.chunks.split_at(self.inherited_chunks);
        let empty = |chunk: &Chunk| Occupancy {
            pages: chunk.pages,
            live: 0,
        };
        let mut occupancy: Vec<_> = inherited.iter().map(empty).collect();
        for extent in &self.manifest.extents {
            if let Some(chunk) = occupancy.get_mut(extent.chunk as usize) {
                chunk.live += extent.count();
            }
        }
        let stored = own.iter().map(|chunk| u64::from(chunk.pages)).sum();
        let chosen = compact::choose(&occupancy, stored);
        let dropped = (self.manifest.extents).extract_if(.., |extent| {
            chosen.get(extent.chunk as usize) == Some(&true)
        });
        extents::merged(dropped.map(|extent| extent.pages)).into()
    }
}

fn batches(
    file: Arc<SparseFile>,
    queue: VecDeque<Pages>,
) -> impl Stream<Item = Result<Batch, Error>> {
    stream::try_unfold((file, queue), |(file, mut queue)| async move {
        if queue.is_empty() {
            return Ok(None);
        }
        blocking(move || Ok(Some((file.read_batch(&mut queue)?, (file, queue))))).await
    })
}

/// A batch that met only zeros makes no chunk.
async fn write_chunk(
    store: &TenantStore,
    part: PartRef,
    mut batch: Batch,
) -> Result<(Batch, Option<Chunk>), Error> {
    let Some(first_page) = batch.runs.first().map(|run| run.start) else {
        return Ok((batch, None));
    };
    let (sealer, tenant) = (store.sealer.clone(), store.tenant);
    let (data, pages) = (std::mem::take(&mut batch.data), batch.pages);
    let (mut chunk, sealed) = blocking(move || {
        let chunk = Chunk {
            snapshot: part.snapshot,
            hash: sealer.name(part, first_page, &data),
            pages,
            stored_bytes: 0,
        };
        Ok((chunk, sealer.seal(&chunk.path(tenant), &[FORMAT], &data)?))
    })
    .await?;
    chunk.stored_bytes = sealed.len() as u64;
    store.store.write(&chunk.path(tenant), sealed).await?;
    Ok((batch, Some(chunk)))
}
