//! An image in a tar: as `docker save` lists it in `manifest.json`, or an OCI layout.

mod contents;

use std::sync::Arc;

use async_trait::async_trait;
use serde::Deserialize;

use self::contents::Contents;
use super::{
    Chunks, Digest, Image, Layer, MAX_BYTES, Source,
    config::Document,
    manifest::{self, Manifest},
    parse, too_large,
};
use crate::{Error, Result};

/// Beyond this many entries in `manifest.json`, they are not searched for the one that fits.
const MAX_IMAGES: usize = 64;

/// An upload that can be read from any offset.
#[async_trait]
pub(crate) trait Archive: Send + Sync + 'static {
    fn size(&self) -> u64;
    /// Exactly `length` bytes, which lie within the archive. The stream may be dropped early.
    async fn read(&self, offset: u64, length: u64) -> Result<Chunks>;
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    layers: Option<Vec<String>>,
}

pub(super) async fn open(archive: Arc<dyn Archive>) -> Result<Image> {
    if archive.size() > MAX_BYTES {
        return Err(too_large(format!(
            "an archive can have at most {} GiB",
            MAX_BYTES >> 30
        )));
    }
    let contents = Arc::new(Contents::list(archive).await?);
    // Docker 25 writes both, and its index also names platforms that it has left out.
    if contents.size("manifest.json").is_ok() {
        from_docker(contents).await
    } else if contents.size("index.json").is_ok() {
        from_layout(contents).await
    } else {
        Err(Error::invalid(
            "the archive has neither manifest.json nor index.json, so it holds no image; make it \
             with `docker save`, not `docker export`",
        ))
    }
}

async fn from_docker(contents: Arc<Contents>) -> Result<Image> {
    let mut saved: Vec<Saved> = parse("manifest.json", &contents.read("manifest.json").await?)?;
    saved.sort_by(|a, b| a.config.cmp(&b.config));
    saved.dedup_by(|a, b| a.config == b.config);
    if saved.len() > MAX_IMAGES {
        return Err(several());
    }
    let mut best: Option<(Digest, Document, Saved)> = None;
    for image in saved {
        let json = contents.read(&image.config).await?;
        if let Some(digest) = digest_in(&image.config) {
            digest.check(&json)?;
        }
        let document: Document = parse("configuration", &json)?;
        match &best {
            Some((_, found, _)) if found.platform.is_ours() && document.platform.is_ours() => {
                return Err(several());
            }
            Some((_, found, _)) if found.platform.is_ours() => {}
            _ => best = Some((Digest::of(&json), document, image)),
        }
    }
    let (id, document, image) = best.ok_or_else(|| Error::invalid("the archive lists no image"))?;
    let paths = image.layers.into_iter().flatten();
    let layers = paths.map(|path| Ok((None, contents.size(&path)?, Some(path))));
    let layers = layers.collect::<Result<_>>()?;
    Image::assemble(contents, id, document, layers)
}

/// Every tool names the configuration after its digest, each in its own way.
fn digest_in(path: &str) -> Option<Digest> {
    let hex = path.trim_end_matches(".json").rsplit(['/', ':']).next()?;
    format!("sha256:{hex}").parse().ok()
}

async fn from_layout(contents: Arc<Contents>) -> Result<Image> {
    let index: Manifest = parse("index.json", &contents.read("index.json").await?)?;
    let mut ours = index
        .manifests
        .iter()
        .flatten()
        .filter(|it| it.may_be_ours());
    if ours
        .next()
        .is_some_and(|first| ours.any(|it| it.digest != first.digest))
    {
        return Err(several());
    }
    let found = manifest::resolve(&*contents, index).await?;
    let image = found.into_image(contents.clone()).await?;
    for layer in image.layers() {
        contents.size(&layer.digest.path())?;
    }
    Ok(image)
}

fn several() -> Error {
    Error::invalid("the archive holds several images; save only the one to build from")
}

#[async_trait]
impl Source for Contents {
    async fn manifest(&self, digest: &Digest) -> Result<Vec<u8>> {
        self.read(&digest.path()).await
    }

    async fn config(&self, digest: &Digest) -> Result<Vec<u8>> {
        self.read(&digest.path()).await
    }

    async fn layer(&self, layer: &Layer) -> Result<Chunks> {
        let path = layer.path.clone().unwrap_or_else(|| layer.digest.path());
        self.stream(&path).await
    }
}
