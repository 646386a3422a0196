//! The audit log: one keyed hash chain for each tenant, and one for the operator.
//!
//! ```text
//! recorded ──────────────► sealed ─────────────────► anchored
//! in the transaction of    given a number and a      the chain's head is signed and
//! what it describes,       link to the entry         written outside PostgreSQL
//! under a MAC              before it
//!
//! a change shows           a removal shows           a cut tail or lost chain shows
//! ```
//!
//! Sealing in batches keeps the chain's lock away from requests. The keys come from the
//! appliance's key, so whoever holds only the database can forge nothing.

mod anchors;
mod chain;
mod denials;
pub(crate) mod export;
pub(crate) mod forward;
mod heads;
mod read;
mod record;
mod reseal;
pub(crate) mod retention;
mod seal;
mod search;
mod secret;
mod signing;
mod syslog;

use std::{fmt, path::Path, sync::Mutex};

use aws_lc_rs::hmac;
use bulkhead_connector::journal::Excerpt;
use bulkhead_kms::{ApplianceKey, Secrets};
use bulkhead_protocol::{StoreId, TenantId};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use self::{chain::Content, denials::Denials, heads::Heads, signing::Signer};
pub(crate) use self::{
    denials::{is_worth_an_entry, record_if_denial},
    heads::HEADS_FILE,
    read::{verify, verify_one},
    record::record_all,
    reseal::reseal,
    seal::{flush, keep_sealing},
    search::search,
    secret::PageKey,
};
pub use self::{
    heads::HeadsError,
    read::{AuditEntry, ChainReport},
    record::{record, record_alone, record_batched},
    search::Filter,
};
use crate::{App, Result, batches::Batches, keys};

#[derive(Debug)]
pub struct Log {
    key: hmac::Key,
    signer: Signer,
    /// Held for as long as a batch is being sealed.
    heads: tokio::sync::Mutex<Heads>,
    /// The heads that were last left in a bucket, and in which.
    shared: Mutex<Option<(StoreId, String)>>,
    denials: Denials,
    /// Each holds a connection for as long as it reads.
    verifications: Semaphore,
    commits: Batches<Chain, Content, ()>,
}

impl Log {
    pub(crate) fn open(key: &ApplianceKey, dir: &Path) -> Result<Self, HeadsError> {
        Ok(Self {
            key: hmac::Key::new(hmac::HMAC_SHA256, key.audit_chain().expose()),
            signer: Signer::new(&key.audit_signing())?,
            heads: Heads::open(dir, &key.audit_signing())?.into(),
            shared: Mutex::default(),
            denials: Denials::default(),
            verifications: Semaphore::new(read::VERIFICATIONS_AT_ONCE),
            commits: Batches::default(),
        })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Chain {
    Tenant(TenantId),
    /// What concerns no one tenant.
    Operator,
}

impl Chain {
    /// From its name in the database.
    fn named(name: &str) -> Self {
        name.parse().map_or(Self::Operator, Self::Tenant)
    }

    pub fn tenant(self) -> Option<TenantId> {
        match self {
            Self::Tenant(tenant) => Some(tenant),
            Self::Operator => None,
        }
    }
}

impl From<TenantId> for Chain {
    fn from(tenant: TenantId) -> Self {
        Self::Tenant(tenant)
    }
}

impl fmt::Display for Chain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tenant(tenant) => tenant.fmt(f),
            Self::Operator => f.write_str("operator"),
        }
    }
}

#[derive(Debug, Clone)]
pub struct Entry {
    action: &'static str,
    object: String,
    detail: Value,
    secret: Option<Vec<u8>>,
}

impl Entry {
    /// `action` reads like `sandbox.create`, and `object` is the id of what it was done to.
    pub fn new(action: &'static str, object: impl fmt::Display) -> Self {
        Self {
            action,
            object: object.to_string(),
            detail: json!({}),
            secret: None,
        }
    }

    /// Stored in clear.
    pub fn detail(self, detail: Value) -> Self {
        Self { detail, ..self }
    }

    /// Stored under the tenant's key, as command lines and paths must be.
    pub async fn secret(self, app: &App, tenant: TenantId, secret: &Value) -> Result<Self> {
        self.sealed(&*keys::secrets(app, tenant).await?, secret)
    }

    /// As [`Self::secret`], for a caller that has the key.
    pub fn sealed(self, key: &Secrets, secret: &Value) -> Result<Self> {
        let secret = Some(secret::seal(key, secret)?);
        Ok(Self { secret, ..self })
    }

    /// As [`Self::secret`], for requests that a gateway has sealed.
    pub(crate) fn excerpt(self, key: &PageKey, excerpt: &Excerpt) -> Result<Self> {
        let secret = Some(secret::of_excerpt(key, excerpt)?);
        Ok(Self { secret, ..self })
    }
}
