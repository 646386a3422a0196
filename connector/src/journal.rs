//! A page of a gateway's journal: the calls that passed under one [`permit`](crate::permit).
//!
//! Each line is JSON. The first has the format's version and the permit's ticket. Each other has a
//! call's tool, and its method and path under AES-256-GCM, with the line's number as the nonce.

use std::{collections::BTreeMap, mem};

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use base64::{Engine, prelude::BASE64_STANDARD};
use bulkhead_protocol::{Key, gateway::Call};
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;
const MAX_PATH_CHARS: usize = 2000;
/// Sealed and in Base64. Opened, that fits in a syslog message even if JSON escapes every byte.
const MAX_EXCERPT_BYTES: usize = 4096;

#[derive(Debug, Serialize, Deserialize)]
struct Head {
    version: u32,
    ticket: String,
}

/// What the audit log is told of a request.
pub fn request_line(call: &Call) -> String {
    let path = call.path.split(['?', '#']).next().unwrap_or_default();
    format!("{:.20} {path:.MAX_PATH_CHARS$}", call.method)
}

#[derive(Debug)]
pub struct Writer {
    cipher: LessSafeKey,
    /// Until the first call, which it goes with.
    head: Option<Head>,
    calls: u32,
}

impl Writer {
    /// `key` must serve no other page.
    pub fn new(ticket: String, key: &Key) -> Option<Self> {
        let version = VERSION;
        Some(Self {
            cipher: cipher(key)?,
            head: Some(Head { version, ticket }),
            calls: 0,
        })
    }

    /// The bytes to append to the page.
    pub fn note(&mut self, tool: &str, call: &Call) -> Option<Vec<u8>> {
        self.calls = self.calls.checked_add(1)?;
        let mut sealed = request_line(call).into_bytes();
        (self.cipher)
            .seal_in_place_append_tag(nonce(self.calls), Aad::from(tool), &mut sealed)
            .ok()?;
        let mut lines = Vec::with_capacity(256);
        if let Some(head) = self.head.take() {
            push_line(&mut lines, &head)?;
        }
        push_line(&mut lines, &(tool, BASE64_STANDARD.encode(sealed)))?;
        Some(lines)
    }
}

#[derive(Debug)]
pub struct Page<'a> {
    pub ticket: String,
    calls: &'a str,
}

/// Some calls to one tool, still sealed. The audit log stores it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Excerpt {
    pub tool: String,
    /// Each with the number of its line.
    calls: Vec<(u32, String)>,
    #[serde(skip)]
    bytes: usize,
}

impl<'a> Page<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let (head, calls) = text.split_once('\n')?;
        let Head { version, ticket } = serde_json::from_str(head).ok()?;
        (version == VERSION).then_some(Self { ticket, calls })
    }

    /// A line that a crash cut short is left out: its call was never sent.
    pub fn excerpts(&self) -> Vec<Excerpt> {
        let (mut full, mut open) = (Vec::new(), BTreeMap::<String, Excerpt>::new());
        for (line, number) in self.calls.lines().zip(1..) {
            let Ok((tool, sealed)) = serde_json::from_str::<(String, String)>(line) else {
                continue;
            };
            let excerpt = open.entry(tool).or_insert_with_key(|it| Excerpt::of(it));
            if !excerpt.calls.is_empty() && excerpt.bytes + sealed.len() > MAX_EXCERPT_BYTES {
                full.push(mem::replace(excerpt, Excerpt::of(&excerpt.tool)));
            }
            excerpt.bytes += sealed.len();
            excerpt.calls.push((number, sealed));
        }
        full.extend(open.into_values());
        full
    }
}

impl Excerpt {
    fn of(tool: &str) -> Self {
        Self {
            tool: tool.into(),
            calls: Vec::new(),
            bytes: 0,
        }
    }

    pub fn count(&self) -> usize {
        self.calls.len()
    }

    /// Each call's [`request_line`], unless that is damaged.
    pub fn requests(&self, key: &Key) -> Option<Vec<Option<String>>> {
        let cipher = cipher(key)?;
        let open = |(number, sealed): &(u32, String)| {
            let mut sealed = BASE64_STANDARD.decode(sealed).ok()?;
            let opened = cipher.open_in_place(nonce(*number), Aad::from(&self.tool), &mut sealed);
            String::from_utf8(opened.ok()?.to_vec()).ok()
        };
        Some(self.calls.iter().map(open).collect())
    }
}

fn push_line(lines: &mut Vec<u8>, line: &impl Serialize) -> Option<()> {
    serde_json::to_writer(&mut *lines, line).ok()?;
    lines.push(b'\n');
    Some(())
}

fn cipher(key: &Key) -> Option<LessSafeKey> {
    let key = UnboundKey::new(&AES_256_GCM, key.expose());
    key.ok().map(LessSafeKey::new)
}

fn nonce(number: u32) -> Nonce {
    let mut bytes = [0; 12];
    bytes[8..].copy_from_slice(&number.to_be_bytes());
    Nonce::assume_unique_for_key(bytes)
}
