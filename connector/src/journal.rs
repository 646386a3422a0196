//! A page of a gateway's journal: the calls that passed under one [`permit`](crate::permit).
//!
//! Each line is JSON. The first has the format's version and the permit's ticket. Each other has a
//! call's tool, and its method and path under AES-256-GCM, with the line's number as the nonce.

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use base64::{Engine, prelude::BASE64_STANDARD};
use bulkhead_protocol::{Key, gateway::Call};
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;
const MAX_PATH_CHARS: usize = 2000;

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

#[derive(Debug, PartialEq, Eq)]
pub struct Noted {
    pub tool: String,
    /// Its [`request_line`], if the key opens that.
    pub request: Option<String>,
}

impl<'a> Page<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let (head, calls) = text.split_once('\n')?;
        let Head { version, ticket } = serde_json::from_str(head).ok()?;
        (version == VERSION).then_some(Self { ticket, calls })
    }

    /// A line that a crash cut short is left out: its call was never sent.
    pub fn calls(&self, key: Option<&Key>) -> impl Iterator<Item = Noted> {
        let cipher = key.and_then(cipher);
        (self.calls.lines().zip(1..)).filter_map(move |(line, number)| {
            let (tool, sealed): (String, &str) = serde_json::from_str(line).ok()?;
            let request = cipher.as_ref().and_then(|cipher| {
                let mut sealed = BASE64_STANDARD.decode(sealed).ok()?;
                let opened = cipher.open_in_place(nonce(number), Aad::from(&tool), &mut sealed);
                String::from_utf8(opened.ok()?.to_vec()).ok()
            });
            Some(Noted { tool, request })
        })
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
