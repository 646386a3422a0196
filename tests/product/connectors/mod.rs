//! Connectors, from real guests. Most use the tenant `default` of the shared appliance, and one VM.

mod bursts;
mod gitea;
mod mcp;
mod wiki;

use bulkhead_tests::{App, Reply, Sandbox};
use serde_json::{Value, json};

/// One connector, as its tenant's admin manages it.
struct Connector {
    admin: App,
    path: String,
}

impl Connector {
    fn named(admin: &App, name: &str) -> Self {
        Self {
            admin: admin.clone(),
            path: format!("/v1/admin/connectors/{name}"),
        }
    }

    /// It is on for every app, with a static secret, and each tool is off.
    async fn add(admin: &App, new: Value, secret: &str) -> Self {
        let added = admin.post("/v1/admin/connectors", new).await.expect(201);
        let connector = Self::named(admin, text(&added["name"]));
        let path = format!("{}/credential", connector.path);
        admin
            .put(&path, json!({ "secret": secret }))
            .await
            .expect(200);
        connector
            .change(json!({ "enabled": true, "all_apps": true }))
            .await;
        connector
    }

    async fn change(&self, changes: Value) {
        self.admin.patch(&self.path, changes).await.expect(200);
    }

    async fn switch(&self, tool: &str, switch: &str) {
        self.change(json!({ "tools": { tool: switch } })).await;
    }
}

/// What `curl` gets in the guest. Under emulation, loading every authority would be most of its time.
async fn curl(sandbox: &Sandbox, arguments: &[&str]) -> Reply {
    let line = format!(
        "curl -sS --include --path-as-is --cacert /usr/local/share/ca-certificates/bulkhead.crt {}",
        shell_words::join(arguments)
    );
    let output = sandbox.run(&line).await;
    let (head, body) = output.split_once("\r\n\r\n").unwrap();
    let headers = head
        .lines()
        .skip(1)
        .filter_map(|line| line.split_once(": "));
    let header = |(name, value): (&str, &str)| (name.parse().unwrap(), value.parse().unwrap());
    Reply {
        status: head.split(' ').nth(1).unwrap().parse().unwrap(),
        headers: headers.map(header).collect(),
        body: body.into(),
    }
}

#[track_caller]
fn text(value: &Value) -> &str {
    value
        .as_str()
        .unwrap_or_else(|| panic!("{value} is no text"))
}
