//! Tokens that open one sandbox or volume, for clients that must not hold the API key.
//!
//! A token stands for the key that asked for it: it has that key's scopes and place in the audit
//! log, and ends with it. It is the key's id and a MAC, so it is the same each time it is asked for.

use std::fmt;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use bulkhead_protocol::{ApiKeyId, SandboxId};
use time::OffsetDateTime;

use crate::{App, Caller, Code, Error, Result, api_keys};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Commands, files and ports.
    Agent,
    /// Ports alone.
    Traffic,
    /// A volume's files.
    Volume,
}

/// Whoever calls this has found the object to be the caller's own.
pub fn issue(app: &App, caller: &Caller, object: impl fmt::Display, purpose: Purpose) -> String {
    derive(app, caller.key, object, purpose)
}

/// Whom a token of this object stands for.
pub async fn identify(
    app: &App,
    object: impl fmt::Display,
    purpose: Purpose,
    token: &str,
) -> Result<Caller> {
    let key = token.split_once('_').and_then(|(key, _)| key.parse().ok());
    let key = key.filter(|&key| {
        let genuine = derive(app, key, &object, purpose);
        verify_slices_are_equal(genuine.as_bytes(), token.as_bytes()).is_ok()
    });
    holder(app, key.ok_or_else(refused)?).await
}

/// Lets [`find`] come upon the caller's agent token for this sandbox.
pub async fn remember(app: &App, caller: &Caller, sandbox: SandboxId) -> Result<()> {
    let mut tx = app.db.tenant(caller.tenant).await?;
    sqlx::query(
        "INSERT INTO token_holders SELECT tenant_id, id, $2 FROM sandboxes WHERE id = $1 FOR KEY SHARE
         ON CONFLICT DO NOTHING",
    )
    .bind(sandbox)
    .bind(caller.key)
    .execute(&mut *tx)
    .await?;
    Ok(tx.commit().await?)
}

/// The sandbox and the holder of the agent token that `matches`, for a signature that names neither.
pub async fn find(
    app: &App,
    within: Option<SandboxId>,
    matches: impl Fn(&str) -> bool + Send + 'static,
) -> Result<(SandboxId, Caller)> {
    // Anyone can ask for this search, so it never takes more than one core.
    let _turn = app.lifecycle.token_search.lock().await;
    let candidates: Vec<(SandboxId, ApiKeyId)> = sqlx::query_as(
        "SELECT sandbox_id, key_id FROM token_holders JOIN sandboxes s ON s.id = sandbox_id
         WHERE ($1::text IS NULL OR s.id = $1) AND (aside_since IS NULL OR wake_on_access)",
    )
    .bind(within)
    .fetch_all(&mut *app.db.lookup().await?)
    .await?;
    let own = app.clone();
    let found = tokio::task::spawn_blocking(move || {
        let mut candidates = candidates.into_iter();
        candidates.find(|&(sandbox, key)| matches(&derive(&own, key, sandbox, Purpose::Agent)))
    });
    let (sandbox, key) = (found.await.map_err(Error::internal)?).ok_or_else(|| {
        let detail = "the signature is not that of any running sandbox";
        Error::new(Code::Unauthenticated, detail)
    })?;
    Ok((sandbox, holder(app, key).await?))
}

async fn holder(app: &App, key: ApiKeyId) -> Result<Caller> {
    match api_keys::identify_by_id(app, key, OffsetDateTime::now_utc()).await? {
        Some((caller, None)) => Ok(caller),
        _ => {
            let detail = "the API key that this token came from has ended; connect again";
            Err(Error::new(Code::Unauthenticated, detail))
        }
    }
}

fn derive(app: &App, key: ApiKeyId, object: impl fmt::Display, purpose: Purpose) -> String {
    // Running programs hold these tokens across upgrades, so the text is a stored format.
    let purpose = match purpose {
        Purpose::Agent => "agent",
        Purpose::Traffic => "traffic",
        Purpose::Volume => "volume",
    };
    let text = format!("token/v1/{purpose}/{object}/{key}");
    let mac = app.appliance_key.secrets().fingerprint(text.as_bytes());
    format!("{key}_{}", hex::encode(mac))
}

fn refused() -> Error {
    Error::new(
        Code::Unauthenticated,
        "the access token is missing or wrong",
    )
}
