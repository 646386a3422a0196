//! `bulkhead restore`.
//!
//! ```text
//! read it all, writing nothing ─► make DIR/.restoring ─► unpack ─► remove DIR/.restoring
//! ```
//!
//! No appliance starts while `.restoring` exists, so after an interruption the next restore can
//! begin afresh. The rows stay in files until the server's first start, which suits a private and
//! an outside database alike.

use std::{
    fs::{self, File, Permissions},
    io::{
        self,
        ErrorKind::{NotFound, ResourceBusy},
        Read,
    },
    os::unix::fs::{OpenOptionsExt, PermissionsExt, chown, fchown},
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use nix::{
    sys::stat::{Mode, umask},
    unistd::{User, syncfs},
};
use serde_json::json;

use super::{
    age::RecoveryKey,
    archive::{self, Owner, TLS_CERTIFICATE, TLS_KEY},
    create::warn_of_gaps,
};
use crate::{
    config::{ConfigFile, read_small_file_or_stdin},
    data_dir::DataDir,
    developer::output::{Format, printable},
    host::{require_room, service_user},
};

const BLOCK_BYTES: u64 = 4096;
/// The root of a filesystem has this.
const LOST_AND_FOUND: &str = "lost+found";
/// Where a restore puts files.
const RESTORED: [&str; 7] = [
    "bulkhead.toml",
    "ca.pem",
    "node",
    "recovery-key.pub",
    "server",
    "store",
    "tls",
];

#[derive(Debug, clap::Args)]
pub struct Restore {
    /// What `bulkhead backup` wrote
    file: PathBuf,
    /// A file with the recovery key; `-` is standard input
    #[arg(long, value_name = "PATH")]
    recovery_key_file: PathBuf,
    /// Only check that the backup is whole and that the key opens it
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    format: Format,
}

impl Restore {
    pub fn run(self, dir: &DataDir) -> Result<()> {
        let key = self.key().context("cannot use --recovery-key-file")?;
        let file = self.file.display();
        self.restore(&key, dir)
            .with_context(|| format!("cannot restore {file}"))
    }

    fn key(&self) -> Result<RecoveryKey> {
        let file = read_small_file_or_stdin(&self.recovery_key_file)?;
        let key = RecoveryKey::parse(file.into())?;
        key.public_half().map(|_| key)
    }

    fn restore(&self, key: &RecoveryKey, dir: &DataDir) -> Result<()> {
        if !self.check {
            require_empty(dir)?;
        }
        let mut bytes = 0;
        let measure = |_: &str, _, content: &mut dyn Read| {
            bytes += io::copy(content, &mut io::sink())?.next_multiple_of(BLOCK_BYTES);
            Ok(())
        };
        let (header, summary) = key.decrypt(&self.file, |plain| archive::read(plain, measure))?;
        if !self.check {
            // The rows are written twice: to the tables and to PostgreSQL's log.
            let database_bytes = header.plan.database_bytes.saturating_mul(2);
            require_room(&dir.store(), database_bytes.saturating_add(bytes))?;
            require_room(dir.path(), database_bytes)?;
            self.fill(key, dir)?;
        }

        warn_of_gaps(&summary);
        let report = json!({ "backup": header, "summary": summary });
        let (id, made_at) = (&header.plan.id, &report["backup"]["created_at"]);
        let backup = printable(&format!("{id} of {}", made_at.as_str().unwrap_or_default()));
        let text = match self.check {
            true => format!("Backup {backup} is whole, and this key opens it."),
            false => format!("Restored backup {backup}. Now start the appliance."),
        };
        self.format.either(&report, &text)
    }

    fn fill(&self, key: &RecoveryKey, dir: &DataDir) -> Result<()> {
        umask(Mode::S_IWGRP | Mode::S_IWOTH);
        let (service, lock) = (service_user()?, dir.lock()?);
        require_empty(dir)?;
        clear(dir)?;
        dir.lay_out(&service)?;
        File::create(dir.restoring())?;
        lock.sync_all()?;

        let write = |path: &str, owner, content: &mut dyn Read| {
            let path = dir.path().join(path);
            let written = create(&path, owner, &service);
            let written = written.and_then(|mut file| io::copy(content, &mut file).map(drop));
            written.with_context(|| format!("cannot write {}", path.display()))
        };
        if let Err(error) = key.decrypt(&self.file, |plain| archive::read(plain, write)) {
            return clear(dir).and(Err(error));
        }
        if dir.ca().exists() {
            fs::set_permissions(dir.ca(), Permissions::from_mode(0o644))?;
        }
        // The store may be a filesystem of its own.
        syncfs(File::open(dir.store())?)?;
        syncfs(&lock)?;
        fs::remove_file(dir.restoring())?;
        lock.sync_all()?;
        fit_configuration(dir)
    }
}

/// Directories without files do not count, nor does what an interrupted restore has left.
pub fn require_empty(dir: &DataDir) -> Result<()> {
    let was_interrupted = dir.restoring().exists();
    for entry in entries(dir.path())? {
        let is_ours = entry == dir.restoring() || RESTORED.iter().any(|name| entry.ends_with(name));
        ensure!(
            (was_interrupted && is_ours) || !has_files(&entry)?,
            "{} is not empty: stop the appliance and move it away, or choose another --data-dir",
            dir.path().display()
        );
    }
    Ok(())
}

fn has_files(path: &Path) -> Result<bool> {
    if !path.symlink_metadata()?.is_dir() {
        return Ok(true);
    }
    (entries(path)?.iter()).try_fold(false, |found, entry| Ok(found || has_files(entry)?))
}

/// Makes a file and its missing directories, as their owner would have.
fn create(path: &Path, owner: Owner, service: &User) -> io::Result<File> {
    let service = (service.uid.as_raw(), service.gid.as_raw());
    let ((user, group), dir_mode, mode) = match owner {
        Owner::Root => ((0, 0), 0o700, 0o600),
        Owner::Server => (service, 0o700, 0o600),
        Owner::Store => (service, 0o2770, 0o660),
    };
    let missing = path.ancestors().skip(1).take_while(|dir| !dir.exists());
    for dir in Vec::from_iter(missing).into_iter().rev() {
        fs::create_dir(dir)?;
        chown(dir, Some(user), Some(group))?;
        fs::set_permissions(dir, Permissions::from_mode(dir_mode))?;
    }
    let mut options = File::options();
    let file = options.write(true).create_new(true).mode(mode).open(path)?;
    fchown(&file, Some(user), Some(group))?;
    Ok(file)
}

/// Puts the site's certificate where the configuration looks for it, if that is in the data
/// directory, and says what else the configuration needs of this host.
fn fit_configuration(dir: &DataDir) -> Result<()> {
    let config = match (ConfigFile { path: None }).load(dir) {
        Ok(config) => config,
        Err(error) => {
            eprintln!("warning: {error:#}");
            return Ok(());
        }
    };
    let tls = config.tls.into_iter();
    for (kept, wanted) in
        tls.flat_map(|tls| [(TLS_CERTIFICATE, tls.certificate), (TLS_KEY, tls.key)])
    {
        let kept = dir.path().join(kept);
        let is_inside = wanted.starts_with(dir.path())
            && wanted.components().all(|part| part != Component::ParentDir);
        match wanted.parent() {
            _ if wanted.exists() => {}
            Some(parent) if is_inside => {
                fs::create_dir_all(parent)?;
                fs::copy(kept, wanted)?;
            }
            _ => eprintln!("Copy {} to {}.", kept.display(), wanted.display()),
        }
    }
    if let Some(holder) = config.appliance_key {
        let holder = holder.describe();
        eprintln!("The appliance key is held by {holder}: give this host its credential.");
    }
    if config.database_url.is_some() {
        let config = dir.config();
        eprintln!(
            "The database_url in {} must name an empty database.",
            config.display()
        );
    }
    Ok(())
}

/// Undoes an unfinished restore, if there is one.
fn clear(dir: &DataDir) -> Result<()> {
    if dir.restoring().exists() {
        for name in RESTORED {
            remove(&dir.path().join(name))?;
        }
        fs::remove_file(dir.restoring())?;
    }
    Ok(())
}

/// A mount point is emptied, and stays.
fn remove(path: &Path) -> Result<()> {
    let removed = if path.is_dir() && !path.is_symlink() {
        entries(path)?.iter().try_for_each(|entry| remove(entry))?;
        fs::remove_dir(path)
    } else {
        fs::remove_file(path)
    };
    match removed {
        Err(error) if matches!(error.kind(), NotFound | ResourceBusy) => Ok(()),
        removed => removed.with_context(|| format!("cannot remove {}", path.display())),
    }
}

fn entries(dir: &Path) -> Result<Vec<PathBuf>> {
    let entries = match fs::read_dir(dir) {
        Err(error) if error.kind() == NotFound => return Ok(Vec::new()),
        entries => entries.with_context(|| format!("cannot list {}", dir.display()))?,
    };
    let paths = entries.map(|entry| Ok(entry?.path()));
    let mut paths = paths.collect::<Result<Vec<_>>>()?;
    paths.retain(|path| !path.ends_with(LOST_AND_FOUND));
    Ok(paths)
}
