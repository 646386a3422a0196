//! Every route answers for someone else's ids exactly as for unknown ones.

use std::collections::BTreeSet;

use bulkhead_tests::{App, Reply, shared};
use serde_json::{Value, json};

/// A route as `/openapi.json` names it, then a query or a body. `$name` stands for one of the
/// owner's ids, and `$own` for a sandbox of the caller's.
#[rustfmt::skip]
const CALLS: &[(&str, &str)] = &[
    ("POST /v1/sandboxes", r#"{"snapshot": "$snapshot"}"#),
    ("POST /v1/sandboxes", r#"{"volumes": [{"volume": "$volume", "path": "/data"}]}"#),
    ("GET /v1/sandboxes", "?parent=$sandbox"),
    ("GET /v1/sandboxes/{id}", ""),
    ("PATCH /v1/sandboxes/{id}", r#"{"metadata": {"taken": "yes"}}"#),
    ("DELETE /v1/sandboxes/{id}", ""),
    ("POST /v1/sandboxes/{id}/pause", ""),
    ("POST /v1/sandboxes/{id}/suspend", ""),
    ("POST /v1/sandboxes/{id}/resume", ""),
    ("POST /v1/sandboxes/$own/resume", r#"{"snapshot": "$snapshot"}"#),
    ("POST /v1/sandboxes/{id}/fork", ""),
    ("POST /v1/sandboxes/{id}/rollback", r#"{"snapshot": "$snapshot"}"#),
    ("POST /v1/sandboxes/$own/rollback", r#"{"snapshot": "$snapshot"}"#),
    ("POST /v1/sandboxes/{id}/commands", r#"{"command": "rm kept"}"#),
    ("GET /v1/sandboxes/{id}/commands", ""),
    ("GET /v1/sandboxes/{id}/commands/{command}", ""),
    ("GET /v1/sandboxes/$own/commands/{command}", ""),
    ("GET /v1/sandboxes/{id}/commands/{command}/output", ""),
    ("POST /v1/sandboxes/{id}/commands/{command}/stdin", ""),
    ("POST /v1/sandboxes/{id}/commands/{command}/signal", ""),
    ("POST /v1/sandboxes/{id}/commands/{command}/resize", r#"{"cols": 1, "rows": 1}"#),
    ("PUT /v1/sandboxes/{id}/files", "?path=kept"),
    ("GET /v1/sandboxes/{id}/files", "?path=kept"),
    ("DELETE /v1/sandboxes/{id}/files", "?path=kept"),
    ("GET /v1/sandboxes/{id}/files/stat", "?path=kept"),
    ("GET /v1/sandboxes/{id}/files/list", "?path=."),
    ("POST /v1/sandboxes/{id}/files/mkdir", "?path=new"),
    ("POST /v1/sandboxes/{id}/files/move", "?path=kept&to=moved"),
    ("GET /v1/sandboxes/{id}/files/watch", "?path=."),
    ("GET /v1/sandboxes/{id}/network/explain", "?url=example.com"),
    ("GET /v1/sandboxes/{id}/ports/{port}", ""),
    ("POST /v1/sandboxes/{id}/ports/{port}/links", ""),
    ("GET /v1/sandboxes/{id}/ports/{port}/tunnel", ""),
    ("POST /v1/sandboxes/{id}/snapshots", ""),
    ("GET /v1/sandboxes/{id}/snapshots", ""),
    ("GET /v1/snapshots", ""),
    ("GET /v1/snapshots/{id}", ""),
    ("DELETE /v1/snapshots/{id}", ""),
    ("GET /v1/volumes", ""),
    ("GET /v1/volumes/{id}", ""),
    ("DELETE /v1/volumes/{id}", ""),
    ("POST /v1/sandboxes/{id}/volumes", r#"{"volume": "$volume", "path": "/data"}"#),
    ("POST /v1/sandboxes/$own/volumes", r#"{"volume": "$volume", "path": "/data"}"#),
    ("POST /v1/sandboxes/$own/volumes", r#"{"volume": "$name", "path": "/data"}"#),
    ("DELETE /v1/sandboxes/{id}/volumes/{volume}", ""),
    ("DELETE /v1/sandboxes/$own/volumes/{volume}", ""),
    ("GET /v1/events", "?sandbox=$sandbox"),
    ("POST /v1/templates", r#"{"name": "loot", "sandbox": "$sandbox"}"#),
];

/// These take no id.
const WITHOUT_IDS: &[&str] = &[
    "POST /v1/volumes",
    "GET /v1/key",
    "GET /v1/connectors",
    "GET /v1/templates",
    "POST /v1/templates/uploads",
];

/// A template is its whole tenant's, so these have a test of their own. Each has its body.
#[rustfmt::skip]
const TEMPLATE_CALLS: &[(&str, &str)] = &[
    ("POST /v1/templates", r#"{"name": "loot", "archive": "$upload"}"#),
    ("POST /v1/templates", r#"{"name": "loot", "steps": [{"type": "copy", "upload": "$upload", "destination": "."}]}"#),
    ("GET /v1/templates/{template}", ""),
    ("DELETE /v1/templates/{template}", ""),
    ("GET /v1/templates/{template}/builds", ""),
    ("GET /v1/templates/{template}/builds/{build}", ""),
    ("POST /v1/templates/{template}/builds/{build}/cancel", ""),
    ("GET /v1/templates/{template}/builds/{build}/logs", ""),
    ("PUT /v1/templates/{template}/tags/{tag}", "{}"),
    ("DELETE /v1/templates/{template}/tags/{tag}", ""),
];

const ADMIN: &str = " /v1/admin/";

type Ids = [(&'static str, String)];

/// The status and body, without what is bound to differ.
async fn answer(app: &App, own: &str, (route, rest): (&str, &str), ids: &Ids) -> (u16, Value) {
    let fill = |text: &str| {
        let text = text
            .replace("sandboxes/{id}", "sandboxes/$sandbox")
            .replace("snapshots/{id}", "snapshots/$snapshot")
            .replace("volumes/{id}", "volumes/$volume")
            .replace("{volume}", "$volume")
            .replace("{port}", "80")
            .replace("{command}", "$command")
            .replace("$own", own);
        ids.iter()
            .fold(text, |text, (name, id)| text.replace(name, id))
    };
    let (method, path) = route.split_once(' ').unwrap();
    let (query, body) = if rest.starts_with('?') {
        (rest, "")
    } else {
        ("", rest)
    };
    let request = app.request(method.parse().unwrap(), &fill(&format!("{path}{query}")));
    let reply = Reply::of(request.body(fill(body))).await;
    let mut body = reply.json();
    body["request_id"].take();
    if let Some(detail) = body["detail"].as_str() {
        let blank = |text: String, (name, id): &(&str, String)| text.replace(id, name);
        body["detail"] = ids.iter().fold(detail.to_owned(), blank).into();
    }
    (reply.status, body)
}

async fn routes() -> BTreeSet<String> {
    let document = shared::app().await.get("/openapi.json").await.expect(200);
    let mut routes = BTreeSet::new();
    for (path, item) in document["paths"].as_object().unwrap() {
        let methods = item.as_object().unwrap().keys();
        routes.extend(methods.map(|method| format!("{} {path}", method.to_uppercase())));
    }
    routes
}

#[tokio::test]
async fn the_calls_cover_every_route() {
    let mut routes = routes().await;
    // The admins' have a test of their own, below.
    routes.retain(|route| route.contains(" /v1/") && !route.contains(ADMIN));
    let called = CALLS.iter().chain(TEMPLATE_CALLS).map(|call| call.0);
    let called = called.chain(WITHOUT_IDS.iter().copied());
    assert_eq!(
        routes,
        called.map(|route| route.replace("$own", "{id}")).collect()
    );
}

#[tokio::test]
async fn another_tenants_or_apps_ids_answer_like_unknown_ones() {
    let owner = shared::app().await;
    let sandbox = owner
        .create_with(json!({ "rolling_snapshots": false }))
        .await;
    sandbox.upload("kept", "contents").await;
    let command = sandbox.spawn("sleep 9999").await;
    let new_volume = json!({ "name": "payroll", "size_mib": 64 });
    let volume = owner
        .post("/v1/volumes", new_volume.clone())
        .await
        .expect(201);
    let id = |object: &Value| object["id"].as_str().unwrap().to_owned();
    let real = [
        ("$sandbox", sandbox.id.clone()),
        ("$snapshot", id(&sandbox.snapshot().await)),
        ("$volume", id(&volume)),
        ("$command", command.clone()),
        ("$name", "payroll".into()),
    ];
    let mut unknown = real.clone();
    for (digit, (_, id)) in unknown.iter_mut().enumerate() {
        *id = digit.to_string().repeat(20);
    }
    let before = sandbox.describe().await;

    for intruder in [shared::neighbour().await, shared::app().await] {
        let own = intruder
            .create_with(json!({ "rolling_snapshots": false }))
            .await
            .id;
        for &call in CALLS {
            let (status, body) = answer(&intruder, &own, call, &real).await;
            let expected = answer(&intruder, &own, call, &unknown).await;
            assert_eq!((status, &body), (expected.0, &expected.1), "{call:?}");
            // A call that failed for a mistake of its own would prove nothing.
            let is_empty_list = status == 200 && body["items"] == json!([]);
            let is_running = call.0.ends_with("$own/resume") && status == 409;
            assert!(
                status == 404 || is_empty_list || is_running,
                "{call:?}: {body}"
            );
        }
        for list in ["/v1/sandboxes", "/v1/events"] {
            assert!(
                !intruder.get(list).await.text().contains(&sandbox.id),
                "{list}"
            );
        }
        intruder
            .post("/v1/volumes", new_volume.clone())
            .await
            .expect(201);
    }

    assert_eq!(sandbox.describe().await, before);
    assert_eq!(sandbox.download("kept").await, b"contents");
    let command = sandbox.get(&format!("/commands/{command}")).await;
    assert_eq!(command.expect(200)["running"], true);
    assert_eq!(owner.list("/v1/volumes").await, [volume]);
}

/// `build` is a ready one of the tenant `default`, with the default tag.
pub async fn assert_hidden_from_others(build: &Value, upload: &str) {
    let text = |field: &str| build[field].as_str().unwrap().to_owned();
    let ids = |[template, build, upload]: [String; 3]| {
        let tag = ("{tag}", "default".to_owned());
        [
            ("{template}", template),
            ("{build}", build),
            ("$upload", upload),
            tag,
        ]
    };
    let unknown = ids(["0", "1", "2"].map(|digit| digit.repeat(20)));
    let (neighbour, appliance) = (shared::neighbour().await, shared::appliance());
    let intruders = [
        (neighbour, " /v1/"),
        (appliance.admin_of("neighbour").await, ADMIN),
        (appliance.operator().await, ADMIN),
    ];
    for (index, (intruder, prefix)) in intruders.iter().enumerate() {
        for template in [text("template_id"), text("template")] {
            let real = ids([template, text("id"), upload.into()]);
            for (route, body) in TEMPLATE_CALLS {
                // The operator must say where it builds.
                let body = match index {
                    2 => body.replace(r#""name""#, r#""tenant": "default", "name""#),
                    _ => (*body).to_owned(),
                };
                let call = (&*route.replace(" /v1/", prefix), &*body);
                let got = answer(intruder, "", call, &real).await;
                assert_eq!(got, answer(intruder, "", call, &unknown).await, "{call:?}");
                assert_eq!(got.0, 404, "{call:?}: {got:?}");
            }
        }
        let list = intruder.get(&format!("{}templates", prefix.trim())).await;
        assert!(!list.expect(200).to_string().contains(&text("template")));
    }
    for template in [text("template_id"), text("template")] {
        let create = json!({ "template": template });
        let refused = intruders[0].0.post("/v1/sandboxes", create).await;
        refused.problem(400, "unknown_template");
    }
}

/// It takes its routes from `/openapi.json`, so a new one is covered as soon as it exists.
#[tokio::test]
async fn no_admin_route_shows_or_touches_another_tenant() {
    let (appliance, owner) = (shared::appliance(), shared::app().await);
    let admin = appliance.admin_of("default").await;
    let sandbox = owner
        .create_with(json!({ "rolling_snapshots": false }))
        .await;
    let volume = json!({ "name": "payroll", "size_mib": 64 });
    let volume = owner.post("/v1/volumes", volume).await.expect(201);
    let described = format!("/v1/admin/sandboxes/{}", sandbox.id);
    let app = admin.get(&described).await.expect(200)["app_id"].take();
    let keys = format!("/v1/admin/apps/{}/keys", app.as_str().unwrap());
    // A person, their session and an invitation, without the cost of an identity provider.
    let person = bulkhead_protocol::PersonId::random();
    // The same id names a connector, the person's account with it, and a call that waits.
    let connector = json!({ "name": person, "builtin": "github" });
    admin
        .post("/v1/admin/connectors", connector)
        .await
        .expect(201);
    let seed = format!(
        "INSERT INTO people (id, tenant_id, issuer, subject, name, groups, role)
             SELECT '{person}', id, '', '', 'Ada', '{{}}', 'member' FROM tenants WHERE name = 'default';
         INSERT INTO sessions (id, sha256, tenant_id, person_id, expires_at)
             SELECT id, '', tenant_id, id, now() + '1 h' FROM people WHERE id = '{person}';
         INSERT INTO invitations (id, sha256, tenant_id, invitee, role, created_by, expires_at)
             SELECT id, '', tenant_id, name, role, '', now() + '1 h' FROM people WHERE id = '{person}';
         INSERT INTO connector_grants (id, tenant_id, era, app_id, person_id, scopes, sealed_tokens)
             SELECT name, tenant_id, era, {app}, name, '{{}}', '' FROM connectors WHERE name = '{person}';
         INSERT INTO approvals (id, tenant_id, sandbox_id, connector, tool, sealed_request, expires_at, awaited_until)
             SELECT id, tenant_id, '{}', id, '', '', now() + '1 h', now() + '1 h' FROM people WHERE id = '{person}'",
        sandbox.id,
        app = app.to_string().replace('"', "'"),
    );
    appliance.sql(&seed).await;
    let real = [
        ("/sandboxes/{id}", json!(sandbox.id)),
        ("/snapshots/{id}", sandbox.snapshot().await["id"].take()),
        ("/volumes/{id}", volume["id"].clone()),
        ("/apps/{id}", app),
        ("/connectors/{name}", json!(person)),
        ("/accounts/{id}", json!(person)),
        ("/approvals/{id}", json!(person)),
        ("/api-keys/{id}", admin.list(&keys).await[0]["id"].take()),
        (
            "/keys/{id}",
            admin.list("/v1/admin/keys").await[0]["id"].take(),
        ),
        ("/members/{id}", json!(person)),
        ("/sessions/{id}", json!(person)),
        ("/invitations/{id}", json!(person)),
    ];
    let real = real.map(|(pattern, id)| (pattern, id.as_str().unwrap().to_owned()));
    let tenant = admin.get("/v1/admin/tenant").await.expect(200)["id"].take();
    let before = sandbox.describe().await;

    shared::neighbour().await;
    let neighbour = appliance.admin_of("neighbour").await;
    let operator = appliance.operator().await;
    let routes = routes().await;
    let is_tested_here = |route: &&String| route.contains(ADMIN) && !route.contains("{template}");
    for route in routes.iter().filter(is_tested_here) {
        let known = real.iter().find(|(pattern, _)| route.contains(pattern));
        let body = match route.ends_with("/rollback") {
            true => json!({ "snapshot": real[1].1 }).to_string(),
            false => String::new(),
        };
        let ask = async |intruder: &App, id: &str| {
            let route = route.replace("{id}", id).replace("{name}", id);
            answer(intruder, "", (&route, &body), &[]).await
        };
        if let Some((_, id)) = known {
            for (intruder, refusal) in [(&neighbour, 404), (&operator, 403)] {
                let answer = ask(intruder, id).await;
                assert_eq!(answer, ask(intruder, &"0".repeat(20)).await, "{route}");
                // The operators have keys and people of their own.
                let is_shared = real[8..].iter().any(|(shared, _)| route.contains(shared));
                let refusal = if is_shared { 404 } else { refusal };
                assert_eq!(answer.0, refusal, "{route}: {answer:?}");
            }
        } else if route.contains("/tenants/{id}") {
            let answer = ask(&neighbour, tenant.as_str().unwrap()).await;
            assert_eq!(answer.0, 403, "{route}: {answer:?}");
        } else if route.contains('{') {
            let answer = ask(&neighbour, &"0".repeat(20)).await;
            assert_eq!(answer.0, 403, "{route} takes an id that this test lacks");
        } else if route.starts_with("GET") {
            for intruder in [&neighbour, &operator] {
                let text = intruder.get(&route["GET ".len()..]).await.text();
                assert!(real.iter().all(|(_, id)| !text.contains(id)), "{route}");
            }
        }
    }
    assert_eq!(sandbox.describe().await, before);
    assert_eq!(owner.list("/v1/volumes").await, [volume]);
}
