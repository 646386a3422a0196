//! How a call to a node fails, and what a user is told.

use bulkhead_protocol::{
    NodeId,
    node::{Refusal, RefusalKind},
};

use crate::{Code, Error};

#[derive(Debug, thiserror::Error)]
pub enum NodeError {
    #[error("the node refused")]
    Refused(#[source] Refusal),
    /// The node may or may not have done what it was asked.
    #[error("node {node} did not answer")]
    Unreachable {
        node: NodeId,
        source: reqwest::Error,
    },
    #[error("node {0} was given up")]
    GivenUp(NodeId),
}

impl NodeError {
    pub fn refusal(&self) -> Option<RefusalKind> {
        match self {
            Self::Refused(refusal) => Some(refusal.kind),
            Self::Unreachable { .. } | Self::GivenUp(_) => None,
        }
    }

    /// The request never left this server.
    pub fn is_unsent(&self) -> bool {
        matches!(self, Self::Unreachable { source, .. } if source.is_connect())
    }
}

pub fn unavailable() -> Error {
    Error::new(
        Code::NodeUnavailable,
        "the sandbox's node is not answering; try again shortly",
    )
}

impl From<NodeError> for Error {
    fn from(error: NodeError) -> Self {
        let NodeError::Refused(Refusal { kind, message }) = &error else {
            return unavailable().because(error);
        };
        let (code, detail) = match kind {
            RefusalKind::NoLease => return unavailable(),
            RefusalKind::Internal => return Self::internal(error),
            RefusalKind::NoSuchVm | RefusalKind::StaleGeneration => (
                Code::SandboxUnreachable,
                "the sandbox's VM has stopped, and is coming back from its last snapshot; \
                 try again shortly"
                    .into(),
            ),
            RefusalKind::Paused => (
                Code::SandboxBusy,
                "the sandbox is frozen for another operation; try again shortly".into(),
            ),
            RefusalKind::GuestUnresponsive => (
                Code::SandboxUnreachable,
                "the sandbox's guest does not answer; try again, or roll it back".into(),
            ),
            RefusalKind::GuestRefused => (Code::Conflict, format!("the guest refused: {message}")),
            RefusalKind::UnknownTemplate => (
                Code::UnknownTemplate,
                "the sandbox's node no longer has its template".into(),
            ),
            RefusalKind::NodeFull => (
                Code::NoCapacity,
                format!(
                    "the node is full ({message}); delete or suspend sandboxes, or try again later"
                ),
            ),
            RefusalKind::LargerThanHost => (
                Code::NoCapacity,
                format!("{message}; ask for less `memory_mib`"),
            ),
            RefusalKind::SnapshotDamaged => (
                Code::SnapshotDamaged,
                format!("the snapshot is damaged ({message}); use another one"),
            ),
            RefusalKind::StoreUnavailable => (
                Code::StoreUnavailable,
                "the snapshot store is unreachable or full; try again later, or tell the operator"
                    .into(),
            ),
        };
        match kind {
            RefusalKind::GuestRefused => Self::new(code, detail),
            _ => Self::new(code, detail).because(error),
        }
    }
}
