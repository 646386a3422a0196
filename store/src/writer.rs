//! Turning the pages of one part into chunks, and into extents of its manifest.

use std::{collections::VecDeque, io, mem, ops::Range, pin::pin, sync::Arc};

use bulkhead_protocol::{PartRef, node::Uploaded};
use futures::{Stream, TryStreamExt, stream};

use crate::{
    CHUNKS_IN_FLIGHT, Error, PAGE_BYTES, TenantStore, blocking,
    compact::{self, Occupancy},
    extents::{self, Extent, Pages},
    manifest::{Chunk, Manifest},
    seal::{FORMAT, Hash, Sealer},
    sparse::{Batch, SparseFile},
    twins::Twins,
};

pub struct Writer<'a> {
    pub store: &'a TenantStore,
    pub part: PartRef,
    pub file: Arc<SparseFile>,
    pub manifest: Manifest,
    pub totals: Uploaded,
}

impl Writer<'_> {
    /// Stores these pages in new chunks, and tells `twins` where they are.
    pub async fn store(
        &mut self,
        pages: VecDeque<Pages>,
        twins: Option<&mut Twins>,
    ) -> Result<(), Error> {
        self.add(pages, Twins::default(), twins).await
    }

    /// Stores those of these pages that have no twin, and refers to the twins of the others.
    pub async fn store_unless_twinned(
        &mut self,
        pages: VecDeque<Pages>,
        twins: Twins,
    ) -> Result<(), Error> {
        let first = self.manifest.chunks.len();
        let borrowed = first..first + twins.chunks.len();
        self.add(pages, twins, None).await?;
        // A restore would fetch a whole chunk for the sake of a few pages.
        let occupancy = self.occupancy(borrowed).into_iter();
        let sparse = Vec::from_iter(occupancy.map(Occupancy::is_mostly_dead));
        self.rewrite(first, &sparse).await
    }

    /// Rewrites what compaction picks among the first `inherited` chunks.
    pub async fn compact(&mut self, inherited: usize) -> Result<(), Error> {
        let new = self.occupancy(inherited..self.manifest.chunks.len());
        let stored = new.iter().map(|chunk| u64::from(chunk.live)).sum();
        let chosen = compact::choose(&self.occupancy(0..inherited), stored);
        self.rewrite(0, &chosen).await
    }

    fn occupancy(&self, chunks: Range<usize>) -> Vec<Occupancy> {
        let empty = |chunk: &Chunk| Occupancy {
            pages: chunk.pages,
            live: 0,
        };
        let mut all = Vec::from_iter(self.manifest.chunks.iter().map(empty));
        for extent in &self.manifest.extents {
            all[extent.chunk as usize].live += extent.count();
        }
        all.drain(chunks).collect()
    }

    /// Lets go of the chosen chunks, counted from the `first`, and stores the pages that they held.
    async fn rewrite(&mut self, first: usize, chosen: &[bool]) -> Result<(), Error> {
        let dropped = self.manifest.extents.extract_if(.., |extent| {
            let index = (extent.chunk as usize).checked_sub(first);
            index.and_then(|index| chosen.get(index)) == Some(&true)
        });
        let pages = extents::merged(dropped.map(|extent| extent.pages));
        self.store(pages.into(), None).await
    }

    async fn add(
        &mut self,
        pages: VecDeque<Pages>,
        borrowed: Twins,
        mut lent: Option<&mut Twins>,
    ) -> Result<(), Error> {
        let first_borrowed = self.next_index()?;
        self.manifest.chunks.extend(&borrowed.chunks);
        let reader = Reader {
            file: self.file.clone(),
            sealer: self.store.sealer.clone(),
            twins: borrowed,
            queue: pages,
        };
        let (store, part, is_lending) = (self.store, self.part, lent.is_some());
        let written = (reader.batches())
            .map_ok(|(mut batch, twinned)| async move {
                let chunk = write_chunk(store, part, &mut batch, is_lending).await?;
                Ok((batch, twinned, chunk))
            })
            .try_buffered(CHUNKS_IN_FLIGHT);
        let mut written = pin!(written);
        while let Some((batch, twinned, chunk)) = written.try_next().await? {
            self.totals.read_bytes += batch.read_bytes;
            for mut extent in twinned {
                extent.chunk += first_borrowed;
                self.manifest.extents.push(extent);
            }
            if let Some((chunk, fingerprints)) = chunk {
                self.map(batch.runs, chunk)?;
                if let Some(twins) = &mut lent {
                    twins.add(chunk, fingerprints);
                }
            }
        }
        Ok(())
    }

    fn map(&mut self, runs: Vec<Pages>, chunk: Chunk) -> io::Result<()> {
        let (index, mut offset) = (self.next_index()?, 0);
        self.totals.stored_bytes += chunk.stored_bytes;
        self.manifest.chunks.push(chunk);
        for pages in runs {
            let extent = Extent {
                pages,
                chunk: index,
                offset,
            };
            offset += extent.count();
            self.manifest.extents.push(extent);
        }
        Ok(())
    }

    fn next_index(&self) -> io::Result<u32> {
        u32::try_from(self.manifest.chunks.len()).map_err(io::Error::other)
    }
}

struct Reader {
    file: Arc<SparseFile>,
    sealer: Arc<Sealer>,
    twins: Twins,
    queue: VecDeque<Pages>,
}

impl Reader {
    /// Each batch comes with the twins of the pages that it leaves out.
    fn batches(self) -> impl Stream<Item = Result<(Batch, Vec<Extent>), Error>> {
        stream::try_unfold(self, |mut reader| async move {
            if reader.queue.is_empty() {
                return Ok(None);
            }
            blocking(move || Ok(Some((reader.read()?, reader)))).await
        })
    }

    fn read(&mut self) -> io::Result<(Batch, Vec<Extent>)> {
        let (twins, mut twinned) = (&self.twins, Vec::new());
        let batch = self.file.read_batch(&mut self.queue, |page, data| {
            twins.chunks.is_empty()
                || !twins.refer(page, &self.sealer.fingerprint(data), &mut twinned)
        })?;
        Ok((batch, twinned))
    }
}

/// Takes the batch's data. One without any makes no chunk.
async fn write_chunk(
    store: &TenantStore,
    part: PartRef,
    batch: &mut Batch,
    with_fingerprints: bool,
) -> Result<Option<(Chunk, Vec<Hash>)>, Error> {
    let Some(first_page) = batch.runs.first().map(|run| run.start) else {
        return Ok(None);
    };
    let (sealer, tenant) = (store.sealer.clone(), store.tenant);
    let (data, pages) = (mem::take(&mut batch.data), batch.pages);
    let (mut chunk, sealed, fingerprints) = blocking(move || {
        let chunk = Chunk {
            snapshot: part.snapshot,
            hash: sealer.name(part, first_page, &data),
            pages,
            stored_bytes: 0,
        };
        let sealed = sealer.seal(&chunk.path(tenant), &[FORMAT], &data)?;
        let pages = (data.chunks(PAGE_BYTES as usize)).filter(|_| with_fingerprints);
        let fingerprints = pages.map(|page| sealer.fingerprint(page)).collect();
        Ok((chunk, sealed, fingerprints))
    })
    .await?;
    chunk.stored_bytes = sealed.len() as u64;
    store.store.write(&chunk.path(tenant), sealed).await?;
    Ok(Some((chunk, fingerprints)))
}
