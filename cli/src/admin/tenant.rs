//! `bulkhead tenant`.

use anyhow::{Result, ensure};
use bulkhead_server::admin::TenantChange;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::{Client, seconds, values};
use crate::developer::output::{Column, Format};

const COLUMNS: &[Column] = &[
    ("NAME", "/name"),
    ("ID", "/id"),
    ("SANDBOXES", "/quotas/sandboxes"),
    ("VCPUS", "/quotas/vcpus"),
    ("MEMORY MIB", "/quotas/memory_mib"),
    ("DISK MIB", "/quotas/disk_mib"),
    ("SNAPSHOT MIB", "/quotas/snapshot_mib"),
    ("REQUESTS/S", "/quotas/requests_per_s"),
];

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Create a tenant, with an encryption key of its own
    Create {
        name: String,
        #[command(flatten)]
        format: Format,
    },
    /// List the tenants and their quotas
    #[command(visible_alias = "list")]
    Ls(Format),
    /// Change a tenant's quotas and settings
    Set {
        name: String,
        #[command(flatten)]
        format: Format,
        #[command(flatten)]
        changes: Changes,
    },
    /// Destroy a tenant's key, sandboxes, snapshots and volumes, for good
    Delete {
        name: String,
        /// The tenant's name again
        #[arg(long, value_name = "NAME")]
        confirm: String,
        #[command(flatten)]
        format: Format,
    },
}

#[derive(Debug, clap::Args, Serialize)]
pub struct Changes {
    /// Sandboxes that have a VM at one time
    #[arg(long, value_name = "N", help_heading = "Quotas")]
    sandboxes: Option<u64>,
    /// Their vCPUs
    #[arg(long, value_name = "N", help_heading = "Quotas")]
    vcpus: Option<u64>,
    /// Their memory
    #[arg(long, value_name = "MIB", help_heading = "Quotas")]
    memory_mib: Option<u64>,
    /// The sizes of all disks and volumes
    #[arg(long, value_name = "MIB", help_heading = "Quotas")]
    disk_mib: Option<u64>,
    /// What snapshots take up in the store
    #[arg(long, value_name = "MIB", help_heading = "Quotas")]
    snapshot_mib: Option<u64>,
    /// API calls in a second
    #[arg(long, value_name = "N", help_heading = "Quotas")]
    requests_per_s: Option<u32>,
    /// The time between rolling snapshots, such as 60s
    #[arg(long = "snapshot-interval", value_name = "TIME", value_parser = seconds, help_heading = "Settings")]
    snapshot_interval_s: Option<u32>,
    /// How long rolling snapshots are kept, such as 7d
    #[arg(long = "snapshot-retention", value_name = "TIME", value_parser = seconds, help_heading = "Settings")]
    snapshot_retention_s: Option<u32>,
    /// Keep every rolling snapshot for that long, instead of thinning them out
    #[arg(long, value_name = "BOOL", help_heading = "Settings")]
    keep_all_snapshots: Option<bool>,
    /// VMs kept ready for each template and size in use
    #[arg(long, value_name = "N", help_heading = "Settings")]
    warm_pool: Option<u8>,
    /// Whether sandboxes' ports may answer those who have no credential
    #[arg(long, value_name = "WHEN", value_parser = ["never", "on_request", "by_default"], help_heading = "Settings")]
    public_ports: Option<String>,
}

impl Command {
    pub async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Create { name, format } => {
                format.details(&json!(client.create_tenant(&name).await?))
            }
            Self::Delete {
                name,
                confirm,
                format,
            } => {
                ensure!(confirm == name, "--confirm must repeat the tenant's name");
                client.delete_tenant(&name).await?;
                format.details(&json!({ "deleted": name }))
            }
            Self::Ls(format) => format.list(values(&client.tenants().await?), COLUMNS),
            Self::Set {
                name,
                format,
                changes,
            } => {
                let mut changes: Map<String, Value> = serde_json::from_value(json!(changes))?;
                changes.retain(|_, value| !value.is_null());
                ensure!(!changes.is_empty(), "name something to change; see --help");
                let tenant = client
                    .change_tenant(&TenantChange { name, changes })
                    .await?;
                format.details(&json!(tenant))
            }
        }
    }
}
