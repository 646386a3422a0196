//! `bulkhead recovery-key`, `backup` and `restore`.

use std::{
    env,
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use bulkhead_tests::{
    Appliance, Finished, Sandbox, Vault, bulkhead, files_containing, scratch_dir, until,
};
use nix::mount::{MsFlags, mount, umount};
use serde_json::json;
use tokio::{process::Command, time::sleep};

use crate::keys::Tenant;

const SECRET: &str = "only-the-customers-key-opens-this";
/// An idle collector takes up a request within three seconds.
const COLLECTOR_PATIENCE: Duration = Duration::from_secs(4);

/// Holds a backup in the middle, until the file `go` exists.
const SLOW_AGE: &str = r#"#!/bin/sh
here=${0%/*}
touch "$here/waiting"
until [ -e "$here/go" ]; do sleep 0.1; done
PATH=${PATH#*:} exec age "$@"
"#;

async fn back_up(appliance: &Appliance, file: &Path) -> Finished {
    Finished::of(appliance.cli().args(["backup", "--output"]).arg(file)).await
}

async fn restore(file: &Path, key: &Path, dir: &Path) -> Finished {
    let mut command = bulkhead();
    command.arg("restore").arg(file).arg("--data-dir").arg(dir);
    Finished::of(command.arg("--recovery-key-file").arg(key)).await
}

async fn issue_key(appliance: &Appliance) -> PathBuf {
    let key = appliance.admin(&["recovery-key", "issue"]).await;
    assert!(key.starts_with("AGE-SECRET-KEY-1") && !key.contains('\n'));
    let file = scratch_dir().join("key");
    fs::write(&file, key).unwrap();
    file
}

#[tokio::test]
async fn a_running_sandbox_resumes_on_another_appliance_but_not_under_a_revoked_key() {
    let config = "names = ['sandboxes.test']\n";
    let (original, vault) = tokio::join!(Appliance::start_with(config), Vault::start());
    let token = vault.create_key("research").await;
    let set = vault.set_command("research");
    let tenant = Tenant::bringing(&original, "research", &set, &token).await;
    let file = scratch_dir().join("backup");
    (back_up(&original, &file).await).failure("bulkhead recovery-key issue");
    let key = refuses_bad_input(&original).await;

    let app = original.new_app("research").await;
    let settings = json!({ "env": { "SECRET": SECRET }, "rolling_snapshots": false });
    let sandbox = app.create_with(settings).await;
    sandbox.spawn("exec sleep 999").await;
    let state = "cat note /dev/shm/note; pgrep -x sleep";
    let write = "echo $SECRET | tee note >/dev/shm/note; until pgrep -x sleep; do :; done";
    sandbox.run(write).await;
    let before = sandbox.run(state).await;
    back_up_while_deleting(&original, &file, &tenant, &sandbox).await;
    let ca = fs::read(original.dir().join("ca.pem")).unwrap();
    original.stop().await;
    let recovery_key = fs::read_to_string(&key).unwrap();
    let secrets = [SECRET, &token, &recovery_key];
    assert!(files_containing(&original.log_path(), &secrets).is_empty());

    vault.delete("sys/policies/acl/research").await;
    let second = Appliance::stopped("data");
    restore(&file, &key, second.dir()).await.success();
    assert_eq!(files_containing(second.dir(), &secrets), [] as [&Path; 0]);
    second.up().await;
    (restore(&file, &key, second.dir()).await).failure("is not empty");
    assert_eq!(fs::read(second.dir().join("ca.pem")).unwrap(), ca);
    let restored_config = fs::read_to_string(second.dir().join("bulkhead.toml"));
    assert_eq!(restored_config.unwrap(), config);

    let sandbox = Sandbox {
        app: second.app_with_key(app.key),
        id: sandbox.id,
    };
    assert_eq!(sandbox.describe().await["state"], "suspended");
    let refused = sandbox.post("/resume", json!({})).await.expect(403);
    assert_eq!(refused["code"], "key_revoked");
    vault.allow("research").await;
    let resumed = sandbox.resume().await;
    assert_eq!(resumed["last_start"]["memory_restored"], true);
    assert_eq!(sandbox.run(state).await, before);

    // The store is this appliance's own now: it adds to it, and collects it.
    let restored = objects(&second);
    sandbox.snapshot().await;
    for snapshot in (sandbox.app)
        .list(&format!("/v1/sandboxes/{}/snapshots", sandbox.id))
        .await
    {
        let path = format!("/v1/snapshots/{}", snapshot["id"].as_str().unwrap());
        sandbox.app.delete(&path).await.expect(204);
    }
    sandbox.delete().await;
    until("the restored objects to be collected", async || {
        restored.iter().all(|object| !object.exists())
    })
    .await;
    second.admin(&["audit", "verify"]).await;
    back_up(&second, &file).await.success();
}

/// What is deleted during a backup stays in the store until the backup has it.
async fn back_up_while_deleting(
    appliance: &Appliance,
    file: &Path,
    tenant: &Tenant<'_>,
    sandbox: &Sandbox,
) {
    let gate = scratch_dir();
    fs::write(gate.join("age"), SLOW_AGE).unwrap();
    fs::set_permissions(gate.join("age"), Permissions::from_mode(0o755)).unwrap();
    let mut backup = appliance.cli();
    let path = format!("{}:{}", gate.display(), env::var("PATH").unwrap());
    backup
        .env("PATH", path)
        .args(["backup", "--json", "--output"]);

    let meanwhile = async {
        until("the backup to begin", async || {
            gate.join("waiting").exists()
        })
        .await;
        let held = objects(appliance);
        sandbox.delete().await;
        (tenant.key("rekey").await).failure("is being backed up");
        sleep(COLLECTOR_PATIENCE).await;
        assert!(held.iter().all(|object| object.exists()));
        fs::write(gate.join("go"), "").unwrap();
        held
    };
    let (finished, held) = tokio::join!(Finished::of(backup.arg(file)), meanwhile);
    let report: serde_json::Value = serde_json::from_str(&finished.success()).unwrap();
    let whole =
        json!({ "sandboxes": 1, "stale_sandboxes": 0, "rekeying_tenants": 0, "lost_objects": 0 });
    assert_eq!(report["summary"], whole);
    until("the collector to go on", async || {
        held.iter().all(|object| !object.exists())
    })
    .await;
}

/// Returns the recovery key that is in force afterwards.
async fn refuses_bad_input(appliance: &Appliance) -> PathBuf {
    let (old_key, key) = (issue_key(appliance).await, issue_key(appliance).await);
    let scratch = scratch_dir();
    let (file, target) = (scratch.join("small"), scratch.join("data"));
    back_up(appliance, &file).await.success();
    (back_up(appliance, &key).await).failure("is not a backup");

    let listing = "age --decrypt --identity \"$0\" \"$1\" | tar --list";
    let mut stock = Command::new("sh");
    let listing = Finished::of(stock.args(["-c", listing]).args([&key, &file])).await;
    assert!(listing.success().contains("server/appliance.key\n"));

    (restore(&file, &old_key, &target).await).failure("another recovery key");
    (restore(&file, &file, &target).await).failure("holds no recovery key");
    let good = fs::read(&file).unwrap();
    let flipped = |at: usize| [&good[..at], &[good[at] ^ 1], &good[at + 1..]].concat();
    for (bad, cause) in [
        (Vec::new(), "not a Bulkhead backup"),
        (good[..good.len() / 2].to_vec(), "cut short or altered"),
        (good[..good.len() - 1].to_vec(), "cut short or altered"),
        (flipped(good.len() / 2), "cut short or altered"),
        (flipped(good.len() - 1), "cut short or altered"),
        ([&good[..], b"\n"].concat(), "cut short or altered"),
    ] {
        fs::write(scratch.join("bad"), bad).unwrap();
        (restore(&scratch.join("bad"), &key, &target).await).failure(cause);
    }
    assert!(!target.exists());

    let (tiny, tmpfs) = (scratch_dir(), Some("tmpfs"));
    mount(tmpfs, &tiny, tmpfs, MsFlags::empty(), Some("size=1m")).unwrap();
    let no_room = [
        back_up(appliance, &tiny.join("backup")).await,
        restore(&file, &key, &tiny).await,
    ];
    let left = fs::read_dir(&tiny).unwrap().count();
    until("the unmount", async || umount(&tiny).is_ok()).await;
    for refusal in no_room {
        refusal.failure("too little disk");
    }
    assert_eq!(left, 0);

    // As an interrupted restore leaves it.
    fs::create_dir_all(target.join("server")).unwrap();
    for file in [".restoring", "server/appliance.key"] {
        fs::write(target.join(file), "").unwrap();
    }
    let mut server = bulkhead();
    server.args(["server", "--listen", "127.0.0.1:0", "--data-dir"]);
    (Finished::of(server.arg(&target)).await).failure("has not finished");
    restore(&file, &key, &target).await.success();
    let appliance_key = |dir: &Path| fs::read(dir.join("server/appliance.key")).unwrap();
    assert_eq!(appliance_key(&target), appliance_key(appliance.dir()));
    assert!(!target.join(".restoring").exists());
    key
}

fn objects(appliance: &Appliance) -> Vec<PathBuf> {
    let list = |dir: PathBuf| {
        fs::read_dir(dir)
            .unwrap()
            .map(|entry| entry.unwrap().path())
    };
    let objects = (appliance.stored_tenants().into_iter())
        .flat_map(list)
        .flat_map(list);
    let objects = Vec::from_iter(objects);
    assert!(!objects.is_empty());
    objects
}
