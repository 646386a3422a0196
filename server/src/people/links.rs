//! One-time sign-in links: the first way in, and the way back when the provider fails.
//!
//! Root on the host can make one for any realm. An operator can make one only to hand over a
//! tenant that has never been used, and only one such link's holder is inside at a time.

use bulkhead_protocol::TenantId;
use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::{FromRow, PgConnection};

use super::{
    lock, random_token, realm_of,
    sessions::{self, Attempt, Opened},
};
use crate::{
    Actor, App, Code, Error, Result, Right,
    api_keys::hash,
    audit::{self, Chain, Entry},
};

const ROOT_LINK_S: u32 = 30 * 60;
const HANDOVER_LINK_S: u32 = 3 * 24 * 60 * 60;
const SESSION_S: u32 = 4 * 60 * 60;

/// All that an unused tenant's log can have. Whatever else is ever audited ends the hand-over, for
/// good: deleting the thing adds an entry, and so does retention.
const BEFORE_USE: [&str; 12] = [
    "tenant.create",
    "tenant.change",
    "login_link.create",
    "session.open",
    "session.end",
    "sso.test",
    "key.use",
    "audit.export",
    "backup.create",
    "backup.restore",
    "request.deny",
    "request.deny_more",
];

#[derive(Debug, Clone, Serialize, Deserialize, utoipa::ToSchema)]
pub struct SignInLink {
    /// Goes after the portal's address. It is a secret, and shown only this once.
    pub path: String,
    pub expires_in_s: u32,
}

/// What a link opens.
#[derive(Debug, FromRow)]
pub struct Target {
    tenant_id: Option<TenantId>,
    /// `None` for the operators.
    pub tenant_name: Option<String>,
    is_handover: bool,
    created_by: String,
}

/// Only the admin socket calls this.
pub(crate) async fn create_as_root(app: &App, realm: Chain) -> Result<SignInLink> {
    create(app, &Actor::Operator, realm, false).await
}

pub async fn can_hand_over(app: &App, actor: &Actor, tenant: TenantId) -> Result<bool> {
    actor.require(Right::Operate)?;
    is_unclaimed(&mut *app.db.lookup().await?, tenant).await
}

/// A link for a new tenant's first admin. It replaces any earlier one.
pub async fn hand_over(app: &App, actor: &Actor, tenant: TenantId) -> Result<SignInLink> {
    if !can_hand_over(app, actor, tenant).await? {
        let detail = "this tenant has been used, so an operator can no longer let anyone in; root \
                      on the host can, with `bulkhead login-link --tenant NAME`";
        return Err(Error::new(Code::Conflict, detail));
    }
    create(app, actor, Chain::Tenant(tenant), true).await
}

async fn is_unclaimed(db: &mut PgConnection, tenant: TenantId) -> Result<bool> {
    let query = sqlx::query_scalar(
        "SELECT NOT EXISTS (SELECT FROM audit_entries WHERE tenant_id = $1 AND action <> ALL($2))
         FROM tenants WHERE id = $1",
    );
    let query = query.bind(tenant).bind(BEFORE_USE);
    let found = query.fetch_optional(db).await?;
    found.ok_or_else(|| Error::not_found("tenant"))
}

async fn create(app: &App, actor: &Actor, realm: Chain, is_handover: bool) -> Result<SignInLink> {
    let token = random_token();
    let expires_in_s = if is_handover {
        HANDOVER_LINK_S
    } else {
        ROOT_LINK_S
    };
    let mut tx = app.db.system().await?;
    sqlx::query(
        "WITH replaced AS (DELETE FROM sign_in_links WHERE tenant_id = $2 AND is_handover AND $3)
         INSERT INTO sign_in_links (sha256, tenant_id, is_handover, created_by, expires_at)
         VALUES ($1, $2, $3, $4, now() + $5 * interval '1 s')",
    )
    .bind(hash(&token))
    .bind(realm.tenant())
    .bind(is_handover)
    .bind(actor.to_string())
    .bind(f64::from(expires_in_s))
    .execute(&mut *tx)
    .await?;
    let entry = Entry::new("login_link.create", realm);
    let entry = entry.detail(json!({ "expires_in_s": expires_in_s, "handover": is_handover }));
    if realm != Chain::Operator {
        audit::record(app, &mut tx, Chain::Operator, actor, entry.clone()).await?;
    }
    audit::record(app, &mut tx, realm, actor, entry).await?;
    tx.commit().await?;
    let path = format!("/sign-in/link/{token}");
    Ok(SignInLink { path, expires_in_s })
}

/// Spends nothing, since mail scanners and chat programs fetch every link that they see.
pub async fn inspect(app: &App, token: &str) -> Result<Target> {
    let mut db = app.db.lookup().await?;
    let query = sqlx::query_as(
        "SELECT l.*, t.name AS tenant_name FROM sign_in_links l LEFT JOIN tenants t ON t.id = tenant_id
         WHERE sha256 = $1 AND expires_at > now()",
    );
    let target = query.bind(hash(token)).fetch_optional(&mut *db).await?;
    let target: Target = target.ok_or_else(spent)?;
    match target.tenant_id {
        Some(tenant) if target.is_handover && !is_unclaimed(&mut db, tenant).await? => Err(spent()),
        _ => Ok(target),
    }
}

pub async fn redeem(app: &App, token: &str, attempt: &Attempt) -> Result<Opened> {
    let target = inspect(app, token).await?;
    let realm = realm_of(target.tenant_id);
    let mut tx = lock(app, realm).await?;
    let spend = sqlx::query("DELETE FROM sign_in_links WHERE sha256 = $1 RETURNING sha256");
    let spend = spend.bind(hash(token)).fetch_optional(&mut *tx);
    spend.await?.ok_or_else(spent)?;
    if target.is_handover {
        // Or an operator could go in first, and watch the real admin at work.
        let evict = sqlx::query("DELETE FROM sessions WHERE tenant_id = $1");
        evict.bind(target.tenant_id).execute(&mut *tx).await?;
    }
    let how = json!({ "by": "link", "link_made_by": target.created_by });
    let opened = sessions::open(app, &mut tx, (realm, None), SESSION_S, attempt, how).await?;
    tx.commit().await?;
    Ok(opened)
}

fn spent() -> Error {
    let detail = "this link has been used or has expired; ask for a new one";
    Error::new(Code::Forbidden, detail)
}
