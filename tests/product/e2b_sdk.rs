//! E2B's SDKs, unchanged. Most of the assertions are in `tests/sdk`.

use std::{fs, path::Path};

use bulkhead_tests::{
    App, Finished, Reply, Sdk, shared,
    upstream::{self, Host, Web},
};
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};

use crate::network::Admin;

const QUICK_START: &str = include_str!("../../docs/quick-start.md");

#[tokio::test]
async fn python_runs_commands_and_moves_files_and_each_is_audited() {
    let (appliance, app) = (shared::appliance(), shared::app().await);
    Sdk(appliance, &app).test("test_agent.py", &[]).await;

    let admin = appliance.admin_of("default").await;
    let events = app.list("/v1/events").await;
    let path = format!(
        "/v1/admin/audit?object={}",
        events[0]["sandbox"].as_str().unwrap()
    );
    let entries = admin.list(&path).await;
    for action in ["command.start", "command.signal", "file.write", "file.read"] {
        let mut found = entries.iter().filter(|entry| entry["action"] == action);
        let actor = found.next().expect(action)["actor"].to_string();
        assert!(actor.contains("app:"), "{actor}");
    }
}

#[tokio::test]
async fn python_manages_sandboxes_volumes_and_rules() {
    let (appliance, app) = (upstream::shared().await, shared::app().await);
    let hosts = ["one.e2b.test", "two.e2b.test"].map(Host::public);
    let _servers = (Web::start(&hosts[0]).await, Web::start(&hosts[1]).await);
    Admin::of(appliance).await.allow("*.e2b.test").await;
    Sdk(appliance, &app).test("test_lifecycle.py", &[]).await;
}

#[tokio::test]
async fn asynchronous_python_streams() {
    let app = shared::app().await;
    Sdk(shared::appliance(), &app)
        .test("test_async.py", &[])
        .await;
}

#[tokio::test]
async fn javascript_does_the_same() {
    let app = shared::app().await;
    Sdk(shared::appliance(), &app)
        .test("e2b.test.mjs", &[])
        .await;
}

#[tokio::test]
async fn the_quick_starts_run_from_their_own_lines() {
    let block = |language: &str| {
        let mut blocks = QUICK_START.rsplit("```");
        blocks
            .find_map(|block| block.strip_prefix(language))
            .unwrap()
    };
    let (appliance, app) = (shared::appliance(), shared::app().await);
    let sdk = Sdk(appliance, &app);
    let mut python = sdk.python(&["-c", block("python\n")]);
    python.env("E2B_API_KEY", app.key.replace("bhk_", "e2b_"));
    for mut program in [
        sdk.command("bash".into(), &["-euo", "pipefail", "-c", block("sh\n")]),
        python,
        sdk.node(&["--input-type=module", "--eval", block("js\n")]),
    ] {
        assert_eq!(Finished::of(&mut program).await.success(), "hello world\n");
    }
    assert!(app.list("/v1/sandboxes").await.is_empty());

    let read = |path: &str| fs::read_to_string(Path::new(path)).unwrap();
    let trusted = read(&appliance.client_env()["SSL_CERT_FILE"]);
    assert!(trusted.contains(&read("/etc/ssl/certs/ca-certificates.crt")));
}

#[tokio::test]
async fn a_token_opens_one_sandbox_for_as_long_as_its_key_lasts() {
    let (appliance, app) = (shared::appliance(), shared::app().await);
    let stranger = shared::neighbour().await;
    let (own, other) = (create(&app).await, create(&app).await);
    let id = own["sandboxID"].as_str().unwrap();
    let list_commands = async |token: &Value| {
        let request = (app.http.post(format!("{}/process.Process/List", app.url)))
            .header("e2b-sandbox-id", id)
            .header("e2b-sandbox-port", "49983")
            .header("x-access-token", token.as_str().unwrap());
        Reply::of(request).await.status
    };
    assert_eq!(list_commands(&own["envdAccessToken"]).await, 200);
    for wrong in [
        &other["envdAccessToken"],
        &own["trafficAccessToken"],
        &json!(""),
    ] {
        assert_eq!(list_commands(wrong).await, 401);
    }

    for (method, path, body) in [
        (Method::GET, "", json!({})),
        (Method::GET, "/metrics", json!({})),
        (Method::POST, "/connect", json!({})),
        (Method::POST, "/pause", json!({})),
        (Method::POST, "/fork", json!({})),
        (Method::POST, "/snapshots", json!({})),
        (Method::POST, "/timeout", json!({ "timeout": 0 })),
        (Method::PUT, "/network", json!({})),
        (Method::PUT, "/paused-retention", json!({})),
        (Method::DELETE, "", json!({})),
    ] {
        let request = control(&stranger, method, &format!("/sandboxes/{id}{path}"));
        let unknown = json!({ "code": 404, "message": "there is no such sandbox" });
        assert_eq!(Reply::of(request.json(&body)).await.expect(404), unknown);
    }

    let key = own["envdAccessToken"]
        .as_str()
        .unwrap()
        .split('_')
        .next()
        .unwrap();
    let keys = appliance
        .admin_json(&["api-key", "ls", "--tenant", "default"])
        .await;
    let name = &keys
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["id"] == key)
        .unwrap()["app"];
    let second = [
        "api-key",
        "create",
        "--tenant",
        "default",
        "--app",
        name.as_str().unwrap(),
    ];
    let second = appliance.app_with_key(appliance.admin(&second).await);
    let connect = control(
        &second,
        Method::POST,
        &format!("/v2/sandboxes/{id}/connect"),
    );
    let token = Reply::of(connect).await.expect(200)["envdAccessToken"].take();
    assert_eq!(list_commands(&token).await, 200);
    let key = token.as_str().unwrap().split('_').next().unwrap();
    appliance
        .admin(&["api-key", "revoke", "--tenant", "default", key])
        .await;
    assert_eq!(list_commands(&token).await, 401);
    assert_eq!(list_commands(&own["envdAccessToken"]).await, 200);
}

fn control(app: &App, method: Method, path: &str) -> RequestBuilder {
    let request = app.http.request(method, format!("{}{path}", app.url));
    request.header("x-api-key", &app.key)
}

async fn create(app: &App) -> Value {
    let request = control(app, Method::POST, "/v2/sandboxes");
    let body = json!({ "templateID": "base", "timeout": 3600 });
    Reply::of(request.json(&body)).await.expect(201)
}
