//! Starting a VM, which is the same for create, resume, rollback, recovery and a move.
//!
//! A generation is recorded as issued, then started, then committed. Only a committed one is
//! ever acknowledged or sent a command, so after a crash the others can simply be stopped.

use std::time::Duration;

use bulkhead_protocol::{
    Env,
    node::{Generation, Source, Start, TEMPLATES_VERSION},
};
use serde_json::json;
use time::OffsetDateTime;

use super::{Cause, Claim, Displaced, LastStart, Sandbox, State};
use crate::{
    Result,
    events::EventType,
    keys,
    manage::quarantine,
    nodes,
    scheduling::placement::{self, Boot, Need},
    snapshots::{self, Snapshot},
    tenants,
    usage::Usage,
    volumes::{self, Mounted},
};

/// How long a start that boots waits for the ready command of its image.
const READY_PATIENCE: Duration = Duration::from_secs(180);

/// What a new VM is restored from.
#[derive(Debug, Clone, Copy)]
pub enum Origin<'a> {
    /// Without a number, the node's pool stays as it is.
    Template {
        warm_pool: Option<u8>,
    },
    Snapshot(&'a Snapshot),
    /// A tenant's own template.
    Built {
        snapshot: &'a Snapshot,
        warm_pool: Option<u8>,
    },
}

impl<'a> Origin<'a> {
    pub fn snapshot(self) -> Option<&'a Snapshot> {
        match self {
            Self::Template { .. } => None,
            Self::Snapshot(snapshot) | Self::Built { snapshot, .. } => Some(snapshot),
        }
    }
}

/// Starts the issued generation. Returns the row as it should be committed, but for its state.
pub async fn launch(
    claim: &mut Claim,
    origin: Origin<'_>,
    env: Env,
    cause: Cause,
) -> Result<Sandbox> {
    let node = claim.node().await?;
    let sandbox = &claim.sandbox;
    let source = match origin {
        Origin::Template { warm_pool } => Source::Template {
            name: sandbox.shape.template.clone(),
            warm_pool,
        },
        Origin::Snapshot(snapshot) | Origin::Built { snapshot, .. } => Source::Snapshot {
            id: snapshot.files_id,
            platform: snapshot.platform.clone(),
            boot: !snapshot.has_memory || snapshot.shape.size() != sandbox.shape.size(),
            mounts: snapshot.mounts.iter().map(Mounted::mount).collect(),
            relative: sandbox
                .base
                .or(sandbox.boot)
                .filter(|base| *base != snapshot.id),
            warm_pool: match origin {
                Origin::Built { warm_pool, .. } => warm_pool,
                _ => None,
            },
        },
    };
    if matches!(source, Source::Snapshot { boot: true, .. }) && node.version < TEMPLATES_VERSION {
        return Err(nodes::too_old());
    }
    let start = Start {
        keys: keys::for_node(&claim.app, sandbox.tenant_id, sandbox.node_id).await?,
        size: sandbox.shape.size(),
        source,
        env,
        authorities: crate::network::authority::for_guests(&claim.app),
    };
    claim.step("keyed");
    let started = node.vm(sandbox.id, sandbox.issued).start(&start).await?;
    claim.step("started");
    if started.booted {
        // A sandbox whose programs do not come up is still its owner's to look into.
        let vm = node.vm(sandbox.id, sandbox.issued);
        let _ = crate::guest::ready(&vm, READY_PATIENCE).await;
    }

    let (at, from) = (OffsetDateTime::now_utc(), origin.snapshot());
    let good_as_of = from.map(|snapshot| snapshot.created_at);
    let good_as_of = good_as_of.or((cause == Cause::Recovery).then_some(sandbox.created_at));
    let base = from.map(|snapshot| snapshot.id);
    Ok(Sandbox {
        generation: sandbox.issued,
        starting: false,
        starting_from: None,
        displaced: None,
        base,
        boot: if base.is_none() {
            Some(started.base)
        } else {
            sandbox.boot
        },
        software: match from {
            Some(from) => from.software.restored(started.software, !started.booted),
            None => started.software,
        },
        last_start: Some(LastStart {
            cause,
            at,
            snapshot: base,
            snapshot_age_s: good_as_of.map(|then| (at - then).as_seconds_f64().max(0.0)),
            memory_restored: !started.booted,
            node_lost: sandbox.displaced == Some(Displaced::NodeLost),
        }),
        ..sandbox.clone()
    })
}

/// Gives a sandbox a new VM from `from`, with these volumes, and commits it.
pub async fn restart(
    claim: &mut Claim,
    from: Option<&Snapshot>,
    mounts: Vec<Mounted>,
    cause: Cause,
) -> Result<()> {
    let env = claim.sandbox.env(&claim.app).await?;
    let origin = issue(claim, from, cause).await?;
    let cause = match (cause, claim.sandbox.displaced) {
        (Cause::Recovery, Some(Displaced::Moved)) => Cause::Move,
        _ => cause,
    };
    let mut next = Sandbox {
        mounts,
        reason: (claim.sandbox.reason.clone()).filter(|_| cause == Cause::Move),
        ..launch(claim, origin, env, cause).await?
    };
    let mut data = json!(next.last_start);
    let event = match cause {
        Cause::Recovery => EventType::Recovered,
        Cause::Move => EventType::Moved,
        Cause::Create | Cause::Resume => EventType::Resumed,
        Cause::Rollback => {
            data["undo"] = json!(claim.sandbox.base);
            EventType::RolledBack
        }
    };
    match cause {
        Cause::Recovery if !next.last_start.as_ref().is_some_and(|it| it.node_lost) => {
            next.crashes += 1;
        }
        Cause::Recovery | Cause::Move => {}
        _ => (next.state, next.crashes) = (State::Running, 0),
    }

    let mut tx = claim.begin().await?;
    claim.save(&mut tx, &next).await?;
    if let Some(snapshot) = from {
        volumes::advance(&mut tx, next.id, &next.mounts, snapshot.files_id).await?;
    }
    volumes::release_unmounted(&mut tx, &next).await?;
    claim.announce(&mut tx, event, data).await?;
    claim.commit(tx, next).await?;
    claim.step("committed");
    Ok(())
}

/// Restarts a sandbox as it was at its last snapshot, or from its template if it has none.
pub async fn restart_from_base(claim: &mut Claim, cause: Cause) -> Result<()> {
    let base = snapshots::base_of(&claim.app, &claim.sandbox).await?;
    restart(claim, base.as_ref(), claim.sandbox.mounts.clone(), cause).await
}

/// Records the next generation and its node. A sandbox that has no VM also needs quota.
async fn issue<'a>(
    claim: &mut Claim,
    from: Option<&'a Snapshot>,
    cause: Cause,
) -> Result<Origin<'a>> {
    let has_vm = claim.sandbox.state.has_vm();
    if !has_vm {
        rule_out_stray(claim).await?;
    }
    let mut next = Sandbox {
        issued: Generation(claim.sandbox.issued.0 + 1),
        starting: true,
        starting_from: from.map(|snapshot| snapshot.id),
        ..claim.sandbox.clone()
    };
    let mut tx = claim.begin().await?;
    let tenant = tenants::lock(&mut tx, next.tenant_id).await?;
    quarantine::check(&mut tx, next.tenant_id, next.app_id, Some(next.id)).await?;
    if !has_vm {
        Usage::of(&mut tx, next.tenant_id)
            .await?
            .check_vms(&tenant.quotas, &next.shape, 1)?;
    } else if cause == Cause::Move {
        next.displaced = Some(Displaced::Moved);
    } else {
        next.displaced = claim.displaced();
    }
    if !has_vm || cause == Cause::Move || claim.has_lost_node() {
        let boot = match cause {
            Cause::Move => Boot::Never,
            _ => Boot::IfNoneLoads,
        };
        let need = Need {
            tenant: next.tenant_id,
            memory_mib: next.shape.memory_mib,
            template: from.is_none().then_some(&next.shape.template),
            image: from.and_then(|from| from.image(&next.shape, boot)),
            prefer: Some(next.node_id),
            is_build: false,
        };
        let place = placement::place_one(&mut tx, need).await?;
        (next.node_id, next.vmm) = (place.node, place.vmm);
    }
    if let Some(snapshot) = from {
        snapshots::pin(&mut tx, snapshot.id).await?;
    }
    claim.save(&mut tx, &next).await?;
    claim.commit(tx, next).await?;
    claim.step("issued");
    let warm_pool = Some(tenant.settings.warm_pool);
    Ok(from.map_or(Origin::Template { warm_pool }, Origin::Snapshot))
}

/// A start that was never committed may have left a VM running, or be still on its way.
async fn rule_out_stray(claim: &mut Claim) -> Result<()> {
    let Sandbox { id, issued, .. } = claim.sandbox;
    if issued == claim.sandbox.generation || claim.check_for_loss().await? {
        return Ok(());
    }
    Ok(claim.node().await?.vm(id, issued).stop().await?)
}
