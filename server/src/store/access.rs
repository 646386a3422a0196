//! Which objects a node may touch. The database is asked each time, so a node loses its access
//! with the commit that takes a sandbox away from it, on every server at once.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex},
};

use bulkhead_protocol::{NodeId, Part, SnapshotId, TenantId};
use bulkhead_store::Name;

use crate::{App, Code, Error, Result, app::locked};

/// The objects of each system-wide template's disk, which never change.
#[derive(Debug, Default)]
pub(super) struct TemplateObjects(Mutex<HashMap<(TenantId, SnapshotId), Arc<HashSet<String>>>>);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Write {
    /// The snapshot is being taken, so nothing refers to its objects yet.
    Freely,
    /// Snapshots may build on a boot snapshot already, and it is the node that chose its id.
    IfAbsent,
}

/// A snapshot can share chunks with any other of its tenant's, so the tenant is the unit.
pub(super) async fn check_read(app: &App, node: NodeId, name: &Name) -> Result<()> {
    let has_tenant = sqlx::query_scalar(
        "SELECT EXISTS (SELECT FROM sandboxes WHERE node_id = $1 AND tenant_id = $2 AND holds_memory)
             OR EXISTS (SELECT FROM sandboxes WHERE node_id = $1 AND tenant_id = $2 AND saved_on_node)",
    );
    let has_tenant = has_tenant.bind(node).bind(name.tenant);
    let has_tenant: bool = has_tenant.fetch_one(&mut *app.db.lookup().await?).await?;
    if has_tenant || is_of_system_template(app, name).await? {
        return Ok(());
    }
    Err(refusal())
}

pub(super) async fn check_write(app: &App, node: NodeId, name: &Name) -> Result<Write> {
    let is_pending = sqlx::query_scalar(
        "SELECT CASE
             WHEN EXISTS (SELECT FROM snapshots p JOIN sandboxes s ON s.id = p.sandbox_id
                 WHERE p.id = $3 AND p.tenant_id = $2 AND p.status = 'pending' AND s.node_id = $1) THEN true
             WHEN EXISTS (SELECT FROM sandboxes s JOIN snapshots p ON p.sandbox_id = s.id
                 WHERE s.node_id = $1 AND s.tenant_id = $2 AND s.boot = $3 AND p.status = 'pending') THEN false
         END",
    );
    let is_pending = is_pending.bind(node).bind(name.tenant).bind(name.snapshot);
    let is_pending: Option<bool> = is_pending.fetch_one(&mut *app.db.lookup().await?).await?;
    match is_pending.ok_or_else(refusal)? {
        true => Ok(Write::Freely),
        false => Ok(Write::IfAbsent),
    }
}

/// Every node fetches these, from among the other objects of the tenant that they were built in.
async fn is_of_system_template(app: &App, name: &Name) -> Result<bool> {
    let (tenant, cache) = (name.tenant, &app.store.relay.templates.0);
    let disks: Vec<SnapshotId> = sqlx::query_scalar(
        "SELECT DISTINCT files_id
         FROM templates t JOIN template_tags g ON (g.tenant_id, g.template_id) = (t.tenant_id, t.id)
             JOIN builds b ON b.id = build_id JOIN snapshots p ON p.id = snapshot_id
         WHERE system AND t.tenant_id = $1",
    )
    .bind(tenant)
    .fetch_all(&mut *app.db.lookup().await?)
    .await?;
    locked(cache).retain(|(owner, disk), _| *owner != tenant || disks.contains(disk));
    for disk in disks {
        let part = Part::Disk.of(disk);
        if *name == Name::of_manifest(tenant, part) {
            return Ok(true);
        }
        let known = locked(cache).get(&(tenant, disk)).cloned();
        let objects = match known {
            Some(objects) => objects,
            None => {
                let needed = app.store.get()?.needed(tenant, [part].into()).await;
                let needed = needed.map_err(Error::store)?;
                let objects = Arc::new(HashSet::from_iter(needed.objects.into_keys()));
                if needed.unreadable.is_empty() {
                    locked(cache).insert((tenant, disk), objects.clone());
                }
                objects
            }
        };
        if objects.contains(name.path.as_ref()) {
            return Ok(true);
        }
    }
    Ok(false)
}

fn refusal() -> Error {
    Error::new(Code::Forbidden, "no sandbox on this node needs that object")
}
