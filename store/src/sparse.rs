//! Reading and writing a sparse local file by pages. Everything here blocks.

use std::{collections::VecDeque, fs::File, io, os::unix::fs::FileExt};

use nix::{
    errno::Errno,
    fcntl::{FallocateFlags, fallocate},
    unistd::{Whence, lseek},
};

use crate::{
    CHUNK_PAGES, PAGE_BYTES,
    extents::{self, Pages, position},
};

const PAGE: usize = PAGE_BYTES as usize;
static ZEROS: [u8; PAGE] = [0; PAGE];

#[derive(Debug)]
pub struct SparseFile {
    file: File,
    pub bytes: u64,
}

/// The contents of one chunk.
#[derive(Default)]
pub struct Batch {
    /// Which of the file's pages `data` holds, in order.
    pub runs: Vec<Pages>,
    pub data: Vec<u8>,
    pub pages: u32,
    pub read_bytes: u64,
}

impl SparseFile {
    pub fn open(file: File) -> io::Result<Self> {
        let bytes = file.metadata()?.len();
        if bytes >= position(u32::MAX) {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        Ok(Self { file, bytes })
    }

    pub fn resized(file: File, bytes: u64) -> io::Result<Self> {
        file.set_len(bytes)?;
        Ok(Self { file, bytes })
    }

    pub fn pages(&self) -> Pages {
        extents::touched(0..self.bytes)
    }

    /// The parts of `ranges` that are worth reading: those inside the file, less its large holes.
    pub fn data_within(&self, ranges: &[Pages]) -> io::Result<VecDeque<Pages>> {
        let mut found = Vec::new();
        for range in ranges {
            let mut rest = range.start..range.end.min(self.pages().end);
            // Finding the next hole can cost more than reading a short range does.
            while rest.len() > CHUNK_PAGES as usize {
                let data = self.next_data(rest.start)?;
                found.push(data.start..data.end.min(rest.end));
                rest.start = data.end;
            }
            found.push(rest);
        }
        Ok(extents::merged(found).into())
    }

    /// The first run of data from `page` on, or an empty range at the file's end.
    fn next_data(&self, page: u32) -> io::Result<Pages> {
        let from = position(page).cast_signed();
        match lseek(&self.file, from, Whence::SeekData) {
            Ok(start) => {
                let end = lseek(&self.file, start, Whence::SeekHole)?;
                Ok(extents::touched(start.cast_unsigned()..end.cast_unsigned()))
            }
            Err(Errno::ENXIO) => Ok(self.pages().end..self.pages().end),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Takes pages off the front of `queue` until a chunk is full, skipping those that are zeros
    /// or not wanted.
    pub fn read_batch(
        &self,
        queue: &mut VecDeque<Pages>,
        mut is_wanted: impl FnMut(u32, &[u8]) -> bool,
    ) -> io::Result<Batch> {
        let mut batch = Batch::default();
        let mut buffer = vec![0; CHUNK_PAGES as usize * PAGE];
        while batch.pages < CHUNK_PAGES
            && let Some(run) = queue.pop_front()
        {
            let end = run.end.min(run.start.saturating_add(CHUNK_PAGES));
            let buffer = &mut buffer[..(run.start..end).len() * PAGE];
            let (inside, past_end) = buffer.split_at_mut(self.bytes_in(&(run.start..end)));
            self.file.read_exact_at(inside, position(run.start))?;
            past_end.fill(0);
            batch.read_bytes += inside.len() as u64;

            let mut next = run.start;
            for page in buffer.chunks_exact(PAGE) {
                if batch.pages == CHUNK_PAGES {
                    break;
                }
                if page != ZEROS && is_wanted(next, page) {
                    batch.push(next, page);
                }
                next += 1;
            }
            if next < run.end {
                queue.push_front(next..run.end);
            }
        }
        Ok(batch)
    }

    /// Writes `pages` from the start of `data`.
    pub fn write(&self, pages: &Pages, data: &[u8]) -> io::Result<()> {
        let data = &data[..self.bytes_in(pages)];
        self.file.write_all_at(data, position(pages.start))
    }

    pub fn punch(&self, pages: &Pages) -> io::Result<()> {
        let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        let start = position(pages.start).cast_signed();
        let end = position(pages.end).cast_signed();
        Ok(fallocate(&self.file, flags, start, end - start)?)
    }

    /// How many bytes of these pages lie before the file's end.
    fn bytes_in(&self, pages: &Pages) -> usize {
        let available = self.bytes.saturating_sub(position(pages.start));
        (pages.len() * PAGE).min(usize::try_from(available).unwrap_or(usize::MAX))
    }
}

impl Batch {
    fn push(&mut self, page: u32, data: &[u8]) {
        match self.runs.last_mut() {
            Some(run) if run.end == page => run.end += 1,
            _ => self.runs.push(page..page + 1),
        }
        self.data.extend_from_slice(data);
        self.pages += 1;
    }
}
