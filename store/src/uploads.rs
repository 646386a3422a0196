//! Files that wait for a build, in numbered pieces that the caller has sealed.
//!
//! They lie where a snapshot of the same id would, so a collection frees them once that id is no
//! longer among the pending ones.

use bulkhead_protocol::{TenantId, UploadId};
use object_store::{ObjectStoreExt, path::Path};

use crate::{Error, Store};

impl Store {
    pub async fn put_piece(
        &self,
        tenant: TenantId,
        upload: UploadId,
        number: u64,
        sealed: Vec<u8>,
    ) -> Result<(), Error> {
        self.check_reachable().await?;
        let written = self.write(&path(tenant, upload, number), sealed).await;
        written.map(drop)
    }

    pub async fn piece(
        &self,
        tenant: TenantId,
        upload: UploadId,
        number: u64,
    ) -> Result<Vec<u8>, Error> {
        self.check_reachable().await?;
        self.read(&path(tenant, upload, number)).await
    }

    pub async fn has_upload(&self, tenant: TenantId, upload: UploadId) -> Result<bool, Error> {
        let object = path(tenant, upload, 0);
        match self.objects.head(&object).await {
            Ok(_) => Ok(true),
            Err(object_store::Error::NotFound { .. }) => Ok(false),
            Err(source) => Err(Error::unavailable("read", object, source)),
        }
    }
}

fn path(tenant: TenantId, upload: UploadId, number: u64) -> Path {
    format!("{tenant}/{upload}/{number}.upload").into()
}
