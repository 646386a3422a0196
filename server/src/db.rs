//! PostgreSQL: who may see which rows, and what happens while it is down.

use std::{convert::Infallible, sync::Mutex, time::Duration};

use bulkhead_protocol::TenantId;
use futures::future::BoxFuture;
use sqlx::{
    AssertSqlSafe, ConnectOptions, Connection, Executor, PgConnection, PgPool, Postgres,
    Transaction,
    migrate::Migrator,
    pool::PoolConnection,
    postgres::{PgConnectOptions, PgPoolOptions},
};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};

use crate::{Error, Result, StartError, app::locked, backup::import::Pending};

pub(crate) static MIGRATOR: Migrator = sqlx::migrate!("../migrations");

const CONNECTIONS: u32 = 22;
const LOOKUP_CONNECTIONS: u32 = 6;
const CHORE_CONNECTIONS: u32 = 2;
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(30);
const START_TIMEOUT: Duration = Duration::from_secs(60);
const START_RETRY: Duration = Duration::from_millis(50);
const PROBE_INTERVAL: Duration = Duration::from_millis(250);
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
/// A connection that has idled this long may have outlived its server, so it is tested first.
const TEST_AFTER_IDLE: Duration = Duration::from_millis(100);

/// Has PostgreSQL end the session of a server whose host has vanished, and so free its locks.
pub(crate) const WATCH_PEER: &str = "
    SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3;
    SET tcp_user_timeout = '25s'";
/// A chore that meets a lock fails and comes round again, so that it holds up no other.
const YIELD_TO_LOCKS: &str = "SET lock_timeout = '1s'";

pub type Tx = Transaction<'static, Postgres>;

#[derive(Debug)]
pub struct Db {
    pool: PgPool,
    lookups: PgPool,
    chores: Mutex<PgPool>,
    up: watch::Sender<bool>,
    /// When it last failed to answer.
    failed_at: Mutex<Option<Instant>>,
}

impl Db {
    /// Waits for PostgreSQL to start, and brings the schema up to date under an advisory lock.
    pub(crate) async fn open(
        options: PgConnectOptions,
        restored: Option<&Pending>,
    ) -> Result<Self, StartError> {
        let options = options.disable_statement_logging();
        let deadline = Instant::now() + START_TIMEOUT;
        let mut connection = loop {
            match options.connect().await {
                Ok(connection) => break connection,
                Err(error) if is_starting(&error) && Instant::now() < deadline => {
                    sleep(START_RETRY).await;
                }
                Err(error) => return Err(StartError::Connect(error)),
            }
        };
        if let Some(restored) = restored {
            restored.load(&mut connection).await?;
        }
        MIGRATOR.run(&mut connection).await?;
        connection.close().await.map_err(StartError::Connect)?;
        Ok(Self {
            pool: pool(&options, CONNECTIONS, &[WATCH_PEER]),
            lookups: pool(&options, LOOKUP_CONNECTIONS, &[WATCH_PEER]),
            chores: chore_pool(&options).into(),
            up: watch::Sender::new(true),
            failed_at: Mutex::default(),
        })
    }

    /// A transaction that sees and writes this tenant's rows alone, whatever its queries say.
    pub async fn tenant(&self, tenant: TenantId) -> Result<Tx> {
        // An id is letters and digits, so it is safe in a literal. One round trip does it all.
        let begin = AssertSqlSafe(format!(
            "BEGIN; SELECT set_config('bulkhead.tenant', '{tenant}', true), \
                           set_config('role', session_user || '_tenant', true)"
        ));
        self.while_up(self.pool.begin_with(begin)).await
    }

    /// A transaction that sees every tenant, for the operator and background work.
    pub async fn system(&self) -> Result<Tx> {
        self.while_up(self.pool.begin()).await
    }

    /// Sees every tenant, one statement at a time.
    pub fn pool(&self) -> &PgPool {
        &self.pool
    }

    /// As [`Self::pool`], but it fails at once while PostgreSQL is down.
    pub async fn connection(&self) -> Result<PoolConnection<Postgres>> {
        self.while_up(self.pool.acquire()).await
    }

    /// Sees every tenant, for short statements. It comes from a pool of its own, so a caller that
    /// holds a transaction cannot deadlock by asking for it. One that holds a look-up can.
    pub async fn lookup(&self) -> Result<PoolConnection<Postgres>> {
        self.while_up(self.lookups.acquire()).await
    }

    /// Sees every tenant, for the short statements with which chores look for work. Chores come
    /// due together, and would spread requests over many connections, each of which has to plan
    /// every statement anew.
    pub(crate) async fn chore(&self) -> Result<PoolConnection<Postgres>> {
        let chores = locked(&self.chores).clone();
        self.while_up(chores.acquire()).await
    }

    pub(crate) fn is_up(&self) -> bool {
        *self.up.borrow()
    }

    pub(crate) fn was_down_within(&self, period: Duration) -> bool {
        locked(&self.failed_at).is_some_and(|at| at.elapsed() < period)
    }

    /// Drops `chores` when an outage begins, and starts them afresh when it ends. A query whose
    /// host has vanished would otherwise wait for its answer for ever.
    pub(crate) async fn between_outages<F: Future>(&self, chores: impl Fn() -> F) -> Infallible {
        let mut up = self.up.subscribe();
        loop {
            up.wait_for(|up| *up).await.ok();
            tokio::select! {
                _ = chores() => {}
                _ = up.wait_for(|up| !up) => {}
            }
        }
    }

    /// Left alone, the pool would retry a dead server for its whole time-out.
    fn while_up<'a, T: Send>(
        &self,
        acquire: impl Future<Output = sqlx::Result<T>> + Send + 'a,
    ) -> BoxFuture<'a, Result<T>> {
        let mut up = self.up.subscribe();
        Box::pin(async move {
            tokio::select! {
                biased;
                _ = up.wait_for(|up| !up) => Err(Error::database_unavailable()),
                acquired = acquire => Ok(acquired?),
            }
        })
    }

    /// Keeps track of whether PostgreSQL answers. It never returns.
    pub(crate) async fn monitor(&self) {
        let mut connection = None;
        loop {
            let probed = timeout(PROBE_TIMEOUT, self.probe(connection.take())).await;
            match probed.unwrap_or_else(|elapsed| Err(sqlx::Error::Io(elapsed.into()))) {
                Ok(alive) => {
                    connection = Some(alive);
                    if !self.is_up() {
                        // Its few connections may all still wait for a host that has vanished.
                        *locked(&self.chores) = chore_pool(&self.pool.connect_options());
                        self.up.send_replace(true);
                        tracing::info!("the database is back");
                    }
                }
                Err(error) => {
                    *locked(&self.failed_at) = Some(Instant::now());
                    if self.up.send_replace(false) {
                        tracing::error!(%error, "the database does not answer");
                    }
                }
            }
            sleep(PROBE_INTERVAL).await;
        }
    }

    async fn probe(&self, last: Option<PgConnection>) -> sqlx::Result<PgConnection> {
        if let Some(mut connection) = last
            && connection.ping().await.is_ok()
        {
            return Ok(connection);
        }
        self.pool.connect_options().connect().await
    }

    pub(crate) async fn close(&self) {
        let chores = locked(&self.chores).clone();
        tokio::join!(self.pool.close(), self.lookups.close(), chores.close());
    }
}

fn is_starting(error: &sqlx::Error) -> bool {
    match error {
        sqlx::Error::Io(_) => true,
        sqlx::Error::Database(error) => error.is_transient_in_connect_phase(),
        _ => false,
    }
}

fn chore_pool(options: &PgConnectOptions) -> PgPool {
    pool(options, CHORE_CONNECTIONS, &[WATCH_PEER, YIELD_TO_LOCKS])
}

fn pool(options: &PgConnectOptions, connections: u32, setup: &'static [&str]) -> PgPool {
    PgPoolOptions::new()
        .max_connections(connections)
        .min_connections(2)
        .acquire_timeout(ACQUIRE_TIMEOUT)
        .test_before_acquire(false)
        .after_connect(move |connection, _| {
            Box::pin(async move {
                for &statements in setup {
                    connection.execute(statements).await?;
                }
                Ok(())
            })
        })
        .before_acquire(|connection, age| {
            Box::pin(async move {
                Ok(age.idle_for < TEST_AFTER_IDLE || connection.ping().await.is_ok())
            })
        })
        .connect_lazy_with(options.clone())
}
