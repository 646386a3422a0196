//! How placement grows with the site, on simulated nodes and a real PostgreSQL.

use std::time::{Duration, Instant};

use bulkhead_protocol::{NodeId, SandboxId, TenantId};
use serde_json::json;

use super::{MEMORY_MIB, Site, admit, need, platform};
use crate::scheduling::placement::{Boot, Need};

const SANDBOXES_PER_NODE: u32 = 200;
const ROUNDS: usize = 20;
const PER_ROUND: usize = 25;
const AT_MOST: f64 = 2.0;

/// One tenant has all the sandboxes, and they are all running: the worst case for counting them.
async fn site_of(nodes: u32) -> (Site, Vec<NodeId>) {
    let site = Site::new().await;
    let quotas = json!({ "disk_mib": 1_u64 << 30 });
    site.server.set("acme", quotas).await.ok();
    let mut ids = Vec::new();
    for index in 0..nodes {
        let cpu = ["a", "b"][index as usize % 2];
        let node = site.node(cpu, 2 * SANDBOXES_PER_NODE).await;
        let sandboxes = (0..SANDBOXES_PER_NODE).map(|_| SandboxId::random());
        sqlx::query(
            "INSERT INTO sandboxes (id, tenant_id, app_id, node_id, template, vcpus, memory_mib, disk_mib, metadata,
                 idle_timeout_s, on_idle, max_lifetime_s, wake_on_access, rolling_snapshots, state, vmm)
             SELECT unnest($1), tenant_id, id, $2, 'base', 1, $3, 1024, '{}', 0, 'suspend', 0, true, false, 'running', '\"qemu\"'
             FROM apps",
        )
        .bind(Vec::from_iter(sandboxes))
        .bind(node)
        .bind(i64::from(MEMORY_MIB))
        .execute(site.app().db.pool())
        .await
        .unwrap();
        ids.push(node);
    }
    site.server.sql("VACUUM ANALYZE").await;
    (site, ids)
}

async fn time(site: &Site, need: Need<'_>, times: &mut Vec<Duration>) {
    let heartbeats = "UPDATE nodes SET heartbeat_at = now()";
    site.server.sql(heartbeats).await;
    for _ in 0..PER_ROUND {
        let began = Instant::now();
        admit(site.app(), need, 1).await.unwrap();
        times.push(began.elapsed());
    }
}

fn median_ms(mut times: Vec<Duration>) -> f64 {
    times.sort();
    times[times.len() / 2].as_secs_f64() * 1000.0
}

#[tokio::test]
async fn placement() {
    let sites = [site_of(50).await, site_of(500).await];
    let made_on = platform("a");
    let from_template = |tenant, _: NodeId| need(tenant);
    let from_snapshot = |tenant, node| Need {
        template: None,
        image: Some((&made_on, Boot::IfNoneLoads)),
        prefer: Some(node),
        ..need(tenant)
    };
    type Wish<'a> = &'a dyn Fn(TenantId, NodeId) -> Need<'a>;
    let cases: [(_, Wish<'_>); 2] = [("template", &from_template), ("snapshot", &from_snapshot)];

    println!("\nPlacement, on SIMULATED nodes: the median time of its whole transaction");
    for (source, wish) in cases {
        let mut times = [Vec::new(), Vec::new()];
        // In turns, so that other work on the host slows both alike.
        for round in 0..ROUNDS {
            for ((site, nodes), times) in sites.iter().zip(&mut times) {
                time(site, wish(site.tenant, nodes[round]), times).await;
            }
        }
        let [small, large] = times.map(median_ms);
        let ratio = large / small;
        println!("  From a {source}");
        println!("    50 simulated nodes, 10,000 sandboxes    {small:>6.2} ms");
        println!("    500 simulated nodes, 100,000 sandboxes  {large:>6.2} ms");
        println!("    Ratio                                   {ratio:>6.2} ×   at most {AT_MOST}");
        assert!(ratio <= AT_MOST, "MISSED");
    }
}
