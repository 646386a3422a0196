//! Volumes: they outlive sandboxes, and are captured, forked and rewound with them.

use bulkhead_tests::{App, Reply, Sandbox, shared};
use reqwest::Method;
use serde_json::json;

use crate::snapshots::roll_back;

/// Makes the volume `data`, and gives its path in the API.
pub async fn volume(app: &App) -> String {
    let volume = app.post("/v1/volumes", json!({ "name": "data", "size_mib": 64 }));
    format!(
        "/v1/volumes/{}",
        volume.await.expect(201)["id"].as_str().unwrap()
    )
}

pub async fn with_volume(app: &App) -> Sandbox {
    let volumes = json!([{ "volume": "data", "path": "/data" }]);
    app.create_with(json!({ "volumes": volumes })).await
}

async fn attach(sandbox: &Sandbox, path: &str) -> Reply {
    let attachment = json!({ "volume": "data", "path": path });
    sandbox.post("/volumes", attachment).await
}

async fn detach(sandbox: &Sandbox) -> Reply {
    Reply::of(sandbox.request(Method::DELETE, "/volumes/data")).await
}

#[tokio::test]
async fn a_volume_serves_one_sandbox_at_a_time_and_outlives_it() {
    let app = shared::app().await;
    let volume = volume(&app).await;
    let again = app.post("/v1/volumes", json!({ "name": "data" })).await;
    again.problem(409, "conflict");
    let (first, second) = tokio::join!(with_volume(&app), app.create());
    first.run("echo unsynced > /data/file").await;
    attach(&second, "/mnt").await.problem(409, "volume_in_use");
    app.delete(&volume).await.problem(409, "volume_in_use");
    first.delete().await;

    attach(&second, "/proc/x")
        .await
        .problem(400, "invalid_request");
    attach(&second, "/mnt/new dir").await.expect(200);
    second.suspend().await;
    assert_eq!(second.run("cat '/mnt/new dir/file'").await, "unsynced\n");
    let user = second.run("cd '/mnt/new dir'; sleep 600 & echo $!").await;
    detach(&second).await.problem(409, "volume_in_use");
    let user = user.trim();
    second
        .run(&format!(
            "kill {user}; while kill -0 {user}; do sleep 0.1; done"
        ))
        .await;
    assert_eq!(detach(&second).await.expect(200)["volumes"], json!([]));
    app.delete(&volume).await.expect(204);
    second.suspend().await;
    second.run("test ! -e '/mnt/new dir/file'").await;
}

#[tokio::test]
async fn forks_get_private_copies_and_a_rollback_rewinds_only_its_own_writes() {
    let app = shared::app().await;
    volume(&app).await;
    let sandbox = with_volume(&app).await;
    sandbox.run("echo early > /data/file").await;
    let early = sandbox.snapshot().await;
    let fork = sandbox.fork(1).await.remove(0);
    fork.run("echo fork >> /data/file").await;
    sandbox.run("echo late >> /data/file").await;
    fork.suspend().await;
    assert_eq!(fork.run("cat /data/file").await, "early\nfork\n");

    detach(&sandbox).await.expect(200);
    roll_back(&sandbox, &early).await.expect(200);
    assert_eq!(sandbox.run("cat /data/file").await, "early\n");

    detach(&sandbox).await.expect(200);
    attach(&fork, "/shared").await.expect(200);
    fork.run("echo other >> /shared/file").await;
    fork.delete().await;
    assert_eq!(app.list("/v1/volumes").await.len(), 1);
    attach(&sandbox, "/data").await.expect(200);
    roll_back(&sandbox, &early)
        .await
        .problem(409, "volume_changed");
    assert_eq!(sandbox.run("cat /data/file").await, "early\nother\n");
}
