//! Who is asking.

use std::fmt;

use bulkhead_protocol::{ApiKeyId, AppId, NodeId, TenantId};
use serde::{Deserialize, Serialize};

use crate::{
    Code, Error, Person, Result, Role,
    observe::RequestId,
    tenants::{Quotas, Settings},
};

#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    utoipa::ToSchema,
    sqlx::Type,
)]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
pub enum Scope {
    /// Listing and describing; events.
    Read,
    /// Creating, changing and deleting sandboxes, snapshots and volumes.
    Lifecycle,
    /// Commands, terminals and files.
    Exec,
}

impl Scope {
    pub const ALL: [Self; 3] = [Self::Read, Self::Lifecycle, Self::Exec];
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// An app that has shown a valid API key, and its tenant as it was at that moment.
#[derive(Debug, Clone)]
pub struct Caller {
    pub tenant: TenantId,
    pub app: AppId,
    pub key: ApiKeyId,
    pub scopes: Vec<Scope>,
    pub quotas: Quotas,
    pub settings: Settings,
    pub request_id: Option<RequestId>,
}

impl Caller {
    pub fn require(&self, scope: Scope) -> Result<()> {
        if self.scopes.contains(&scope) {
            return Ok(());
        }
        let detail = format!("this call needs an API key with the scope `{scope}`");
        Err(Error::new(Code::MissingScope, detail))
    }

    pub fn actor(&self) -> Actor {
        Actor::App(self.clone())
    }
}

/// Whom the audit log names.
#[derive(Debug, Clone)]
pub enum Actor {
    App(Caller),
    /// Someone signed in to the portal.
    Person(Person),
    /// Automation that acts as an admin.
    AdminKey {
        id: ApiKeyId,
        role: Role,
        tenant: Option<TenantId>,
    },
    /// Root on the appliance's host.
    Operator,
    /// A node, about its own enrolment. It has no right of an admin's.
    Node(NodeId),
    /// The appliance itself, as with a time-out or a recovery.
    System,
    /// Someone without a known key.
    Anonymous,
}

impl fmt::Display for Actor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::App(caller) => write!(f, "app:{}/key:{}", caller.app, caller.key),
            Self::Person(person) => person.fmt(f),
            Self::AdminKey { id, .. } => write!(f, "admin-key:{id}"),
            Self::Operator => f.write_str("operator"),
            Self::Node(node) => write!(f, "node:{node}"),
            Self::System => f.write_str("system"),
            Self::Anonymous => f.write_str("anonymous"),
        }
    }
}
