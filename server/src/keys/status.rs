//! What apps and admins are told of a key.

use bulkhead_kms::Settings;
use bulkhead_protocol::TenantId;
use serde::{Deserialize, Serialize};
use time::OffsetDateTime;
use utoipa::ToSchema;

use super::{
    control::BY_ROOT,
    record::{KeyState, Record},
};
use crate::{
    Actor, App, Caller, Result, Right, Scope,
    custody::rekey::{self, RekeyProgress},
    tenants,
};

const WEAKER: &str = "the appliance holds this key, which is weaker than a key in Vault or an HSM: \
                      the tenant cannot take it away from the operator";

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct KeyStatus {
    pub state: KeyState,
    /// Why it is not active, in the provider's words.
    pub reason: Option<String>,
    /// The provider is not asked again until an admin restores the key or replaces its credential.
    pub needs_admin: bool,
    /// `appliance`, `vault` or `pkcs11`.
    pub provider: String,
    pub warning: Option<String>,
    pub version: u32,
    /// An older version is being replaced. Nothing starts until its last two steps.
    pub rekeying: bool,
    pub rekey: Option<RekeyProgress>,
    #[serde(with = "time::serde::rfc3339")]
    pub last_check: OffsetDateTime,
    #[serde(with = "time::serde::rfc3339")]
    pub last_success: OffsetDateTime,
    /// How long running sandboxes outlast the last success, unless the key is revoked.
    pub grace_s: u32,
    pub grace_left_s: u64,
}

impl KeyStatus {
    /// Then only root on the host can restore it.
    pub fn is_revoked_by_root(&self) -> bool {
        self.needs_admin && self.reason.as_deref() == Some(BY_ROOT)
    }
}

/// For admins, who also see where the key is.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct KeyDetails {
    /// Its name.
    pub tenant: String,
    #[serde(flatten)]
    pub status: KeyStatus,
    pub settings: Settings,
}

pub async fn status(app: &App, caller: &Caller) -> Result<KeyStatus> {
    caller.require(Scope::Read)?;
    Record::load(app, caller.tenant).await?.status(app).await
}

pub async fn details(app: &App, actor: &Actor, tenant: TenantId) -> Result<KeyDetails> {
    actor.require(Right::Inspect(tenant))?;
    let record = Record::load(app, tenant).await?;
    let tenant = tenants::get(&mut *app.db.lookup().await?, tenant).await?;
    Ok(KeyDetails {
        tenant: tenant.name,
        status: record.status(app).await?,
        settings: record.newest.provider,
    })
}

impl Record {
    async fn status(&self, app: &App) -> Result<KeyStatus> {
        let rekey = rekey::progress(&mut *app.db.lookup().await?, self.tenant()).await?;
        let standing = &self.standing;
        Ok(KeyStatus {
            state: standing.state,
            reason: standing.reason.clone(),
            needs_admin: standing.halted,
            provider: self.newest.provider.kind().into(),
            warning: self
                .is_held_by_appliance()
                .then(|| match self.newest.provider {
                    Settings::Appliance => WEAKER.into(),
                    _ => format!("until the rekey ends, {WEAKER}"),
                }),
            version: self.newest.version,
            rekeying: self.retiring.is_some() || rekey.is_some(),
            rekey,
            last_check: standing.checked_at,
            last_success: standing.succeeded_at,
            grace_s: standing.grace_s,
            grace_left_s: standing.remaining().as_secs(),
        })
    }
}
