//! Which port of which sandbox a request is for.

use std::net::IpAddr;

use axum::http::{HeaderMap, Uri, header, uri::Authority};
use bulkhead_protocol::SandboxId;

use crate::{Code, Error, Result, sandboxes};

pub(super) const OWN_HEADERS: [&str; 2] = ["bulkhead-sandbox-id", "bulkhead-sandbox-port"];
pub(super) const E2B_HEADERS: [&str; 2] = ["e2b-sandbox-id", "e2b-sandbox-port"];
/// Leaves room for the longest label within DNS's 253 bytes.
const MAX_DOMAIN_BYTES: usize = 189;
/// Under a country's domain these are registries, such as `co.uk`, for which no cookie can be set.
const REGISTRIES: [&str; 9] = ["ac", "co", "com", "edu", "go", "gov", "net", "or", "org"];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Address {
    pub sandbox: SandboxId,
    pub port: u16,
}

/// The name under which each port of each sandbox has a host of its own.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Domain {
    name: String,
    authority: String,
    has_port: bool,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum DomainError {
    #[error("`sandbox_domain` must be like `sandboxes.example` or `sandboxes.example:443`")]
    Malformed,
    #[error(
        "pages under `sandbox_domain` could set cookies for {0}, a name of the portal; \
         choose a domain that has no parent in common with it but the top-level one"
    )]
    BesidePortal(String),
}

impl Domain {
    /// `names` are the portal's, besides the host's own name.
    pub fn new(text: &str, names: &[String]) -> Result<Self, DomainError> {
        let text = text.to_ascii_lowercase();
        let (name, port) = match text.split_once(':') {
            Some((name, port)) => (name, Some(parse_port(port).ok_or(DomainError::Malformed)?)),
            None => (text.as_str(), None),
        };
        let name = name.trim_end_matches('.');
        if !name.contains('.')
            || name.len() > MAX_DOMAIN_BYTES
            || name.starts_with('*')
            || name.parse::<IpAddr>().is_ok()
            || !bulkhead_net::Authority::can_certify(name)
        {
            return Err(DomainError::Malformed);
        }
        let wildcard = format!("*.{name}");
        let portal = names.iter().map(|name| name.to_ascii_lowercase());
        let mut portal = portal.chain(crate::certificates::host_name());
        if let Some(own) = portal.find(|own| *own != wildcard && is_within(own, site_of(name))) {
            return Err(DomainError::BesidePortal(own));
        }
        let domain = Self {
            name: name.to_owned(),
            authority: name.to_owned(),
            has_port: false,
        };
        Ok(match port {
            Some(port) => domain.or_port(port),
            None => domain,
        })
    }

    /// Clients come to `port`, unless the configuration has named one.
    pub(crate) fn or_port(mut self, port: u16) -> Self {
        if !std::mem::replace(&mut self.has_port, true) && port != 443 {
            self.authority = format!("{}:{port}", self.name);
        }
        self
    }

    pub(crate) fn wildcard(&self) -> String {
        format!("*.{}", self.name)
    }

    pub(super) fn authority(&self) -> &str {
        &self.authority
    }

    pub(super) fn origin(&self, Address { sandbox, port }: Address) -> String {
        format!("https://{port}-{sandbox}.{}", self.authority)
    }
}

fn is_within(host: &str, domain: &str) -> bool {
    let rest = host.trim_end_matches('.').strip_suffix(domain);
    rest.is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

/// The widest domain for which a page under `name` can set a cookie.
fn site_of(name: &str) -> &str {
    let labels: Vec<_> = name.rsplit('.').collect();
    let is_registry =
        matches!(labels[..], [top, second, ..] if top.len() == 2 && REGISTRIES.contains(&second));
    let dots = name.rmatch_indices('.').nth(1 + usize::from(is_registry));
    dots.map_or(name, |(dot, _)| &name[dot + 1..])
}

pub(super) fn parse_port(text: &str) -> Option<u16> {
    let port: u16 = text.parse().ok()?;
    // One spelling, or one port would have several origins.
    (port != 0 && port.to_string() == text).then_some(port)
}

/// How a request names its sandbox.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Naming {
    /// By a host of the port's own, with this authority.
    Host(String),
    /// By headers, on the portal's host.
    Headers,
}

/// The host that a request names, read as the portal reads it.
pub(crate) fn authority(uri: &Uri, headers: &HeaderMap) -> Option<Authority> {
    let host = || Authority::try_from(headers.get(header::HOST)?.as_bytes()).ok();
    uri.authority().cloned().or_else(host)
}

/// `None` for a request to the appliance itself, which no name within `domain` ever is.
pub(super) fn of(
    domain: Option<&Domain>,
    uri: &Uri,
    headers: &HeaderMap,
) -> Option<(Naming, Result<Address>)> {
    if let (Some(domain), Some(authority)) = (domain, authority(uri, headers))
        && let host = authority.host().to_ascii_lowercase()
        && is_within(&host, &domain.name)
    {
        let naming = Naming::Host(authority.as_str().to_ascii_lowercase());
        return Some((naming, in_host(&host, domain)));
    }
    let is_used = |names: &[&str; 2]| names.iter().any(|&name| headers.contains_key(name));
    let names = [OWN_HEADERS, E2B_HEADERS].into_iter().find(is_used)?;
    Some((Naming::Headers, in_headers(headers, names)))
}

fn in_host(host: &str, domain: &Domain) -> Result<Address> {
    let parse = || {
        let label = host.trim_end_matches('.').strip_suffix(&domain.name)?;
        let (port, sandbox) = label.strip_suffix('.')?.split_once('-')?;
        Some((parse_port(port)?, sandbox))
    };
    let (port, sandbox) = parse().ok_or_else(|| {
        let detail = format!("hosts here are named <port>-<sandbox>.{}", domain.name);
        Error::new(Code::InvalidRequest, detail)
    })?;
    let sandbox = sandbox.parse().map_err(|_| sandboxes::not_found())?;
    Ok(Address { sandbox, port })
}

fn in_headers(headers: &HeaderMap, [id, port]: [&str; 2]) -> Result<Address> {
    let text = |name| {
        let values: Vec<_> = headers.get_all(name).iter().collect();
        let text = match values[..] {
            [value] => value.to_str().ok(),
            _ => None,
        };
        text.ok_or_else(|| Error::invalid(format!("send `{id}` and `{port}`, once each")))
    };
    let (sandbox, port) = (text(id)?, text(port)?);
    Address::new(sandbox.parse().map_err(|_| sandboxes::not_found())?, port)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_domain_keeps_away_from_the_portal() {
        let beside = |domain, portal: &str| match Domain::new(domain, &[portal.to_owned()]) {
            Ok(_) => false,
            Err(error) => error == DomainError::BesidePortal(portal.to_lowercase()),
        };
        assert!(beside("corp.test", "portal.corp.test"));
        assert!(beside("corp.test", "corp.test"));
        assert!(beside("run.corp.test", "Portal.Corp.test."));
        assert!(beside("a.run.corp.test", "*.b.corp.test"));
        assert!(beside("run.corp.co.uk", "portal.corp.co.uk"));
        assert!(!beside("run.corp.co.uk", "portal.other.co.uk"));
        assert!(!beside("corp-run.test", "portal.corp.test"));
        assert!(!beside("corp.test", "portal.mycorp.test"));
        assert!(!beside("run.test", "*.run.test"));
        assert!(!beside("run.localhost", "localhost"));
    }

    #[test]
    fn a_domain_is_a_name_and_perhaps_a_port() {
        let shown = |text| Domain::new(text, &[]).map(|domain| domain.or_port(8443).authority);
        assert_eq!(shown("Run.Test.").unwrap(), "run.test:8443");
        assert_eq!(shown("run.test:443").unwrap(), "run.test");
        assert_eq!(shown("run.test:9").unwrap(), "run.test:9");
        for text in [
            "",
            "test",
            "*.a.test",
            "10.0.0.1",
            "https://a.test",
            "a.b:0",
        ] {
            assert_eq!(shown(text), Err(DomainError::Malformed), "{text}");
        }
    }

    #[test]
    fn no_name_within_the_domain_is_the_appliance() {
        let (domain, id) = (Domain::new("run.test", &[]).unwrap(), SandboxId::random());
        let port = |host: &str| {
            let headers = HeaderMap::from_iter([(header::HOST, host.parse().unwrap())]);
            let found = of(Some(&domain), &Uri::from_static("/"), &headers);
            found.map(|(_, address)| address.ok().map(|address| address.port))
        };
        assert_eq!(port(&format!("80-{id}.RUN.test.:8443")), Some(Some(80)));
        for label in ["080", "0", "+80", "65536", "a.80"] {
            assert_eq!(port(&format!("{label}-{id}.run.test")), Some(None));
        }
        assert_eq!(port("run.test"), Some(None));
        assert_eq!(port("api.run.test"), Some(None));
        assert_eq!(port("rerun.test"), None);
    }
}
