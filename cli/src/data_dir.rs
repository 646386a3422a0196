//! An appliance's data directory.

use std::{
    ffi::OsString,
    fs::{self, File, Permissions, TryLockError},
    io::Write,
    os::unix::fs::{PermissionsExt, chown},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use nix::unistd::User;

#[derive(Debug, Clone)]
pub struct DataDir(PathBuf);

impl DataDir {
    pub fn new(path: OsString) -> std::io::Result<Self> {
        std::path::absolute(path).map(Self)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn config(&self) -> PathBuf {
        self.0.join("bulkhead.toml")
    }

    pub fn client_env(&self) -> PathBuf {
        self.0.join("client.env")
    }

    pub fn ca(&self) -> PathBuf {
        self.0.join("ca.pem")
    }

    /// The public half of the recovery key.
    pub fn recovery_key(&self) -> PathBuf {
        self.0.join("recovery-key.pub")
    }

    /// Exists while a restore is unfinished.
    pub fn restoring(&self) -> PathBuf {
        self.0.join(".restoring")
    }

    pub fn run(&self) -> PathBuf {
        self.0.join("run")
    }

    pub fn postgres(&self) -> PathBuf {
        self.0.join("postgres")
    }

    pub fn server(&self) -> PathBuf {
        self.0.join("server")
    }

    pub fn store(&self) -> PathBuf {
        self.0.join("store")
    }

    /// The imported ones.
    pub fn templates(&self) -> PathBuf {
        self.0.join("templates")
    }

    pub fn node(&self) -> PathBuf {
        self.0.join("node")
    }

    /// A server has run on it, or is about to.
    pub fn has_server(&self) -> bool {
        fs::read_dir(self.server()).is_ok_and(|mut entries| entries.next().is_some())
    }

    /// Makes the directory if need be, and keeps other appliances out until the file is closed.
    pub fn lock(&self) -> Result<File> {
        let path = self.0.display();
        let dir = fs::create_dir_all(&self.0)
            .and_then(|()| File::open(&self.0))
            .with_context(|| format!("cannot use {path} as the data directory"))?;
        match dir.try_lock() {
            Ok(()) => Ok(dir),
            Err(TryLockError::WouldBlock) => {
                bail!(
                    "another appliance is running on {path}: stop it, or choose another --data-dir"
                )
            }
            Err(TryLockError::Error(error)) => Err(error).context(format!("cannot lock {path}")),
        }
    }

    /// Makes each role's directory, and gives it to the role's user.
    pub fn lay_out(&self, service: &User) -> Result<()> {
        ensure!(
            !self.restoring().exists(),
            "a restore into {} has not finished: run `bulkhead restore` again",
            self.0.display()
        );
        let service = (service.uid.as_raw(), service.gid.as_raw());
        self.lay_out_node()?;
        make_dir(&self.server(), service, 0o700)?;
        make_dir(&self.postgres(), service, 0o700)?;
        // The node writes here as root, and the server deletes through the group.
        make_dir(&self.store(), service, 0o2770)
    }

    /// All that a worker needs.
    pub fn lay_out_node(&self) -> Result<()> {
        make_dir(&self.run(), (0, 0), 0o755)?;
        make_dir(&self.node(), (0, 0), 0o700)
    }
}

pub fn make_dir(dir: &Path, (user, group): (u32, u32), mode: u32) -> Result<()> {
    fs::create_dir_all(dir)
        .and_then(|()| chown(dir, Some(user), Some(group)))
        .and_then(|()| fs::set_permissions(dir, Permissions::from_mode(mode)))
        .with_context(|| format!("cannot make {}", dir.display()))
}

/// Writes a file so that a crash leaves the old one or the new one.
pub fn replace_file(path: &Path, content: &[u8], mode: u32) -> Result<()> {
    let write = || {
        let dir = path.parent().unwrap_or(path);
        let mut file = tempfile::NamedTempFile::new_in(dir)?;
        file.write_all(content)?;
        file.as_file()
            .set_permissions(Permissions::from_mode(mode))?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        File::open(dir)?.sync_all()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
