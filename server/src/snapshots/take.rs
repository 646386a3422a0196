//! Taking a snapshot, and committing it together with the change that it is for.

use std::time::Duration;

use bulkhead_protocol::{
    SnapshotId,
    node::{Captured, Saved, Uploaded},
};
use serde_json::{Value, json};
use sqlx::types::Json;

use super::{
    Snapshot, SnapshotKind, collection,
    write::{Contents, Written, insert_pending, machine_parts, write},
};
use crate::{
    Code, Error, Result,
    db::Tx,
    events::{self, EventType},
    idempotency::Idempotency,
    sandboxes::{Claim, Sandbox, State},
    volumes,
};

const MAX_NAMED: i64 = 100_000;

#[derive(Debug)]
pub struct Order {
    pub kind: SnapshotKind,
    pub name: Option<String>,
    /// Whether it has the VM's memory, or only its disk and volumes.
    pub memory: bool,
    pub idempotency: Idempotency,
    /// What the sandbox becomes with the same commit, and the event that says so.
    pub next: Option<Sandbox>,
    pub event: Option<(EventType, Value)>,
    /// A capture that the node has made by itself, in place of a new one.
    pub saved: Option<Saved>,
}

impl SnapshotKind {
    pub fn order(self) -> Order {
        Order {
            kind: self,
            name: None,
            memory: true,
            idempotency: Idempotency::default(),
            next: None,
            event: None,
            saved: None,
        }
    }
}

/// Saves a sandbox that has a VM. The snapshot becomes its base and its volumes' content.
pub async fn take(claim: &mut Claim, mut order: Order) -> Result<Snapshot> {
    let mut next = order.next.take().unwrap_or_else(|| claim.sandbox.clone());
    let mut leaving = claim.sandbox.mounts.clone();
    leaving.retain(|mount| !next.mounts.contains(mount));
    let saved = [&next.mounts[..], &leaving].concat();
    let contents = Contents {
        kind: order.kind,
        machine: machine_parts(order.memory),
        volumes: &saved,
    };
    let written = write(claim, contents, order.saved.take()).await?;

    (next.base, next.crashes) = (Some(written.id), 0);
    let mut tx = claim.begin().await?;
    claim.save(&mut tx, &next).await?;
    volumes::advance(&mut tx, next.id, &saved, written.id).await?;
    volumes::release(&mut tx, &leaving).await?;
    let snapshot = keep(claim, &mut tx, &next, written.id, written, &order).await?;
    claim.commit(tx, next).await?;
    claim.step("committed");
    Ok(snapshot)
}

/// A snapshot that the app asked for. That of a suspended sandbox needs no VM: it shares the
/// files of the snapshot that the sandbox would resume from.
pub async fn named(claim: &mut Claim, mut order: Order) -> Result<Snapshot> {
    check_room_for_named(claim).await?;
    if claim.sandbox.state.has_vm() {
        return take(claim, order).await;
    }
    let sandbox = claim.sandbox.clone();
    let base = super::base_of(&claim.app, &sandbox).await?;
    let base = (base.filter(|_| sandbox.state == State::Suspended))
        .ok_or_else(|| sandbox.cannot("snapshot"))?;
    order.memory &= base.has_memory;
    let shared = Written {
        id: base.files_id,
        captured: Captured {
            parts: Vec::new(),
            platform: base.platform,
            frozen_micros: 0,
        },
        uploaded: Uploaded::default(),
    };
    let id = SnapshotId::random();
    let mut tx = claim.begin().await?;
    claim.save(&mut tx, &sandbox).await?;
    insert_pending(&mut tx, &sandbox, id, order.kind).await?;
    let snapshot = keep(claim, &mut tx, &sandbox, id, shared, &order).await?;
    tx.commit().await?;
    Ok(snapshot)
}

/// Those that share their files take nothing of the quota, so their number needs a limit.
async fn check_room_for_named(claim: &Claim) -> Result<()> {
    let count: i64 = sqlx::query_scalar(
        "SELECT count(*) FROM snapshots WHERE sandbox_id = $1 AND kind = 'named' AND status = 'kept'",
    )
    .bind(claim.sandbox.id)
    .fetch_one(&mut *claim.app.db.tenant(claim.sandbox.tenant_id).await?)
    .await?;
    if count < MAX_NAMED {
        return Ok(());
    }
    let detail = format!("a sandbox can have {MAX_NAMED} named snapshots; delete some");
    Err(Error::new(Code::QuotaExceeded, detail))
}

/// Turns the pending row into a snapshot, and tells of it. The order must outlive the commit: a
/// repetition of the request is waiting for it.
async fn keep(
    claim: &Claim,
    tx: &mut Tx,
    sandbox: &Sandbox,
    id: SnapshotId,
    files: Written,
    order: &Order,
) -> Result<Snapshot> {
    let snapshot: Snapshot = sqlx::query_as(
        "UPDATE snapshots SET status = 'kept', files_id = $2, name = $3, mounts = $4, platform = $5,
             stored_bytes = $6, read_bytes = $7, frozen_ms = $8, has_memory = $9
         WHERE id = $1 RETURNING *",
    )
    .bind(id)
    .bind(files.id)
    .bind(&order.name)
    .bind(Json(&sandbox.mounts))
    .bind(Json(files.captured.platform))
    .bind(files.uploaded.stored_bytes.cast_signed())
    .bind(files.uploaded.read_bytes.cast_signed())
    .bind(Duration::from_micros(files.captured.frozen_micros).as_secs_f64() * 1000.0)
    .bind(order.memory)
    .fetch_one(&mut **tx)
    .await?;
    collection::charge(tx, sandbox.tenant_id, snapshot.stored_bytes).await?;
    order.idempotency.record(tx, &id).await?;

    // Nobody has been told of this sandbox yet.
    if sandbox.state == State::Creating {
        return Ok(snapshot);
    }
    let data = json!({ "snapshot": id, "kind": order.kind });
    match order.kind {
        // Nobody did it, and one a minute for each sandbox would bury the rest of the audit log.
        SnapshotKind::Rolling => {
            events::record(tx, sandbox, EventType::SnapshotCreated, data).await?
        }
        _ => claim.announce(tx, EventType::SnapshotCreated, data).await?,
    }
    if let Some((event, mut data)) = order.event.clone() {
        data["snapshot"] = json!(id);
        claim.announce(tx, event, data).await?;
    }
    Ok(snapshot)
}
