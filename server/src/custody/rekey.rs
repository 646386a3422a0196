//! Moving a tenant to a new version of its key, once [`keys::begin_rekey`] has stored one.
//!
//! ```text
//! suspend ─► snapshots ─► secrets ─► the old key is dropped ─► containers ─► resume
//! └──────────── nothing starts ───────────────────────────┘
//! ```
//!
//! Every step can be repeated, and the old key stays until nothing needs it. So after a crash or
//! an outage any server takes the work up at the step that it had reached.

use std::{pin::pin, time::Duration};

use bulkhead_protocol::{SandboxId, TenantId, node::ContainerId};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::{FromRow, PgConnection};
use tokio::time::sleep;
use utoipa::ToSchema;

use super::{destroy_everywhere, reseal};
use crate::{
    Actor, App, Code, Error, Result,
    audit::{self, Entry},
    keys,
    sandboxes::{Operation, Target},
};

const RETRY_AFTER: Duration = Duration::from_secs(2);
const SANDBOXES_AT_ONCE: usize = 4;
const OBJECTS_PER_REPORT: usize = 100;
pub(super) const REASON: &str = "Its tenant's key was being replaced.";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema, sqlx::Type)]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
pub enum RekeyStep {
    Suspend,
    Snapshots,
    Secrets,
    Containers,
    Resume,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema, FromRow)]
pub struct RekeyProgress {
    pub step: RekeyStep,
    /// Of the snapshot store's objects.
    pub done: i64,
    pub total: i64,
    /// Why the step is being tried again.
    pub error: Option<String>,
}

#[derive(Debug, FromRow)]
struct Rekey {
    tenant_id: TenantId,
    #[sqlx(try_from = "i32")]
    old_version: u32,
    step: RekeyStep,
    to_resume: Vec<SandboxId>,
}

pub async fn progress(db: &mut PgConnection, tenant: TenantId) -> Result<Option<RekeyProgress>> {
    let query = sqlx::query_as("SELECT * FROM rekeys WHERE tenant_id = $1");
    Ok(query.bind(tenant).fetch_optional(db).await?)
}

/// Whether nothing of the tenant can start until its rekey has got further.
pub(super) async fn blocks_starts(app: &App, tenant: TenantId) -> Result<bool> {
    let leases = keys::leases(&mut *app.db.lookup().await?, &[tenant]).await?;
    Ok(leases.iter().any(|lease| lease.retiring.is_some()))
}

/// Starts work on each rekey that no live server has.
pub(super) async fn take_up(app: &App) -> Result<()> {
    let mut db = app.db.chore().await?;
    sqlx::query(
        "INSERT INTO rekeys (tenant_id, old_version)
         SELECT tenant_id, min(version) FROM tenant_keys GROUP BY tenant_id HAVING count(*) > 1
         ON CONFLICT DO NOTHING",
    )
    .execute(&mut *db)
    .await?;
    let free = sqlx::query_scalar(
        "UPDATE rekeys SET worker = $1 WHERE worker = $1 OR NOT is_present(worker) RETURNING tenant_id",
    );
    for tenant in free
        .bind(app.lifecycle.presence)
        .fetch_all(&mut *db)
        .await?
    {
        if let Some(turn) = app.lifecycle.rekeys.take_if_free(tenant) {
            let own = app.clone();
            app.tasks.spawn(async move {
                own.shutdown.run_until_cancelled(work(&own, tenant)).await;
                drop(turn);
            });
        }
    }
    Ok(())
}

async fn work(app: &App, tenant: TenantId) {
    if let Err(error) = carry_on(app, tenant).await {
        tracing::warn!(%tenant, %error, "a rekey has stopped, and will be tried again");
        let note = sqlx::query("UPDATE rekeys SET error = $2 WHERE tenant_id = $1");
        // The log has it in any case.
        let _ = note
            .bind(tenant)
            .bind(&*error.detail)
            .execute(app.db.pool())
            .await;
        sleep(RETRY_AFTER).await;
    }
}

async fn carry_on(app: &App, tenant: TenantId) -> Result<()> {
    loop {
        let own = sqlx::query_as("SELECT * FROM rekeys WHERE tenant_id = $1 AND worker = $2");
        let own: Option<Rekey> = own
            .bind(tenant)
            .bind(app.lifecycle.presence)
            .fetch_optional(app.db.pool())
            .await?;
        let Some(rekey) = own else { return Ok(()) };
        match rekey.step {
            RekeyStep::Suspend => rekey.suspend(app).await?,
            RekeyStep::Snapshots => rekey.reseal_snapshots(app).await?,
            RekeyStep::Secrets => reseal::secrets(app, tenant, rekey.old_version).await?,
            RekeyStep::Containers => {
                destroy_everywhere(
                    app,
                    ContainerId {
                        tenant,
                        key_version: rekey.old_version,
                    },
                )
                .await?
            }
            RekeyStep::Resume => rekey.resume(app).await?,
        }
        tracing::debug!(step = format!("rekey.{:?}", rekey.step).to_lowercase());
        rekey.advance(app).await?;
    }
}

impl Rekey {
    /// A start asks for the key only after its row holds memory, so none is missed.
    async fn suspend(&self, app: &App) -> Result<()> {
        let targets: Vec<Target> = sqlx::query_as(
            "WITH noted AS (
                 UPDATE rekeys SET to_resume = ARRAY(
                     SELECT unnest(to_resume) UNION SELECT id FROM sandboxes WHERE tenant_id = $1 AND state = 'running')
                 WHERE tenant_id = $1)
             SELECT tenant_id, id FROM sandboxes WHERE tenant_id = $1 AND (holds_memory OR saved_on_node)",
        )
        .bind(self.tenant_id)
        .fetch_all(app.db.pool())
        .await?;
        let suspend = |target| {
            Operation::Rekey.perform(app, Actor::System, target, |claim| {
                claim.suspend(Some(REASON.into())).boxed()
            })
        };
        for_each(targets, suspend, |code| {
            matches!(code, Code::NotFound | Code::InvalidState)
        })
        .await
    }

    async fn reseal_snapshots(&self, app: &App) -> Result<()> {
        let (tenant, version) = (self.tenant_id, self.old_version);
        let inventory = app.store.inventory(tenant).await?;
        let (old, new) = (
            keys::unwrap(app, tenant, version).await?,
            keys::unwrap(app, tenant, version + 1).await?,
        );
        let (mut done, total) = (0, inventory.object_count());
        let mut batches = pin!(
            inventory
                .reseal(
                    (old.version(), &old.snapshots()),
                    (new.version(), &new.snapshots())
                )
                .try_chunks(OBJECTS_PER_REPORT)
        );
        while let Some(batch) = batches
            .try_next()
            .await
            .map_err(|failed| Error::store(failed.1))?
        {
            done += batch.len();
            // Stops the work, and drops its keys, if they are revoked meanwhile.
            keys::secrets(app, tenant).await?;
            sqlx::query(
                "UPDATE rekeys SET done = $2, total = $3, error = NULL WHERE tenant_id = $1",
            )
            .bind(tenant)
            .bind(i64::try_from(done).map_err(Error::internal)?)
            .bind(i64::try_from(total).map_err(Error::internal)?)
            .execute(app.db.pool())
            .await?;
            tracing::debug!(step = "rekey.some_snapshots");
        }
        Ok(())
    }

    /// A sandbox that cannot start again stays suspended, with the reason.
    async fn resume(&self, app: &App) -> Result<()> {
        let targets = self.to_resume.iter().map(|&id| Target {
            tenant_id: self.tenant_id,
            id,
        });
        let resume = |target| {
            Operation::Rekey.perform(app, Actor::System, target, |claim| {
                // Its app may have done something else with it by now.
                let is_waiting = (claim.sandbox.reason.as_ref())
                    .is_some_and(|reason| reason.starts_with(REASON));
                async move {
                    if is_waiting {
                        claim.resume().await.map(drop)
                    } else {
                        Ok(())
                    }
                }
                .boxed()
            })
        };
        for_each(targets.collect(), resume, |code| {
            !matches!(code, Code::NodeUnavailable | Code::DatabaseUnavailable)
        })
        .await
    }

    /// Commits this step as done, unless another server has taken over.
    async fn advance(&self, app: &App) -> Result<()> {
        let tenant = self.tenant_id;
        let mut tx = app.db.system().await?;
        let next = match self.step {
            RekeyStep::Suspend => Some(RekeyStep::Snapshots),
            RekeyStep::Snapshots => Some(RekeyStep::Secrets),
            RekeyStep::Secrets => Some(RekeyStep::Containers),
            RekeyStep::Containers => Some(RekeyStep::Resume),
            RekeyStep::Resume => None,
        };
        let statement = match next {
            Some(_) => {
                "UPDATE rekeys SET step = $3, error = NULL WHERE tenant_id = $1 AND worker = $2"
            }
            None => "DELETE FROM rekeys WHERE tenant_id = $1 AND worker = $2 AND $3::text IS NULL",
        };
        let moved = sqlx::query(statement)
            .bind(tenant)
            .bind(app.lifecycle.presence)
            .bind(next);
        if moved.execute(&mut *tx).await?.rows_affected() == 0 {
            return Ok(());
        }
        if self.step == RekeyStep::Secrets {
            keys::finish_rekey(&mut tx, tenant).await?;
            let entry = Entry::new("key.finish_rekey", tenant)
                .detail(json!({ "dropped_version": self.old_version }));
            audit::record(app, &mut tx, tenant, &Actor::System, entry).await?;
        }
        Ok(tx.commit().await?)
    }
}

/// Tries every sandbox, then fails with the first error that is not `harmless`.
async fn for_each<T, F: Future<Output = Result<T>>>(
    targets: Vec<Target>,
    operate: impl Fn(Target) -> F,
    harmless: fn(Code) -> bool,
) -> Result<()> {
    let results: Vec<_> = stream::iter(targets)
        .map(operate)
        .buffer_unordered(SANDBOXES_AT_ONCE)
        .collect()
        .await;
    results
        .into_iter()
        .filter_map(Result::err)
        .find(|error| !harmless(error.code))
        .map_or(Ok(()), Err)
}
