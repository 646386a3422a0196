//! `Idempotency-Key`: a repeated request gets what the first one made.
//!
//! The key is recorded with the ids of the objects, in the commit that makes them usable. So a
//! crash leaves either both or neither, and never a key that is stuck "in progress".

use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use sqlx::{PgConnection, types::Json};

use crate::{App, Caller, Code, Error, Result, keys, lifecycle::Turn};

const MAX_KEY_BYTES: usize = 255;

/// A request's key, if it has one. Without one, every method does nothing.
#[derive(Debug, Default)]
pub struct Idempotency(Option<Claim>);

#[derive(Debug)]
struct Claim {
    caller: Caller,
    key: Vec<u8>,
    request: Vec<u8>,
    turn: Option<Turn>,
}

impl Idempotency {
    /// `request` is all that must be equal in a repetition. It may hold secrets.
    pub(crate) async fn new(app: &App, caller: Caller, key: &[u8], request: &[u8]) -> Result<Self> {
        if key.is_empty() || key.len() > MAX_KEY_BYTES {
            let detail = format!("`Idempotency-Key` must have 1 to {MAX_KEY_BYTES} bytes");
            return Err(Error::invalid(detail));
        }
        let secrets = keys::secrets(app, caller.tenant).await?;
        Ok(Self(Some(Claim {
            caller,
            key: secrets.fingerprint(key),
            request: secrets.fingerprint(request),
            turn: None,
        })))
    }

    pub fn has_key(&self) -> bool {
        self.0.is_some()
    }

    /// The ids of what an earlier request with this key made. Waits for one that is in progress
    /// on this server, and makes later ones wait for as long as this value lives.
    pub async fn earlier<T: DeserializeOwned>(&mut self, app: &App) -> Result<Option<T>> {
        let Some(claim) = &mut self.0 else {
            return Ok(None);
        };
        let caller = &claim.caller;
        let turn = app.lifecycle.requests.wait((caller.app, claim.key.clone()));
        claim.turn = Some(turn.await);
        let earlier: Option<(Vec<u8>, Value)> = sqlx::query_as(
            "SELECT request, outcome FROM idempotency_keys WHERE (tenant_id, app_id, key) = ($1, $2, $3)",
        )
        .bind(caller.tenant)
        .bind(caller.app)
        .bind(&claim.key)
        .fetch_optional(&mut *app.db.tenant(caller.tenant).await?)
        .await?;
        let Some((request, outcome)) = earlier else {
            return Ok(None);
        };
        if request != claim.request {
            let detail = "this `Idempotency-Key` was used for a different request; use a new one";
            return Err(Error::new(Code::IdempotencyConflict, detail));
        }
        serde_json::from_value(outcome)
            .map(Some)
            .map_err(Error::internal)
    }

    /// Records that this request has made `ids`. It fails if another server got there first.
    pub async fn record(&self, tx: &mut PgConnection, ids: &(impl Serialize + Sync)) -> Result<()> {
        let Some(claim) = &self.0 else {
            return Ok(());
        };
        let inserted = sqlx::query(
            "INSERT INTO idempotency_keys (tenant_id, app_id, key, request, outcome)
             VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING",
        )
        .bind(claim.caller.tenant)
        .bind(claim.caller.app)
        .bind(&claim.key)
        .bind(&claim.request)
        .bind(Json(ids))
        .execute(tx)
        .await?;
        if inserted.rows_affected() == 0 {
            let detail = "another request with this `Idempotency-Key` finished meanwhile; repeat this one to get its result";
            return Err(Error::new(Code::IdempotencyConflict, detail));
        }
        Ok(())
    }
}

pub(crate) async fn expire(app: &App) -> Result<()> {
    sqlx::query("DELETE FROM idempotency_keys WHERE created_at < now() - interval '24 hours'")
        .execute(app.db.pool())
        .await?;
    Ok(())
}
