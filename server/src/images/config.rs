//! What an image says about running it.

use std::{collections::BTreeMap, fmt};

use serde::Deserialize;

use super::{Digest, quoted};
use crate::{Error, Result};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Config {
    pub env: BTreeMap<String, String>,
    /// A name or a number, perhaps with `:` and a group.
    pub user: Option<String>,
    pub workdir: Option<String>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Platform {
    pub os: String,
    pub architecture: String,
    pub variant: Option<String>,
}

impl Platform {
    /// Some tools leave these empty.
    pub fn is_ours(&self) -> bool {
        matches!(&*self.os, "linux" | "") && matches!(&*self.architecture, "amd64" | "x86_64" | "")
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&quoted(&format!("{}/{}", self.os, self.architecture)))
    }
}

pub(super) fn wrong_platform(offered: impl fmt::Display) -> Error {
    Error::invalid(format!(
        "the image is for {offered}, and sandboxes need linux/amd64; build or pull it with \
         `--platform linux/amd64`"
    ))
}

/// Docker writes `null` for whatever is unset.
#[derive(Deserialize)]
pub(super) struct Document {
    #[serde(flatten)]
    pub platform: Platform,
    config: Option<Run>,
    rootfs: Root,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Run {
    env: Option<Vec<String>>,
    user: Option<String>,
    working_dir: Option<String>,
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Root {
    diff_ids: Option<Vec<Digest>>,
}

impl Document {
    /// With the digest of each layer's tar.
    pub fn open(self) -> Result<(Config, Vec<Digest>)> {
        if !self.platform.is_ours() {
            return Err(wrong_platform(self.platform));
        }
        let run = self.config.unwrap_or_default();
        // A name without `=` is unset.
        let env = run
            .env
            .iter()
            .flatten()
            .filter_map(|pair| pair.split_once('='));
        let config = Config {
            env: env
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
            user: run.user.filter(|user| !user.is_empty()),
            workdir: run.working_dir.filter(|path| !path.is_empty()),
            entrypoint: run.entrypoint.unwrap_or_default(),
            cmd: run.cmd.unwrap_or_default(),
        };
        Ok((config, self.rootfs.diff_ids.unwrap_or_default()))
    }
}
