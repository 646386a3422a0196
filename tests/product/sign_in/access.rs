//! Every page and form of the portal, for every role, across tenants and from other sites.

use std::{collections::BTreeSet, fs, path::Path, sync::LazyLock};

use bulkhead_protocol::GrantId;
use bulkhead_tests::{Sandbox, eventually};
use reqwest::Method;

use super::*;

/// A line for each route: its path, who may `GET` it and who may `POST` it. The letters stand for
/// a stranger, an operator, an admin, an auditor (reader) and a member, and `-` for no such method.
/// `!` is for nobody, without a token that the table lacks.
///
/// Forms are sent in this order, so what destroys comes after what needs its object.
const ROUTES: &str = include_str!("routes.txt");

/// Whoever may send these forms gets as far as learning that there is no such thing.
const NOTHING_TO_REMOVE: [&str; 2] = ["/audit/forwarding/remove", "/operator/certificates/remove"];

const FORGE: &str = "zebra-forge";
static ACCOUNT: LazyLock<GrantId> = LazyLock::new(GrantId::random);

struct Route {
    pattern: &'static str,
    methods: [(Method, &'static str); 2],
}

fn routes() -> impl Iterator<Item = Route> {
    ROUTES.lines().filter(|line| !line.is_empty()).map(|line| {
        let [pattern, get, post] = Vec::from_iter(line.split_whitespace())[..] else {
            panic!("cannot read {line:?}");
        };
        let methods = [(Method::GET, get), (Method::POST, post)];
        Route { pattern, methods }
    })
}

/// The first argument of each `.route(` under `dir`.
fn declared(dir: &Path, found: &mut BTreeSet<String>) {
    for path in fs::read_dir(dir)
        .unwrap()
        .map(|entry| entry.unwrap().path())
    {
        if path.is_dir() {
            declared(&path, found);
            continue;
        }
        let source = fs::read_to_string(&path).unwrap();
        for other_way in [".nest(", ".nest_service(", ".route_service("] {
            assert!(!source.contains(other_way), "{other_way} in {path:?}");
        }
        for call in source.split(".route(").skip(1) {
            let literal = call.trim_start().strip_prefix('"');
            let literal = literal.unwrap_or_else(|| panic!("a computed route in {path:?}"));
            found.insert(literal.split('"').next().unwrap().into());
        }
    }
}

#[test]
fn the_table_has_every_route() {
    let mut found = BTreeSet::new();
    declared(
        &Path::new(env!("CARGO_MANIFEST_DIR")).join("../web/src"),
        &mut found,
    );
    let listed = BTreeSet::from_iter(routes().map(|route| route.pattern.to_owned()));
    let difference = Vec::from_iter(found.symmetric_difference(&listed));
    assert!(
        difference.is_empty(),
        "routes.txt is wrong about {difference:?}"
    );
}

/// Adds a connector that people consent to, and has a sandbox of Mia's wait for her approval of a
/// call to another. Returns that sandbox, and the id of the approval.
async fn held_call(api: &App, app: &App) -> (Sandbox, String) {
    for (name, builtin, credential, tool) in [
        (FORGE, "gitea", json!({ "client_id": "c" }), "git_read"),
        ("model", "openai", json!({ "secret": "s" }), "models_read"),
    ] {
        let (path, url) = (
            format!("/v1/admin/connectors/{name}"),
            format!("https://{name}.test"),
        );
        let new = json!({ "name": name, "builtin": builtin, "base_url": url });
        api.post("/v1/admin/connectors", new).await.expect(201);
        api.put(&format!("{path}/credential"), credential)
            .await
            .expect(200);
        let on = json!({
            "enabled": true, "all_apps": true, "approval_timeout_s": 3600, "tools": { tool: "ask" },
        });
        api.patch(&path, on).await.expect(200);
    }
    let granted = json!({ "user": "mia@example.com", "connectors": ["model"] });
    let sandbox = app.create_with(granted).await;
    let call = json!({ "command": "curl https://model.test/models", "background": true });
    sandbox.post("/commands", call).await;
    let held = async || api.list("/v1/admin/approvals").await.pop();
    let approval = text(&eventually("a hold", held).await["id"]);
    (sandbox, approval)
}

/// As if Mia had consented. `connectors::gitea` has her do so at a real provider.
async fn connect_account(appliance: &Appliance) {
    let statement = format!(
        "INSERT INTO connector_grants (id, tenant_id, era, app_id, person_id, scopes, sealed_tokens)
         SELECT '{}', c.tenant_id, era, app_id, person_id, '{{}}', '' FROM connectors c, sandboxes
         WHERE c.name = '{FORGE}' AND person_id IS NOT NULL ON CONFLICT DO NOTHING",
        *ACCOUNT
    );
    appliance.sql(&statement).await;
}

/// One of everything, each under the start of the routes that take its id.
struct Objects(Vec<(&'static str, String)>);

impl Objects {
    async fn make(realm: &Realm<'_>, operator: &Browser) -> Self {
        let (api, app) = (&realm.api, realm.appliance.new_app(&realm.name).await);
        realm.signed_in("mia+staff").await;
        let (sandbox, approval) = held_call(api, &app).await;
        let volume = app
            .post("/v1/volumes", json!({ "name": "data", "size_mib": 64 }))
            .await;
        let invitation = json!({ "invitee": "Carol", "role": "member" });
        let invitation = api.post("/v1/admin/invitations", invitation).await;
        realm.signed_in("target+staff").await;
        let first = async |api: &App, path: &str| text(&api.list(path).await[0]["id"]);
        let session = first(api, "/v1/admin/sessions").await;
        let spare_key = json!({ "name": "spare", "role": "auditor" });
        let spare_key = api.post("/v1/admin/keys", spare_key).await;

        operator
            .post(
                "/operator/certificates/request",
                &[("names", "a.test"), ("key_type", "ecdsa")],
            )
            .await;
        let trusted = [("pem", &*realm.idp.ca)];
        operator
            .post("/operator/certificates/trusted/new", &trusted)
            .await;
        let root = realm.appliance.operator().await;
        let authority = &root.list("/v1/admin/trusted-cas").await[0]["sha256"];
        let described = api
            .get(&format!("/v1/admin/sandboxes/{}", sandbox.id))
            .await;
        let app_id = text(&described.expect(200)["app_id"]);
        let key = first(api, &format!("/v1/admin/apps/{app_id}/keys")).await;
        // The rules refuse its registry, so it fails before it needs a VM.
        let build = json!({ "name": "tools", "image": "registry.test/tools" });
        let build = app.post("/v1/templates", build).await.expect(202);
        Self(vec![
            (
                "/snapshots/{snapshot}",
                text(&sandbox.snapshot().await["id"]),
            ),
            ("/sandboxes/{id}", sandbox.id),
            ("/volumes/{id}", text(&volume.expect(201)["id"])),
            ("/apps/{id}", app_id.clone()),
            ("/api-keys/{id}", key),
            ("/admin-keys/{id}", text(&spare_key.expect(201)["id"])),
            ("/members/{id}", realm.member_id("target").await),
            ("/sessions/{id}", session),
            ("/invitations/{id}", text(&invitation.expect(201)["id"])),
            ("/connectors/{id}", FORGE.into()),
            ("/approvals/{id}", approval),
            ("/accounts/{id}", ACCOUNT.to_string()),
            ("/templates/{id}", text(&build["template_id"])),
            ("/builds/{build}", text(&build["id"])),
            ("/connect/{app}", app_id),
            ("/{connector}", FORGE.into()),
            ("/{user}", realm.member_id("mia").await),
            ("/built-in/{name}", "jira".into()),
            ("/tenants/{id}", new_tenant(realm.appliance).await.1),
            ("/nodes/{id}", first(&root, "/v1/admin/nodes").await),
            ("/trusted/{id}", text(authority)),
            ("/manual/{page}", "backup".into()),
            ("/images/{file}", "portal.png".into()),
        ])
    }

    fn fill(&self, pattern: &str) -> String {
        self.0.iter().fold(pattern.into(), |path, (place, id)| {
            let (start, _) = place.split_once('{').unwrap();
            path.replace(place, &format!("{start}{id}"))
        })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Answer {
    Served,
    SentToSignIn,
    Forbidden,
    NotFound,
    NoSuchMethod,
    Broken,
}

async fn ask(browser: &Browser, method: &Method, path: &str, site: &str) -> (Answer, Page) {
    let headers = [("sec-fetch-site", site)];
    let page = browser.send(method.clone(), path, &[], &headers).await;
    let policy = page.header("content-security-policy").unwrap_or_default();
    assert!(policy.starts_with("default-src 'none'"), "{path}: {policy}");
    assert!(!policy.contains("unsafe") && policy.contains("frame-ancestors 'none'"));
    let is_sent_away = page.next().is_some_and(|next| next.path() == "/sign-in");
    let answer = match page.reply.status {
        303 if is_sent_away && path != "/sign-out" => Answer::SentToSignIn,
        // An empty form may well be refused for what it lacks.
        200 | 303 | 400 | 409 => Answer::Served,
        403 => Answer::Forbidden,
        404 => Answer::NotFound,
        405 => Answer::NoSuchMethod,
        _ => Answer::Broken,
    };
    (answer, page)
}

#[tokio::test]
async fn every_route_allows_exactly_whom_it_should() {
    let appliance = Appliance::start().await;
    appliance.list_loopback_services().await;
    // The first tenant has its container already. It gets a name that no page has by chance.
    appliance.sql("UPDATE tenants SET name = 'zebra'").await;
    let realm = Realm::of(&appliance, "zebra".into()).await;
    realm.set_sso(json!({})).await.expect(200);
    let operator = Browser::by_link(&appliance, "", None).await;
    let objects = Objects::make(&realm, &operator).await;
    connect_account(&appliance).await;
    let (other, _) = new_tenant(&appliance).await;
    let outsider = Browser::by_link(&appliance, "", Some(&other)).await;
    let visitors = [
        ('s', realm.browser()),
        ('m', realm.signed_in("mia+staff").await),
        ('r', realm.signed_in("rob+audit").await),
        ('o', operator),
        ('a', realm.signed_in("ada+admins").await),
    ];
    let mut wrong = Vec::new();
    let mut expect =
        async |(who, browser): (char, &Browser), method: &Method, path: &str, site, expected| {
            let (answer, page) = ask(browser, method, path, site).await;
            if answer != expected {
                let status = page.reply.status;
                wrong.push(format!(
                    "{who} {method} {path} ({site}): {status}, not {expected:?}"
                ));
            }
            page
        };

    // First all that must change nothing, and then the forms that are allowed.
    let mut allowed_forms = Vec::new();
    for Route { pattern, methods } in routes() {
        let path = objects.fill(pattern);
        let is_tenants = pattern.contains("{id}") && !pattern.starts_with("/operator");
        let is_public = methods[0].1.contains('s');
        for (method, allowed) in methods {
            for (who, browser) in &visitors {
                let visitor = (*who, browser);
                let expected = match who {
                    's' if !is_public && path == "/sign-out" => Answer::Served,
                    's' if !is_public => Answer::SentToSignIn,
                    _ if allowed == "-" => Answer::NoSuchMethod,
                    _ if !allowed.contains(*who) => Answer::Forbidden,
                    // These have tests of their own. Here they lack their token or tenant.
                    _ if pattern == "/sign-in/start" => Answer::NotFound,
                    _ if path.contains('{') => Answer::Forbidden,
                    'o' if is_tenants => Answer::NotFound,
                    _ => Answer::Served,
                };
                if method == Method::POST {
                    for site in ["cross-site", "same-site"] {
                        expect(visitor, &method, &path, site, Answer::Forbidden).await;
                    }
                    if expected == Answer::Served {
                        allowed_forms.push((visitor, path.clone()));
                        continue;
                    }
                }
                let page = expect(visitor, &method, &path, "same-origin", expected).await;
                let shows_sandbox = page.reply.text().contains(&objects.0[1].1);
                assert!(!shows_sandbox || "ar".contains(*who), "{who} {path}");
            }
            if allowed.contains('a') && !is_public && (is_tenants || method == Method::GET) {
                let expected = if is_tenants {
                    Answer::NotFound
                } else {
                    Answer::Served
                };
                let page = expect(('x', &outsider), &method, &path, "same-origin", expected).await;
                let html = page.reply.text();
                let own = objects.0[..14]
                    .iter()
                    .map(|(_, id)| id)
                    .chain([&realm.name, &realm.id]);
                assert_eq!(own.filter(|id| html.contains(*id)).count(), 0, "{path}");
            }
        }
    }
    let colleague = realm.signed_in("max+staff").await;
    for (pattern, expected) in [
        ("/approvals/{id}", Answer::NotFound),
        ("/accounts/{id}/disconnect", Answer::NotFound),
        ("/connect/{app}/{connector}/{user}", Answer::Forbidden),
    ] {
        for method in [Method::GET, Method::POST] {
            let path = objects.fill(pattern);
            expect(('c', &colleague), &method, &path, "same-origin", expected).await;
        }
    }
    for (visitor, path) in allowed_forms {
        if path.starts_with("/accounts/") {
            connect_account(&appliance).await;
        }
        let expected = if NOTHING_TO_REMOVE.contains(&&*path) {
            Answer::NotFound
        } else {
            Answer::Served
        };
        expect(visitor, &Method::POST, &path, "same-origin", expected).await;
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}
