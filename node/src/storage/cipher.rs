//! The two ways from a LUKS file to a clear block device.
//!
//! ```text
//! dm-crypt:    file ─► loop ─► dm-crypt ──────────────────► btrfs
//! userspace:   file ─► qemu-storage-daemon ─► FUSE ─► loop ─► btrfs
//! ```

use std::{
    fs::File,
    io::Write,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Duration,
};

use async_trait::async_trait;
use bulkhead_protocol::Key;
use nix::mount::{MntFlags, umount2};
use serde_json::json;

use super::{loop_device, luks};
use crate::{
    error::{Context, Error, Result},
    host,
    system::{blocking, cgroup::Cgroup, files, process::Process, qmp::Qmp, retry},
};

/// A clear block device. Drop this only once the device is mounted or no longer needed.
#[derive(Debug)]
pub struct Unlocked {
    pub device: PathBuf,
    _loop: loop_device::Attached,
}

/// Holds names only, so it also serves for what an earlier node left unlocked.
#[async_trait]
pub trait Cipher: std::fmt::Debug + Send + Sync {
    async fn unlock(&self, file: &Path, key: &Key) -> Result<Unlocked>;

    /// Whether an unlocked device still passes reads and writes.
    fn is_alive(&self) -> bool;

    /// Returns as soon as it does not.
    async fn died(&self);

    /// Grows the file and the clear device together.
    async fn grow(&self, file: &Path, by_bytes: u64) -> Result<()>;

    /// Undoes as much of [`Cipher::unlock`] as has happened, which takes the key out of memory.
    async fn lock(&self) -> Result<()>;
}

#[derive(Debug)]
pub struct DmCrypt {
    pub mapping: String,
}

#[async_trait]
impl Cipher for DmCrypt {
    async fn unlock(&self, file: &Path, key: &Key) -> Result<Unlocked> {
        let (file, mapping, key) = (file.to_owned(), self.mapping.clone(), key.clone());
        blocking(move || {
            let attached = loop_device::attach(&file)?;
            Ok(Unlocked {
                device: luks::map(&attached.path, &mapping, &key)?,
                _loop: attached,
            })
        })
        .await
    }

    fn is_alive(&self) -> bool {
        true
    }

    async fn died(&self) {
        std::future::pending().await
    }

    async fn grow(&self, file: &Path, by_bytes: u64) -> Result<()> {
        let (file, mapping) = (file.to_owned(), self.mapping.clone());
        blocking(move || {
            files::set_length(&file, length(&file)? + by_bytes)?;
            loop_device::refresh_size(&file)?;
            luks::grow(&mapping)
        })
        .await
    }

    async fn lock(&self) -> Result<()> {
        let mapping = self.mapping.clone();
        blocking(move || luks::unmap(&mapping)).await
    }
}

#[derive(Debug)]
pub struct StorageDaemon {
    pub dir: PathBuf,
    pub cgroup: Cgroup,
}

impl StorageDaemon {
    const PROGRAM: &str = "qemu-storage-daemon";
    const MONITOR: &str = "monitor";
    /// Written once the export is there.
    const PID_FILE: &str = "pid";

    /// The file over which the daemon mounts the clear bytes.
    fn export(&self) -> PathBuf {
        self.dir.join("clear")
    }

    fn log(&self) -> PathBuf {
        self.dir.join("log")
    }

    fn command(&self, file: &Path, key: &Key) -> Result<Command> {
        let (passphrase, mut writer) = std::io::pipe().to("make a pipe")?;
        writer
            .write_all(&luks::passphrase(key))
            .to("pass a key on")?;
        let disk = json!({
            "driver": "luks",
            "node-name": "clear",
            "key-secret": "passphrase",
            "file": { "driver": "file", "filename": file.to_string_lossy() },
        });
        let mut command = Command::new(host::require_program(Self::PROGRAM)?);
        command
            .current_dir(&self.dir)
            .args(["--object", "secret,id=passphrase,file=/dev/stdin"])
            .args(["--blockdev", &disk.to_string()])
            .arg("--export")
            .arg(format!(
                "fuse,id=export,node-name=clear,writable=on,allow-other=off,mountpoint={}",
                self.export().display()
            ))
            .args([
                "--chardev",
                &format!(
                    "socket,id=monitor,path={},server=on,wait=off",
                    Self::MONITOR
                ),
            ])
            .args(["--monitor", "chardev=monitor"])
            .args(["--pidfile", Self::PID_FILE])
            .stdin(passphrase)
            .stdout(Stdio::null())
            .stderr(File::create(self.log()).on("make", &self.log())?);
        Ok(command)
    }
}

#[async_trait]
impl Cipher for StorageDaemon {
    async fn unlock(&self, file: &Path, key: &Key) -> Result<Unlocked> {
        files::ensure_dir(&self.dir)?;
        files::open_writable(&self.export())?;
        let pid_file = self.dir.join(Self::PID_FILE);
        files::remove_file(&pid_file)?;
        self.cgroup.create()?;
        let (command, cgroup) = (self.command(file, key)?, self.cgroup.clone());
        let daemon = blocking(move || Process::spawn(command, &cgroup, || Ok(()))).await?;
        // Asking the monitor instead would now and then hang or crash a daemon that is starting.
        if let Err(error) = daemon.wait_for_file(&pid_file).await {
            daemon.kill().await?;
            let message = format!("{}: {}", error.for_log(), files::tail(&self.log()));
            return Err(Error::Program {
                program: Self::PROGRAM.into(),
                message,
            });
        }
        tokio::spawn(async move { daemon.exited().await });

        let export = self.export();
        let attached = blocking(move || {
            // Until it is asked, the kernel takes a new FUSE file for empty.
            length(&export)?;
            loop_device::attach(&export)
        })
        .await?;
        Ok(Unlocked {
            device: attached.path.clone(),
            _loop: attached,
        })
    }

    fn is_alive(&self) -> bool {
        self.cgroup.is_populated()
    }

    async fn died(&self) {
        if let Some(daemon) = self.cgroup.process() {
            daemon.exited().await;
        }
    }

    async fn grow(&self, _file: &Path, by_bytes: u64) -> Result<()> {
        let daemon = self.cgroup.process().ok_or(Error::ContainerClosing)?;
        let export = self.export();
        let size = length(&export)? + by_bytes;
        Qmp::negotiate(daemon.connect(&self.dir, Self::MONITOR).await?)
            .await?
            .execute(
                "block_resize",
                json!({ "node-name": "clear", "size": size }),
            )
            .await?;
        // The kernel caches a FUSE file's size for a second.
        retry(Duration::from_secs(10), || {
            (length(&export)? >= size)
                .then_some(())
                .ok_or(std::io::ErrorKind::TimedOut)
                .on("grow", &export)
        })
        .await?;
        blocking(move || loop_device::refresh_size(&export)).await
    }

    async fn lock(&self) -> Result<()> {
        // The daemon buffers nothing, and the filesystem above it has flushed.
        self.cgroup.destroy().await?;
        // If this fails for any reason but that nothing is mounted, so does the removal.
        let _ = umount2(&self.export(), MntFlags::MNT_DETACH);
        files::remove_tree(&self.dir)
    }
}

fn length(file: &Path) -> Result<u64> {
    Ok(file.metadata().on("measure", file)?.len())
}
