//! The guest daemon outlives whatever its workload does.

use bulkhead_tests::{shared, until};
use serde_json::json;

/// Small, so that exhausting it is quick.
fn small() -> serde_json::Value {
    json!({ "memory_mib": 256 })
}

#[tokio::test]
async fn an_emulated_kernel_avoids_the_instruction_that_qemu_gets_wrong() {
    let sandbox = shared::app().await.create().await;
    let flags = sandbox.run("grep -m1 ^flags /proc/cpuinfo").await;
    assert_eq!(flags.contains(" cx16"), bulkhead_tests::vmm() != "qemu");
}

#[tokio::test]
async fn a_process_that_exhausts_memory_dies_alone() {
    let sandbox = shared::app().await.create_with(small()).await;
    let bystander = sandbox.spawn("sleep 6000").await;
    let hog = "python3 -c 'x = [b\"x\" * 2**20 for _ in range(4096)]'";
    assert_eq!(
        sandbox.exec(json!({ "command": hog })).await["exit_code"],
        137
    );
    assert_eq!(sandbox.run("echo alive").await, "alive\n");
    assert_eq!(
        sandbox
            .get(&format!("/commands/{bystander}"))
            .await
            .expect(200)["running"],
        true
    );
}

#[tokio::test]
async fn a_fork_bomb_is_contained_and_can_be_killed() {
    let sandbox = shared::app().await.create_with(small()).await;
    let bomb = json!({ "command": "f() { f | f & }; f; read", "stdin": true });
    let mut events = sandbox.stream(bomb).await;
    let id = events.next_named("start").await.data["id"].clone();
    let complaint = events.next_named("stderr").await.data;
    assert!(complaint.to_string().contains("fork"), "{complaint}");
    drop(events);

    assert_eq!(sandbox.run("echo alive | cat").await, "alive\n");
    let kill = format!("/commands/{}/signal", id.as_str().unwrap());
    sandbox.post(&kill, json!({})).await.expect(204);
    let tasks = "read n < /sys/fs/cgroup/workload/pids.current; echo $n";
    until("the bomb to be gone", async || {
        sandbox.run(tasks).await == "1\n"
    })
    .await;
}

#[tokio::test]
async fn orphans_are_reaped_and_leave_nothing() {
    let sandbox = shared::app().await.create().await;
    sandbox
        .run("for i in {1..10}; do (sleep 0.5 &); done")
        .await;
    // A zombie would count as a task. The one task and cgroup left are this line's own.
    let left = "cd /sys/fs/cgroup/workload; read n < pids.current; set -- */; echo $n $#";
    until("the orphans to be gone", async || {
        sandbox.run(left).await == "1 1\n"
    })
    .await;
}

#[tokio::test]
async fn the_workload_cannot_cut_the_daemon_off() {
    let sandbox = shared::app().await.create().await;
    assert_eq!(
        sandbox
            .run("ls /sys/class/net; tail -n +2 /proc/net/tcp")
            .await,
        "eth0\nlo\n"
    );
    let cut = "for link in /sys/class/net/*; do echo 0 > $link/flags; done; cat /sys/class/net/eth0/operstate; kill -KILL 1";
    assert_eq!(
        sandbox
            .exec(json!({ "command": cut, "user": "root" }))
            .await["stdout"],
        "down\n"
    );
    sandbox.upload("file", "still here").await;
    assert_eq!(sandbox.run("cat file").await, "still here");
}

#[tokio::test]
async fn the_daemon_is_small_and_runs_only_as_init() {
    let sandbox = shared::app().await.create().await;
    let resident = sandbox
        .run("awk '/^VmRSS/ { print $2 }' /proc/1/status")
        .await;
    assert!(
        resident.trim().parse::<u32>().unwrap() < 10 << 10,
        "{resident} KiB"
    );

    let second = sandbox
        .exec(json!({ "command": "/proc/1/exe", "user": "root" }))
        .await;
    assert_eq!(second["exit_code"], 1);
    assert!(second["stderr"].as_str().unwrap().contains("only as PID 1"));
}
