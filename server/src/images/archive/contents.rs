//! The files of an archive, read where they lie. Nothing is written anywhere, so no path in it
//! means anything to the host.
//!
//! A compressed archive is decompressed anew up to each file, which spares a second copy.

use std::{
    collections::HashMap,
    io::{self, Read, Seek, SeekFrom},
    sync::{Arc, Weak},
};

use futures::TryStreamExt;
use tar::EntryType;
use tokio::runtime::Handle;

use super::Archive;
use crate::{
    Error, Result,
    images::{
        Chunks, MAX_BYTES, MAX_DOCUMENT_BYTES,
        blocking::{self, Reader},
        compression::{Compression, HEAD_BYTES, decompress},
        digest::Checked,
        quoted, too_large,
    },
};

const WHAT: &str = "the archive";
const MAX_ENTRIES: usize = 10_000;
const MAX_LINKS: usize = 8;
/// Of all headers together. `tar` holds a long name in memory, however long it is.
const MAX_HEADER_BYTES: u64 = 32 << 20;
const READ_BYTES: u64 = 64 * 1024;

enum Entry {
    File {
        offset: u64,
        size: u64,
    },
    /// `docker save` links a layer that is there twice.
    Link(String),
}

pub(super) struct Contents {
    archive: Arc<dyn Archive>,
    is_compressed: bool,
    entries: HashMap<String, Entry>,
}

impl Contents {
    pub async fn list(archive: Arc<dyn Archive>) -> Result<Self> {
        let wanted = Arc::new(());
        let is_wanted = Arc::downgrade(&wanted);
        let list = move || {
            let mut head = Vec::new();
            Plain::new(&archive)
                .take(HEAD_BYTES)
                .read_to_end(&mut head)?;
            let is_compressed = Compression::of(&head)? != Compression::None;
            let tar = match is_compressed {
                true => Tar::Compressed(inflated(&archive, is_wanted)?),
                false => Tar::Plain(Plain::new(&archive)),
            };
            let entries = entries(tar)?;
            Ok(Self {
                archive,
                is_compressed,
                entries,
            })
        };
        blocking::run(WHAT, list).await
    }

    pub fn size(&self, path: &str) -> Result<u64> {
        Ok(self.find(path)?.1)
    }

    pub async fn read(&self, path: &str) -> Result<Vec<u8>> {
        if self.size(path)? > MAX_DOCUMENT_BYTES as u64 {
            let (path, limit) = (quoted(path), MAX_DOCUMENT_BYTES >> 20);
            return Err(too_large(format!(
                "the archive's {path} has more than {limit} MiB"
            )));
        }
        self.stream(path)
            .await?
            .map_ok(Vec::from)
            .try_concat()
            .await
    }

    pub async fn stream(&self, path: &str) -> Result<Chunks> {
        let (offset, size) = self.find(path)?;
        if !self.is_compressed {
            return self.archive.read(offset, size).await;
        }
        let (archive, wanted) = (self.archive.clone(), Arc::new(()));
        let is_wanted = Arc::downgrade(&wanted);
        let chunks = blocking::produce(WHAT.into(), move |out| {
            let mut tar = inflated(&archive, is_wanted)?;
            skip(&mut tar, offset)?;
            out.copy(&mut tar.take(size))
        });
        Ok(Box::pin(chunks.inspect_ok(move |_| _ = &wanted)))
    }

    fn find(&self, path: &str) -> Result<(u64, u64)> {
        let mut entry = self.entries.get(&normal(path));
        for _ in 0..MAX_LINKS {
            match entry {
                Some(&Entry::File { offset, size }) => return Ok((offset, size)),
                Some(Entry::Link(target)) => entry = self.entries.get(target),
                None => break,
            }
        }
        Err(Error::invalid(format!(
            "the archive lacks {}; save the image again",
            quoted(path)
        )))
    }
}

fn entries(tar: Tar) -> io::Result<HashMap<String, Entry>> {
    let mut tar = tar::Archive::new(Headers {
        tar,
        position: 0,
        budget: MAX_HEADER_BYTES,
    });
    let mut entries = HashMap::new();
    for (count, entry) in tar.entries_with_seek()?.enumerate() {
        let entry = entry.map_err(|error| match error {
            _ if count == 0 && error.get_ref().is_none_or(|it| !it.is::<Error>()) => {
                io::Error::other(Error::invalid(
                    "the archive is not a tar file; make it with `docker save -o FILE IMAGE`",
                ))
            }
            error => error,
        })?;
        if count == MAX_ENTRIES {
            return Err(io::Error::other(too_large(format!(
                "an archive can have at most {MAX_ENTRIES} entries; make it with `docker save`, \
                 not `docker export`"
            ))));
        }
        let path = normal(&String::from_utf8_lossy(&entry.path_bytes()));
        let target = entry.link_name_bytes().unwrap_or_default();
        let target = String::from_utf8_lossy(&target);
        let found = match entry.header().entry_type() {
            EntryType::Regular => Entry::File {
                offset: entry.raw_file_position(),
                size: entry.size(),
            },
            EntryType::Symlink => Entry::Link(normal(&format!("{path}/../{target}"))),
            EntryType::Link => Entry::Link(normal(&target)),
            _ => continue,
        };
        entries.insert(path, found);
    }
    Ok(entries)
}

fn normal(path: &str) -> String {
    let mut parts = Vec::new();
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            _ => parts.push(part),
        }
    }
    parts.join("/")
}

/// It stops once `is_wanted` is gone, since skipping may take minutes.
fn inflated(archive: &Arc<dyn Archive>, is_wanted: Weak<()>) -> io::Result<Box<dyn Read>> {
    let whole = Handle::current().block_on(archive.read(0, archive.size()));
    let whole = whole.map_err(io::Error::other)?;
    let whole = whole.try_take_while(move |_| std::future::ready(Ok(is_wanted.strong_count() > 0)));
    let tar = decompress(Reader::new(Box::pin(whole)))?;
    Ok(Box::new(Checked::new(tar, None, MAX_BYTES)))
}

fn skip(tar: &mut impl Read, count: u64) -> io::Result<()> {
    match io::copy(&mut tar.take(count), &mut io::sink())? == count {
        true => Ok(()),
        false => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}

enum Tar {
    Plain(Plain),
    Compressed(Box<dyn Read>),
}

/// What `tar` reads of an archive. It seeks over the files' contents, and only forwards.
struct Headers {
    tar: Tar,
    position: u64,
    budget: u64,
}

impl Read for Headers {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = match &mut self.tar {
            Tar::Plain(tar) => tar.read(buffer)?,
            Tar::Compressed(tar) => tar.read(buffer)?,
        };
        self.position += count as u64;
        let left = self.budget.checked_sub(count as u64);
        self.budget = left.ok_or_else(|| {
            io::Error::other(too_large("the archive's headers are too long".into()))
        })?;
        Ok(count)
    }
}

impl Seek for Headers {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let SeekFrom::Current(ahead @ 0..) = to else {
            return Err(io::ErrorKind::Unsupported.into());
        };
        match &mut self.tar {
            Tar::Plain(tar) => tar.skip(ahead.unsigned_abs())?,
            Tar::Compressed(tar) => skip(tar, ahead.unsigned_abs())?,
        }
        self.position += ahead.unsigned_abs();
        Ok(self.position)
    }
}

/// Reads a little at a time, and nothing of what it skips.
struct Plain {
    archive: Arc<dyn Archive>,
    position: u64,
    /// What follows `position`.
    ahead: io::Cursor<Vec<u8>>,
}

impl Plain {
    fn new(archive: &Arc<dyn Archive>) -> Self {
        Self {
            archive: archive.clone(),
            position: 0,
            ahead: io::Cursor::default(),
        }
    }

    fn skip(&mut self, count: u64) -> io::Result<()> {
        if count > self.archive.size() - self.position {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.position += count;
        self.ahead.set_position(self.ahead.position() + count);
        Ok(())
    }
}

impl Read for Plain {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = READ_BYTES.min(self.archive.size() - self.position);
        if length > 0 && self.ahead.position() >= self.ahead.get_ref().len() as u64 {
            let more = Handle::current().block_on(async {
                let chunks = self.archive.read(self.position, length).await?;
                chunks.map_ok(Vec::from).try_concat().await
            });
            self.ahead = io::Cursor::new(more.map_err(io::Error::other)?);
        }
        let count = self.ahead.read(buffer)?;
        self.position += count as u64;
        Ok(count)
    }
}
