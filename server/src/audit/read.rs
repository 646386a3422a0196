//! Listing and verifying the log.

use futures::TryStreamExt;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sqlx::PgConnection;
use time::OffsetDateTime;
use utoipa::ToSchema;

use super::{
    Chain, anchors,
    chain::{Head, Verifier},
    retention,
    seal::seal,
};
use crate::{App, Result};

pub(super) const MAX_REPORTED_FAULTS: usize = 100;
pub(super) const VERIFICATIONS_AT_ONCE: usize = 4;

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct AuditEntry {
    pub seq: i64,
    #[serde(with = "time::serde::rfc3339")]
    pub at: OffsetDateTime,
    pub actor: String,
    pub action: String,
    pub object: String,
    pub request_id: Option<String>,
    pub detail: Value,
    /// The encrypted part, if there is one and the tenant's key opens it.
    pub secret: Option<Value>,
    /// It has an encrypted part that is not shown.
    pub locked: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct ChainReport {
    /// A tenant's id, or `operator`.
    pub chain: String,
    /// The tenant's name.
    pub tenant: Option<String>,
    pub entries: u64,
    /// Empty if the chain is intact.
    pub faults: Vec<String>,
}

pub(crate) async fn verify_one(app: &App, chain: Chain) -> Result<ChainReport> {
    let _turn = app.audit.verifications.acquire().await;
    seal(app).await?;
    let name = chain.to_string();
    let anchors = anchors::of_all_servers(app).await?.remove(&name);
    let mut db = app.db.connection().await?;
    let (entries, faults) = verify_chain(app, &mut db, &name, anchors.unwrap_or_default()).await?;
    let tenant = sqlx::query_scalar("SELECT name FROM tenants WHERE id = $1").bind(&name);
    Ok(ChainReport {
        tenant: tenant.fetch_optional(&mut *db).await?,
        chain: name,
        entries,
        faults,
    })
}

/// Checks every chain that the database or any server's heads know of. It needs no tenant's key.
pub(crate) async fn verify(app: &App) -> Result<Vec<ChainReport>> {
    let _turn = app.audit.verifications.acquire().await;
    seal(app).await?;
    // The anchors are read first, so the database has at least what they cover.
    let anchors = anchors::of_all_servers(app).await?;
    let mut connection = app.db.connection().await?;
    let chains: Vec<(String, Option<String>)> = sqlx::query_as(
        "SELECT id, name
         FROM (SELECT tenant_id FROM audit_entries UNION SELECT unnest($1::text[])) chains (id)
         LEFT JOIN tenants USING (id) ORDER BY name NULLS FIRST, id",
    )
    .bind(Vec::from_iter(anchors.keys()))
    .fetch_all(&mut *connection)
    .await?;

    let mut reports = Vec::new();
    for (chain, tenant) in chains {
        let anchors = anchors.get(&chain).cloned().unwrap_or_default();
        let (entries, faults) = verify_chain(app, &mut connection, &chain, anchors).await?;
        reports.push(ChainReport {
            chain,
            tenant,
            entries,
            faults,
        });
    }
    Ok(reports)
}

async fn verify_chain(
    app: &App,
    connection: &mut PgConnection,
    chain: &str,
    anchors: Vec<Head>,
) -> Result<(u64, Vec<String>)> {
    let (mut tx, start) = retention::still_view(app, connection, chain).await?;
    let mut verifier = Verifier::new(&app.audit.key, anchors).after(start);
    let (mut count, mut faults) = (0, Vec::new());
    let mut entries = sqlx::query_as(
        "SELECT * FROM audit_entries WHERE tenant_id = $1 AND seq IS NOT NULL ORDER BY seq",
    )
    .bind(chain)
    .fetch(&mut *tx);
    while let Some(entry) = entries.try_next().await? {
        count += 1;
        faults.extend(verifier.check(&entry));
        faults.truncate(MAX_REPORTED_FAULTS);
    }
    faults.extend(verifier.finish());
    Ok((count, faults.iter().map(ToString::to_string).collect()))
}
