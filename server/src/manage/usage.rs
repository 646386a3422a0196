//! What tenants have used over time. Every server samples it, and each half hour keeps its peak.

use bulkhead_protocol::TenantId;
use serde::{Deserialize, Serialize};
use sqlx::{FromRow, PgConnection};
use time::OffsetDateTime;
use utoipa::ToSchema;

use crate::{Actor, App, Result, Right};

const HALF_HOUR_S: u32 = 30 * 60;

/// In the terms of the quotas.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, ToSchema, FromRow)]
pub struct Usage {
    /// Those that have a VM.
    pub sandboxes: i64,
    pub vcpus: i64,
    pub memory_mib: i64,
    pub disk_mib: i64,
    pub snapshot_mib: i64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Span {
    #[default]
    Day,
    Week,
    Month,
}

impl Span {
    /// The seconds from one point to the next, and the number of points.
    fn steps(self) -> (u32, i32) {
        match self {
            Self::Day => (HALF_HOUR_S, 48),
            Self::Week => (6 * HALF_HOUR_S, 56),
            Self::Month => (24 * HALF_HOUR_S, 60),
        }
    }
}

#[derive(Debug, Serialize, ToSchema)]
#[schema(as = UsageHistory)]
pub struct History {
    pub step_s: u32,
    /// Oldest first, without gaps. The last is the step that is under way.
    pub points: Vec<Point>,
}

#[derive(Debug, Serialize, ToSchema, FromRow)]
#[schema(as = UsagePoint)]
pub struct Point {
    /// When the step begins.
    #[serde(with = "time::serde::rfc3339")]
    pub at: OffsetDateTime,
    /// For the whole appliance, the sum of its tenants' peaks.
    #[sqlx(flatten)]
    pub peak: Usage,
    /// Sandboxes created.
    pub created: i64,
    /// Commands started.
    pub commands: i64,
}

/// Of one tenant, or of the whole appliance.
pub async fn history(
    app: &App,
    actor: &Actor,
    tenant: Option<TenantId>,
    span: Span,
) -> Result<History> {
    actor
        .require(Right::Operate)
        .or_else(|refusal| actor.require(Right::Inspect(tenant.ok_or(refusal)?)))?;
    let (step_s, points) = span.steps();
    let points = sqlx::query_as(
        "WITH steps AS (
             SELECT date_bin($2, now(), 'epoch') - n * $2 AS at FROM generate_series(0, $3 - 1) n
         ), peaks AS (
             SELECT date_bin($2, at, 'epoch') AS at, max(sandboxes) AS sandboxes, max(vcpus) AS vcpus,
                    max(memory_mib) AS memory_mib, max(disk_mib) AS disk_mib, max(snapshot_mib) AS snapshot_mib
             FROM (SELECT at, tenant_id, sandboxes, vcpus, memory_mib, disk_mib, snapshot_mib FROM usage_peaks
                   UNION ALL SELECT now(), * FROM current_usage) samples
             WHERE ($1::text IS NULL OR tenant_id = $1) AND at >= now() - $3 * $2 GROUP BY 1, tenant_id
         ), acts AS (
             SELECT date_bin($2, at, 'epoch') AS at, sum(created)::bigint AS created, sum(commands)::bigint AS commands
             FROM (SELECT at, tenant_id, created, commands FROM usage_peaks
                   UNION ALL SELECT at, tenant_id, (action = 'sandbox.create')::integer, (action = 'command.start')::integer
                   FROM audit_entries WHERE seq IS NULL) counts
             WHERE ($1::text IS NULL OR tenant_id = $1) AND at >= now() - $3 * $2 GROUP BY 1
         )
         SELECT at, coalesce(sum(sandboxes), 0)::bigint AS sandboxes, coalesce(sum(vcpus), 0)::bigint AS vcpus,
                coalesce(sum(memory_mib), 0)::bigint AS memory_mib, coalesce(sum(disk_mib), 0)::bigint AS disk_mib,
                coalesce(sum(snapshot_mib), 0)::bigint AS snapshot_mib,
                coalesce(max(created), 0) AS created, coalesce(max(commands), 0) AS commands
         FROM steps LEFT JOIN peaks USING (at) LEFT JOIN acts USING (at) GROUP BY at ORDER BY at",
    )
    .bind(tenant)
    .bind(std::time::Duration::from_secs(step_s.into()))
    .bind(points)
    .fetch_all(&mut *app.db.connection().await?)
    .await?;
    Ok(History { step_s, points })
}

pub(crate) async fn sample(app: &App) -> Result<()> {
    sqlx::query(
        "INSERT INTO usage_peaks AS old (at, tenant_id, sandboxes, vcpus, memory_mib, disk_mib, snapshot_mib)
         SELECT date_bin('30 min', now(), 'epoch'), * FROM current_usage
         WHERE disk_mib + snapshot_mib > 0 ORDER BY tenant_id
         ON CONFLICT (tenant_id, at) DO UPDATE SET
             sandboxes = greatest(old.sandboxes, excluded.sandboxes),
             vcpus = greatest(old.vcpus, excluded.vcpus),
             memory_mib = greatest(old.memory_mib, excluded.memory_mib),
             disk_mib = greatest(old.disk_mib, excluded.disk_mib),
             snapshot_mib = greatest(old.snapshot_mib, excluded.snapshot_mib)",
    )
    .execute(&mut *app.db.chore().await?)
    .await?;
    Ok(())
}

/// Counts these audit entries, in the transaction that seals them. It waits for no tenant's deletion.
pub(crate) async fn tally(tx: &mut PgConnection, entries: &[i64]) -> Result<()> {
    sqlx::query(
        "WITH acts AS (SELECT * FROM audit_entries WHERE id = ANY($1) AND action IN ('sandbox.create', 'command.start'))
         INSERT INTO usage_peaks AS old
         SELECT tenant_id, date_bin('30 min', at, 'epoch'), 0, 0, 0, 0, 0,
                count(*) FILTER (WHERE action = 'sandbox.create'), count(*) FILTER (WHERE action = 'command.start')
         FROM acts WHERE tenant_id IN (
             SELECT id FROM tenants WHERE id IN (SELECT tenant_id FROM acts) FOR KEY SHARE SKIP LOCKED)
         GROUP BY 1, 2 ORDER BY 1, 2
         ON CONFLICT (tenant_id, at) DO UPDATE SET
             created = old.created + excluded.created, commands = old.commands + excluded.commands",
    )
    .bind(entries)
    .execute(tx)
    .await?;
    Ok(())
}

pub(super) async fn expire(app: &App) -> Result<()> {
    sqlx::query("DELETE FROM usage_peaks WHERE at < now() - interval '31 days'")
        .execute(&mut *app.db.connection().await?)
        .await?;
    Ok(())
}
