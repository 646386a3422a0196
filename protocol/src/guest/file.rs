use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::WatcherId;

/// What to do with a path. Each variant says which [`Reply`](super::Reply) answers it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum FileOperation {
    /// Answered by `Entry`, data frames, and an end frame.
    Read,
    /// Followed by data frames and an end frame, and answered by `Done`. Makes missing parents.
    /// The file is replaced only once the end frame has come. `bytes`, where it is known, lets
    /// an upload that cannot fit fail at once.
    Write {
        mode: Option<u32>,
        bytes: Option<u64>,
        #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
        labels: BTreeMap<String, String>,
    },
    /// Changes what is given. Answered by `Done`.
    SetAttributes {
        uid: Option<u32>,
        gid: Option<u32>,
        mode: Option<u32>,
    },
    /// Answered by `Entry`.
    Stat,
    /// Answered by up to `limit` of `Entry`, in the order of their names, and `Done`.
    List { after: Option<String>, limit: u32 },
    /// As `List`, with each directory followed by what it holds. It follows no link below the path.
    Walk { depth: u32, limit: u32 },
    /// Makes missing parents too. Answered by `Done`, also when the directory exists.
    MakeDirectory,
    /// Answered by `Done`.
    Move { to: String },
    /// Answered by `Done`.
    Remove { recursive: bool },
    /// Answered by `Done` once the watch is set, then by `Changed` until the caller hangs up.
    /// With `keep`, the changes wait for [`Request::ReadWatcher`](super::Request::ReadWatcher).
    Watch {
        recursive: bool,
        #[serde(default)]
        entries: bool,
        #[serde(default)]
        keep: Option<WatcherId>,
    },
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileEntry {
    /// Absolute.
    pub path: String,
    /// For a symbolic link, the kind of its target, or `Other` if it dangles.
    pub kind: FileKind,
    pub bytes: u64,
    /// The permission bits.
    pub mode: u32,
    pub owner: String,
    pub group: String,
    pub modified_unix_micros: i64,
    pub symlink_target: Option<String>,
    #[serde(default)]
    pub details: Box<FileDetails>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileDetails {
    pub uid: u32,
    pub gid: u32,
    pub accessed_unix_seconds: i64,
    pub changed_unix_seconds: i64,
    /// Where a symbolic link leads in the end.
    pub resolved: Option<String>,
    pub labels: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "utoipa", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
pub enum FileKind {
    File,
    Directory,
    Other,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileEvent {
    /// Absolute.
    pub path: String,
    pub change: FileChange,
    /// From the watched directory on.
    #[serde(default)]
    pub relative: String,
    /// The file was created with its contents, so that no write will be reported.
    #[serde(default)]
    pub whole: bool,
    #[serde(default)]
    pub entry: Option<FileEntry>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileChange {
    /// Made, or moved to this path.
    Created,
    Written,
    Removed,
    /// Moved away from this path.
    Renamed,
    Attributes,
    /// Changes under this path were missed: list it again.
    Overflow,
}
