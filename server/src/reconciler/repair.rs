//! Putting one sandbox right, under its claim, after a failure or a crash of anything.

use std::mem;

use bulkhead_protocol::node::VmStatus;
use futures::future::BoxFuture;
use serde_json::json;
use time::{Duration, OffsetDateTime};

use super::plan::{Repair, repairs};
use crate::{
    Actor, Code, Error, Result, custody,
    events::EventType,
    sandboxes::{self, Cause, Claim, Sandbox, State, restart_from_base},
    snapshots, volumes,
};

/// A sandbox fails after this many recoveries in a row that did not last.
const MAX_CRASHES: i32 = 5;
/// A recovery has lasted once its VM has run for this long, or has been saved in a snapshot.
const LASTED_AFTER: Duration = Duration::minutes(5);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Settled {
    Matches,
    /// The row stands for a VM, and the node has none.
    NeedsRecovery,
    Removed,
}

/// Settles a sandbox, and brings it back if its VM is gone.
pub fn repair(claim: &mut Claim) -> BoxFuture<'_, Result<()>> {
    Box::pin(async move {
        match settle(claim).await? {
            Settled::Matches => Ok(()),
            Settled::Removed => Err(sandboxes::not_found()),
            Settled::NeedsRecovery => {
                let actor = mem::replace(&mut claim.actor, Actor::System);
                let recovered = recover(claim).await;
                claim.actor = actor;
                recovered
            }
        }
    })
}

/// Undoes, in the database and on the node, whatever was begun and not committed.
pub fn settle(claim: &mut Claim) -> BoxFuture<'_, Result<Settled>> {
    Box::pin(async move {
        let interrupted = claim.unsettled;
        // The look comes before the check of the claim, so it cannot show a later holder's VM.
        let seen = look(claim).await;
        let exists = tidy_rows(claim).await?;
        let wanted = claim.sandbox.expected_vm().filter(|_| exists);
        let seen = match seen {
            Ok(seen) => seen,
            // A VM that should not be there will show in a heartbeat.
            Err(_) if wanted.is_none() => None,
            Err(error) => return Err(error),
        };

        let mut settled = if exists {
            Settled::Matches
        } else {
            Settled::Removed
        };
        for repair in repairs(wanted.as_ref(), seen.as_ref(), interrupted) {
            tracing::info!(sandbox = %claim.sandbox.id, ?repair, "repairing");
            match repair {
                Repair::Stop(generation) => {
                    let vm = claim.node().await?.vm(claim.sandbox.id, generation);
                    vm.stop().await?;
                }
                Repair::Recover => settled = Settled::NeedsRecovery,
                Repair::SetPaused(paused) => claim.vm().await?.set_paused(paused).await?,
                Repair::Eject(slot) => {
                    let vm = claim.vm().await?;
                    despite_guest(vm.unmount(slot).await.map_err(Error::from))?;
                    vm.detach(slot).await?;
                }
                Repair::Mount(slot) => {
                    let mount = claim.sandbox.mounts.iter().find(|mount| mount.slot == slot);
                    if let Some(mount) = mount.cloned() {
                        despite_guest(volumes::plug_in(claim, &mount).await)?;
                    }
                }
            }
        }
        claim.unsettled = settled == Settled::NeedsRecovery;
        Ok(settled)
    })
}

/// A node that is given up has no VM that will ever run again.
async fn look(claim: &mut Claim) -> Result<Option<VmStatus>> {
    if claim.check_for_loss().await? {
        return Ok(None);
    }
    Ok(claim.node().await?.look(claim.sandbox.id).await?)
}

/// Returns whether the sandbox is still there.
async fn tidy_rows(claim: &mut Claim) -> Result<bool> {
    let mut tx = claim.begin().await?;
    let Some(mut sandbox) = claim.reload(&mut tx).await? else {
        return Ok(false);
    };
    let was_created = sandbox.state != State::Creating;
    if was_created {
        (sandbox.starting, sandbox.starting_from) = (false, None);
        claim.save(&mut tx, &sandbox).await?;
        volumes::release_unmounted(&mut tx, &sandbox).await?;
        snapshots::abandon_pending(&mut tx, &sandbox).await?;
    } else {
        sandboxes::remove(&mut tx, &sandbox).await?;
    }
    claim.commit(tx, sandbox).await?;
    Ok(was_created)
}

/// A guest that refuses or hangs must not keep its sandbox from being suspended or rolled back.
fn despite_guest(result: Result<()>) -> Result<()> {
    result.or_else(|error| match error.code {
        Code::Conflict | Code::SandboxUnreachable => Ok(()),
        _ => Err(error),
    })
}

async fn recover(claim: &mut Claim) -> Result<()> {
    if custody::suspend_if_locked(claim).await? {
        claim.unsettled = false;
        return Ok(());
    }
    // A new VM would run before it could be frozen.
    if claim.sandbox.quarantined {
        return fail(claim, "its VM died while it was in quarantine".into()).await;
    }
    claim.sandbox.crashes = crashes_in_a_row(&claim.sandbox, OffsetDateTime::now_utc());
    if claim.sandbox.crashes >= MAX_CRASHES && !claim.has_lost_node() {
        let reason = format!("its VM died soon after each of {MAX_CRASHES} recoveries in a row");
        return fail(claim, reason).await;
    }
    let Err(error) = restart_from_base(claim, Cause::Recovery).await else {
        if claim.sandbox.state == State::Paused {
            claim.vm().await?.set_paused(true).await?;
        }
        claim.unsettled = false;
        return Ok(());
    };
    // While it has found no other node, its own may yet come back.
    if is_outage(error.code) || claim.has_lost_node() {
        return Err(error);
    }
    claim.sandbox.crashes += 1;
    if error.code == Code::SnapshotDamaged || claim.sandbox.crashes >= MAX_CRASHES {
        tracing::error!(sandbox = %claim.sandbox.id, %error, "cannot recover a sandbox");
        return fail(
            claim,
            format!("its VM died, and could not be restored: {}", error.detail),
        )
        .await;
    }
    let mut tx = claim.begin().await?;
    claim.save(&mut tx, &claim.sandbox).await?;
    tx.commit().await?;
    Err(error)
}

fn crashes_in_a_row(sandbox: &Sandbox, now: OffsetDateTime) -> i32 {
    let lasted = (sandbox.last_start.as_ref()).is_some_and(|start| now - start.at >= LASTED_AFTER);
    let tried_since = sandbox.issued > sandbox.generation;
    if lasted && !tried_since {
        0
    } else {
        sandbox.crashes
    }
}

/// Something else is down, which is no reason to give a sandbox up.
fn is_outage(code: Code) -> bool {
    use Code::{DatabaseUnavailable, KeyUnavailable, NodeUnavailable, StoreUnavailable};
    matches!(
        code,
        DatabaseUnavailable | KeyUnavailable | NodeUnavailable | StoreUnavailable
    )
}

async fn fail(claim: &mut Claim, reason: String) -> Result<()> {
    let data = json!({ "reason": reason });
    let failed = Sandbox {
        starting: false,
        starting_from: None,
        displaced: claim.displaced(),
        ..claim.sandbox.with_state(State::Failed, Some(reason))
    };
    claim.transition(failed, EventType::Failed, data).await?;
    claim.unsettled = false;
    Ok(())
}
