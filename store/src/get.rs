//! Restoring a file: each chunk that it needs is fetched once, checked, and scattered into it.

use std::{collections::BTreeMap, fs::File, sync::Arc};

use bulkhead_protocol::PartRef;
use futures::{Stream, StreamExt, TryStreamExt, stream};

use crate::{
    CHUNK_PAGES, CHUNKS_IN_FLIGHT, Error, PAGE_BYTES, TenantStore, blocking,
    extents::{self, Extent, Pages},
    manifest::{Chunk, Manifest},
    seal::{self, FORMAT},
    sparse::SparseFile,
};

impl TenantStore {
    /// Makes `file` equal to `part`, without syncing it. If it `holds` a copy of another part,
    /// only the difference is fetched. After an error the file is of no use.
    pub async fn get(
        &self,
        part: PartRef,
        file: File,
        holds: Option<PartRef>,
    ) -> Result<(), Error> {
        self.store.check_reachable().await?;
        let wanted = self.manifest(part).await?;
        let held = match holds {
            Some(held) => self.manifest_if_intact(held).await?,
            None => None,
        };
        let (file, fetches) = blocking(move || {
            if held.is_none() {
                file.set_len(0)?;
            }
            let file = SparseFile::resized(file, wanted.file_bytes)?;
            let plan = Plan::new(&wanted, &held.unwrap_or_default());
            plan.holes.iter().try_for_each(|hole| file.punch(hole))?;
            Ok((Arc::new(file), plan.fetches))
        })
        .await?;
        stream::iter(fetches)
            .map(|(chunk, extents)| self.fetch(chunk, extents, file.clone()))
            .buffer_unordered(CHUNKS_IN_FLIGHT)
            .try_collect()
            .await
    }

    /// The length of `part`, and each run of its data with its offset, in no order. The last page
    /// may reach past the end.
    pub async fn runs(
        self,
        part: PartRef,
    ) -> Result<(u64, impl Stream<Item = Result<(u64, Vec<u8>), Error>>), Error> {
        self.store.check_reachable().await?;
        let wanted = self.manifest(part).await?;
        let runs_of = move |(chunk, extents): (Chunk, Vec<Extent>)| {
            let store = self.clone();
            async move {
                let data = store.open(chunk).await?;
                let run = move |extent: Extent| {
                    let from = (extent.offset * PAGE_BYTES) as usize;
                    let length = extent.pages.len() * PAGE_BYTES as usize;
                    let offset = extents::position(extent.pages.start);
                    Ok((offset, data[from..][..length].to_vec()))
                };
                Ok::<_, Error>(stream::iter(extents).map(run))
            }
        };
        let chunks = stream::iter(Plan::new(&wanted, &Manifest::default()).fetches);
        let runs = chunks.map(runs_of).buffer_unordered(CHUNKS_IN_FLIGHT);
        Ok((wanted.file_bytes, runs.try_flatten()))
    }

    async fn fetch(
        &self,
        chunk: Chunk,
        extents: Vec<Extent>,
        file: Arc<SparseFile>,
    ) -> Result<(), Error> {
        let data = self.open(chunk).await?;
        blocking(move || {
            for extent in extents {
                let from = (extent.offset * PAGE_BYTES) as usize;
                file.write(&extent.pages, &data[from..])?;
            }
            Ok(())
        })
        .await
    }

    async fn open(&self, chunk: Chunk) -> Result<Vec<u8>, Error> {
        let object = chunk.path(self.tenant);
        let sealed = self.store.read(&object).await?;
        let sealer = self.sealer.clone();
        blocking(move || {
            seal::check_format(&object, &sealed)?;
            let limit = CHUNK_PAGES * PAGE_BYTES;
            let data = sealer.open(&object, sealed, size_of_val(&FORMAT), limit)?;
            if data.len() as u64 != extents::position(chunk.pages) {
                return Err(Error::corrupt(&object));
            }
            Ok(data)
        })
        .await
    }
}

/// What turns one part into another.
struct Plan {
    holes: Vec<Pages>,
    fetches: Vec<(Chunk, Vec<Extent>)>,
}

impl Plan {
    fn new(wanted: &Manifest, held: &Manifest) -> Self {
        let shared = extents::shared(&wanted.extents, &held.extents, |ours, theirs| {
            wanted.chunks[ours as usize] == held.chunks[theirs as usize]
        });
        let mut by_chunk = BTreeMap::<u32, Vec<Extent>>::new();
        for extent in extents::without(&wanted.extents, &shared) {
            by_chunk.entry(extent.chunk).or_default().push(extent);
        }
        let surplus = extents::without(&held.extents, &extents::pages_of(&wanted.extents));
        Self {
            holes: extents::pages_of(&surplus),
            fetches: by_chunk
                .into_iter()
                .map(|(index, extents)| (wanted.chunks[index as usize], extents))
                .collect(),
        }
    }
}
