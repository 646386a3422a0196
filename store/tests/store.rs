//! The store against real files, compared with a model that keeps every version whole.
#![cfg(test)]

use std::{
    fs::{self, File},
    ops::Range,
    os::unix::fs::{FileExt, MetadataExt},
    path::PathBuf,
};

use bulkhead_protocol::{
    Key, Part, PartRef, SnapshotId, TenantId,
    node::{TenantKeys, Uploaded},
};
use bulkhead_store::{Collected, Delta, Error, Live, Store, TenantStore, Twins};
use fastrand::Rng;
use futures::{StreamExt, TryStreamExt};
use tempfile::TempDir;

const PAGE: usize = 4096;
const MIB: usize = 1 << 20;

struct Fixture {
    directory: TempDir,
    store: Store,
    keys: TenantKeys,
    tenant: TenantStore,
}

impl Fixture {
    fn new() -> Self {
        let directory = TempDir::new().unwrap();
        let store = Store::local(directory.path()).unwrap();
        let keys = TenantKeys {
            tenant: TenantId::random(),
            version: 1,
            container: Key::random(),
            snapshots: Key::random(),
        };
        let tenant = store.tenant(&keys);
        Self {
            directory,
            store,
            keys,
            tenant,
        }
    }

    async fn put(&self, content: &[u8], parent: Option<Delta>) -> (PartRef, Uploaded) {
        let part = Part::Memory.of(SnapshotId::random());
        let uploaded = self.tenant.put(part, file_with(content), parent).await;
        (part, uploaded.unwrap())
    }

    async fn get(&self, part: PartRef, holds: Option<(PartRef, &[u8])>) -> Result<Vec<u8>, Error> {
        let file = file_with(holds.map_or(&[], |(_, content)| content));
        let holds = holds.map(|(part, _)| part);
        self.tenant.get(part, file.try_clone()?, holds).await?;
        let mut content = vec![0; file.metadata()?.len().try_into().unwrap()];
        file.read_exact_at(&mut content, 0)?;
        Ok(content)
    }

    async fn keep_only(&self, parts: impl IntoIterator<Item = PartRef>) -> Collected {
        let live = Live {
            parts: parts.into_iter().collect(),
            ..Live::default()
        };
        let inventory = self.store.inventory(self.keys.tenant).await.unwrap();
        inventory.collect(&live).await.unwrap()
    }

    fn root(&self) -> PathBuf {
        self.directory.path().join(self.keys.tenant.as_str())
    }

    fn manifest(&self, part: PartRef) -> PathBuf {
        self.root().join(format!("{part}.manifest"))
    }

    fn chunks(&self, part: PartRef) -> Vec<PathBuf> {
        let files = children(self.root().join(part.snapshot.as_str()));
        files.filter(|path| path.extension().is_none()).collect()
    }

    fn files(&self) -> Vec<PathBuf> {
        children(self.root()).flat_map(children).collect()
    }
}

fn children(directory: PathBuf) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(directory).unwrap();
    entries.map(|entry| entry.unwrap().path())
}

fn file_with(content: &[u8]) -> File {
    let file = tempfile::tempfile().unwrap();
    file.write_all_at(content, 0).unwrap();
    file
}

fn noise(seed: u64, bytes: usize) -> Vec<u8> {
    let mut content = vec![0; bytes];
    Rng::with_seed(seed).fill(&mut content);
    content
}

fn delta(parent: PartRef, changed: impl IntoIterator<Item = Range<usize>>) -> Option<Delta> {
    let widen = |range: Range<usize>| range.start as u64..range.end as u64;
    let changed = changed.into_iter().map(widen).collect();
    Some(Delta {
        parent,
        changed,
        verify: false,
    })
}

/// Overwrites pages all over `content`, as a guest's kernel does with its memory.
fn scatter(rng: &mut Rng, content: &mut [u8], pages: usize) -> Vec<Range<usize>> {
    let change = |_| {
        let start = rng.usize(..content.len() / PAGE) * PAGE;
        rng.fill(&mut content[start..start + PAGE]);
        start..start + PAGE
    };
    (0..pages).map(change).collect()
}

/// Writes, zeroes and resizes at random, at any byte.
fn mutate(rng: &mut Rng, content: &mut Vec<u8>) -> Vec<Range<usize>> {
    if content.is_empty() || rng.u8(..4) == 0 {
        content.resize(rng.usize(..3 * MIB) * usize::from(rng.u8(..8) > 0), 7);
    }
    let change = |_| {
        let start = rng.usize(..=content.len());
        let longest = rng.choice([10, 5 * PAGE, MIB + MIB / 2]).unwrap();
        let range = start..content.len().min(start + rng.usize(..longest));
        match rng.u8(..3) {
            0 => content[range.clone()].fill(0),
            _ => rng.fill(&mut content[range.clone()]),
        }
        range
    };
    (0..6).map(change).collect()
}

#[tokio::test]
async fn random_histories_match_the_model() {
    for seed in 0..6 {
        let (fixture, mut rng) = (Fixture::new(), Rng::with_seed(seed));
        let mut model = vec![(fixture.put(&[], None).await.0, Vec::new())];
        for step in 0..16 {
            let (parent, mut content) = model[rng.usize(..model.len())].clone();
            let changed = mutate(&mut rng, &mut content);
            model.push((
                fixture.put(&content, delta(parent, changed)).await.0,
                content,
            ));
            if rng.bool() {
                model.swap_remove(rng.usize(..model.len()));
                let collected = fixture.keep_only(model.iter().map(|(part, _)| *part)).await;
                let size = |path: &PathBuf| path.metadata().unwrap().len();
                assert_eq!(
                    collected.used_bytes,
                    fixture.files().iter().map(size).sum::<u64>()
                );
            }
            let (part, content) = &model[rng.usize(..model.len())];
            let (other, held) = &model[rng.usize(..model.len())];
            for holds in [None, Some((*other, &held[..]))] {
                let restored = fixture.get(*part, holds).await.unwrap();
                assert!(restored == *content, "seed {seed}, step {step}");
            }
        }
        assert_eq!(fixture.keep_only([]).await.used_bytes, 0);
        assert_eq!(children(fixture.root()).count(), 0);
    }
}

#[tokio::test]
async fn memory_shares_a_new_file_with_the_disk_and_outlives_it() {
    let fixture = Fixture::new();
    let (cached, barely_cached) = (noise(1, 2 * MIB), noise(2, MIB));
    let mut pages = Vec::from_iter(cached.chunks(PAGE));
    Rng::with_seed(3).shuffle(&mut pages[256..]);
    let memory = [&noise(4, PAGE), &pages.concat(), &barely_cached[..PAGE]].concat();
    let disk = [cached, barely_cached].concat();

    let (empty, _) = fixture.put(&[], None).await;
    let (id, mut twins) = (SnapshotId::random(), Twins::default());
    let mut put = async |part: Part, content| {
        let (file, delta) = (file_with(content), delta(empty, []));
        let put = (fixture.tenant).put_beside(part.of(id), file, delta, &mut twins);
        put.await.unwrap().stored_bytes
    };
    put(Part::Disk, &disk).await;
    assert!(put(Part::Memory, &memory).await < 4 * PAGE as u64);
    assert!(fixture.get(Part::Disk.of(id), None).await.unwrap() == disk);

    let kept = fixture.keep_only([Part::Memory.of(id)]).await;
    assert_eq!(
        kept.used_bytes / MIB as u64,
        2,
        "a chunk stays for one page"
    );
    assert!(fixture.get(Part::Memory.of(id), None).await.unwrap() == memory);
}

#[tokio::test]
async fn holes_and_zeros_take_no_space() {
    let fixture = Fixture::new();
    let file = file_with(&vec![0; 2 * MIB]);
    file.write_all_at(b"far away", 1 << 39).unwrap();
    file.set_len(1 << 40).unwrap();
    let part = Part::Disk.of(SnapshotId::random());
    let uploaded = fixture.tenant.put(part, file, None).await.unwrap();
    assert!(uploaded.read_bytes < 8 << 20 && uploaded.stored_bytes < 1024);

    let restored = file_with(&[]);
    let target = restored.try_clone().unwrap();
    fixture.tenant.get(part, target, None).await.unwrap();
    let mut found = [0; 8];
    restored.read_exact_at(&mut found, 1 << 39).unwrap();
    let metadata = restored.metadata().unwrap();
    assert_eq!((&found, metadata.len()), (b"far away", 1 << 40));
    assert!(metadata.blocks() < 100);
}

#[tokio::test]
async fn a_long_history_keeps_snapshots_and_restores_small() {
    let (fixture, mut rng) = (Fixture::new(), Rng::with_seed(1));
    let mut content = noise(1, 2 * MIB);
    let mut part = fixture.put(&content, None).await.0;
    for _ in 0..100 {
        let changed = scatter(&mut rng, &mut content, 100);
        let (next, uploaded) = fixture.put(&content, delta(part, changed)).await;
        assert!(uploaded.stored_bytes < 200 * PAGE as u64, "{uploaded:?}");
        part = next;
    }
    // What is left is exactly what a restore reads.
    let used = fixture.keep_only([part]).await.used_bytes;
    assert!(used < 3 * content.len() as u64, "{used}");
    assert!(fixture.get(part, None).await.unwrap() == content);
}

#[tokio::test]
async fn a_restore_over_a_relative_fetches_only_the_difference() {
    let fixture = Fixture::new();
    let old = noise(1, 2 * MIB);
    let parent = fixture.put(&old, None).await.0;
    let mut new = old.clone();
    let changed = scatter(&mut Rng::with_seed(2), &mut new, 3);
    let (part, uploaded) = fixture.put(&new, delta(parent, changed)).await;
    assert_eq!(uploaded.read_bytes, 3 * PAGE as u64);

    let remove = |path| fs::remove_file(path).unwrap();
    fixture.chunks(parent).into_iter().for_each(remove);
    assert!(fixture.get(part, Some((parent, &old))).await.unwrap() == new);
    assert!(fixture.get(part, None).await.unwrap_err().is_damaged());
}

#[tokio::test]
async fn a_lost_relative_costs_only_time() {
    let fixture = Fixture::new();
    let lost = Part::Memory.of(SnapshotId::random());
    let content = [noise(1, PAGE), vec![0; PAGE]].concat();
    let part = fixture.put(&content, delta(lost, [])).await.0;
    let held = noise(2, 3 * PAGE);
    assert!(fixture.get(part, Some((lost, &held))).await.unwrap() == content);
}

#[tokio::test]
async fn a_verified_part_stores_again_what_its_parent_has_lost() {
    let fixture = Fixture::new();
    let content = noise(1, 4 * MIB);
    let parent = fixture.put(&content, None).await.0;
    let verified = || {
        delta(parent, []).map(|delta| Delta {
            verify: true,
            ..delta
        })
    };
    assert_eq!(fixture.put(&content, verified()).await.1.read_bytes, 0);

    let chunks = fixture.chunks(parent);
    fs::remove_file(&chunks[0]).unwrap();
    fs::write(&chunks[1], "cut short").unwrap();
    let (part, uploaded) = fixture.put(&content, verified()).await;
    assert_eq!(uploaded.read_bytes, 2 << 20);
    assert!(fixture.get(part, None).await.unwrap() == content);
}

#[tokio::test]
async fn storing_a_part_twice_keeps_the_first() {
    let fixture = Fixture::new();
    let part = fixture.put(b"first", None).await.0;
    let again = fixture.tenant.put(part, file_with(b"second"), None).await;
    assert_eq!(again.unwrap(), Uploaded::default());
    assert_eq!(fixture.get(part, None).await.unwrap(), b"first");
}

#[tokio::test]
async fn every_damaged_swapped_or_missing_object_is_noticed() {
    let fixture = Fixture::new();
    let part = fixture.put(&noise(1, MIB + PAGE), None).await.0;
    let other = fixture.put(&noise(2, MIB + PAGE), None).await.0;
    let chunks = fixture.chunks(part);
    let swaps = [
        (fixture.manifest(part), fixture.manifest(other)),
        (chunks[0].clone(), chunks[1].clone()),
    ];
    for (path, stranger) in swaps {
        let intact = fs::read(&path).unwrap();
        let mut damaged = vec![Vec::new(), fs::read(stranger).unwrap()];
        for index in [0, 2, 20, 60, intact.len() - 20, intact.len() - 1] {
            damaged.push(intact[..index].to_vec());
            let mut flipped = intact.clone();
            flipped[index] ^= 4;
            damaged.push(flipped);
        }
        for bytes in damaged {
            fs::write(&path, bytes).unwrap();
            assert!(fixture.get(part, None).await.unwrap_err().is_damaged());
        }
        fs::remove_file(&path).unwrap();
        assert!(fixture.get(part, None).await.unwrap_err().is_damaged());
        fs::write(&path, intact).unwrap();
        fixture.get(part, None).await.unwrap();
    }
}

#[tokio::test]
async fn nothing_shows_without_the_key() {
    let mut fixture = Fixture::new();
    let marker = b"a marker that must stay secret";
    let content = [&noise(1, PAGE), &marker[..], &noise(2, PAGE)].concat();
    let part = fixture.put(&content, None).await.0;
    for path in fixture.files() {
        let raw = fs::read(path).unwrap();
        assert!(!raw.windows(marker.len()).any(|window| window == marker));
    }
    fixture.keys.snapshots = Key::random();
    fixture.tenant = fixture.store.tenant(&fixture.keys);
    assert!(fixture.get(part, None).await.unwrap_err().is_damaged());
}

#[tokio::test]
async fn a_store_that_has_gone_is_unavailable_rather_than_damaged() {
    let fixture = Fixture::new();
    let part = fixture.put(b"data", None).await.0;
    fs::remove_dir_all(fixture.directory.path()).unwrap();
    assert!(fixture.get(part, None).await.unwrap_err().is_unavailable());
    let put = fixture.tenant.put(part, file_with(b"data"), None).await;
    assert!(put.unwrap_err().is_unavailable());
}

#[tokio::test]
async fn collection_spares_what_is_being_written() {
    let fixture = Fixture::new();
    let pending = fixture.put(b"pending", None).await.0;
    let abandoned = fixture.put(b"abandoned", None).await.0;
    let litter = fixture.manifest(abandoned).with_extension("manifest#1");
    fs::write(litter, "left by a killed writer").unwrap();

    let inventory = fixture.store.inventory(fixture.keys.tenant).await.unwrap();
    let live = Live {
        pending: [pending.snapshot].into(),
        ..Live::default()
    };
    let later = fixture.put(b"later", None).await.0;
    inventory.collect(&live).await.unwrap();

    assert_eq!(fixture.get(pending, None).await.unwrap(), b"pending");
    assert_eq!(fixture.get(later, None).await.unwrap(), b"later");
    assert_eq!(children(fixture.root()).count(), 2);
}

#[tokio::test]
async fn collection_spares_what_an_unreadable_manifest_might_use() {
    let fixture = Fixture::new();
    let content = noise(1, MIB);
    let parent = fixture.put(&content, None).await.0;
    let part = fixture.put(&content, delta(parent, [])).await.0;
    let intact = fs::read(fixture.manifest(part)).unwrap();
    let mut flipped = intact.clone();
    flipped[60] ^= 1;
    for damaged in [flipped, Vec::new(), intact[..50].to_vec()] {
        fs::write(fixture.manifest(part), damaged).unwrap();
        assert_eq!(fixture.keep_only([part]).await.unreadable, [part]);
    }
    fs::write(fixture.manifest(part), intact).unwrap();
    assert!(fixture.get(part, None).await.unwrap() == content);
}

#[tokio::test]
async fn resealing_can_be_interrupted_and_leaves_nothing_for_the_old_key() {
    let mut fixture = Fixture::new();
    let mut content = noise(1, 8 * MIB);
    let (parent, _) = fixture.put(&content, None).await;
    content[..PAGE].fill(7);
    let changed = std::iter::once(0..PAGE);
    let (child, _) = fixture.put(&content, delta(parent, changed)).await;
    let new = TenantKeys {
        version: 2,
        snapshots: Key::random(),
        ..fixture.keys.clone()
    };
    let read_all = || {
        fixture
            .files()
            .into_iter()
            .map(|file| fs::read(file).unwrap())
    };
    let before: Vec<_> = read_all().collect();

    for stop_after in [3, usize::MAX] {
        let inventory = fixture.store.inventory(new.tenant).await.unwrap();
        let steps = inventory
            .reseal((1, &fixture.keys.snapshots), (2, &new.snapshots))
            .take(stop_after);
        steps.try_collect::<()>().await.unwrap();
    }

    assert!(read_all().all(|object| !before.contains(&object)));
    assert!(fixture.get(child, None).await.unwrap_err().is_damaged());
    fixture.tenant = fixture.store.tenant(&new);
    assert!(fixture.get(child, None).await.unwrap() == content);
}
