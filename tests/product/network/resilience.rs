//! The network outlasts floods, snapshots and the deaths of the processes that carry it.

use std::{fs, time::Instant};

use bulkhead_tests::{
    Appliance, Role, Sandbox, shared, until,
    upstream::{self, Host, Web},
};
use nix::sys::signal::Signal;
use serde_json::json;

use super::{Admin, fetch, gateway_of, hold_connection, tenant, wait_until_closed};

#[tokio::test]
async fn one_sandboxs_flood_does_not_starve_another() {
    let (app, admin) = tenant().await;
    Web::start(&Host::public("flood.test")).await;
    admin.allow("flood.test").await;
    let (flooder, neighbour) = tokio::join!(app.create(), app.create());
    flooder.upload("flood.py", include_str!("flood.py")).await;
    let flood = json!({ "command": "python3 flood.py" });
    let began = Instant::now();
    let mut flood = flooder.stream(flood).await;
    flood.next_named("stdout").await;

    let each = fetch(&neighbour, "-H connection:close 'flood.test/[1-20]'").await;
    assert_eq!(each, "hello 200".repeat(20));
    assert_eq!(flooder.run("pkill -c python3").await, "1\n");

    let is_limit = |entry: &serde_json::Value| entry["detail"]["denial"] == "limit";
    admin.decision(&flooder, is_limit).await;
    let summary = admin.decision(&flooder, |entry| {
        entry["detail"]["count"].as_u64() > Some(100)
    });
    summary.await;
    // Each period of 10 s has some 50 kinds, each reported once and then counted.
    let entries = admin.decisions(&flooder).await.len() as u64;
    let periods = began.elapsed().as_secs() / 10 + 2;
    assert!(entries < 110 * periods, "{entries} in {periods} periods");
}

/// A host that a sandbox has looked up once, and from then on reaches by the address that it kept.
struct Cached {
    name: &'static str,
    listener: tokio::net::TcpListener,
}

impl Cached {
    /// Plain TCP under a wildcard, where nothing but the address says which name is meant.
    async fn new(admin: &Admin, sandbox: &Sandbox, name: &'static str) -> Self {
        let host = Host::public(name);
        Web::start(&host).await;
        let (_, parent) = name.split_once('.').unwrap();
        admin.allow(&format!("*.{parent}, *.{parent}:22")).await;
        let keep = format!("getent ahostsv4 {name} | awk 'NR == 1 {{ print $1 }}' >address");
        sandbox.run(&keep).await;
        let listener = host.listen(22);
        Self { name, listener }
    }

    async fn check(&self, sandbox: &Sandbox) -> tokio::net::TcpStream {
        let held = hold_connection(sandbox, "$(<address)", &self.listener).await;
        assert_eq!(fetch(sandbox, self.name).await, "hello 200");
        held
    }
}

#[tokio::test]
async fn connections_work_after_a_resume_and_in_a_fork() {
    let (app, admin) = tenant().await;
    let sandbox = app.create().await;
    let host = Cached::new(&admin, &sandbox, "www.resume.test").await;
    let held = host.check(&sandbox).await;

    sandbox.suspend().await;
    wait_until_closed(held).await;
    sandbox.resume().await;
    let _held = host.check(&sandbox).await;
    let fork = sandbox.fork(1).await.remove(0);
    host.check(&fork).await;
}

#[tokio::test]
async fn connections_work_after_the_gateway_or_the_node_is_killed_and_end_with_the_key() {
    let appliance = Appliance::start().await;
    upstream::introduce(&appliance).await;
    let settings = json!({ "rolling_snapshots": false });
    let sandbox = appliance.app().create_with(settings).await;
    let admin = Admin::of(&appliance).await;
    let host = Cached::new(&admin, &sandbox, "www.killed.test").await;
    let held = host.check(&sandbox).await;

    gateway_of(&appliance).await.signal(Signal::SIGKILL);
    wait_until_closed(held).await;
    let held = host.check(&sandbox).await;

    // Even a gateway that is hung must not outlive its node.
    let gateway = gateway_of(&appliance).await;
    gateway.signal(Signal::SIGSTOP);
    appliance.kill(Role::Node).await;
    assert!(!gateway.is_alive());
    wait_until_closed(held).await;
    until("the VM to be adopted", async || {
        let reply = sandbox.post("/commands", json!({ "command": "true" }));
        reply.await.status == 200
    })
    .await;
    let held = host.check(&sandbox).await;
    assert_eq!(sandbox.describe().await["last_start"]["cause"], "create");

    super::site::check_proxy(&appliance, &admin, &sandbox).await;

    appliance
        .admin(&["key", "revoke", "--tenant", "default"])
        .await;
    wait_until_closed(held).await;
    sandbox.wait_for_state("suspended").await;
    appliance.stop().await;
}

#[tokio::test]
async fn the_gateway_is_confined_under_an_id_of_its_own() {
    let appliance = shared::appliance();
    let gateway = gateway_of(appliance).await;
    let uid = gateway.status("Uid").unwrap();
    assert!(uid.split('\t').all(|uid| uid != "0"), "{uid}");
    assert_ne!(
        Some(uid),
        appliance.process(Role::Server).unwrap().status("Uid")
    );
    assert_eq!(gateway.status("CapPrm").unwrap(), "0000000000000000");

    let proc = |path: &str| format!("/proc/{}/{path}", gateway.pid);
    for (dir, expected) in [
        ("root/bulkhead", &["node"][..]),
        ("root/bulkhead/node", &["gateway"]),
        ("root/bulkhead/node/gateway", &["journal", "relay"]),
    ] {
        let entries = fs::read_dir(proc(dir)).unwrap();
        let mut names = Vec::from_iter(entries.map(|entry| entry.unwrap().file_name()));
        names.sort();
        assert_eq!(names, expected);
    }
    let limits = fs::read_to_string(proc("limits")).unwrap();
    let core = limits.lines().find(|line| line.contains("core")).unwrap();
    assert!(
        core.split_whitespace()
            .eq("Max core file size 0 0 bytes".split(' '))
    );
    assert!(
        fs::read_to_string(proc("cgroup"))
            .unwrap()
            .contains("/gateway\n")
    );
}
