//! A link to a port, in a real Chromium. The steps are in `tests/browser/ports.test.mjs`.

use bulkhead_tests::{Appliance, in_chromium};
use serde_json::json;

#[tokio::test]
async fn a_link_admits_a_browser_to_one_port() {
    let appliance = Appliance::start_with("sandbox_domain = 'run.test'").await;
    let sandbox = super::serving(&appliance.app(), json!({})).await;
    let mut links = Vec::new();
    for path in ["/ports/8000/links", "/ports/8001/links"] {
        links.push(sandbox.post(path, json!({})).await.expect(201)["url"].take());
    }
    let world = json!({
        "url": sandbox.app.url,
        "links": links,
        "chromiumArgs": ["--host-resolver-rules=MAP *.run.test 127.0.0.1"],
    });
    in_chromium("ports.test.mjs", &world, &sandbox.app.ca).await;
}
