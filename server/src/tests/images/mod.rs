//! Reading images, in the forms that tools write and the ways that they break.

mod archives;
mod registries;

use std::io::Write;

use aws_lc_rs::digest::{SHA256, digest};
use futures::TryStreamExt;
use serde_json::{Value, json};

use crate::{Result, images::Image};

fn digest_of(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(digest(&SHA256, bytes)))
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 1).unwrap()
}

/// Content that begins with `-> ` makes a symbolic link.
fn tar(files: &[(String, Vec<u8>)]) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for (path, content) in files {
        let mut header = tar::Header::new_gnu();
        if let Some(target) = content.strip_prefix(b"-> ") {
            header.set_entry_type(tar::EntryType::Symlink);
            header.set_size(0);
            let target = str::from_utf8(target).unwrap();
            tar.append_link(&mut header, path, target).unwrap();
        } else {
            header.set_size(content.len() as u64);
            tar.append_data(&mut header, path, &content[..]).unwrap();
        }
    }
    tar.into_inner().unwrap()
}

/// An image of three layers: one in two gzip members, one in zstd and one plain.
struct Sample {
    tars: Vec<Vec<u8>>,
    stored: Vec<Vec<u8>>,
    config: Vec<u8>,
    manifest: Vec<u8>,
}

impl Sample {
    fn new(architecture: &str) -> Self {
        let layer = |name: &str| tar(&[(name.into(), name.repeat(100_000).into())]);
        let tars = Vec::from(["one", "two", architecture].map(layer));
        let (front, back) = tars[0].split_at(1000);
        let stored = vec![
            [gzip(front), gzip(back)].concat(),
            zstd(&tars[1]),
            tars[2].clone(),
        ];
        let config = json!({
            "os": "linux",
            "architecture": architecture,
            "config": { "Env": ["A=1", "B=x=y", "UNSET", "A=2"], "User": "7:8", "WorkingDir": "", "Entrypoint": null, "Cmd": ["sh"] },
            "rootfs": { "type": "layers", "diff_ids": Vec::from_iter(tars.iter().map(|tar| digest_of(tar))) },
        });
        let config = config.to_string().into_bytes();
        let layers = stored.iter().map(|layer| descriptor("layer.v1.tar", layer));
        let manifest = json!({
            "schemaVersion": 2,
            "config": descriptor("config.v1+json", &config),
            "layers": Vec::from_iter(layers),
        });
        let manifest = manifest.to_string().into_bytes();
        Self {
            tars,
            stored,
            config,
            manifest,
        }
    }

    fn blobs(&self) -> Vec<Vec<u8>> {
        [
            &self.stored[..],
            &[self.config.clone(), self.manifest.clone()],
        ]
        .concat()
    }

    async fn assert_is(&self, image: Result<Image>) {
        let image = image.unwrap();
        assert!(unpack(&image).await.unwrap() == self.tars);
        assert_eq!(image.id().to_string(), digest_of(&self.config));
        let config = image.config();
        assert_eq!(json!(config.env), json!({ "A": "2", "B": "x=y" }));
        assert_eq!(
            (config.user.as_deref(), config.workdir.as_deref()),
            (Some("7:8"), None)
        );
    }
}

fn descriptor(kind: &str, bytes: &[u8]) -> Value {
    let kind = format!("application/vnd.oci.image.{kind}");
    json!({ "mediaType": kind, "digest": digest_of(bytes), "size": bytes.len() })
}

/// Each manifest has its platform, or `""` for none.
fn index(manifests: &[(&str, &[u8])]) -> Vec<u8> {
    let entries = manifests.iter().map(|(platform, manifest)| {
        let mut entry = descriptor("manifest.v1+json", manifest);
        if let [os, architecture, variant @ ..] = &Vec::from_iter(platform.split('/'))[..] {
            entry["platform"] =
                json!({ "os": os, "architecture": architecture, "variant": variant.first() });
        }
        entry
    });
    json!({ "schemaVersion": 2, "manifests": Vec::from_iter(entries) })
        .to_string()
        .into()
}

async fn unpack(image: &Image) -> Result<Vec<Vec<u8>>> {
    let mut tars = Vec::new();
    for layer in image.layers() {
        tars.push(
            image
                .unpack(layer)
                .await?
                .map_ok(Vec::from)
                .try_concat()
                .await?,
        );
    }
    Ok(tars)
}

/// Opening it fails, or else unpacking it does.
async fn assert_fails(image: Result<Image>, cause: &str) {
    let error = async { unpack(&image?).await.map(drop) }
        .await
        .expect_err(cause);
    assert!(
        error.detail.contains(cause),
        "`{cause}` is not in {error:?}"
    );
    assert!(error.code.status().is_client_error(), "{error:?}");
}
