//! Names that are hashes of what they name.

use std::{fmt, io, str::FromStr};

use aws_lc_rs::digest::{self, Algorithm, Context, SHA256, SHA512};
use serde::Deserialize;

use crate::{Error, Result};

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Digest(String);

impl Digest {
    pub(super) fn of(bytes: &[u8]) -> Self {
        Self(format!(
            "sha256:{}",
            hex::encode(digest::digest(&SHA256, bytes))
        ))
    }

    /// Where an OCI layout keeps it.
    pub(super) fn path(&self) -> String {
        format!("blobs/{}", self.0.replace(':', "/"))
    }

    pub(super) fn check(&self, bytes: &[u8]) -> Result<()> {
        if self.is(digest::digest(self.algorithm(), bytes)) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "the content of {self} does not match that digest"
        )))
    }

    fn algorithm(&self) -> &'static Algorithm {
        if self.0.starts_with("sha512") {
            &SHA512
        } else {
            &SHA256
        }
    }

    fn is(&self, hash: digest::Digest) -> bool {
        self.0.ends_with(&hex::encode(hash))
    }
}

impl FromStr for Digest {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_hex = |hex: &str| hex.bytes().all(|c| matches!(c, b'0'..=b'9' | b'a'..=b'f'));
        match text.split_once(':') {
            Some(("sha256", hex)) if hex.len() == 64 && is_hex(hex) => Ok(Self(text.into())),
            Some(("sha512", hex)) if hex.len() == 128 && is_hex(hex) => Ok(Self(text.into())),
            _ => Err(Error::invalid(
                "a digest is `sha256:` and 64 hexadecimal digits",
            )),
        }
    }
}

impl TryFrom<String> for Digest {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Fails past `limit` bytes, and in place of an end with the wrong digest.
pub(super) struct Checked<R> {
    inner: R,
    expected: Option<(Context, Digest)>,
    limit: u64,
    read: u64,
}

impl<R> Checked<R> {
    pub fn new(inner: R, digest: Option<Digest>, limit: u64) -> Self {
        Self {
            inner,
            expected: digest.map(|digest| (Context::new(digest.algorithm()), digest)),
            limit,
            read: 0,
        }
    }
}

impl<R: io::Read> io::Read for Checked<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        self.read += count as u64;
        if self.read > self.limit {
            return Err(io::Error::other(format!(
                "it has more than {} bytes",
                self.limit
            )));
        }
        if let Some((hash, digest)) = &mut self.expected {
            hash.update(&buffer[..count]);
            if count == 0 && !buffer.is_empty() && !digest.is(hash.clone().finish()) {
                return Err(io::Error::other("its content does not match its digest"));
            }
        }
        Ok(count)
    }
}
