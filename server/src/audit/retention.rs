//! Removing a chain's oldest entries, so that what is left can still be verified.
//!
//! A signed checkpoint takes their place. Retention stops short of a fault and of what the
//! forwarder has yet to send, and rests while the tenant has a quarantine.

use std::ops::RangeInclusive;

use serde::Serialize;
use serde_json::json;
use sqlx::{Connection, FromRow, PgConnection, PgTransaction};
use time::{Duration, OffsetDateTime};
use utoipa::ToSchema;

use super::{
    Chain, Entry, Filter,
    chain::Head,
    record,
    search::{Step, Walk},
};
use crate::{Actor, App, Error, Result};

/// The least is long enough that nobody can cover their tracks by shortening it.
const DAYS: RangeInclusive<u32> = 30..=36_500;

#[derive(Debug, Serialize, ToSchema)]
#[schema(as = AuditRetention)]
pub struct Retention {
    /// Null if entries are kept for ever.
    pub days: Option<u32>,
    pub checkpoint: Option<Checkpoint>,
    /// The Ed25519 key that signs checkpoints and exports, in hexadecimal.
    pub signing_key: String,
}

/// The last entry that retention removed.
#[derive(Debug, Serialize, ToSchema, FromRow)]
#[schema(as = AuditCheckpoint)]
pub struct Checkpoint {
    pub seq: i64,
    #[serde(with = "hex")]
    #[schema(value_type = String)]
    pub link: Vec<u8>,
    #[serde(with = "hex")]
    #[schema(value_type = String)]
    pub signature: Vec<u8>,
}

fn checkpoint_statement(chain: &str, seq: i64, link: &[u8]) -> String {
    let link = hex::encode(link);
    format!("bulkhead audit checkpoint 1 {chain} {seq} {link}")
}

fn retention_statement(chain: Chain, days: u32) -> String {
    format!("bulkhead audit retention 1 {chain} {days}")
}

/// A transaction in which retention changes nothing, and the head that the chain starts after.
pub(super) async fn still_view<'a>(
    app: &App,
    db: &'a mut PgConnection,
    chain: &str,
) -> Result<(PgTransaction<'a>, Head)> {
    let mut tx = db
        .begin_with("BEGIN ISOLATION LEVEL REPEATABLE READ")
        .await?;
    let start = start(app, &mut tx, chain).await?;
    Ok((tx, start))
}

/// The head that the chain starts after.
pub(super) async fn start(app: &App, db: &mut PgConnection, chain: &str) -> Result<Head> {
    let start = checkpoint(app, db, chain).await?;
    let start = start.map(|Checkpoint { seq, link, .. }| Head { seq, link });
    Ok(start.unwrap_or_default())
}

/// A forged one counts as none, so that the entries before it show as removed.
async fn checkpoint(app: &App, db: &mut PgConnection, chain: &str) -> Result<Option<Checkpoint>> {
    let found = sqlx::query_as("SELECT * FROM audit_checkpoints WHERE tenant_id = $1");
    let found: Option<Checkpoint> = found.bind(chain).fetch_optional(db).await?;
    Ok(found.filter(|found| {
        let statement = checkpoint_statement(chain, found.seq, &found.link);
        app.audit.signer.has_signed(&statement, &found.signature)
    }))
}

/// A forged setting counts as none, so that nothing is removed.
pub(crate) async fn get(app: &App, chain: Chain) -> Result<Retention> {
    let (signer, mut tx) = (&app.audit.signer, chain.begin(app).await?);
    let setting: Option<(i32, Vec<u8>)> =
        sqlx::query_as("SELECT days, signature FROM audit_retention WHERE tenant_id = $1")
            .bind(chain.to_string())
            .fetch_optional(&mut *tx)
            .await?;
    let days = setting.and_then(|(days, signature)| {
        let days = days.cast_unsigned();
        (signer.has_signed(&retention_statement(chain, days), &signature)).then_some(days)
    });
    Ok(Retention {
        days,
        checkpoint: checkpoint(app, &mut tx, &chain.to_string()).await?,
        signing_key: hex::encode(signer.public_key()),
    })
}

pub(crate) async fn set(app: &App, actor: &Actor, chain: Chain, days: Option<u32>) -> Result<()> {
    let change = match days {
        None => {
            sqlx::query("DELETE FROM audit_retention WHERE tenant_id = $1").bind(chain.to_string())
        }
        Some(days) if DAYS.contains(&days) => sqlx::query(
            "INSERT INTO audit_retention VALUES ($1, $2, $3)
             ON CONFLICT (tenant_id) DO UPDATE SET days = $2, signature = $3",
        )
        .bind(chain.to_string())
        .bind(days.cast_signed())
        .bind(app.audit.signer.sign(&retention_statement(chain, days))),
        Some(_) => {
            let (least, most) = DAYS.into_inner();
            let detail = format!("`days` must be from {least} to {most}");
            return Err(Error::invalid(detail).in_field("days"));
        }
    };
    let mut tx = chain.begin(app).await?;
    change.execute(&mut *tx).await?;
    let entry = Entry::new("audit.set_retention", chain).detail(json!({ "days": days }));
    record(app, &mut tx, chain, actor, entry).await?;
    Ok(tx.commit().await?)
}

/// Applies every chain's retention.
pub(crate) async fn apply(app: &App, now: OffsetDateTime) -> Result<()> {
    let chains: Vec<(String, Option<i64>)> = sqlx::query_as(
        "SELECT tenant_id, sent_seq FROM audit_retention r LEFT JOIN audit_forwarders USING (tenant_id)
         WHERE NOT EXISTS (SELECT FROM quarantines WHERE tenant_id = r.tenant_id)",
    )
    .fetch_all(&mut *app.db.lookup().await?)
    .await?;
    for (chain, forwarded) in chains {
        let chain = Chain::named(&chain);
        if let Some(days) = get(app, chain).await?.days {
            let before = now - Duration::days(days.into());
            if let Some(last) = last_due(app, chain, before, forwarded).await? {
                remove_through(app, chain, &last, days).await?;
            }
        }
    }
    Ok(())
}

async fn last_due(
    app: &App,
    chain: Chain,
    before: OffsetDateTime,
    forwarded: Option<i64>,
) -> Result<Option<Head>> {
    let is_due = |Step { entry, faults, .. }: &Step| {
        faults.is_empty()
            && entry.content.at < before
            && forwarded.is_none_or(|sent| entry.head.seq <= sent)
    };
    let (mut walk, mut last) = (Walk::start(app, chain, Filter::default()).await?, None);
    loop {
        let batch = walk.next_batch(app).await?;
        let due = batch.iter().take_while(|step| is_due(step)).count();
        let newest = batch[..due].last().map(|step| step.entry.head.clone());
        last = newest.or(last);
        if batch.is_empty() || due < batch.len() {
            return Ok(last);
        }
    }
}

async fn remove_through(app: &App, chain: Chain, last: &Head, days: u32) -> Result<()> {
    let name = chain.to_string();
    let statement = checkpoint_statement(&name, last.seq, &last.link);
    let mut tx = app.db.system().await?;
    let removed = sqlx::query("DELETE FROM audit_entries WHERE tenant_id = $1 AND seq <= $2");
    let removed = removed.bind(&name).bind(last.seq).execute(&mut *tx).await?;
    // Another server has been here first.
    if removed.rows_affected() == 0 {
        return Ok(());
    }
    sqlx::query(
        "INSERT INTO audit_checkpoints VALUES ($1, $2, $3, $4)
         ON CONFLICT (tenant_id) DO UPDATE SET seq = $2, link = $3, signature = $4",
    )
    .bind(&name)
    .bind(last.seq)
    .bind(&last.link)
    .bind(app.audit.signer.sign(&statement))
    .execute(&mut *tx)
    .await?;
    let detail = json!({ "through": last.seq, "entries": removed.rows_affected(), "days": days });
    let entry = Entry::new("audit.expire", chain).detail(detail);
    record(app, &mut tx, chain, &Actor::System, entry).await?;
    Ok(tx.commit().await?)
}
