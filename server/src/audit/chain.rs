//! The arithmetic of a chain, apart from where it is stored.

use aws_lc_rs::hmac;
use serde::{Deserialize, Serialize};
use sqlx::FromRow;
use time::OffsetDateTime;

pub(super) const VERSION: i16 = 1;

/// All that an entry's MAC covers. Of the secret, it covers only that there is one.
#[derive(Debug, Clone, FromRow)]
pub(super) struct Content {
    pub tenant_id: String,
    pub version: i16,
    pub at: OffsetDateTime,
    pub actor: String,
    pub action: String,
    pub object: String,
    pub request_id: Option<String>,
    pub detail: String,
    pub secret: Option<Vec<u8>>,
}

impl Content {
    pub fn mac(&self, key: &hmac::Key) -> Vec<u8> {
        let fields = [
            b"entry",
            &self.version.to_be_bytes()[..],
            self.tenant_id.as_bytes(),
            &self.at.unix_timestamp_nanos().to_be_bytes(),
            self.actor.as_bytes(),
            self.action.as_bytes(),
            self.object.as_bytes(),
            &[
                self.request_id.is_some().into(),
                self.secret.is_some().into(),
            ],
            self.request_id.as_deref().unwrap_or_default().as_bytes(),
            self.detail.as_bytes(),
        ];
        authenticate(key, &fields)
    }
}

/// Binds a secret to the entry with this MAC. A rekey can replace both without touching the chain.
pub(super) fn secret_mac(key: &hmac::Key, mac: &[u8], secret: &[u8]) -> Vec<u8> {
    authenticate(key, &[b"secret", mac, secret])
}

/// A chain up to and including entry number `seq`. The default is the empty chain.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, FromRow)]
pub(super) struct Head {
    pub seq: i64,
    #[serde(with = "hex")]
    pub link: Vec<u8>,
}

impl Head {
    /// The head once the entry with this MAC is added.
    pub fn next(&self, key: &hmac::Key, mac: &[u8]) -> Self {
        let seq = self.seq.saturating_add(1);
        let link = authenticate(key, &[b"link", &seq.to_be_bytes(), &self.link, mac]);
        Self { seq, link }
    }
}

#[derive(Debug, Clone, FromRow)]
pub(super) struct Sealed {
    #[sqlx(flatten)]
    pub content: Content,
    pub mac: Vec<u8>,
    pub secret_mac: Option<Vec<u8>>,
    #[sqlx(flatten)]
    pub head: Head,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub(super) enum Fault {
    #[error("entry {0} was changed")]
    Changed(i64),
    #[error("entry {0} was removed")]
    Removed(i64),
    #[error("entries {0} to {1} were removed")]
    RemovedRange(i64, i64),
    #[error("entry {0} was moved, or is from another history")]
    Misplaced(i64),
}

impl Fault {
    fn removed(first: i64, last: i64) -> Self {
        if first == last {
            Self::Removed(first)
        } else {
            Self::RemovedRange(first, last)
        }
    }
}

/// Follows a chain from its start. After a fault it picks the chain up again, to find the next.
#[derive(Debug)]
pub(super) struct Verifier<'a> {
    key: &'a hmac::Key,
    anchors: Vec<Head>,
    reached: Head,
}

impl<'a> Verifier<'a> {
    /// The chain must pass through each of `anchors`. It may go on, since a crash can come between
    /// sealing a batch and anchoring it.
    pub fn new(key: &'a hmac::Key, anchors: Vec<Head>) -> Self {
        let reached = Head::default();
        Self {
            key,
            anchors,
            reached,
        }
    }

    /// Takes the chain up at `reached`, which something else vouches for.
    pub fn after(self, reached: Head) -> Self {
        Self { reached, ..self }
    }

    pub fn check(&mut self, entry: &Sealed) -> Vec<Fault> {
        let (seq, expected) = (entry.head.seq, self.reached.next(self.key, &entry.mac));
        let is_off_anchor = (self.anchors.iter()).any(|it| it.seq == seq && *it != entry.head);
        let mut faults = Vec::new();
        if seq > expected.seq {
            faults.push(Fault::removed(expected.seq, seq - 1));
        } else if entry.head != expected || is_off_anchor {
            faults.push(Fault::Misplaced(seq));
        }
        let secret = entry.content.secret.as_deref();
        let secret_mac = secret.map(|secret| secret_mac(self.key, &entry.mac, secret));
        if entry.content.mac(self.key) != entry.mac || secret_mac != entry.secret_mac {
            faults.push(Fault::Changed(seq));
        }
        if seq > self.reached.seq {
            self.reached = entry.head.clone();
        }
        faults
    }

    pub fn finish(self) -> Option<Fault> {
        let anchored = self.anchors.iter().map(|anchor| anchor.seq).max()?;
        let reached = self.reached.seq;
        (reached < anchored).then(|| Fault::removed(reached + 1, anchored))
    }
}

/// Each field goes in with its length, so that no bytes can move from one to the next.
fn authenticate(key: &hmac::Key, fields: &[&[u8]]) -> Vec<u8> {
    let mut context = hmac::Context::with_key(key);
    for field in fields {
        context.update(&(field.len() as u64).to_be_bytes());
        context.update(field);
    }
    context.sign().as_ref().to_vec()
}
