//! The idle time-out, the maximum lifetime and the term. The SQL function `overdue` decides what is due.

use std::time::Duration;

use bulkhead_protocol::NodeId;
use futures::FutureExt;

use super::{Claim, Operation, Target};
use crate::{Actor, App, Result, lifecycle::Due};

/// After an outage of the database, every server first has this long to tell what is in use.
const SETTLE_FOR: Duration = Duration::from_secs(3);

#[derive(Debug, sqlx::Type)]
#[sqlx(type_name = "text", rename_all = "snake_case")]
enum Overdue {
    Quarantine,
    Term,
    Retention,
    Expire,
    Suspend,
    Pause,
    Delete,
}

/// Takes up one sandbox whose time is up. If its time-out fails, it comes up again in 30 s.
///
/// A busy sandbox is passed over: waiting for it, or for its own time-out that is still under
/// way, would take the room of other tenants' time-outs.
pub async fn next_due(app: &App, busy: Vec<NodeId>) -> Result<Option<Due>> {
    if app.db.was_down_within(SETTLE_FOR) {
        return Ok(None);
    }
    let due = sqlx::query_as(
        "UPDATE sandboxes SET timed_out_at = now() WHERE id = (
             SELECT id FROM sandboxes s
             WHERE (holds_memory OR max_lifetime_s > 0 OR ends_at IS NOT NULL OR keep_aside_s IS NOT NULL)
                 AND overdue(s, now()) IS NOT NULL AND NOT is_present(claimed_by) AND node_id <> ALL($1)
                 AND (timed_out_at IS NULL OR timed_out_at < now() - interval '30 s')
             ORDER BY active_at LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED)
         RETURNING tenant_id, id, node_id",
    )
    .bind(busy);
    Ok(due.fetch_optional(&mut *app.db.chore().await?).await?)
}

pub async fn enforce(app: App, target: Target) -> Result<()> {
    // Or a call that has just begun would bring the sandbox up again at once.
    super::activity::flush(&app).await?;
    Operation::Timeout
        .perform(&app, Actor::System, target, |claim| {
            enforce_claimed(claim).boxed()
        })
        .await?;
    let done = sqlx::query("UPDATE sandboxes SET timed_out_at = NULL WHERE id = $1");
    done.bind(target.id)
        .execute(&mut *app.db.connection().await?)
        .await?;
    Ok(())
}

/// Looks again, since the sandbox may have been used or changed while this waited for its turn.
async fn enforce_claimed(claim: &mut Claim) -> Result<()> {
    let overdue = sqlx::query_scalar("SELECT overdue(s, now()) FROM sandboxes s WHERE id = $1")
        .bind(claim.sandbox.id)
        .fetch_one(&mut *claim.app.db.connection().await?)
        .await?;
    let policy = claim.sandbox.policy;
    let idle = Some(format!("it was idle for {} s", policy.idle_timeout_s));
    match overdue {
        None => Ok(()),
        Some(Overdue::Quarantine) => claim.put_away().await,
        Some(Overdue::Term) => claim.end_term().await,
        Some(Overdue::Retention) => {
            let reason = "it was paused for as long as it was to be kept";
            claim.delete(Some(reason.into())).await
        }
        Some(Overdue::Expire) => {
            let reason = format!(
                "it reached its maximum lifetime of {} s",
                policy.max_lifetime_s
            );
            claim.delete(Some(reason)).await
        }
        Some(_) if claim.app.lifecycle.activity.is_in_use(claim.sandbox.id) => Ok(()),
        Some(Overdue::Suspend) => claim.suspend(idle).await.map(drop),
        Some(Overdue::Pause) => claim.pause(idle).await.map(drop),
        Some(Overdue::Delete) => claim.delete(idle).await,
    }
}
