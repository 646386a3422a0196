//! What has happened to an app's sandboxes, in order.
//!
//! An app's events are numbered 1, 2, 3 and so on, and each becomes visible together with the
//! change that it reports and after every lower number. So a reader that knows the last number
//! it saw misses nothing.

use std::time::Duration;

use bulkhead_protocol::{AppId, SandboxId};
use futures::{Stream, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sqlx::PgConnection;
use time::OffsetDateTime;
use tokio::{sync::broadcast, time::timeout};
use utoipa::{IntoParams, ToSchema};

use crate::{App, Caller, Code, Error, Result, Scope, paging::Page, sandboxes::Sandbox};

/// PostgreSQL tells every server on this channel which app has a new event.
pub const CHANNEL: &str = "bulkhead_events";
/// A stream also looks this often, in case its server missed a notification.
const RECHECK_INTERVAL: Duration = Duration::from_secs(5);
const STREAM_BATCH: u32 = 200;
const BELL_BACKLOG: usize = 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub enum EventType {
    #[serde(rename = "sandbox.created")]
    Created,
    #[serde(rename = "sandbox.paused")]
    Paused,
    #[serde(rename = "sandbox.suspended")]
    Suspended,
    #[serde(rename = "sandbox.resumed")]
    Resumed,
    #[serde(rename = "sandbox.rolled_back")]
    RolledBack,
    #[serde(rename = "sandbox.recovered")]
    Recovered,
    #[serde(rename = "sandbox.moved")]
    Moved,
    #[serde(rename = "sandbox.failed")]
    Failed,
    #[serde(rename = "sandbox.deleted")]
    Deleted,
    #[serde(rename = "snapshot.created")]
    SnapshotCreated,
    #[serde(rename = "snapshot.failed")]
    SnapshotFailed,
    #[serde(rename = "volume.attached")]
    VolumeAttached,
    #[serde(rename = "volume.detached")]
    VolumeDetached,
    #[serde(rename = "consent.required")]
    ConsentRequired,
    #[serde(rename = "consent.given")]
    ConsentGiven,
    #[serde(rename = "approval.requested")]
    ApprovalRequested,
    #[serde(rename = "approval.resolved")]
    ApprovalResolved,
}

impl EventType {
    /// Its name in the audit log.
    pub fn action(self) -> &'static str {
        match self {
            Self::Created => "sandbox.create",
            Self::Paused => "sandbox.pause",
            Self::Suspended => "sandbox.suspend",
            Self::Resumed => "sandbox.resume",
            Self::RolledBack => "sandbox.rollback",
            Self::Recovered => "sandbox.recover",
            Self::Moved => "sandbox.move",
            Self::Failed => "sandbox.fail",
            Self::Deleted => "sandbox.delete",
            Self::SnapshotCreated => "snapshot.create",
            Self::SnapshotFailed => "snapshot.fail",
            Self::VolumeAttached => "volume.attach",
            Self::VolumeDetached => "volume.detach",
            Self::ConsentRequired => "consent.require",
            Self::ConsentGiven => "consent.give",
            Self::ApprovalRequested => "approval.request",
            Self::ApprovalResolved => "approval.resolve",
        }
    }
}

impl std::fmt::Display for EventType {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

#[derive(Debug, Serialize, ToSchema, sqlx::FromRow)]
pub struct Event {
    pub id: i64,
    /// Text, since a newer server may have written a type that this one does not know.
    #[schema(value_type = EventType)]
    pub r#type: String,
    #[sqlx(rename = "sandbox_id")]
    pub sandbox: SandboxId,
    #[serde(with = "time::serde::rfc3339")]
    pub at: OffsetDateTime,
    #[schema(value_type = Object)]
    pub data: Value,
}

#[derive(Debug, Clone, Copy, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct EventFilter {
    /// Only events with a higher `id`.
    pub after: Option<u64>,
    #[param(value_type = Option<String>)]
    pub sandbox: Option<SandboxId>,
}

/// Wakes this server's streams.
#[derive(Debug)]
pub struct Bell(broadcast::Sender<AppId>);

impl Default for Bell {
    fn default() -> Self {
        Self(broadcast::Sender::new(BELL_BACKLOG))
    }
}

impl Bell {
    pub fn ring(&self, notification: &str) {
        if let Ok(app) = notification.parse() {
            // It fails when nobody is listening.
            self.0.send(app).ok();
        }
    }

    pub fn listen(&self, app: AppId) -> Listener {
        Listener(self.0.subscribe(), app)
    }
}

#[derive(Debug)]
pub struct Listener(broadcast::Receiver<AppId>, AppId);

impl Listener {
    /// Returns when its app may have a new event.
    pub async fn rung(&mut self) {
        while self.0.recv().await.is_ok_and(|app| app != self.1) {}
    }
}

pub async fn record(
    db: &mut PgConnection,
    sandbox: &Sandbox,
    event: EventType,
    data: Value,
) -> Result<()> {
    sqlx::query(
        "WITH counter AS (
             INSERT INTO event_counters VALUES ($1, $2, 1)
             ON CONFLICT (tenant_id, app_id) DO UPDATE SET last_id = event_counters.last_id + 1
             RETURNING last_id)
         INSERT INTO events (tenant_id, app_id, id, sandbox_id, type, data)
         SELECT $1, $2, last_id, $3, $4, $5 FROM counter
         RETURNING pg_notify($6, app_id)",
    )
    .bind(sandbox.tenant_id)
    .bind(sandbox.app_id)
    .bind(sandbox.id)
    .bind(event.to_string())
    .bind(data)
    .bind(CHANNEL)
    .execute(db)
    .await?;
    Ok(())
}

pub async fn list(
    app: &App,
    caller: &Caller,
    filter: EventFilter,
    limit: u32,
) -> Result<Page<Event>> {
    caller.require(Scope::Read)?;
    let events = read(
        &mut *app.db.tenant(caller.tenant).await?,
        caller,
        filter,
        limit + 1,
    )
    .await?;
    Ok(Page::new(events, limit, |last| last.id))
}

/// The events so far and then each new one, until the server stops or the API key lapses.
pub fn follow(
    app: App,
    caller: Caller,
    filter: EventFilter,
) -> Result<impl Stream<Item = Result<Event>>> {
    caller.require(Scope::Read)?;
    let follower = Follower {
        bell: app.lifecycle.bell.listen(caller.app),
        app,
        caller,
        filter,
    };
    let batches = stream::try_unfold(follower, |mut follower| async move {
        let shutdown = follower.app.shutdown.clone();
        let batch = shutdown
            .run_until_cancelled(follower.next_batch())
            .await
            .transpose()?;
        Ok::<_, Error>(batch.map(|events| (stream::iter(events.into_iter().map(Ok)), follower)))
    });
    Ok(batches.try_flatten())
}

struct Follower {
    app: App,
    caller: Caller,
    filter: EventFilter,
    bell: Listener,
}

impl Follower {
    async fn next_batch(&mut self) -> Result<Vec<Event>> {
        loop {
            let events = self.read().await?;
            if let Some(last) = events.last() {
                self.filter.after = Some(last.id.unsigned_abs());
                return Ok(events);
            }
            timeout(RECHECK_INTERVAL, self.bell.rung()).await.ok();
        }
    }

    async fn read(&self) -> Result<Vec<Event>> {
        let mut tx = self.app.db.tenant(self.caller.tenant).await?;
        sqlx::query(
            "SELECT FROM api_keys WHERE id = $1
             AND revoked_at IS NULL AND coalesce(expires_at > now(), true)",
        )
        .bind(self.caller.key)
        .fetch_optional(&mut *tx)
        .await?
        .ok_or_else(|| {
            Error::new(
                Code::Unauthenticated,
                "this API key was revoked or has expired",
            )
        })?;
        read(&mut tx, &self.caller, self.filter, STREAM_BATCH).await
    }
}

async fn read(
    db: &mut PgConnection,
    caller: &Caller,
    filter: EventFilter,
    limit: u32,
) -> Result<Vec<Event>> {
    let events = sqlx::query_as(
        "SELECT * FROM events
         WHERE tenant_id = $1 AND app_id = $2 AND id > $3 AND ($4::text IS NULL OR sandbox_id = $4)
         ORDER BY id LIMIT $5",
    )
    .bind(caller.tenant)
    .bind(caller.app)
    .bind(i64::try_from(filter.after.unwrap_or(0)).unwrap_or(i64::MAX))
    .bind(filter.sandbox)
    .bind(i64::from(limit));
    Ok(events.fetch_all(db).await?)
}

pub async fn expire(app: &App) -> Result<()> {
    sqlx::query("DELETE FROM events WHERE at < now() - interval '7 days'")
        .execute(&mut *app.db.connection().await?)
        .await?;
    Ok(())
}
