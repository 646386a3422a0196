//! This server's own connection to PostgreSQL, which shows that it is alive and hears of events.
//!
//! The server holds its random id as a session lock. Whatever it claims carries that id, so when
//! it dies its claims are free at once, with no lease to wait for.

use std::{convert::Infallible, time::Duration};

use bulkhead_protocol::random_bytes;
use sqlx::{
    Executor,
    postgres::{PgListener, PgPoolOptions},
};
use tokio::time::{Instant, timeout, timeout_at};

use crate::{App, db::WATCH_PEER, events, network::epochs};

const RECONNECT_AFTER: Duration = Duration::from_millis(200);

const PING_INTERVAL: Duration = Duration::from_secs(5);
const PING_TIMEOUT: Duration = Duration::from_secs(20);

/// A server that hangs sends no pings, and so loses its session and its claims.
const HOLD: &str = "
    SELECT set_config('idle_session_timeout', '30s', false), pg_advisory_lock($1),
           pg_advisory_lock_shared('store_location'::regclass::integer, 0)";

#[derive(Debug, Clone, Copy, sqlx::Type)]
#[sqlx(transparent)]
pub struct PresenceId(i64);

impl PresenceId {
    pub fn random() -> Self {
        Self(i64::from_ne_bytes(random_bytes()))
    }
}

/// Keeps the connection up for as long as it is polled.
pub async fn hold(app: &App) -> Infallible {
    loop {
        if let Err(error) = session(app).await {
            tracing::debug!(%error, "lost the presence connection");
        }
        tokio::time::sleep(RECONNECT_AFTER).await;
    }
}

async fn session(app: &App) -> sqlx::Result<()> {
    let options = (*app.db.pool().connect_options()).clone();
    let own = PgPoolOptions::new()
        .max_connections(1)
        .connect_lazy_with(options);
    let mut listener = PgListener::connect_with(&own).await?;
    // A new connection would not hold the lock.
    listener.eager_reconnect(false);
    listener
        .listen_all([events::CHANNEL, epochs::CHANNEL])
        .await?;
    (&mut listener).execute(WATCH_PEER).await?;
    let hold = sqlx::query(HOLD).bind(app.lifecycle.presence);
    hold.execute(&mut listener).await?;
    loop {
        let next_ping = Instant::now() + PING_INTERVAL;
        while Instant::now() < next_ping
            && let Ok(received) = timeout_at(next_ping, listener.try_recv()).await
        {
            match received? {
                Some(news) if news.channel() == epochs::CHANNEL => app.network_bell.ring(),
                Some(news) => app.lifecycle.bell.ring(news.payload()),
                None => return Ok(()),
            }
        }
        let pinged = timeout(PING_TIMEOUT, (&mut listener).execute("SELECT")).await;
        pinged.map_err(|elapsed| sqlx::Error::Io(elapsed.into()))??;
    }
}
