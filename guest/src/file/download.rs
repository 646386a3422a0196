//! Sending a file. The bulk of a large one goes from the page cache to the socket without a copy.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
    sync::Arc,
};

use bulkhead_protocol::guest::{FileEntry, FileKind, Frame, MAX_DATA_BYTES, Reply};
use nix::fcntl::{FcntlArg, fcntl};

use super::{Subject, entry, open_regular};
use crate::{
    connection::Connection,
    failure::{Context, Result},
    kernel,
};

const PIPE_BYTES: i32 = 1 << 20;

pub async fn send(subject: &Arc<Subject>, connection: &mut Connection) -> Result<()> {
    let (entry, mut file, mut piece) = subject.as_user(begin).await?;
    let bytes = entry.bytes;
    connection.reply(Reply::Entry(entry)).await?;
    if bytes > piece.len() as u64 {
        let rest = bytes - piece.len() as u64;
        connection.queue(Frame::Data(piece.into())).await?;
        return splice(subject, file, rest, connection).await;
    }
    // Files in /proc claim to be empty, and cannot be spliced.
    while bytes == 0 && piece.len() == MAX_DATA_BYTES {
        connection.queue(Frame::Data(piece.into())).await?;
        let read = move |it: &Subject| Ok((read_piece(&mut file, &it.path)?, file));
        (piece, file) = subject.as_user(read).await?;
    }
    connection.queue(Frame::Data(piece.into())).await
}

fn begin(subject: &Subject) -> Result<(FileEntry, File, Vec<u8>)> {
    let path = &subject.path;
    let mut entry = entry::describe(path, &subject.accounts)?;
    let mut file = open_regular(path)?;
    entry.kind = FileKind::File;
    entry.bytes = file.metadata().at("read", path)?.len();
    let piece = read_piece(&mut file, path)?;
    if piece.len() < MAX_DATA_BYTES {
        entry.bytes = piece.len() as u64;
    } else if entry.bytes > 0 {
        entry.bytes = entry.bytes.max(piece.len() as u64);
    }
    Ok((entry, file, piece))
}

/// Only the last is short.
fn read_piece(file: &mut File, path: &Path) -> Result<Vec<u8>> {
    let mut piece = Vec::with_capacity(MAX_DATA_BYTES);
    let read = file.take(MAX_DATA_BYTES as u64).read_to_end(&mut piece);
    read.at("read", path).map(|_| piece)
}

/// Sends no more than `left`, so a growing file ends where it ended at first.
async fn splice(
    subject: &Arc<Subject>,
    file: File,
    mut left: u64,
    connection: &mut Connection,
) -> Result<()> {
    let (outlet, inlet) = io::pipe().context("make a pipe")?;
    fcntl(&inlet, FcntlArg::F_SETPIPE_SZ(PIPE_BYTES)).context("widen a pipe")?;
    let ends = Arc::new((file, inlet));
    while left > 0 {
        let (ends, most) = (ends.clone(), usize::try_from(left).unwrap_or(usize::MAX));
        let fill = move |it: &Subject| kernel::splice(&ends.0, &ends.1, most).at("read", &it.path);
        let filled = subject.as_user(fill).await?;
        if filled == 0 {
            break;
        }
        connection.drain(&outlet, filled).await?;
        left -= filled as u64;
    }
    Ok(())
}
