//! Replaces a file all at once, or not at all.
//!
//! The new contents go to a file without a name, so not even a crash leaves half an upload behind.

use std::{
    collections::BTreeMap,
    fs::{self, File, Metadata, OpenOptions, Permissions},
    io::{self, IoSlice, Read, Write},
    os::{
        fd::AsRawFd,
        unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown},
    },
    path::{Path, PathBuf},
};

use bulkhead_protocol::{
    guest::{Failure, FailureKind},
    random_bytes,
};
use bytes::Bytes;
use nix::{
    errno::Errno,
    fcntl::{AT_FDCWD, AtFlags},
    libc,
    sys::statvfs::fstatvfs,
    unistd::{AccessFlags, faccessat, linkat},
};

use super::{entry, make_parents, require_regular};
use crate::failure::{Context, Result, invalid};

/// Begins the name that an upload has just before it takes its own.
pub const STAGING_PREFIX: &str = ".bulkhead-upload-";
const DEFAULT_MODE: u32 = 0o644;
/// The kernel's own limit.
const MAX_LINKS: usize = 40;

#[derive(Debug)]
pub struct Upload {
    file: File,
    target: PathBuf,
    staging: PathBuf,
    /// Whether the file is at `staging` now.
    staged: bool,
    mode: u32,
    replaced: Option<Metadata>,
}

impl Upload {
    pub fn begin(path: &Path, mode: Option<u32>, bytes: Option<u64>) -> Result<Self> {
        if mode.is_some_and(|mode| mode > 0o7777) {
            return Err(invalid("a file's mode is at most 7777"));
        }
        let target = follow_links(path).at("write", path)?;
        let directory = make_parents(&target)?;
        let replaced = match fs::metadata(&target) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            found => Some(found.at("write", path)?),
        };
        if let Some(replaced) = &replaced {
            require_regular(replaced, path)?;
            // Renaming over a file would ignore its own permissions.
            faccessat(AT_FDCWD, &target, AccessFlags::W_OK, AtFlags::AT_EACCESS)
                .at("write", path)?;
        }
        let unique = u64::from_ne_bytes(random_bytes());
        let staging = directory.join(format!("{STAGING_PREFIX}{unique:016x}"));
        let (file, staged) = create(directory, &staging).at("write", path)?;
        let upload = Self {
            file,
            target,
            staging,
            staged,
            mode: mode
                .or(replaced.as_ref().map(entry::mode))
                .unwrap_or(DEFAULT_MODE),
            replaced,
        };
        bytes.map_or(Ok(()), |bytes| upload.check_room(bytes))?;
        Ok(upload)
    }

    pub fn label(&self, labels: &BTreeMap<String, String>) -> Result<()> {
        super::labels::set(&self.file, labels)
    }

    pub fn append(&mut self, mut data: impl Read) -> Result<()> {
        io::copy(&mut data, &mut self.file)
            .at("write", &self.target)
            .map(drop)
    }

    pub fn append_all(&mut self, pieces: &[Bytes]) -> Result<()> {
        let filled = pieces.iter().filter(|piece| !piece.is_empty());
        let mut slices = Vec::from_iter(filled.map(|piece| IoSlice::new(piece)));
        let mut rest = &mut slices[..];
        while !rest.is_empty() {
            let written = match self.file.write_vectored(rest) {
                Ok(0) => Err(io::ErrorKind::WriteZero.into()),
                written => written,
            };
            IoSlice::advance_slices(&mut rest, written.at("write", &self.target)?);
        }
        Ok(())
    }

    pub fn commit(&mut self) -> Result<()> {
        let mode = Permissions::from_mode(self.mode);
        self.file
            .set_permissions(mode)
            .at("set the mode of", &self.target)?;
        if !self.staged {
            let unnamed = PathBuf::from(format!("/proc/self/fd/{}", self.file.as_raw_fd()));
            linkat(
                AT_FDCWD,
                &unnamed,
                AT_FDCWD,
                &self.staging,
                AtFlags::AT_SYMLINK_FOLLOW,
            )
            .at("write", &self.target)?;
            self.staged = true;
        }
        fs::rename(&self.staging, &self.target).at("write", &self.target)?;
        self.staged = false;
        Ok(())
    }

    /// Gives the file to the owner of the one that it replaced, which only root may do.
    pub fn restore_owner(self) -> Result<()> {
        let owner = |metadata: &Metadata| (metadata.uid(), metadata.gid());
        let present = owner(&self.file.metadata().at("write", &self.target)?);
        match self.replaced.as_ref().map(owner) {
            Some((uid, gid)) if (uid, gid) != present => {
                fchown(&self.file, Some(uid), Some(gid)).at("keep the owner of", &self.target)
            }
            _ => Ok(()),
        }
    }

    fn check_room(&self, bytes: u64) -> Result<()> {
        let disk = fstatvfs(&self.file).at("write", &self.target)?;
        let free = disk.blocks_available().saturating_mul(disk.fragment_size());
        // Some filesystems do not tell their size.
        if disk.blocks() > 0 && bytes > free {
            let path = self.target.display();
            return Err(Failure::new(
                FailureKind::DiskFull,
                format!(
                    "cannot write {path}: it needs {bytes} bytes, and the disk has {free} free"
                ),
            ));
        }
        Ok(())
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if self.staged {
            let _ = fs::remove_file(&self.staging);
        }
    }
}

/// Opens a file without a name or, where the filesystem has none such, `staging`. Says which.
fn create(directory: &Path, staging: &Path) -> io::Result<(File, bool)> {
    let mut options = OpenOptions::new();
    options.write(true).mode(0o600);
    match options
        .clone()
        .custom_flags(libc::O_TMPFILE)
        .open(directory)
    {
        Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
            Ok((options.create_new(true).open(staging)?, true))
        }
        unnamed => Ok((unnamed?, false)),
    }
}

/// Where a write to `path` lands, which need not exist yet.
fn follow_links(path: &Path) -> nix::Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..MAX_LINKS {
        let Ok(target) = fs::read_link(&path) else {
            return Ok(path);
        };
        path.pop();
        path.push(target);
    }
    Err(Errno::ELOOP)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn write(path: &Path, mode: Option<u32>, text: &str) -> Upload {
        let mut upload = Upload::begin(path, mode, None).unwrap();
        upload.append(text.as_bytes()).unwrap();
        upload
    }

    #[test]
    fn an_abandoned_upload_leaves_only_the_old_file() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("file");
        write(&path, None, "old").commit().unwrap();
        drop(write(&path, None, "new"));
        assert_eq!(fs::read_to_string(&path).unwrap(), "old");
        assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
    }

    #[test]
    fn a_write_goes_through_a_link_and_keeps_the_mode() {
        let directory = tempfile::tempdir().unwrap();
        let (link, target) = (directory.path().join("link"), directory.path().join("a/b"));
        symlink("a/b", &link).unwrap();
        write(&link, Some(0o750), "old").commit().unwrap();
        write(&link, None, "new").commit().unwrap();
        assert!(link.is_symlink());
        assert_eq!(fs::read_to_string(&target).unwrap(), "new");
        assert_eq!(entry::mode(&target.metadata().unwrap()), 0o750);
    }

    #[test]
    fn what_cannot_work_is_refused_at_once() {
        let directory = tempfile::tempdir().unwrap();
        let refusal = |name, bytes| {
            Upload::begin(&directory.path().join(name), None, bytes)
                .unwrap_err()
                .kind
        };
        symlink("loop", directory.path().join("loop")).unwrap();
        assert_eq!(refusal("loop", None), FailureKind::Invalid);
        assert_eq!(refusal(".", None), FailureKind::Invalid);
        assert_eq!(refusal("huge", Some(u64::MAX)), FailureKind::DiskFull);
    }
}
