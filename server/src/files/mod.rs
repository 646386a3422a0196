//! Files in a sandbox. Contents stream through; the server holds a few frames at most.

mod watch;

use std::{collections::BTreeMap, time::Duration};

use bulkhead_protocol::{
    SandboxId,
    guest::{Channel, FileDetails, FileEntry, FileKind, FileOperation, Frame, Reply, Request},
};
use bytes::Bytes;
use futures::{Stream, stream};
use serde::{Deserialize, Serialize};
use serde_json::json;
use time::OffsetDateTime;
use utoipa::{IntoParams, ToSchema};

pub use self::watch::Watcher;
use crate::{
    App, Caller, Code, Error, Result,
    audit::{self, Entry},
    guest::{
        self, EVENTUALLY, MAX_PATH_BYTES, MAX_USER_BYTES, PROMPTLY, Wire, check_text, nonsense,
        within,
    },
    node_client::Tunnel,
    paging::{Page, PageQuery},
    sandboxes,
};

/// How long the caller may pause in an upload.
pub const UPLOAD_PATIENCE: Duration = Duration::from_secs(300);
/// More than a path, a link's target, two names and the labels can honestly come to.
const MAX_ENTRY_BYTES: usize = 64 * 1024;
/// What a listing that is not paged may come to.
const MAX_WALKED: u32 = 200_000;
const MAX_WALKED_BYTES: usize = 64 << 20;

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Location {
    /// A relative path starts at the user's home.
    pub path: String,
    /// Whose permissions apply. The default is `user`.
    pub user: Option<String>,
    /// No permission stands in the user's way.
    #[serde(skip)]
    pub unchecked: bool,
}

#[derive(Serialize, ToSchema)]
pub struct File {
    /// Absolute.
    pub path: String,
    pub name: String,
    /// For a symbolic link, the kind of its target.
    pub kind: FileKind,
    pub bytes: u64,
    /// The permission bits, in octal.
    #[schema(value_type = String, example = "0644")]
    #[serde(serialize_with = "in_octal")]
    pub mode: u32,
    pub owner: String,
    pub group: String,
    #[serde(with = "time::serde::rfc3339")]
    pub modified_at: OffsetDateTime,
    pub symlink_target: Option<String>,
    #[serde(skip)]
    pub details: FileDetails,
}

fn in_octal<S: serde::Serializer>(mode: &u32, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("{mode:04o}"))
}

impl TryFrom<Reply> for File {
    type Error = Error;

    fn try_from(reply: Reply) -> Result<Self> {
        match reply {
            Reply::Entry(entry) => entry.try_into(),
            _ => Err(nonsense()),
        }
    }
}

impl TryFrom<FileEntry> for File {
    type Error = Error;

    fn try_from(entry: FileEntry) -> Result<Self> {
        if text_bytes(&entry) > MAX_ENTRY_BYTES {
            return Err(nonsense());
        }
        let name = entry.path.trim_end_matches('/').rsplit('/').next();
        Ok(Self {
            name: name.unwrap_or_default().to_owned(),
            path: entry.path,
            kind: entry.kind,
            bytes: entry.bytes,
            mode: entry.mode & 0o7777,
            owner: entry.owner,
            group: entry.group,
            modified_at: guest::time(entry.modified_unix_micros),
            symlink_target: entry.symlink_target,
            details: *entry.details,
        })
    }
}

fn text_bytes(entry: &FileEntry) -> usize {
    let texts = [&entry.path, &entry.owner, &entry.group].into_iter();
    let FileDetails {
        resolved, labels, ..
    } = &*entry.details;
    let texts = texts.chain(&entry.symlink_target).chain(resolved);
    let texts = texts.chain(labels.keys()).chain(labels.values());
    // Even an empty text takes memory.
    texts.map(|text| text.len() + size_of::<String>()).sum()
}

/// One caller's business with one path in one sandbox.
#[derive(Clone)]
pub struct Target {
    pub app: App,
    pub caller: Caller,
    pub sandbox: SandboxId,
    pub location: Location,
}

impl Target {
    /// The file's size, where the guest knows it, and its contents.
    pub async fn read(self) -> Result<(Option<u64>, impl Stream<Item = Result<Bytes>>)> {
        let mut channel = self.open(FileOperation::Read).await?;
        let file = File::try_from(within(PROMPTLY, channel.reply()).await?)?;
        // Files in /proc claim to be empty.
        let size = Some(file.bytes).filter(|&bytes| bytes > 0);
        Ok((size, contents(channel, size, PROMPTLY)))
    }

    /// The old file stays unless all of `data` arrives.
    pub async fn write(
        self,
        mode: Option<u32>,
        bytes: Option<u64>,
        labels: Labels,
        data: impl Stream<Item = Result<Bytes>>,
    ) -> Result<()> {
        let write = FileOperation::Write {
            mode,
            bytes,
            labels,
        };
        guest::feed(self.open(write).await?, data, EVENTUALLY).await
    }

    /// The same caller's business with another path.
    pub fn at(&self, path: impl Into<String>) -> Self {
        let mut other = self.clone();
        other.location.path = path.into();
        other
    }

    /// `None` if there is nothing at the path.
    pub async fn stat_if_there(self) -> Result<Option<File>> {
        match self.stat().await {
            Err(error) if error.code == Code::FileNotFound => Ok(None),
            found => found.map(Some),
        }
    }

    /// All that is under a directory, down to `depth`, each directory before what it holds.
    pub async fn walk(self, depth: u32) -> Result<Vec<File>> {
        let (after, limit) = (None, MAX_WALKED + 1);
        let mut channel = match depth {
            0 | 1 => self.open(FileOperation::List { after, limit }).await?,
            _ => self.open(FileOperation::Walk { depth, limit }).await?,
        };
        let (mut files, mut bytes) = (Vec::new(), 0);
        loop {
            match within(EVENTUALLY, channel.reply()).await? {
                Reply::Done => return Ok(files),
                Reply::Entry(entry) => {
                    bytes += text_bytes(&entry);
                    files.push(entry.try_into()?);
                }
                _ => return Err(nonsense()),
            }
            if files.len() > MAX_WALKED as usize || bytes > MAX_WALKED_BYTES {
                let detail = format!(
                    "a listing can have {MAX_WALKED} entries and {MAX_WALKED_BYTES} bytes; list less deeply"
                );
                return Err(Error::new(Code::TooLarge, detail));
            }
        }
    }

    pub async fn set_attributes(
        self,
        uid: Option<u32>,
        gid: Option<u32>,
        mode: Option<u32>,
    ) -> Result<()> {
        if mode.is_some_and(|mode| mode > 0o7777) {
            return Err(Error::invalid("`mode` must be permission bits"));
        }
        self.perform(FileOperation::SetAttributes { uid, gid, mode })
            .await
    }

    pub async fn stat(self) -> Result<File> {
        let mut channel = self.open(FileOperation::Stat).await?;
        within(PROMPTLY, channel.reply()).await?.try_into()
    }

    pub async fn list(self, page: &PageQuery) -> Result<Page<File>> {
        let (after, size) = (page.cursor()?, page.limit()?);
        let limit = size + 1;
        let mut channel = self.open(FileOperation::List { after, limit }).await?;
        let mut files = Vec::new();
        loop {
            match within(PROMPTLY, channel.reply()).await? {
                Reply::Done => return Ok(Page::new(files, size, |file: &File| file.name.clone())),
                _ if files.len() == limit as usize => return Err(nonsense()),
                reply => files.push(reply.try_into()?),
            }
        }
    }

    pub async fn make_directory(self) -> Result<()> {
        self.perform(FileOperation::MakeDirectory).await
    }

    pub async fn move_to(self, to: String) -> Result<()> {
        check_text("to", &*to, MAX_PATH_BYTES)?;
        self.perform(FileOperation::Move { to }).await
    }

    pub async fn remove(self, recursive: bool) -> Result<()> {
        self.perform(FileOperation::Remove { recursive }).await
    }

    async fn perform(self, operation: FileOperation) -> Result<()> {
        within(EVENTUALLY, self.open(operation).await?.done()).await
    }

    /// What reads or changes a file is in the audit log before the guest hears of it.
    async fn open(self, operation: FileOperation) -> Result<Channel<Tunnel>> {
        let (app, caller) = (&self.app, &self.caller);
        let Location {
            path,
            user,
            unchecked,
        } = self.location;
        check_text("path", &*path, MAX_PATH_BYTES)?;
        check_text("user", user.as_deref(), MAX_USER_BYTES)?;
        let guest = sandboxes::connect(app, caller, self.sandbox).await?;
        if let Some(action) = audited_as(&operation) {
            let mut secret = json!(operation);
            secret.as_object_mut().map(|fields| fields.remove("type"));
            (secret["path"], secret["user"]) = (json!(path), json!(user));
            let entry = Entry::new(action, self.sandbox).secret(app, caller.tenant, &secret);
            audit::record_alone(app, caller.tenant, &caller.actor(), entry.await?).await?;
        }
        let request = Request::File {
            path,
            user,
            unchecked,
            operation,
        };
        guest.open(request).await
    }
}

fn audited_as(operation: &FileOperation) -> Option<&'static str> {
    match operation {
        FileOperation::Read => Some("file.read"),
        FileOperation::Write { .. } => Some("file.write"),
        FileOperation::MakeDirectory => Some("file.mkdir"),
        FileOperation::Move { .. } => Some("file.move"),
        FileOperation::Remove { .. } => Some("file.remove"),
        FileOperation::SetAttributes { .. } => Some("file.change"),
        FileOperation::Stat
        | FileOperation::List { .. }
        | FileOperation::Walk { .. }
        | FileOperation::Watch { .. } => None,
    }
}

/// Fails unless exactly `size` bytes and an end frame come. The bytes that complete `size` wait
/// for that frame, since a client that has counted them all would ignore an error after them.
fn contents(
    channel: Channel<impl Wire>,
    size: Option<u64>,
    patience: Duration,
) -> impl Stream<Item = Result<Bytes>> {
    stream::try_unfold(Some((channel, size)), move |state| async move {
        let Some((mut channel, left)) = state else {
            return Ok(None);
        };
        match (within(patience, channel.frame()).await?, left) {
            (Frame::End, None) => Ok(None),
            (Frame::Data(data), None) => Ok(Some((data, Some((channel, None))))),
            (Frame::Data(data), Some(left)) => match left.checked_sub(data.len() as u64) {
                Some(left @ 1..) => Ok(Some((data, Some((channel, Some(left)))))),
                Some(0) if within(patience, channel.frame()).await? == Frame::End => {
                    Ok(Some((data, None)))
                }
                _ => Err(nonsense()),
            },
            _ => Err(nonsense()),
        }
    })
}

#[cfg(test)]
mod tests {
    use futures::StreamExt;

    use super::*;
    use crate::guest::tests::{data, replaying};

    /// How many bytes the caller gets, and whether it is told that they are all.
    async fn download(size: Option<u64>, frames: Vec<Frame<Reply>>) -> (usize, bool) {
        let (channel, _guest) = replaying(frames).await;
        let pieces: Vec<_> = contents(channel, size, Duration::from_millis(50))
            .collect()
            .await;
        let bytes = pieces.iter().flatten().map(Bytes::len).sum();
        (bytes, pieces.iter().all(Result::is_ok))
    }

    #[tokio::test]
    async fn a_download_looks_whole_only_if_it_is() {
        let whole = || vec![data("ab"), data("cd"), Frame::End];
        let unfinished = || vec![data("ab"), data("cd")];
        assert_eq!(download(Some(4), whole()).await, (4, true));
        assert_eq!(download(None, whole()).await, (4, true));

        assert_eq!(download(Some(5), whole()).await, (4, false));
        assert_eq!(download(Some(3), whole()).await, (2, false));
        assert_eq!(download(Some(2), whole()).await, (0, false));
        assert_eq!(download(Some(4), unfinished()).await, (2, false));
        assert_eq!(download(None, unfinished()).await, (4, false));
    }
}
