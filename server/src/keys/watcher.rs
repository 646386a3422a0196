//! Checks every tenant's key every few seconds, so that a revocation needs no request to be noticed.
//!
//! A server claims the checks that are due, so several servers share them. Each check is a task of
//! its own, and a provider that hangs holds up only its tenant's next check.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use bulkhead_protocol::TenantId;

use super::{
    ask::{Purpose, answer},
    record::Record,
};
use crate::{App, Code, Result, app::locked, run::every};

const CHECK_INTERVAL: Duration = Duration::from_secs(2);
const TICK: Duration = Duration::from_millis(500);

type InFlight = Arc<Mutex<HashSet<TenantId>>>;

/// It never returns.
pub async fn watch(app: &App) {
    let check_and_follow = || async {
        let in_flight = InFlight::default();
        tokio::join!(
            every(TICK, "check tenants' keys", || async {
                start_checks(app, &in_flight).await.and(follow(app).await)
            }),
            every(CHECK_INTERVAL, "count tenants' keys", || async {
                app.keys.metrics.refresh(&mut *app.db.chore().await?).await
            }),
        )
    };
    tokio::join!(
        app.db.between_outages(check_and_follow),
        // Apart from the others, because this must happen while the database hangs too.
        every(TICK, "wipe tenants' keys", || async {
            app.keys.expire(Instant::now());
            Ok(())
        }),
    );
}

async fn start_checks(app: &App, in_flight: &InFlight) -> Result<()> {
    let busy: Vec<_> = locked(in_flight).iter().copied().collect();
    let due: Vec<TenantId> = sqlx::query_scalar(
        "UPDATE key_states SET claimed_at = now() WHERE tenant_id IN (
             SELECT tenant_id FROM key_states
             WHERE NOT halted AND tenant_id <> ALL($1)
               AND claimed_at NOT BETWEEN now() - $2 AND now() + $2
             FOR NO KEY UPDATE SKIP LOCKED)
         RETURNING tenant_id",
    )
    .bind(busy)
    .bind(CHECK_INTERVAL)
    .fetch_all(&mut *app.db.lookup().await?)
    .await?;

    locked(in_flight).extend(&due);
    for tenant in due {
        let (app, in_flight) = (app.clone(), in_flight.clone());
        tokio::spawn(async move {
            if let Err(error) = answer(&app, tenant, Purpose::Watch).await
                && !matches!(error.code, Code::DatabaseUnavailable | Code::NotFound)
            {
                tracing::error!(%tenant, %error, "cannot check a tenant's key");
            }
            locked(&in_flight).remove(&tenant);
        });
    }
    Ok(())
}

async fn follow(app: &App) -> Result<()> {
    let mut connection = app.db.lookup().await?;
    let (tenants, read) = (app.keys.tenants(), Instant::now());
    let records = Record::load_many(&mut connection, &tenants).await?;
    let records: HashMap<_, _> = records
        .iter()
        .map(|record| (record.tenant(), record))
        .collect();
    for tenant in tenants {
        app.keys.follow(tenant, records.get(&tenant).copied(), read);
    }
    Ok(())
}
