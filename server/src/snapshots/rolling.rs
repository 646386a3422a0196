//! The snapshots that running sandboxes get without asking.

use bulkhead_protocol::NodeId;
use futures::FutureExt;
use serde_json::json;

use super::{SnapshotKind, take};
use crate::{
    Actor, App, Result,
    events::{self, EventType},
    lifecycle::Due,
    sandboxes::{Claim, Operation, State, Target},
    tenants::Settings,
};

/// Takes up the sandbox that has waited longest. Its next interval counts from now, so sandboxes
/// that were started together and had to queue stay apart from then on.
pub async fn next_due(app: &App, busy: Vec<NodeId>) -> Result<Option<Due>> {
    let due = sqlx::query_as(
        "UPDATE sandboxes SET rolled_at = now() WHERE id = (
             SELECT s.id FROM sandboxes s JOIN tenants t ON t.id = s.tenant_id
             WHERE s.holds_memory AND s.state = 'running' AND s.rolling_snapshots AND s.claimed_by IS NULL
                 AND s.node_id <> ALL($2) AND s.rolled_at + make_interval(secs =>
                     coalesce((t.settings->'snapshot_interval_s')::bigint, $1)) <= now()
             ORDER BY s.rolled_at LIMIT 1 FOR NO KEY UPDATE OF s SKIP LOCKED)
         RETURNING tenant_id, id, node_id",
    );
    let due = due
        .bind(i64::from(Settings::default().snapshot_interval_s))
        .bind(busy);
    Ok(due.fetch_optional(&mut *app.db.chore().await?).await?)
}

pub async fn roll(app: App, target: Target) -> Result<()> {
    Operation::Rolling
        .perform(&app, Actor::System, target, |claim| {
            roll_claimed(claim).boxed()
        })
        .await
}

/// No caller sees a failure, so an event tells the app that its sandbox is not being saved.
async fn roll_claimed(claim: &mut Claim) -> Result<()> {
    if claim.sandbox.state != State::Running {
        return Ok(());
    }
    let Err(error) = take(claim, SnapshotKind::Rolling.order()).await else {
        return Ok(());
    };
    let data = json!({ "code": error.code, "detail": error.detail });
    let mut tx = claim.app.db.tenant(claim.sandbox.tenant_id).await?;
    events::record(&mut tx, &claim.sandbox, EventType::SnapshotFailed, data).await?;
    tx.commit().await?;
    Err(error)
}
