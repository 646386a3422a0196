//! An entry's encrypted part: JSON under the tenant's key, or an excerpt from a gateway's journal.
//!
//! An excerpt is stored as the gateway sealed it, beside its page's key under the tenant's. So it
//! can be recorded while that key is revoked, and opens once it is back.

use bulkhead_connector::journal::Excerpt;
use bulkhead_kms::Secrets;
use bulkhead_protocol::Key;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Result;

/// Binds it to the audit log. Its own MAC binds it to the entry.
const CONTEXT: &str = "audit";
const PAGE_KEY_CONTEXT: &str = "audit-page-key/1";
/// What is sealed directly begins with another byte.
const EXCERPT: &[u8] = b"excerpt/1";

/// The key of a page of a journal, under the tenant's.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct PageKey(#[serde(with = "hex")] Vec<u8>);

impl PageKey {
    pub fn seal(key: &Secrets, page_key: &Key) -> Result<Self> {
        Ok(Self(key.seal(PAGE_KEY_CONTEXT, page_key.expose())?))
    }

    fn open(&self, key: &Secrets) -> Option<Key> {
        let bytes = key.open(PAGE_KEY_CONTEXT, &self.0).ok()?;
        bytes.as_slice().try_into().ok().map(Key::from_bytes)
    }
}

pub(super) fn seal(key: &Secrets, secret: &Value) -> Result<Vec<u8>> {
    Ok(key.seal(CONTEXT, secret.to_string().as_bytes())?)
}

pub(super) fn of_excerpt(page_key: &PageKey, excerpt: &Excerpt) -> Result<Vec<u8>> {
    let mut stored = EXCERPT.to_vec();
    serde_json::to_writer(&mut stored, &(page_key, excerpt)).map_err(crate::Error::internal)?;
    Ok(stored)
}

pub(super) fn open(key: &Secrets, stored: &[u8]) -> Option<Value> {
    let Some(json) = stored.strip_prefix(EXCERPT) else {
        return serde_json::from_slice(&key.open(CONTEXT, stored).ok()?).ok();
    };
    let (page_key, excerpt): (PageKey, Excerpt) = serde_json::from_slice(json).ok()?;
    Some(json!({ "requests": excerpt.requests(&page_key.open(key)?)? }))
}

/// Under the newest version of the key.
pub(super) fn reseal(key: &Secrets, stored: &[u8]) -> Option<Vec<u8>> {
    match stored.starts_with(EXCERPT) {
        true => seal(key, &open(key, stored)?).ok(),
        false => key.reseal(CONTEXT, stored).ok(),
    }
}
