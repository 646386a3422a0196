use std::{fmt::Display, io};

use bulkhead_protocol::StoreId;
use object_store::path::Path;

use crate::LABEL_FILE;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{object} is missing from the snapshot store")]
    Missing { object: String },
    #[error("{object} in the snapshot store fails its check")]
    Corrupt { object: String },
    #[error("{object} in the snapshot store has format {found}, which this version cannot read")]
    UnknownFormat { object: String, found: u8 },
    #[error("{object} in the snapshot store is sealed under version {found} of the tenant's key")]
    OtherKey { object: String, found: u32 },
    /// The store is unreachable or full.
    #[error("the snapshot store could not {operation} {object}")]
    Unavailable {
        operation: &'static str,
        object: String,
        source: Box<dyn std::error::Error + Send + Sync>,
    },
    #[error("the snapshot store does not answer")]
    Down,
    #[error("this is not the site's snapshot store, whose {LABEL_FILE} has the id {expected}")]
    Foreign { expected: StoreId },
    /// A fault on this host, such as a full disk under the file that is being restored.
    #[error("could not read or write a snapshot's local file")]
    Local(#[from] io::Error),
}

impl Error {
    /// The store answered, and what it holds cannot be used. Trying again will not help.
    pub fn is_damaged(&self) -> bool {
        !self.is_unavailable() && !matches!(self, Self::Local(_))
    }

    pub fn is_unavailable(&self) -> bool {
        matches!(
            self,
            Self::Unavailable { .. } | Self::Down | Self::Foreign { .. }
        )
    }

    pub(crate) fn corrupt(object: &Path) -> Self {
        Self::Corrupt {
            object: object.to_string(),
        }
    }

    pub fn unavailable(
        operation: &'static str,
        object: impl Display,
        source: impl std::error::Error + Send + Sync + 'static,
    ) -> Self {
        Self::Unavailable {
            operation,
            object: object.to_string(),
            source: Box::new(source),
        }
    }
}
