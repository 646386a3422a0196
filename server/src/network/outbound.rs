//! The server's own calls: to key services, identity providers, SIEMs and connectors' services.
//!
//! All take the site's resolvers and proxy. The settings are read for each connection, so a change
//! applies at once, on every server.

use std::{io, net::IpAddr, sync::Arc};

use async_trait::async_trait;
use bulkhead_net::{ConnectError, Guard, HttpClient, Outbound};
use bulkhead_protocol::egress::{Denial, Host};
use tokio::net::TcpStream;

use super::site::{self, Site};
use crate::{App, Error, Result, app::WeakApp, audit::Chain, manage::trust};

/// Where a call may go, which depends on who chose its address.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reach {
    /// A tenant's admin did: within the bounds, or to a service that the operator lists.
    Bound,
    /// An operator or root on the host did.
    Anywhere,
}

impl From<Chain> for Reach {
    fn from(owner: Chain) -> Self {
        owner.tenant().map_or(Self::Anywhere, |_| Self::Bound)
    }
}

/// For URLs that a tenant's admin chose, `http` ones too. It trusts the site's authorities and
/// `extra_ca` (PEM).
pub(crate) async fn client(app: &App, extra_ca: Option<&str>) -> Result<HttpClient> {
    let ca = trust::bundle(app).await? + "\n" + extra_ca.unwrap_or_default();
    let client = HttpClient::new(&ca, guard(app, Reach::Bound));
    Ok(client.map_err(Error::internal)?.allow_plain_http())
}

pub(crate) fn guard(app: &App, reach: Reach) -> Arc<dyn Guard> {
    let app = app.downgrade();
    Arc::new(SiteGuard { app, reach })
}

#[derive(Debug)]
struct SiteGuard {
    /// Key providers hold a guard, and the app holds them.
    app: WeakApp,
    reach: Reach,
}

#[async_trait]
impl Guard for SiteGuard {
    async fn open(&self, host: &Host, port: u16) -> io::Result<TcpStream> {
        let app = self.app.upgrade().ok_or(io::ErrorKind::Interrupted)?;
        let site = site::load(&app).await.map_err(|error| {
            tracing::error!(%error, "cannot read the site's network settings");
            io::Error::other("the site's network settings cannot be read")
        })?;
        let admit = |address| match self.reach {
            Reach::Bound => admit(&site, host, address, port),
            Reach::Anywhere => Ok(()),
        };
        let outbound = Outbound::new(site.route.clone());
        match outbound.connect(host, port, admit).await {
            Err(ConnectError::Denied(denial)) => Err(io::Error::other(format!(
                "{denial}; ask the operator to list {host}:{port} as a service under Network"
            ))),
            connected => connected.map_err(io::Error::other),
        }
    }
}

fn admit(site: &Site, host: &Host, address: Option<IpAddr>, port: u16) -> Result<(), Denial> {
    let is_listed = |host: &Host| site.services.iter().any(|at| at.covers(host, port));
    match address {
        _ if is_listed(host) => Ok(()),
        Some(address) if is_listed(&Host::Address(address)) => Ok(()),
        Some(address) => site.bounds.check(host, Some(address), port),
        None => site.bounds.check_unresolved(host, port),
    }
}

#[cfg(test)]
mod tests {
    use bulkhead_protocol::egress::Bounds;

    use super::*;

    #[test]
    fn a_call_stays_within_the_bounds_unless_its_service_is_listed() {
        let targets = |all: &[&str]| all.iter().map(|text| text.parse().unwrap()).collect();
        let site = Site {
            bounds: Bounds {
                allow: targets(&["*.example.com", "10.1.0.0/16"]),
                deny: targets(&["10.1.9.0/24"]),
                own: vec!["10.1.0.5".parse().unwrap()],
            },
            services: targets(&["vault.corp:8200", "127.0.0.1:8200"]),
            mirrors: Vec::new(),
            image_mirror: None,
            route: Default::default(),
        };
        let (outside, reserved) = (Err(Denial::OutsideBounds), Err(Denial::ReservedAddress));
        for (host, address, port, expected) in [
            ("idp.example.com", "203.0.113.1", 443, &Ok(())),
            ("idp.example.com", "", 443, &Ok(())),
            ("idp.example.com", "169.254.169.254", 443, &reserved),
            ("idp.example.com", "::ffff:127.0.0.1", 443, &reserved),
            ("idp.example.com", "10.1.0.5", 443, &reserved),
            ("idp.example.com", "10.1.9.1", 443, &outside),
            ("idp.corp", "10.1.2.3", 443, &Ok(())),
            ("idp.corp", "10.2.2.3", 443, &outside),
            // A range says nothing of a name that only the proxy can resolve.
            ("idp.corp", "", 443, &outside),
            ("vault.corp", "10.1.0.5", 8200, &Ok(())),
            ("vault.corp", "10.1.0.5", 8201, &reserved),
            ("localhost", "127.0.0.1", 8200, &Ok(())),
            ("localhost", "127.0.0.1", 5432, &reserved),
        ] {
            let verdict = admit(&site, &host.parse().unwrap(), address.parse().ok(), port);
            assert_eq!(&verdict, expected, "{host} at {address}:{port}");
        }
    }
}
