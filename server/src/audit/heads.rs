//! The file that anchors every chain outside PostgreSQL.
//!
//! Its first line is JSON, and its second that line's Ed25519 signature in hexadecimal.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use bulkhead_protocol::{Key, random_bytes};
use serde::{Deserialize, Serialize};

use super::{chain::Head, signing::Signer};

pub const HEADS_FILE: &str = "audit-heads";
const VERSION: u32 = 1;

#[derive(Debug, thiserror::Error)]
pub enum HeadsError {
    #[error("cannot read the audit log's heads from {}", .0.display())]
    Read(PathBuf, #[source] io::Error),
    #[error("cannot write the audit log's heads to {}", .0.display())]
    Write(PathBuf, #[source] io::Error),
    #[error(
        "the audit log's heads in {} are damaged or from a newer version; restore the file from \
         a backup, or move it away to trust the database as it is now",
        .0.display()
    )]
    Damaged(PathBuf),
    #[error("cannot derive the key that signs the audit log's heads")]
    Key,
}

#[derive(Debug, Serialize, Deserialize)]
struct Document {
    version: u32,
    /// Names this server's copy in a bucket.
    #[serde(default = "new_server")]
    server: String,
    chains: BTreeMap<String, Head>,
}

fn new_server() -> String {
    hex::encode(random_bytes::<8>())
}

#[derive(Debug)]
pub(super) struct Heads {
    path: PathBuf,
    key: Signer,
    document: Document,
    is_saved: bool,
}

impl Heads {
    pub fn open(dir: &Path, seed: &Key) -> Result<Self, HeadsError> {
        let path = dir.join(HEADS_FILE);
        let key = Signer::new(seed)?;
        let document = match fs::read(&path) {
            Ok(file) => parse(&file, &key).ok_or_else(|| HeadsError::Damaged(path.clone()))?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => Document {
                version: VERSION,
                server: new_server(),
                chains: BTreeMap::new(),
            },
            Err(error) => return Err(HeadsError::Read(path, error)),
        };
        Ok(Self {
            path,
            key,
            document,
            is_saved: true,
        })
    }

    pub fn chains(&self) -> &BTreeMap<String, Head> {
        &self.document.chains
    }

    pub fn of(&self, chain: &str) -> Head {
        self.chains().get(chain).cloned().unwrap_or_default()
    }

    pub fn server(&self) -> &str {
        &self.document.server
    }

    /// The file's text.
    pub fn signed(&self) -> String {
        let json = serde_json::json!(self.document).to_string();
        format!("{json}\n{}\n", hex::encode(self.key.sign(&json)))
    }

    /// The heads in another server's file, if it is sound.
    pub fn read(&self, file: &[u8]) -> Option<BTreeMap<String, Head>> {
        parse(file, &self.key).map(|document| document.chains)
    }

    /// A head only ever moves forward, so a chain that was cut short cannot be made to look whole.
    pub fn advance(&mut self, chain: String, head: Head) {
        let known = self.document.chains.entry(chain).or_default();
        if head.seq > known.seq {
            *known = head;
            self.is_saved = false;
        }
    }

    pub async fn save(&mut self) -> Result<(), HeadsError> {
        if self.is_saved {
            return Ok(());
        }
        let (path, text) = (self.path.clone(), self.signed());
        tokio::task::spawn_blocking(move || replace(&path, &text))
            .await
            .unwrap_or_else(|error| Err(error.into()))
            .map_err(|error| HeadsError::Write(self.path.clone(), error))?;
        self.is_saved = true;
        Ok(())
    }
}

fn parse(file: &[u8], key: &Signer) -> Option<Document> {
    let (json, signature) = str::from_utf8(file).ok()?.trim_end().split_once('\n')?;
    if !key.has_signed(json, &hex::decode(signature).ok()?) {
        return None;
    }
    let document: Document = serde_json::from_str(json).ok()?;
    (document.version == VERSION).then_some(document)
}

fn replace(path: &Path, text: &str) -> io::Result<()> {
    let next = path.with_extension("next");
    let mut file = File::create(&next)?;
    file.write_all(text.as_bytes())?;
    file.sync_all()?;
    fs::rename(next, path)?;
    File::open(path.parent().ok_or(io::ErrorKind::InvalidInput)?)?.sync_all()
}
