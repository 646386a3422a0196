//! One sandbox's policy. A connection passes [`Policy::decide`] by the name that the guest asked
//! for, and then [`Policy::admit`] by the address that the name resolves to.

use std::{cmp::Reverse, collections::BTreeSet, fmt, net::IpAddr};

use serde::{Deserialize, Serialize};

use super::{Bounds, Host, HostName, Pattern, Target, bounds::embedded, is_private};

pub(super) const WEB_PORTS: [u16; 2] = [80, 443];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "utoipa", derive(utoipa::ToSchema), schema(as = NetworkAction))]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Allow,
    Deny,
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// What the gateway makes of a connection, from the most that it checks to the least.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "utoipa", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
pub enum Protocol {
    /// HTTP or HTTPS. The gateway ends TLS and checks each request.
    Http,
    /// TLS that is passed through once its SNI is checked, for clients that pin certificates.
    Tls,
    /// Any bytes.
    Tcp,
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "utoipa", derive(utoipa::ToSchema), schema(as = NetworkRule))]
#[serde(deny_unknown_fields)]
pub struct Rule {
    pub action: Action,
    pub target: Target,
    /// By default `http` on ports 80 and 443, and `tcp` on any other that the rule names.
    #[serde(default)]
    pub protocol: Option<Protocol>,
    /// The name may resolve to a private address.
    #[serde(default)]
    pub private: bool,
}

impl Rule {
    fn allows(&self, host: &Host, port: u16) -> bool {
        self.opens(port) && self.target.pattern.matches(host)
    }

    pub(super) fn opens(&self, port: u16) -> bool {
        let is_named = self.target.ports.is_some() || WEB_PORTS.contains(&port);
        self.action == Action::Allow && is_named && self.target.covers_port(port)
    }

    fn protocol_on(&self, port: u16) -> Protocol {
        match self.protocol {
            // Plain HTTP has no TLS to pass through.
            Some(Protocol::Tls) if port == 80 => Protocol::Http,
            Some(protocol) => protocol,
            None if WEB_PORTS.contains(&port) => Protocol::Http,
            None => Protocol::Tcp,
        }
    }
}

/// What a sandbox's own request takes away from its tenant's rules.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "utoipa", derive(utoipa::ToSchema))]
#[serde(default, deny_unknown_fields)]
pub struct Narrowing {
    /// Only these, of what the tenant's rules and the mirrors allow.
    pub allow: Option<Vec<Target>>,
    pub deny: Vec<Target>,
}

/// Where a connector or a mirror is served.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endpoint {
    pub host: Host,
    pub port: u16,
    pub tls: bool,
    /// The name may resolve to a private address.
    pub private: bool,
}

impl Endpoint {
    fn is(&self, host: &Host, port: u16) -> bool {
        (&self.host, self.port) == (host, port)
    }
}

/// The gateway itself answers requests for a public registry, with a redirect to the site's
/// mirror. So every package manager uses the mirror, with no setting in the guest.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mirror {
    /// Such as `pypi.org`.
    pub public: HostName,
    /// Such as `/simple/`. In a request's path, `url` takes its place.
    pub prefix: String,
    pub url: String,
    pub endpoint: Endpoint,
}

/// The default allows nothing.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    pub bounds: Bounds,
    pub rules: Vec<Rule>,
    pub narrowing: Narrowing,
    pub mirrors: Vec<Mirror>,
    /// Of the connectors that the sandbox was granted. The server decides each request to one.
    pub connectors: Vec<Endpoint>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Grant {
    pub reason: Reason,
    pub protocol: Protocol,
    pub private: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Rule(Target),
    Connector,
    Mirror,
    /// A public registry, which is never dialled.
    Redirect,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rule(target) => write!(f, "allow {target}"),
            Self::Connector => f.write_str("connector"),
            Self::Mirror => f.write_str("package mirror"),
            Self::Redirect => f.write_str("redirect to the package mirror"),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
pub enum Denial {
    #[error("no network rule allows it")]
    NoRule,
    #[error("the rule `deny {0}` forbids it")]
    Rule(Target),
    #[error("the sandbox was created without access to it")]
    Narrowed,
    #[error("it is outside the bounds that the operator has set")]
    OutsideBounds,
    #[error("loopback, link-local and the appliance's own addresses are never allowed")]
    ReservedAddress,
    #[error("it resolves to a private address, which its rule does not allow")]
    PrivateAddress,
    #[error("the site's package mirrors stand in for this registry, and none covers that path")]
    NotMirrored,
    #[error("the name that was looked up, the TLS server name and the Host header differ")]
    NamesDiffer,
    #[error("its rule does not allow this protocol")]
    WrongProtocol,
    #[error("the sandbox is past its limit of connections or queries")]
    Limit,
}

impl Policy {
    /// Whether a query for `name` is answered: whether some port of it is open.
    pub fn resolves(&self, name: &HostName) -> Result<(), Denial> {
        let host = Host::Name(name.clone());
        // What is open changes only where some target's ports begin or end.
        let targets = (self.rules.iter().map(|rule| &rule.target))
            .chain(self.narrowing.allow.iter().flatten())
            .chain(&self.narrowing.deny)
            .chain(&self.bounds.deny);
        let edges = targets
            .filter(|target| target.pattern.matches(&host))
            .chain(&self.bounds.allow)
            .flat_map(Target::edges);
        let endpoints = (self.mirrors.iter().map(|mirror| &mirror.endpoint))
            .chain(&self.connectors)
            .map(|endpoint| endpoint.port);
        let mut denial = Denial::NoRule;
        for port in BTreeSet::from_iter(WEB_PORTS.into_iter().chain(endpoints).chain(edges)) {
            match self.decide(&host, port) {
                Ok(_) => return Ok(()),
                Err(Denial::NoRule) => {}
                // A denial of port 22 alone is not why a name that nothing allows is refused.
                Err(_) if !WEB_PORTS.contains(&port) && self.grant(&host, port).is_none() => {}
                Err(more_telling) => denial = more_telling,
            }
        }
        Err(denial)
    }

    /// Whether a rule, a mirror or a connector grants some host that `target` names.
    pub fn touches(&self, target: &Target) -> bool {
        let wanted = &target.pattern;
        let overlaps = |granted: &Pattern| granted.includes(wanted) || wanted.includes(granted);
        let mut allowed = self.rules.iter().filter(|it| it.action == Action::Allow);
        let mirrored = (self.mirrors.iter()).flat_map(|mirror| {
            [
                Host::Name(mirror.public.clone()),
                mirror.endpoint.host.clone(),
            ]
        });
        let mut served = mirrored.chain(self.connectors.iter().map(|it| it.host.clone()));
        allowed.any(|rule| overlaps(&rule.target.pattern)) || served.any(|it| wanted.matches(&it))
    }

    pub fn decide(&self, host: &Host, port: u16) -> Result<Grant, Denial> {
        self.check_denials(host, port)?;
        let grant = self.grant(host, port).ok_or(Denial::NoRule)?;
        if grant.reason != Reason::Connector && !self.keeps(host, port) {
            return Err(Denial::Narrowed);
        }
        if grant.reason != Reason::Redirect {
            self.bounds.check(host, None, port)?;
        }
        Ok(grant)
    }

    /// Whether a connection to `host` may be made to `address`.
    pub fn admit(&self, host: &Host, address: IpAddr, port: u16) -> Result<Grant, Denial> {
        let grant = self.decide_to_dial(host, port)?;
        self.bounds.check(host, Some(address), port)?;
        let resolved = Host::Address(embedded(address));
        self.check_denials(&Host::Address(address), port)?;
        self.check_denials(&resolved, port)?;
        let is_named =
            |rule: &Rule| rule.target.names_private_addresses() && rule.allows(&resolved, port);
        if is_private(address) && !grant.private && !self.rules.iter().any(is_named) {
            return Err(Denial::PrivateAddress);
        }
        Ok(grant)
    }

    /// Whether the upstream proxy may be asked for a name that only it can resolve.
    pub fn admit_unresolved(&self, host: &Host, port: u16) -> Result<Grant, Denial> {
        let grant = self.decide_to_dial(host, port)?;
        self.bounds.check_unresolved(host, port).map(|()| grant)
    }

    fn decide_to_dial(&self, host: &Host, port: u16) -> Result<Grant, Denial> {
        let grant = self.decide(host, port)?;
        (grant.reason != Reason::Redirect)
            .then_some(grant)
            .ok_or(Denial::NotMirrored)
    }

    /// Where a request for a public registry goes instead. `path` includes the query.
    pub fn redirect(&self, host: &Host, path: &str) -> Result<String, Denial> {
        let url = self.mirrors_of(host).find_map(|mirror| {
            let rest = path.strip_prefix(&mirror.prefix)?;
            Some(format!("{}{rest}", mirror.url))
        });
        url.ok_or(Denial::NotMirrored)
    }

    fn mirrors_of(&self, host: &Host) -> impl Iterator<Item = &Mirror> {
        let is_public = move |name: &HostName| matches!(host, Host::Name(host) if host == name);
        self.mirrors.iter().filter(move |m| is_public(&m.public))
    }

    /// Whether the narrowing's list has it. To keep a public registry is to keep its mirror.
    fn keeps(&self, host: &Host, port: u16) -> bool {
        let Some(kept) = &self.narrowing.allow else {
            return true;
        };
        let has = |host: &Host, port| kept.iter().any(|target| target.covers(host, port));
        let mut mirrors = self.mirrors.iter().filter(|m| m.endpoint.is(host, port));
        has(host, port)
            || mirrors.any(|mirror| {
                let public = Host::Name(mirror.public.clone());
                WEB_PORTS.into_iter().any(|port| has(&public, port))
            })
    }

    fn check_denials(&self, host: &Host, port: u16) -> Result<(), Denial> {
        let denies = |rule: &&Rule| rule.action == Action::Deny && rule.target.covers(host, port);
        if let Some(rule) = self.rules.iter().find(denies) {
            return Err(Denial::Rule(rule.target.clone()));
        }
        if self.narrowing.deny.iter().any(|t| t.covers(host, port)) {
            return Err(Denial::Narrowed);
        }
        Ok(())
    }

    /// A connector comes first, so that no rule opens a way around its tools.
    fn grant(&self, host: &Host, port: u16) -> Option<Grant> {
        let http = |reason, private| Grant {
            reason,
            protocol: Protocol::Http,
            private,
        };
        if let Some(endpoint) = self.connectors.iter().find(|at| at.is(host, port)) {
            return Some(http(Reason::Connector, endpoint.private));
        }
        if WEB_PORTS.contains(&port) && self.mirrors_of(host).next().is_some() {
            return Some(http(Reason::Redirect, false));
        }
        if let Some(mirror) = self.mirrors.iter().find(|m| m.endpoint.is(host, port)) {
            return Some(http(Reason::Mirror, mirror.endpoint.private));
        }
        let allowing = self.rules.iter().filter(|rule| rule.allows(host, port));
        // The stricter of two equals decides, so that the order of rules never matters.
        let strictness = |rule: &Rule| Reverse((rule.protocol_on(port), rule.private));
        let rule = allowing.max_by_key(|rule| (rule.target.specificity(), strictness(rule)))?;
        Some(Grant {
            reason: Reason::Rule(rule.target.clone()),
            protocol: rule.protocol_on(port),
            private: rule.private,
        })
    }
}
