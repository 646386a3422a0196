//! The root disk as an image: its settings, the programs that it starts, and making one.

mod build;
mod copy;
mod startup;
mod tree;
mod unpack;
mod user;

use std::{
    fs,
    path::{Path, PathBuf},
};

use bulkhead_protocol::guest::ImageSettings;

pub use self::{build::serve, startup::Startup};
use crate::{
    account::{Accounts, read_settings},
    failure::{Context, Result},
};

/// `/etc/profile` sets `PATH` afresh, so a login shell gets the image's back from this variable.
pub const KEPT_PATH: &str = "BULKHEAD_PATH";
/// Each boot empties it, and servers such as PostgreSQL expect their directories there.
const RUN: &str = "/run";
const KEPT_RUN: &str = "/etc/bulkhead/run";
const PROFILE_DIR: &str = "/etc/profile.d";
const PROFILE: &str = "/etc/profile.d/00-bulkhead.sh";

/// Read afresh for each request, since a build changes them as it goes.
pub fn settings() -> ImageSettings {
    let json = read_settings(ImageSettings::PATH).unwrap_or_default();
    ImageSettings::parse(json.as_bytes()).unwrap_or_default()
}

pub fn sets_path(settings: &ImageSettings) -> bool {
    settings.env.iter().any(|(name, _)| name == "PATH")
}

/// A build's path starts at the working directory, or else at the user's home.
fn resolve(path: &str) -> Result<PathBuf> {
    match settings().workdir {
        Some(dir) if !path.starts_with('~') => {
            Ok(Path::new(&dir).join(path).components().collect())
        }
        _ => Accounts::load().find(None)?.resolve(path),
    }
}

/// Done at boot.
pub fn prepare() -> Result<()> {
    if Path::new(KEPT_RUN).is_dir() {
        tree::copy(KEPT_RUN.as_ref(), RUN.as_ref(), fs::Metadata::is_dir)?;
    }
    let script = format!("PATH=${{{KEPT_PATH}:-$PATH}}\nunset {KEPT_PATH}\n");
    if !sets_path(&settings()) || fs::symlink_metadata(PROFILE).is_ok() {
        return Ok(());
    }
    fs::create_dir_all(PROFILE_DIR).at("make", PROFILE_DIR)?;
    fs::write(PROFILE, script).at("write", PROFILE)
}
