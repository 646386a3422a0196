//! Manifests and indexes. OCI's and Docker's have the same shape, so one type reads all four.

use std::{collections::BTreeSet, sync::Arc};

use serde::Deserialize;

use super::{
    Digest, Image, Source,
    config::{Platform, wrong_platform},
    parse, quoted,
};
use crate::{Error, Result};

pub(super) const MEDIA_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";
const CONFIG_TYPES: [&str; 4] = [
    "application/vnd.oci.image.config.v1+json",
    "application/vnd.docker.container.image.v1+json",
    // From before these had a type of their own.
    "application/octet-stream",
    "",
];
const MAX_INDEX_DEPTH: usize = 4;
const MAX_PLATFORMS_SHOWN: usize = 10;

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Manifest {
    schema_version: u32,
    /// Only an index has these.
    pub manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

/// Its `urls` are not read: a layer comes from where its manifest came from, or not at all.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Descriptor {
    #[serde(default)]
    media_type: String,
    pub digest: Digest,
    size: u64,
    platform: Option<Platform>,
    artifact_type: Option<String>,
}

impl Descriptor {
    /// Signatures and attestations are listed beside images.
    pub fn may_be_ours(&self) -> bool {
        let is_image = (self.artifact_type.as_deref()).is_none_or(|it| CONFIG_TYPES.contains(&it));
        is_image && self.platform.as_ref().is_none_or(Platform::is_ours)
    }
}

/// Follows indexes down to the image for linux/amd64.
pub(super) async fn resolve(source: &dyn Source, mut manifest: Manifest) -> Result<Manifest> {
    for _ in 0..=MAX_INDEX_DEPTH {
        let Some(listed) = &manifest.manifests else {
            return Ok(manifest);
        };
        let digest = &choose(listed)?.digest;
        let json = source.manifest(digest).await?;
        digest.check(&json)?;
        manifest = parse("manifest", &json)?;
    }
    Err(Error::invalid(format!(
        "the image's indexes nest more than {MAX_INDEX_DEPTH} deep"
    )))
}

/// The lowest variant, which runs on every node's CPU.
fn choose(listed: &[Descriptor]) -> Result<&Descriptor> {
    let ours = listed.iter().filter(|each| each.may_be_ours());
    let best = ours.min_by_key(|each| match &each.platform {
        Some(platform) => (false, platform.variant.as_deref()),
        None => (true, None),
    });
    best.ok_or_else(|| {
        let platforms = listed.iter().filter_map(|each| each.platform.as_ref());
        let real = platforms.filter(|platform| platform.os != "unknown");
        let names = BTreeSet::from_iter(real.map(ToString::to_string));
        match &Vec::from_iter(names.into_iter().take(MAX_PLATFORMS_SHOWN))[..] {
            [] => Error::invalid("the index lists no image"),
            names => wrong_platform(names.join(", ")),
        }
    })
}

impl Manifest {
    pub async fn into_image(self, source: Arc<dyn Source>) -> Result<Image> {
        let Some(config) = self.config.filter(|_| self.schema_version == 2) else {
            return Err(Error::invalid(
                "its manifest is in neither OCI's format nor Docker's schema 2; push the image \
                 again with a current tool",
            ));
        };
        if !CONFIG_TYPES.contains(&&*config.media_type) {
            let kind = quoted(&config.media_type);
            return Err(Error::invalid(format!(
                "it is no container image, but `{kind}`"
            )));
        }
        let layers = self.layers.unwrap_or_default();
        if layers
            .iter()
            .any(|it| it.media_type.ends_with("+encrypted"))
        {
            return Err(Error::invalid(
                "its layers are encrypted; decrypt it with `skopeo copy --decryption-key`",
            ));
        }
        let json = source.config(&config.digest).await?;
        config.digest.check(&json)?;
        let layers = layers
            .into_iter()
            .map(|it| (Some(it.digest), it.size, None));
        let document = parse("configuration", &json)?;
        Image::assemble(source, config.digest, document, layers.collect())
    }
}
