//! The system-wide templates that the operator has built: disks in clear, each named `NAME@BUILD`.

use std::{
    fs,
    io::{self, ErrorKind, SeekFrom},
    path::{Path, PathBuf},
};

use bulkhead_protocol::{BuildId, node::DiskRun};
use tokio::{
    fs::File,
    io::{AsyncBufRead, AsyncReadExt, AsyncSeekExt, AsyncWriteExt, copy_buf},
    sync::Mutex,
};

use crate::{
    error::{Context, Error, Result},
    host,
    system::{blocking, files},
};

const UNFINISHED: &str = "unfinished";

#[derive(Debug)]
pub struct Built {
    dir: PathBuf,
    changing: Mutex<()>,
}

#[derive(Debug)]
pub struct Disk {
    pub name: String,
    pub build: BuildId,
    pub path: PathBuf,
}

impl Built {
    pub fn open(dir: PathBuf) -> Result<Self> {
        files::ensure_dir(&dir)?;
        files::remove_file(&dir.join(UNFINISHED))?;
        let changing = Mutex::default();
        Ok(Self { dir, changing })
    }

    pub fn disks(&self) -> Vec<Disk> {
        let disk = |path: PathBuf| {
            let (name, build) = path.file_name()?.to_str()?.split_once('@')?;
            let (name, build) = (name.to_owned(), build.parse().ok()?);
            Some(Disk { name, build, path })
        };
        host::list(&self.dir).into_iter().filter_map(disk).collect()
    }

    /// The earlier build of that name is in use until this one is whole. `full` ends the attempt.
    pub async fn install(
        &self,
        name: &str,
        build: BuildId,
        disk: impl AsyncBufRead + Unpin,
        full: impl Future<Output = ()>,
    ) -> Result<()> {
        let is_allowed = |it: char| it.is_ascii_alphanumeric() || "-_.:".contains(it);
        if !name.chars().all(is_allowed) {
            return Err(Error::UnknownTemplate(name.to_owned()));
        }
        let _turn = self.changing.lock().await;
        let path = self.dir.join(format!("{name}@{build}"));
        match self.disks().iter().find(|it| it.build == build) {
            _ if path.exists() => {}
            Some(twin) => fs::hard_link(&twin.path, &path).on("link", &path)?,
            None => {
                let unfinished = self.dir.join(UNFINISHED);
                let fetched = tokio::select! {
                    biased;
                    () = full => Err(Error::OutOfDisk),
                    fetched = receive(disk, &unfinished, &path) => fetched,
                };
                fetched.and(files::remove_file(&unfinished))?;
            }
        }
        self.remove_but(name, Some(build))
    }

    pub async fn remove(&self, name: &str) -> Result<()> {
        let _turn = self.changing.lock().await;
        self.remove_but(name, None)
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    fn remove_but(&self, name: &str, kept: Option<BuildId>) -> Result<()> {
        let mut disks = self.disks();
        disks.retain(|it| it.name == name && Some(it.build) != kept);
        disks.iter().try_for_each(|it| files::remove_file(&it.path))
    }
}

async fn receive(disk: impl AsyncBufRead + Unpin, unfinished: &Path, path: &Path) -> Result<()> {
    // An attempt that was given up may still be writing to the old file.
    files::remove_file(unfinished)?;
    let file = files::open_writable(unfinished)?.into();
    write_runs(disk, file).await.on("receive", unfinished)?;
    let (unfinished, path) = (unfinished.to_owned(), path.to_owned());
    blocking(move || files::publish(&unfinished, &path)).await
}

async fn write_runs(mut disk: impl AsyncBufRead + Unpin, mut file: File) -> io::Result<()> {
    loop {
        let mut head = [0; _];
        disk.read_exact(&mut head).await?;
        let DiskRun { offset, length } = DiskRun::from_bytes(head);
        if length == 0 {
            file.flush().await?;
            return file.set_len(offset).await;
        }
        file.seek(SeekFrom::Start(offset)).await?;
        if copy_buf(&mut (&mut disk).take(length), &mut file).await? < length {
            return Err(ErrorKind::UnexpectedEof.into());
        }
    }
}
