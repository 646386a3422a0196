//! What the gateway asks of the server.
//!
//! The gateway has no identity of its own. It posts JSON to its node, which relays it under mutual
//! TLS, and the server answers only about sandboxes on that node.
//!
//! | Route under [`PATH`] | Body | Reply |
//! |---|---|---|
//! | `/site` | `null` | [`Site`] |
//! | `/policy` | [`SandboxId`] | [`Briefing`] |
//! | `/changes` | `Option<`[`Epoch`]`>` | [`Epoch`], once it differs or [`CHANGES_WAIT`] has passed |
//! | `/remember` | [`Remember`] | `null` |
//! | `/decisions` | `Vec<`[`Decision`]`>` | `null`, once they are in the audit log |
//! | `/call` | [`Call`] | [`Verdict`], which may wait for a person |
//! | `/permit` | `Wish` | `Answer`, as `bulkhead_connector::permit` has them |
//! | `/journal` | The texts of some pages | `null`, once their calls are in the audit log |

use std::{collections::BTreeMap, fmt, net::SocketAddr, time::Duration};

use serde::{Deserialize, Serialize};
use zeroize::ZeroizeOnDrop;

use crate::{
    SandboxId, TenantId,
    egress::{Denial, Host, HostName, Policy, Reason, Target},
};

pub const PATH: &str = "/cluster/v1/gateway";
pub const CHANGES_WAIT: Duration = Duration::from_secs(20);
/// The largest body that can be held for approval, or sent to an MCP server.
pub const MAX_HELD_BODY_BYTES: usize = 8 * 1024 * 1024;

/// Text that never prints, and is wiped when dropped.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize, ZeroizeOnDrop)]
pub struct Secret(String);

impl Secret {
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl From<String> for Secret {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// Counters that move whenever a policy may have.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Epoch {
    /// For the [`Site`] and every policy.
    pub site: i64,
    pub tenants: BTreeMap<TenantId, i64>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Site {
    pub route: Route,
    /// The authorities that servers' certificates may come from, in PEM.
    pub trusted: String,
    /// An authority under the one that guests trust, and its key, in PEM. It lasts seven days.
    pub issuer_certificate: String,
    pub issuer_key: Secret,
}

/// How the appliance reaches other hosts.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    /// Without any, the host's own resolver.
    pub resolvers: Vec<SocketAddr>,
    pub proxy: Option<Proxy>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Proxy {
    pub host: Host,
    pub port: u16,
    /// `user:password`
    pub credentials: Option<Secret>,
    pub except: Vec<Target>,
    /// Ask for a name, not for the address that was checked. The proxy then resolves it again.
    pub by_name: bool,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Briefing {
    pub policy: Policy,
    /// The tenant's recent [`Remember`]s.
    pub remembered: Vec<HostName>,
}

/// A made-up address is a hash of its name. HTTP and TLS say the name again, and most rules spell
/// it out; only plain TCP under a wildcard needs it kept, for guests that cached the address.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Remember {
    pub sandbox: SandboxId,
    pub name: HostName,
}

/// A query that was refused, or a connection or request that the gateway decided by itself.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Decision {
    pub sandbox: SandboxId,
    /// `None` sums up a flood of many hosts.
    pub host: Option<Host>,
    /// `None` for a DNS query.
    pub port: Option<u16>,
    pub outcome: Result<Reason, Denial>,
    /// How many like it this stands for.
    pub count: u64,
}

/// A request to a connector's host, as it will be sent if it passes.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Call {
    pub sandbox: SandboxId,
    pub host: Host,
    pub port: u16,
    pub tls: bool,
    pub method: String,
    /// With the query, not decoded.
    pub path: String,
    /// Names are in lower case.
    pub headers: Vec<(String, String)>,
    /// In Base64. Unless it is empty, it is sent only after [`Verdict::NeedsBody`].
    pub body: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Verdict {
    Pass(Pass),
    /// Ask again with the body, and then send exactly those bytes.
    NeedsBody,
    /// The guest gets a problem with these fields.
    Refuse {
        status: u16,
        code: String,
        detail: String,
    },
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Pass {
    /// Each replaces the guest's header of that name.
    pub headers: Vec<(String, Secret)>,
    /// What the response must not show.
    pub redact: Vec<Secret>,
    /// For an MCP server: the tools that a list of tools in the response may show.
    pub visible_tools: Option<Vec<String>>,
}

/// One packet from the node to its gateway.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Order {
    /// Comes with a TCP listener and a UDP socket, in that order, which replace any earlier ones.
    Open {
        sandbox: SandboxId,
        tenant: TenantId,
    },
    /// Also ends the sandbox's connections.
    Close { sandbox: SandboxId },
}
