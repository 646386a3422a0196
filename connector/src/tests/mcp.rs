use serde_json::json;

use super::{super::mcp_file, *};

pub const JSON: (&str, &str) = ("content-type", "application/json");
const READ: &str = r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"read"}}"#;

pub fn send(line: &str, headers: &[(&str, &str)], body: &str) -> Result<String, Refusal> {
    let text = mcp_file("notes", &BASE.parse().unwrap()).unwrap();
    tool_with(&Definition::parse(&text).unwrap(), line, headers, body)
}

#[test]
fn each_method_needs_its_tool() {
    let listen = |filter| json!({"notifications": filter});
    for (method, params, expected) in [
        (
            "tools/call",
            json!({"name": "read", "arguments": {"name": "erase"}}),
            Some("read"),
        ),
        ("tools/call", json!({"name": "mcp:prompts"}), None),
        ("tools/call", json!({"Name": "erase"}), None),
        ("Tools/Call", json!({"name": "erase"}), None),
        ("tools/list", json!(null), Some("(protocol)")),
        ("initialize", json!({}), Some("(protocol)")),
        ("server/discover", json!({}), Some("(protocol)")),
        ("notifications/initialized", json!({}), Some("(protocol)")),
        ("notifications/../tools/call", json!({}), None),
        (
            "resources/read",
            json!({"uri": "file:///a"}),
            Some("mcp:resources"),
        ),
        ("prompts/list", json!({}), Some("mcp:prompts")),
        (
            "completion/complete",
            json!({"ref": {"type": "ref/prompt"}}),
            Some("mcp:prompts"),
        ),
        (
            "subscriptions/listen",
            listen(json!({"toolsListChanged": true})),
            Some("(protocol)"),
        ),
        (
            "subscriptions/listen",
            listen(json!({"resourceSubscriptions": []})),
            Some("mcp:resources"),
        ),
        (
            "subscriptions/listen",
            listen(json!({"resourceSubscriptions\0ListChanged": []})),
            Some("mcp:resources"),
        ),
        (
            "subscriptions/listen",
            json!({"Notifications": {"resourceSubscriptions": []}}),
            None,
        ),
        ("tasks/list", json!({}), None),
        ("vendor/run", json!({}), None),
    ] {
        let body = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
        let found = send("POST /", &[JSON], &body.to_string());
        assert_eq!(found.ok().as_deref(), expected, "{body}");
    }
    let reply = r#"{"jsonrpc":"2.0","id":1,"result":{}}"#;
    for (line, body) in [("POST /", reply), ("GET /", ""), ("DELETE /", "")] {
        assert_eq!(send(line, &[JSON], body).unwrap(), "(protocol)");
    }
}

#[test]
fn no_body_hides_a_second_call() {
    for body in [
        &format!("[{READ}]"),
        &format!("{READ}\n{READ}"),
        &format!("\u{feff}{READ}"),
        r#"{"method":"tools/call","params":{"name":"read","name":"erase"}}"#,
        r#"{"method":"tools/call","params":{"name":"read","NAME":"erase"}}"#,
        r#"{"method":"tools/call","params":{"name":"read","n\u0061me":"erase"}}"#,
        r#"{"method":"tools/call","params":{"name\u0000":"erase","name":"read"}}"#,
        r#"{"method":"tools/call","params":{"name":"read"},"paramſ":{"name":"erase"}}"#,
        r#"{"method":"tools/call","params":["erase"]}"#,
        r#"{"method":"tools/call","params":{"name":["erase"]}}"#,
        r#"{"method":"tools/call","method":"ping","params":{"name":"erase"}}"#,
        r#"{"result":{},"Method":"tools/call","params":{"name":"erase"}}"#,
        r#"{"result":{},"method":"ping"}"#,
        "{}",
        "",
    ] {
        let found = send("POST /", &[JSON], body);
        assert!(
            matches!(found, Err(Refusal::Malformed(_))),
            "{body}: {found:?}"
        );
    }
}

#[test]
fn headers_and_url_must_agree_with_the_body() {
    for name in ["read", "=?base64?cmVhZA==?="] {
        let headers = [JSON, ("mcp-method", "tools/call"), ("mcp-name", name)];
        assert_eq!(send("POST /", &headers, READ).unwrap(), "read");
    }
    for more in [
        &[("mcp-name", "erase")][..],
        &[("mcp-name", "read"), ("mcp-name", "erase")],
        &[("mcp_name", "erase")],
        &[("mcp-method", "ping")],
        &[("content-encoding", "gzip")],
    ] {
        assert!(
            send("POST /", &[&[JSON], more].concat(), READ).is_err(),
            "{more:?}"
        );
    }
    for line in ["POST /?method=ping", "POST /admin", "PUT /", "GET /"] {
        assert!(send(line, &[JSON], READ).is_err(), "{line}");
    }
    assert!(send("POST /", &[("content-type", "text/plain")], READ).is_err());
    assert!(send("GET /", &[("upgrade", "websocket")], "").is_err());
    assert!(send("GET /", &[("mcp-name", "erase")], "").is_err());
}
