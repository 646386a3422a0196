//! Tenants, with their quotas and settings.

use std::num::NonZeroU32;

use bulkhead_protocol::TenantId;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use sqlx::{FromRow, PgConnection, types::Json};
use time::OffsetDateTime;
use utoipa::ToSchema;

use crate::{
    Actor, App, Code, Error, PublicPorts, Result,
    api::extract,
    audit::{self, Entry},
    keys, names, sandboxes,
};

const GIB: u64 = 1024;

#[derive(Debug, Clone, Serialize, Deserialize, FromRow)]
pub struct Tenant {
    pub id: TenantId,
    pub name: String,
    #[sqlx(json)]
    pub quotas: Quotas,
    #[sqlx(json)]
    pub settings: Settings,
    #[serde(with = "time::serde::rfc3339")]
    pub created_at: OffsetDateTime,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Quotas {
    /// Sandboxes that have a VM. Their vCPUs and memory count towards the next two.
    pub sandboxes: u64,
    pub vcpus: u64,
    pub memory_mib: u64,
    /// The sizes of all disks and volumes.
    pub disk_mib: u64,
    /// What snapshots take up in the store.
    pub snapshot_mib: u64,
    #[schema(value_type = u32, minimum = 1)]
    pub requests_per_s: NonZeroU32,
}

impl Default for Quotas {
    fn default() -> Self {
        Self {
            sandboxes: 200,
            vcpus: 400,
            memory_mib: 256 * GIB,
            disk_mib: 2048 * GIB,
            snapshot_mib: 500 * GIB,
            requests_per_s: NonZeroU32::new(1000).unwrap_or(NonZeroU32::MIN),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Quota {
    Sandboxes,
    Vcpus,
    MemoryMib,
    DiskMib,
    SnapshotMib,
}

impl Quotas {
    /// Refuses if `total`, the usage with the request included, is past the quota.
    pub fn check(&self, quota: Quota, total: u64) -> Result<()> {
        let (name, limit, remedy) = match quota {
            Quota::Sandboxes => ("sandboxes", self.sandboxes, "suspend or delete a sandbox"),
            Quota::Vcpus => ("vcpus", self.vcpus, "suspend or delete a sandbox"),
            Quota::MemoryMib => ("memory_mib", self.memory_mib, "suspend or delete a sandbox"),
            Quota::DiskMib => ("disk_mib", self.disk_mib, "delete a sandbox or volume"),
            Quota::SnapshotMib => ("snapshot_mib", self.snapshot_mib, "delete snapshots"),
        };
        if total <= limit {
            return Ok(());
        }
        let detail = format!(
            "the tenant's quota `{name}` is {limit}, and this would need {total}; {remedy}, or \
             ask the operator to raise it"
        );
        Err(Error::new(Code::QuotaExceeded, detail))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Settings {
    /// Between an active sandbox's rolling snapshots.
    pub snapshot_interval_s: u32,
    /// How long rolling snapshots are kept.
    pub snapshot_retention_s: u32,
    /// Keeps every rolling snapshot for that long, instead of thinning them out with age.
    pub keep_all_snapshots: bool,
    /// VMs kept ready for each template and size in use.
    pub warm_pool: u8,
    pub public_ports: PublicPorts,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            snapshot_interval_s: 60,
            snapshot_retention_s: 7 * Self::DAY,
            keep_all_snapshots: false,
            warm_pool: 1,
            public_ports: PublicPorts::default(),
        }
    }
}

impl Settings {
    const DAY: u32 = 24 * 60 * 60;

    fn check(&self) -> Result<()> {
        let within = |name, value, range| {
            let checked = sandboxes::within(name, value, range);
            checked.map(drop).map_err(|error| error.in_field(name))
        };
        let (interval, retention) = (self.snapshot_interval_s, self.snapshot_retention_s);
        within("snapshot_interval_s", interval, 1..=Self::DAY)?;
        within("snapshot_retention_s", retention, 1..=3650 * Self::DAY)?;
        within("warm_pool", self.warm_pool.into(), 0..=100)
    }
}

pub async fn get(connection: &mut PgConnection, tenant: TenantId) -> Result<Tenant> {
    let query = sqlx::query_as("SELECT * FROM tenants WHERE id = $1");
    Ok(query.bind(tenant).fetch_one(connection).await?)
}

/// Makes every other caller for this tenant wait until the transaction ends, so that two requests
/// cannot both fit into what is left of a quota.
pub async fn lock(connection: &mut PgConnection, tenant: TenantId) -> Result<Tenant> {
    let query = sqlx::query_as("SELECT * FROM tenants WHERE id = $1 FOR NO KEY UPDATE");
    Ok(query.bind(tenant).fetch_one(connection).await?)
}

pub async fn list(connection: &mut PgConnection) -> Result<Vec<Tenant>> {
    let query = sqlx::query_as("SELECT * FROM tenants ORDER BY name");
    Ok(query.fetch_all(connection).await?)
}

pub(crate) async fn named(app: &App, name: &str) -> Result<TenantId> {
    let detail = || format!("there is no tenant {name:?}; `bulkhead tenant ls` lists them");
    sqlx::query_scalar("SELECT id FROM tenants WHERE name = $1")
        .bind(name)
        .fetch_optional(&mut *app.db.lookup().await?)
        .await?
        .ok_or_else(|| Error::new(Code::NotFound, detail()))
}

pub(crate) async fn create(app: &App, actor: &Actor, name: &str) -> Result<Tenant> {
    names::check("tenant", name)?;
    let mut tx = app.db.system().await?;
    let tenant: Tenant = sqlx::query_as(
        "INSERT INTO tenants (id, name, quotas, settings) VALUES ($1, $2, $3, $4)
         ON CONFLICT DO NOTHING RETURNING *",
    )
    .bind(TenantId::random())
    .bind(name)
    .bind(Json(Quotas::default()))
    .bind(Json(Settings::default()))
    .fetch_optional(&mut *tx)
    .await?
    .ok_or_else(|| Error::new(Code::Conflict, format!("tenant {name:?} exists already")))?;
    keys::create(app, &mut tx, tenant.id).await?;

    let entry = Entry::new("tenant.create", tenant.id).detail(json!({ "name": name }));
    audit::record(app, &mut tx, tenant.id, actor, entry.clone()).await?;
    audit::record(app, &mut tx, audit::Chain::Operator, actor, entry).await?;
    tx.commit().await?;
    Ok(tenant)
}

/// `changes` has new values under the names of quotas and settings.
pub(crate) async fn change(
    app: &App,
    actor: &Actor,
    id: TenantId,
    changes: Map<String, Value>,
) -> Result<Tenant> {
    let mut tx = app.db.system().await?;
    let mut tenant = lock(&mut tx, id).await?;
    (tenant.quotas, tenant.settings) = changed(tenant.quotas, tenant.settings, &changes)?;
    sqlx::query("UPDATE tenants SET quotas = $2, settings = $3 WHERE id = $1")
        .bind(id)
        .bind(Json(tenant.quotas))
        .bind(Json(tenant.settings))
        .execute(&mut *tx)
        .await?;
    let entry = Entry::new("tenant.change", id).detail(changes.into());
    if actor.tenant().is_none() {
        audit::record(app, &mut tx, audit::Chain::Operator, actor, entry.clone()).await?;
    }
    audit::record(app, &mut tx, id, actor, entry).await?;
    tx.commit().await?;
    Ok(tenant)
}

fn changed(
    quotas: Quotas,
    settings: Settings,
    changes: &Map<String, Value>,
) -> Result<(Quotas, Settings)> {
    let (mut quotas, mut settings) = (json!(quotas), json!(settings));
    for (name, value) in changes {
        let field = quotas.get_mut(name).or(settings.get_mut(name));
        *field.ok_or_else(|| extract::unknown("quota or setting", name))? = value.clone();
    }
    let settings: Settings = extract::deserialize(settings)?;
    settings.check()?;
    Ok((extract::deserialize(quotas)?, settings))
}
