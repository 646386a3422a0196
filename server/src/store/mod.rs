//! The site's snapshot store: where it is, whether it answers, and the nodes' way to it.
//!
//! ```text
//! node beside the directory ─────────────────────────────► directory
//! any other node ── mutual TLS ──► a server, which checks ─► directory or bucket
//!                                  what the node needs
//! ```
//!
//! The database says where the store is, so it is set once for all servers, and no node ever holds
//! a bucket's credentials.

mod access;
mod location;
pub(crate) mod moving;
pub(crate) mod relay;

use std::{
    path::Path,
    sync::{Arc, Mutex},
    time::Duration,
};

use bulkhead_protocol::{PartRef, StoreId, TenantId};
use bulkhead_store::{Address, Inventory, Name, Objects, Progress, Store};
use prometheus_client::{metrics::gauge::Gauge, registry::Registry};
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{OwnedRwLockReadGuard, RwLock},
    time::{sleep, timeout},
};

pub(crate) use self::location::settle;
use self::{location::Location, relay::Relay};
use crate::{App, Code, Error, Result, app::locked};

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// A database that hangs must not keep the store from being probed.
const FOLLOW_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub struct SiteStore {
    /// This server's own, whether or not the site uses it.
    directory: Store,
    current: Mutex<Option<Location>>,
    /// Held from reading the location until it is in force, so that no older one replaces it.
    following: tokio::sync::Mutex<()>,
    /// Shared by all that writes, and taken by a move for its last step.
    writers: Arc<RwLock<()>>,
    progress: Mutex<Option<Progress>>,
    relay: Relay,
    up: Gauge,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StoreStatus {
    pub id: StoreId,
    /// Without one, the store is the server's directory.
    pub bucket: Option<Address>,
    /// Why this server cannot use it now.
    pub fault: Option<String>,
    /// Of a move that this server is making.
    pub moving: Option<Progress>,
}

impl SiteStore {
    pub(crate) fn new(directory: &Path, registry: &mut Registry) -> Result<Self> {
        let up = Gauge::default();
        up.set(1);
        registry.register("store_up", "Whether the snapshot store answers", up.clone());
        Ok(Self {
            directory: Store::local(directory).map_err(Error::internal)?,
            current: Mutex::default(),
            following: tokio::sync::Mutex::default(),
            writers: Arc::default(),
            progress: Mutex::default(),
            relay: Relay::new(registry),
            up,
        })
    }

    /// For reading and deleting. What adds objects uses [`for_writing`].
    pub(crate) fn get(&self) -> Result<Store> {
        Ok(self.location()?.store)
    }

    pub(crate) async fn inventory(&self, tenant: TenantId) -> Result<Inventory> {
        self.get()?.inventory(tenant).await.map_err(Error::store)
    }

    /// The store's id, if it is a directory.
    pub(crate) fn directory_id(&self) -> Option<StoreId> {
        let location = self.location().ok()?;
        location.bucket.is_none().then_some(location.id)
    }

    /// The store, if it is a bucket.
    pub(crate) fn bucket(&self) -> Option<(StoreId, Store)> {
        let location = self.location().ok()?;
        location.bucket.and(Some((location.id, location.store)))
    }

    fn location(&self) -> Result<Location> {
        let unknown = || Error::new(Code::StoreUnavailable, "the server is starting");
        locked(&self.current).clone().ok_or_else(unknown)
    }
}

/// The store, which stays where it is for as long as this lives.
#[derive(Debug)]
pub(crate) struct Writing {
    pub store: Store,
    _share: OwnedRwLockReadGuard<()>,
}

/// Fails at once while the store is down, so that no VM is frozen for nothing.
pub(crate) async fn for_writing(app: &App) -> Result<Writing> {
    let share = app.store.writers.clone().read_owned().await;
    // A move that was cut short at its commit may have taken effect.
    location::follow(app).await?;
    let store = app.store.get()?;
    store.check_reachable().await.map_err(Error::store)?;
    Ok(Writing {
        store,
        _share: share,
    })
}

impl Writing {
    /// A node of the last release writes to a directory of its own, wherever the store is.
    pub async fn confirm(self, tenant: TenantId, part: PartRef) -> Result<()> {
        let manifest = Name::of_manifest(tenant, part).path;
        if self.store.directory().is_some()
            || (self.store.size(&manifest).await.map_err(Error::store)?).is_some()
        {
            return Ok(());
        }
        let detail =
            "the sandbox's node cannot use the snapshot store; the operator must upgrade it";
        Err(Error::new(Code::StoreUnavailable, detail))
    }
}

pub(crate) async fn status(app: &App) -> Result<StoreStatus> {
    location::follow(app).await?;
    let location = app.store.location()?;
    let fault = location.store.probe().await.err();
    Ok(StoreStatus {
        id: location.id,
        bucket: location.bucket,
        fault: fault.as_ref().map(with_cause),
        moving: *locked(&app.store.progress),
    })
}

/// Keeps track of where the store is, and of whether it answers. It never returns.
pub(crate) async fn monitor(app: &App) {
    loop {
        if let Ok(Err(error)) = timeout(FOLLOW_TIMEOUT, location::follow(app)).await
            && error.code != Code::DatabaseUnavailable
        {
            tracing::error!(%error, "cannot tell where the snapshot store is");
        }
        if let Ok(store) = app.store.get() {
            let probed = store.probe().await;
            let was_up = app.store.up.set(probed.is_ok().into()) == 1;
            match probed {
                Ok(()) if !was_up => tracing::info!("the snapshot store is back"),
                Err(error) if was_up => {
                    tracing::error!(error = with_cause(&error), "the snapshot store is down");
                }
                _ => {}
            }
        }
        sleep(PROBE_INTERVAL).await;
    }
}

/// For the operator, who needs to know what a tenant should not.
fn with_cause(error: &bulkhead_store::Error) -> String {
    match std::error::Error::source(error) {
        Some(cause) => format!("{error}: {cause}"),
        None => error.to_string(),
    }
}
