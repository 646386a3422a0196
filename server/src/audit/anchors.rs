//! Anchoring with several servers, each of which has heads of its own.
//!
//! A server's heads move only along entries that follow from them, so no server's evidence is lost
//! by another's sealing. With the store in a bucket, each leaves a copy of its heads there, and a
//! chain must pass through those of every server that there has been.

use std::collections::BTreeMap;

use bulkhead_store::Objects;
use sqlx::{FromRow, PgConnection};

use super::{chain::Head, heads::Heads, retention};
use crate::{App, Code, Error, Result, app::locked};

const BATCH: u16 = 5000;

/// The head that the chain goes on from. If the database's tail was cut off, going on from the
/// anchor keeps the gap for ever.
pub(super) async fn furthest(db: &mut PgConnection, chain: &str, anchor: &Head) -> Result<Head> {
    let tail = sqlx::query_as(
        "SELECT seq, link FROM audit_entries
         WHERE tenant_id = $1 AND seq > $2 ORDER BY seq DESC LIMIT 1",
    );
    let tail = tail.bind(chain).bind(anchor.seq).fetch_optional(db).await?;
    Ok(tail.unwrap_or_else(|| anchor.clone()))
}

/// Anchors as much of the chain up to `tail` as follows from the anchor so far.
pub(super) async fn approach(
    app: &App,
    db: &mut PgConnection,
    heads: &mut Heads,
    chain: &str,
    tail: &Head,
) -> Result<()> {
    let anchor = heads.of(chain);
    let reached = match anchor.seq {
        seq if seq >= tail.seq => return Ok(()),
        0 => tail.clone(),
        _ => follow(app, db, chain, anchor).await?,
    };
    heads.advance(chain.to_owned(), reached);
    Ok(())
}

async fn follow(app: &App, db: &mut PgConnection, chain: &str, anchor: Head) -> Result<Head> {
    #[derive(FromRow)]
    struct Link {
        mac: Vec<u8>,
        #[sqlx(flatten)]
        head: Head,
    }

    let start = retention::start(app, db, chain).await?;
    let mut reached = std::cmp::max_by_key(start, anchor, |head| head.seq);
    loop {
        let links = sqlx::query_as(
            "SELECT mac, seq, link FROM audit_entries WHERE tenant_id = $1 AND seq > $2 ORDER BY seq LIMIT $3",
        );
        let links = links.bind(chain).bind(reached.seq).bind(i64::from(BATCH));
        let links: Vec<Link> = links.fetch_all(&mut *db).await?;
        let is_last = links.len() < BATCH.into();
        for Link { mac, head } in links {
            if head != reached.next(&app.audit.key, &mac) {
                return Ok(reached);
            }
            reached = head;
        }
        if is_last {
            return Ok(reached);
        }
    }
}

/// Leaves this server's heads in the bucket, if they have moved. An outage only delays that.
pub(super) async fn share(app: &App) -> Result<()> {
    let Some((id, bucket)) = app.store.bucket() else {
        return Ok(());
    };
    let (server, signed) = {
        let heads = app.audit.heads.lock().await;
        (heads.server().to_owned(), heads.signed())
    };
    let shared = Some((id, signed.clone()));
    if *locked(&app.audit.shared) != shared && bucket.check_reachable().await.is_ok() {
        let put = bucket.put_anchors(&server, signed.into_bytes()).await;
        put.map_err(Error::store)?;
        *locked(&app.audit.shared) = shared;
    }
    Ok(())
}

/// For each chain, the heads that it must pass through.
pub(super) async fn of_all_servers(app: &App) -> Result<BTreeMap<String, Vec<Head>>> {
    let shared = match app.store.bucket() {
        Some((_, bucket)) => bucket.anchors().await.map_err(Error::store)?,
        None => Vec::new(),
    };
    let heads = app.audit.heads.lock().await;
    let mut all = vec![heads.chains().clone()];
    for (object, signed) in shared {
        all.push(heads.read(&signed).ok_or_else(|| {
            let detail = format!(
                "the audit log's heads in the store's {object} are damaged or forged; \
                 remove that object to verify without them"
            );
            Error::new(Code::Conflict, detail)
        })?);
    }
    let mut anchors = BTreeMap::<_, Vec<_>>::new();
    for (chain, head) in all.into_iter().flatten() {
        anchors.entry(chain).or_default().push(head);
    }
    Ok(anchors)
}
