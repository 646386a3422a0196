//! Reaching the servers that run in a sandbox: HTTP and WebSocket through a proxy that stands in
//! front of every other route, and any TCP through a tunnel.
//!
//! ```text
//! request ─► address ──────► access ─────────► socket ──────────► headers, proxy
//!            which port of   a credential, or  wake, limit,       nothing of the appliance's
//!            which sandbox   a public port     audit, connect     goes in or comes out
//! ```

mod access;
mod address;
mod exposure;
mod front;
mod headers;
pub mod interpreter;
mod ledger;
mod links;
mod proxy;
mod socket;
pub mod tunnel;

use std::collections::BTreeMap;

use bulkhead_protocol::SandboxId;
use serde::Serialize;
use utoipa::ToSchema;

pub(crate) use self::address::authority;
pub use self::{
    address::{Address, Domain, DomainError},
    exposure::{Exposure, PublicPorts},
    front::{Addressed, Relayed, in_front_of},
    links::{Link, NewLink, link},
};
use crate::{
    App, Caller, Error, Result, Scope,
    sandboxes::{
        self,
        tokens::{self, Purpose},
    },
};

/// E2B's agent, which the server itself answers for.
pub const AGENT_PORT: u16 = 49983;
pub const INTERPRETER_PORT: u16 = 49999;

#[derive(Debug)]
pub struct Ports {
    domain: Option<Domain>,
    ledger: ledger::Ledger,
}

impl Ports {
    pub(crate) fn new(domain: Option<Domain>) -> Self {
        let ledger = ledger::Ledger::default();
        Self { domain, ledger }
    }
}

/// What follows `<port>-<id>.` in a sandbox's host names, with the server's port unless that is 443.
pub fn domain(app: &App) -> Option<&str> {
    app.ports.domain.as_ref().map(Domain::authority)
}

/// The name that a certificate needs for sandboxes' hosts.
pub(crate) fn wildcard(app: &App) -> Option<String> {
    app.ports.domain.as_ref().map(Domain::wildcard)
}

/// How to reach one of a sandbox's ports over HTTP.
#[derive(Debug, Serialize, ToSchema)]
#[schema(as = Port)]
pub struct Directions {
    /// The port's own origin if the appliance has a sandbox domain, and otherwise the API's.
    pub url: String,
    /// To send with each request.
    pub headers: BTreeMap<&'static str, String>,
    /// Opens this sandbox's ports, for as long as the API key that asked for it is valid.
    pub traffic_token: String,
    /// It needs no credential.
    pub public: bool,
}

/// `own_host` is the one at which the caller has reached the API.
pub async fn directions(
    app: &App,
    caller: &Caller,
    address: Address,
    own_host: &str,
) -> Result<Directions> {
    let (sandbox, traffic_token) = with_token(app, caller, address).await?;
    let mut headers = BTreeMap::from([(access::TRAFFIC_TOKEN, traffic_token.clone())]);
    let origin = app.ports.domain.as_ref().map(|d| d.origin(address));
    if origin.is_none() {
        let [id, port] = address::OWN_HEADERS;
        headers.insert(id, address.sandbox.to_string());
        headers.insert(port, address.port.to_string());
    }
    Ok(Directions {
        url: origin.unwrap_or_else(|| format!("https://{own_host}")),
        headers,
        traffic_token,
        public: (sandbox.ports).is_public(address.port, caller.settings.public_ports),
    })
}

async fn with_token(
    app: &App,
    caller: &Caller,
    address: Address,
) -> Result<(sandboxes::Sandbox, String)> {
    caller.require(Scope::Exec)?;
    let sandbox = sandboxes::find(app, caller, address.sandbox).await?;
    sandbox.check_not_quarantined()?;
    if address.port == AGENT_PORT {
        let detail = format!("port {AGENT_PORT} is reserved for the E2B SDKs; use another");
        return Err(Error::invalid(detail));
    }
    let token = tokens::issue(app, caller, sandbox.id, Purpose::Traffic);
    Ok((sandbox, token))
}

impl Address {
    pub fn new(sandbox: SandboxId, port: &str) -> Result<Self> {
        let port = address::parse_port(port)
            .ok_or_else(|| Error::invalid("a port is a number from 1 to 65535"))?;
        Ok(Self { sandbox, port })
    }
}
