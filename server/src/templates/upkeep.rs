//! Clearing away what builds leave, however they end, and moving their secrets to a new key.

use bulkhead_protocol::{BuildId, SnapshotId, TenantId};
use futures::FutureExt;
use sqlx::PgConnection;

use super::{BUILDERS, builds::failure_context, logs};
use crate::{
    Actor, App, Code, Error, Result, keys,
    sandboxes::{Operation, Target},
    snapshots::collection,
};

const BATCH: i64 = 100;

pub async fn sweep(app: &App) -> Result<()> {
    let mut db = app.db.chore().await?;
    sqlx::query(
        "UPDATE builds SET finished_at = now(), status = CASE WHEN snapshot_id IS NULL THEN 'failed' ELSE 'ready' END,
             failure = CASE WHEN status = 'waiting' THEN 'its steps never came'
                            WHEN snapshot_id IS NULL THEN 'the server that ran the build has stopped; build again' END
         WHERE status = 'building' AND worker <> $1 AND NOT is_present(worker)
             OR status = 'waiting' AND created_at < now() - interval '4 hours'",
    )
    .bind(app.lifecycle.presence)
    .execute(&mut *db)
    .await?;
    sqlx::query(
        "WITH expired AS (DELETE FROM uploads WHERE expires_at <= now() RETURNING tenant_id)
         UPDATE store_usage SET has_garbage = true WHERE tenant_id IN (SELECT tenant_id FROM expired)",
    )
    .execute(&mut *db)
    .await?;
    // While its builder is there, a snapshot may yet be published.
    sqlx::query(
        "UPDATE snapshots SET status = 'hidden' WHERE id IN (
             SELECT p.id FROM snapshots p JOIN apps a ON (a.tenant_id, a.id) = (p.tenant_id, p.app_id)
             WHERE a.name = $1 AND status = 'kept' AND NOT EXISTS (SELECT FROM sandboxes WHERE id = p.sandbox_id)
                 AND NOT EXISTS (SELECT FROM builds b JOIN template_tags ON build_id = b.id WHERE snapshot_id = p.id)
             FOR NO KEY UPDATE OF p SKIP LOCKED)",
    )
    .bind(BUILDERS)
    .execute(&mut *db)
    .await?;
    let idle: Vec<Target> = sqlx::query_as(
        "SELECT s.tenant_id, s.id FROM sandboxes s JOIN apps a ON (a.tenant_id, a.id) = (s.tenant_id, s.app_id)
         WHERE a.name = $1 AND NOT quarantined AND NOT EXISTS (
             SELECT FROM builds WHERE id = s.metadata->>'build' AND status = 'building')",
    )
    .bind(BUILDERS)
    .fetch_all(&mut *db)
    .await?;
    drop(db);
    for target in idle {
        let delete = Operation::Delete.perform(app, Actor::System, target, |claim| {
            claim.delete(Some("its build is over".into())).boxed()
        });
        match delete.await {
            Err(error) if error.code != Code::NotFound => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

/// Refuses for a snapshot that a tag stands for.
pub async fn check_unused(db: &mut PgConnection, snapshot: SnapshotId) -> Result<()> {
    let tag = sqlx::query(
        "SELECT FROM builds b JOIN template_tags ON build_id = b.id WHERE snapshot_id = $1 LIMIT 1",
    );
    let detail = "this snapshot is a template's; delete the template or its tags instead";
    match tag.bind(snapshot).fetch_optional(db).await? {
        Some(_) => Err(Error::new(Code::Conflict, detail)),
        None => Ok(()),
    }
}

/// Selects what is sealed under one version of the key, and replaces one. A failure has the place -1.
const SEALED: [(&str, &str); 2] = [
    (
        "SELECT id, -1, sealed_failure FROM builds
         WHERE substring(sealed_failure for 4) = $1 AND (id, -1) > ($2, $3) ORDER BY id LIMIT $4",
        "UPDATE builds SET sealed_failure = $3 WHERE id = $1 AND $2 = -1",
    ),
    (
        "SELECT build_id, first, sealed FROM build_logs
         WHERE substring(sealed for 4) = $1 AND (build_id, first) > ($2, $3) ORDER BY build_id, first LIMIT $4",
        "UPDATE build_logs SET sealed = $3 WHERE build_id = $1 AND first = $2",
    ),
];

pub async fn reseal(app: &App, tenant: TenantId, old_version: u32) -> Result<()> {
    for (select, update) in SEALED {
        let mut after = (String::new(), -1);
        loop {
            let key = keys::secrets(app, tenant).await?;
            let mut tx = app.db.tenant(tenant).await?;
            let query = sqlx::query_as(select).bind(old_version.to_be_bytes());
            let query = query.bind(&after.0).bind(after.1).bind(BATCH);
            let rows: Vec<(BuildId, i32, Vec<u8>)> = query.fetch_all(&mut *tx).await?;
            if rows.is_empty() {
                break;
            }
            for (build, place, sealed) in rows {
                let context = match place {
                    -1 => failure_context(build),
                    first => logs::context(build, first),
                };
                // One that is damaged must not hold up the rest.
                if let Ok(resealed) = key.reseal(&context, &sealed) {
                    let update = sqlx::query(update).bind(build).bind(place).bind(resealed);
                    update.execute(&mut *tx).await?;
                }
                after = (build.to_string(), place);
            }
            tx.commit().await?;
        }
    }
    let mut tx = app.db.tenant(tenant).await?;
    sqlx::query("DELETE FROM uploads").execute(&mut *tx).await?;
    collection::request(&mut tx, tenant).await?;
    Ok(tx.commit().await?)
}
