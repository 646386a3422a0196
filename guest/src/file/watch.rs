//! Reports changes to a file, a directory or a whole tree.

use std::{
    collections::HashMap,
    convert::Infallible,
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use bulkhead_protocol::guest::{Failure, FailureKind, FileChange, FileEvent, Reply};
use futures::StreamExt;
use inotify::{EventMask, EventOwned, Inotify, WatchDescriptor, WatchMask, Watches};

use super::{Subject, entry, upload::STAGING_PREFIX};
use crate::{
    account::Accounts,
    connection::Connection,
    failure::{Context, Result},
};

pub const BUFFER_BYTES: usize = 16 << 10;
const MAX_BATCH: usize = 256;
/// How many files of a directory that has just appeared are reported one by one.
const MAX_DISCOVERED: usize = 4096;

const CHANGES: [(EventMask, FileChange); 5] = [
    (
        EventMask::CREATE.union(EventMask::MOVED_TO),
        FileChange::Created,
    ),
    (EventMask::MODIFY, FileChange::Written),
    (
        EventMask::DELETE.union(EventMask::DELETE_SELF),
        FileChange::Removed,
    ),
    (
        EventMask::MOVED_FROM.union(EventMask::MOVE_SELF),
        FileChange::Renamed,
    ),
    (EventMask::ATTRIB, FileChange::Attributes),
];

#[derive(Debug, Clone, Copy)]
pub struct Options {
    pub recursive: bool,
    /// Each change comes with what is at its path.
    pub entries: bool,
}

pub async fn serve(
    subject: &Arc<Subject>,
    options: Options,
    connection: &mut Connection,
) -> Result<Infallible> {
    let path = &subject.path;
    let events = Inotify::init()
        .and_then(|inotify| inotify.into_event_stream(vec![0; BUFFER_BYTES]))
        .at("watch", path)?;
    let watches = events.watches();
    let mut tree = subject
        .as_user(move |it| Tree::new(watches, &it.path, options))
        .await?;
    connection.reply(Reply::Done).await?;

    let mut batches = events.ready_chunks(MAX_BATCH);
    while !tree.directories.is_empty()
        && let Some(batch) = connection.wait_for(batches.next()).await?
    {
        let interpret = move |it: &Subject| {
            for event in batch {
                tree.apply(event.at("watch", &it.path)?)?;
            }
            Ok((tree.take_changes(&it.accounts), tree))
        };
        let changes;
        (changes, tree) = subject.as_user(interpret).await?;
        for change in changes {
            connection.reply(Reply::Changed(change)).await?;
        }
    }
    let message = format!("{} is gone, so its watch has ended", path.display());
    Err(Failure::new(FailureKind::FileNotFound, message))
}

#[derive(Debug)]
pub struct Tree {
    watches: Watches,
    /// Only changes at or under this path are reported.
    subject: PathBuf,
    /// The subject or, for a file, its directory: a file's own watch would not outlive a rewrite.
    top: PathBuf,
    recursive: bool,
    entries: bool,
    /// That of the rename by which the latest upload takes its name.
    upload_cookie: Option<u32>,
    directories: HashMap<WatchDescriptor, PathBuf>,
    /// Waiting to be sent.
    changes: Vec<FileEvent>,
}

impl Tree {
    pub fn new(watches: Watches, path: &Path, options: Options) -> Result<Self> {
        let is_directory = fs::metadata(path).at("watch", path)?.is_dir();
        let top = path.parent().filter(|_| !is_directory).unwrap_or(path);
        let mut tree = Self {
            watches,
            subject: path.to_owned(),
            top: top.to_owned(),
            recursive: options.recursive && is_directory,
            entries: options.entries,
            upload_cookie: None,
            directories: HashMap::new(),
            changes: Vec::new(),
        };
        tree.watch(top)?;
        tree.descend(top)?;
        tree.changes.clear();
        Ok(tree)
    }

    pub fn take_changes(&mut self, accounts: &Accounts) -> Vec<FileEvent> {
        let mut changes = std::mem::take(&mut self.changes);
        for event in changes.iter_mut().filter(|_| self.entries) {
            if !matches!(event.change, FileChange::Removed | FileChange::Renamed) {
                event.entry = entry::describe(Path::new(&event.path), accounts).ok();
            }
        }
        changes
    }

    pub fn apply(&mut self, event: EventOwned) -> Result<()> {
        if event.mask.contains(EventMask::Q_OVERFLOW) {
            // New directories may be among what was missed.
            let reported = self.changes.len();
            self.descend(&self.top.clone())?;
            self.changes.truncate(reported);
            self.report(&self.subject.clone(), FileChange::Overflow, false);
            return Ok(());
        }
        if event.mask.contains(EventMask::IGNORED) {
            self.directories.remove(&event.wd);
        }
        let change = CHANGES
            .iter()
            .find(|(mask, _)| event.mask.intersects(*mask));
        let (Some(directory), Some(&(_, change))) = (self.directories.get(&event.wd), change)
        else {
            return Ok(());
        };
        let (path, is_directory) = match event.name {
            Some(name) => (directory.join(name), event.mask.contains(EventMask::ISDIR)),
            None if *directory == self.top => (self.top.clone(), true),
            // Its parent has told of it.
            None => return Ok(()),
        };
        if change == FileChange::Renamed && is_unfinished(&path, change) {
            self.upload_cookie = Some(event.cookie);
        }
        self.report(&path, change, self.upload_cookie == Some(event.cookie));
        match change {
            FileChange::Created
                if is_directory && self.recursive && self.watch_if_allowed(&path)? =>
            {
                self.descend(&path)?
            }
            FileChange::Renamed if is_directory => self.forget(&path),
            _ => {}
        }
        Ok(())
    }

    /// Watches the directories under `top`, and reports what came before their watches did.
    fn descend(&mut self, top: &Path) -> Result<()> {
        let mut pending = Vec::from_iter(self.recursive.then(|| top.to_owned()));
        let mut overflowed = false;
        while let Some(directory) = pending.pop() {
            for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
                let path = entry.path();
                overflowed |= self.changes.len() >= MAX_DISCOVERED;
                if !overflowed {
                    let whole = entry.file_type().is_ok_and(|kind| kind.is_file());
                    self.report(&path, FileChange::Created, whole);
                }
                if entry.file_type().is_ok_and(|kind| kind.is_dir())
                    && self.watch_if_allowed(&path)?
                {
                    pending.push(path);
                }
            }
        }
        if overflowed {
            self.report(top, FileChange::Overflow, false);
        }
        Ok(())
    }

    /// Passes over a directory that has gone again, or that the user may not read.
    fn watch_if_allowed(&mut self, directory: &Path) -> Result<bool> {
        match self.watch(directory) {
            Err(failure) if failure.kind == FailureKind::Exhausted => Err(failure),
            outcome => Ok(outcome.is_ok()),
        }
    }

    fn watch(&mut self, directory: &Path) -> Result<()> {
        let mask = CHANGES.iter().fold(
            WatchMask::ONLYDIR | WatchMask::EXCL_UNLINK,
            |all, (mask, _)| all | WatchMask::from_bits_truncate(mask.bits()),
        );
        let watch = match self.watches.add(directory, mask) {
            Err(error) if error.kind() == io::ErrorKind::StorageFull => {
                let message = "the sandbox is watching too many directories: watch a smaller tree";
                return Err(Failure::new(FailureKind::Exhausted, message));
            }
            outcome => outcome.at("watch", directory)?,
        };
        self.directories.insert(watch, directory.to_owned());
        Ok(())
    }

    fn forget(&mut self, top: &Path) {
        for (watch, _) in self.directories.extract_if(|_, path| path.starts_with(top)) {
            // The kernel has dropped it already if the directory is gone.
            let _ = self.watches.remove(watch);
        }
    }

    fn report(&mut self, path: &Path, change: FileChange, whole: bool) {
        if let Ok(relative) = path.strip_prefix(&self.subject)
            && !is_unfinished(path, change)
        {
            self.changes.push(FileEvent {
                path: path.display().to_string(),
                change,
                relative: relative.display().to_string(),
                whole,
                entry: None,
            });
        }
    }
}

/// Whether this is a file on its way to a name. The kernel calls one that has none `#INODE`.
fn is_unfinished(path: &Path, change: FileChange) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let is_inode = name
        .strip_prefix('#')
        .is_some_and(|inode| inode.parse::<u64>().is_ok());
    name.starts_with(STAGING_PREFIX)
        || (change == FileChange::Attributes && is_inode && !path.exists())
}

#[cfg(test)]
mod tests {
    use super::*;

    const RECURSIVE: Options = Options {
        recursive: true,
        entries: false,
    };

    /// Applies what the kernel has queued, and describes the changes with paths from `top`.
    fn changes(inotify: &mut Inotify, tree: &mut Tree) -> Vec<String> {
        for event in inotify.read_events(&mut [0; BUFFER_BYTES]).unwrap() {
            tree.apply(event.to_owned()).unwrap();
        }
        let top = tree.top.display().to_string();
        let describe =
            |event: FileEvent| format!("{:?} {}", event.change, &event.path[top.len()..]);
        tree.changes.drain(..).map(describe).collect()
    }

    #[test]
    fn a_tree_is_followed_as_it_grows_and_moves() {
        let top = tempfile::tempdir().unwrap();
        let at = |path| top.path().join(path);
        let mut inotify = Inotify::init().unwrap();
        let mut tree = Tree::new(inotify.watches(), top.path(), RECURSIVE).unwrap();

        fs::create_dir_all(at("a/b")).unwrap();
        assert_eq!(
            changes(&mut inotify, &mut tree),
            ["Created /a", "Created /a/b"]
        );
        fs::rename(at("a"), at("c")).unwrap();
        assert_eq!(
            changes(&mut inotify, &mut tree),
            ["Renamed /a", "Created /c", "Created /c/b"]
        );
        fs::write(at("c/b/f"), "x").unwrap();
        assert_eq!(
            changes(&mut inotify, &mut tree),
            ["Created /c/b/f", "Written /c/b/f"]
        );
    }

    #[test]
    fn a_file_is_watched_without_its_neighbours() {
        let top = tempfile::tempdir().unwrap();
        let (watched, other) = (top.path().join("watched"), top.path().join("other"));
        fs::write(&watched, "old").unwrap();
        let mut inotify = Inotify::init().unwrap();
        let mut tree = Tree::new(inotify.watches(), &watched, RECURSIVE).unwrap();

        fs::write(&other, "new").unwrap();
        fs::rename(&other, &watched).unwrap();
        assert_eq!(changes(&mut inotify, &mut tree), ["Created /watched"]);
    }
}
