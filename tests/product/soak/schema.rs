//! Schemathesis against `/openapi.json`, with each kind of key.

use bulkhead_tests::{App, Appliance, binary, scratch_dir};
use serde_json::json;
use tokio::{fs, process::Command};

const CHECKS: &str = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance";
/// These stream without end, or would take away the key, the node or the certificate under test.
const LEFT_OUT: &str = r"/events$|/watch$|/keys/\{id\}/revoke$|/nodes/\{id\}/|/certificate$";

/// A shell in a terminal would wait for input, and the coverage phase ignores fixed parameters.
const ENDING_COMMANDS: &str = "[[operations]]
    include-name = 'POST /v1/sandboxes/{id}/commands'
    phases.coverage.enabled = false
    parameters = { 'body.timeout_s' = 1 }";

/// Returns whether it found nothing.
async fn examine(app: &App, paths: &str, parameters: &str) -> bool {
    let dir = scratch_dir();
    // A 503 is an answer that the document has: a full node, or a service that is not there.
    let config = format!(
        "headers = {{ Authorization = 'Bearer {}' }}
         checks.not_a_server_error.expected-statuses = ['2xx', '3xx', '4xx', 502, 503]
         [parameters]\n{parameters}\n{ENDING_COMMANDS}",
        app.key
    );
    fs::write(dir.join("schemathesis.toml"), config)
        .await
        .unwrap();
    let mut run = Command::new(binary().with_file_name("../schemathesis/bin/schemathesis"));
    run.current_dir(dir)
        .args(["run", &format!("{}/openapi.json", app.url)]);
    run.arg("--tls-verify").arg(&app.ca);
    run.args(["--checks", CHECKS, "--include-path-regex", paths]);
    run.args([
        "--exclude-path-regex",
        LEFT_OUT,
        "--phases=coverage,fuzzing",
    ]);
    run.args([
        "--seed=1",
        "--max-examples=25",
        "--no-shrink",
        "--warnings=off",
    ]);
    run.args(["--suppress-health-check=all", "--request-timeout=60"]);
    run.kill_on_drop(true).status().await.unwrap().success()
}

#[tokio::test]
async fn no_reply_is_a_500_or_outside_the_document() {
    let appliance = &Appliance::start_with("[node]\nmemory_mib = 2048").await;
    appliance.set_warm_pool(0).await;
    let app = appliance.app();
    let sandbox = app.create_with(json!({ "rolling_snapshots": false })).await;
    let within = format!("'path.id' = '{}'", sandbox.id);
    let (admin, operator) = (
        appliance.admin_of("default").await,
        appliance.operator().await,
    );
    let passed = [
        examine(&app, r"^/v1/sandboxes/\{id\}/", &within).await,
        examine(&app, r"^/(?!v1/admin/|v1/sandboxes/\{id\}/)", "").await,
        examine(&admin, "^/v1/admin/", "").await,
        examine(&operator, "^/v1/admin/", "").await,
    ];
    assert_eq!(passed, [true; 4]);
    super::assert_never_faulted(appliance);
}
