//! The code interpreter's template.

use bulkhead_tests::{Reply, Sandbox, Sdk, eventually, shared};
use serde_json::{Value, json};

/// The lines of the reply.
async fn execute(sandbox: &Sandbox, body: Value) -> Vec<Value> {
    let request = sandbox.app.request(reqwest::Method::POST, "/execute");
    let request = request.header("bulkhead-sandbox-id", &sandbox.id);
    let reply = Reply::of(request.header("bulkhead-sandbox-port", 49999).json(&body)).await;
    assert_eq!(reply.status, 200, "{}", reply.text());
    let parse = |line| serde_json::from_str(line).unwrap();
    reply.text().lines().map(parse).collect()
}

#[tokio::test]
async fn sandboxes_from_one_boot_are_warm_and_draw_different_numbers() {
    let app = shared::app().await;
    let admin = shared::appliance().admin_of("default").await;
    let code = "import os, sys; m = sys.modules
f\"{os.environ['N']} {m['random'].random()} {m['numpy.random'].rand()} {m['pandas'].__name__}\"";
    let mut drawn = std::collections::BTreeSet::new();
    for n in ["1", "2"] {
        let template = "code-interpreter-v1";
        let settings =
            json!({ "template": template, "env": { "N": n }, "rolling_snapshots": false });
        let sandbox = app.create_with(settings).await;
        assert_eq!(sandbox.describe().await["memory_mib"], 1024);
        let lines = execute(
            &sandbox,
            json!({ "code": code, "env_vars": { "A": "unsaid" } }),
        )
        .await;
        let text = lines.last().unwrap()["text"].as_str();
        let words: Vec<_> = text
            .unwrap_or_else(|| panic!("{lines:?}"))
            .split(' ')
            .collect();
        assert_eq!((words[0], words[3]), (n, "pandas"));
        let log = format!("/v1/admin/audit?action=code.run&object={}", sandbox.id);
        let entry = eventually("the audit log", async || admin.list(&log).await.pop()).await;
        assert_eq!(entry["secret"]["code"], code);
        assert!(!entry.to_string().contains("unsaid"));
        drawn.extend([words[1].to_owned(), words[2].to_owned()]);
    }
    assert_eq!(drawn.len(), 4);
}

mod sdk {
    use super::*;

    #[tokio::test]
    async fn python_and_javascript_run_cells() {
        let app = shared::app().await;
        let sdk = Sdk(shared::appliance(), &app);
        sdk.test("test_interpreter.py", &[]).await;
        sdk.test("interpreter.test.mjs", &[]).await;
    }
}
