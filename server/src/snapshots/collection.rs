//! Freeing what no row accounts for, and knowing how much of the store each tenant uses.
//!
//! One server at a time collects for a tenant. It needs none of the tenant's keys.

use std::{collections::HashSet, time::Duration};

use bulkhead_protocol::{Part, PartRef, SnapshotId, TenantId};
use bulkhead_store::{Collected, Live};
use sqlx::{PgConnection, types::Json};
use tokio::time::{Instant, sleep};

use crate::{
    App, Error, Result,
    backup::hold,
    volumes::{self, Mounted},
};

const OUTWAIT_TIMEOUT: Duration = Duration::from_secs(60);
const OUTWAIT_POLL: Duration = Duration::from_millis(50);

/// Asks for a collection soon.
pub async fn request(db: &mut PgConnection, tenant: TenantId) -> Result<()> {
    let flag = sqlx::query("UPDATE store_usage SET has_garbage = true WHERE tenant_id = $1");
    flag.bind(tenant).execute(db).await?;
    Ok(())
}

/// Adds to the tenant's usage, and returns the total. The next collection measures it afresh.
pub async fn charge(db: &mut PgConnection, tenant: TenantId, bytes: i64) -> Result<u64> {
    let total = sqlx::query_scalar(
        "INSERT INTO store_usage (tenant_id, used_bytes) VALUES ($1, $2)
         ON CONFLICT (tenant_id) DO UPDATE SET used_bytes = store_usage.used_bytes + $2
         RETURNING used_bytes",
    );
    let total: i64 = total.bind(tenant).bind(bytes).fetch_one(db).await?;
    Ok(total.unsigned_abs())
}

/// Waits for the tenant's current collection, if there is one. False if it takes too long.
pub async fn outwait(app: &App, tenant: TenantId) -> Result<bool> {
    let deadline = Instant::now() + OUTWAIT_TIMEOUT;
    let mut first = None;
    while Instant::now() < deadline {
        let running: Option<i64> = sqlx::query_scalar(
            "SELECT collection FROM store_usage WHERE tenant_id = $1 AND collector IS NOT NULL",
        )
        .bind(tenant)
        .fetch_optional(&mut *app.db.connection().await?)
        .await?;
        if running.is_none_or(|number| *first.get_or_insert(number) != number) {
            return Ok(true);
        }
        sleep(OUTWAIT_POLL).await;
    }
    Ok(false)
}

/// Collects for each tenant that is due.
pub async fn run(app: &App) -> Result<()> {
    purge_rows(app).await?;
    while !is_held(app).await?
        && let Some((tenant, number)) = begin(app).await?
    {
        let began = Instant::now();
        let outcome = collect(app, tenant).await;
        let measured = outcome.as_ref().ok().and_then(Option::as_ref);
        // An abandoned upload may still be writing, so go on until a collection finds nothing.
        let again = measured.is_none_or(|(collected, _)| collected.freed_bytes > 0);
        let correction = measured.map_or(0, |(collected, booked)| {
            collected.used_bytes.cast_signed() - booked
        });
        sqlx::query(
            "UPDATE store_usage SET collector = NULL, collected_at = now(), took = make_interval(secs => $3),
                 has_garbage = has_garbage OR $4, used_bytes = used_bytes + $5
             WHERE tenant_id = $1 AND collection = $2",
        )
        .bind(tenant)
        .bind(number)
        .bind(began.elapsed().as_secs_f64())
        .bind(again)
        .bind(correction)
        .execute(&mut *app.db.connection().await?)
        .await?;
        for part in outcome?.into_iter().flat_map(|(it, _)| it.unreadable) {
            tracing::error!(%tenant, %part, "a manifest is damaged; no chunk of this tenant is freed \
                 until its snapshot is deleted");
        }
    }
    Ok(())
}

/// Drops the rows of deleted snapshots that no sandbox builds on.
async fn purge_rows(app: &App) -> Result<()> {
    sqlx::query(
        "WITH purged AS (
             DELETE FROM snapshots WHERE id IN (
                 SELECT id FROM snapshots p
                 WHERE status = 'hidden'
                     AND NOT EXISTS (SELECT FROM sandboxes WHERE base = p.id)
                     AND NOT EXISTS (SELECT FROM sandboxes WHERE starting_from = p.id)
                 FOR UPDATE SKIP LOCKED)
             RETURNING tenant_id)
         UPDATE store_usage SET has_garbage = true WHERE tenant_id IN (SELECT tenant_id FROM purged)",
    )
    .execute(&mut *app.db.chore().await?)
    .await?;
    Ok(())
}

/// Takes up a tenant that has garbage, or whose last collection is an hour old or was cut short.
/// A tenant rests for ten times as long as its last collection took.
async fn begin(app: &App) -> Result<Option<(TenantId, i64)>> {
    let due = sqlx::query_as(
        "UPDATE store_usage SET collector = $1, collection = collection + 1, has_garbage = false
         WHERE tenant_id = (
             SELECT tenant_id FROM store_usage
             WHERE (has_garbage OR collector IS NOT NULL OR collected_at < now() - interval '1 hour')
                 AND collected_at + 10 * took + interval '2 s' < now()
                 AND (collector = $1 OR NOT is_present(collector))
             ORDER BY collected_at LIMIT 1 FOR UPDATE SKIP LOCKED)
         RETURNING tenant_id, collection",
    );
    let due = due.bind(app.lifecycle.presence);
    Ok(due.fetch_optional(&mut *app.db.chore().await?).await?)
}

/// Also returns the usage that was on the books for the snapshots that it measured. Nothing
/// if a backup holds the store.
async fn collect(app: &App, tenant: TenantId) -> Result<Option<(Collected, i64)>> {
    let inventory = app.store.inventory(tenant).await?;
    let (live, booked) = live(app, tenant).await?;
    if is_held(app).await? {
        return Ok(None);
    }
    let collected = inventory.collect(&live).await.map_err(Error::store)?;
    Ok(Some((collected, booked)))
}

async fn is_held(app: &App) -> Result<bool> {
    hold::is_held(&mut *app.db.chore().await?).await
}

async fn live(app: &App, tenant: TenantId) -> Result<(Live, i64)> {
    let one_moment = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY";
    let mut tx = app.db.pool().begin_with(one_moment).await?;
    // A boot snapshot may be uploaded at any time while a sandbox names it. Counting it as
    // pending keeps it whole, and off the tenant's quota. An upload keeps its own account.
    let pending: Vec<SnapshotId> = sqlx::query_scalar(
        "SELECT id FROM snapshots WHERE tenant_id = $1 AND status = 'pending'
         UNION SELECT boot FROM sandboxes WHERE tenant_id = $1 AND boot IS NOT NULL
         UNION SELECT id FROM uploads WHERE tenant_id = $1",
    )
    .bind(tenant)
    .fetch_all(&mut *tx)
    .await?;
    let live = Live {
        pending: pending.into_iter().collect(),
        parts: live_parts(&mut tx, tenant).await?,
    };
    let booked = sqlx::query_scalar("SELECT used_bytes FROM store_usage WHERE tenant_id = $1");
    Ok((live, booked.bind(tenant).fetch_one(&mut *tx).await?))
}

/// The parts that the tenant's committed snapshots and its volumes consist of.
pub async fn live_parts(db: &mut PgConnection, tenant: TenantId) -> Result<HashSet<PartRef>> {
    let snapshots: Vec<(SnapshotId, bool, Json<Vec<Mounted>>)> = sqlx::query_as(
        "SELECT files_id, has_memory, mounts FROM snapshots WHERE tenant_id = $1 AND status <> 'pending'",
    )
    .bind(tenant)
    .fetch_all(&mut *db)
    .await?;
    let mut parts = volumes::contents(db, tenant).await?;
    for (files, has_memory, Json(mounts)) in snapshots {
        let machine = super::write::machine_parts(has_memory).iter().copied();
        let volumes = mounts.iter().map(|mount| Part::Volume(mount.slot));
        parts.extend(volumes.chain(machine).map(|part| part.of(files)));
    }
    Ok(parts)
}
