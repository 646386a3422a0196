//! `/mcp`: its revisions and its gate. The whole-product tests run its tools.

use axum::{body::Body, http::Request};
use http_body_util::BodyExt;
use serde_json::{Value, json};
use tower::ServiceExt;

use super::Server;

const NEWEST: &str = "2026-07-28";

async fn post(server: &Server, key: &str, headers: &[(&str, &str)], body: &Value) -> (u16, Value) {
    let mut request = Request::post("/mcp").header("host", "bulkhead.test");
    for (name, value) in headers
        .iter()
        .chain([&("authorization", &*format!("Bearer {key}"))])
    {
        request = request.header(*name, *value);
    }
    let request = request.body(Body::from(body.to_string())).unwrap();
    let (head, body) = server
        .api
        .clone()
        .oneshot(request)
        .await
        .unwrap()
        .into_parts();
    let body = body.collect().await.unwrap().to_bytes();
    (
        head.status.as_u16(),
        serde_json::from_slice(&body).unwrap_or_default(),
    )
}

fn request(method: &str, params: Value) -> Value {
    json!({ "jsonrpc": "2.0", "id": 7, "method": method, "params": params })
}

fn stateless(version: &str, method: &str, mut params: Value) -> Value {
    params["_meta"] = json!({
        "io.modelcontextprotocol/protocolVersion": version,
        "io.modelcontextprotocol/clientCapabilities": {},
    });
    request(method, params)
}

#[tokio::test]
async fn initialize_agrees_on_a_revision_and_needs_no_session() {
    let server = Server::start().await;
    let (_, key) = server.tenant("acme").await;
    for (asked, agreed) in [
        ("2025-03-26", "2025-03-26"),
        ("2024-11-05", "2025-11-25"),
        (NEWEST, "2025-11-25"),
    ] {
        let hello = request("initialize", json!({ "protocolVersion": asked }));
        let (_, reply) = post(&server, &key, &[], &hello).await;
        assert_eq!(
            (&reply["id"], &reply["result"]["protocolVersion"]),
            (&json!(7), &json!(agreed))
        );
    }
    let notification = json!({ "jsonrpc": "2.0", "method": "notifications/initialized" });
    assert_eq!(
        post(&server, &key, &[], &notification).await,
        (202, Value::Null)
    );
    assert_eq!(server.call(&key, "GET /mcp", "").await.status, 405);

    let (_, listed) = post(&server, &key, &[], &request("tools/list", json!({}))).await;
    assert!(!listed.to_string().contains("$ref"), "{listed}");
    for tool in listed["result"]["tools"].as_array().unwrap() {
        assert!(
            tool["description"].is_string() && tool["outputSchema"]["type"] == "object",
            "{tool}"
        );
        for argument in tool["inputSchema"]["properties"]
            .as_object()
            .unwrap()
            .values()
        {
            assert!(
                argument["type"].is_string() && argument["description"].is_string(),
                "{tool}"
            );
        }
    }
}

#[tokio::test]
async fn a_malformed_request_gets_the_error_that_the_specification_names() {
    let server = Server::start().await;
    let (_, key) = server.tenant("acme").await;
    let version = |version| ("mcp-protocol-version", version);
    let (method, name) = (|method| ("mcp-method", method), |name| ("mcp-name", name));
    let call = stateless(NEWEST, "tools/call", json!({ "name": "list_sandboxes" }));
    let calling = |last| vec![version(NEWEST), method("tools/call"), last];
    for (headers, body, expected) in [
        (calling(name("list_sandboxes")), call.clone(), (200, None)),
        (
            calling(name("=?base64?bGlzdF9zYW5kYm94ZXM=?=")),
            call.clone(),
            (200, None),
        ),
        (
            calling(name("delete_sandbox")),
            call.clone(),
            (400, Some(-32020)),
        ),
        (
            [calling(name("list_sandboxes")), vec![name("x")]].concat(),
            call.clone(),
            (400, Some(-32020)),
        ),
        (vec![], call, (400, Some(-32020))),
        (
            vec![version(NEWEST)],
            request("tools/list", json!({})),
            (400, Some(-32602)),
        ),
        (
            vec![version("2031-01-01")],
            request("tools/list", json!({})),
            (400, Some(-32022)),
        ),
        (
            vec![version("2031-01-01"), method("tools/list")],
            stateless("2031-01-01", "tools/list", json!({})),
            (400, Some(-32022)),
        ),
        (
            vec![version(NEWEST), method("ping")],
            stateless(NEWEST, "ping", json!({})),
            (404, Some(-32601)),
        ),
        (
            vec![],
            request("prompts/list", json!({})),
            (200, Some(-32601)),
        ),
        (
            vec![],
            request("tools/call", json!({ "name": "none" })),
            (200, Some(-32602)),
        ),
        (
            vec![],
            request("tools/call", json!([1])),
            (400, Some(-32600)),
        ),
        (
            vec![],
            json!([request("ping", json!({}))]),
            (400, Some(-32600)),
        ),
        (vec![], json!({}), (400, Some(-32600))),
    ] {
        let (status, reply) = post(&server, &key, &headers, &body).await;
        assert_eq!(
            (status, reply["error"]["code"].as_i64()),
            expected,
            "{body} gave {reply}"
        );
    }
    let broken = server.call(&key, "POST /mcp", "{").await;
    assert_eq!(
        (broken.status, &broken.body["error"]["code"]),
        (400, &json!(-32700))
    );
}

#[tokio::test]
async fn keys_scopes_origins_and_rates_hold_and_denials_are_audited() {
    let server = Server::start().await;
    let (_, key) = server.tenant("acme").await;
    let ping = request("ping", json!({}));
    let admin = server.admin_key("acme", "admin").await;
    for key in ["", "bhk_unknown", &admin] {
        assert_eq!(post(&server, key, &[], &ping).await.0, 401);
    }
    for (origin, status) in [
        ("https://bulkhead.test", 200),
        ("https://80-a.bulkhead.test", 403),
        ("null", 403),
    ] {
        assert_eq!(
            post(&server, &key, &[("origin", origin)], &ping).await.0,
            status
        );
    }
    let reader = server
        .key(json!({ "tenant": "acme", "scopes": ["read"] }))
        .await;
    let create = request("tools/call", json!({ "name": "create_sandbox" }));
    let (status, refused) = post(&server, &reader, &[], &create).await;
    assert_eq!((status, &refused["result"]["isError"]), (200, &json!(true)));
    let text = refused["result"]["content"][0]["text"].as_str().unwrap();
    assert!(text.starts_with("missing_scope: "), "{text}");

    let mut log = server.audit_log("tenant=acme").await;
    log.retain(|entry| entry["action"] == "request.deny");
    let denials = log
        .iter()
        .map(|entry| json!([entry["object"], entry["detail"]["code"]]));
    let expected =
        ["forbidden", "forbidden", "missing_scope"].map(|code| json!(["POST /mcp", code]));
    assert_eq!(Vec::from_iter(denials), expected);

    server
        .set("acme", json!({ "requests_per_s": 1 }))
        .await
        .ok();
    let burst = futures::future::join_all((0..20).map(|_| post(&server, &key, &[], &ping))).await;
    assert!(burst.iter().any(|(status, _)| *status == 429));
}
