//! Making one store hold the same tenants' objects as another, which is in use meanwhile.
//!
//! An object counts as copied once it has been read back and found equal. Nothing is remembered
//! from one [`Mirror`] to the next, so an interrupted one leaves nothing that is taken on trust.

use std::{collections::HashMap, io};

use bulkhead_protocol::TenantId;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::{ObjectMeta, path::Path};
use serde::{Deserialize, Serialize};

use crate::{Error, Objects, Store, manifest};

const COPIES_IN_FLIGHT: usize = 8;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub objects: u64,
    pub bytes: u64,
    /// Of `bytes`, those that the target is known to have.
    pub verified_bytes: u64,
    /// Those that it did not have already.
    pub written_bytes: u64,
}

#[derive(Debug)]
pub struct Mirror {
    source: Store,
    target: Store,
    /// Each of the target's objects, with the source's version that it was found to equal.
    copies: HashMap<Path, Option<ObjectMeta>>,
    written_bytes: u64,
}

impl Mirror {
    pub async fn new(source: Store, target: Store) -> Result<Self, Error> {
        target.rehearse().await?;
        let present = target.of_all_tenants().await?.into_iter();
        Ok(Self {
            copies: present.map(|object| (object.location, None)).collect(),
            source,
            target,
            written_bytes: 0,
        })
    }

    /// Afterwards the target has every part that was whole at the start, and none that is not.
    /// Nothing may be deleted from the source meanwhile.
    pub async fn catch_up(&mut self, report: impl Fn(Progress)) -> Result<Progress, Error> {
        let mut wanted = self.wanted().await?;
        let surplus = self.copies.extract_if(|path, _| !wanted.contains_key(path));
        let surplus = surplus.map(|(path, _)| path).collect();
        self.target.delete(surplus).await?;

        let bytes = wanted.values().map(|object| object.size).sum();
        let objects = wanted.len() as u64;
        wanted
            .retain(|path, object| self.copies.get(path).and_then(Option::as_ref) != Some(object));
        let mut progress = Progress {
            objects,
            bytes,
            verified_bytes: bytes - wanted.values().map(|object| object.size).sum::<u64>(),
            written_bytes: self.written_bytes,
        };
        let copies: Vec<_> = (wanted.into_values())
            .map(|object| {
                let may_be_there = self.copies.contains_key(&object.location);
                copy(&self.source, &self.target, object, may_be_there)
            })
            .collect();
        let mut copies = stream::iter(copies).buffer_unordered(COPIES_IN_FLIGHT);
        while let Some((object, written_bytes)) = copies.try_next().await? {
            progress.verified_bytes += object.size;
            progress.written_bytes += written_bytes;
            self.copies.insert(object.location.clone(), Some(object));
            report(progress);
        }
        self.written_bytes = progress.written_bytes;
        Ok(progress)
    }

    /// A listing is no single moment. A manifest is written after its chunks, so a second listing
    /// has the chunks of every manifest in the first.
    async fn wanted(&self) -> Result<HashMap<Path, ObjectMeta>, Error> {
        let is_manifest = |it: &ObjectMeta| it.location.extension() == Some(manifest::EXTENSION);
        let mut manifests = self.source.of_all_tenants().await?;
        manifests.retain(is_manifest);
        let mut others = self.source.of_all_tenants().await?;
        others.retain(|object| !is_manifest(object));
        // An empty listing of a store that has gone would empty the target.
        self.source.probe().await?;
        let all = manifests.into_iter().chain(others);
        Ok(all.map(|it| (it.location.clone(), it)).collect())
    }
}

/// Also returns how many bytes it wrote.
async fn copy(
    source: &Store,
    target: &Store,
    object: ObjectMeta,
    may_be_there: bool,
) -> Result<(ObjectMeta, u64), Error> {
    let (path, size) = (&object.location, object.size);
    let bytes = source.read(path).await?;
    if may_be_there && target.read(path).await? == bytes {
        return Ok((object, 0));
    }
    target.write_and_compare(path, bytes).await?;
    Ok((object, size))
}

impl Store {
    /// Tries each thing that a site asks of its store.
    pub async fn rehearse(&self) -> Result<(), Error> {
        const NAME: &str = "rehearsal";
        self.write_and_compare(&NAME.into(), NAME.into()).await?;
        self.prefixes().await?;
        self.delete(vec![NAME.into()]).await
    }

    pub async fn has_tenants(&self) -> Result<bool, Error> {
        Ok(!self.tenants().await?.is_empty())
    }

    async fn tenants(&self) -> Result<Vec<TenantId>, Error> {
        let prefixes = self.prefixes().await?.into_iter();
        Ok(prefixes.filter_map(|it| it.as_ref().parse().ok()).collect())
    }

    async fn of_all_tenants(&self) -> Result<Vec<ObjectMeta>, Error> {
        let mut objects = Vec::new();
        for tenant in self.tenants().await? {
            objects.extend(self.list(tenant.as_str()).await?);
        }
        Ok(objects)
    }

    async fn write_and_compare(&self, object: &Path, bytes: Vec<u8>) -> Result<(), Error> {
        self.write(object, bytes.clone()).await?;
        if self.read(object).await? != bytes {
            let cause = io::Error::other("it came back changed");
            return Err(Error::unavailable("keep", object, cause));
        }
        Ok(())
    }
}
