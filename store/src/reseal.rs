//! Moving a tenant's objects to a new key.
//!
//! Each object is replaced in one step and keeps its name, so the work can stop anywhere and be
//! repeated, and collection can run beside it. Nothing else may read or write the tenant's
//! snapshots until it is done.

use std::sync::Arc;

use bulkhead_protocol::Key;
use futures::{Stream, StreamExt, stream};
use object_store::path::Path;

use crate::{
    CHUNK_PAGES, CHUNKS_IN_FLIGHT, Error, Inventory, Objects, PAGE_BYTES, Store, blocking,
    manifest::{self, Manifest},
    seal::{FORMAT, Sealer},
};

impl Inventory {
    /// Reseals every object that opens with `old` (a version and its snapshot key), and yields once for each of
    /// [`Inventory::object_count`]. One that is gone, resealed already or damaged is passed over.
    pub fn reseal(
        self,
        old: (u32, &Key),
        new: (u32, &Key),
    ) -> impl Stream<Item = Result<(), Error>> + Send + use<> {
        let (store, sealers) = (
            self.store,
            Arc::new([old, new].map(|(version, key)| Sealer::new(version, key))),
        );
        stream::iter(self.sizes.into_keys())
            .map(move |object| reseal(store.clone(), object, sealers.clone()))
            .buffer_unordered(CHUNKS_IN_FLIGHT)
    }

    pub fn object_count(&self) -> usize {
        self.sizes.len()
    }
}

async fn reseal(store: Store, object: Path, sealers: Arc<[Sealer; 2]>) -> Result<(), Error> {
    let resealed = async {
        let (bytes, object) = (store.read(&object).await?, object.clone());
        blocking(move || {
            let [old, new] = &*sealers;
            if object.extension() == Some(manifest::EXTENSION) {
                return Manifest::open(bytes, &object, old)?.seal(&object, new);
            }
            let pages = old.open(
                &object,
                bytes,
                size_of_val(&FORMAT),
                CHUNK_PAGES * PAGE_BYTES,
            )?;
            Ok(new.seal(&object, &[FORMAT], &pages)?)
        })
        .await
    };
    match resealed.await {
        Ok(bytes) => store.write(&object, bytes).await,
        Err(error) if error.is_damaged() => Ok(()),
        Err(error) => Err(error),
    }
}
