//! What sandboxes come back from: a dead VM, a lost container, a damaged or failing store.
//! Each test has an appliance of its own.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use bulkhead_store::LABEL_FILE;
use bulkhead_tests::{Appliance, Role, Sandbox, eventually, until};
use nix::{
    mount::{MsFlags, mount, umount},
    sys::signal::Signal,
};
use serde_json::{Value, json};

use crate::{
    lifecycle::{add, start_counter},
    snapshots::roll_back,
};

/// One without a warm pool, so that every VMM belongs to a sandbox.
async fn appliance() -> Appliance {
    let appliance = Appliance::start().await;
    appliance.set_warm_pool(0).await;
    appliance
}

async fn sandbox(appliance: &Appliance) -> Sandbox {
    let sandbox = appliance
        .app()
        .create_with(json!({ "rolling_snapshots": false }))
        .await;
    wait_for_vms(appliance, 1).await;
    sandbox
}

async fn wait_for_vms(appliance: &Appliance, count: usize) {
    until("the VMs to settle", async || {
        appliance.footprint().vmms().len() == count
    })
    .await;
}

/// Kills the one VM, and gives the event that says what became of its sandbox.
async fn kill_vm(appliance: &Appliance, sandbox: &Sandbox) -> Value {
    let events = async || sandbox.app.list("/v1/events").await;
    let before = events().await.len();
    appliance.footprint().vmms()[0].signal(Signal::SIGKILL);
    eventually("the death to be noticed", async || {
        events().await.get(before).cloned()
    })
    .await
}

fn children(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    directory
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path())
}

/// Runs `then` while every chunk that the snapshot wrote has a flipped bit.
async fn while_damaged(appliance: &Appliance, snapshot: &Value, then: impl AsyncFnOnce()) {
    let tenant = appliance.stored_tenants().remove(0);
    let flip = || {
        let files = children(&tenant.join(snapshot.as_str().unwrap()));
        for chunk in files.filter(|file| file.extension().is_none()) {
            let mut bytes = fs::read(&chunk).unwrap();
            bytes[20] ^= 1;
            fs::write(chunk, bytes).unwrap();
        }
    };
    flip();
    then().await;
    flip();
}

#[tokio::test]
async fn a_dead_vm_comes_back_from_its_last_snapshot_but_not_for_ever() {
    let appliance = appliance().await;
    let sandbox = sandbox(&appliance).await;
    let from_template = kill_vm(&appliance, &sandbox).await;
    assert_eq!(from_template["type"], "sandbox.recovered");
    assert_eq!(from_template["data"]["snapshot"], Value::Null);

    start_counter(&sandbox).await;
    add(&sandbox, 1).await;
    let snapshot = sandbox.snapshot().await;
    add(&sandbox, 10).await;
    appliance.footprint().vmms()[0].signal(Signal::SIGKILL);
    wait_for_vms(&appliance, 0).await;
    assert_eq!(add(&sandbox, 0).await, 1);
    let start = &sandbox.describe().await["last_start"];
    assert_eq!(
        (&start["cause"], &start["snapshot"]),
        (&json!("recovery"), &snapshot["id"])
    );
    assert!(start["snapshot_age_s"].as_f64().unwrap() > 0.0);

    for _ in 0..4 {
        assert_eq!(
            kill_vm(&appliance, &sandbox).await["type"],
            "sandbox.recovered"
        );
    }
    assert_eq!(
        kill_vm(&appliance, &sandbox).await["type"],
        "sandbox.failed"
    );
    let failed = sandbox.describe().await;
    assert!(
        failed["reason"].as_str().unwrap().contains("died"),
        "{failed}"
    );
    let resume = sandbox.post("/resume", json!({ "snapshot": snapshot["id"] }));
    resume.await.expect(200);
    assert_eq!(add(&sandbox, 0).await, 1);
}

#[tokio::test]
async fn the_store_alone_restores_a_sandbox_and_its_faults_lose_nothing() {
    let appliance = appliance().await;
    let sandbox = sandbox(&appliance).await;
    let store = appliance.dir().join("store");
    start_counter(&sandbox).await;
    // Random surroundings keep compression from hiding the marker.
    let marker = "marker-of-a-tenants-secret";
    let write = format!("(head -c 9999 /dev/urandom; echo {marker}) | tee file /dev/shm/file | wc");
    sandbox.run(&write).await;
    let early = sandbox.snapshot().await;
    add(&sandbox, 7).await;

    let suspend_fails = async || {
        let refused = sandbox.post("/suspend", json!({})).await;
        refused.problem(503, "store_unavailable");
        assert_eq!(sandbox.describe().await["state"], "running");
        assert_eq!(add(&sandbox, 0).await, 7);
    };
    // A directory without its label is what an unmounted store leaves.
    let (label, away) = (store.join(LABEL_FILE), store.with_extension("away"));
    fs::rename(&label, &away).unwrap();
    suspend_fails().await;
    fs::rename(&away, &label).unwrap();
    let written = fs::read(&label).unwrap();
    let (tmpfs, tiny) = (Some("tmpfs"), Some("size=64k"));
    mount(tmpfs, &store, tmpfs, MsFlags::empty(), tiny).unwrap();
    fs::write(&label, written).unwrap();
    suspend_fails().await;
    until("the unmount", async || umount(&store).is_ok()).await;

    let suspended = sandbox.suspend().await;
    appliance.stop().await;
    let grep = Command::new("grep")
        .args(["-rqF", marker])
        .arg(&store)
        .status();
    assert_eq!(grep.unwrap().code(), Some(1));
    fs::remove_dir_all(appliance.dir().join("node/containers")).unwrap();
    appliance.up().await;

    while_damaged(&appliance, &suspended["last_snapshot"], async || {
        let refused = sandbox.post("/resume", json!({})).await;
        refused.problem(409, "snapshot_damaged");
        assert_eq!(sandbox.describe().await["state"], "suspended");
    })
    .await;
    assert_eq!(add(&sandbox, 1).await, 8);
    assert_eq!(
        sandbox
            .run(&format!("grep -lF {marker} file /dev/shm/file"))
            .await,
        "file\n/dev/shm/file\n"
    );

    while_damaged(&appliance, &early["id"], async || {
        roll_back(&sandbox, &early)
            .await
            .problem(409, "snapshot_damaged");
        assert_eq!(add(&sandbox, 1).await, 9);
    })
    .await;
    roll_back(&sandbox, &early).await.expect(200);
    assert_eq!(add(&sandbox, 0).await, 0);
}

#[tokio::test]
async fn a_node_that_restarts_keeps_files_and_time_outs_and_leaks_nothing() {
    let appliance = appliance().await;
    let app = appliance.app();
    let first = sandbox(&appliance).await;
    let sandboxes = [first, app.create().await, app.create().await];
    for sandbox in &sandboxes {
        sandbox.run(&format!("echo {} > file", sandbox.id)).await;
    }
    sandboxes[2].suspend().await;
    let path = format!("/v1/sandboxes/{}", sandboxes[0].id);
    app.patch(&path, json!({ "idle_timeout_s": 5 }))
        .await
        .expect(200);
    appliance.kill(Role::Node).await;
    sandboxes[0].wait_for_state("suspended").await;
    for sandbox in &sandboxes {
        assert_eq!(sandbox.run("cat file").await.trim(), sandbox.id);
        sandbox.delete().await;
    }
    let counts = || {
        let left = appliance.footprint();
        let others = left
            .processes
            .iter()
            .filter(|process| process.name != "postgres");
        [
            others.count(),
            left.namespaces.len(),
            left.mounts.len(),
            left.cgroups.len(),
        ]
    };
    wait_for_vms(&appliance, 0).await;
    let baseline = counts();

    for round in 0..50 {
        if round == 25 {
            appliance.stop_at("node.vmm_spawned");
            let kill = async { appliance.kill(appliance.stopped_role().await).await };
            let (interrupted, ()) = tokio::join!(app.post("/v1/sandboxes", json!({})), kill);
            interrupted.problem(503, "node_unavailable");
        }
        let created = eventually("a sandbox", async || {
            let reply = app.post("/v1/sandboxes", json!({})).await;
            (reply.status != 503).then(|| reply.expect(201))
        });
        app.sandbox(&created.await).delete().await;
    }
    assert!(app.list("/v1/sandboxes").await.is_empty());
    until("the baseline", async || counts() == baseline).await;
    let tenant = appliance.stored_tenants().remove(0);
    until("an empty store", async || children(&tenant).count() == 0).await;
}
