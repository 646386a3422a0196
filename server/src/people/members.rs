//! The people of a realm, as its admins see and change them. Someone is listed from their first
//! sign-in on.

use bulkhead_protocol::PersonId;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sqlx::{FromRow, PgConnection, postgres::PgArguments, query::Query};
use time::{OffsetDateTime, serde::rfc3339};
use utoipa::ToSchema;

use super::{
    check_role, lock,
    roster::{self, LockoutGuard},
    settings::Registration,
};
use crate::{
    Actor, App, Error, Result, Role,
    audit::{self, Chain, Entry},
    connectors::permits,
};

#[derive(Debug, Clone, Serialize, ToSchema, FromRow)]
pub struct Member {
    pub id: PersonId,
    pub issuer: String,
    pub subject: String,
    pub name: String,
    pub email: Option<String>,
    /// As the provider last gave them.
    pub groups: Vec<String>,
    /// Null for someone who has lost access.
    pub role: Option<Role>,
    /// What they have whatever their groups, from an invitation or an admin.
    pub granted_role: Option<Role>,
    #[serde(with = "rfc3339::option")]
    pub disabled_at: Option<OffsetDateTime>,
    #[serde(with = "rfc3339")]
    pub signed_in_at: OffsetDateTime,
    /// When the provider last vouched for them.
    #[serde(with = "rfc3339")]
    pub confirmed_at: OffsetDateTime,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = RoleGrant)]
pub struct Grant {
    /// Null leaves the role to their groups.
    pub role: Option<Role>,
}

pub async fn list(app: &App, actor: &Actor, realm: Chain) -> Result<Vec<Member>> {
    realm.may_see(actor)?;
    let query = sqlx::query_as(
        "SELECT * FROM people WHERE tenant_id IS NOT DISTINCT FROM $1 ORDER BY lower(name), id",
    );
    let mut tx = realm.begin(app).await?;
    Ok(query.bind(realm.tenant()).fetch_all(&mut *tx).await?)
}

pub async fn get(app: &App, actor: &Actor, realm: Chain, id: PersonId) -> Result<Member> {
    realm.may_see(actor)?;
    find(&mut *realm.begin(app).await?, realm, id).await
}

async fn find(db: &mut PgConnection, realm: Chain, id: PersonId) -> Result<Member> {
    let query = "SELECT * FROM people WHERE id = $1 AND tenant_id IS NOT DISTINCT FROM $2";
    let query = sqlx::query_as(query).bind(id).bind(realm.tenant());
    let found = query.fetch_optional(db).await?;
    found.ok_or_else(|| Error::not_found("member"))
}

pub async fn grant(
    app: &App,
    actor: &Actor,
    realm: Chain,
    id: PersonId,
    grant: Grant,
) -> Result<Member> {
    realm.may_change(actor)?;
    grant.role.map_or(Ok(()), |role| check_role(realm, role))?;
    let update = sqlx::query("UPDATE people SET granted_role = $2 WHERE id = $1");
    let update = update.bind(id).bind(grant.role);
    change(
        app,
        actor,
        realm,
        id,
        update,
        ("member.grant", json!(grant)),
    )
    .await
}

/// Ends their sessions at once, and keeps them out whatever the provider says.
pub async fn disable(app: &App, actor: &Actor, realm: Chain, id: PersonId) -> Result<Member> {
    realm.may_change(actor)?;
    let update = "UPDATE people SET disabled_at = coalesce(disabled_at, now()) WHERE id = $1";
    let update = sqlx::query(update).bind(id);
    change(app, actor, realm, id, update, ("member.disable", json!({}))).await
}

pub async fn enable(app: &App, actor: &Actor, realm: Chain, id: PersonId) -> Result<Member> {
    realm.may_change(actor)?;
    let update = sqlx::query("UPDATE people SET disabled_at = NULL WHERE id = $1").bind(id);
    change(app, actor, realm, id, update, ("member.enable", json!({}))).await
}

/// Forgets them. If one of their groups gives a role, they can sign in again.
pub async fn remove(app: &App, actor: &Actor, realm: Chain, id: PersonId) -> Result<()> {
    realm.may_change(actor)?;
    let delete = sqlx::query("DELETE FROM people WHERE id = $1").bind(id);
    let removed = change(app, actor, realm, id, delete, ("member.remove", json!({})));
    removed.await.map(drop)
}

/// Runs a statement on one member, and returns them as they are afterwards, or last were.
async fn change(
    app: &App,
    actor: &Actor,
    realm: Chain,
    id: PersonId,
    statement: Query<'static, sqlx::Postgres, PgArguments>,
    (action, mut detail): (&'static str, Value),
) -> Result<Member> {
    let mut tx = lock(app, realm).await?;
    let before = find(&mut tx, realm, id).await?;
    let guard = LockoutGuard::before(&mut tx, realm).await?;
    statement.execute(&mut *tx).await?;
    let registration = Registration::load(app, &mut tx, realm).await?;
    let settings = registration.as_ref().map(|current| &current.settings);
    roster::settle(&mut tx, realm, settings).await?;
    guard.check(&mut tx).await?;

    detail["name"] = json!(before.name);
    let entry = Entry::new(action, id).detail(detail);
    audit::record(app, &mut tx, realm, actor, entry).await?;
    let after = sqlx::query_as("SELECT * FROM people WHERE id = $1").bind(id);
    let after = after.fetch_optional(&mut *tx).await?;
    tx.commit().await?;
    permits::outlast().await;
    Ok(after.unwrap_or(before))
}
