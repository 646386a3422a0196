//! Streaming the server's share of a backup.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use axum::body::Body;
use bulkhead_protocol::{TenantId, random_bytes};
use bulkhead_store::Needed;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use sqlx::{Connection, PgConnection};
use time::OffsetDateTime;
use tokio::sync::mpsc;

use super::{
    Piece, Plan, ROWS_DIR, Summary, hold, record_everywhere, schema,
    tables::{self, Index, SEGMENT_BYTES, Table},
};
use crate::{
    Actor, App, Code, Error, Result,
    audit::{self, Entry},
    sandboxes::{Claim, Operation, Target},
    snapshots::{self, SnapshotKind, collection},
};

const SNAPSHOTS_AT_ONCE: usize = 4;
const PIECES_IN_FLIGHT: usize = 4;
/// A reader that has stalled must not hold the store for ever.
const READER_TIMEOUT: Duration = Duration::from_secs(600);

/// A backup as [`Piece`]s. Dropping the body abandons it.
pub fn stream(app: &App) -> Body {
    let (sender, mut receiver) = mpsc::channel(PIECES_IN_FLIGHT);
    let (own, out) = (app.clone(), Output(sender));
    app.tasks.spawn(async move {
        let last = match own.shutdown.run_until_cancelled(export(&own, &out)).await {
            Some(Ok(summary)) => Piece::Done(summary),
            Some(Err(error)) => {
                tracing::warn!(%error, "a backup has failed");
                Piece::Failed(error.detail.into_owned())
            }
            None => Piece::Failed("the server is stopping".into()),
        };
        // A reader that misses this takes the backup for cut short.
        let _ = out.piece(last).await;
    });
    let pieces = stream::poll_fn(move |context| receiver.poll_recv(context));
    Body::from_stream(pieces.map(Ok::<_, Infallible>))
}

async fn export(app: &App, out: &Output) -> Result<Summary> {
    let id = hex::encode(random_bytes::<8>());
    let mut tx = app.db.system().await?;
    record_everywhere(app, &mut tx, Entry::new("backup.create", &id)).await?;
    tx.commit().await?;
    let unsaved = snapshot_running(app).await?;

    let mut held = hold::take(app).await?;
    audit::flush(app).await?;
    let heads = read_own(app, audit::HEADS_FILE).await?;
    let one_moment = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY";
    let mut tx = held.begin_with(one_moment).await?;
    let (sandboxes, on_nodes): (i64, i64) =
        sqlx::query_as("SELECT count(*), count(*) FILTER (WHERE saved_on_node) FROM sandboxes")
            .fetch_one(&mut *tx)
            .await?;
    let rekeying =
        sqlx::query_scalar("SELECT count(*) - count(DISTINCT tenant_id) FROM tenant_keys");
    let rekeying: i64 = rekeying.fetch_one(&mut *tx).await?;
    let tables = tables::list(&mut tx).await?;
    let needed = needed_objects(app, &mut tx).await?;
    let plan = Plan {
        id,
        created_at: OffsetDateTime::now_utc().truncate_to_second(),
        schema: schema(),
        database_bytes: tables.iter().map(|table| table.bytes.unsigned_abs()).sum(),
        store_bytes: needed.objects.values().sum(),
    };
    out.piece(Piece::Plan(plan.clone())).await?;

    let key = read_own(app, bulkhead_kms::KEY_FILE).await?;
    out.own_file(bulkhead_kms::KEY_FILE, key).await?;
    out.own_file(audit::HEADS_FILE, heads).await?;
    export_rows(&mut tx, tables, plan, out).await?;
    tx.commit().await?;

    let mut lost_objects = needed.unreadable.len() as u64;
    for object in needed.objects.into_keys() {
        let sealed = app.store.get()?.sealed(&object).await;
        match sealed.map_err(Error::store)? {
            Some(bytes) => out.file(format!("store/{object}"), bytes).await?,
            None => {
                tracing::error!(object, "a backup lacks an object that the store has lost");
                lost_objects += 1;
            }
        }
    }
    // A connection that still answers has held the store all along.
    held.ping().await?;
    held.close().await?;
    Ok(Summary {
        sandboxes: sandboxes.unsigned_abs(),
        stale_sandboxes: unsaved + on_nodes.unsigned_abs(),
        rekeying_tenants: rekeying.unsigned_abs(),
        lost_objects,
    })
}

/// Returns how many could not be saved. One tenant's trouble must not cost the others their backup.
async fn snapshot_running(app: &App) -> Result<u64> {
    let targets: Vec<Target> =
        sqlx::query_as("SELECT tenant_id, id FROM sandboxes WHERE state IN ('running', 'paused')")
            .fetch_all(&mut *app.db.lookup().await?)
            .await?;
    let saves: Vec<_> = targets.into_iter().map(|each| save(app, each)).collect();
    let saves = stream::iter(saves).buffer_unordered(SNAPSHOTS_AT_ONCE);
    let saved: Vec<bool> = saves.collect().await;
    Ok(saved.into_iter().map(|is_saved| u64::from(!is_saved)).sum())
}

async fn save(app: &App, target: Target) -> bool {
    async fn take(claim: &mut Claim) -> Result<()> {
        if claim.sandbox.state.has_vm() {
            snapshots::take(claim, SnapshotKind::Rolling.order()).await?;
        }
        Ok(())
    }

    let saved =
        Operation::Backup.perform(app, Actor::Operator, target, |claim| take(claim).boxed());
    match saved.await {
        Err(error) if error.code != Code::NotFound => {
            tracing::warn!(sandbox = %target.id, %error, "cannot save a sandbox for a backup");
            false
        }
        _ => true,
    }
}

async fn needed_objects(app: &App, db: &mut PgConnection) -> Result<Needed> {
    let tenants = sqlx::query_scalar("SELECT id FROM tenants");
    let tenants: Vec<TenantId> = tenants.fetch_all(&mut *db).await?;
    let mut all = Needed::default();
    for tenant in tenants {
        let parts = collection::live_parts(db, tenant).await?;
        let needed = app.store.get()?.needed(tenant, parts).await;
        let mut needed = needed.map_err(Error::store)?;
        for part in &needed.unreadable {
            tracing::error!(%tenant, %part, "a backup lacks a part whose manifest is damaged");
        }
        all.objects.append(&mut needed.objects);
        all.unreadable.append(&mut needed.unreadable);
    }
    Ok(all)
}

async fn export_rows(
    db: &mut PgConnection,
    tables: Vec<Table>,
    plan: Plan,
    out: &Output,
) -> Result<()> {
    let (mut segments, mut next) = (BTreeMap::new(), 0);
    for Table { name, columns, .. } in tables {
        let (first, mut text) = (next, Vec::new());
        let statement = format!("COPY {name} ({columns}) TO STDOUT");
        let mut rows = db.copy_out_raw(&statement).await?;
        while let Some(row) = rows.try_next().await? {
            text.extend_from_slice(&row);
            while text.len() >= SEGMENT_BYTES {
                let rest = text.split_off(SEGMENT_BYTES);
                out.segment(&mut next, text).await?;
                text = rest;
            }
        }
        if !text.is_empty() {
            out.segment(&mut next, text).await?;
        }
        segments.insert(name, first..next);
    }
    let index = Index {
        plan,
        tables: segments,
        sequences: tables::sequences(db).await?,
    };
    let index = serde_json::to_vec(&index).map_err(Error::internal)?;
    out.own_file(&format!("{ROWS_DIR}/{}", tables::INDEX), index)
        .await
}

async fn read_own(app: &App, name: &str) -> Result<Vec<u8>> {
    let content = tokio::fs::read(app.dir.join(name)).await;
    content.map_err(|error| Error::new(Code::Internal, format!("cannot read {name}: {error}")))
}

struct Output(mpsc::Sender<Vec<u8>>);

impl Output {
    async fn piece(&self, piece: Piece) -> Result<()> {
        let mut line = serde_json::to_vec(&piece).map_err(Error::internal)?;
        line.push(b'\n');
        self.send(line).await
    }

    async fn file(&self, path: String, content: Vec<u8>) -> Result<()> {
        let bytes = content.len();
        self.piece(Piece::File { path, bytes }).await?;
        self.send(content).await
    }

    async fn own_file(&self, name: &str, content: Vec<u8>) -> Result<()> {
        self.file(format!("server/{name}"), content).await
    }

    async fn segment(&self, number: &mut u32, text: Vec<u8>) -> Result<()> {
        let packed = tokio::task::spawn_blocking(move || zstd::bulk::compress(&text, 1)).await;
        let packed = packed.map_err(Error::internal)?.map_err(Error::internal)?;
        let name = format!("{ROWS_DIR}/{}", tables::segment_name(*number));
        *number += 1;
        self.own_file(&name, packed).await
    }

    async fn send(&self, bytes: Vec<u8>) -> Result<()> {
        let sent = self.0.send_timeout(bytes, READER_TIMEOUT).await;
        sent.map_err(|_| Error::new(Code::Conflict, "its reader has stalled or gone"))
    }
}
