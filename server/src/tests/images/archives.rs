//! `docker save`, and OCI layouts.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, stream};

use super::*;
use crate::{
    Code, Error,
    images::{Archive, Chunks},
};

type Files = Vec<(String, Vec<u8>)>;

/// Its bytes, and the size that it claims. What it lacks is an outage of the store.
struct Upload(Bytes, u64);

#[async_trait]
impl Archive for Upload {
    fn size(&self) -> u64 {
        self.1
    }

    async fn read(&self, offset: u64, length: u64) -> Result<Chunks> {
        assert!(offset + length <= self.1);
        let [start, end] = [offset, offset + length].map(|at| usize::try_from(at).unwrap());
        let bytes = self
            .0
            .get(start..end)
            .ok_or(Error::new(Code::StoreUnavailable, "outage"))?;
        let pieces = bytes
            .chunks(7001)
            .map(|piece| Ok(Bytes::copy_from_slice(piece)));
        Ok(stream::iter(Vec::from_iter(pieces)).boxed())
    }
}

async fn open(bytes: Vec<u8>) -> Result<Image> {
    let size = bytes.len() as u64;
    Image::from_archive(Arc::new(Upload(bytes.into(), size))).await
}

fn blob(bytes: Vec<u8>) -> (String, Vec<u8>) {
    (
        format!("blobs/{}", digest_of(&bytes).replace(':', "/")),
        bytes,
    )
}

fn layout(index: Vec<u8>, blobs: Vec<Vec<u8>>) -> Files {
    blobs
        .into_iter()
        .map(blob)
        .chain([("index.json".into(), index)])
        .collect()
}

/// As Docker wrote it before version 25. Each image's first layer is a link.
fn saved(images: &[&Sample]) -> Files {
    let (mut files, mut listed) = (Files::new(), Vec::new());
    for image in images {
        let id = digest_of(&image.config).replace("sha256:", "");
        let paths = [0, 1, 2].map(|n| format!("{id}{n}/layer.tar"));
        files.push((paths[0].clone(), format!("-> ../{id}/layer.tar").into()));
        files.push((format!("{id}/layer.tar"), image.tars[0].clone()));
        files.extend(paths.iter().cloned().zip(image.tars.clone()).skip(1));
        files.push((format!("{id}.json"), image.config.clone()));
        listed.push(json!({ "Config": format!("{id}.json"), "RepoTags": null, "Layers": paths }));
    }
    files.push(("manifest.json".into(), json!(listed).to_string().into()));
    files
}

#[tokio::test]
async fn every_layout_gives_the_same_image() {
    let (ours, arm) = (Sample::new("amd64"), Sample::new("arm64"));
    let both = index(&[
        ("linux/arm64", &arm.manifest),
        ("linux/amd64", &ours.manifest),
    ]);
    let nested = layout(index(&[("", &both)]), [ours.blobs(), vec![both]].concat());
    let layers = Vec::from_iter(
        ours.stored
            .iter()
            .map(|layer| format!("./{}", blob(layer.clone()).0)),
    );
    let listed = json!([{ "Config": blob(ours.config.clone()).0, "Layers": layers }]);
    let mut docker_25 = nested.clone();
    docker_25.push(("manifest.json".into(), listed.to_string().into()));
    let tagged_twice = index(&[("", &ours.manifest), ("", &ours.manifest)]);
    for files in [
        saved(&[&ours]),
        saved(&[&arm, &ours, &ours]),
        docker_25,
        nested,
        layout(tagged_twice, ours.blobs()),
    ] {
        let plain = tar(&files);
        for bytes in [gzip(&plain), zstd(&plain), plain] {
            ours.assert_is(open(bytes).await).await;
        }
    }
}

#[tokio::test]
async fn a_damaged_archive_is_refused_or_gives_the_same_layers() {
    let ours = Sample::new("amd64");
    let oci = layout(index(&[("", &ours.manifest)]), ours.blobs());
    let mut rng = fastrand::Rng::with_seed(1);
    for files in [saved(&[&ours]), oci].iter().cycle().take(200) {
        let mut files = files.clone();
        let (name, content) = rng.choice(&mut files).unwrap();
        match rng.u8(..4) {
            0 => drop(name.remove(rng.usize(..name.len()))),
            _ => *rng.choice(content).unwrap() = rng.u8(b' '..=b'~'),
        }
        match async { unpack(&open(tar(&files)).await?).await }.await {
            Ok(tars) => assert!(tars == ours.tars),
            Err(error) => assert!(error.code.status().is_client_error(), "{error}"),
        }
    }
}

#[tokio::test]
async fn a_bad_archive_says_what_is_wrong_with_it() {
    let (ours, arm) = (Sample::new("amd64"), Sample::new("arm64"));
    let other = Sample::new("x86_64");
    let good = saved(&[&ours]);
    let changed = |file: usize, content: &[u8]| {
        let mut files = good.clone();
        files[file].1 = content.into();
        tar(&files)
    };
    let (whole, packed) = (tar(&good), gzip(&tar(&good)));
    let two = index(&[("", &ours.manifest), ("", &other.manifest)]);
    let one = || index(&[("", &ours.manifest)]);
    let many = Vec::from_iter((0..10_001).map(|n| (n.to_string(), Vec::new())));
    for (bytes, cause) in [
        (Vec::new(), "neither manifest.json nor index.json"),
        (b"FROM debian\n".repeat(100), "not a tar file"),
        (b"\xfd7zXZ\0".into(), "xz cannot be read"),
        (ours.tars[0].clone(), "not `docker export`"),
        (whole[..whole.len() / 2].into(), "cut short"),
        (packed[..packed.len() / 2].into(), "cut short"),
        (tar(&good[1..]), "the archive lacks"),
        (changed(0, b"-> layer.tar"), "the archive lacks"),
        (changed(0, b"-> /etc/passwd"), "the archive lacks"),
        (changed(2, &ours.tars[0]), "does not match its digest"),
        (changed(4, &other.config), "does not match that digest"),
        (changed(5, b"[{"), "manifest.json is malformed"),
        (changed(5, b"[]"), "lists no image"),
        (changed(5, &vec![b' '; 9 << 20]), "more than 8 MiB"),
        (tar(&saved(&[&arm])), "for linux/arm64"),
        (tar(&saved(&[&ours, &other])), "several images"),
        (tar(&layout(two, ours.blobs())), "several images"),
        (
            tar(&layout(one(), ours.blobs()[1..].into())),
            "the archive lacks blobs/",
        ),
        (tar(&many), "at most 10000 entries"),
        (
            tar(&[("a/".repeat(17 << 20) + "a", Vec::new())]),
            "headers are too long",
        ),
    ] {
        assert_fails(open(bytes).await, cause).await;
    }
    let huge = Image::from_archive(Arc::new(Upload(Bytes::new(), 65 << 30))).await;
    assert_fails(huge, "at most 64 GiB").await;
}

#[tokio::test]
async fn an_outage_of_the_store_is_not_blamed_on_the_archive() {
    let whole = Bytes::from(tar(&saved(&[&Sample::new("amd64")])));
    for kept in [0, whole.len() / 2] {
        let upload = Upload(whole.slice(..kept), whole.len() as u64);
        let error = Image::from_archive(Arc::new(upload)).await.unwrap_err();
        assert_eq!(error.code, Code::StoreUnavailable);
    }
}
