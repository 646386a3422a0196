//! What a build asks of its guest. The daemon needs nothing of the root disk, so it can replace all
//! of it.

use std::{
    fs,
    io::{self, Read},
    path::Path,
};

use bulkhead_protocol::guest::{ImageOperation, ImageSettings};
use bytes::{Buf, Bytes};
use tokio::{sync::mpsc, task::spawn_blocking};

use super::{KEPT_RUN, RUN, copy, tree, unpack, user};
use crate::{
    account::Accounts,
    boot,
    connection::Connection,
    failure::{Context, Result},
    trust, wake,
};

const FRAMES_AHEAD: usize = 8;

pub async fn serve(operation: ImageOperation, connection: &mut Connection) -> Result<()> {
    match operation {
        ImageOperation::Empty => blocking(empty).await,
        ImageOperation::Layer => receive(connection, |tar| unpack::layer(tar, "/".as_ref())).await,
        ImageOperation::Settle { authorities } => {
            boot::name_resolver()?;
            wake::set_host_name("sandbox")?;
            trust::prepare()?;
            trust::install(&authorities)
        }
        ImageOperation::AddUser { name } => blocking(move || user::add(&name)).await,
        ImageOperation::Copy(placement) => {
            receive(connection, move |tar| copy::copy(tar, &placement)).await
        }
        ImageOperation::Configure(settings) => blocking(move || configure(settings)).await,
    }
}

async fn blocking(work: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
    spawn_blocking(work).await.context("change the image")?
}

fn empty() -> Result<()> {
    let spared = [&unpack::KERNEL_DIRS[..], &["run", "lost+found"]].concat();
    for path in tree::children(Path::new("/"))? {
        if !spared.iter().any(|name| path.ends_with(name)) {
            tree::remove(&path)?;
        }
    }
    // The freed blocks are reused only once that is on the disk.
    nix::unistd::sync();
    Ok(())
}

fn configure(mut settings: ImageSettings) -> Result<()> {
    let accounts = Accounts::load();
    let user = match &settings.user {
        Some(user) => accounts.find_as_in_image(user)?,
        None => accounts.find(None)?,
    };
    if let Some(workdir) = &mut settings.workdir {
        let dir = super::resolve(workdir)?;
        tree::make_for(&dir, &user)?;
        *workdir = dir.canonicalize().at("find", &dir)?.display().to_string();
    }
    let path = Path::new(ImageSettings::PATH);
    let dir = path.with_file_name("");
    fs::create_dir_all(&dir).at("make", &dir)?;
    fs::write(path, settings.to_json()).at("write", path)?;
    tree::remove(KEPT_RUN.as_ref())?;
    tree::copy(RUN.as_ref(), KEPT_RUN.as_ref(), fs::Metadata::is_dir)
}

/// Hands the caller's data to `work`, on a thread of its own.
async fn receive(
    connection: &mut Connection,
    work: impl FnOnce(&mut Incoming) -> Result<()> + Send + 'static,
) -> Result<()> {
    let (sender, frames) = mpsc::channel(FRAMES_AHEAD);
    let worker = blocking(move || {
        let current = Bytes::new();
        let mut incoming = Incoming { frames, current };
        work(&mut incoming)?;
        // A tar may be padded.
        let rest = io::copy(&mut incoming, &mut io::sink());
        rest.context("read the archive").map(drop)
    });
    let forward = async move {
        while let Some(data) = connection.data().await? {
            if sender.send(data).await.is_err() {
                break;
            }
        }
        Ok(())
    };
    tokio::try_join!(biased; forward, worker).map(drop)
}

struct Incoming {
    frames: mpsc::Receiver<Bytes>,
    current: Bytes,
}

impl Read for Incoming {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current.is_empty() {
            match self.frames.blocking_recv() {
                Some(next) => self.current = next,
                None => return Ok(0),
            }
        }
        (&mut self.current).reader().read(buffer)
    }
}
