//! Customer-managed keys, against a real Vault and a real SoftHSM.

mod appliance_key;
mod bounds;
mod changes;
mod outages;
mod providers;
mod revocation;

use std::{
    fs::{self, File},
    time::SystemTime,
};

use bulkhead_tests::{App, Appliance, Finished, Sandbox, scratch_dir, until};
use serde_json::{Value, json};

/// Counts in memory, and notes the time of each step. It waits with `read`, since under emulation
/// starting `sleep` twice a second takes much of a CPU.
const COUNTER: &str = "exec 9<> <(:); i=0; \
    while :; do i=$((i+1)); echo $$ $i $EPOCHREALTIME >>/dev/shm/count; read -t 0.5 -u 9; done";
const SECRET: &str = "an-env-value-that-only-the-key-opens";

pub struct Tenant<'a> {
    appliance: &'a Appliance,
    pub name: String,
    id: String,
    pub app: App,
}

impl<'a> Tenant<'a> {
    /// With a key that the appliance holds.
    pub async fn create(appliance: &'a Appliance, name: &str) -> Self {
        let created = appliance.admin_json(&["tenant", "create", name]).await;
        Self {
            appliance,
            name: name.into(),
            id: created["id"].as_str().unwrap().into(),
            app: appliance.new_app(name).await,
        }
    }

    /// With the key that `bulkhead key SET_COMMAND` names.
    pub async fn bringing(
        appliance: &'a Appliance,
        name: &str,
        set_command: &str,
        credential: &str,
    ) -> Self {
        let tenant = Self::create(appliance, name).await;
        tenant.bring(set_command, credential).await;
        tenant
    }

    async fn bring(&self, set_command: &str, credential: &str) {
        self.key_with(set_command, credential).await.success();
        until("the rekey to end", async || {
            self.status().await["rekeying"] == false
        })
        .await;
    }

    fn command(&self, words: &str) -> tokio::process::Command {
        let mut command = self.appliance.cli();
        command.arg("key").args(words.split(' '));
        command.args(["--tenant", &self.name, "--json"]);
        command
    }

    /// Runs `bulkhead key WORDS`.
    pub async fn key(&self, words: &str) -> Finished {
        Finished::of(&mut self.command(words)).await
    }

    /// The same, with a credential on standard input.
    pub async fn key_with(&self, words: &str, credential: &str) -> Finished {
        let file = scratch_dir().join("credential");
        fs::write(&file, format!("{credential}\n")).unwrap();
        let mut command = self.command(words);
        command.args(["--credential-file", "-"]);
        Finished::of(command.stdin(File::open(file).unwrap())).await
    }

    pub async fn status(&self) -> Value {
        self.app.get("/v1/key").await.expect(200)
    }

    pub async fn wait_for_key(&self, state: &str) {
        let what = format!("the key of {} to be {state}", self.name);
        until(&what, async || self.status().await["state"] == state).await;
    }

    /// The newest entries of its audit log.
    async fn audit(&self) -> Vec<Value> {
        let arguments = ["audit", "ls", "--tenant", &self.name];
        let entries = self.appliance.admin_json(&arguments).await;
        entries.as_array().unwrap().clone()
    }

    /// Whether the host has a mount, a loop device or a cgroup for its container. A file that is
    /// still mapped, or a dm-crypt device, would keep the loop device.
    fn is_unlocked(&self) -> bool {
        format!("{:?}", self.appliance.footprint()).contains(&self.id)
    }

    async fn wait_until_locked(&self) {
        let what = format!("the container of {} to be locked", self.name);
        until(&what, async || !self.is_unlocked()).await;
    }
}

/// A sandbox with a secret in its environment and a process that counts.
struct Counting(Sandbox);

impl Counting {
    async fn start(app: &App) -> Self {
        let sandbox = app
            .create_with(json!({ "env": { "SECRET": SECRET } }))
            .await;
        sandbox.spawn(&format!("exec bash -c '{COUNTER}'")).await;
        sandbox
            .run("until [ -s /dev/shm/count ]; do sleep 0.1; done")
            .await;
        Self(sandbox)
    }

    /// Waits for another step, checks that one process made them all, and gives their times.
    async fn steps(&self) -> Vec<f64> {
        assert_eq!(self.0.run("echo $SECRET").await.trim(), SECRET);
        let next = "n=$(wc -l </dev/shm/count); until [ $(wc -l </dev/shm/count) -gt $n ]; do sleep 0.2; done";
        let text = self.0.run(&format!("{next}; cat /dev/shm/count")).await;
        let lines: Vec<Vec<_>> = text.lines().map(|line| line.split(' ').collect()).collect();
        for (index, line) in lines.iter().enumerate() {
            assert_eq!(line[..2], [lines[0][0], &(index + 1).to_string()]);
        }
        lines.iter().map(|line| line[2].parse().unwrap()).collect()
    }

    /// Asserts that it has never left its first VM.
    async fn assert_undisturbed(&self) {
        self.steps().await;
        let events = self
            .0
            .app
            .list(&format!("/v1/events?sandbox={}", self.0.id))
            .await;
        let is_calm = |event: &Value| event["type"].as_str().unwrap().ends_with(".created");
        assert!(events.iter().all(is_calm), "{events:?}");
    }
}

fn unix_time() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64()
}
