//! Whether a key may be used: revoking, restoring and testing it, and its grace period.

use std::ops::RangeInclusive;

use bulkhead_protocol::TenantId;
use serde_json::json;

use super::{
    ask::{Purpose, answer},
    change::{load, locked_out},
    record::{KeyState, Standing},
};
use crate::{
    Actor, App, Code, Error, Result, Right,
    audit::{self, Entry},
};

const GRACE_S: RangeInclusive<u32> = 5..=24 * 60 * 60;
/// The reason that marks a revocation by root on the host, which no tenant's admin may undo.
pub(super) const BY_ROOT: &str = "the operator revoked it";
const BY_ADMIN: &str = "an admin revoked it";

impl Standing {
    fn is_revoked_by_root(&self) -> bool {
        self.halted && self.reason.as_deref() == Some(BY_ROOT)
    }
}

pub async fn revoke(app: &App, actor: &Actor, tenant: TenantId) -> Result<()> {
    let record = load(app, actor, tenant).await?;
    if !record.is_held_by_appliance() {
        let place = &record.newest.provider;
        let detail = format!("this tenant's key is {place}, and can be revoked only there");
        return Err(Error::new(Code::InvalidState, detail));
    }
    let entry = Entry::new("key.revoke", tenant);
    amend(app, actor, entry, tenant, |standing| {
        let is_roots = matches!(actor, Actor::Operator) || standing.is_revoked_by_root();
        standing.state = KeyState::Revoked;
        standing.reason = Some(if is_roots { BY_ROOT } else { BY_ADMIN }.into());
        standing.halted = true;
        standing.revision += 1;
        Ok(())
    })
    .await?;
    app.keys.forget_secrets(tenant);
    Ok(())
}

/// Undoes [`revoke`], or lets a refused login be tried once more.
pub async fn restore(app: &App, actor: &Actor, tenant: TenantId) -> Result<()> {
    let entry = Entry::new("key.restore", tenant);
    amend(app, actor, entry, tenant, |standing| {
        if standing.is_revoked_by_root() && !matches!(actor, Actor::Operator) {
            let detail = "the operator revoked this key, and only they can restore it";
            return Err(Error::new(Code::InvalidState, detail));
        }
        // A new revision has every server start with new providers.
        standing.revision += i64::from(standing.halted);
        standing.halted = false;
        Ok(())
    })
    .await?;
    test(app, actor, tenant).await
}

/// Asks the provider now, and fails with its reason.
pub async fn test(app: &App, actor: &Actor, tenant: TenantId) -> Result<()> {
    actor.require(Right::Administer(tenant))?;
    answer(app, tenant, Purpose::Admin)
        .await?
        .map(drop)
        .map_err(locked_out)
}

pub async fn set_grace(app: &App, actor: &Actor, tenant: TenantId, grace_s: u32) -> Result<()> {
    actor.require(Right::Administer(tenant))?;
    if !GRACE_S.contains(&grace_s) {
        let detail = "the grace period must be from 5 seconds to 24 hours";
        return Err(Error::invalid(detail).in_field("grace_s"));
    }
    let entry = Entry::new("key.set_grace", tenant).detail(json!({ "grace_s": grace_s }));
    amend(app, actor, entry, tenant, |standing| {
        standing.grace_s = grace_s;
        Ok(())
    })
    .await
}

async fn amend(
    app: &App,
    actor: &Actor,
    entry: Entry,
    tenant: TenantId,
    change: impl FnOnce(&mut Standing) -> Result<()>,
) -> Result<()> {
    actor.require(Right::Administer(tenant))?;
    let mut tx = app.db.system().await?;
    let mut standing = Standing::lock(&mut tx, tenant).await?;
    change(&mut standing)?;
    standing.store(&mut tx).await?;
    audit::record(app, &mut tx, tenant, actor, entry).await?;
    crate::network::changed(&mut tx, Some(tenant)).await?;
    Ok(tx.commit().await?)
}
