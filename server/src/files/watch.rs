//! Changes to files: as a stream, or kept in the guest until they are asked for.

use bulkhead_protocol::{
    SandboxId, WatcherId,
    guest::{FileEvent, FileOperation, Reply, Request},
};
use futures::{Stream, stream};

use super::{MAX_ENTRY_BYTES, MAX_WALKED_BYTES, Target, text_bytes};
use crate::{
    App, Caller, Result,
    guest::{EVENTUALLY, PROMPTLY, WHENEVER, nonsense, within},
    sandboxes,
};

impl Target {
    /// Returns once the watch is set. With `entries`, a change comes with what is at its path.
    pub async fn watch(
        self,
        recursive: bool,
        entries: bool,
    ) -> Result<impl Stream<Item = Result<FileEvent>>> {
        let watch = FileOperation::Watch {
            recursive,
            entries,
            keep: None,
        };
        let mut channel = self.open(watch).await?;
        within(EVENTUALLY, channel.done()).await?;
        Ok(stream::try_unfold(
            channel,
            async |mut channel| match within(WHENEVER, channel.reply()).await? {
                Reply::Changed(event) if bytes_of(&event) <= MAX_ENTRY_BYTES => {
                    Ok(Some((event, channel)))
                }
                _ => Err(nonsense()),
            },
        ))
    }

    /// As [`Self::watch`], for a [`Watcher`].
    pub async fn keep_watch(self, recursive: bool, entries: bool) -> Result<WatcherId> {
        let id = WatcherId::random();
        let watch = FileOperation::Watch {
            recursive,
            entries,
            keep: Some(id),
        };
        self.perform(watch).await.map(|()| id)
    }
}

/// One caller's business with a watch that a guest keeps.
pub struct Watcher {
    pub app: App,
    pub caller: Caller,
    pub sandbox: SandboxId,
    pub id: WatcherId,
}

impl Watcher {
    /// Those since the last time.
    pub async fn changes(self) -> Result<Vec<FileEvent>> {
        let guest = sandboxes::connect(&self.app, &self.caller, self.sandbox).await?;
        let mut channel = guest
            .open(Request::ReadWatcher { watcher: self.id })
            .await?;
        let (mut changes, mut bytes) = (Vec::new(), 0);
        loop {
            match within(EVENTUALLY, channel.reply()).await? {
                Reply::Done => return Ok(changes),
                Reply::Changed(event) if bytes < MAX_WALKED_BYTES => {
                    bytes += bytes_of(&event);
                    changes.push(event);
                }
                _ => return Err(nonsense()),
            }
        }
    }

    pub async fn remove(self) -> Result<()> {
        let guest = sandboxes::connect(&self.app, &self.caller, self.sandbox).await?;
        let mut channel = guest
            .open(Request::RemoveWatcher { watcher: self.id })
            .await?;
        within(PROMPTLY, channel.done()).await
    }
}

fn bytes_of(event: &FileEvent) -> usize {
    let entry = event.entry.as_ref().map_or(0, text_bytes);
    size_of::<FileEvent>() + event.path.len() + event.relative.len() + entry
}
