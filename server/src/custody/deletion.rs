//! Deleting a tenant. It needs none of the tenant's keys, so it works while they are revoked.
//!
//! One commit removes its rows and its wrapped key, after which nothing of it can be read. The
//! containers and the store follow. Its audit chain stays, without the command lines and paths,
//! which went with the key.

use bulkhead_protocol::{TenantId, node::ContainerId};
use bulkhead_store::Live;
use serde_json::json;
use sqlx::PgConnection;

use super::destroy_everywhere;
use crate::{
    Actor, App, Error, Result,
    audit::{self, Chain, Entry},
    backup::hold,
    keys,
    scheduling::placement,
    tenants,
};

pub async fn delete_tenant(app: &App, actor: &Actor, tenant: TenantId) -> Result<()> {
    let mut tx = app.db.system().await?;
    let name = tenants::lock(&mut tx, tenant).await?.name;
    // Before the rows of its reserved nodes, as an order takes them.
    placement::lock(&mut tx).await?;
    crate::manage::quarantine::check_none(&mut tx, tenant).await?;
    let keys = keys::leases(&mut tx, &[tenant]).await?;
    for statement in [
        "INSERT INTO deleted_tenants (id) VALUES ($1)",
        "DELETE FROM tenants WHERE id = $1",
    ] {
        sqlx::query(statement)
            .bind(tenant)
            .execute(&mut *tx)
            .await?;
    }
    let entry = Entry::new("tenant.delete", tenant).detail(json!({ "name": name }));
    for chain in [Chain::Tenant(tenant), Chain::Operator] {
        audit::record(app, &mut tx, chain, actor, entry.clone()).await?;
    }
    tx.commit().await?;

    let erased = async {
        for key_version in keys
            .iter()
            .flat_map(|key| key.retiring.into_iter().chain([key.version]))
        {
            destroy_everywhere(
                app,
                ContainerId {
                    tenant,
                    key_version,
                },
            )
            .await?;
        }
        sweep(app, tenant).await
    };
    if let Err(error) = erased.await {
        tracing::warn!(%tenant, %error, "left a deleted tenant's files to the background");
    }
    Ok(())
}

pub async fn deleted_among(db: &mut PgConnection, tenants: &[TenantId]) -> Result<Vec<TenantId>> {
    let query = sqlx::query_scalar("SELECT id FROM deleted_tenants WHERE id = ANY($1)");
    Ok(query.bind(tenants).fetch_all(db).await?)
}

pub async fn sweep_all(app: &App) -> Result<()> {
    let query = sqlx::query_scalar("SELECT id FROM deleted_tenants WHERE NOT is_swept");
    let unswept = query.fetch_all(&mut *app.db.chore().await?).await?;
    for tenant in unswept {
        sweep(app, tenant).await?;
    }
    Ok(())
}

/// Goes on for a few minutes after the deletion, since an upload may still be under way.
async fn sweep(app: &App, tenant: TenantId) -> Result<()> {
    if hold::is_held(&mut *app.db.lookup().await?).await? {
        return Ok(());
    }
    let inventory = app.store.inventory(tenant).await?;
    inventory
        .collect(&Live::default())
        .await
        .map_err(Error::store)?;
    sqlx::query("UPDATE deleted_tenants SET is_swept = true WHERE id = $1 AND deleted_at < now() - interval '5 min'")
        .bind(tenant)
        .execute(app.db.pool())
        .await?;
    Ok(())
}
