//! Each server's signed heads of the audit log, where the other servers can see them.

use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;

use crate::{CHUNKS_IN_FLIGHT, Error, Objects, Store};

const PREFIX: &str = "audit-heads";

impl Store {
    pub async fn put_anchors(&self, server: &str, signed: Vec<u8>) -> Result<(), Error> {
        self.write(&Path::from_iter([PREFIX, server]), signed).await
    }

    /// Those of every server that there has been, each with its path.
    pub async fn anchors(&self) -> Result<Vec<(Path, Vec<u8>)>, Error> {
        let read = |object: object_store::ObjectMeta| async move {
            let signed = self.read(&object.location).await?;
            Ok((object.location, signed))
        };
        let all = stream::iter(self.list(PREFIX).await?).map(read);
        all.buffered(CHUNKS_IN_FLIGHT).try_collect().await
    }
}
