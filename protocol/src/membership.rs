//! How a host becomes a node, stays one, and leaves: JSON that it posts to any server.
//!
//! | Route on the server | Body | Reply |
//! |---|---|---|
//! | [`JOIN_PATH`], with no client certificate | [`Join`] | [`Enrolment`] |
//! | [`GREET_PATH`] | [`Greeting`] | [`Standing`] |
//! | [`RENEW_PATH`] | [`Renewal`] | [`Enrolment`] |
//! | [`SUSPEND_PATH`] | | how many of the node's sandboxes it suspended |
//! | [`LEAVE_PATH`], once the node has no VM left | | `null` |
//!
//! Anything but 200 is a problem, whose `detail` gives the reason. These routes and the heartbeat
//! answer 403 only to a node that has been revoked.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::{Key, NodeId, node};

pub const JOIN_PATH: &str = "/cluster/v1/join";
pub const GREET_PATH: &str = "/cluster/v1/greet";
pub const RENEW_PATH: &str = "/cluster/v1/renew";
pub const SUSPEND_PATH: &str = "/cluster/v1/suspend";
pub const LEAVE_PATH: &str = "/cluster/v1/leave";

/// No lease depends on the time of day, but certificates do, and guests take it from their node.
pub const MAX_CLOCK_SKEW: Duration = Duration::from_secs(30);

/// What a server reads first of a [`Join`] or a heartbeat, whose rest it may not understand.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Greeting {
    pub version: u32,
    /// Since 1970. Version 1 does not tell.
    pub clock_millis: Option<u64>,
}

impl Greeting {
    pub fn at(now: SystemTime) -> Self {
        let since_1970 = now.duration_since(SystemTime::UNIX_EPOCH);
        Self {
            version: node::VERSION,
            clock_millis: since_1970.unwrap_or_default().as_millis().try_into().ok(),
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Join {
    #[serde(flatten)]
    pub greeting: Greeting,
    /// The token's.
    pub secret: Key,
    /// What the node would like to be called, unless the token says.
    pub name: String,
    /// A certificate signing request in PEM form. A used token answers the same one again.
    pub request: String,
    /// The node that this host was until its certificate expired.
    pub former: Option<NodeId>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Renewal {
    /// A certificate signing request in PEM form.
    pub request: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Enrolment {
    pub node: NodeId,
    pub certificate: String,
    /// The cluster's certificate authority.
    pub ca: String,
}

/// What the server knows of the node that asks.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Standing {
    pub name: String,
    /// How long ago its last heartbeat was accepted.
    pub silent_millis: Option<u64>,
}
