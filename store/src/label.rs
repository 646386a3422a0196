//! The object that says which store this is, so that no site takes another's, or none, for its own.

use std::io;

use bulkhead_protocol::StoreId;
use object_store::{ObjectStoreExt, path::Path};
use serde::{Deserialize, Serialize};

use crate::{Error, Objects, Store, store::if_found};

pub const LABEL_FILE: &str = "label.json";
const VERSION: u32 = 1;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Label {
    version: u32,
    pub id: StoreId,
    /// The store that was, or is being, moved here.
    pub from: Option<StoreId>,
}

impl Label {
    pub fn new(from: Option<StoreId>) -> Self {
        Self {
            version: VERSION,
            id: StoreId::random(),
            from,
        }
    }
}

impl Store {
    /// It asks a bucket that is known to be down too, which is how its return is noticed.
    pub async fn label(&self) -> Result<Option<Label>, Error> {
        let read = async { self.objects.get(&LABEL_FILE.into()).await?.bytes().await };
        let read = if_found(read).await;
        let parse = |json: &[u8]| {
            let label = serde_json::from_slice::<Label>(json).ok();
            (label.filter(|label| label.version == VERSION)).ok_or_else(|| {
                let cause = io::Error::other("it is damaged, or from a newer version");
                Error::unavailable("read", LABEL_FILE, cause)
            })
        };
        let json = read.map_err(|source| self.failure("read", LABEL_FILE, source))?;
        json.as_deref().map(parse).transpose()
    }

    pub async fn set_label(&self, label: Label) -> Result<(), Error> {
        let json = serde_json::to_vec(&label).map_err(io::Error::other)?;
        self.write(&Path::from(LABEL_FILE), json).await
    }

    /// Afterwards nobody takes this for a site's store.
    pub async fn remove_label(&self) -> Result<(), Error> {
        self.delete(vec![LABEL_FILE.into()]).await
    }
}
