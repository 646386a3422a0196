//! What a site of two servers, three nodes and a bucket lives through. Each prints what it measured.

use std::time::{Duration, Instant};

use bulkhead_tests::{
    Reply, Sandbox,
    cluster::{Cluster, Member},
    eventually, until,
};
use futures::future::join_all;
use nix::sys::signal::Signal;
use reqwest::Method;
use serde_json::{Value, json};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::{events, node, witness::Witness};
use crate::{
    lifecycle::{add, start_counter},
    volumes,
};

const SNAPSHOT_INTERVAL: Duration = Duration::from_secs(60);

#[tokio::test]
async fn a_killed_nodes_sandbox_counts_on_elsewhere_from_its_last_snapshot() {
    let cluster = Cluster::start().await;
    let doomed = &cluster.nodes[0];
    let witness = Witness::start(&cluster, "acme", doomed).await;
    let sandbox = &witness.sandbox;
    let snapshots = format!("/v1/sandboxes/{}/snapshots", sandbox.id);
    let rolled = async || sandbox.app.list(&snapshots).await.pop();
    eventually("a rolling snapshot", rolled).await;
    // The worst moment is just before the next one is stored.
    let next_is_begun = "SELECT count(*) FROM snapshots WHERE status = 'pending'";
    doomed.stop_at("node.captured");
    until("the next capture", async || {
        cluster.database.query(next_is_begun).await != "0"
    })
    .await;
    let killed = Instant::now();
    doomed.lose_power().await;

    let back = (witness.first(|heard| heard.from != doomed.machine.address)).await;
    let mut before = witness.heard().into_iter().take_while(|it| it.at < back.at);
    let last_kept = before.find(|heard| heard.count + 1 >= back.count).unwrap();
    let (away, lost) = (
        back.at - killed,
        killed.saturating_duration_since(last_kept.at),
    );
    println!("Back on another node after {away:.1?}, having lost {lost:.1?} of counting");
    assert!(away < Duration::from_secs(90));
    assert!(lost < SNAPSHOT_INTERVAL + Duration::from_secs(5));

    let start = sandbox.describe().await["last_start"].take();
    let told = eventually("the event", async || {
        events(sandbox, "sandbox.recovered").await.pop()
    });
    assert_eq!(told.await["data"]["node_lost"], true, "{start}");
    assert_eq!(node(cluster.server(), doomed.name).await["state"], "lost");

    doomed.carry_on();
    doomed.join(&[]).await;
    witness.listen_on().await;
    assert_eq!(witness.speakers().len(), 2);
    cluster.stop().await;
}

#[tokio::test]
async fn a_node_that_is_cut_off_falls_silent_first_and_locks_a_revoked_tenant() {
    let cluster = Cluster::start().await;
    let cut_off = &cluster.nodes[0];
    let kept = Witness::start(&cluster, "kept", cut_off).await;
    let revoked = Witness::start(&cluster, "revoked", cut_off).await;
    cluster
        .admin(&["key", "grace", "40s", "--tenant", "revoked"])
        .await;
    tokio::join!(kept.sandbox.snapshot(), revoked.sandbox.snapshot());
    kept.listen_on().await;
    let tenant = "SELECT id FROM tenants WHERE name = 'revoked'";
    let tenant = cluster.database.query(tenant).await;
    let is_unlocked = || format!("{:?}", cut_off.footprint()).contains(&tenant);
    assert!(is_unlocked());

    cluster.partition(cut_off).await;
    let cut = Instant::now();
    cluster
        .admin(&["key", "revoke", "--tenant", "revoked"])
        .await;
    let locked = async {
        until("the container to be locked", async || !is_unlocked()).await;
        cut.elapsed()
    };
    let replacement = kept.first(|heard| heard.from != cut_off.machine.address);
    let (locked, replacement) = tokio::join!(locked, replacement);
    let mut original = kept.heard().into_iter();
    let last = original
        .rfind(|it| it.from == cut_off.machine.address)
        .unwrap();
    let (frozen, replaced) = (last.at - cut, replacement.at - cut);
    println!("Frozen after {frozen:.1?}, replaced after {replaced:.1?}, locked after {locked:.1?}");
    assert!(
        frozen > Duration::from_secs(10),
        "it could still reach the witness"
    );
    revoked.sandbox.wait_for_state("suspended").await;
    assert_eq!(
        cut_off.footprint().vmms().len(),
        1,
        "the stale VM is still there"
    );

    cut_off.machine.reconnect().await;
    cluster.wait_for_state(cut_off, "ready").await;
    until("the stale VM to go", async || {
        cut_off.footprint().vmms().is_empty()
    })
    .await;
    kept.listen_on().await;
    assert_eq!(kept.speakers(), [last.from, replacement.from]);
    assert!(!is_unlocked());
    assert!(
        revoked
            .heard()
            .iter()
            .all(|heard| heard.at < replacement.at)
    );

    cluster
        .admin(&["key", "restore", "--tenant", "revoked"])
        .await;
    let start = revoked.sandbox.resume().await["last_start"].take();
    assert_eq!(
        (&start["memory_restored"], &start["node_lost"]),
        (&json!(true), &json!(true))
    );
    revoked.listen_on().await;
    cluster.stop().await;
}

#[tokio::test]
async fn a_node_that_hangs_has_its_vms_frozen_for_it() {
    let cluster = Cluster::start().await;
    let hung = &cluster.nodes[0];
    let witness = Witness::start(&cluster, "acme", hung).await;
    witness.sandbox.snapshot().await;
    let process = hung.process(bulkhead_tests::Role::Node).unwrap();
    process.signal(Signal::SIGSTOP);

    let replacement = (witness.first(|heard| heard.from != hung.machine.address)).await;
    assert!(hung.footprint().vmms().iter().all(|vmm| vmm.is_stopped()));
    process.signal(Signal::SIGCONT);
    cluster.wait_for_state(hung, "ready").await;
    until("the stale VM to go", async || {
        hung.footprint().vmms().is_empty()
    })
    .await;
    witness.listen_on().await;
    assert_eq!(
        witness.speakers(),
        [hung.machine.address.into(), replacement.from]
    );
    cluster.stop().await;
}

/// Repeats a call that can be repeated, as an app does while a server is dying.
async fn insist(sandbox: &Sandbox, method: Method, path: &str, body: Value) -> Value {
    eventually("a call to get through", async || {
        let request = sandbox.request(method.clone(), path).json(&body);
        let reply = Reply::try_of(request).await.ok()?;
        let problem = reply.json();
        let may_pass = reply.status >= 502 || problem["code"] == "sandbox_busy";
        (!may_pass).then(|| reply.expect(200))
    })
    .await
}

/// Suspends and resumes until `stop`, with a number in memory. Returns how often.
async fn churn(sandbox: &Sandbox, stop: &CancellationToken) -> u32 {
    let run = async |line: String| {
        insist(
            sandbox,
            Method::POST,
            "/commands",
            json!({ "command": line }),
        )
        .await
    };
    let mut round = 0;
    while !stop.is_cancelled() {
        round += 1;
        run(format!("echo {round} >/dev/shm/round")).await;
        insist(sandbox, Method::POST, "/suspend", json!({})).await;
        sleep(Duration::from_secs(2)).await;
        let state = insist(sandbox, Method::GET, "", json!({})).await["state"].take();
        assert_eq!(state, "suspended");
        insist(sandbox, Method::POST, "/resume", json!({})).await;
        let kept = run("cat /dev/shm/round".into()).await;
        assert_eq!(kept["stdout"], format!("{round}\n"));
    }
    round
}

/// Kills the first server that has started a moved VM, and not yet committed it.
async fn kill_amid_a_move(cluster: &Cluster) -> &Member {
    let is_stopped = |server: &&Member| server.supervisor().unwrap().is_stopped();
    let victim = eventually("a move", async || cluster.servers.iter().find(is_stopped)).await;
    victim.end(Signal::SIGKILL).await;
    cluster.servers.iter().for_each(|server| server.carry_on());
    victim
}

#[tokio::test]
async fn a_drain_and_a_servers_death_under_load_lose_nothing() {
    let cluster = Cluster::start().await;
    let (drained, app) = (&cluster.nodes[0], cluster.tenant("acme").await);
    volumes::volume(&app).await;
    let creating = async {
        let with_volume = volumes::with_volume(&app).await;
        (with_volume, join_all([(); 7].map(|()| app.create())).await)
    };
    let (with_volume, others) = cluster.placing_on(drained, creating).await;
    let (churned, idle) = others.split_at(4);
    let counting = Vec::from_iter(idle.iter().chain([&with_volume]));
    for sandbox in &counting {
        start_counter(sandbox).await;
        add(sandbox, 7).await;
    }
    with_volume.run("echo unsynced >/data/file").await;
    idle[0].pause().await;

    let stop = CancellationToken::new();
    let load = join_all(churned.iter().map(|sandbox| churn(sandbox, &stop)));
    let faults = async {
        until("the load to begin", async || {
            !events(&churned[0], "sandbox.resumed").await.is_empty()
        })
        .await;
        cluster
            .servers
            .iter()
            .for_each(|it| it.stop_at("move.started"));
        cluster
            .admin(&["node", "drain", drained.name, "--no-wait"])
            .await;
        let began = Instant::now();
        let victim = kill_amid_a_move(&cluster).await;
        cluster.admin(&["node", "drain", drained.name]).await;
        let took = began.elapsed();
        sleep(Duration::from_secs(20)).await;
        stop.cancel();
        (victim, took)
    };
    let (rounds, (victim, took)) = tokio::join!(load, faults);
    println!("Drained in {took:.1?}, beside {rounds:?} acknowledged suspends");

    assert_eq!(drained.footprint().vmms(), []);
    assert_eq!(app.list("/v1/sandboxes").await.len(), 8);
    assert_eq!(idle[0].describe().await["state"], "paused");
    for sandbox in counting {
        assert_eq!(add(sandbox, 1).await, 8);
        assert_eq!(events(sandbox, "sandbox.moved").await.len(), 1);
        assert_ne!(cluster.node_of(sandbox).await.name, drained.name);
    }
    assert_eq!(with_volume.run("cat /data/file").await, "unsynced\n");
    victim.serve().await;
    for server in &cluster.servers {
        server.admin(&["audit", "verify"]).await;
    }
    cluster.stop().await;
}

#[tokio::test]
async fn outages_of_the_database_and_the_store_lose_nothing_and_end_by_themselves() {
    let cluster = Cluster::start().await;
    let sandbox = cluster.tenant("acme").await.create().await;
    start_counter(&sandbox).await;
    add(&sandbox, 7).await;
    sandbox.snapshot().await;
    let refused = async |outage: &str, code: &str| {
        for attempt in ["first", "second", "third"] {
            let began = Instant::now();
            sandbox.post("/suspend", json!({})).await.problem(503, code);
            println!("{outage}: the {attempt} 503 took {:.1?}", began.elapsed());
        }
    };
    let carries_on = async || {
        insist(&sandbox, Method::POST, "/suspend", json!({})).await;
        insist(&sandbox, Method::POST, "/resume", json!({})).await;
        assert_eq!(add(&sandbox, 0).await, 7);
    };

    cluster.s3.stop();
    refused("The store is dead", "store_unavailable").await;
    assert_eq!(add(&sandbox, 0).await, 7);
    cluster.s3.restart().await;
    carries_on().await;
    cluster.s3.freeze();
    refused("The store hangs", "store_unavailable").await;
    cluster.s3.thaw();
    carries_on().await;

    cluster.database.kill().await;
    refused("The database is dead", "database_unavailable").await;
    cluster.database.restart().await;
    carries_on().await;
    let servers = cluster.servers.each_ref().map(|it| it.machine.address);
    cluster.database.machine.cut_off_from(&servers).await;
    refused("The database hangs", "database_unavailable").await;
    // For longer than a node may be silent.
    sleep(Duration::from_secs(50)).await;
    cluster.database.machine.reconnect().await;
    carries_on().await;
    assert!(events(&sandbox, "sandbox.recovered").await.is_empty());
    cluster.stop().await;
}

#[tokio::test]
async fn what_one_server_is_told_holds_on_every_server_and_node() {
    let cluster = Cluster::start().await;
    let witness = Witness::start(&cluster, "acme", &cluster.nodes[0]).await;
    let (sandbox, address) = (&witness.sandbox, witness.machine.address);
    let apps = (cluster.servers.each_ref()).map(|it| cluster.through(it, &sandbox.app));
    let reaches = async || {
        let since = Instant::now();
        tokio::time::sleep(Duration::from_secs(3)).await;
        witness.heard().iter().any(|heard| heard.at > since)
    };
    let rule = format!("{address}:7000");

    for server in &cluster.servers {
        until("the rule to hold", async || reaches().await).await;
        server
            .admin(&["network", "remove", "--tenant", "acme", &rule])
            .await;
        until("the removal to hold", async || !reaches().await).await;
        server
            .admin(&["network", "allow", "--tenant", "acme", &rule])
            .await;

        server.admin(&["key", "revoke", "--tenant", "acme"]).await;
        for app in &apps {
            app.post("/v1/sandboxes", json!({}))
                .await
                .problem(403, "key_revoked");
        }
        sandbox.wait_for_state("suspended").await;
        server.admin(&["key", "restore", "--tenant", "acme"]).await;
        sandbox.resume().await;
    }

    let [first, second] = &cluster.servers;
    let keys = first
        .admin_json(&["api-key", "ls", "--tenant", "acme"])
        .await;
    let id = keys[0]["id"].as_str().unwrap();
    second
        .admin(&["api-key", "revoke", "--tenant", "acme", id])
        .await;
    for app in &apps {
        app.get("/v1/sandboxes").await.expect(401);
    }
    cluster.stop().await;
}
