//! Pages that a snapshot has twice: a file that was just written is on the guest's disk, and in
//! its page cache too. The memory refers to the disk's copy.

use std::collections::HashMap;

use crate::{extents::Extent, manifest::Chunk, seal::Hash};

/// Bounds an upload's memory. Later pages are stored twice.
const MAX_PAGES: usize = 128 * 1024;

/// The pages that one snapshot has stored for its disk, by their fingerprints.
#[derive(Debug, Default)]
pub struct Twins {
    pub(crate) chunks: Vec<Chunk>,
    /// An index into `chunks`, and an offset.
    places: HashMap<Hash, (u32, u32)>,
}

impl Twins {
    pub(crate) fn add(&mut self, chunk: Chunk, fingerprints: Vec<Hash>) {
        let has_room = self.places.len() < MAX_PAGES;
        if let (true, Ok(index)) = (has_room, u32::try_from(self.chunks.len())) {
            let places = (0..).map(|offset| (index, offset));
            self.places.extend(fingerprints.into_iter().zip(places));
            self.chunks.push(chunk);
        }
    }

    /// Maps `page` to its twin at the end of `found`, if it has one.
    pub(crate) fn refer(&self, page: u32, fingerprint: &Hash, found: &mut Vec<Extent>) -> bool {
        let Some(&(chunk, offset)) = self.places.get(fingerprint) else {
            return false;
        };
        let follows = |last: &&mut Extent| {
            (last.pages.end, last.chunk, last.offset + last.count()) == (page, chunk, offset)
        };
        match found.last_mut().filter(follows) {
            Some(last) => last.pages.end += 1,
            None => found.push(Extent {
                pages: page..page + 1,
                chunk,
                offset,
            }),
        }
        true
    }
}
