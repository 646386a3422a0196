//! Admin keys, and who may call which route of `/v1/admin`.

use serde_json::{Value, json};

use super::{Reply, Server};
use crate::{
    audit::{Entry, record_alone},
    manage::usage,
};

impl Server {
    /// Without a tenant's name, an operator's.
    pub(super) async fn admin_key(&self, tenant: &str, role: &str) -> String {
        let query = if tenant.is_empty() { "" } else { "?tenant=" };
        let new = json!({ "name": "test", "role": role });
        let call = format!("POST /admin-keys{query}{tenant}");
        let created = self.admin(&call, new).await.ok();
        created["key"].as_str().unwrap().into()
    }

    /// `call` is a method and a path under `/v1/admin`.
    pub(super) async fn manage(&self, key: &str, call: &str, body: Value) -> Reply {
        let call = call.replacen(' ', " /v1/admin", 1);
        self.call(key, &call, body.to_string()).await
    }

    pub(super) async fn view(&self, key: &str, path: &str) -> Value {
        let call = format!("GET {path}");
        self.manage(key, &call, json!({})).await.ok()
    }
}

/// The least that passes the parser, so that the check of the role is reached.
fn least_body(document: &Value, operation: &Value) -> Value {
    let resolve = |schema: &Value| match schema["$ref"].as_str() {
        Some(reference) => document.pointer(&reference[1..]).unwrap().clone(),
        None => schema.clone(),
    };
    let schema = resolve(&operation["requestBody"]["content"]["application/json"]["schema"]);
    let fill = |name: &Value| {
        let name = name.as_str().unwrap();
        let field = resolve(&schema["properties"][name]);
        let value = match field["type"].as_str() {
            _ if field["enum"].is_array() => field["enum"][0].clone(),
            Some("array") => json!([]),
            Some("object") => json!({}),
            Some("boolean") => json!(false),
            Some("integer") => json!(0),
            _ if field["pattern"].is_string() => json!("0".repeat(20)),
            _ => json!(""),
        };
        (name.to_owned(), value)
    };
    let required = schema["required"].as_array().into_iter().flatten();
    Value::Object(required.map(fill).collect())
}

#[tokio::test]
async fn every_admin_route_is_open_to_exactly_its_roles() {
    /// What concerns whoever owns the key, be that a tenant or the operator.
    const SHARED: [&str; 8] = [
        "templates",
        "audit",
        "keys",
        "usage",
        "members",
        "sso",
        "invitations",
        "sessions",
    ];

    let server = Server::start().await;
    let (_, app_key) = server.tenant("acme").await;
    let operator = server.admin_key("", "operator").await;
    let admin = server.admin_key("acme", "admin").await;
    let auditor = server.admin_key("acme", "auditor").await;
    let document = server.call("", "GET /openapi.json", "").await.ok();
    let mut tried = 0;
    for (path, item) in document["paths"].as_object().unwrap() {
        let Some(rest) = path.strip_prefix("/v1/admin/") else {
            continue;
        };
        for (method, operation) in item.as_object().unwrap() {
            let call = format!("{} {path}", method.to_uppercase());
            let call = call
                .replace("{build}", "{id}")
                .replace("{id}", &"0".repeat(20))
                .replace(['{', '}'], "");
            // The document describes these two bodies only in words.
            let body = match &*call {
                "PUT /v1/admin/encryption" => json!({ "settings": { "type": "appliance" } }),
                "PUT /v1/admin/encryption/credential" => json!({ "credential": "x" }),
                _ => least_body(&document, operation),
            };
            let body = body.to_string();
            let is_operators = operation["tags"][0] == "operator";
            let is_shared = SHARED.contains(&rest.split('/').next().unwrap());
            let only_looks = method == "get" || rest == "audit/verify";
            for (role, key, allowed) in [
                ("operator", &operator, is_operators || is_shared),
                ("admin", &admin, !is_operators),
                ("auditor", &auditor, !is_operators && only_looks),
                ("app", &app_key, false),
            ] {
                let reply = server.call(key, &call, body.clone()).await;
                // An earlier call may have revoked the tenant's key.
                let is_refused = reply.status == 403 && reply.body["code"] != "key_revoked";
                assert_eq!(!is_refused, allowed, "{role}: {call}: {reply:?}");
                assert!(
                    reply.status != 401 && reply.status < 500,
                    "{call}: {reply:?}"
                );
            }
            assert_eq!(server.call("", &call, body).await.status, 401, "{call}");
            tried += 1;
        }
    }
    assert!(tried > 50);
    let outside = server.call(&admin, "GET /v1/sandboxes", "").await;
    outside.problem(401, "unauthenticated", "/v1/admin");
}

#[tokio::test]
async fn a_tenants_admin_gains_nothing_of_the_operators() {
    let server = Server::start().await;
    let (tenant, _) = server.tenant("acme").await;
    let admin = server.admin_key("acme", "admin").await;
    let new = json!({ "name": "up", "role": "operator" });
    let refused = server.manage(&admin, "POST /keys", new).await;
    refused.problem(400, "invalid_request", "role");
    for call in ["PATCH /tenant".into(), format!("PATCH /tenants/{tenant}")] {
        let refused = server.manage(&admin, &call, json!({ "vcpus": 999 })).await;
        refused.problem(403, "forbidden", "operator");
    }
    let refused = server.manage(&admin, "PATCH /tenant", json!({ "warm_pool": 9 }));
    refused.await.problem(403, "forbidden", "operator");
    let changed = server.manage(&admin, "PATCH /tenant", json!({ "snapshot_interval_s": 9 }));
    assert_eq!(changed.await.ok()["settings"]["snapshot_interval_s"], 9);
    let denials = server.view(&admin, "/audit?action=request.deny").await;
    assert_eq!(denials["items"].as_array().unwrap().len(), 3);

    let id = server.view(&admin, "/keys").await["items"][0]["id"].take();
    let revoke = format!("POST /keys/{}/revoke", id.as_str().unwrap());
    server.manage(&admin, &revoke, json!({})).await.ok();
    let after = server.manage(&admin, "GET /keys", json!({})).await;
    after.problem(401, "unauthenticated", "revoked");
}

#[tokio::test]
async fn an_operator_sets_what_a_tenant_may_use_but_not_what_it_keeps() {
    let server = Server::start().await;
    let call = format!("PATCH /tenants/{}", server.tenant("acme").await.0);
    let operator = server.admin_key("", "operator").await;
    for name in ["snapshot_retention_s", "snapshot_interval_s"] {
        let refused = server.manage(&operator, &call, json!({ "vcpus": 1, name: 1 }));
        refused
            .await
            .problem(403, "forbidden", "admin of the tenant");
    }
    let changes = json!({ "vcpus": 8, "warm_pool": 0 });
    server.manage(&operator, &call, changes.clone()).await.ok();
    for chain in ["", "tenant=acme"] {
        let last = server.audit_log(chain).await.pop().unwrap();
        assert_eq!(last["detail"], changes, "{chain}");
    }
}

#[tokio::test]
async fn a_tenant_that_was_ever_used_is_never_handed_over() {
    let server = Server::start().await;
    let operator = server.admin_key("", "operator").await;
    let new = server.manage(&operator, "POST /tenants", json!({ "name": "acme" }));
    let tenant = new.await.ok()["id"].take();
    let call = format!("POST /tenants/{}/handover", tenant.as_str().unwrap());
    super::backup::back_up(&server).await;
    server.manage(&operator, &call, json!({})).await.ok();

    // Nothing is left in it but its log, which may have command lines.
    server.key(json!({ "tenant": "acme" })).await;
    server.sql("DELETE FROM api_keys; DELETE FROM apps").await;
    let refused = server.manage(&operator, &call, json!({})).await;
    refused.problem(409, "conflict", "has been used");
}

#[tokio::test]
async fn an_admin_makes_an_app_and_its_key_and_sees_its_volumes_and_their_peak() {
    let server = Server::start().await;
    server.tenant("acme").await;
    let admin = server.admin_key("acme", "admin").await;
    let name = json!({ "name": "analyst" });
    let app = server.manage(&admin, "POST /apps", name.clone()).await.ok();
    let again = server.manage(&admin, "POST /apps", name).await;
    again.problem(409, "conflict", "analyst");
    let app = format!("/apps/{}", app["id"].as_str().unwrap());
    let key = server
        .manage(&admin, &format!("POST {app}/keys"), json!({}))
        .await
        .ok();
    let new = r#"{"name": "data", "size_mib": 64}"#;
    let key = key["key"].as_str().unwrap();
    server.call(key, "POST /v1/volumes", new).await.ok();
    assert_eq!(server.view(&admin, &app).await["active_keys"], 1);
    assert_eq!(
        server.view(&admin, "/tenant").await["usage"]["disk_mib"],
        64
    );

    usage::sample(&server.app).await.unwrap();
    server
        .sql("UPDATE usage_peaks SET at = at - interval '2 days'")
        .await;
    let volume = server.view(&admin, "/volumes").await["items"][0].take();
    assert_eq!(volume["app"], "analyst");
    let delete = format!("DELETE /volumes/{}", volume["id"].as_str().unwrap());
    server.manage(&admin, &delete, json!({})).await.ok();
    let operator = server.admin_key("", "operator").await;
    for (key, span, expected) in [
        (&admin, "day", 0),
        (&admin, "week", 64),
        (&operator, "month", 64),
    ] {
        let history = server.view(key, &format!("/usage?span={span}")).await;
        let points = history["points"].as_array().unwrap().iter();
        let peaks = points.map(|point| point["peak"]["disk_mib"].as_i64().unwrap());
        assert_eq!(peaks.sum::<i64>(), expected, "{span}");
    }
    server
        .manage(&admin, &format!("DELETE {app}"), json!({}))
        .await
        .ok();
    assert_eq!(server.call(key, "GET /v1/volumes", "").await.status, 401);
}

#[tokio::test]
async fn usage_counts_a_tenants_own_sandboxes_and_commands() {
    let server = Server::start().await;
    let (acme, other) = (server.tenant("acme").await.0, server.tenant("b").await.0);
    for (tenant, action) in [
        (acme, "sandbox.create"),
        (acme, "sandbox.create"),
        (acme, "command.start"),
        (acme, "command.signal"),
        (other, "sandbox.create"),
    ] {
        let entry = Entry::new(action, "sandbox");
        let recorded = record_alone(&server.app, tenant, &crate::Actor::System, entry);
        recorded.await.unwrap();
    }
    for (tenant, role, expected) in [
        ("acme", "auditor", (48, 2, 1)),
        ("", "operator", (48, 3, 1)),
    ] {
        let key = server.admin_key(tenant, role).await;
        let history = server.view(&key, "/usage").await;
        let points = history["points"].as_array().unwrap();
        let total = |name: &str| points.iter().filter_map(|p| p[name].as_u64()).sum::<u64>();
        assert_eq!(
            (points.len(), total("created"), total("commands")),
            expected
        );
    }
}

#[tokio::test]
async fn certificate_files_are_read_as_windows_saves_them() {
    let server = Server::start().await;
    let pem = server.app.authorities.cluster.certificate();
    let notepad = format!("\u{feff}{}", pem.replace('\n', "\r\n"));
    let utf16: Vec<u8> = notepad.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let der = bulkhead_net::Certificate::read_all(pem.as_bytes())
        .unwrap()
        .remove(0)
        .der;
    let (app, root) = (&server.app, &crate::Actor::Operator);
    for file in [notepad.as_bytes(), &utf16, &der] {
        crate::manage::trust::add(app, root, file).await.unwrap();
    }
    assert_eq!(
        crate::manage::trust::list(app, root).await.unwrap().len(),
        1
    );
    assert!(
        crate::manage::trust::bundle(app)
            .await
            .unwrap()
            .contains(pem)
    );
}
