//! Container images, from a registry or an archive.
//!
//! The server only verifies and decompresses them. A layer's files are hostile, and stay a stream
//! of bytes until they are inside a VM.

mod archive;
mod blocking;
mod compression;
mod config;
mod digest;
mod login;
mod manifest;
mod reference;
mod registry;

use std::{io, sync::Arc};

use async_trait::async_trait;
use bulkhead_net::HttpClient;
use bulkhead_protocol::TenantId;
use bytes::Bytes;
use futures::stream::BoxStream;
use serde::de::DeserializeOwned;

pub(crate) use self::{
    archive::Archive, config::Config, digest::Digest, login::Credentials, reference::Reference,
};
use self::{
    blocking::Reader, compression::decompress, config::Document, digest::Checked,
    registry::Registry,
};
use crate::{
    App, Code, Error, Result,
    network::{pulls, site},
};

const MAX_LAYERS: usize = 256;
/// Of a layer or an archive, compressed or not.
const MAX_BYTES: u64 = 64 << 30;
/// Of a manifest, an index or a configuration.
const MAX_DOCUMENT_BYTES: usize = 8 << 20;

pub(crate) type Chunks = BoxStream<'static, Result<Bytes>>;

#[derive(Debug, Clone)]
pub(crate) struct Layer {
    pub digest: Digest,
    /// As it is stored, which may be compressed.
    pub size: u64,
    /// The digest of its tar.
    diff_id: Digest,
    /// Where `docker save` put it. That format has no digest of the stored bytes.
    path: Option<String>,
}

/// Where an image's parts are. It verifies nothing.
#[async_trait]
trait Source: Send + Sync {
    async fn manifest(&self, digest: &Digest) -> Result<Vec<u8>>;
    async fn config(&self, digest: &Digest) -> Result<Vec<u8>>;
    async fn layer(&self, layer: &Layer) -> Result<Chunks>;
}

pub(crate) struct Image {
    id: Digest,
    config: Config,
    layers: Vec<Layer>,
    source: Arc<dyn Source>,
}

impl std::fmt::Debug for Image {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Image({})", self.id)
    }
}

impl Image {
    /// Reads the manifest and the configuration, under the tenant's network rules.
    pub async fn pull(
        app: &App,
        tenant: TenantId,
        reference: &Reference,
        credentials: Option<Credentials>,
    ) -> Result<Self> {
        let mirror = site::load(app).await?.image_mirror.map(|mirror| mirror.url);
        let client = pulls::client(app, tenant).await?;
        Self::pull_through(client, mirror.as_deref(), reference, credentials).await
    }

    /// `mirror` is the URL of what stands in for Docker Hub.
    pub async fn pull_through(
        client: HttpClient,
        mirror: Option<&str>,
        reference: &Reference,
        credentials: Option<Credentials>,
    ) -> Result<Self> {
        let registry = Registry::new(client, mirror, reference, credentials)?;
        let pull = Self::from_registry(registry, reference);
        Box::pin(pull).await.map_err(|mut error| {
            error.detail = format!("cannot pull {reference}: {}", error.detail).into();
            error
        })
    }

    async fn from_registry(registry: Registry, reference: &Reference) -> Result<Self> {
        let top = registry.named(&reference.version()).await?;
        if let Some(digest) = &reference.digest {
            digest.check(&top)?;
        }
        let found = manifest::resolve(&registry, parse("manifest", &top)?).await?;
        found.into_image(Arc::new(registry)).await
    }

    /// What `docker save` writes, or an OCI layout in a tar. Either may be compressed.
    pub async fn from_archive(archive: Arc<dyn Archive>) -> Result<Self> {
        Box::pin(archive::open(archive)).await
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The digest of its configuration, which names every layer's content.
    pub fn id(&self) -> &Digest {
        &self.id
    }

    /// The lowest comes first.
    pub fn layers(&self) -> &[Layer] {
        &self.layers
    }

    /// The layer's tar. Its digests are checked at the end, so read on past the tar's own end.
    pub async fn unpack(&self, layer: &Layer) -> Result<Chunks> {
        let what = format!("the layer {}", layer.digest);
        let stored = Reader::new(self.source.layer(layer).await?);
        let digest = layer.path.is_none().then(|| layer.digest.clone());
        let (size, diff_id) = (layer.size, layer.diff_id.clone());
        Ok(blocking::produce(what, move |out| {
            let mut stored = Checked::new(stored, digest, size);
            let mut tar = Checked::new(decompress(&mut stored)?, Some(diff_id), MAX_BYTES);
            out.copy(&mut tar)?;
            drop(tar);
            io::copy(&mut stored, &mut io::sink()).map(drop)
        }))
    }

    /// `layers` has the digest if there is one, the size and the path of each.
    fn assemble(
        source: Arc<dyn Source>,
        id: Digest,
        document: Document,
        layers: Vec<(Option<Digest>, u64, Option<String>)>,
    ) -> Result<Self> {
        let (config, diff_ids) = document.open()?;
        if layers.is_empty() {
            return Err(Error::invalid("the image has no layers, and so no files"));
        }
        if layers.len() > MAX_LAYERS {
            return Err(too_large(format!(
                "an image can have at most {MAX_LAYERS} layers"
            )));
        }
        if layers.len() != diff_ids.len() {
            return Err(Error::invalid(
                "the image's manifest and its configuration list different layers",
            ));
        }
        if layers.iter().any(|(_, size, _)| *size > MAX_BYTES) {
            return Err(too_large(format!(
                "a layer can have at most {} GiB",
                MAX_BYTES >> 30
            )));
        }
        let layers = layers.into_iter().zip(diff_ids);
        let layers = layers.map(|((digest, size, path), diff_id)| Layer {
            digest: digest.unwrap_or_else(|| diff_id.clone()),
            size,
            diff_id,
            path,
        });
        Ok(Self {
            id,
            config,
            layers: layers.collect(),
            source,
        })
    }
}

/// The bytes of a tar that is plain, or compressed with gzip or zstd. `what` names it in errors.
pub(crate) fn uncompressed(what: &str, stored: Chunks) -> Chunks {
    blocking::produce(what.into(), move |out| {
        let tar = decompress(Reader::new(stored))?;
        out.copy(&mut Checked::new(tar, None, MAX_BYTES))
    })
}

fn too_large(detail: String) -> Error {
    Error::new(Code::TooLarge, detail)
}

/// The error says where, but quotes nothing: a redirect can make any server's answer land here.
fn parse<T: DeserializeOwned>(what: &str, json: &[u8]) -> Result<T> {
    serde_json::from_slice(json).map_err(|error| {
        let (line, column) = (error.line(), error.column());
        Error::invalid(format!(
            "the image's {what} is malformed at line {line}, column {column}"
        ))
    })
}

/// A stranger's text, made fit for one line of a message.
fn quoted(text: &str) -> String {
    let plain = text.chars().filter(|c| !c.is_control());
    plain.take(200).collect()
}
