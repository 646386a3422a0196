//! Which objects a node may touch. The database is asked each time, so a node loses its access
//! with the commit that takes a sandbox away from it, on every server at once.

use bulkhead_protocol::NodeId;
use bulkhead_store::Name;

use crate::{App, Code, Error, Result};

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
    has_tenant.then_some(()).ok_or_else(refusal)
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

fn refusal() -> Error {
    Error::new(Code::Forbidden, "no sandbox on this node needs that object")
}
