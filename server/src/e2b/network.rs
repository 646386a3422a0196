//! E2B's network options, as a narrowing of the tenant's rules.
//!
//! E2B allows everything, less `denyOut`, plus `allowOut`. Here "everything" is what the tenant allows.

use bulkhead_protocol::egress::{Narrowing, Pattern, Target};
use ipnet::IpNet;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Map, Value, json};

use super::wire::unsupported;
use crate::{App, Caller, Result, network::narrowing, ports::Exposure, sandboxes::Sandbox};

const ALL_TRAFFIC: &str = "0.0.0.0/0";

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Network {
    allow_out: Vec<Target>,
    deny_out: Vec<Target>,
    #[serde(rename = "allow_internet_access")]
    pub allow_internet_access: Option<bool>,
    dns_servers: Vec<IgnoredAny>,
    rules: Map<String, Value>,
    egress_proxy: Option<IgnoredAny>,
    allow_public_traffic: Option<bool>,
    mask_request_host: Option<String>,
    expose_localhost_ports: Option<bool>,
    https_ports: Vec<u16>,
}

impl Network {
    pub async fn narrowing(&self, app: &App, caller: &Caller) -> Result<Narrowing> {
        if !self.rules.is_empty() {
            let instead = "a connector adds credentials to requests, outside the sandbox";
            return Err(unsupported("`rules` that transform requests", instead));
        }
        if self.egress_proxy.is_some() {
            let instead = "the operator sets one upstream proxy for the site";
            return Err(unsupported("`egressProxy`", instead));
        }
        if !self.dns_servers.is_empty() {
            return Err(unsupported(
                "`dnsServers`",
                "its gateway answers every query",
            ));
        }
        let (allow, deny) = (Some(self.allow_out.clone()), self.deny_out.clone());
        narrowing::check(&Narrowing { allow, deny })?;
        narrowing::check_allowed(app, caller, &self.allow_out).await?;
        Ok(self.translated())
    }

    pub fn exposure(&self) -> Exposure {
        Exposure {
            public: self.allow_public_traffic,
            host: self.mask_request_host.clone(),
            loopback: self.expose_localhost_ports,
            https_ports: self.https_ports.clone(),
        }
    }

    /// In a narrowing a denial wins, so what is allowed is cut out of the denied ranges.
    fn translated(&self) -> Narrowing {
        if self.allow_internet_access == Some(false) || self.deny_out.iter().any(is_everything) {
            let is_open = self.allow_out.iter().any(is_everything);
            let allow = (!is_open).then(|| self.allow_out.clone());
            let deny = Vec::new();
            return Narrowing { allow, deny };
        }
        let holes: Vec<_> = self.allow_out.iter().filter_map(range).collect();
        let deny = self.deny_out.iter().flat_map(|denied| match range(denied) {
            Some(whole) => without(whole, &holes),
            None => vec![denied.clone()],
        });
        Narrowing {
            allow: None,
            deny: deny.collect(),
        }
    }
}

/// What the SDKs show of a sandbox's network.
pub fn describe(sandbox: &Sandbox, public: bool) -> Value {
    let (Narrowing { allow, deny }, ports) = (&sandbox.network, &sandbox.ports);
    let mut denied: Vec<_> = deny.iter().map(Target::to_string).collect();
    denied.extend(allow.iter().map(|_| ALL_TRAFFIC.to_owned()));
    let mut network = json!({
        "allowOut": allow.as_deref().unwrap_or_default(),
        "denyOut": denied,
        "allowPublicTraffic": public,
        "exposeLocalhostPorts": ports.loopback != Some(false),
        "httpsPorts": ports.https_ports,
    });
    if let Some(mask) = &ports.host {
        network["maskRequestHost"] = json!(mask);
    }
    network
}

fn range(target: &Target) -> Option<IpNet> {
    match target.pattern {
        Pattern::Range(range) if target.ports.is_none() => Some(range),
        _ => None,
    }
}

/// To E2B that range is every name too.
fn is_everything(target: &Target) -> bool {
    matches!(range(target), Some(IpNet::V4(range)) if range.prefix_len() == 0)
}

fn without(whole: IpNet, holes: &[IpNet]) -> Vec<Target> {
    if holes.iter().any(|hole| hole.contains(&whole)) {
        return Vec::new();
    }
    if !holes.iter().any(|hole| whole.contains(hole)) {
        let (pattern, ports) = (Pattern::Range(whole), None);
        return vec![Target { pattern, ports }];
    }
    let halves = whole.subnets(whole.prefix_len() + 1).into_iter().flatten();
    halves.flat_map(|half| without(half, holes)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn translated(network: Value) -> Value {
        let network: Network = serde_json::from_value(network).unwrap();
        json!(network.translated())
    }

    #[test]
    fn allowing_narrows_only_beside_a_denial_of_everything() {
        let only = json!({ "allow": ["a.test"], "deny": [] });
        let listed =
            |rest: (&str, Value)| translated(json!({ "allowOut": ["a.test"], rest.0: rest.1 }));
        assert_eq!(listed(("denyOut", json!([ALL_TRAFFIC]))), only);
        assert_eq!(listed(("allow_internet_access", json!(false))), only);
        assert_eq!(listed(("denyOut", json!([]))), json!(Narrowing::default()));
    }

    #[test]
    fn what_is_allowed_is_cut_out_of_a_denied_range() {
        let network = json!({ "allowOut": ["10.0.0.2"], "denyOut": ["10.0.0.0/29", "10.0.0.2"] });
        assert_eq!(
            translated(network)["deny"],
            json!(["10.0.0.0/31", "10.0.0.3", "10.0.0.4/30"])
        );
    }
}
