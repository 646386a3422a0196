//! The operator's API: JSON over a Unix socket that only root may use.
//!
//! | Route | Body or query | Reply |
//! |---|---|---|
//! | `GET /tenants` | | [`Tenant`]s |
//! | `POST /tenants` | [`Named`] | [`Tenant`] |
//! | `PATCH /tenants` | [`TenantChange`] | [`Tenant`] |
//! | `GET /api-keys` | [`Named`], the tenant | [`ApiKey`]s |
//! | `POST /api-keys` | [`NewApiKey`] | [`CreatedApiKey`] |
//! | `POST /api-keys/revoke` | [`Revocation`] | [`ApiKey`] |
//! | `POST /admin-keys` | [`AuditQuery`], a new admin key | the key |
//! | `GET /portal` | | [`Portal`] |
//! | `POST /login-links` | [`NewLoginLink`] | [`SignInLink`] |
//! | `GET /keys` | [`KeyQuery`] | [`KeyDetails`], in a list |
//! | `POST /keys` | [`KeyRequest`] | [`KeyDetails`] |
//! | `POST /network` | [`NetworkRequest`] | the rules concerned, or an explanation |
//! | `GET /nodes` | | [`NodeInfo`]s |
//! | `POST /nodes` | [`NewNode`] | [`Enrolment`] |
//! | `POST /nodes/tokens` | [`NewNodeToken`] | [`NodeToken`] |
//! | `POST /nodes/cordon`, `/drain`, `/uncordon`, `/revoke` | [`Named`] | [`NodeInfo`] |
//! | `POST /nodes/reserve` | [`NodeReservation`] | [`NodeInfo`] |
//! | `POST /nodes/suspend` | [`Named`] | how many sandboxes it suspended |
//! | `GET /store` | | [`StoreStatus`] |
//! | `POST /store/move` | [`BucketSettings`] | [`MoveProgress`], once the site has moved |
//! | `GET /vmm-versions` | | the VMM versions that snapshots were made on |
//! | `GET /metrics` | | the metrics, as text |
//! | `GET /ca` | | the public CA's certificate |
//! | `GET /audit` | [`AuditQuery`], [`PageQuery`] | a [`Page`] of [`AuditEntry`] |
//! | `POST /audit/verify` | | [`ChainReport`]s |
//! | `POST /audit/acts` | [`HostAct`] | `null` |
//! | `POST /backup` | | a stream of [`crate::backup::Piece`]s |
//!
//! Anything but 200 carries a [`Problem`].

mod host_act;
pub(crate) mod key;
mod network;
mod nodes;
pub(crate) mod routes;
mod socket;
mod store;

pub use bulkhead_protocol::membership::Enrolment;
use bulkhead_protocol::{ApiKeyId, NodeId, node::VmmKind};
pub use bulkhead_store::{
    Address as BucketAddress, Credentials as BucketCredentials, Progress as MoveProgress,
    Settings as BucketSettings,
};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use time::OffsetDateTime;

pub(crate) use self::socket::Socket;
pub use self::{
    host_act::HostAct,
    key::{KeyAction, KeyQuery, KeyRequest},
    network::{NetworkAction, NetworkRequest},
};
pub use crate::{
    actor::Scope,
    api_keys::{ApiKey, CreatedApiKey, Lapse, NewApiKey},
    audit::{AuditEntry, ChainReport},
    error::{Code, Problem},
    keys::{KeyDetails, KeyState, NewCredential, NewProvider},
    nodes::{
        LOCAL as LOCAL_NODE, NodeState, Report,
        tokens::{NewNodeToken, NodeToken},
    },
    paging::{Page, PageQuery},
    people::links::SignInLink,
    store::StoreStatus,
    tenants::{Quotas, Settings, Tenant},
};

/// In the server's directory, for as long as the server answers.
pub const SOCKET: &str = "admin.sock";

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Named {
    pub name: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TenantChange {
    pub name: String,
    /// New values, under the names of the fields of [`Quotas`] and [`Settings`].
    pub changes: Map<String, Value>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Revocation {
    pub tenant: String,
    pub id: ApiKeyId,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewNode {
    pub name: String,
    /// A certificate signing request in PEM form.
    pub request: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Portal {
    /// Where operators sign in, once they have single sign-on.
    pub url: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewLoginLink {
    /// Without a tenant's name, the link is an operator's.
    pub tenant: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NodeReservation {
    pub name: String,
    /// Without a tenant's name, the node is shared again.
    pub tenant: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NodeInfo {
    pub id: NodeId,
    pub name: String,
    pub state: NodeState,
    pub vmm: Option<VmmKind>,
    #[serde(with = "time::serde::rfc3339::option")]
    pub heartbeat_at: Option<OffsetDateTime>,
    #[serde(default, with = "time::serde::rfc3339::option")]
    pub certified_until: Option<OffsetDateTime>,
    /// Why its last heartbeat was refused.
    pub refusal: Option<String>,
    /// Those that have a VM on it.
    #[serde(default)]
    pub sandboxes: i64,
    /// The name of the only tenant whose sandboxes it takes.
    pub reserved_for: Option<String>,
    /// Why the last move off it failed.
    pub drain_error: Option<String>,
    pub report: Option<Report>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AuditQuery {
    /// Without a tenant's name, the operator's chain.
    pub tenant: Option<String>,
}
