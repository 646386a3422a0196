//! File operations. Each runs on a spare thread that has taken on the user's identity, so the
//! kernel decides what is allowed and a slow disk holds up nothing else.

mod download;
mod entry;
mod labels;
mod upload;
mod watch;
mod watchers;

use std::{
    fs::{self, File, OpenOptions, Permissions},
    io,
    os::unix::fs::{OpenOptionsExt, PermissionsExt, chown},
    path::{Path, PathBuf},
    sync::Arc,
};

use bulkhead_protocol::guest::{FileKind, FileOperation, Frame, Reply};
use nix::libc;
use tokio::task::spawn_blocking;

use self::upload::Upload;
pub use self::watchers::Watchers;
use crate::{
    account::{Account, Accounts},
    connection::Connection,
    failure::{Context, Result, invalid},
    kernel,
};

/// A path, and who acts on it.
#[derive(Debug)]
pub struct Subject {
    path: PathBuf,
    /// It was written with a slash at its end.
    names_directory: bool,
    user: Account,
    unchecked: bool,
    accounts: Accounts,
}

impl Subject {
    pub fn new(path: &str, user: Option<&str>, unchecked: bool) -> Result<Arc<Self>> {
        let accounts = Accounts::load();
        let user = accounts.find(user)?;
        Ok(Arc::new(Self {
            path: user.resolve(path)?,
            names_directory: path.ends_with('/'),
            user,
            unchecked,
            accounts,
        }))
    }

    async fn as_user<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let subject = self.clone();
        let done = spawn_blocking(move || {
            subject.user.impersonate(|| {
                if subject.unchecked {
                    kernel::override_file_permissions().context("take root's power over files")?;
                }
                work(&subject)
            })
        });
        done.await.at("work on", &self.path)?
    }
}

/// Carries out `operation`, and returns the frame that ends its answer.
pub async fn serve(
    subject: Arc<Subject>,
    operation: FileOperation,
    watchers: &Watchers,
    connection: &mut Connection,
) -> Result<Frame<Reply>> {
    match operation {
        FileOperation::Read => {
            return download::send(&subject, connection)
                .await
                .map(|()| Frame::End);
        }
        FileOperation::Stat => {
            let entry = subject
                .as_user(|it| entry::describe(&it.path, &it.accounts))
                .await?;
            return Ok(Frame::Message(Reply::Entry(entry)));
        }
        FileOperation::Write { .. } if subject.names_directory => {
            let path = subject.path.display();
            return Err(invalid(format!(
                "{path}/ names a directory: add the file's name"
            )));
        }
        FileOperation::Write {
            mode,
            bytes,
            labels,
        } => {
            let begin = move |it: &Subject| {
                let upload = Upload::begin(&it.path, mode, bytes)?;
                upload.label(&labels).map(|()| upload)
            };
            receive(&subject, subject.as_user(begin).await?, connection).await?;
        }
        FileOperation::SetAttributes { uid, gid, mode } => {
            subject
                .as_user(move |it| set_attributes(&it.path, uid, gid, mode))
                .await?;
        }
        FileOperation::List { after, limit } => {
            let list =
                move |it: &Subject| entry::list(&it.path, after.as_deref(), limit, &it.accounts);
            for entry in subject.as_user(list).await? {
                connection.reply(Reply::Entry(entry)).await?;
            }
        }
        FileOperation::Walk { depth, limit } => {
            let walk = move |it: &Subject| entry::walk(&it.path, depth, limit, &it.accounts);
            for entry in subject.as_user(walk).await? {
                connection.reply(Reply::Entry(entry)).await?;
            }
        }
        FileOperation::MakeDirectory => {
            subject
                .as_user(|it| fs::create_dir_all(&it.path).at("make", &it.path))
                .await?;
        }
        FileOperation::Move { to } => {
            subject
                .as_user(move |it| rename(&it.path, &it.user.resolve(&to)?))
                .await?;
        }
        FileOperation::Remove { recursive } => {
            subject
                .as_user(move |it| remove(&it.path, recursive))
                .await?;
        }
        FileOperation::Watch {
            recursive,
            entries,
            keep,
        } => {
            let options = watch::Options { recursive, entries };
            match keep {
                Some(id) => watchers.add(id, subject, options).await?,
                None => match watch::serve(&subject, options, connection).await? {},
            }
        }
    }
    Ok(Frame::Message(Reply::Done))
}

/// Refuses pipes and devices, which may never end.
fn open_regular(path: &Path) -> Result<File> {
    require_regular(&fs::metadata(path).at("read", path)?, path)?;
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    OpenOptions::new()
        .read(true)
        .custom_flags(flags)
        .open(path)
        .at("read", path)
}

fn require_regular(metadata: &fs::Metadata, path: &Path) -> Result<()> {
    match entry::kind(metadata) {
        FileKind::File => Ok(()),
        FileKind::Directory => Err(invalid(format!("{} is a directory", path.display()))),
        FileKind::Other => Err(invalid(format!("{} is not a regular file", path.display()))),
    }
}

async fn receive(
    subject: &Arc<Subject>,
    mut upload: Upload,
    connection: &mut Connection,
) -> Result<()> {
    loop {
        let (batch, last) = connection.batch().await?;
        let append = move |_: &Subject| {
            upload.append_all(&batch)?;
            if last {
                upload.commit()?;
            }
            Ok(upload)
        };
        upload = subject.as_user(append).await?;
        if last {
            return upload.restore_owner();
        }
    }
}

/// The mode comes last, since a change of owner clears its setuid bit.
fn set_attributes(
    path: &Path,
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
) -> Result<()> {
    chown(path, uid, gid).at("change the owner of", path)?;
    let permissions = mode.map(Permissions::from_mode);
    let changed = permissions.map_or(Ok(()), |permissions| fs::set_permissions(path, permissions));
    changed.at("set the mode of", path)
}

fn rename(from: &Path, to: &Path) -> Result<()> {
    let source = fs::symlink_metadata(from).at("move", from)?;
    make_parents(to)?;
    match fs::rename(from, to) {
        Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {
            if !source.is_file() {
                return Err(invalid(format!(
                    "{} is on another disk, where only a file can be moved: run `mv` instead",
                    to.display()
                )));
            }
            let mut copy = Upload::begin(to, Some(entry::mode(&source)), Some(source.len()))?;
            copy.append(open_regular(from)?)?;
            copy.commit()?;
            fs::remove_file(from).at("remove", from)
        }
        outcome => outcome.context(format_args!("move {} to {}", from.display(), to.display())),
    }
}

/// Returns the directory that holds `path`.
fn make_parents(path: &Path) -> Result<&Path> {
    let parent = path.parent().unwrap_or(path);
    match fs::create_dir_all(parent) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            Err(invalid(format!("{} is not a directory", parent.display())))
        }
        outcome => outcome.at("make", parent).map(|()| parent),
    }
}

fn remove(path: &Path, recursive: bool) -> Result<()> {
    // These could only fail, and only after everything in them was gone.
    if path.file_name().is_none() {
        return Err(invalid("a path to remove must not be / or end in `..`"));
    }
    match (
        fs::symlink_metadata(path).at("remove", path)?.is_dir(),
        recursive,
    ) {
        (false, _) => fs::remove_file(path),
        (true, false) => fs::remove_dir(path),
        (true, true) => fs::remove_dir_all(path),
    }
    .at("remove", path)
}
