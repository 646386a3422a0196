//! A node that is full, of ten tenants.

use std::time::{Duration, Instant};

use bulkhead_tests::{Appliance, Reply, Role, Sandbox, until};
use futures::{StreamExt, future::join_all, stream};
use serde_json::json;

use crate::keys::Tenant;

const TENANTS: usize = 10;
const EACH: usize = 10;
const MEMORY_MIB: usize = 512;
const BURST: usize = 3000;
const BURST_AT_ONCE: usize = 200;

async fn timed<T>(work: impl Future<Output = T>) -> (T, Duration) {
    let began = Instant::now();
    (work.await, began.elapsed())
}

fn report(what: &str, mut times: Vec<Duration>) {
    times.sort();
    let (count, median, longest) = (times.len(), times[times.len() / 2], times[times.len() - 1]);
    println!("{what}: {count}, median {median:.1?}, longest {longest:.1?}");
}

#[track_caller]
fn assert_is_told_to_retry(reply: &Reply) {
    assert!(matches!(reply.status, 429 | 503), "{}", reply.text());
    assert!(reply.headers.contains_key("retry-after"));
}

async fn fill(tenant: &Tenant<'_>) -> Vec<Sandbox> {
    let mut sandboxes = Vec::new();
    for _ in 0..EACH {
        let sandbox = tenant.app.create().await;
        sandbox.run(&format!("echo {} >name", sandbox.id)).await;
        sandboxes.push(sandbox);
    }
    sandboxes
}

async fn check(sandbox: &Sandbox) -> Duration {
    let (name, time) = timed(sandbox.run("cat name")).await;
    assert_eq!(name.trim(), sandbox.id);
    time
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_node_refuses_politely_and_goes_on_serving_everyone() {
    let room = TENANTS * EACH * MEMORY_MIB;
    let appliance = &Appliance::start_with(&format!("[node]\nmemory_mib = {room}")).await;
    appliance.set_warm_pool(0).await;
    appliance.app().create().await.delete().await;
    let mut tenants = Vec::new();
    for number in 0..TENANTS {
        let tenant = Tenant::create(appliance, &format!("crowd-{number}")).await;
        let settings = ["--warm-pool=0", "--requests-per-s=100"];
        (appliance.admin(&[&["tenant", "set", &tenant.name], &settings[..]].concat())).await;
        tenants.push(tenant);
    }
    let (sandboxes, time) = timed(join_all(tenants.iter().map(fill))).await;
    println!("Starting all and running a command in each took {time:.1?}");
    for sandbox in sandboxes.iter().flatten() {
        until("a rolling snapshot", async || {
            tokio::time::sleep(Duration::from_millis(100)).await;
            sandbox.describe().await["last_snapshot"].is_string()
        })
        .await;
    }
    assert_eq!(appliance.footprint().vmms().len(), TENANTS * EACH);
    for role in [Role::Server, Role::Node] {
        let mib = appliance.process(role).unwrap().mib("VmRSS");
        println!("{role:?}: {mib:.0} MiB");
    }

    let mut refusals = Vec::new();
    for tenant in &tenants {
        let (reply, time) = timed(tenant.app.post("/v1/sandboxes", json!({}))).await;
        assert_is_told_to_retry(&reply);
        refusals.push(time);
    }
    report("Creates past capacity", refusals);

    let others = async || {
        let checks = stream::iter(&sandboxes[1..]).then(|theirs| check(&theirs[0]));
        checks.collect::<Vec<_>>().await
    };
    report("Other tenants' commands", others().await);
    let noisy = &tenants[0].app.clone().keeping_connections();
    let burst = stream::iter(0..BURST).map(async |_| {
        let (reply, time) = timed(noisy.post("/v1/sandboxes", json!({}))).await;
        assert_is_told_to_retry(&reply);
        time
    });
    let (burst, meanwhile) =
        tokio::join!(burst.buffer_unordered(BURST_AT_ONCE).collect(), others());
    report("One tenant's burst of creates", burst);
    report("Other tenants' commands meanwhile", meanwhile);

    let (_, time) = timed(sandboxes[1][0].delete()).await;
    println!("A delete took {time:.1?}");
    tenants[2].app.create().await;
    let (_, time) = timed(async {
        tenants[3].key("revoke").await.success();
        let refusal = sandboxes[3][0].post("/commands", json!({ "command": "true" }));
        refusal.await.problem(403, "key_revoked");
        until("the tenant's VMs to end", async || {
            appliance.footprint().vmms().len() == (TENANTS - 1) * EACH
        })
        .await;
    })
    .await;
    println!("Revoking a key ended its tenant's VMs after {time:.1?}");

    for sandbox in sandboxes[4..].iter().flatten() {
        check(sandbox).await;
        assert_eq!(sandbox.describe().await["last_start"]["cause"], "create");
        sandbox.delete().await;
    }
    super::assert_never_faulted(appliance);
    appliance.stop().await;
}
