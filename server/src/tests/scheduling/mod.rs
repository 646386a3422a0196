//! Placement, drains and lost nodes. The nodes are simulated: each is a row, whose address is a
//! listener that hangs up.

mod benchmark;
mod loss;
mod placement;
mod runs;

use std::net::SocketAddr;

use bulkhead_protocol::{
    NodeId, SandboxId, TenantId,
    node::{Lease, Platform, VmmKind},
};
use serde_json::{Value, json};
use sqlx::{AssertSqlSafe, PgConnection};
use tokio::net::TcpListener;

use super::Server;
use crate::{
    App, Result, nodes,
    sandboxes::Sandbox,
    scheduling::placement::{Need, place},
    tenants,
    usage::Usage,
};

const MEMORY_MIB: u32 = 512;

struct Site {
    server: Server,
    tenant: TenantId,
    key: String,
    address: SocketAddr,
}

fn platform(cpu: &str) -> Platform {
    Platform {
        vmm: VmmKind::Qemu,
        vmm_version: "7.2".into(),
        host_kernel: "6.1".into(),
        cpu: cpu.into(),
    }
}

fn need(tenant: TenantId) -> Need<'static> {
    Need {
        tenant,
        memory_mib: MEMORY_MIB,
        template: Some("base"),
        image: None,
        prefer: None,
        is_build: false,
    }
}

/// The transaction with which a create begins: the quotas, the placement and the row.
async fn admit(app: &App, need: Need<'_>, count: u32) -> Result<Vec<Sandbox>> {
    let mut tx = app.db.tenant(need.tenant).await?;
    let quotas = tenants::lock(&mut tx, need.tenant).await?.quotas;
    let usage = Usage::of(&mut tx, need.tenant).await?;
    usage.check_disk(&quotas, 1024)?;
    let mut admitted = Vec::new();
    for place in place(&mut tx, need, count).await? {
        admitted.push(insert(&mut tx, place.node).await?);
    }
    tx.commit().await?;
    Ok(admitted)
}

async fn insert(tx: &mut PgConnection, node: NodeId) -> Result<Sandbox> {
    let insert = sqlx::query_as(
        "INSERT INTO sandboxes (id, tenant_id, app_id, node_id, template, vcpus, memory_mib, disk_mib, metadata,
             idle_timeout_s, on_idle, max_lifetime_s, wake_on_access, rolling_snapshots, state, vmm, generation, starting)
         SELECT $1, tenant_id, id, $2, 'base', 1, $3, 1024, '{}', 0, 'suspend', 0, true, false, 'running', '\"qemu\"', 1, false
         FROM apps WHERE tenant_id = current_setting('bulkhead.tenant') LIMIT 1 RETURNING *",
    );
    let insert = insert.bind(SandboxId::random()).bind(node);
    Ok(insert.bind(i64::from(MEMORY_MIB)).fetch_one(tx).await?)
}

impl Site {
    async fn new() -> Self {
        let server = Server::start().await;
        let (tenant, key) = server.tenant("acme").await;
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(async move { while listener.accept().await.is_ok() {} });
        Self {
            server,
            tenant,
            key,
            address,
        }
    }

    fn app(&self) -> &App {
        &self.server.app
    }

    fn report(&self, cpu: &str, room_for: u32) -> Value {
        json!({
            "version": bulkhead_protocol::node::VERSION,
            "address": self.address,
            "platform": platform(cpu),
            "encryption": "userspace",
            "memory_mib": room_for * MEMORY_MIB,
            "templates": ["base"],
        })
    }

    /// One that has been ready for an hour.
    async fn node(&self, cpu: &str, room_for: u32) -> NodeId {
        let (id, report) = (NodeId::random(), self.report(cpu, room_for));
        let insert = format!(
            "INSERT INTO nodes (id, name, heartbeat_at, heard_since, report)
             VALUES ('{id}', '{id}', now(), now() - interval '1 h', '{report}')"
        );
        self.server.sql(&insert).await;
        id
    }

    async fn silence(&self, node: NodeId, seconds: u32) {
        let update = format!(
            "UPDATE nodes SET heartbeat_at = now() - interval '{seconds} s' WHERE id = '{node}'"
        );
        self.server.sql(&update).await;
    }

    /// `report` stands for a node that has nothing else to tell.
    async fn hear(&self, node: NodeId, mut report: Value) -> Result<Lease> {
        for list in ["vms", "snapshots", "containers", "saved"] {
            if report[list].is_null() {
                report[list] = json!([]);
            }
        }
        let beat = serde_json::from_value(report).unwrap();
        nodes::heartbeat(self.app(), node, self.address, beat).await
    }

    async fn sandbox_on(&self, node: NodeId) -> Sandbox {
        let mut tx = self.app().db.tenant(self.tenant).await.unwrap();
        let sandbox = insert(&mut tx, node).await.unwrap();
        tx.commit().await.unwrap();
        sandbox
    }

    async fn reread(&self, sandbox: &Sandbox) -> Sandbox {
        let query = sqlx::query_as("SELECT * FROM sandboxes WHERE id = $1").bind(sandbox.id);
        query.fetch_one(self.app().db.pool()).await.unwrap()
    }

    async fn placed(&self, need: Need<'_>) -> Result<NodeId> {
        Ok(admit(self.app(), need, 1).await?[0].node_id)
    }

    async fn count(&self, query: &str) -> i64 {
        let count = sqlx::query_scalar(AssertSqlSafe(format!("SELECT count(*) FROM ({query}) r")));
        count.fetch_one(self.app().db.pool()).await.unwrap()
    }

    async fn assert_counters_are_right(&self) {
        let wrong = "
            SELECT FROM nodes WHERE (vms, used_mib) <> (
                SELECT count(*), coalesce(sum(memory_mib), 0) FROM sandboxes WHERE node_id = nodes.id AND holds_memory)
            UNION ALL
            SELECT FROM current_usage u WHERE (sandboxes, vcpus, memory_mib, disk_mib) <> (
                SELECT count(*) FILTER (WHERE holds_memory), coalesce(sum(vcpus) FILTER (WHERE holds_memory), 0),
                       coalesce(sum(memory_mib) FILTER (WHERE holds_memory), 0), coalesce(sum(disk_mib), 0)
                FROM sandboxes WHERE tenant_id = u.tenant_id)
            UNION ALL
            SELECT FROM sandbox_counts FULL JOIN (
                SELECT tenant_id, app_id, node_id, template, state, software, count(*) AS real
                FROM sandboxes GROUP BY 1, 2, 3, 4, 5, 6) s USING (tenant_id, app_id, node_id, template, state, software)
            WHERE count IS DISTINCT FROM real";
        assert_eq!(self.count(wrong).await, 0);
    }
}
