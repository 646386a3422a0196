//! What a sandbox's app takes away from its tenant's rules.

use bulkhead_protocol::{
    SandboxId,
    egress::{Narrowing, Target},
};
use serde_json::json;
use sqlx::types::Json;

use super::{epochs, policy};
use crate::{App, Caller, Code, Error, Result, Scope, audit, sandboxes};

const MAX_TARGETS: usize = 256;

pub(crate) fn check(narrowing: &Narrowing) -> Result<()> {
    if narrowing.allow.iter().flatten().count() + narrowing.deny.len() > MAX_TARGETS {
        let detail = format!("`network` can name at most {MAX_TARGETS} hosts");
        return Err(Error::invalid(detail));
    }
    Ok(())
}

/// Refuses a target of which the tenant allows nothing, for callers who expect to be granted it.
pub(crate) async fn check_allowed(app: &App, caller: &Caller, wanted: &[Target]) -> Result<()> {
    if wanted.is_empty() {
        return Ok(());
    }
    // A revoked key is for the start to report.
    let Ok(policy) = policy::assemble(app, caller.tenant, None).await? else {
        return Ok(());
    };
    let Some(target) = wanted.iter().find(|target| !policy.touches(target)) else {
        return Ok(());
    };
    let detail =
        format!("the tenant's network rules do not allow {target}; its admin can add a rule");
    Err(Error::new(Code::PermissionDenied, detail))
}

/// Holds for connections that are open too.
pub(crate) async fn replace(
    app: &App,
    caller: &Caller,
    id: SandboxId,
    narrowing: Narrowing,
) -> Result<()> {
    caller.require(Scope::Lifecycle)?;
    check(&narrowing)?;
    let mut tx = app.db.tenant(caller.tenant).await?;
    let changed: Option<sandboxes::Sandbox> = sqlx::query_as(
        "UPDATE sandboxes SET network = $3 WHERE id = $1 AND app_id = $2 RETURNING *",
    )
    .bind(id)
    .bind(caller.app)
    .bind(Json(&narrowing))
    .fetch_optional(&mut *tx)
    .await?;
    let changed = changed.ok_or_else(sandboxes::not_found)?;
    changed.check_not_quarantined()?;
    epochs::changed(&mut tx, Some(caller.tenant)).await?;
    let entry = audit::Entry::new("sandbox.change", id).detail(json!({ "network": narrowing }));
    audit::record(app, &mut tx, caller.tenant, &caller.actor(), entry).await?;
    Ok(tx.commit().await?)
}
