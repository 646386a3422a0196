//! Where a peer is dialled.

use std::{fmt, io, net::SocketAddr, str::FromStr};

use bulkhead_protocol::egress::Host;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use serde::{Deserialize, Serialize};
use tokio::net::lookup_host;

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("expected a host's name or address and a port, as in sandboxes.example.com:8443")]
pub struct InvalidAddress;

/// `HOST:PORT`. A name is looked up for each connection, and its addresses are tried in turn.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Address {
    pub host: Host,
    pub port: u16,
}

impl Address {
    pub async fn look_up(&self) -> io::Result<Vec<SocketAddr>> {
        Ok(lookup_host(self.to_string()).await?.collect())
    }
}

/// Whatever name a request has, it goes here.
impl Resolve for Address {
    fn resolve(&self, _: Name) -> Resolving {
        let address = self.clone();
        Box::pin(async move { Ok(Box::new(address.look_up().await?.into_iter()) as Addrs) })
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self {
            host: Host::Address(address.ip().to_canonical()),
            port: address.port(),
        }
    }
}

impl FromStr for Address {
    type Err = InvalidAddress;

    fn from_str(text: &str) -> Result<Self, InvalidAddress> {
        let (host, port) = text.rsplit_once(':').ok_or(InvalidAddress)?;
        let is_ambiguous = host.contains(':') && !host.starts_with('[');
        match (host.parse(), port.parse()) {
            (Ok(host), Ok(port @ 1..)) if !is_ambiguous => Ok(Self { host, port }),
            _ => Err(InvalidAddress),
        }
    }
}

impl TryFrom<String> for Address {
    type Error = InvalidAddress;

    fn try_from(text: String) -> Result<Self, InvalidAddress> {
        text.parse()
    }
}

impl From<Address> for String {
    fn from(address: Address) -> Self {
        address.to_string()
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_has_a_host_and_a_port() {
        for text in ["a.example:443", "192.0.2.1:8443", "[2001:db8::1]:8443"] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), text);
        }
        for text in ["a.example", "a:0", ":1", "2001:db8::1:1", "https://a:1"] {
            assert_eq!(text.parse::<Address>(), Err(InvalidAddress), "{text}");
        }
    }
}
