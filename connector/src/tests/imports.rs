use serde_json::{Map, Value, json};

use super::{
    super::{Method, import},
    *,
};

const ORDERS: &str = include_str!("samples/orders.yaml");

#[test]
fn yaml_and_json_give_the_same_file() {
    let json: Value = serde_saphyr::from_str(ORDERS).unwrap();
    let expected = include_str!("samples/orders.toml");
    let from_windows = format!("\u{feff}{}", ORDERS.replace('\n', "\r\n"));
    for document in [ORDERS, &from_windows] {
        assert_eq!(import("orders", document).unwrap(), expected);
    }
    // A JSON value has its keys sorted.
    let sorted = |text: &str| std::collections::BTreeSet::from_iter(text.lines().map(String::from));
    assert_eq!(
        sorted(&import("orders", &json.to_string()).unwrap()),
        sorted(expected)
    );
}

#[test]
fn a_large_swagger_document_gets_two_tools_for_each_tag() {
    let item = |n| {
        let operation = json!({"tags": [if n % 2 == 0 { "even ones" } else { "odd" }]});
        (
            format!("/things/{n}"),
            json!({"get": operation, "post": operation}),
        )
    };
    let mut paths = Map::from_iter((0..60).map(item));
    paths.insert("/$batch".into(), json!({"post": {"tags": ["odd"]}}));
    let document = json!({
        "swagger": "2.0",
        "basePath": "/api",
        "securityDefinitions": {"app": {"type": "oauth2", "flow": "application", "tokenUrl": "/t"}},
        "paths": paths,
    });
    let definition = Definition::parse(&import("things", &document.to_string()).unwrap()).unwrap();
    assert_eq!(definition.base_url, None);
    assert!(matches!(
        definition.auth[0].method,
        Method::ClientCredentials(_)
    ));
    assert_eq!(definition.tools.len(), 5);
    assert_eq!(
        tool(&definition, "GET /api/things/58").unwrap(),
        "even_ones_read"
    );
    assert_eq!(
        tool(&definition, "POST /api/things/7").unwrap(),
        "odd_write"
    );
    let batch = tool(&definition, "POST /api/%24batch").unwrap();
    assert!(definition.tool(&batch).unwrap().catch_all);
}

#[test]
fn a_mistake_is_named_with_its_line() {
    let json = |paths| format!("{{\"openapi\": \"3.1.0\",\n\"paths\": {{\n{paths}\n}}}}");
    for (document, line, cause) in [
        (
            ORDERS.replace("3.0.3", "4.0"),
            Some(1),
            "only OpenAPI 2 and 3",
        ),
        (
            ORDERS.replace("/graphql:", "/graph/../ql:"),
            Some(36),
            "the path `/graph/../ql`",
        ),
        (
            ORDERS.replace("operationId: query", "$ref: q.yaml"),
            Some(38),
            "bundle the document",
        ),
        (
            ORDERS.replace("operationId: query", "tags: {a: b}"),
            Some(38),
            "sequence",
        ),
        (ORDERS.replace("  title", "\ttitle"), Some(3), "tab"),
        (json(r#""/a/{b": {}"#), Some(3), "has no `}`"),
        (json(r#""/a": {"get": 1}"#), Some(3), "invalid type"),
        (json(r#""/a" {}"#), Some(3), "expected `:`"),
        (json(""), None, "has 0 operations"),
        ("name: other".into(), Some(1), "`openapi` or `swagger`"),
        (" ".repeat(17 << 20), None, "16 MiB"),
    ] {
        let invalid = import("orders", &document).unwrap_err();
        assert!(invalid.cause.contains(cause), "{cause}: {invalid}");
        assert_eq!(invalid.place.map(|(line, _)| line), line, "{invalid}");
    }
}

#[test]
fn aliases_cannot_blow_a_document_up() {
    let level = |n: usize| format!("a{}: &a{0} [{}]\n", n + 1, format!("*a{n},").repeat(9));
    let levels: String = (0..12).map(level).collect();
    let invalid = import("orders", &format!("a0: &a0 x\n{levels}{ORDERS}")).unwrap_err();
    assert!(invalid.place.is_some(), "{invalid}");
}

#[test]
fn server_variables_cannot_either() {
    let variables = json!({"a": {"default": "{a}".repeat(100_000)}});
    let server = json!({"url": format!("/{}", "{a}".repeat(100_000)), "variables": variables});
    let document = json!({"openapi": "3.0.0", "servers": [server]});
    let invalid = import("orders", &document.to_string()).unwrap_err();
    assert!(invalid.cause.ends_with("at most 2000 bytes"), "{invalid}");
}
