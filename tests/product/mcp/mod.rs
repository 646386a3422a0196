//! `/mcp`, through the official client.

use std::env;

use bulkhead_tests::{App, Finished, Reply, shared, until};
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};
use tokio::process::Command;

const PAGE: &str = include_str!("../../../docs/mcp.md");

/// What the program prints.
async fn python(app: &App, program: &str, arguments: &[&str]) -> String {
    let tests = env::current_exe().unwrap();
    let mut python = Command::new(tests.ancestors().nth(3).unwrap().join("mcp/bin/python"));
    python.args(["-c", program]).args(arguments).env_clear();
    python.envs(shared::appliance().client_env());
    Finished::of(python.env("BULKHEAD_API_KEY", &app.key))
        .await
        .success()
}

fn call(app: &App, tool: &str, arguments: Value) -> RequestBuilder {
    let params = json!({ "name": tool, "arguments": arguments });
    let body = json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params });
    app.request(Method::POST, "/mcp").json(&body)
}

#[tokio::test]
async fn the_quick_start_runs_as_it_is_written() {
    let mut blocks = PAGE.split("```");
    let example = blocks.find_map(|block| block.strip_prefix("python\n"));
    let app = shared::app().await;
    assert_eq!(python(&app, example.unwrap(), &[]).await, "42\n");
    assert_eq!(app.list("/v1/sandboxes").await, [] as [Value; 0]);
}

#[tokio::test]
async fn the_official_client_uses_every_tool_with_and_without_initialize() {
    let app = shared::app().await;
    let printed = python(&app, include_str!("tools.py"), &["sandboxes"]).await;
    let admin = shared::appliance().admin_of("default").await;
    let path = format!("/v1/admin/audit?object={}", printed.trim());
    let log = admin.list(&path).await;
    for action in [
        "sandbox.create",
        "command.start",
        "file.write",
        "file.read",
        "sandbox.delete",
    ] {
        assert!(
            log.iter().any(|entry| entry["action"] == action),
            "{action}"
        );
    }
}

#[tokio::test]
async fn run_code_keeps_its_state_and_returns_charts() {
    python(
        &shared::app().await,
        include_str!("tools.py"),
        &["interpreter"],
    )
    .await;
}

#[tokio::test]
async fn hanging_up_kills_the_command_and_no_other_app_reaches_the_sandbox() {
    let sandbox = shared::app().await.create().await;
    let arguments = json!({ "sandbox_id": sandbox.id, "command": "sleep 999", "timeout_s": 3600 });
    for stranger in [shared::app().await, shared::neighbour().await] {
        let refused = Reply::of(call(&stranger, "run_command", arguments.clone())).await;
        let text = &refused.expect(200)["result"]["content"][0]["text"];
        assert_eq!(text, "not_found: there is no such sandbox");
    }

    let request = call(&sandbox.app, "run_command", arguments);
    let waiting = tokio::spawn(request.send());
    let command = async || sandbox.get("/commands").await.expect(200)["items"][0].clone();
    until("the command to run", async || {
        command().await["running"] == true
    })
    .await;
    waiting.abort();
    until("the command to be killed", async || {
        command().await["signal"] == "SIGKILL"
    })
    .await;
}
