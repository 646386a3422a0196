//! More than one machine.

mod faults;
mod joining;
mod monitoring;
mod witness;

use bulkhead_tests::{Appliance, Sandbox};
use serde_json::Value;

async fn node(server: &Appliance, name: &str) -> Value {
    let nodes = server.admin_json(&["node", "ls"]).await;
    let mut nodes = nodes.as_array().unwrap().iter();
    nodes.find(|node| node["name"] == name).unwrap().clone()
}

/// Those of this type that its owner has been sent.
async fn events(sandbox: &Sandbox, kind: &str) -> Vec<Value> {
    let path = format!("/v1/events?sandbox={}", sandbox.id);
    let mut events = sandbox.app.list(&path).await;
    events.retain(|event| event["type"] == kind);
    events
}
