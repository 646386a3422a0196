//! Moving the secrets in the database to the newest version of their tenant's key.

use bulkhead_protocol::{SandboxId, TenantId};

use crate::{App, Result, audit, keys, sandboxes::env_context};

const BATCH: i64 = 500;

/// Selects sealed environments with the sandbox that each is sealed for, and replaces one.
/// Sandboxes come first, since a new snapshot copies its sandbox's.
const ENVIRONMENTS: [(&str, &str); 2] = [
    (
        "SELECT id, id, sealed_env FROM sandboxes
         WHERE tenant_id = $1 AND substring(sealed_env for 4) = $2 AND id > $3 ORDER BY id LIMIT $4",
        "UPDATE sandboxes SET sealed_env = $2 WHERE id = $1",
    ),
    (
        "SELECT id, sandbox_id, sealed_env FROM snapshots
         WHERE tenant_id = $1 AND substring(sealed_env for 4) = $2 AND id > $3 ORDER BY id LIMIT $4",
        "UPDATE snapshots SET sealed_env = $2 WHERE id = $1",
    ),
];

pub async fn secrets(app: &App, tenant: TenantId, old_version: u32) -> Result<()> {
    for (select, update) in ENVIRONMENTS {
        let mut after = String::new();
        loop {
            let key = keys::secrets(app, tenant).await?;
            let mut tx = app.db.tenant(tenant).await?;
            let query = sqlx::query_as(select)
                .bind(tenant)
                .bind(old_version.to_be_bytes());
            let rows: Vec<(String, SandboxId, Vec<u8>)> =
                query.bind(&after).bind(BATCH).fetch_all(&mut *tx).await?;
            if rows.is_empty() {
                break;
            }
            for (id, sandbox, sealed) in rows {
                // One that is damaged is no less so for being left, and must not hold up the rest.
                if let Ok(resealed) = key.reseal(&env_context(sandbox), &sealed) {
                    sqlx::query(update)
                        .bind(&id)
                        .bind(resealed)
                        .execute(&mut *tx)
                        .await?;
                }
                after = id;
            }
            tx.commit().await?;
        }
    }
    // These are hashes under the old key, which no request would match again.
    let forget = sqlx::query("DELETE FROM idempotency_keys WHERE tenant_id = $1");
    forget.bind(tenant).execute(app.db.pool()).await?;
    crate::network::remembered::reseal(app, tenant).await?;
    crate::connectors::reseal(app, tenant, old_version).await?;
    crate::templates::reseal(app, tenant, old_version).await?;
    audit::reseal(app, tenant).await
}
