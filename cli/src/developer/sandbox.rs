//! `bulkhead sandbox`.

use std::process::ExitCode;

use anyhow::Result;
use bulkhead_protocol::{SandboxId, SnapshotId};
use reqwest::Method;
use serde_json::{Value, json};

use super::{
    Client, copy, exec, forward, given, lineage, object,
    output::{Column, Format, cell},
    pair, variable,
};

const COLUMNS: [Column; 8] = [
    ("ID", "/id"),
    ("STATE", "/state"),
    ("TEMPLATE", "/template"),
    ("VMM", "/vmm"),
    ("VCPUS", "/vcpus"),
    ("MEMORY MIB", "/memory_mib"),
    ("CREATED", "/created_at"),
    ("METADATA", "/metadata"),
];

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Create a sandbox, and print its id
    Create {
        #[command(flatten)]
        shape: Shape,
        #[command(flatten)]
        lifetime: Lifetime,
        /// Set a variable for every command; NAME alone passes on your own
        #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = variable)]
        env: Vec<(String, String)>,
        #[command(flatten)]
        format: Format,
    },
    /// List sandboxes, newest first
    Ls {
        /// Only those in this state
        #[arg(long, value_parser = ["creating", "running", "paused", "suspended", "failed"])]
        state: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Describe a sandbox
    Show(Target),
    /// Run a command in a sandbox, and pass on its exit code
    Exec(exec::Exec),
    /// Open a terminal in a sandbox
    Shell(exec::Shell),
    /// Copy a file into or out of a sandbox
    Cp(copy::Copy),
    /// Carry connections to a port here to a port of a sandbox
    Forward(forward::Forward),
    /// Delete sandboxes
    Rm {
        #[arg(required = true)]
        sandboxes: Vec<SandboxId>,
    },
    /// Freeze a sandbox, keeping its memory on the node
    Pause(Target),
    /// Save a sandbox to the store, and end its VM
    Suspend(Target),
    /// Continue a paused, suspended or failed sandbox
    Resume {
        #[command(flatten)]
        target: Target,
        /// The snapshot from which a failed sandbox continues
        #[arg(long)]
        snapshot: Option<SnapshotId>,
    },
    /// Take a snapshot of memory, disk and volumes, and print its id
    Snapshot {
        #[command(flatten)]
        target: Target,
        /// A name to know it by
        #[arg(long)]
        name: Option<String>,
    },
    /// Copy a sandbox with its running processes, and print the copies' ids
    Fork {
        #[command(flatten)]
        target: Target,
        /// How many copies to make
        #[arg(long, default_value_t = 1)]
        count: u32,
    },
    /// Return a sandbox to one of its snapshots
    Rollback {
        #[command(flatten)]
        target: Target,
        snapshot: SnapshotId,
    },
    /// Show where a sandbox came from, and what came from it
    Lineage(Target),
}

#[derive(Debug, clap::Args)]
pub struct Target {
    sandbox: SandboxId,
    #[command(flatten)]
    format: Format,
}

impl Target {
    async fn post(&self, client: &Client, route: &str, body: Value) -> Result<Value> {
        client
            .sandbox(Method::POST, self.sandbox, route)
            .json(&given(body))
            .value()
            .await
    }

    async fn change_state(&self, client: &Client, route: &str, body: Value) -> Result<()> {
        self.format
            .field(&self.post(client, route, body).await?, "state")
    }
}

/// What a new sandbox is made of.
#[derive(Debug, clap::Args)]
pub struct Shape {
    /// Start from this template [default: base]
    #[arg(long, conflicts_with = "snapshot")]
    template: Option<String>,
    /// Start from this snapshot
    #[arg(long)]
    snapshot: Option<SnapshotId>,
    /// The number of virtual CPUs
    #[arg(long, value_name = "N")]
    vcpus: Option<u32>,
    /// The size of its memory
    #[arg(long, value_name = "MIB")]
    memory_mib: Option<u32>,
    /// The size of its disk
    #[arg(long, value_name = "MIB")]
    disk_mib: Option<u32>,
    /// Mount a volume
    #[arg(long = "volume", value_name = "VOLUME=PATH", value_parser = pair)]
    volumes: Vec<(String, String)>,
    /// Label the sandbox; labels are stored in clear
    #[arg(long, value_name = "NAME=VALUE", value_parser = pair)]
    metadata: Vec<(String, String)>,
}

impl Shape {
    /// The request to create such a sandbox, with `more` fields.
    pub fn request(&self, mut more: Value) -> Value {
        let mount = |(volume, path): &_| json!({ "volume": volume, "path": path });
        let volumes: Vec<_> = self.volumes.iter().map(mount).collect();
        more["template"] = json!(self.template);
        more["snapshot"] = json!(self.snapshot);
        more["vcpus"] = json!(self.vcpus);
        more["memory_mib"] = json!(self.memory_mib);
        more["disk_mib"] = json!(self.disk_mib);
        more["volumes"] = json!((!volumes.is_empty()).then_some(volumes));
        more["metadata"] = json!(object(&self.metadata));
        given(more)
    }
}

#[derive(Debug, clap::Args, serde::Serialize)]
pub struct Lifetime {
    /// How long it may go unused; 0 for ever
    #[arg(long = "idle-timeout", value_name = "SECONDS")]
    idle_timeout_s: Option<u32>,
    /// What happens then
    #[arg(long, value_parser = ["suspend", "pause", "delete"])]
    on_idle: Option<String>,
    /// How long it may exist; 0 for ever
    #[arg(long = "max-lifetime", value_name = "SECONDS")]
    max_lifetime_s: Option<u32>,
    /// Whether using it resumes it
    #[arg(long, value_name = "BOOL")]
    wake_on_access: Option<bool>,
    /// Whether it is snapshotted while it is active
    #[arg(long, value_name = "BOOL")]
    rolling_snapshots: Option<bool>,
}

impl Command {
    pub async fn run(self, client: &Client) -> Result<ExitCode> {
        match self {
            Self::Exec(exec) => return Ok(exec::exit_code(exec.run(client).await)),
            Self::Shell(shell) => return Ok(exec::exit_code(shell.run(client).await)),
            Self::Forward(forward) => forward.run(client).await?,
            Self::Cp(copy) => copy.run(client).await?,
            Self::Create {
                shape,
                lifetime,
                env,
                format,
            } => {
                let mut more = json!(lifetime);
                more["env"] = json!(object(&env));
                let call = client
                    .call(Method::POST, &["sandboxes"])
                    .json(&shape.request(more));
                format.field(&call.value().await?, "id")?;
            }
            Self::Ls { state, format } => {
                let call = client
                    .call(Method::GET, &["sandboxes"])
                    .query("state", state);
                format.list(call.items().await?, &COLUMNS)?;
            }
            Self::Show(Target { sandbox, format }) => {
                format.details(&client.sandbox(Method::GET, sandbox, "").value().await?)?;
            }
            Self::Rm { sandboxes } => {
                return Ok(super::each(sandboxes, async |id| client.delete(id).await).await);
            }
            Self::Pause(target) => target.change_state(client, "pause", json!({})).await?,
            Self::Suspend(target) => target.change_state(client, "suspend", json!({})).await?,
            Self::Resume { target, snapshot } => {
                target
                    .change_state(client, "resume", json!({ "snapshot": snapshot }))
                    .await?;
            }
            Self::Rollback { target, snapshot } => {
                target
                    .change_state(client, "rollback", json!({ "snapshot": snapshot }))
                    .await?;
            }
            Self::Snapshot { target, name } => {
                let snapshot = target
                    .post(client, "snapshots", json!({ "name": name }))
                    .await?;
                target.format.field(&snapshot, "id")?;
            }
            Self::Fork { target, count } => {
                let forks = &target
                    .post(client, "fork", json!({ "count": count }))
                    .await?["items"];
                let ids = forks
                    .as_array()
                    .into_iter()
                    .flatten()
                    .map(|fork| cell(&fork["id"]));
                target
                    .format
                    .either(forks, &ids.collect::<Vec<_>>().join("\n"))?;
            }
            Self::Lineage(Target { sandbox, format }) => {
                lineage::show(client, sandbox, format).await?
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
