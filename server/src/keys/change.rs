//! Changing where a key is held, how it is wrapped, and its version.
//!
//! A change is first proven with the provider, outside any transaction, and then stored in one
//! transaction, unless the key was changed meanwhile. So a refusal or a crash leaves the old in force.

use bulkhead_kms::{Credential, KeyError, Provider, Settings, TenantKey, vault};
use bulkhead_protocol::TenantId;
use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::PgConnection;

use super::{
    ask::{Purpose, answer, provider, providers},
    record::{Record, Standing, Version, seal_credential},
};
use crate::{
    Actor, App, Code, Error, Result, Right,
    audit::{self, Entry},
};

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewProvider {
    pub settings: Settings,
    pub credential: Option<Credential>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewCredential {
    pub credential: Credential,
    /// Has Vault take the credential as this role's secret ID from now on.
    pub approle: Option<vault::AppRole>,
    /// During a rekey: it is for the provider of the old version.
    #[serde(default)]
    pub retiring: bool,
}

/// A provider that is to wrap a key, with what will be stored of it.
struct Candidate {
    provider: Provider,
    settings: Settings,
    credential: Option<Vec<u8>>,
    bound: bool,
}

impl Candidate {
    fn new(app: &App, tenant: TenantId, new: NewProvider, bound: bool) -> Result<Self> {
        let NewProvider {
            settings,
            credential,
        } = new;
        let seal = |credential| seal_credential(app, tenant, &settings, credential);
        let sealed = credential.as_ref().map(seal).transpose()?;
        let provider = provider(app, &settings, credential, bound);
        Ok(Self {
            provider: provider.map_err(|error| refused(&error, error.field()))?,
            settings,
            credential: sealed,
            bound,
        })
    }

    /// The one that is named, or else the one in force.
    fn choose(app: &App, actor: &Actor, record: &Record, new: Option<NewProvider>) -> Result<Self> {
        if let Some(new) = new {
            let bound = !matches!(actor, Actor::Operator);
            return Self::new(app, record.tenant(), new, bound);
        }
        let provider = providers(app, record).map_err(locked_out)?.pop();
        Ok(Self {
            provider: provider.ok_or_else(|| Error::not_found("key"))?,
            settings: record.newest.provider.clone(),
            credential: record.newest.credential.clone(),
            bound: record.newest.bound,
        })
    }

    async fn wrap(&self, key: &TenantKey) -> Result<Version> {
        let wrapped = key.wrap(&self.provider).await;
        let wrapped = wrapped.map_err(|error| self.refused(&error))?;
        Ok(self.holding(key.version(), wrapped))
    }

    async fn unwrap(&self, tenant: TenantId, stored: &Version) -> Result<TenantKey, KeyError> {
        TenantKey::unwrap(&self.provider, tenant, stored.version, &stored.wrapped).await
    }

    fn refused(&self, error: &KeyError) -> Error {
        refused(error, self.settings.field_behind(error))
    }

    fn holding(&self, version: u32, wrapped: Vec<u8>) -> Version {
        Version {
            version,
            provider: self.settings.clone(),
            credential: self.credential.clone(),
            wrapped,
            bound: self.bound,
        }
    }
}

/// Moves the key to another provider. Leaving the appliance begins a rekey, because the
/// appliance and its backups can unwrap the present version for ever.
pub async fn set(app: &App, actor: &Actor, tenant: TenantId, new: NewProvider) -> Result<()> {
    let record = settled(app, actor, tenant).await?;
    if record.is_held_by_appliance() && new.settings != Settings::Appliance {
        begin_rekey(app, actor, tenant, Some(new)).await
    } else {
        wrap_again(app, actor, &record, Some(new)).await
    }
}

/// Wraps the key again, under the newest version of the provider's key.
pub async fn rewrap(app: &App, actor: &Actor, tenant: TenantId) -> Result<()> {
    wrap_again(app, actor, &settled(app, actor, tenant).await?, None).await
}

async fn wrap_again(
    app: &App,
    actor: &Actor,
    record: &Record,
    new: Option<NewProvider>,
) -> Result<()> {
    let tenant = record.tenant();
    let may_have_moved = new
        .as_ref()
        .is_some_and(|new| new.settings != Settings::Appliance);
    let candidate = Candidate::choose(app, actor, record, new)?;
    let key = match answer(app, tenant, Purpose::Admin).await? {
        Ok(mut keys) => keys.pop().ok_or_else(|| Error::not_found("key"))?,
        // The same key may be found at a new address, or behind a new CA.
        Err(old) if may_have_moved => {
            candidate
                .unwrap(tenant, &record.newest)
                .await
                .map_err(|new| {
                    let field = candidate.settings.field_behind(&new);
                    let (old, new) = (old.reason(), new.reason());
                    let cause = format!(
                        "neither the old settings ({old}) nor the new ({new}) unwrap the key"
                    );
                    refused(cause, field)
                })?
        }
        Err(error) => return Err(locked_out(error)),
    };
    tracing::debug!(step = "rewrap.unwrapped");
    let version = candidate.wrap(&key).await?;
    tracing::debug!(step = "rewrap.proven");
    replace(app, actor, record, "key.rewrap", &[version]).await
}

/// Stores the next version beside the present one, wrapped by `new` or by the present provider.
pub async fn begin_rekey(
    app: &App,
    actor: &Actor,
    tenant: TenantId,
    new: Option<NewProvider>,
) -> Result<()> {
    let record = settled(app, actor, tenant).await?;
    let candidate = Candidate::choose(app, actor, &record, new)?;
    // The data can be sealed again only if the present version opens.
    answer(app, tenant, Purpose::Rekey)
        .await?
        .map_err(locked_out)?;
    let key = TenantKey::generate(tenant, record.newest.version + 1);
    let version = candidate.wrap(&key).await?;
    tracing::debug!(step = "begin_rekey.proven");
    replace(app, actor, &record, "key.begin_rekey", &[version]).await
}

/// Drops the old version with its provider's settings. It takes a system transaction.
pub async fn finish_rekey(tx: &mut PgConnection, tenant: TenantId) -> Result<()> {
    let mut standing = Standing::lock(tx, tenant).await?;
    standing.revision += 1;
    standing.store(tx).await?;
    sqlx::query(
        "DELETE FROM tenant_keys
         WHERE tenant_id = $1 AND version < (SELECT max(version) FROM tenant_keys WHERE tenant_id = $1)",
    )
    .bind(tenant)
    .execute(tx)
    .await?;
    Ok(())
}

/// Needs nothing of the old credential, so it works while the key is revoked.
pub async fn replace_credential(
    app: &App,
    actor: &Actor,
    tenant: TenantId,
    new: NewCredential,
) -> Result<()> {
    let record = load(app, actor, tenant).await?;
    let stored = match (new.retiring, &record.retiring) {
        (false, _) => &record.newest,
        (true, Some(retiring)) => retiring,
        (true, None) => return Err(Error::invalid("no rekey is under way")),
    };
    let mut settings = stored.provider.clone();
    match (&mut settings, new.approle) {
        (Settings::Appliance, _) => {
            return Err(Error::invalid(
                "the appliance holds this key, and needs no credential",
            ));
        }
        (Settings::Vault(vault), Some(approle)) => vault.approle = Some(approle),
        (Settings::Pkcs11(_), Some(_)) => return Err(Error::invalid("an HSM has no AppRole")),
        (_, None) => {}
    }
    let credential = Some(new.credential);
    let candidate = Candidate::new(
        app,
        tenant,
        NewProvider {
            settings,
            credential,
        },
        stored.bound,
    )?;
    let opened = candidate.unwrap(tenant, stored).await;
    opened.map_err(|error| candidate.refused(&error))?;

    let same_provider = record
        .versions()
        .filter(|other| other.provider == stored.provider);
    let updated = |old: &Version| candidate.holding(old.version, old.wrapped.clone());
    let versions: Vec<_> = same_provider.map(updated).collect();
    replace(app, actor, &record, "key.replace_credential", &versions).await
}

pub(super) async fn load(app: &App, actor: &Actor, tenant: TenantId) -> Result<Record> {
    actor.require(Right::Administer(tenant))?;
    Record::load(app, tenant).await
}

/// The record of a key that has one version.
async fn settled(app: &App, actor: &Actor, tenant: TenantId) -> Result<Record> {
    let record = load(app, actor, tenant).await?;
    let busy = || {
        Error::new(
            Code::Conflict,
            "a rekey is under way; wait until it is done",
        )
    };
    record.retiring.is_none().then_some(record).ok_or_else(busy)
}

/// Puts proven versions in force.
async fn replace(
    app: &App,
    actor: &Actor,
    record: &Record,
    action: &'static str,
    versions: &[Version],
) -> Result<()> {
    let tenant = record.tenant();
    let mut tx = app.db.system().await?;
    let mut standing = Standing::lock(&mut tx, tenant).await?;
    if standing.revision != record.standing.revision {
        let detail = "someone else changed the key meanwhile; look at its status, and try again";
        return Err(Error::new(Code::Conflict, detail));
    }
    if (versions.iter()).any(|new| new.version > record.newest.version) {
        crate::backup::hold::check_may_rekey(&mut tx).await?;
    }
    standing.revision += 1;
    // The operator's revocation is undone only by name.
    standing.halted &= record.is_held_by_appliance();
    standing.store(&mut tx).await?;
    for version in versions {
        version.store(&mut tx, tenant).await?;
        let detail =
            json!({ "version": version.version, "provider": version.provider.to_string() });
        let entry = Entry::new(action, tenant).detail(detail);
        audit::record(app, &mut tx, tenant, actor, entry).await?;
    }
    let step = action.trim_start_matches("key.");
    tracing::debug!(step = format!("{step}.written"));
    tx.commit().await?;
    tracing::debug!(step = format!("{step}.committed"));
    // Whatever the provider says now is in the status.
    answer(app, tenant, Purpose::Admin).await.map(drop)
}

/// The new settings do not work.
fn refused(cause: impl ToString, field: Option<&'static str>) -> Error {
    let mut error = Error::invalid(format!("{}; nothing was changed", cause.to_string()));
    error.field = field;
    error
}

/// The settings in force do not work. Unlike an app, an admin is told why.
pub(super) fn locked_out(error: KeyError) -> Error {
    let detail = error.to_string();
    Error::new(Error::from(error).code, detail)
}
