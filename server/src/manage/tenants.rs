//! Tenants, as the operator sees them: names, quotas and totals, and nothing of what is inside.

use bulkhead_protocol::TenantId;
use serde::Serialize;
use serde_json::{Map, Value, json};
use sqlx::FromRow;
use time::OffsetDateTime;
use utoipa::ToSchema;

use super::usage::Usage;
pub use crate::tenants::{Quotas, Settings};
use crate::{Actor, App, Error, Result, Right, custody, tenants};

#[derive(Debug, Clone, Serialize, ToSchema, FromRow)]
#[schema(as = Tenant)]
pub struct TenantInfo {
    pub id: TenantId,
    pub name: String,
    #[sqlx(json)]
    pub quotas: Quotas,
    #[sqlx(json)]
    pub settings: Settings,
    #[sqlx(flatten)]
    pub usage: Usage,
    pub apps: i64,
    #[serde(with = "time::serde::rfc3339")]
    pub created_at: OffsetDateTime,
}

pub async fn list(app: &App, actor: &Actor) -> Result<Vec<TenantInfo>> {
    actor.require(Right::Operate)?;
    select(app, None).await
}

pub async fn get(app: &App, actor: &Actor, tenant: TenantId) -> Result<TenantInfo> {
    (actor.require(Right::Operate)).or_else(|_| actor.require(Right::Inspect(tenant)))?;
    let found = select(app, Some(tenant)).await?.pop();
    found.ok_or_else(|| Error::not_found("tenant"))
}

pub async fn create(app: &App, actor: &Actor, name: &str) -> Result<TenantInfo> {
    actor.require(Right::Operate)?;
    let created = tenants::create(app, actor, name).await;
    get(app, actor, created.map_err(|e| e.in_field("name"))?.id).await
}

/// `changes` has new values under the names of quotas and settings. The operator decides what a
/// tenant may use, and so its warm pool, which no quota counts. Its admin decides what it keeps.
pub async fn change(
    app: &App,
    actor: &Actor,
    tenant: TenantId,
    changes: Map<String, Value>,
) -> Result<TenantInfo> {
    (actor.require(Right::Operate)).or_else(|_| actor.require(Right::Administer(tenant)))?;
    let current = get(app, actor, tenant).await?;
    let (quotas, settings) = (json!(current.quotas), json!(current.settings));
    for name in changes.keys() {
        if name == "warm_pool" || quotas.get(name).is_some() {
            actor.require(Right::Operate)?;
        } else if settings.get(name).is_some() {
            actor.require(Right::Administer(tenant))?;
        }
    }
    tenants::change(app, actor, tenant, changes).await?;
    get(app, actor, tenant).await
}

/// Destroys its keys and all of its data. Its audit log stays, and goes on being forwarded.
pub async fn delete(app: &App, actor: &Actor, tenant: TenantId) -> Result<()> {
    actor.require(Right::Operate)?;
    get(app, actor, tenant).await?;
    custody::delete_tenant(app, actor, tenant).await
}

async fn select(app: &App, tenant: Option<TenantId>) -> Result<Vec<TenantInfo>> {
    let query = sqlx::query_as(
        "SELECT t.*, u.*, (SELECT count(*) FROM apps WHERE tenant_id = t.id AND name <> $2) AS apps
         FROM tenants t JOIN current_usage u ON u.tenant_id = t.id
         WHERE $1::text IS NULL OR t.id = $1 ORDER BY lower(t.name)",
    );
    let mut db = app.db.lookup().await?;
    let query = query.bind(tenant).bind(crate::templates::BUILDERS);
    Ok(query.fetch_all(&mut *db).await?)
}
