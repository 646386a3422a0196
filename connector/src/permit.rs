//! Permits, under which a gateway passes a burst of reads without asking the server about each.
//!
//! ```text
//! gateway   ──Wish──►  ◄──Answer──   reads pass, each noted in the journal   │ expired
//!           ├────────────────────── the permit's lifetime ───────────────────┤
//! an admin             commits a change ├────────── waits as long ──────────────────┤ is answered
//! ```
//!
//! The lifetime counts from before the server read the rules. So once a change has been answered,
//! no permit from before it is in force, and no two clocks have to agree.

use aws_lc_rs::digest::{SHA256, digest};
use bulkhead_protocol::{
    Key,
    gateway::{Call, Verdict},
};
use serde::{Deserialize, Serialize};

use crate::{Addresses, Definition, Intent, Tool};

/// A call to be decided as usual, and a request for a permit for those like it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Wish {
    pub call: Call,
    /// The [`fingerprint`] of a definition that the gateway has.
    pub known: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Answer {
    pub verdict: Verdict,
    /// Only with a pass, which then serves every call that the permit covers.
    pub permit: Option<Permit>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Permit {
    /// From when the wish was sent.
    pub lifetime_ms: u32,
    /// The connector's file, unless it is the known one.
    pub definition: Option<String>,
    pub addresses: Addresses,
    pub tools: Vec<String>,
    /// Heads the permit's page of the [`journal`](crate::journal). Only the server can read it.
    pub ticket: String,
    /// Seals that page.
    pub key: Key,
}

pub fn fingerprint(definition: &str) -> String {
    hex::encode(digest(&SHA256, definition.as_bytes()))
}

/// Whatever may change something is in the audit log itself before it is sent.
pub fn is_read(call: &Call) -> bool {
    matches!(&*call.method, "GET" | "HEAD") && call.body.as_deref() == Some("")
}

impl Definition {
    /// The tool that a read uses. No tool of an MCP server is used by one.
    pub fn tool_read_by(&self, addresses: &Addresses, call: &Call) -> Option<&Tool> {
        let service = self.at(addresses).ok().filter(|_| is_read(call))?;
        match service.classify(call, Some(b"")).ok()?.intent {
            Intent::Tool(tool) => Some(tool),
            Intent::NeedsBody | Intent::McpTool(_) | Intent::McpProtocol => None,
        }
    }
}
