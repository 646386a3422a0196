//! How every lifecycle operation runs: in a task of its own, under the sandbox's claim.

use std::{fmt, time::Instant};

use bulkhead_protocol::SandboxId;
use futures::future::BoxFuture;
use serde::Serialize;
use tracing::Instrument;

use super::{Claim, Target};
use crate::{Actor, App, Caller, Error, Result, Scope, custody, reconciler};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    Create,
    Pause,
    Suspend,
    Resume,
    Snapshot,
    Fork,
    Rollback,
    Attach,
    Detach,
    Delete,
    Rolling,
    Timeout,
    Term,
    Repair,
    Rekey,
    Backup,
    Move,
    Failover,
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// What an operation does once it has the claim.
pub trait Work<T>:
    for<'a> FnOnce(&'a mut Claim) -> BoxFuture<'a, Result<T>> + Send + 'static
{
}

impl<T, F> Work<T> for F where
    F: for<'a> FnOnce(&'a mut Claim) -> BoxFuture<'a, Result<T>> + Send + 'static
{
}

impl Operation {
    /// These lose none of its state. Starting or thawing its VM is refused whoever asks.
    fn may_touch_quarantined(self) -> bool {
        use Operation::{Backup, Failover, Pause, Rekey, Repair, Rolling, Suspend, Timeout};
        matches!(
            self,
            Pause | Suspend | Rolling | Timeout | Repair | Rekey | Backup | Failover
        )
    }

    /// Runs `work` on one of the caller's sandboxes.
    pub async fn request<T: Send + 'static>(
        self,
        app: &App,
        caller: &Caller,
        id: SandboxId,
        work: impl Work<T>,
    ) -> Result<T> {
        caller.require(Scope::Lifecycle)?;
        // Before waiting, so that someone else's sandbox never shows as busy.
        let target = super::find(app, caller, id).await?.target();
        self.perform(app, caller.actor(), target, work).await
    }

    pub async fn perform<T: Send + 'static>(
        self,
        app: &App,
        actor: Actor,
        target: Target,
        work: impl Work<T>,
    ) -> Result<T> {
        let own = app.clone();
        let task = async move {
            let mut claim = Claim::wait(&own, actor, self, target).await?;
            claim.step("claimed");
            if !self.may_touch_quarantined() {
                claim.sandbox.check_not_quarantined()?;
            }
            // A sandbox that is going needs no new VM, and can go while its node is away.
            if claim.unsettled && self != Self::Delete {
                reconciler::repair(&mut claim).await?;
            }
            let result = async {
                // All that a deletion keeps of a sandbox is its volumes.
                if self != Self::Delete || !claim.sandbox.mounts.is_empty() {
                    custody::store_saved(&mut claim).await?;
                }
                work(&mut claim).await
            }
            .await;
            claim.conclude(result.is_ok()).await;
            result
        };
        self.detached(app, task).await
    }

    /// Finishes `task` even if the caller hangs up.
    pub(super) async fn detached<T: Send + 'static>(
        self,
        app: &App,
        task: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let metrics = app.lifecycle.metrics.clone();
        let measured = async move {
            let began = Instant::now();
            let result = task.await;
            metrics.operation(self, result.is_ok(), began.elapsed());
            result
        };
        let finished = app.tasks.spawn(measured.in_current_span()).await;
        finished.map_err(Error::internal)?
    }
}

impl Claim {
    /// A failure is undone like a crash: by making the node match what was committed. What cannot
    /// be put right now stays marked for the reconciler.
    pub(super) async fn conclude(&mut self, succeeded: bool) {
        if succeeded {
            self.unsettled = false;
        } else if self.unsettled
            && let Err(error) = reconciler::settle(self).await
        {
            tracing::warn!(sandbox = %self.sandbox.id, %error, "left a failed operation to the reconciler");
        }
    }
}
