//! Sandboxes reach what rules allow, and nothing else. Each test has names of its own under
//! `.test`, so their rules do not meet in the tenant that they share.

mod admins;
mod clients;
mod escapes;
mod resilience;
mod rules;
mod site;

use bulkhead_tests::{App, Appliance, Process, Sandbox, eventually, shared, upstream};
use serde_json::{Value, json};
use tokio::{
    io::{self, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

/// The admin of a tenant `default`.
pub struct Admin(App);

impl Admin {
    pub async fn of(appliance: &Appliance) -> Self {
        Self(appliance.admin_of("default").await)
    }

    pub async fn allow(&self, hosts: &str) {
        self.add(json!({ "action": "allow", "hosts": hosts })).await;
    }

    async fn add(&self, rules: Value) {
        let added = self.0.post("/v1/admin/network/rules", rules).await;
        added.expect(201);
    }

    async fn decisions(&self, sandbox: &Sandbox) -> Vec<Value> {
        let path = format!("/v1/admin/audit?object={}", sandbox.id);
        let mut entries = self.0.list(&path).await;
        entries.retain(|entry| entry["action"].as_str().unwrap().starts_with("network."));
        entries
    }

    /// Waits for a decision about `sandbox` to reach the audit log.
    async fn decision(&self, sandbox: &Sandbox, is_wanted: impl Fn(&Value) -> bool) -> Value {
        eventually("a decision in the audit log", async || {
            self.decisions(sandbox).await.into_iter().find(&is_wanted)
        })
        .await
    }
}

/// An app and the admin of its tenant, on the shared appliance.
async fn tenant() -> (App, Admin) {
    let admin = Admin::of(upstream::shared().await).await;
    (shared::app().await, admin)
}

/// The body and the status that curl gets. The status is `000` if there is no answer.
async fn fetch(sandbox: &Sandbox, url: &str) -> String {
    let curl = format!("curl -s -m 120 -w ' %{{http_code}}' {url} || true");
    sandbox.run(&curl).await
}

/// Opens a connection from a sandbox, which stays open until something else closes it.
pub async fn hold_connection(sandbox: &Sandbox, name: &str, listener: &TcpListener) -> TcpStream {
    let port = listener.local_addr().unwrap().port();
    let hold = format!("exec 3<>/dev/tcp/{name}/{port}; cat <&3 >held; touch closed");
    sandbox.spawn(&hold).await;
    let accepted = tokio::time::timeout(bulkhead_tests::PATIENCE, listener.accept()).await;
    let (mut stream, _) = accepted.expect("the sandbox did not connect").unwrap();
    stream.write_all(b"greeting").await.unwrap();
    stream
}

pub async fn wait_until_closed(mut stream: TcpStream) {
    let mut sink = io::sink();
    let drained = tokio::time::timeout(bulkhead_tests::PATIENCE, io::copy(&mut stream, &mut sink));
    drained.await.map(drop).expect("the connection stays open");
}

/// Waits until the gateway has given up root.
pub async fn gateway_of(appliance: &Appliance) -> Process {
    let is_gateway = |process: &Process| {
        let line = std::fs::read(format!("/proc/{}/cmdline", process.pid));
        line.is_ok_and(|line| line.starts_with(b"bulkhead\0gateway\0"))
            && process.status("NoNewPrivs").is_some_and(|flag| flag == "1")
    };
    eventually("the gateway to run", async || {
        appliance.footprint().processes.into_iter().find(is_gateway)
    })
    .await
}
