//! Who may do what: the one check that every admin's act passes.
//!
//! | | `Operate` | `Administer` | `Inspect` |
//! |---|---|---|---|
//! | operator | yes | | |
//! | admin | | own tenant | own tenant |
//! | auditor | | | own tenant |
//! | member | | | |
//!
//! Root on the appliance's host has every right, since it holds the appliance's key anyway.

use std::fmt;

use bulkhead_protocol::TenantId;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Actor, Code, Error, Result};

/// In order of power.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema, sqlx::Type,
)]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
pub enum Role {
    /// Belongs to a tenant, and sees only their own account.
    Member,
    /// Sees all that the tenant's admin sees, and changes nothing.
    Auditor,
    /// Runs one tenant.
    Admin,
    /// Runs the appliance, and belongs to no tenant.
    Operator,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Right {
    Operate,
    Administer(TenantId),
    Inspect(TenantId),
}

impl Role {
    /// Whether this role, held in `tenant`, gives the right.
    fn gives(self, tenant: Option<TenantId>, right: Right) -> bool {
        match (self, right) {
            (Self::Operator, Right::Operate) => tenant.is_none(),
            (Self::Admin, Right::Administer(of))
            | (Self::Admin | Self::Auditor, Right::Inspect(of)) => tenant == Some(of),
            _ => false,
        }
    }
}

impl Actor {
    pub fn may(&self, right: Right) -> bool {
        match self {
            Self::Operator | Self::System => true,
            Self::Person(person) => person.role.gives(person.tenant, right),
            Self::AdminKey { role, tenant, .. } => role.gives(*tenant, right),
            Self::App(_) | Self::Node(_) | Self::Anonymous => false,
        }
    }

    pub fn require(&self, right: Right) -> Result<()> {
        let detail = match right {
            _ if self.may(right) => return Ok(()),
            Right::Operate => "only an operator may do this",
            Right::Administer(_) => "only an admin of the tenant may do this",
            Right::Inspect(_) => "only an admin or auditor of the tenant may see this",
        };
        Err(Error::new(Code::Forbidden, detail))
    }

    /// The tenant that it belongs to. An operator belongs to none.
    pub fn tenant(&self) -> Option<TenantId> {
        match self {
            Self::App(caller) => Some(caller.tenant),
            Self::Person(person) => person.tenant,
            Self::AdminKey { tenant, .. } => *tenant,
            Self::Operator | Self::Node(_) | Self::System | Self::Anonymous => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Right::*, *};

    #[test]
    fn a_role_gives_exactly_its_rights() {
        let (own, other) = (TenantId::random(), TenantId::random());
        let rights = |role: Role, tenant| {
            let (ours, theirs) = (
                [Operate, Administer(own), Inspect(own)],
                [Administer(other), Inspect(other)],
            );
            let all = ours.into_iter().chain(theirs);
            Vec::from_iter(all.filter(|&right| role.gives(tenant, right)))
        };
        assert_eq!(rights(Role::Operator, None), [Operate]);
        assert_eq!(
            rights(Role::Admin, Some(own)),
            [Administer(own), Inspect(own)]
        );
        assert_eq!(rights(Role::Auditor, Some(own)), [Inspect(own)]);
        assert_eq!(rights(Role::Member, Some(own)), []);
        assert_eq!(rights(Role::Operator, Some(own)), []);
        assert_eq!(rights(Role::Admin, None), []);
    }
}
