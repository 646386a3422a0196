//! What a node reports, and the leases that it gets in return.

use std::{fmt, net::SocketAddr, str::FromStr, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Captured, Generation, Platform, VmStatus};
use crate::{InvalidId, SandboxId, SnapshotId, StoreId, TenantId, software::Versions};

pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);
/// How long after sending a heartbeat that was answered a node may run VMs.
pub const RUN_LEASE: Duration = Duration::from_secs(30);
/// How long after a node's last heartbeat its VMs are certainly frozen.
pub const NODE_LOST_AFTER: Duration = Duration::from_secs(45);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Heartbeat {
    /// With the clock, its [`Greeting`](crate::membership::Greeting).
    pub version: u32,
    pub clock_millis: Option<u64>,
    /// A node of the previous release does not say.
    pub run: Option<Run>,
    /// Where the node listens.
    pub address: SocketAddr,
    pub platform: Platform,
    /// Further versions of its VMM, whose memory images it can load.
    #[serde(default)]
    pub older_vmms: Vec<String>,
    pub encryption: Encryption,
    /// What the sizes of the node's sandboxes may add up to.
    pub memory_mib: u64,
    pub templates: Vec<String>,
    #[serde(default)]
    pub versions: Versions,
    pub vms: Vec<VmStatus>,
    /// The snapshots in open containers, other than those of the node's current templates.
    pub snapshots: Vec<LocalSnapshot>,
    /// Every container on the node's disk, locked or not.
    pub containers: Vec<ContainerId>,
    pub saved: Vec<Saved>,
}

/// Tells one node process from any other that has the same identity.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    /// The host kernel's boot id.
    pub boot: String,
    pub began_millis: u64,
}

/// A node has one container for each version of a tenant's key that it has used.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ContainerId {
    pub tenant: TenantId,
    pub key_version: u32,
}

impl fmt::Display for ContainerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.tenant, self.key_version)
    }
}

impl FromStr for ContainerId {
    type Err = InvalidId;

    fn from_str(text: &str) -> Result<Self, InvalidId> {
        let (tenant, version) = text.split_once('-').ok_or(InvalidId)?;
        Ok(Self {
            tenant: tenant.parse()?,
            key_version: version.parse().or(Err(InvalidId))?,
        })
    }
}

/// A VM that the node saved into its container and stopped, because the key lease had ended.
/// The snapshot is nowhere else yet.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Saved {
    pub vm: VmStatus,
    pub snapshot: SnapshotId,
    pub captured: Captured,
}

/// How a node opens LUKS containers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Encryption {
    DmCrypt,
    /// Through `qemu-storage-daemon`, on a kernel without dm-crypt.
    Userspace,
}

impl fmt::Display for Encryption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::DmCrypt => "dm_crypt",
            Self::Userspace => "userspace",
        })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LocalSnapshot {
    pub tenant: TenantId,
    pub id: SnapshotId,
}

/// The answer to a heartbeat, which grants the [`RUN_LEASE`].
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Lease {
    /// Local copies that nothing on this node builds on any more.
    pub evict: Vec<LocalSnapshot>,
    /// A container that is left out runs down the key lease that it has.
    pub containers: Vec<(ContainerId, Verdict)>,
    /// VMs that no sandbox stands for. A node whose lease had lapsed ends them before it thaws any.
    #[serde(default)]
    pub stale: Vec<(SandboxId, Generation)>,
    /// The store, if it is a directory. A node that has this very one needs no server to reach it.
    #[serde(default)]
    pub store_directory: Option<StoreId>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Verdict {
    /// The key lease: the container may stay unlocked this long after the heartbeat was sent.
    /// Then the node freezes its VMs, saves them, stops them and locks it.
    Keep { millis: u64 },
    /// Its key has been replaced, or its tenant deleted.
    Destroy,
}
