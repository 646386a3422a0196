//! Files that wait for a build, in numbered pieces that the caller has sealed.
//!
//! They lie where a snapshot of the same id would, so a collection frees them once that id is no
//! longer among the pending ones.

use bulkhead_protocol::{TenantId, UploadId};
use object_store::path::Path;

use crate::{Error, Objects, Store};

impl Store {
    pub async fn put_piece(
        &self,
        tenant: TenantId,
        upload: UploadId,
        number: u64,
        sealed: Vec<u8>,
    ) -> Result<(), Error> {
        self.check_reachable().await?;
        self.write(&path(tenant, upload, number), sealed).await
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
        self.check_reachable().await?;
        Ok(self.size(&path(tenant, upload, 0)).await?.is_some())
    }
}

fn path(tenant: TenantId, upload: UploadId, number: u64) -> Path {
    format!("{tenant}/{upload}/{number}.upload").into()
}
