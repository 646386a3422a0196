//! Apps and their API keys. A key is shown once; the database has its hash.

use aws_lc_rs::digest::{SHA256, digest};
use bulkhead_protocol::{ApiKeyId, AppId, TenantId, random_bytes};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize, Serializer};
use serde_json::json;
use sqlx::{FromRow, PgConnection, Postgres, postgres::PgArguments, query::QueryAs};
use time::{Duration, OffsetDateTime, serde::rfc3339};
use utoipa::ToSchema;

use crate::{
    Actor, App, Caller, Error, Result, Scope,
    audit::{self, Entry},
    names,
    observe::RequestId,
    tenants::{Quotas, Settings},
};

/// Lets secret scanners recognise a key.
const MARK: &str = "bhk_";
/// May take that mark's place, since older E2B SDKs refuse a key without it.
const E2B_MARK: &str = "e2b_";
const SHOWN_CHARS: usize = 8;
const DEFAULT_APP: &str = "default";

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewApiKey {
    /// The tenant's name.
    pub tenant: String,
    /// Made if it is new. Without one, the key belongs to the app `default`.
    pub app: Option<String>,
    /// Without any, the key has all.
    #[serde(default)]
    pub scopes: Vec<Scope>,
    pub expires_in_s: Option<u32>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema, FromRow)]
pub struct ApiKey {
    pub id: ApiKeyId,
    pub app: String,
    pub app_id: AppId,
    /// The key's first characters.
    pub prefix: String,
    pub scopes: Vec<Scope>,
    #[serde(with = "rfc3339")]
    pub created_at: OffsetDateTime,
    #[serde(with = "rfc3339::option")]
    pub expires_at: Option<OffsetDateTime>,
    #[serde(with = "rfc3339::option")]
    pub revoked_at: Option<OffsetDateTime>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct CreatedApiKey {
    #[schema(value_type = String)]
    #[serde(rename = "key", serialize_with = "show_once")]
    pub secret: SecretString,
    #[serde(flatten)]
    pub info: ApiKey,
}

pub(crate) fn show_once<S: Serializer>(
    secret: &SecretString,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(secret.expose_secret())
}

/// Why a key that exists opens nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lapse {
    Revoked,
    Expired,
}

impl ApiKey {
    pub fn lapse(&self, now: OffsetDateTime) -> Option<Lapse> {
        Lapse::of(self.expires_at, self.revoked_at, now)
    }
}

impl Lapse {
    pub(crate) fn of(
        expires_at: Option<OffsetDateTime>,
        revoked_at: Option<OffsetDateTime>,
        now: OffsetDateTime,
    ) -> Option<Self> {
        let expired = expires_at.filter(|&expiry| expiry <= now);
        let revoked = revoked_at.map(|_| Self::Revoked);
        revoked.or(expired.map(|_| Self::Expired))
    }
}

/// A new key, and what the database keeps of it.
#[derive(Debug)]
pub(crate) struct Minted {
    pub secret: SecretString,
    pub sha256: Vec<u8>,
    pub prefix: String,
}

impl Minted {
    pub fn new(mark: &str) -> Self {
        let secret = format!("{mark}{}", hex::encode(random_bytes::<32>()));
        Self {
            sha256: hash(&secret),
            prefix: secret[..mark.len() + SHOWN_CHARS].into(),
            secret: secret.into(),
        }
    }
}

pub(crate) fn expiry(in_s: Option<u32>, now: OffsetDateTime) -> Result<Option<OffsetDateTime>> {
    if in_s == Some(0) {
        let refusal = Error::invalid("a key must last at least one second");
        return Err(refusal.in_field("expires_in_s"));
    }
    Ok(in_s.map(|s| now + Duration::seconds(s.into())))
}

pub(crate) async fn create(
    app: &App,
    actor: &Actor,
    tenant: TenantId,
    new: NewApiKey,
    now: OffsetDateTime,
) -> Result<CreatedApiKey> {
    let app_name = new.app.as_deref().unwrap_or(DEFAULT_APP);
    names::check("app", app_name)?;
    let expires_at = expiry(new.expires_in_s, now)?;
    let granted = |scope: &Scope| new.scopes.is_empty() || new.scopes.contains(scope);
    let scopes: Vec<_> = Scope::ALL.into_iter().filter(granted).collect();
    let key = Minted::new(MARK);

    let mut tx = app.db.tenant(tenant).await?;
    let info: ApiKey = sqlx::query_as(
        "WITH app AS (
             INSERT INTO apps (tenant_id, id, name) VALUES ($1, $2, $3)
             ON CONFLICT (tenant_id, name) DO UPDATE SET name = $3 RETURNING id
         )
         INSERT INTO api_keys (tenant_id, id, app_id, sha256, prefix, scopes, expires_at)
         SELECT $1, $4, app.id, $5, $6, $7, $8 FROM app
         RETURNING *, $3 AS app",
    )
    .bind(tenant)
    .bind(AppId::random())
    .bind(app_name)
    .bind(ApiKeyId::random())
    .bind(key.sha256)
    .bind(key.prefix)
    .bind(scopes)
    .bind(expires_at)
    .fetch_one(&mut *tx)
    .await?;
    let entry = Entry::new("api_key.create", info.id).detail(json!({
        "app": info.app,
        "scopes": info.scopes,
        "expires_in_s": new.expires_in_s,
    }));
    audit::record(app, &mut tx, tenant, actor, entry).await?;
    tx.commit().await?;
    let secret = key.secret;
    Ok(CreatedApiKey { secret, info })
}

pub(crate) async fn list(tx: &mut PgConnection, tenant: TenantId) -> Result<Vec<ApiKey>> {
    let query = sqlx::query_as(
        "SELECT k.*, a.name AS app FROM api_keys k
         JOIN apps a ON (a.tenant_id, a.id) = (k.tenant_id, k.app_id)
         WHERE k.tenant_id = $1 ORDER BY k.created_at",
    );
    Ok(query.bind(tenant).fetch_all(tx).await?)
}

/// Revoking a key again keeps the first time.
pub(crate) async fn revoke(
    app: &App,
    actor: &Actor,
    tenant: TenantId,
    id: ApiKeyId,
) -> Result<ApiKey> {
    let mut tx = app.db.tenant(tenant).await?;
    let key = sqlx::query_as(
        "UPDATE api_keys k SET revoked_at = coalesce(revoked_at, now()) FROM apps a
         WHERE (k.tenant_id, k.id) = ($1, $2) AND (a.tenant_id, a.id) = (k.tenant_id, k.app_id)
         RETURNING k.*, a.name AS app",
    )
    .bind(tenant)
    .bind(id)
    .fetch_optional(&mut *tx)
    .await?
    .ok_or_else(|| Error::not_found("API key"))?;
    let entry = Entry::new("api_key.revoke", id);
    audit::record(app, &mut tx, tenant, actor, entry).await?;
    tx.commit().await?;
    Ok(key)
}

#[derive(FromRow)]
struct CallerRow {
    tenant_id: TenantId,
    #[sqlx(flatten)]
    key: ApiKey,
    #[sqlx(json)]
    quotas: Quotas,
    #[sqlx(json)]
    settings: Settings,
}

/// A statement for each column, since PostgreSQL would plan an `OR` anew for every request.
macro_rules! caller_where {
    ($condition:literal) => {
        sqlx::query_as(concat!(
            "SELECT k.*, a.name AS app, t.quotas, t.settings FROM api_keys k
             JOIN apps a ON (a.tenant_id, a.id) = (k.tenant_id, k.app_id)
             JOIN tenants t ON t.id = k.tenant_id WHERE ",
            $condition
        ))
    };
}

/// Whose key this is, and whether it has lapsed. Nothing is cached, so a revocation or a changed
/// quota holds from the next request on.
pub(crate) async fn identify(
    app: &App,
    secret: &str,
    now: OffsetDateTime,
) -> Result<Option<(Caller, Option<Lapse>)>> {
    let key = secret.strip_prefix(E2B_MARK);
    let sha256 = key.map_or_else(|| hash(secret), |key| hash(&format!("{MARK}{key}")));
    look_up(app, caller_where!("k.sha256 = $1").bind(sha256), now).await
}

/// As [`identify`], for the key that a token stands for.
pub(crate) async fn identify_by_id(
    app: &App,
    key: ApiKeyId,
    now: OffsetDateTime,
) -> Result<Option<(Caller, Option<Lapse>)>> {
    look_up(app, caller_where!("k.id = $1").bind(key), now).await
}

async fn look_up(
    app: &App,
    query: QueryAs<'_, Postgres, CallerRow, PgArguments>,
    now: OffsetDateTime,
) -> Result<Option<(Caller, Option<Lapse>)>> {
    let row = query.fetch_optional(&mut *app.db.lookup().await?).await?;
    Ok(row.map(|row| {
        let lapse = row.key.lapse(now);
        let caller = Caller {
            tenant: row.tenant_id,
            app: row.key.app_id,
            key: row.key.id,
            scopes: row.key.scopes,
            quotas: row.quotas,
            settings: row.settings,
            request_id: RequestId::current(),
        };
        (caller, lapse)
    }))
}

/// Whether this has the form of an app's key or an admin's, and so must not be passed on.
pub(crate) fn is_one(text: &str) -> bool {
    let marks = [MARK, E2B_MARK, crate::manage::admin_keys::MARK];
    marks.iter().any(|mark| text.starts_with(mark))
}

/// A key has 256 random bits, so a fast hash without a salt is enough.
pub(crate) fn hash(secret: &str) -> Vec<u8> {
    digest(&SHA256, secret.as_bytes()).as_ref().to_vec()
}
