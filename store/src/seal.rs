//! Compression and encryption of one object.
//!
//! Each object has a key of its own, derived from its path. So an object opens only where it was
//! written, and no key seals enough messages for random nonces to collide.

use std::io::{self, Read};

use aws_lc_rs::{
    aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey},
    error::Unspecified,
    hmac,
};
use bulkhead_protocol::{Key, PartRef, random_bytes};
use object_store::path::Path;

use crate::Error;

/// The first byte of every object.
pub const FORMAT: u8 = 1;
const COMPRESSION_LEVEL: i32 = 1;

pub type Hash = [u8; 16];

#[derive(Debug)]
pub struct Sealer {
    pub key_version: u32,
    key: hmac::Key,
}

impl Sealer {
    pub fn new(key_version: u32, key: &Key) -> Self {
        Self {
            key_version,
            key: hmac::Key::new(hmac::HMAC_SHA256, key.expose()),
        }
    }

    /// A chunk's name. It covers the chunk's place too, so that equal contents do not show.
    pub fn name(&self, part: PartRef, first_page: u32, pages: &[u8]) -> Hash {
        self.hash(&format!("name {part} {first_page}\0"), pages)
    }

    /// Stands for a page during one upload. It is keyed, so that no guest can make two collide.
    pub fn fingerprint(&self, page: &[u8]) -> Hash {
        self.hash("page\0", page)
    }

    fn hash(&self, purpose: &str, data: &[u8]) -> Hash {
        let mut context = hmac::Context::with_key(&self.key);
        context.update(purpose.as_bytes());
        context.update(data);
        let tag = context.sign();
        std::array::from_fn(|index| tag.as_ref()[index])
    }

    /// `clear`, a nonce, and `secret` compressed and encrypted. The tag covers both.
    pub fn seal(&self, object: &Path, clear: &[u8], secret: &[u8]) -> io::Result<Vec<u8>> {
        let nonce = random_bytes::<NONCE_LEN>();
        let mut sealed = [clear, &nonce, &compress(secret)?].concat();
        let tag = self
            .object_key(object)
            .and_then(|key| {
                key.seal_in_place_separate_tag(
                    Nonce::assume_unique_for_key(nonce),
                    Aad::from(clear),
                    &mut sealed[clear.len() + NONCE_LEN..],
                )
            })
            .map_err(io::Error::other)?;
        sealed.extend_from_slice(tag.as_ref());
        Ok(sealed)
    }

    /// The secret, of at most `limit` bytes, of an object that starts with `clear_bytes` in clear.
    pub fn open(
        &self,
        object: &Path,
        mut sealed: Vec<u8>,
        clear_bytes: usize,
        limit: u32,
    ) -> Result<Vec<u8>, Error> {
        let mut open = || {
            let (clear, rest) = sealed.split_at_mut_checked(clear_bytes)?;
            let (nonce, ciphertext) = rest.split_first_chunk_mut()?;
            let nonce = Nonce::assume_unique_for_key(*nonce);
            let key = self.object_key(object).ok()?;
            let compressed = key.open_in_place(nonce, Aad::from(clear), ciphertext);
            decompress(compressed.ok()?, limit)
        };
        open().ok_or_else(|| Error::corrupt(object))
    }

    fn object_key(&self, object: &Path) -> Result<LessSafeKey, Unspecified> {
        let key = hmac::sign(&self.key, format!("seal {object}").as_bytes());
        UnboundKey::new(&AES_256_GCM, key.as_ref()).map(LessSafeKey::new)
    }
}

pub fn check_format(object: &Path, bytes: &[u8]) -> Result<(), Error> {
    match bytes.first() {
        Some(&FORMAT) => Ok(()),
        Some(&found) => Err(Error::UnknownFormat {
            object: object.to_string(),
            found,
        }),
        None => Err(Error::corrupt(object)),
    }
}

pub fn compress(bytes: &[u8]) -> io::Result<Vec<u8>> {
    zstd::bulk::compress(bytes, COMPRESSION_LEVEL)
}

/// Stops at `limit` bytes.
pub fn decompress(bytes: &[u8], limit: u32) -> Option<Vec<u8>> {
    let mut output = Vec::new();
    let decoder = zstd::Decoder::with_buffer(bytes).ok()?;
    decoder.take(limit.into()).read_to_end(&mut output).ok()?;
    Some(output)
}
