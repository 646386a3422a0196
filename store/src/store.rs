//! A directory or a bucket, and what it means when a call to it fails.

use std::{
    fmt::{self, Display},
    io,
    ops::Range,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use bulkhead_protocol::{StoreId, node::TenantKeys};
use futures::{StreamExt, TryStreamExt, future::BoxFuture, stream};
use object_store::{
    GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt, local::LocalFileSystem, path::Path,
};
use tokio::{sync::watch, time::timeout};

use crate::{
    Credentials, Error, InvalidSettings, LABEL_FILE, LOOKUPS_IN_FLIGHT, Objects, Settings,
    TenantStore, bucket,
};

const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Store {
    pub(crate) objects: Arc<dyn ObjectStore>,
    place: Arc<Place>,
    /// What its label must say, for it to count as reachable.
    expected: Option<StoreId>,
}

enum Place {
    Directory(PathBuf),
    Bucket {
        credentials: Credentials,
        /// As of the last [`Store::probe`].
        is_up: watch::Sender<bool>,
    },
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Store({})", self.objects)
    }
}

impl Store {
    /// A store in a directory that exists. Every write is synced before it counts.
    pub fn local(dir: &std::path::Path) -> Result<Self, Error> {
        let objects = LocalFileSystem::new_with_prefix(dir)
            .map_err(|source| Error::unavailable("open", dir.display(), source))?;
        Ok(Self {
            objects: Arc::new(objects.with_fsync(true)),
            place: Arc::new(Place::Directory(dir.to_owned())),
            expected: None,
        })
    }

    /// A store in a bucket. This calls nobody.
    pub fn bucket(settings: &Settings) -> Result<Self, InvalidSettings> {
        Ok(Self {
            objects: bucket::open(settings)?,
            place: Arc::new(Place::Bucket {
                credentials: settings.credentials.clone(),
                is_up: watch::Sender::new(true),
            }),
            expected: None,
        })
    }

    /// An empty mount point or a bucket that is gone must not read as lost snapshots, nor take new ones.
    pub fn expecting(self, id: StoreId) -> Self {
        let expected = Some(id);
        Self { expected, ..self }
    }

    pub fn tenant(&self, keys: &TenantKeys) -> TenantStore {
        TenantStore::new(self.clone(), keys)
    }

    pub fn directory(&self) -> Option<&std::path::Path> {
        match &*self.place {
            Place::Directory(directory) => Some(directory),
            Place::Bucket { .. } => None,
        }
    }

    /// Asks whether the store is there. From a failure until the next success, every call to a
    /// bucket fails at once, those in progress too.
    pub async fn probe(&self) -> Result<(), Error> {
        let probed = timeout(PROBE_TIMEOUT, self.check_label()).await;
        let probed =
            probed.unwrap_or_else(|late| Err(Error::unavailable("read", LABEL_FILE, late)));
        if let Place::Bucket { is_up, .. } = &*self.place {
            is_up.send_replace(probed.is_ok());
        }
        probed
    }

    async fn check_label(&self) -> Result<(), Error> {
        if let Some(directory) = self.directory() {
            let opened = tokio::fs::read_dir(directory).await.map(drop);
            opened.map_err(|source| Error::unavailable("open", directory.display(), source))?;
        }
        let Some(expected) = self.expected else {
            return Ok(());
        };
        match self.label().await? {
            Some(label) if label.id == expected => Ok(()),
            _ => Err(Error::Foreign { expected }),
        }
    }

    /// As [`Objects::read`], for part of an object.
    pub(crate) async fn read_range(
        &self,
        object: &Path,
        range: Option<Range<u64>>,
    ) -> Result<Vec<u8>, Error> {
        let options = GetOptions::new().with_range(range);
        let read = async { self.objects.get_opts(object, options).await?.bytes().await };
        match self.call("read", object, Box::pin(if_found(read))).await? {
            Some(bytes) => Ok(bytes.into()),
            None => Err(self.missing(object).await),
        }
    }

    /// The error for an object that was not found: the whole store may be what is missing.
    pub(crate) async fn missing(&self, object: &Path) -> Error {
        let object = object.to_string();
        (self.check_label().await.err()).unwrap_or(Error::Missing { object })
    }

    pub(crate) async fn list(&self, prefix: &str) -> Result<Vec<ObjectMeta>, Error> {
        let listing = self.objects.list(Some(&prefix.into())).try_collect();
        self.call("list", prefix, Box::pin(listing)).await
    }

    /// The names of the directories at the top.
    pub(crate) async fn prefixes(&self) -> Result<Vec<Path>, Error> {
        let listing = self.call(
            "list",
            "its tenants",
            self.objects.list_with_delimiter(None),
        );
        Ok(listing.await?.common_prefixes)
    }

    pub(crate) async fn delete(&self, objects: Vec<Path>) -> Result<(), Error> {
        let delete = |object: Path| async move {
            let deleted = Box::pin(if_found(self.objects.delete(&object)));
            self.call("delete", &object, deleted).await.map(drop)
        };
        let deletions = stream::iter(objects).map(delete);
        let deletions = deletions.buffer_unordered(LOOKUPS_IN_FLIGHT);
        deletions.try_collect().await
    }

    async fn call<T>(
        &self,
        operation: &'static str,
        object: impl Display,
        call: BoxFuture<'_, object_store::Result<T>>,
    ) -> Result<T, Error> {
        tokio::select! {
            biased;
            () = self.outage() => Err(Error::Down),
            done = call => done.map_err(|source| self.failure(operation, object, source)),
        }
    }

    async fn outage(&self) {
        match &*self.place {
            Place::Directory(_) => std::future::pending().await,
            Place::Bucket { is_up, .. } => drop(is_up.subscribe().wait_for(|is_up| !is_up).await),
        }
    }

    pub(crate) fn failure(
        &self,
        operation: &'static str,
        object: impl Display,
        source: object_store::Error,
    ) -> Error {
        match &*self.place {
            Place::Directory(_) => Error::unavailable(operation, object, source),
            Place::Bucket { credentials, .. } => {
                let cause = bucket::describe(&source, credentials);
                Error::unavailable(operation, object, io::Error::other(cause))
            }
        }
    }
}

#[async_trait]
impl Objects for Store {
    async fn check_reachable(&self) -> Result<(), Error> {
        match &*self.place {
            Place::Directory(_) => self.check_label().await,
            Place::Bucket { is_up, .. } => is_up.borrow().then_some(()).ok_or(Error::Down),
        }
    }

    async fn read(&self, object: &Path) -> Result<Vec<u8>, Error> {
        self.read_range(object, None).await
    }

    async fn size(&self, object: &Path) -> Result<Option<u64>, Error> {
        let found = self.call(
            "read",
            object,
            Box::pin(if_found(self.objects.head(object))),
        );
        Ok(found.await?.map(|found| found.size))
    }

    async fn write(&self, object: &Path, bytes: Vec<u8>) -> Result<(), Error> {
        let written = Box::pin(self.objects.put(object, bytes.into()));
        self.call("write", object, written).await.map(drop)
    }
}

pub(crate) async fn if_found<T>(
    call: impl Future<Output = object_store::Result<T>>,
) -> object_store::Result<Option<T>> {
    match call.await {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        found => found.map(Some),
    }
}
