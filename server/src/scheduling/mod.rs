//! Which node runs a sandbox: where it starts, and how it leaves a node that is drained or lost.
//!
//! A sandbox never acts in two places. Its row names another node only once its VM on the last one
//! is gone, is paused for good, or has been frozen by the end of that node's run lease.

pub mod drain;
pub mod loss;
pub mod orders;
pub mod placement;

use bulkhead_protocol::TenantId;

use crate::nodes::NodeState;

/// What the operator has decided for a node, and what it carries.
#[derive(Debug, Clone, sqlx::FromRow)]
pub struct Schedule {
    /// It takes no new sandboxes.
    pub cordoned: bool,
    pub draining: bool,
    pub stopping: bool,
    drain_error: Option<String>,
    pub reserved_for: Option<TenantId>,
    /// That tenant's name.
    pub owner: Option<String>,
    vms: i64,
    /// Those that have left it, and do not run on their next node yet.
    leaving: i64,
    pub used_mib: i64,
    /// It has the only copy of some sandbox's newest state, in a container that it has locked.
    pub keeps_saved: bool,
}

impl Schedule {
    pub fn sandboxes(&self) -> i64 {
        self.vms + self.leaving
    }

    /// Why the last move off it failed, while there is anything left to move.
    pub fn last_error(&self) -> Option<String> {
        self.drain_error.clone().filter(|_| self.sandboxes() > 0)
    }

    /// That of a node which holds a run lease.
    pub fn state(&self) -> NodeState {
        match (self.cordoned, self.draining) {
            (_, true) if self.sandboxes() > 0 || self.keeps_saved => NodeState::Draining,
            (_, true) => NodeState::Drained,
            (true, false) => NodeState::Cordoned,
            (false, false) => NodeState::Ready,
        }
    }
}
