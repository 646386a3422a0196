//! What the server, the node and the guest daemon say to each other.
//!
//! This crate opens no file and no socket. Suspended guests and half-upgraded clusters keep
//! speaking older versions of these messages, so fields are only ever added, with a default.

pub mod egress;
mod env;
pub mod gateway;
pub mod guest;
mod id;
mod key;
pub mod membership;
pub mod node;
mod snapshot;
pub mod software;

pub use env::{Env, InvalidEnv};
pub use id::{
    ApiKeyId, AppId, ApprovalId, BuildId, CommandId, GrantId, InvalidId, InvitationId, NodeId,
    NodeTokenId, PersonId, SandboxId, SessionId, SnapshotId, StoreId, TemplateId, TenantId,
    UploadId, VmId, VolumeId, WatcherId,
};
pub use key::{Key, random_bytes};
pub use snapshot::{InvalidPart, Part, PartRef, Slot};
