//! What becomes of a tenant's data when its key is taken away, replaced or destroyed.
//!
//! [`crate::keys`] knows the state of each key. This module acts on it, through the answer to each
//! node's heartbeat: a container stays unlocked only while its key lease is renewed.

mod deletion;
pub mod rekey;
mod reseal;
mod saved;

use std::{collections::HashMap, time::Duration};

use bulkhead_protocol::{
    NodeId, TenantId,
    node::{ContainerId, RUN_LEASE, Saved, Verdict},
};
use sqlx::PgConnection;

pub use self::{
    deletion::delete_tenant,
    saved::{store_saved, suspend_if_locked},
};
use crate::{
    App, Result,
    keys::{self, KeyLease, KeyState},
    node_client::NodeClient,
    nodes,
    run::every,
};

const CHORE_INTERVAL: Duration = Duration::from_secs(1);

/// Carries rekeys and deletions through, also those that another server began. Never returns.
pub async fn run(app: &App) {
    tokio::join!(
        every(CHORE_INTERVAL, "look for rekeys", || rekey::take_up(app)),
        every(10 * CHORE_INTERVAL, "sweep deleted tenants", || {
            deletion::sweep_all(app)
        }),
    );
}

/// Answers a heartbeat's list of containers, and takes up the VMs that the node has saved.
pub async fn heartbeat(
    app: &App,
    node: NodeId,
    containers: Vec<ContainerId>,
    saved: Vec<Saved>,
) -> Result<Vec<(ContainerId, Verdict)>> {
    let tenants: Vec<_> = containers
        .iter()
        .map(|container| container.tenant)
        .collect();
    let mut db = app.db.lookup().await?;
    let leases = keys::leases(&mut db, &tenants).await?;
    let leases: HashMap<TenantId, KeyLease> = leases
        .into_iter()
        .map(|lease| (lease.tenant, lease))
        .collect();
    let deleted = match tenants.iter().all(|tenant| leases.contains_key(tenant)) {
        true => Vec::new(),
        false => deletion::deleted_among(&mut db, &tenants).await?,
    };
    let departed = departed_among(&mut db, node, &tenants).await?;
    drop(db);

    let is_active = |tenant| {
        leases
            .get(&tenant)
            .is_some_and(|lease| lease.state == KeyState::Active)
    };
    saved::follow_up(app, node, saved, is_active).await?;
    let judge =
        |id: ContainerId| match verdict(id, leases.get(&id.tenant), deleted.contains(&id.tenant)) {
            Verdict::Keep { .. } if departed.contains(&id.tenant) => {
                (id, Verdict::Keep { millis: 0 })
            }
            verdict => (id, verdict),
        };
    Ok(containers.into_iter().map(judge).collect())
}

/// The tenants that a drain or a reservation has taken off the node, which needs their keys no more.
async fn departed_among(
    db: &mut PgConnection,
    node: NodeId,
    tenants: &[TenantId],
) -> Result<Vec<TenantId>> {
    let query = sqlx::query_scalar(
        "SELECT tenant FROM nodes n, unnest($2) tenant
         WHERE n.id = $1 AND (draining OR reserved_for <> tenant) AND NOT EXISTS (
             SELECT FROM sandboxes
             WHERE node_id = $1 AND tenant_id = tenant AND (holds_memory OR saved_on_node OR claimed_by IS NOT NULL))",
    );
    Ok(query.bind(node).bind(tenants).fetch_all(db).await?)
}

fn verdict(container: ContainerId, lease: Option<&KeyLease>, is_deleted: bool) -> Verdict {
    let left = match lease {
        None if is_deleted => return Verdict::Destroy,
        Some(lease) if container.key_version < lease.retiring.unwrap_or(lease.version) => {
            return Verdict::Destroy;
        }
        // A short grace period must not lapse between two heartbeats while all is well.
        Some(lease) if lease.state == KeyState::Active => lease.remaining.max(RUN_LEASE),
        Some(lease) => lease.remaining,
        None => Duration::ZERO,
    };
    Verdict::Keep {
        millis: left.as_millis().try_into().unwrap_or(u64::MAX),
    }
}

/// Destroys a container on the nodes that are ready. The others are told when they return.
async fn destroy_everywhere(app: &App, container: ContainerId) -> Result<()> {
    let nodes = nodes::list(&mut *app.db.lookup().await?).await?;
    for node in nodes.into_iter().filter(|node| node.ready) {
        NodeClient::of(app, node.id)
            .await?
            .destroy(container)
            .await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use KeyState::{Active, Revoked, Unreachable};

    use super::*;

    #[test]
    fn only_a_replaced_key_or_a_deleted_tenant_destroys_a_container() {
        let tenant = TenantId::random();
        let lease = |state, remaining_s, retiring| {
            let remaining = Duration::from_secs(remaining_s);
            Some(KeyLease {
                tenant,
                state,
                version: 2,
                retiring,
                remaining,
            })
        };
        let keep = |seconds: u64| Verdict::Keep {
            millis: seconds * 1000,
        };
        for (key_version, lease, is_deleted, expected) in [
            (2, lease(Active, 600, None), false, keep(600)),
            (2, lease(Active, 2, None), false, keep(30)),
            (2, lease(Unreachable, 2, None), false, keep(2)),
            (2, lease(Revoked, 0, None), false, keep(0)),
            (1, lease(Active, 600, Some(1)), false, keep(600)),
            (1, lease(Revoked, 0, None), false, Verdict::Destroy),
            (2, None, true, Verdict::Destroy),
            (2, None, false, keep(0)),
        ] {
            let container = ContainerId {
                tenant,
                key_version,
            };
            assert_eq!(
                verdict(container, lease.as_ref(), is_deleted),
                expected,
                "{lease:?}"
            );
        }
    }
}
