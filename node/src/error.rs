use std::{fmt::Write, io, path::Path};

use bulkhead_protocol::{
    PartRef,
    guest::ChannelError,
    node::{Generation, Refusal, RefusalKind, VmmKind},
};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action}")]
    System { action: String, source: io::Error },
    #[error("{0} is not installed; `bulkhead doctor` lists what this host lacks")]
    MissingProgram(&'static str),
    #[error("{program} failed: {message}")]
    Program { program: String, message: String },
    #[error("{vmm} cannot run here: {reason}")]
    VmmUnusable { vmm: VmmKind, reason: String },
    #[error("the VMM exited")]
    VmmExited,
    /// The end of the console is kept apart, since a tenant's guest may have written it.
    #[error("the VM did not start")]
    Launch { console: String, source: Box<Error> },
    #[error("cannot set up mutual TLS")]
    Tls(#[from] bulkhead_net::Error),
    #[error(transparent)]
    Server(#[from] crate::ServerError),

    #[error("the sandbox has no such VM on this node")]
    NoSuchVm,
    #[error("the sandbox is at generation {0} on this node")]
    StaleGeneration(Generation),
    #[error("the sandbox is paused")]
    Paused,
    #[error("the node has lost contact with the server")]
    NoLease,
    #[error("the node has no template named {0:?}")]
    UnknownTemplate(String),
    #[error("the node is out of memory")]
    OutOfMemory,
    #[error("a sandbox cannot have more memory than its node, which has {0} MiB")]
    LargerThanHost(u64),
    #[error("the node's disk is down to its reserve")]
    OutOfDisk,
    #[error("the snapshot store's disk is down to its reserve")]
    StoreFull,
    #[error("the tenant's storage on this node has failed or is being locked")]
    ContainerClosing,
    #[error("the node does not have {0}")]
    NotOnNode(PartRef),
    #[error(transparent)]
    Store(#[from] bulkhead_store::Error),
    #[error(transparent)]
    Guest(#[from] ChannelError),
    #[error("the guest did not answer in time")]
    GuestSilent,
}

impl Error {
    fn kind(&self) -> RefusalKind {
        match self {
            Self::Launch { source, .. } => source.kind(),
            Self::NoSuchVm => RefusalKind::NoSuchVm,
            Self::StaleGeneration(_) => RefusalKind::StaleGeneration,
            Self::Paused => RefusalKind::Paused,
            Self::NoLease | Self::ContainerClosing => RefusalKind::NoLease,
            Self::UnknownTemplate(_) => RefusalKind::UnknownTemplate,
            Self::LargerThanHost(_) => RefusalKind::LargerThanHost,
            Self::OutOfMemory | Self::OutOfDisk => RefusalKind::NodeFull,
            Self::System { source, .. } if source.kind() == io::ErrorKind::StorageFull => {
                RefusalKind::NodeFull
            }
            Self::Store(error) if error.is_damaged() => RefusalKind::SnapshotDamaged,
            Self::Store(error) if error.is_unavailable() => RefusalKind::StoreUnavailable,
            Self::NotOnNode(_) => RefusalKind::SnapshotDamaged,
            Self::StoreFull => RefusalKind::StoreUnavailable,
            Self::Guest(ChannelError::Failed(_)) => RefusalKind::GuestRefused,
            Self::Guest(_) | Self::GuestSilent => RefusalKind::GuestUnresponsive,
            _ => RefusalKind::Internal,
        }
    }

    /// The error with its causes, for a log: a guest's own words are left out.
    pub(crate) fn for_log(&self) -> String {
        match self {
            Self::Guest(ChannelError::Failed(failure)) => {
                format!("the guest refused: {:?}", failure.kind)
            }
            Self::Launch { source, .. } => format!("{self}: {}", source.for_log()),
            _ => with_causes(self),
        }
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self {
            kind: error.kind(),
            message: with_causes(&error),
        }
    }
}

pub(crate) fn with_causes(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()) {
        let _ = write!(text, ": {cause}");
    }
    text
}

/// Says what a failed system call was for.
pub(crate) trait Context<T>: Sized {
    fn to(self, action: &str) -> Result<T>;

    fn on(self, verb: &str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn to(self, action: &str) -> Result<T> {
        self.map_err(|source| Error::System {
            action: action.to_owned(),
            source: source.into(),
        })
    }

    fn on(self, verb: &str, path: &Path) -> Result<T> {
        self.map_err(|source| Error::System {
            action: format!("{verb} {}", path.display()),
            source: source.into(),
        })
    }
}
