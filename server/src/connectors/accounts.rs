//! Connected accounts: the consents that people have given, and taking them back.
//!
//! A grant ends the moment that it loses its person. Its row stays until the provider has been
//! asked, once, to revoke its tokens.

use bulkhead_protocol::{AppId, GrantId, PersonId, TenantId};
use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::FromRow;
use time::{OffsetDateTime, serde::rfc3339};
use utoipa::{IntoParams, ToSchema};

use super::{
    oauth::{Provider, Tokens},
    own_unless, permits,
    record::Connector,
    sealed::{self, Kind},
};
use crate::{
    Actor, App, Error, Result, Right,
    audit::{self, Entry},
    keys,
    paging::{Created, Page, PageQuery},
};

#[derive(Debug, Clone, Serialize, ToSchema, FromRow)]
#[schema(as = ConnectedAccount)]
pub struct Account {
    pub id: GrantId,
    pub connector: String,
    pub app_id: AppId,
    /// The app's name.
    pub app: String,
    #[sqlx(rename = "person_id")]
    pub user: PersonId,
    pub user_name: String,
    pub scopes: Vec<String>,
    #[serde(with = "rfc3339")]
    pub created_at: OffsetDateTime,
}

#[derive(Debug, Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct AccountFilter {
    #[param(value_type = Option<String>)]
    pub user: Option<PersonId>,
    pub connector: Option<String>,
}

/// Completes a query for [`Account`]s with its conditions.
macro_rules! accounts_where {
    ($conditions:literal) => {
        concat!(
            "SELECT g.*, c.name AS connector, a.name AS app, p.name AS user_name
             FROM connector_grants g JOIN connectors c USING (tenant_id, era)
                  JOIN apps a ON a.id = g.app_id JOIN people p ON p.id = g.person_id
             WHERE ",
            $conditions
        )
    };
}

/// Newest first. A member sees their own alone.
pub async fn list(
    app: &App,
    actor: &Actor,
    tenant: TenantId,
    filter: &AccountFilter,
    page: &PageQuery,
) -> Result<Page<Account>> {
    let own = own_unless(actor, Right::Inspect(tenant), tenant)?;
    let (limit, (time, id)) = (page.limit()?, Created::before(page)?);
    let accounts = sqlx::query_as(accounts_where!(
        "($1::text IS NULL OR p.id = $1) AND ($2::text IS NULL OR c.name = $2)
         AND (g.created_at, g.id) < ($3, $4)
         ORDER BY g.created_at DESC, g.id DESC LIMIT $5 + 1"
    ))
    .bind(own.or(filter.user))
    .bind(&filter.connector)
    .bind(time)
    .bind(id)
    .bind(i64::from(limit))
    .fetch_all(&mut *app.db.tenant(tenant).await?)
    .await?;
    let key = |last: &Account| Created::key(last.created_at, last.id);
    Ok(Page::new(accounts, limit, key))
}

pub async fn get(app: &App, actor: &Actor, tenant: TenantId, id: GrantId) -> Result<Account> {
    let own = own_unless(actor, Right::Inspect(tenant), tenant)?;
    let query = accounts_where!("g.id = $1 AND ($2::text IS NULL OR p.id = $2)");
    let query = sqlx::query_as(query).bind(id).bind(own);
    let found = query
        .fetch_optional(&mut *app.db.tenant(tenant).await?)
        .await?;
    found.ok_or_else(|| Error::not_found("account"))
}

/// It is refused from the next request on, whatever the provider says.
pub async fn disconnect(app: &App, actor: &Actor, tenant: TenantId, id: GrantId) -> Result<()> {
    let own = own_unless(actor, Right::Administer(tenant), tenant)?;
    let mut tx = app.db.tenant(tenant).await?;
    let ended = sqlx::query_as(
        "UPDATE connector_grants g SET person_id = NULL FROM connectors c, people p
         WHERE g.id = $1 AND c.era = g.era AND p.id = g.person_id AND ($2::text IS NULL OR p.id = $2)
         RETURNING c.name, g.app_id, p.id",
    );
    let ended = ended.bind(id).bind(own).fetch_optional(&mut *tx).await?;
    let (connector, app_id, user): (String, AppId, PersonId) =
        ended.ok_or_else(|| Error::not_found("account"))?;
    let detail = json!({ "connector": connector, "app": app_id, "user": user });
    let entry = Entry::new("consent.withdraw", id).detail(detail);
    audit::record(app, &mut tx, tenant, actor, entry).await?;
    tx.commit().await?;
    permits::outlast().await;
    revoke_next(app, Some(id)).await.map(drop)
}

/// Tells the providers of the grants that have ended, and forgets unfinished consents.
pub(crate) async fn sweep(app: &App) -> Result<()> {
    let expire = sqlx::query("DELETE FROM consent_flows WHERE expires_at <= now()");
    expire.execute(&mut *app.db.connection().await?).await?;
    while revoke_next(app, None).await? {}
    Ok(())
}

#[derive(FromRow)]
struct Ended {
    id: GrantId,
    tenant_id: TenantId,
    era: String,
    sealed_tokens: Vec<u8>,
}

/// A grant waits while its refresh token is being replaced, or its tenant's key is away.
async fn revoke_next(app: &App, only: Option<GrantId>) -> Result<bool> {
    let ended = sqlx::query_as(
        "DELETE FROM connector_grants WHERE id = (
             SELECT id FROM connector_grants JOIN key_states k USING (tenant_id)
             WHERE ended AND renewing_until <= now() AND k.state = 'active' AND ($1::text IS NULL OR id = $1)
             LIMIT 1 FOR UPDATE OF connector_grants SKIP LOCKED)
         RETURNING *",
    );
    let ended = ended.bind(only);
    let ended = ended
        .fetch_optional(&mut *app.db.connection().await?)
        .await?;
    let Some(ended): Option<Ended> = ended else {
        return Ok(false);
    };
    let outcome = match revoke(app, &ended).await {
        Ok(true) => json!({ "revoked": true }),
        Ok(false) => json!({ "revoked": false, "reason": "the provider offers no revocation" }),
        Err(error) => json!({ "revoked": false, "reason": error.detail }),
    };
    let entry = Entry::new("consent.revoke", ended.id).detail(outcome);
    audit::record_alone(app, ended.tenant_id, &Actor::System, entry).await?;
    Ok(true)
}

async fn revoke(app: &App, ended: &Ended) -> Result<bool> {
    let key = keys::secrets(app, ended.tenant_id).await?;
    let tokens: Tokens = sealed::open(&key, Kind::Tokens, ended.id, &ended.sealed_tokens)?;
    let mut tx = app.db.tenant(ended.tenant_id).await?;
    let connector = Connector::of_era(app, &mut tx, &ended.era).await?;
    drop(tx);
    let provider = Provider::of(app, &key, &connector).await?;
    Ok(provider.revoke(&tokens).await?)
}
