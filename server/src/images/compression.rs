//! Told by the first bytes, since `docker save` names no media type and registries mislabel.

use std::io::{self, Cursor, Read};

use flate2::read::MultiGzDecoder;

use crate::Error;

/// Enough to reach the mark in a tar's first header.
pub(super) const HEAD_BYTES: u64 = 512;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Compression {
    None,
    Gzip,
    Zstd,
}

impl Compression {
    pub fn of(head: &[u8]) -> io::Result<Self> {
        let other = match head {
            _ if head.get(257..262) == Some(b"ustar") => return Ok(Self::None),
            [0x1f, 0x8b, ..] => return Ok(Self::Gzip),
            // The second is a frame to be skipped, with which `pzstd` begins.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
                return Ok(Self::Zstd);
            }
            [0xfd, b'7', b'z', b'X', b'Z', ..] => "xz",
            [b'B', b'Z', b'h', ..] => "bzip2",
            [b'P', b'K', 3, 4, ..] => "zip",
            _ => return Ok(Self::None),
        };
        Err(io::Error::other(Error::invalid(format!(
            "{other} cannot be read; give a tar that is plain, or compressed with gzip or zstd"
        ))))
    }
}

/// zstd keeps its default bound on memory, a window of 128 MiB.
pub(super) fn decompress<'a>(mut stored: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut head = Vec::new();
    stored.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
    let compression = Compression::of(&head)?;
    let whole = Cursor::new(head).chain(stored);
    Ok(match compression {
        Compression::None => Box::new(whole),
        Compression::Gzip => Box::new(MultiGzDecoder::new(whole)),
        Compression::Zstd => Box::new(zstd::Decoder::new(whole)?),
    })
}
