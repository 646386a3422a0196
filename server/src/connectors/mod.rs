//! Connectors: services that a sandbox uses with a credential that it never sees.
//!
//! ```text
//! an admin adds one, and ──► an app grants it to ──► the end user ──► the gateway asks about each
//! turns on tools and apps    a new sandbox           consents         request, and adds the token
//! (manage)                   (access)                (consent)        (call, hold, tokens)
//! ```
//!
//! A server remembers nothing that decides a call. A gateway does, briefly, under `permits`.

pub(crate) mod access;
pub mod accounts;
pub mod approvals;
pub(crate) mod call;
mod choice;
pub mod consent;
mod credential;
mod discovery;
mod facts;
pub(crate) mod hold;
pub mod manage;
mod oauth;
pub(crate) mod permits;
mod record;
mod sealed;
mod tokens;
mod view;

use std::{sync::Arc, time::Duration};

pub use bulkhead_connector as definition;
use bulkhead_protocol::{GrantId, NodeId, PersonId, SandboxId, TenantId};

pub(crate) use self::{access::endpoints, call::explain, sealed::reseal};
pub use self::{
    access::{AccessState, SandboxConnector},
    call::Explanation,
    record::Switch,
    view::{AuthInfo, AuthKind, Builtin, ConnectorInfo, ToolInfo, builtins},
};
use crate::{Actor, App, Person, Result, Right, batches::Batches, lifecycle::Turns, run::every};

const SWEEP_INTERVAL: Duration = Duration::from_secs(5);

/// What a server keeps in memory.
#[derive(Debug, Default)]
pub struct Memory {
    renewals: Turns<GrantId>,
    definitions: record::Parsed,
    readings: Batches<(NodeId, SandboxId), (), Arc<facts::Facts>>,
}

/// Never returns. Every server runs these.
pub(crate) async fn chores(app: &App) {
    tokio::join!(
        every(SWEEP_INTERVAL, "close abandoned holds", || hold::sweep(app)),
        every(SWEEP_INTERVAL, "revoke ended grants", || accounts::sweep(
            app
        )),
    );
}

/// Whose things alone the actor may touch: anyone's with `right`, and otherwise their own.
fn own_unless(actor: &Actor, right: Right, tenant: TenantId) -> Result<Option<PersonId>> {
    match actor {
        Actor::Person(Person { id: Some(id), .. })
            if !actor.may(right) && actor.tenant() == Some(tenant) =>
        {
            Ok(Some(*id))
        }
        _ => actor.require(right).map(|()| None),
    }
}
