//! This release with the last one's data and nodes. `make test-previous` names that one's program.

use std::{env, fs, os::unix::fs::symlink};

use bulkhead_protocol::node;
use bulkhead_tests::{Appliance, Finished, Reply, binary, eventually, until, vmm};
use nix::sys::signal::Signal;
use reqwest::Method;
use serde_json::json;

use crate::{
    lifecycle::{add, start_counter},
    volumes,
};

#[tokio::test]
async fn its_data_opens_and_its_nodes_work_until_they_are_upgraded() {
    let previous = env::var("BULKHEAD_TEST_PREVIOUS").expect("run `make test-previous`");
    let site = Appliance::stopped("data");
    site.set_program([&previous]);
    site.up().await;
    let app = site.app();
    volumes::volume(&app).await;
    let sandbox = volumes::with_volume(&app).await;
    start_counter(&sandbox).await;
    add(&sandbox, 7).await;
    sandbox.run("echo kept >/data/file").await;
    site.stop().await;

    site.set_program([binary()]);
    site.up().await;
    assert_eq!(add(&sandbox, 1).await, 8);
    site.admin(&["audit", "verify"]).await;

    // That release's workers mount the server's store.
    let worker = Appliance::stopped("data");
    fs::create_dir_all(worker.dir().join("node")).unwrap();
    fs::create_dir(worker.dir().join("run")).unwrap();
    symlink(site.dir().join("store"), worker.dir().join("store")).unwrap();
    let mut enrol = site.cli();
    enrol.args(["node", "enrol", "old", "--output"]);
    Finished::of(enrol.arg(worker.dir().join("node/identity.json")))
        .await
        .success();
    let server = app.url.strip_prefix("https://").unwrap();
    let run = ["node", "run", "--vmm", &vmm(), "--server", server];
    let operator = site.operator().await;
    let wait_until_ready = async |needs_upgrade: bool| {
        until("the worker to be ready", async || {
            let node = operator.list("/v1/admin/nodes").await.pop().unwrap();
            node["state"] == "ready" && node["needs_upgrade"] == needs_upgrade
        })
        .await;
    };
    worker.set_program([&previous]);
    worker.launch(&run);
    // Not every release changes the protocol.
    let speaks = eventually("the worker's first heartbeat", async || {
        site.admin_json(&["node", "ls"]).await[1]["report"]["version"].as_u64()
    });
    wait_until_ready(speaks.await < node::VERSION.into()).await;

    site.admin(&["node", "drain", "local"]).await;
    assert_eq!(add(&sandbox, 1).await, 9);
    sandbox.suspend().await;
    let fork = sandbox.fork(1).await.remove(0);
    assert_eq!(add(&fork, 1).await, 10);
    assert_eq!(fork.run("cat /data/file").await, "kept\n");
    assert_eq!(app.create().await.run("echo new").await, "new\n");

    // Its VMs run on through its own upgrade.
    assert!(worker.end(Signal::SIGTERM).await.success());
    worker.set_program([binary()]);
    worker.launch(&run);
    wait_until_ready(false).await;
    until("the fork to thaw", async || {
        let request = fork.request(Method::POST, "/commands");
        Reply::of(request.json(&json!({ "command": "true" })))
            .await
            .status
            == 200
    })
    .await;
    assert_eq!(add(&fork, 1).await, 11);
    assert_eq!(fork.describe().await["last_start"]["cause"], "create");
    site.admin(&["node", "revoke", "old"]).await;
    worker.exited().await;
}
