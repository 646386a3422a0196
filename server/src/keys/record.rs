//! What the database knows of a key. All times are by its clock.

use std::time::Duration;

use bulkhead_kms::{Credential, Settings};
use bulkhead_protocol::TenantId;
use serde::{Deserialize, Serialize};
use sqlx::{FromRow, PgConnection, types::Json};
use time::OffsetDateTime;
use utoipa::ToSchema;

use crate::{App, Error, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema, sqlx::Type)]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
pub enum KeyState {
    Active,
    /// The provider refuses.
    Revoked,
    /// The provider gives no answer.
    Unreachable,
}

impl KeyState {
    pub(super) const ALL: [Self; 3] = [Self::Active, Self::Revoked, Self::Unreachable];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Active => "active",
            Self::Revoked => "revoked",
            Self::Unreachable => "unreachable",
        }
    }
}

/// A row of `key_states`, and when it was read.
#[derive(Debug, Clone, FromRow)]
pub(super) struct Standing {
    pub tenant_id: TenantId,
    pub state: KeyState,
    pub reason: Option<String>,
    pub halted: bool,
    pub revision: i64,
    #[sqlx(try_from = "i32")]
    pub grace_s: u32,
    pub checked_at: OffsetDateTime,
    pub succeeded_at: OffsetDateTime,
    pub now: OffsetDateTime,
}

impl Standing {
    /// A server that hangs with the lock loses its session, before the others' look-ups time out.
    pub(super) async fn lock(tx: &mut PgConnection, tenant: TenantId) -> Result<Self> {
        sqlx::query_as(
            // The time is taken after the wait for the lock, so no stored check is later.
            "SELECT *, clock_timestamp() AS now,
                    set_config('idle_in_transaction_session_timeout', '20s', true)
             FROM (SELECT * FROM key_states WHERE tenant_id = $1 FOR NO KEY UPDATE) locked",
        )
        .bind(tenant)
        .fetch_optional(tx)
        .await?
        .ok_or_else(|| Error::not_found("tenant"))
    }

    pub(super) async fn store(&self, tx: &mut PgConnection) -> Result<()> {
        sqlx::query(
            "UPDATE key_states SET state = $2, reason = $3, halted = $4, revision = $5,
                                   grace_s = $6, checked_at = $7, succeeded_at = $8
             WHERE tenant_id = $1",
        )
        .bind(self.tenant_id)
        .bind(self.state)
        .bind(&self.reason)
        .bind(self.halted)
        .bind(self.revision)
        .bind(self.grace_s.cast_signed())
        .bind(self.checked_at)
        .bind(self.succeeded_at)
        .execute(tx)
        .await?;
        Ok(())
    }

    pub(super) fn grace(&self) -> Duration {
        Duration::from_secs(self.grace_s.into())
    }

    pub(super) fn remaining(&self) -> Duration {
        let since_success = (self.now - self.succeeded_at).try_into();
        match self.state {
            KeyState::Revoked => Duration::ZERO,
            _ => self
                .grace()
                .saturating_sub(since_success.unwrap_or_default()),
        }
    }
}

/// A row of `tenant_keys`.
#[derive(Debug, Clone, FromRow)]
pub(super) struct Version {
    #[sqlx(try_from = "i32")]
    pub version: u32,
    #[sqlx(json)]
    pub provider: Settings,
    pub credential: Option<Vec<u8>>,
    pub wrapped: Vec<u8>,
    /// The operator's bounds apply to the provider, since a tenant's admin chose it.
    pub bound: bool,
}

impl Version {
    pub(super) async fn store(&self, tx: &mut PgConnection, tenant: TenantId) -> Result<()> {
        sqlx::query(
            "INSERT INTO tenant_keys (tenant_id, version, provider, credential, wrapped, bound)
             VALUES ($1, $2, $3, $4, $5, $6)
             ON CONFLICT (tenant_id, version)
             DO UPDATE SET provider = $3, credential = $4, wrapped = $5, bound = $6",
        )
        .bind(tenant)
        .bind(self.version.cast_signed())
        .bind(Json(&self.provider))
        .bind(&self.credential)
        .bind(&self.wrapped)
        .bind(self.bound)
        .execute(tx)
        .await?;
        Ok(())
    }

    pub(super) fn open_credential(
        &self,
        app: &App,
        tenant: TenantId,
    ) -> Result<Option<Credential>> {
        let open = |sealed| {
            let context = credential_context(tenant, &self.provider);
            let text = app.appliance_key.secrets().open(&context, sealed)?;
            Credential::from_file(&text).map_err(Error::internal)
        };
        self.credential.as_deref().map(open).transpose()
    }
}

pub(super) fn seal_credential(
    app: &App,
    tenant: TenantId,
    provider: &Settings,
    credential: &Credential,
) -> Result<Vec<u8>> {
    let (key, context) = (
        app.appliance_key.secrets(),
        credential_context(tenant, provider),
    );
    Ok(key.seal(&context, credential.expose().as_bytes())?)
}

/// Names where the credential is sent, so that a change in the database cannot send it elsewhere.
fn credential_context(tenant: TenantId, provider: &Settings) -> String {
    let destination = match provider {
        Settings::Appliance => "",
        Settings::Vault(vault) => &vault.address,
        Settings::Pkcs11(hsm) => &hsm.module,
    };
    format!("key-credential/{tenant}/{}/{destination}", provider.kind())
}

#[derive(Debug, Clone)]
pub(super) struct Record {
    pub standing: Standing,
    /// The version that a rekey is replacing.
    pub retiring: Option<Version>,
    pub newest: Version,
}

#[derive(FromRow)]
struct Row {
    #[sqlx(flatten)]
    standing: Standing,
    #[sqlx(flatten)]
    version: Version,
}

macro_rules! rows_where {
    ($condition:literal) => {
        sqlx::query_as::<_, Row>(concat!(
            "SELECT *, statement_timestamp() AS now FROM key_states JOIN tenant_keys USING (tenant_id)
             WHERE ", $condition, " ORDER BY tenant_id, version"
        ))
    };
}

impl Record {
    /// Every request comes this way, and PostgreSQL would plan `ANY` anew for each.
    pub(super) async fn load(app: &App, tenant: TenantId) -> Result<Self> {
        let query = rows_where!("tenant_id = $1").bind(tenant);
        let rows = query.fetch_all(&mut *app.db.lookup().await?).await?;
        Self::of(&rows).ok_or_else(|| Error::not_found("tenant"))
    }

    pub(super) async fn load_many(
        connection: &mut PgConnection,
        tenants: &[TenantId],
    ) -> Result<Vec<Self>> {
        let query = rows_where!("tenant_id = ANY($1)").bind(tenants);
        let rows = query.fetch_all(connection).await?;
        let tenants = rows.chunk_by(|a, b| a.standing.tenant_id == b.standing.tenant_id);
        Ok(tenants.filter_map(Self::of).collect())
    }

    fn of(rows: &[Row]) -> Option<Self> {
        let (newest, older) = rows.split_last()?;
        Some(Self {
            standing: newest.standing.clone(),
            retiring: older.last().map(|row| row.version.clone()),
            newest: newest.version.clone(),
        })
    }

    pub(super) fn tenant(&self) -> TenantId {
        self.standing.tenant_id
    }

    /// Oldest first.
    pub(super) fn versions(&self) -> impl Iterator<Item = &Version> {
        self.retiring.iter().chain([&self.newest])
    }

    pub(super) fn is_held_by_appliance(&self) -> bool {
        self.versions()
            .any(|version| version.provider == Settings::Appliance)
    }

    pub(super) fn lease(&self) -> KeyLease {
        KeyLease {
            tenant: self.tenant(),
            state: self.standing.state,
            version: self.newest.version,
            retiring: self.retiring.as_ref().map(|old| old.version),
            remaining: self.standing.remaining(),
        }
    }
}

/// For how long a tenant's key may stay in use without another word from its provider.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct KeyLease {
    pub tenant: TenantId,
    pub state: KeyState,
    /// The newest version.
    pub version: u32,
    /// The version that a rekey is replacing.
    pub retiring: Option<u32>,
    /// What is left of the grace period since the last success; nothing once it is revoked.
    pub remaining: Duration,
}

/// Asks no provider. Tenants that do not exist are left out.
pub async fn leases(connection: &mut PgConnection, tenants: &[TenantId]) -> Result<Vec<KeyLease>> {
    let records = Record::load_many(connection, tenants).await?;
    Ok(records.iter().map(Record::lease).collect())
}
