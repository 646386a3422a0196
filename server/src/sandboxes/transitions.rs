//! Pause, suspend, resume and rollback.

use bulkhead_protocol::{NodeId, SandboxId, SnapshotId};
use futures::{FutureExt, StreamExt, stream};
use serde_json::json;
use time::OffsetDateTime;

use super::{
    Cause, Claim, Operation, Sandbox, State, Target,
    start::{restart, restart_from_base},
};
use crate::{
    Actor, App, Caller, Code, Error, Result,
    events::EventType,
    keys,
    snapshots::{self, Order, SnapshotKind},
    volumes,
};

const SUSPENDS_AT_ONCE: usize = 4;

pub async fn pause(app: &App, caller: &Caller, id: SandboxId) -> Result<Sandbox> {
    Operation::Pause
        .request(app, caller, id, |claim| claim.pause(None).boxed())
        .await
}

pub async fn suspend(app: &App, caller: &Caller, id: SandboxId) -> Result<Sandbox> {
    Operation::Suspend
        .request(app, caller, id, |claim| claim.suspend(None).boxed())
        .await
}

/// A failed sandbox can name the snapshot to resume from.
pub async fn resume(
    app: &App,
    caller: &Caller,
    id: SandboxId,
    from: Option<SnapshotId>,
) -> Result<Sandbox> {
    Operation::Resume
        .request(app, caller, id, move |claim| match from {
            None => claim.resume().boxed(),
            Some(from) => claim.resume_from(from).boxed(),
        })
        .await
}

pub async fn rollback(
    app: &App,
    caller: &Caller,
    id: SandboxId,
    to: SnapshotId,
) -> Result<Sandbox> {
    Operation::Rollback
        .request(app, caller, id, move |claim| {
            claim.rewind(to, Cause::Rollback).boxed()
        })
        .await
}

/// Suspends everything on a node that is shutting down, and returns how many sandboxes that was.
/// One that fails does not keep the others from being saved.
pub async fn suspend_node(app: &App, node: NodeId) -> Result<u32> {
    let targets: Vec<Target> =
        sqlx::query_as("SELECT tenant_id, id FROM sandboxes WHERE node_id = $1 AND holds_memory")
            .bind(node)
            .fetch_all(&mut *app.db.connection().await?)
            .await?;
    let suspend = |target| {
        Operation::Suspend.perform(app, Actor::Operator, target, move |claim| {
            async move {
                // It may have been moved while this waited for its turn.
                if claim.sandbox.node_id == node {
                    claim.suspend(Some("its node was shut down".into())).await?;
                }
                Ok(())
            }
            .boxed()
        })
    };
    let suspends: Vec<_> = targets.into_iter().map(suspend).collect();
    let results: Vec<_> = stream::iter(suspends)
        .buffer_unordered(SUSPENDS_AT_ONCE)
        .collect()
        .await;
    results
        .into_iter()
        .try_fold(0, |count, result| match result {
            Ok(()) => Ok(count + 1),
            Err(error) if matches!(error.code, Code::NotFound | Code::InvalidState) => Ok(count),
            Err(error) => Err(error),
        })
}

impl Claim {
    pub async fn pause(&mut self, reason: Option<String>) -> Result<Sandbox> {
        match self.sandbox.state {
            State::Paused => {}
            State::Running => {
                self.vm().await?.set_paused(true).await?;
                let data = json!({ "reason": reason });
                let paused = self.sandbox.with_state(State::Paused, reason);
                self.transition(paused, EventType::Paused, data).await?;
            }
            _ => return Err(self.sandbox.cannot("pause")),
        }
        Ok(self.sandbox.clone())
    }

    pub async fn suspend(&mut self, reason: Option<String>) -> Result<Sandbox> {
        self.suspend_with(reason, true).await
    }

    /// Without `memory`, it boots from its disk when it resumes.
    pub async fn suspend_with(&mut self, reason: Option<String>, memory: bool) -> Result<Sandbox> {
        match self.sandbox.state {
            State::Suspended => {}
            State::Running | State::Paused => {
                let order = Order {
                    event: Some((EventType::Suspended, json!({ "reason": reason }))),
                    next: Some(self.sandbox.with_state(State::Suspended, reason)),
                    memory,
                    ..SnapshotKind::Suspend.order()
                };
                snapshots::take(self, order).await?;
                self.discard_vm().await;
            }
            _ => return Err(self.sandbox.cannot("suspend")),
        }
        Ok(self.sandbox.clone())
    }

    pub async fn resume(&mut self) -> Result<Sandbox> {
        self.sandbox.check_not_quarantined()?;
        match self.sandbox.state {
            State::Running => {}
            State::Paused => {
                // The node has its keys, but like any start this needs the provider's word.
                keys::for_node(&self.app, self.sandbox.tenant_id, self.sandbox.node_id).await?;
                self.vm().await?.set_paused(false).await?;
                let running = self.sandbox.with_state(State::Running, None);
                self.transition(running, EventType::Resumed, json!({}))
                    .await?;
            }
            State::Suspended | State::Failed => restart_from_base(self, Cause::Resume).await?,
            State::Creating => return Err(self.sandbox.cannot("resume")),
        }
        Ok(self.sandbox.clone())
    }

    /// Makes the sandbox run, for a call that needs its guest, if its policy allows that.
    pub async fn wake(&mut self, action: &str) -> Result<()> {
        self.sandbox.check_wakeable(action)?;
        self.resume().await.map(drop)
    }

    async fn resume_from(&mut self, snapshot: SnapshotId) -> Result<Sandbox> {
        if self.sandbox.state != State::Failed {
            let detail =
                "only a failed sandbox can resume from a chosen `snapshot`; use rollback instead";
            return Err(Error::new(Code::InvalidState, detail));
        }
        self.rewind(snapshot, Cause::Resume).await
    }

    pub async fn rewind(&mut self, to: SnapshotId, cause: Cause) -> Result<Sandbox> {
        let mut tx = self.app.db.tenant(self.sandbox.tenant_id).await?;
        let target = snapshots::find_in(&mut tx, self.sandbox.app_id, to).await?;
        if target.sandbox_id != self.sandbox.id && Some(to) != self.sandbox.parent_snapshot {
            return Err(Error::invalid(
                "that `snapshot` is of another sandbox; create a new sandbox from it instead",
            ));
        }
        self.unsettled = true;
        self.reload(&mut tx).await?;
        let mounts = volumes::reserve_for_rollback(&mut tx, &self.sandbox, &target).await?;
        tx.commit().await?;

        if self.sandbox.state.has_vm() {
            snapshots::take(self, SnapshotKind::Rollback.order()).await?;
        }
        restart(self, Some(&target), mounts, cause).await?;
        Ok(self.sandbox.clone())
    }

    /// Stops a VM that the row no longer stands for. If that fails, the node's next heartbeat
    /// gives the VM away.
    pub async fn discard_vm(&mut self) {
        match async { Ok::<_, Error>(self.vm().await?.stop().await?) }.await {
            Ok(()) => self.step("stopped"),
            Err(error) => {
                tracing::warn!(sandbox = %self.sandbox.id, %error, "left a VM to the reconciler")
            }
        }
    }
}

impl Sandbox {
    pub fn check_wakeable(&self, action: &str) -> Result<()> {
        let now = OffsetDateTime::now_utc();
        if self.term.is_as_good_as_deleted(now) {
            return Err(super::not_found());
        }
        let wakes = self.policy.wake_on_access || self.term.is_current(now);
        match self.state {
            State::Running if !wakes && self.term.has_lapsed(now) => {
                Err(self.with_state(State::Suspended, None).cannot(action))
            }
            State::Running => Ok(()),
            State::Paused | State::Suspended if wakes => Ok(()),
            _ => Err(self.cannot(action)),
        }
    }
}
