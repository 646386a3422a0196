//! What a sandbox asks for its ports, and what its tenant allows.

use axum::http::uri::Authority;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{AGENT_PORT, INTERPRETER_PORT};
use crate::{Code, Error, Result, tenants::Settings};

const PORT_VARIABLE: &str = "${PORT}";
const MAX_HOST_BYTES: usize = 260;
const MAX_HTTPS_PORTS: usize = 128;

/// Whether a tenant's sandboxes answer those who have no credential.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum PublicPorts {
    Never,
    /// Those that ask for it.
    #[default]
    OnRequest,
    /// All but those that decline.
    ByDefault,
}

/// How a sandbox's ports are reached over HTTP.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[schema(as = Ports)]
pub struct Exposure {
    /// Whether they need no credential. Null leaves it to the tenant's `public_ports`.
    pub public: Option<bool>,
    /// The `Host` that its servers see. `${PORT}` stands for the port.
    pub host: Option<String>,
    /// Whether servers that listen on loopback alone are reached. Null means that they are.
    pub loopback: Option<bool>,
    /// The ports whose servers speak HTTPS. Their certificates are not checked.
    pub https_ports: Vec<u16>,
}

impl Exposure {
    pub fn check(&self, settings: &Settings) -> Result<()> {
        if self.public == Some(true) && settings.public_ports == PublicPorts::Never {
            let detail = "the tenant's setting `public_ports` is `never`; use the traffic token";
            return Err(Error::new(Code::Forbidden, detail));
        }
        if let Some(host) = self.masked_host(u16::MAX)
            && (host.len() > MAX_HOST_BYTES
                || host.contains(['@', '$'])
                || host.parse::<Authority>().is_err())
        {
            return Err(Error::invalid(
                "the mask of `Host` must be a host name, with or without a port or `${PORT}`",
            ));
        }
        if self.https_ports.len() > MAX_HTTPS_PORTS {
            let detail = format!("at most {MAX_HTTPS_PORTS} ports can be marked as HTTPS");
            return Err(Error::invalid(detail));
        }
        let is_reserved = |port: &&u16| [0, AGENT_PORT, INTERPRETER_PORT].contains(port);
        match self.https_ports.iter().find(is_reserved) {
            Some(port) => Err(Error::invalid(format!("port {port} cannot speak HTTPS"))),
            None => Ok(()),
        }
    }

    /// The agent and the interpreter run whatever they are sent, so they never are.
    pub fn is_public(&self, port: u16, policy: PublicPorts) -> bool {
        let wanted = self.public.unwrap_or(policy == PublicPorts::ByDefault);
        wanted && policy != PublicPorts::Never && ![AGENT_PORT, INTERPRETER_PORT].contains(&port)
    }

    pub(super) fn masked_host(&self, port: u16) -> Option<String> {
        let mask = self.host.as_ref()?;
        Some(mask.replace(PORT_VARIABLE, &port.to_string()))
    }

    pub(super) fn reaches_loopback(&self, port: u16) -> bool {
        self.loopback != Some(false) || port == INTERPRETER_PORT
    }
}

#[cfg(test)]
mod tests {
    use super::{PublicPorts::*, *};

    #[test]
    fn a_port_is_public_only_if_both_sides_agree() {
        let public = |public, port| {
            let exposure = Exposure {
                public,
                ..Exposure::default()
            };
            [Never, OnRequest, ByDefault].map(|policy| exposure.is_public(port, policy))
        };
        assert_eq!(public(None, 80), [false, false, true]);
        assert_eq!(public(Some(true), 80), [false, true, true]);
        assert_eq!(public(Some(false), 80), [false; 3]);
        assert_eq!(public(Some(true), INTERPRETER_PORT), [false; 3]);
    }

    #[test]
    fn a_mask_is_a_host_and_nothing_more() {
        let passes = |mask: &str| {
            let exposure = Exposure {
                host: Some(mask.into()),
                ..Exposure::default()
            };
            exposure.check(&Settings::default()).is_ok()
        };
        assert!(passes("localhost:${PORT}") && passes("${PORT}-a.example"));
        for mask in ["", "a\r\nb: c", "a/b", "u@a", "${HOST}", &"a".repeat(300)] {
            assert!(!passes(mask), "{mask}");
        }
    }
}
