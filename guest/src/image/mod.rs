//! The root disk as an image: its settings, and the programs that it starts.

mod startup;

use std::fs;

use bulkhead_protocol::guest::ImageSettings;

pub use self::startup::Startup;
use crate::{
    account::read_settings,
    failure::{Context, Result},
};

/// `/etc/profile` sets `PATH` afresh, so a login shell gets the image's back from this variable.
pub const KEPT_PATH: &str = "BULKHEAD_PATH";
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

/// Done at boot.
pub fn prepare() -> Result<()> {
    let script = format!("PATH=${{{KEPT_PATH}:-$PATH}}\nunset {KEPT_PATH}\n");
    if !sets_path(&settings()) || fs::symlink_metadata(PROFILE).is_ok() {
        return Ok(());
    }
    fs::create_dir_all(PROFILE_DIR).at("make", PROFILE_DIR)?;
    fs::write(PROFILE, script).at("write", PROFILE)
}
