//! A tenant's apps, and their API keys.

use bulkhead_protocol::{ApiKeyId, AppId, TenantId};
use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::{AssertSqlSafe, FromRow};
use time::OffsetDateTime;
use utoipa::ToSchema;

use super::quarantine;
use crate::{
    Actor, App, Code, Error, Result, Right, api_keys,
    audit::{self, Entry},
    names,
};
pub use crate::{
    actor::Scope,
    api_keys::{ApiKey, CreatedApiKey, Lapse},
};

#[derive(Debug, Clone, Serialize, ToSchema, FromRow)]
#[schema(as = App)]
pub struct AppInfo {
    pub id: AppId,
    pub name: String,
    pub sandboxes: i64,
    /// Those that are neither revoked nor expired.
    pub active_keys: i64,
    pub quarantined: bool,
    #[serde(with = "time::serde::rfc3339")]
    pub created_at: OffsetDateTime,
}

#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[schema(as = NewApiKey)]
pub struct NewKey {
    /// Without any, the key has all.
    pub scopes: Vec<Scope>,
    pub expires_in_s: Option<u32>,
}

pub async fn list(app: &App, actor: &Actor, tenant: TenantId) -> Result<Vec<AppInfo>> {
    actor.require(Right::Inspect(tenant))?;
    select(app, tenant, None).await
}

pub async fn get(app: &App, actor: &Actor, tenant: TenantId, id: AppId) -> Result<AppInfo> {
    actor.require(Right::Inspect(tenant))?;
    let found = select(app, tenant, Some(id)).await?.pop();
    found.ok_or_else(|| Error::not_found("app"))
}

pub async fn create(app: &App, actor: &Actor, tenant: TenantId, name: &str) -> Result<AppInfo> {
    actor.require(Right::Administer(tenant))?;
    names::check("app", name).map_err(|error| error.in_field("name"))?;
    let exists = || Error::new(Code::Conflict, format!("app {name:?} exists already"));
    let mut tx = app.db.tenant(tenant).await?;
    let id: AppId = sqlx::query_scalar(
        "INSERT INTO apps (tenant_id, id, name) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING RETURNING id",
    )
    .bind(tenant)
    .bind(AppId::random())
    .bind(name)
    .fetch_optional(&mut *tx)
    .await?
    .ok_or_else(|| exists().in_field("name"))?;
    let entry = Entry::new("app.create", id).detail(json!({ "name": name }));
    audit::record(app, &mut tx, tenant, actor, entry).await?;
    tx.commit().await?;
    get(app, actor, tenant, id).await
}

/// Its keys, events and snapshots go with it. Its sandboxes and volumes must be deleted first.
pub async fn delete(app: &App, actor: &Actor, tenant: TenantId, id: AppId) -> Result<()> {
    actor.require(Right::Administer(tenant))?;
    let name = get(app, actor, tenant, id).await?.name;
    let mut tx = app.db.tenant(tenant).await?;
    crate::tenants::lock(&mut tx, tenant).await?;
    quarantine::check(&mut tx, tenant, id, None).await?;
    let owns = sqlx::query_as(
        "SELECT (SELECT count(*) FROM sandboxes WHERE app_id = $1),
                (SELECT count(*) FROM volumes WHERE app_id = $1)",
    );
    let (sandboxes, volumes): (i64, i64) = owns.bind(id).fetch_one(&mut *tx).await?;
    if sandboxes + volumes > 0 {
        let detail = format!(
            "the app still has sandboxes ({sandboxes}) or volumes ({volumes}); delete them first"
        );
        return Err(Error::new(Code::Conflict, detail));
    }
    for (table, column) in [
        ("snapshots", "app_id"),
        ("events", "app_id"),
        ("event_counters", "app_id"),
        ("idempotency_keys", "app_id"),
        ("api_keys", "app_id"),
        ("apps", "id"),
    ] {
        let delete = AssertSqlSafe(format!("DELETE FROM {table} WHERE {column} = $1"));
        sqlx::query(delete).bind(id).execute(&mut *tx).await?;
    }
    let forget = "UPDATE connectors SET apps = array_remove(apps, $1) WHERE $1 = ANY(apps)";
    sqlx::query(forget).bind(id).execute(&mut *tx).await?;
    crate::snapshots::collection::request(&mut tx, tenant).await?;
    let entry = Entry::new("app.delete", id).detail(json!({ "name": name }));
    audit::record(app, &mut tx, tenant, actor, entry).await?;
    Ok(tx.commit().await?)
}

/// The keys of one app, or of all.
pub async fn keys(
    app: &App,
    actor: &Actor,
    tenant: TenantId,
    of: Option<AppId>,
) -> Result<Vec<ApiKey>> {
    actor.require(Right::Inspect(tenant))?;
    if let Some(id) = of {
        get(app, actor, tenant, id).await?;
    }
    let mut keys = api_keys::list(&mut *app.db.tenant(tenant).await?, tenant).await?;
    keys.retain(|key| of.is_none_or(|id| key.app_id == id));
    Ok(keys)
}

pub async fn create_key(
    app: &App,
    actor: &Actor,
    tenant: TenantId,
    id: AppId,
    new: NewKey,
) -> Result<CreatedApiKey> {
    actor.require(Right::Administer(tenant))?;
    let new = api_keys::NewApiKey {
        app: Some(get(app, actor, tenant, id).await?.name),
        scopes: new.scopes,
        expires_in_s: new.expires_in_s,
        ..Default::default()
    };
    api_keys::create(app, actor, tenant, new, OffsetDateTime::now_utc()).await
}

pub async fn revoke_key(
    app: &App,
    actor: &Actor,
    tenant: TenantId,
    id: ApiKeyId,
) -> Result<ApiKey> {
    actor.require(Right::Administer(tenant))?;
    api_keys::revoke(app, actor, tenant, id).await
}

async fn select(app: &App, tenant: TenantId, id: Option<AppId>) -> Result<Vec<AppInfo>> {
    let query = sqlx::query_as(
        "SELECT *, in_quarantine(tenant_id, id, NULL) AS quarantined,
                (SELECT coalesce(sum(count), 0)::bigint FROM sandbox_counts
                 WHERE (tenant_id, app_id) = (a.tenant_id, a.id)) AS sandboxes,
                (SELECT count(*) FROM api_keys
                 WHERE app_id = a.id AND revoked_at IS NULL AND coalesce(expires_at > now(), true)) AS active_keys
         FROM apps a WHERE ($1::text IS NULL OR id = $1) AND name <> $2 ORDER BY lower(name)",
    );
    let mut tx = app.db.tenant(tenant).await?;
    let query = query.bind(id).bind(crate::templates::BUILDERS);
    Ok(query.fetch_all(&mut *tx).await?)
}
