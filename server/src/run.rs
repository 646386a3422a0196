//! Starting and stopping a server.

use std::{io, path::PathBuf, time::Duration};

use bulkhead_kms::{KeyFile, KeyFileError, SealError, pkcs11::Modules};
use bulkhead_net::{Hello, Site, cluster};
use secrecy::SecretSlice;
use sqlx::{migrate::MigrateError, postgres::PgConnectOptions};
use time::OffsetDateTime;
use tokio::{
    net::TcpListener,
    sync::watch,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{
    App, Code, Error, Result, SandboxDomain, admin, api, audit,
    backup::import::ImportError,
    certificates::{self, REISSUE_INTERVAL},
    idempotency, lifecycle, manage, people, ports,
};

const EXPIRY_INTERVAL: Duration = Duration::from_secs(30);
/// For each step of a shutdown. What is cut off is taken up again after the next start.
const STOP_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug)]
pub struct Config {
    /// The server's own directory: the audit log's heads, the admin socket.
    pub dir: PathBuf,
    /// The appliance key.
    pub key_file: KeyFile,
    pub pkcs11: Modules,
    /// The snapshot store, unless the site has moved it to a bucket.
    pub store_dir: PathBuf,
    pub database: PgConnectOptions,
    /// More host names and addresses for the certificate that the server issues to itself.
    pub names: Vec<String>,
    /// Under which each port of each sandbox has a host name.
    pub sandbox_domain: Option<SandboxDomain>,
    /// Takes that certificate's place, except for clients on this host that dial an address.
    pub certificate: Option<SiteCertificate>,
}

/// The contents of two PEM files.
#[derive(Debug)]
pub struct SiteCertificate {
    pub chain: Vec<u8>,
    pub key: SecretSlice<u8>,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("cannot connect to PostgreSQL")]
    Connect(#[source] sqlx::Error),
    #[error("cannot bring the database's schema up to date")]
    Migrate(#[from] MigrateError),
    #[error("cannot read the appliance's state from the database")]
    Database(#[from] sqlx::Error),
    #[error(transparent)]
    Restore(#[from] ImportError),
    #[error(transparent)]
    KeyFile(#[from] KeyFileError),
    #[error("the appliance key {} is missing, and the database needs it; restore it from a backup, or copy it from another server of the site", .0.display())]
    MissingKey(PathBuf),
    #[error("the appliance key does not open this database; restore the one that belongs to it")]
    WrongKey(#[from] SealError),
    #[error(transparent)]
    AuditHeads(#[from] audit::HeadsError),
    #[error("cannot set up the cluster's certificates")]
    Cluster(#[from] bulkhead_net::Error),
    #[error("cannot use the HTTPS certificate")]
    Certificate(#[source] bulkhead_net::Error),
    #[error("cannot listen on {0}")]
    Listen(String, #[source] io::Error),
    #[error("cannot start the server")]
    Other(#[from] Error),
}

/// Serves the API, the portal, the nodes and the admin socket until `shutdown`.
pub async fn run(
    mut config: Config,
    portal: fn(&App) -> axum::Router<App>,
    listener: TcpListener,
    shutdown: CancellationToken,
) -> Result<(), StartError> {
    let address = listener.local_addr();
    let address = address.map_err(|error| StartError::Listen("the API's port".into(), error))?;
    config.sandbox_domain = (config.sandbox_domain).map(|domain| domain.or_port(address.port()));
    let wildcard = config.sandbox_domain.as_ref().map(SandboxDomain::wildcard);
    config.names.extend(wildcard);
    let opening = App::open(&config, shutdown.clone());
    let Some(app) = shutdown.run_until_cancelled(opening).await.transpose()? else {
        return Ok(());
    };

    if let Some(address) = certificates::address_for_nodes(address, &config.names) {
        app.address.get_or_init(|| address);
    }
    let router = ports::in_front_of(&app, api::beside(&app, portal(&app)));
    let public_site = || {
        let (authorities, now) = (&app.authorities, OffsetDateTime::now_utc());
        let identity = authorities.public_identity(&config.names, address.ip(), now)?;
        Site::public(&identity, router.clone())
    };
    let (reissued, public) = watch::channel(public_site().map_err(StartError::Certificate)?);
    let nodes = cluster::server_site(&app.cluster_identity, api::cluster::router(&app))?;
    let doorway =
        (app.authorities).cluster_identity(cluster::JOIN_NAME, OffsetDateTime::now_utc())?;
    let doorway = cluster::join_site(&doorway, api::cluster::join_router(&app))?;
    let given = config
        .certificate
        .as_ref()
        .map(|given| Site::public(&given.identity(), router.clone()));
    let given = given.transpose().map_err(StartError::Certificate)?;
    manage::certificates::reload(&app).await?;
    let own = app.clone();
    let choose = move |hello: Hello<'_>| match (hello.name, own.certificate.uploaded(), &given) {
        (Some(cluster::SERVER_NAME), ..) => nodes.clone(),
        (Some(cluster::JOIN_NAME), ..) => doorway.clone(),
        // The appliance's own tools dial an address, and know only the appliance's authority.
        (None, ..) if hello.is_local => public.borrow().clone(),
        (_, Some(uploaded), _) => public.borrow().clone().showing(uploaded),
        (_, None, Some(given)) => given.clone(),
        _ => public.borrow().clone(),
    };
    let admin = admin::Socket::bind(&config.dir)?;
    tracing::info!(%address, "the server is listening");

    app.tasks.spawn(lifecycle::run(app.clone()));
    let chores = async {
        app.trial.passed().await;
        tokio::join!(
            app.db.monitor(),
            crate::store::monitor(&app),
            crate::keys::watch(&app),
            app.db.between_outages(|| database_chores(&app)),
            every(REISSUE_INTERVAL, "renew the certificate", || async {
                reissued.send_replace(public_site().map_err(Error::internal)?);
                Ok(())
            }),
        )
    };
    tokio::join!(
        bulkhead_net::serve(listener, choose, shutdown.clone()),
        shutdown.run_until_cancelled(admin.serve(&app)),
        shutdown.run_until_cancelled(chores),
    );
    stop(&app).await;
    Ok(())
}

async fn database_chores(app: &App) {
    tokio::join!(
        audit::keep_sealing(app),
        manage::chores(app),
        crate::connectors::chores(app),
        every(EXPIRY_INTERVAL, "expire sessions", || people::expire(app)),
        every(EXPIRY_INTERVAL, "expire keys", || idempotency::expire(app)),
    );
}

/// Does a chore after every `period`, for ever.
pub(crate) async fn every<F>(period: Duration, what: &str, chore: impl Fn() -> F)
where
    F: Future<Output = Result<()>>,
{
    loop {
        sleep(period).await;
        match chore().await {
            // The database's monitor reports an outage once.
            Err(error) if error.code != Code::DatabaseUnavailable => {
                tracing::error!(%error, "cannot {what}");
            }
            _ => {}
        }
    }
}

async fn stop(app: &App) {
    app.tasks.close();
    if timeout(STOP_TIMEOUT, app.tasks.wait()).await.is_err() {
        tracing::warn!(tasks = app.tasks.len(), "stopping with work in progress");
    }
    let finish = async {
        let sealed = audit::flush(app).await;
        app.db.close().await;
        sealed
    };
    if let Ok(Err(error)) = timeout(STOP_TIMEOUT, finish).await {
        tracing::warn!(%error, "the last audit entries will be sealed at the next start");
    }
}
