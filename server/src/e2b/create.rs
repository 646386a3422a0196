//! A request for a new sandbox, in Bulkhead's terms.

use bulkhead_protocol::Env;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Map, Value};

use super::{DEFAULT_TIMEOUT_S, network::Network, snapshots, wire::unsupported};
use crate::{
    App, Caller, Error, Result,
    sandboxes::{
        Metadata, NewSandbox,
        term::{AtEnd, Term},
    },
    volumes::{Attachment, access},
};

const RESERVED: &str = "bulkhead.";
const USER: &str = "bulkhead.user";
const CONNECTORS: &str = "bulkhead.connectors";

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Create {
    #[serde(rename = "templateID")]
    template: String,
    timeout: Option<u32>,
    metadata: Option<Metadata>,
    env_vars: Option<Env>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    paused_retention_seconds: Option<i64>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<Network>,
    volume_mounts: Option<Vec<VolumeMount>>,
    iam: Option<Iam>,
    /// Every sandbox is.
    #[serde(rename = "secure")]
    _secure: Option<bool>,
    /// The SDK itself starts the template's `mcp-gateway`, and fails if there is none.
    #[serde(rename = "mcp")]
    _mcp: Option<IgnoredAny>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct AutoResume {
    enabled: bool,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct VolumeMount {
    name: String,
    path: String,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Iam {
    #[serde(default)]
    tokens: Map<String, Value>,
}

impl Create {
    pub async fn translate(self, app: &App, caller: &Caller) -> Result<NewSandbox> {
        if self.iam.is_some_and(|iam| !iam.tokens.is_empty()) {
            let instead = format!("name connectors in the metadata key `{CONNECTORS}`");
            return Err(unsupported("`iam` tokens", &instead));
        }
        let at_end = match (self.auto_pause, self.auto_pause_memory) {
            (None | Some(false), _) => AtEnd::Delete,
            (Some(true), Some(false)) => AtEnd::SetAsideDisk,
            (Some(true), _) => AtEnd::SetAside,
        };
        let timeout = self.timeout.unwrap_or(DEFAULT_TIMEOUT_S);
        let term = Term::new(timeout, at_end, self.paused_retention_seconds)?;
        let metadata = self.metadata.unwrap_or_default();
        let (user, connectors) = reserved(&metadata)?;
        let mut network = self.network.unwrap_or_default();
        network.allow_internet_access =
            network.allow_internet_access.or(self.allow_internet_access);
        let narrowing = network.narrowing(app, caller).await?;
        let snapshot = snapshots::meant_by(app, caller, &self.template).await?;

        let mut volumes = Vec::new();
        for VolumeMount { name, path } in self.volume_mounts.unwrap_or_default() {
            access::close(app, caller, &name).await?;
            volumes.push(Attachment { volume: name, path });
        }
        Ok(NewSandbox {
            template: snapshot.is_none().then_some(self.template),
            snapshot,
            env: self.env_vars,
            metadata: Some(metadata),
            vcpus: self.cpu_count,
            memory_mib: self.memory_mb,
            volumes: Some(volumes),
            network: Some(narrowing),
            user,
            connectors,
            ports: Some(network.exposure()),
            term,
            idle_timeout_s: Some(0),
            wake_on_access: Some(self.auto_resume.is_some_and(|it| it.enabled)),
            ..NewSandbox::default()
        })
    }
}

/// The end user and the connectors.
fn reserved(metadata: &Metadata) -> Result<(Option<String>, Option<Vec<String>>)> {
    let is_unknown = |key: &String| key.starts_with(RESERVED) && key != USER && key != CONNECTORS;
    if metadata.keys().any(is_unknown) {
        return Err(Error::invalid(format!(
            "of the metadata keys that begin with `{RESERVED}`, there are `{USER}` and `{CONNECTORS}`"
        )));
    }
    let connectors = metadata.get(CONNECTORS).map(|list| {
        let names = list
            .split(',')
            .map(str::trim)
            .filter(|name| !name.is_empty());
        names.map(str::to_owned).collect()
    });
    Ok((metadata.get(USER).cloned(), connectors))
}
