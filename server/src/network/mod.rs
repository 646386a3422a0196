//! What sandboxes may reach.
//!
//! ```text
//! the operator's bounds and mirrors ─┐
//! the tenant's rules ────────────────┤             ┌─► the gateway, which enforces it
//! the sandbox's own narrowing ───────┼─► a policy ─┤
//! the connectors it was granted ─────┘             └─► explain
//! ```
//!
//! A policy is never stored. Whatever changes one of its parts calls [`changed`] in the same
//! transaction, and the gateways ask again.

pub(crate) mod authority;
pub(crate) mod decisions;
pub(crate) mod epochs;
mod explain;
pub(crate) mod narrowing;
pub(crate) mod outbound;
pub(crate) mod policy;
pub(crate) mod pulls;
pub(crate) mod remembered;
pub mod rules;
pub mod site;

pub(crate) use self::epochs::changed;
pub use self::{
    decisions::{RecentDenial, Remedy, recent_denials},
    explain::{Explanation, Question, explain, explain_own},
};
