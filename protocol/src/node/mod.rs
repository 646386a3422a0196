//! What the server asks of a node, and what a node reports: JSON over HTTP/2 and mutual TLS.
//!
//! The server decides and records; the node does. A node keeps no state that the server cannot
//! see by asking, so after a time-out the server looks again instead of guessing.
//!
//! | Route on the node | Body | Reply |
//! |---|---|---|
//! | `PUT /v1/vms/{sandbox}/{generation}` | [`Start`] | [`Started`] |
//! | `GET /v1/vms/{sandbox}` | | `Option<`[`VmStatus`]`>`, after the operations in progress |
//! | `GET /v1/vms/{sandbox}/saved` | | `Option<`[`Saved`]`>` |
//! | `DELETE /v1/vms/{sandbox}/{generation}` | | `null`; stops that generation or an older one, and forgets that it was [`Saved`] |
//! | `POST …/{generation}/pause`, `/unpause` | | `null`, also if it is in that state |
//! | `POST …/{generation}/capture` | [`Capture`] | [`Captured`] |
//! | `POST …/{generation}/attach` | [`Attach`] | `null` |
//! | `POST …/{generation}/unmount`, `/detach` | [`Slot`] | `null` |
//! | `POST …/{generation}/guest` | bytes for the guest daemon | its bytes, at the same time |
//! | `DELETE /v1/containers/{tenant}/{key_version}` | | `null`; as [`Verdict::Destroy`], once it is done |
//! | `POST /v1/snapshots/{snapshot}/upload` | [`Upload`] | [`Uploaded`] |
//! | `PUT /v1/templates/{name}/{build}` | a disk, as [`DiskRun`]s | `null` |
//! | `DELETE /v1/templates/{name}` | | `null` |
//!
//! Anything but 200 carries a [`Refusal`]. A node posts its [`Heartbeat`] to [`HEARTBEAT_PATH`].

mod heartbeat;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use self::heartbeat::{
    ContainerId, Encryption, HEARTBEAT_INTERVAL, Heartbeat, Lease, LocalSnapshot, NODE_LOST_AFTER,
    RUN_LEASE, Run, Saved, Verdict,
};
use crate::{Env, Key, Part, PartRef, SandboxId, Slot, SnapshotId, TenantId, software::Software};

/// A release that asks more of a node than the last one did raises this.
pub const VERSION: u32 = 2;
/// The last release's, with whose nodes a server still works.
pub const OLDEST_VERSION: u32 = 1;
/// The first whose nodes take built templates, run builds and boot a snapshot's disk on request.
pub const TEMPLATES_VERSION: u32 = 2;
/// The first whose nodes can reach the store through a server.
pub const RELAYING_VERSION: u32 = 2;
/// The first whose nodes heed [`Lease::stale`].
pub const STALE_VERSION: u32 = 2;

/// With a build's id after it, the version of a template that a server has sent.
pub const BUILT_PREFIX: &str = "build:";

pub const HEARTBEAT_PATH: &str = "/cluster/v1/heartbeat";
/// With an object's path after it, where a node can `GET`, `HEAD` and `PUT` that object. The answer
/// for one that the store lacks is 410, so that no stray 404 reads as a damaged snapshot.
pub const STORE_PATH: &str = "/cluster/v1/store";

/// Counts a sandbox's starts. A node refuses work for an older one than it has seen.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "sqlx", derive(sqlx::Type), sqlx(transparent))]
pub struct Generation(pub i64);

impl fmt::Display for Generation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The keys that one node needs for one tenant, derived from one version of the tenant's key.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TenantKeys {
    pub tenant: TenantId,
    pub version: u32,
    /// The LUKS passphrase is these bytes in lower-case hexadecimal.
    pub container: Key,
    pub snapshots: Key,
}

impl TenantKeys {
    pub fn container_id(&self) -> ContainerId {
        ContainerId {
            tenant: self.tenant,
            key_version: self.version,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Size {
    pub vcpus: u8,
    pub memory_mib: u32,
    pub disk_mib: u32,
}

/// The built-in template that runs the code interpreter.
pub const INTERPRETER_TEMPLATE: &str = "code-interpreter-v1";

impl Size {
    /// What a sandbox of this built-in or imported template gets unless it asks for another.
    pub fn default_for(template: &str) -> Self {
        let size = Self::default();
        match template {
            INTERPRETER_TEMPLATE => Self {
                memory_mib: 1024,
                ..size
            },
            _ => size,
        }
    }
}

impl Default for Size {
    fn default() -> Self {
        Self {
            vcpus: 1,
            memory_mib: 512,
            disk_mib: 4096,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "utoipa", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
pub enum VmmKind {
    Firecracker,
    /// QEMU's `microvm` under software emulation.
    Qemu,
}

impl fmt::Display for VmmKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Firecracker => "firecracker",
            Self::Qemu => "qemu",
        })
    }
}

/// Where a memory image was made.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Platform {
    pub vmm: VmmKind,
    pub vmm_version: String,
    pub host_kernel: String,
    pub cpu: String,
}

impl Platform {
    /// A guest keeps the CPU's features and clock rate in its memory, under emulation too.
    pub fn can_load(&self, made_on: &Self) -> bool {
        (self.vmm, &self.vmm_version, &self.cpu)
            == (made_on.vmm, &made_on.vmm_version, &made_on.cpu)
    }
}

/// Starts a VM for a sandbox. One of an older generation is stopped, but only once the source is
/// on the node and checked: a start that is refused with [`RefusalKind::SnapshotDamaged`] or
/// [`RefusalKind::StoreUnavailable`] leaves it running. Asking twice gives the same answer.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Start {
    pub keys: TenantKeys,
    pub size: Size,
    pub source: Source,
    pub env: Env,
    /// The certificate authorities that the guest is to trust, in PEM.
    #[serde(default)]
    pub authorities: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Source {
    Template {
        name: String,
        /// How many VMs of this template and size to keep ready for the tenant from now on. Without
        /// a number, the pool is neither used nor changed.
        warm_pool: Option<u8>,
    },
    Snapshot {
        id: SnapshotId,
        platform: Platform,
        /// Boots its disk, whether or not its memory could be loaded.
        #[serde(default)]
        boot: bool,
        /// The volumes that were mounted when the snapshot was taken.
        mounts: Vec<Mount>,
        /// A snapshot that shares blocks with this one. If the node has it, it fetches less.
        relative: Option<SnapshotId>,
        /// For the snapshot of a tenant's template: as for a node's.
        #[serde(default)]
        warm_pool: Option<u8>,
    },
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    pub slot: Slot,
    pub path: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Started {
    /// What the VM was restored from. For a template this is the node's boot snapshot of it,
    /// which is in the store only once the server has had it uploaded.
    pub base: SnapshotId,
    /// The memory image could not be loaded here, so the guest booted from its disk.
    pub booted: bool,
    /// The VM came from the warm pool.
    pub warm: bool,
    /// The node's own at that time. A snapshot may have brought older ones.
    #[serde(default)]
    pub software: Software,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct VmStatus {
    pub sandbox: SandboxId,
    pub tenant: TenantId,
    pub generation: Generation,
    /// Paused at the server's request. A lapsed run lease does not show here.
    pub paused: bool,
    /// The slots that hold a volume.
    pub slots: Vec<Slot>,
}

/// Saves the VM as a snapshot in the tenant's container on the node.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Capture {
    pub snapshot: SnapshotId,
    /// Lets the guest flush its files first, with a deadline. A paused guest runs for that long.
    pub sync: bool,
    /// Leaves the VM paused, so that nothing happens in it that the snapshot lacks.
    pub pause: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Captured {
    pub parts: Vec<Part>,
    pub platform: Platform,
    pub frozen_micros: u64,
}

/// Puts a volume into a slot and mounts it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Attach {
    pub keys: TenantKeys,
    pub mount: Mount,
    pub size_mib: u32,
    /// Without content, the volume starts as an empty filesystem.
    pub content: Option<PartRef>,
}

/// Comes before each run of data in a system-wide template's disk. The server sends that disk
/// opened, so that no node needs the keys of the tenant in which it was built.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DiskRun {
    pub offset: u64,
    /// The last run is empty, and lies at the disk's end.
    pub length: u64,
}

impl DiskRun {
    pub fn to_bytes(self) -> [u8; 16] {
        (u128::from(self.offset) << 64 | u128::from(self.length)).to_be_bytes()
    }

    pub fn from_bytes(bytes: [u8; 16]) -> Self {
        let half = |at: usize| u64::from_be_bytes(std::array::from_fn(|index| bytes[at + index]));
        Self {
            offset: half(0),
            length: half(8),
        }
    }
}

/// Copies parts of a snapshot that is on the node into the store. Asking twice does no harm.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Upload {
    pub keys: TenantKeys,
    pub parts: Vec<UploadPart>,
    /// Checks that the parents' chunks are in the store, which takes one look-up for each.
    pub verify: bool,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct UploadPart {
    pub part: Part,
    /// An earlier version that stays in the store until this one is committed. The part refers
    /// to its chunks for the blocks that have not changed.
    pub parent: Option<PartRef>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Uploaded {
    /// Read from the container.
    pub read_bytes: u64,
    /// Added to the store.
    pub stored_bytes: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub kind: RefusalKind,
    pub message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RefusalKind {
    /// The node runs no VM of this generation for the sandbox.
    NoSuchVm,
    StaleGeneration,
    /// The guest cannot answer: it is paused.
    Paused,
    /// The node has no run lease, or is locking the tenant's container.
    NoLease,
    UnknownTemplate,
    /// Out of memory, or down to its reserve of disk.
    NodeFull,
    /// The VM would have more memory than the whole host.
    LargerThanHost,
    /// A part is missing from the store or fails its check.
    SnapshotDamaged,
    StoreUnavailable,
    /// The guest refused, as with a busy volume. The message is the guest's: keep it out of logs.
    GuestRefused,
    GuestUnresponsive,
    #[serde(other)]
    Internal,
}
