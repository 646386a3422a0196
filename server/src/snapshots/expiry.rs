//! Applying retention. It only hides snapshots, so several servers may do it at once.
//!
//! Named snapshots never expire, and neither does the last snapshot of a sandbox.

use bulkhead_protocol::SnapshotId;
use time::OffsetDateTime;

use super::retention::{THINNED_AFTER, survivors};
use crate::{App, Result, tenants};

/// Hides the automatic snapshots that are older than their tenant keeps any.
pub async fn expire(app: &App) -> Result<()> {
    let mut db = app.db.chore().await?;
    for tenant in tenants::list(&mut db).await? {
        sqlx::query(
            "UPDATE snapshots SET status = 'hidden' WHERE id IN (
                 SELECT id FROM snapshots p
                 WHERE tenant_id = $1 AND kind <> 'named' AND status = 'kept'
                     AND created_at < now() - make_interval(secs => $2)
                     AND NOT EXISTS (SELECT FROM sandboxes WHERE base = p.id)
                     AND NOT in_quarantine(tenant_id, app_id, sandbox_id)
                 FOR NO KEY UPDATE SKIP LOCKED)",
        )
        .bind(tenant.id)
        .bind(i64::from(tenant.settings.snapshot_retention_s))
        .execute(&mut *db)
        .await?;
    }
    Ok(())
}

/// Thins out the rolling snapshots of the tenants that do not keep them all.
pub async fn thin(app: &App) -> Result<()> {
    let mut db = app.db.connection().await?;
    let tenants = tenants::list(&mut db).await?;
    for tenant in tenants
        .iter()
        .filter(|tenant| !tenant.settings.keep_all_snapshots)
    {
        let now = OffsetDateTime::now_utc();
        let histories: Vec<(Vec<SnapshotId>, Vec<OffsetDateTime>)> = sqlx::query_as(
            "SELECT array_agg(id ORDER BY created_at), array_agg(created_at ORDER BY created_at)
             FROM snapshots
             WHERE tenant_id = $1 AND kind = 'rolling' AND status = 'kept' AND created_at <= $2
             GROUP BY sandbox_id",
        )
        .bind(tenant.id)
        .bind(now - THINNED_AFTER)
        .fetch_all(&mut *db)
        .await?;
        let dropped: Vec<_> = (histories.into_iter())
            .flat_map(|(ids, taken)| ids.into_iter().zip(survivors(&taken, now)))
            .filter_map(|(id, survives)| (!survives).then_some(id))
            .collect();
        sqlx::query(
            "UPDATE snapshots SET status = 'hidden' WHERE id IN (
                 SELECT id FROM snapshots p
                 WHERE id = ANY($1) AND NOT EXISTS (SELECT FROM sandboxes WHERE base = p.id)
                     AND NOT in_quarantine(tenant_id, app_id, sandbox_id)
                 FOR NO KEY UPDATE SKIP LOCKED)",
        )
        .bind(dropped)
        .execute(&mut *db)
        .await?;
    }
    Ok(())
}
