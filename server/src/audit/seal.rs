//! Linking recorded entries into their chains, and anchoring the chains.
//!
//! The database commits before the file is written. A crash in between leaves the file behind,
//! which is no fault, and never ahead, which is.

use std::{
    collections::{BTreeMap, btree_map},
    time::{Duration, Instant},
};

use sqlx::FromRow;

use super::{anchors, chain::Head, denials, heads::Heads};
use crate::{App, Error, Result, manage::usage, run::every};

/// Also the longest that an entry could be removed without a trace.
const INTERVAL: Duration = Duration::from_millis(500);
/// How often the heads that other servers have moved are anchored here too.
const CATCH_UP_INTERVAL: Duration = Duration::from_secs(60);
const SHARE_INTERVAL: Duration = Duration::from_secs(2);
const BATCH: u16 = 5000;

pub(crate) async fn keep_sealing(app: &App) {
    if let Err(error) = catch_up(app).await {
        tracing::error!(%error, "cannot anchor the audit log");
    }
    tokio::join!(
        every(INTERVAL, "seal the audit log", || async {
            denials::summarise(app, Instant::now()).await?;
            seal(app).await
        }),
        every(CATCH_UP_INTERVAL, "anchor the audit log", || catch_up(app)),
        every(SHARE_INTERVAL, "share the audit log's heads", || {
            anchors::share(app)
        }),
    );
}

/// Leaves nothing in memory alone, and nothing unsealed.
pub(crate) async fn flush(app: &App) -> Result<()> {
    denials::summarise(app, Instant::now() + denials::WINDOW).await?;
    seal(app).await
}

pub(super) async fn seal(app: &App) -> Result<()> {
    let pending = "SELECT EXISTS (SELECT FROM audit_entries WHERE seq IS NULL)";
    let mut heads = app.audit.heads.lock().await;
    let mut is_pending: bool = sqlx::query_scalar(pending)
        .fetch_one(&mut *app.db.lookup().await?)
        .await?;
    loop {
        if is_pending {
            is_pending = seal_batch(app, &mut heads).await? == usize::from(BATCH);
        }
        heads.save().await.map_err(Error::internal)?;
        if !is_pending {
            return Ok(());
        }
    }
}

async fn seal_batch(app: &App, heads: &mut Heads) -> Result<usize> {
    let mut tx = app.db.system().await?;
    sqlx::query("SELECT pg_advisory_xact_lock('audit_entries'::regclass::integer, 0)")
        .execute(&mut *tx)
        .await?;
    let pending: Vec<(i64, String, Vec<u8>)> = sqlx::query_as(
        "SELECT id, tenant_id, mac FROM audit_entries WHERE seq IS NULL ORDER BY id LIMIT $1",
    )
    .bind(i64::from(BATCH))
    .fetch_all(&mut *tx)
    .await?;

    let (mut moved, mut forked) = (BTreeMap::new(), Vec::new());
    let (mut ids, mut seqs, mut links) = (Vec::new(), Vec::new(), Vec::new());
    for (id, chain, mac) in pending {
        let head = match moved.entry(chain) {
            btree_map::Entry::Occupied(head) => head.into_mut(),
            btree_map::Entry::Vacant(slot) => {
                let chain = slot.key();
                let head = anchors::furthest(&mut tx, chain, &heads.of(chain)).await?;
                anchors::approach(app, &mut tx, heads, chain, &head).await?;
                if heads.of(chain) != head {
                    forked.push(chain.clone());
                }
                slot.insert(head)
            }
        };
        *head = head.next(&app.audit.key, &mac);
        ids.push(id);
        seqs.push(head.seq);
        links.push(head.link.clone());
    }
    sqlx::query(
        "UPDATE audit_entries e SET seq = s.seq, link = s.link
         FROM unnest($1::bigint[], $2::bigint[], $3::bytea[]) AS s (id, seq, link)
         WHERE e.id = s.id",
    )
    .bind(&ids)
    .bind(seqs)
    .bind(links)
    .execute(&mut *tx)
    .await?;
    usage::tally(&mut tx, &ids).await?;
    tx.commit().await?;

    // There the anchor is the evidence, and stays.
    moved.retain(|chain, _| !forked.contains(chain));
    for (chain, head) in moved {
        heads.advance(chain, head);
    }
    app.metrics.audit_sealed.inc_by(ids.len() as u64);
    Ok(ids.len())
}

/// Anchors what was sealed just before a crash, or by another server.
async fn catch_up(app: &App) -> Result<()> {
    #[derive(FromRow)]
    struct Tail {
        id: String,
        #[sqlx(flatten)]
        head: Head,
    }

    let tails: Vec<Tail> = sqlx::query_as(
        "SELECT * FROM (SELECT id FROM tenants UNION SELECT 'operator') chains, LATERAL (
             SELECT seq, link FROM audit_entries
             WHERE tenant_id = chains.id AND seq IS NOT NULL ORDER BY seq DESC LIMIT 1
         ) tail",
    )
    .fetch_all(&mut *app.db.lookup().await?)
    .await?;
    let mut heads = app.audit.heads.lock().await;
    let mut db = app.db.connection().await?;
    for tail in tails {
        anchors::approach(app, &mut db, &mut heads, &tail.id, &tail.head).await?;
    }
    drop(db);
    heads.save().await.map_err(Error::internal)
}
