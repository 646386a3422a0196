//! What a disk image says about itself, and the operations that make one.

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};

use crate::Env;

/// What `PATH` is where nothing sets it.
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// A build's change to the root disk. Those with a tar are followed by data frames and an end frame.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "operation", rename_all = "snake_case")]
pub enum ImageOperation {
    /// Removes every file.
    Empty,
    /// Applies a tar as a container image's layer.
    Layer,
    /// Writes again what a boot and a wake write: the resolver, the host's name and whom to trust.
    Settle { authorities: String },
    /// Makes the account and its home, unless it exists or `name` is no plain name.
    AddUser { name: String },
    /// Puts files from a tar in place.
    Copy(Placement),
    /// Makes the working directory, which may be relative to the one before, and stores the settings.
    Configure(ImageSettings),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Placement {
    /// A path in the tar.
    pub source: String,
    /// `source` may be a pattern, and the tar holds only what that matched.
    pub is_selected: bool,
    /// It may be relative to the working directory.
    pub destination: String,
    pub owner: Option<String>,
    pub mode: Option<u32>,
}

/// The defaults of every command in a guest, and what it starts at each boot.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ImageSettings {
    #[serde(skip_serializing_if = "Env::is_empty")]
    pub env: Env,
    /// `name`, `uid`, or either with `:group` or `:gid`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workdir: Option<String>,
    /// A shell line that runs in the background.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start: Option<String>,
    /// A shell line that is repeated until it succeeds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ready: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Versioned {
    version: u32,
    #[serde(flatten)]
    settings: ImageSettings,
}

impl ImageSettings {
    pub const PATH: &str = "/etc/bulkhead/image.json";
    /// For how long a guest repeats `ready`.
    pub const READY_WITHIN: Duration = Duration::from_secs(600);
    const VERSION: u32 = 1;

    /// Nothing for a file that is malformed or of another version.
    pub fn parse(json: &[u8]) -> Option<Self> {
        let Versioned { version, settings } = serde_json::from_slice(json).ok()?;
        (version == Self::VERSION).then_some(settings)
    }

    pub fn to_json(&self) -> String {
        let (version, settings) = (Self::VERSION, self.clone());
        serde_json::json!(Versioned { version, settings }).to_string()
    }
}

/// Leaves out the shell lines, which are the tenant's secret.
impl fmt::Debug for ImageSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ImageSettings").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_settings_are_a_stored_format() {
        let json = r#"{"env":{"A":"1"},"start":"serve","user":"app","version":1}"#;
        let settings = ImageSettings::parse(json.as_bytes()).unwrap();
        assert_eq!(settings.user.as_deref(), Some("app"));
        assert_eq!(
            ImageSettings::parse(settings.to_json().as_bytes()),
            Some(settings)
        );
        for unusable in ["", "{}", r#"{"version":2}"#, r#"{"version":1,"env":[]}"#] {
            assert_eq!(ImageSettings::parse(unusable.as_bytes()), None);
        }
    }
}
