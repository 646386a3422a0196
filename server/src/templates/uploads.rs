//! Files that builds need: tars for copy steps, and image archives.
//!
//! They lie in the snapshot store in sealed pieces, so any server can read any part of one. They
//! are for the day: a backup leaves them out, and a rekey drops them.

use std::{pin::pin, sync::Arc};

use async_trait::async_trait;
use bulkhead_protocol::{TenantId, UploadId};
use bytes::{Bytes, BytesMut};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use serde::Serialize;
use sqlx::FromRow;
use time::OffsetDateTime;
use tokio::task::spawn_blocking;
use utoipa::ToSchema;

use crate::{
    Actor, App, Code, Error, Result,
    audit::{self, Chain, Entry},
    images::{Archive, Chunks},
    keys,
    snapshots::collection,
    tenants::{self, Quota},
};

const PIECE_BYTES: usize = 4 << 20;
/// Of all of a tenant's uploads together.
const MAX_BYTES: u64 = 64 << 30;
const MAX_UPLOADS: i64 = 10_000;

#[derive(Debug, Serialize, ToSchema, FromRow)]
pub struct Upload {
    pub id: UploadId,
    #[sqlx(try_from = "i64")]
    pub bytes: u64,
    /// Each build that uses it puts this off.
    #[serde(with = "time::serde::rfc3339")]
    pub expires_at: OffsetDateTime,
}

/// `tenant` is for an operator to name, as for the build.
pub async fn put(
    app: &App,
    actor: &Actor,
    owner: Chain,
    tenant: Option<&str>,
    body: impl Stream<Item = Result<Bytes>>,
) -> Result<Upload> {
    super::may_change(app, actor, owner).await?;
    let tenant = super::workplace(app, owner, tenant).await?;
    let id = insert(app, actor, owner, tenant, None).await?;
    fill(app, id, body).await
}

/// An empty upload, which [`labelled`] finds once it has been filled.
pub(crate) async fn reserve(
    app: &App,
    actor: &Actor,
    tenant: TenantId,
    label: &str,
) -> Result<UploadId> {
    super::may_change(app, actor, tenant.into()).await?;
    insert(app, actor, tenant.into(), tenant, Some(label)).await
}

/// The label is for the caller of this to keep apart from other apps'.
pub(crate) async fn labelled(app: &App, tenant: TenantId, label: &str) -> Result<Option<UploadId>> {
    let mut tx = app.db.tenant(tenant).await?;
    let found = sqlx::query_scalar(
        "UPDATE uploads SET expires_at = now() + interval '1 day' WHERE id = (
             SELECT id FROM uploads WHERE label = $1 AND status = 'whole' ORDER BY expires_at DESC LIMIT 1)
         RETURNING id",
    );
    let found: Option<UploadId> = found.bind(label).fetch_optional(&mut *tx).await?;
    tx.commit().await?;
    let Some(id) = found else { return Ok(None) };
    // A restored backup has the row alone.
    let is_there = app.store.get()?.has_upload(tenant, id).await;
    Ok(is_there.map_err(Error::store)?.then_some(id))
}

async fn insert(
    app: &App,
    actor: &Actor,
    owner: Chain,
    tenant: TenantId,
    label: Option<&str>,
) -> Result<UploadId> {
    let id = UploadId::random();
    let mut tx = owner.begin(app).await?;
    let inserted = sqlx::query(
        "INSERT INTO uploads (id, tenant_id, system, label, status, expires_at)
         SELECT $1, $2, $3, $4, 'waiting', now() + interval '1 hour'
         WHERE (SELECT count(*) FROM uploads WHERE tenant_id = $2) < $5",
    );
    let inserted = inserted.bind(id).bind(tenant);
    let inserted = inserted.bind(owner == Chain::Operator).bind(label);
    let inserted = inserted.bind(MAX_UPLOADS).execute(&mut *tx).await?;
    if inserted.rows_affected() == 0 {
        let detail = format!("a tenant can have {MAX_UPLOADS} uploads; each goes after a day");
        return Err(Error::new(Code::QuotaExceeded, detail));
    }
    audit::record(
        app,
        &mut tx,
        owner,
        actor,
        Entry::new("template.upload", id),
    )
    .await?;
    tx.commit().await?;
    Ok(id)
}

/// It works once for each upload. The right is for the caller of this to check.
pub(crate) async fn fill(
    app: &App,
    id: UploadId,
    body: impl Stream<Item = Result<Bytes>>,
) -> Result<Upload> {
    let claimed = sqlx::query_scalar(
        "UPDATE uploads SET status = 'receiving' WHERE id = $1 AND status = 'waiting' RETURNING tenant_id",
    );
    let claimed = claimed.bind(id).fetch_optional(app.db.pool()).await?;
    let tenant = claimed.ok_or_else(gone)?;
    let received = receive(app, tenant, id, body).await;
    if received.is_err() {
        let expire = sqlx::query("UPDATE uploads SET bytes = 0, expires_at = now() WHERE id = $1");
        // Failing that, it goes within the hour.
        let _ = expire.bind(id).execute(app.db.pool()).await;
    }
    received
}

async fn receive(
    app: &App,
    tenant: TenantId,
    id: UploadId,
    body: impl Stream<Item = Result<Bytes>>,
) -> Result<Upload> {
    let (mut body, mut buffer, mut number) = (pin!(body), BytesMut::new(), 0);
    while let Some(bytes) = body.try_next().await? {
        buffer.extend_from_slice(&bytes);
        while buffer.len() >= PIECE_BYTES {
            store(app, tenant, id, number, buffer.split_to(PIECE_BYTES)).await?;
            number += 1;
        }
    }
    if !buffer.is_empty() {
        store(app, tenant, id, number, buffer).await?;
    } else if number == 0 {
        return Err(Error::invalid("the upload is empty"));
    }
    let whole = sqlx::query_as(
        "UPDATE uploads SET status = 'whole', expires_at = now() + interval '1 day' WHERE id = $1 RETURNING *",
    );
    let whole = whole.bind(id).fetch_optional(app.db.pool()).await?;
    whole.ok_or_else(gone)
}

async fn store(
    app: &App,
    tenant: TenantId,
    id: UploadId,
    number: u64,
    piece: BytesMut,
) -> Result<()> {
    let key = keys::secrets(app, tenant).await?;
    let mut tx = app.db.tenant(tenant).await?;
    let book = sqlx::query(
        "UPDATE uploads SET bytes = bytes + $2, expires_at = now() + interval '1 hour' WHERE id = $1",
    );
    let bytes = i64::try_from(piece.len()).map_err(Error::internal)?;
    let booked = book.bind(id).bind(bytes).execute(&mut *tx).await?;
    if booked.rows_affected() == 0 {
        return Err(gone());
    }
    let total = sqlx::query_scalar("SELECT sum(bytes)::bigint FROM uploads");
    let total = i64::unsigned_abs(total.fetch_one(&mut *tx).await?);
    if total > MAX_BYTES {
        let gib = MAX_BYTES >> 30;
        let detail = format!("a tenant's uploads can come to {gib} GiB; each goes after a day");
        return Err(Error::new(Code::TooLarge, detail));
    }
    let used_mib = (collection::charge(&mut tx, tenant, 0).await? + total).div_ceil(1 << 20);
    let quotas = tenants::get(&mut tx, tenant).await?.quotas;
    quotas.check(Quota::SnapshotMib, used_mib)?;
    tx.commit().await?;

    let sealed = spawn_blocking(move || key.seal(&context(id, number), &piece));
    let sealed = sealed.await.map_err(Error::internal)??;
    let writing = crate::store::for_writing(app).await?;
    let stored = writing.store.put_piece(tenant, id, number, sealed);
    stored.await.map_err(Error::store)
}

/// Checks that the owner has these, and keeps them for longer than a build can take.
pub(super) async fn keep(
    app: &App,
    owner: Chain,
    tenant: TenantId,
    ids: &[UploadId],
) -> Result<()> {
    let mut tx = app.db.tenant(tenant).await?;
    let kept = sqlx::query_scalar(
        "UPDATE uploads SET expires_at = now() + interval '1 day'
         WHERE id = ANY($1) AND system = $2 AND status = 'whole' RETURNING id",
    );
    let kept = kept.bind(ids).bind(owner == Chain::Operator);
    let kept: Vec<UploadId> = kept.fetch_all(&mut *tx).await?;
    tx.commit().await?;
    let has_all = ids.iter().all(|id| kept.contains(id));
    has_all.then_some(()).ok_or_else(gone)
}

fn gone() -> Error {
    Error::new(Code::NotFound, "there is no such upload; upload it again")
}

fn context(id: UploadId, number: u64) -> String {
    format!("upload/v1/{id}/{number}")
}

/// An upload that [`keep`] has checked.
#[derive(Debug, Clone)]
pub(super) struct Stored {
    app: App,
    tenant: TenantId,
    id: UploadId,
    bytes: u64,
}

impl Stored {
    pub async fn open(app: &App, tenant: TenantId, id: UploadId) -> Result<Arc<Self>> {
        let found = sqlx::query_as("SELECT * FROM uploads WHERE id = $1").bind(id);
        let mut tx = app.db.tenant(tenant).await?;
        let found: Upload = found.fetch_optional(&mut *tx).await?.ok_or_else(gone)?;
        Ok(Arc::new(Self {
            app: app.clone(),
            tenant,
            id,
            bytes: found.bytes,
        }))
    }

    async fn piece(&self, number: u64) -> Result<Bytes> {
        let (store, id) = (self.app.store.get()?, self.id);
        let sealed = match store.piece(self.tenant, id, number).await {
            Err(error) if error.is_damaged() => return Err(gone()),
            read => read.map_err(Error::store)?,
        };
        let key = keys::secrets(&self.app, self.tenant).await?;
        let opened = spawn_blocking(move || key.open(&context(id, number), &sealed));
        let mut opened = opened.await.map_err(Error::internal)??;
        Ok(std::mem::take(&mut *opened).into())
    }
}

#[async_trait]
impl Archive for Stored {
    fn size(&self) -> u64 {
        self.bytes
    }

    async fn read(&self, offset: u64, length: u64) -> Result<Chunks> {
        let end = offset.saturating_add(length).min(self.bytes);
        let pieces = stream::try_unfold((self.clone(), offset), move |(upload, at)| async move {
            if at >= end {
                return Ok(None);
            }
            let mut piece = upload.piece(at / PIECE_BYTES as u64).await?;
            let skipped = usize::try_from(at % PIECE_BYTES as u64).map_err(Error::internal)?;
            if skipped >= piece.len() {
                return Err(gone());
            }
            piece = piece.slice(skipped..);
            piece.truncate(usize::try_from(end - at).unwrap_or(usize::MAX));
            let next = at + piece.len() as u64;
            Ok(Some((piece, (upload, next))))
        });
        Ok(pieces.boxed())
    }
}
