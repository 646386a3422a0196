//! What every request and background task shares.

use std::{
    ops::Deref,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak},
};

use bulkhead_kms::ApplianceKey;
use bulkhead_net::{
    Identity,
    cluster::{Address, SERVER_NAME},
};
use bulkhead_protocol::NodeId;
use prometheus_client::registry::Registry;
use time::OffsetDateTime;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    Config, StartError, audit,
    backup::import::Pending,
    batches::Batches,
    certificates::{self, Authorities},
    connectors,
    db::Db,
    keys,
    lifecycle::Lifecycle,
    manage::certificates::Loaded,
    network::epochs,
    observe::Metrics,
    ports::Ports,
    rate_limits::RateLimits,
    store::{self, SiteStore},
    trial::Trial,
};

#[derive(Debug, Clone)]
pub struct App(Arc<Shared>);

#[derive(Debug)]
pub struct Shared {
    /// The server's own directory.
    pub dir: PathBuf,
    pub db: Db,
    pub appliance_key: ApplianceKey,
    pub authorities: Authorities,
    /// What the server shows to nodes.
    pub cluster_identity: Identity,
    /// Where nodes find this server, once it listens.
    pub address: OnceLock<Address>,
    pub certificate: Loaded,
    pub keys: keys::Keys,
    pub audit: audit::Log,
    pub rate_limits: RateLimits,
    /// Look-ups of whether a node is still enrolled.
    pub enrolments: Batches<NodeId, (), ()>,
    pub store: SiteStore,
    pub lifecycle: Lifecycle,
    pub network_bell: epochs::Bell,
    pub connectors: connectors::Memory,
    pub ports: Ports,
    pub metrics: Metrics,
    pub trial: Trial,
    /// By the database's clock.
    pub started_at: OffsetDateTime,
    pub shutdown: CancellationToken,
    /// Work that outlives its request. Shutdown waits a little for it.
    pub tasks: TaskTracker,
}

impl App {
    pub(crate) async fn open(
        config: &Config,
        shutdown: CancellationToken,
    ) -> Result<Self, StartError> {
        let restored = Pending::find(&config.dir)?;
        let db = Db::open(config.database.clone(), restored.as_ref()).await?;
        let appliance_key = certificates::appliance_key(&db, &config.key_file).await?;
        let authorities = Authorities::open(&db, &appliance_key).await?;
        let mut registry = Registry::with_prefix("bulkhead");
        let now = sqlx::query_scalar("SELECT now()");
        let app = Self(Arc::new(Shared {
            dir: config.dir.clone(),
            started_at: now.fetch_one(db.pool()).await?,
            cluster_identity: authorities
                .cluster_identity(SERVER_NAME, OffsetDateTime::now_utc())?,
            address: OnceLock::new(),
            certificate: Loaded::new(config),
            keys: keys::Keys::new(config.pkcs11.clone(), &mut registry),
            audit: audit::Log::open(&appliance_key, &config.dir)?,
            rate_limits: RateLimits::default(),
            enrolments: Batches::default(),
            store: SiteStore::new(&config.store_dir, &mut registry)?,
            lifecycle: Lifecycle::new(&mut registry),
            network_bell: epochs::Bell::default(),
            connectors: connectors::Memory::default(),
            ports: Ports::new(config.sandbox_domain.clone()),
            metrics: Metrics::new(registry),
            trial: Trial::begin_if_asked(&config.dir),
            tasks: TaskTracker::new(),
            db,
            appliance_key,
            authorities,
            shutdown,
        }));
        if let Some(restored) = restored {
            restored.settle(&app).await?;
        }
        store::settle(&app).await?;
        Ok(app)
    }

    pub(crate) fn downgrade(&self) -> WeakApp {
        WeakApp(Arc::downgrade(&self.0))
    }
}

/// For what the app itself holds.
#[derive(Debug)]
pub(crate) struct WeakApp(Weak<Shared>);

impl WeakApp {
    pub(crate) fn upgrade(&self) -> Option<App> {
        self.0.upgrade().map(App)
    }
}

impl Deref for App {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

/// Locks state that is whole after every statement, and so cannot be left broken by a panic.
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
