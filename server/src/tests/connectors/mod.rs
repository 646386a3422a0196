//! Connectors, as the gateway, admins and people use them.

mod approvals;
mod calls;
mod consent;
mod discovery;
mod permits;
mod provider;
mod tokens;

use std::time::Duration;

use bulkhead_protocol::{
    AppId, NodeId, PersonId, SandboxId, SessionId, TenantId,
    gateway::{Call, Verdict},
};
use serde_json::{Value, json};
use tokio::{task::JoinHandle, time::sleep};
use tokio_util::sync::CancellationToken;

use self::provider::{Form, Provider};
use super::{Reply, Server};
use crate::{
    Actor, App, Person, Role,
    connectors::{
        call,
        consent::{Callback, Link, begin, finish},
    },
};

const PORTAL: &str = "https://portal.test";
const FILE: &str = r#"
version = 1
name = "tracker"
base_url = "https://tracker.test"

[[auth]]
name = "token"
kind = "bearer"

[[auth]]
name = "person"
kind = "authorization_code"
authorize_url = "{login}/authorize"
token_url = "{login}/token"
revoke_url = "{login}/revoke"

[[auth]]
name = "client"
kind = "client_credentials"
token_url = "{login}/token"

[[tools]]
name = "read"
scopes = ["issues:read"]
routes = ["GET /issues"]

[[tools]]
name = "write"
scopes = ["issues:write"]
routes = ["PUT /issues"]
"#;

/// A tenant whose app may `read` with `tracker`, and a sandbox that works for Ann.
struct World {
    server: Server,
    provider: Provider,
    tenant: TenantId,
    app: AppId,
    app_key: String,
    admin: String,
    node: NodeId,
    sandbox: SandboxId,
    ann: PersonId,
    bob: PersonId,
}

impl World {
    /// `auth` is one of [`FILE`]'s.
    async fn new(auth: &str) -> Self {
        let server = Server::start().await;
        let (tenant, app_key) = server.tenant("acme").await;
        let admin = server.admin_key("acme", "admin").await;
        let apps = server.view(&admin, "/apps").await;
        let world = Self {
            provider: Provider::start().await,
            app: apps["items"][0]["id"].as_str().unwrap().parse().unwrap(),
            node: NodeId::random(),
            sandbox: SandboxId::random(),
            ann: PersonId::random(),
            bob: PersonId::random(),
            server,
            tenant,
            app_key,
            admin,
        };
        world.populate().await;
        let login_url = world.list_service(world.provider.port).await;
        let new = json!({ "definition": FILE, "login_url": login_url });
        world.manage("POST /connectors", new).await.ok();
        let credential = match auth {
            "token" => json!({ "secret": " static-secret\n" }),
            _ => json!({ "auth": auth, "client_id": "id", "secret": "client-secret" }),
        };
        world
            .manage("PUT /connectors/tracker/credential", credential)
            .await
            .ok();
        world
            .change(json!({ "enabled": true, "apps": [world.app], "tools": { "read": "on" } }))
            .await;
        world
    }

    async fn populate(&self) {
        let Self {
            tenant,
            app,
            node,
            sandbox,
            ann,
            bob,
            ..
        } = self;
        let settings = json!({ "issuer": "https://idp.test", "portal_url": PORTAL });
        let sso = json!({ "settings": settings, "client_secret": "" }).to_string();
        let secrets = self.server.app.appliance_key.secrets();
        let sso = secrets.seal(&format!("identity-provider/1/{tenant}"), sso.as_bytes());
        let sso = hex::encode(sso.unwrap());
        let rows = format!(
            "INSERT INTO identity_providers VALUES ('{tenant}', '\\x{sso}');
             INSERT INTO people (id, tenant_id, issuer, subject, name, email, groups, granted_role, role)
             SELECT id, '{tenant}', 'https://idp.test', name, name, name || '@acme.test', '{{}}', 'member', 'member'
             FROM (VALUES ('{ann}', 'ann'), ('{bob}', 'bob')) new (id, name);
             INSERT INTO nodes (id, name) VALUES ('{node}', 'node');
             INSERT INTO sandboxes (id, tenant_id, app_id, node_id, person_id, connectors, template, vcpus,
                 memory_mib, disk_mib, metadata, idle_timeout_s, on_idle, max_lifetime_s, wake_on_access,
                 rolling_snapshots, state, vmm)
             VALUES ('{sandbox}', '{tenant}', '{app}', '{node}', '{ann}', '{{tracker}}', 'base', 1,
                 128, 1024, '{{}}', 0, 'suspend', 0, true, false, 'running', '\"qemu\"')"
        );
        self.server.sql(&rows).await;
    }

    /// Has the operator let the server call a port of loopback. Returns its URL.
    async fn list_service(&self, port: u16) -> String {
        let operator = self.server.admin_key("", "operator").await;
        let site = json!({ "services": [format!("127.0.0.1:{port}")] });
        self.server.manage(&operator, "PUT /site", site).await.ok();
        format!("http://127.0.0.1:{port}")
    }

    /// Another server on the same database.
    async fn second_server(&self) -> App {
        let app = App::open(&self.server.config, CancellationToken::new());
        app.await.unwrap()
    }

    async fn manage(&self, call: &str, body: Value) -> Reply {
        self.server.manage(&self.admin, call, body).await
    }

    async fn change(&self, changes: Value) -> Value {
        self.manage("PATCH /connectors/tracker", changes).await.ok()
    }

    fn person(&self, id: PersonId) -> Actor {
        Actor::Person(Person {
            session: SessionId::random(),
            id: Some(id),
            name: "someone".into(),
            email: None,
            role: Role::Member,
            tenant: Some(self.tenant),
            tenant_name: None,
        })
    }

    /// `request` is a method and a path.
    fn request(&self, request: &str) -> Call {
        let (method, path) = request.split_once(' ').unwrap();
        Call {
            sandbox: self.sandbox,
            host: "tracker.test".parse().unwrap(),
            port: 443,
            tls: true,
            method: method.into(),
            path: path.into(),
            headers: Vec::new(),
            body: Some(String::new()),
        }
    }

    fn spawn(&self, app: &App, call: Call) -> JoinHandle<String> {
        let (app, node) = (app.clone(), self.node);
        tokio::spawn(async move {
            match call::decide(&app, node, call).await.unwrap() {
                Verdict::Pass(pass) => pass.headers[0].1.expose().to_owned(),
                Verdict::NeedsBody => "needs_body".into(),
                Verdict::Refuse { code, .. } => code,
            }
        })
    }

    /// The header that it gets, or the code of its refusal.
    async fn call(&self, request: &str) -> String {
        self.spawn(&self.server.app, self.request(request))
            .await
            .unwrap()
    }

    fn link(&self) -> Link {
        Link {
            app: self.app,
            connector: "tracker".into(),
            user: self.ann,
        }
    }

    /// Takes Ann as far as the provider's redirect. Returns what it was asked, too.
    async fn authorize(&self) -> (Form, Callback) {
        let url = begin(&self.server.app, &self.person(self.ann), &self.link()).await;
        let (asked, code) = self.provider.authorize(&url.unwrap());
        let state = asked["state"].clone();
        (
            asked,
            Callback {
                state,
                code,
                ..Callback::default()
            },
        )
    }

    async fn consent(&self) -> Form {
        let (asked, callback) = self.authorize().await;
        finish(
            &self.server.app,
            &self.person(self.ann),
            "tracker",
            callback,
        )
        .await
        .unwrap();
        asked
    }

    /// The connector as the sandbox's app sees it.
    async fn state(&self) -> Value {
        let get = format!("GET /v1/sandboxes/{}", self.sandbox);
        self.server.call(&self.app_key, &get, "").await.ok()["connectors"][0].take()
    }

    async fn events(&self, kind: &str) -> Vec<Value> {
        let page = self
            .server
            .call(&self.app_key, "GET /v1/events", "")
            .await
            .ok();
        let events = page["items"].as_array().unwrap().iter();
        events
            .filter(|event| event["type"] == kind)
            .map(|event| event["data"].clone())
            .collect()
    }

    /// Newest first.
    async fn audited(&self, action: &str) -> Vec<Value> {
        crate::audit::flush(&self.server.app).await.unwrap();
        let page = self
            .server
            .view(&self.admin, &format!("/audit?action={action}"))
            .await;
        page["items"].as_array().unwrap().clone()
    }

    /// Asserts that no row of any table has `secret`, as text or as bytes.
    async fn assert_nowhere(&self, secret: &str) {
        let dump = sqlx::query_scalar(
            "SELECT string_agg(query_to_xml(format('SELECT t::text FROM %I t', tablename), false, false, '')::text, '')
             FROM pg_tables WHERE schemaname = 'public'",
        );
        let dump: String = dump.fetch_one(self.server.app.db.pool()).await.unwrap();
        assert!(dump.contains("tracker.test"));
        assert!(
            !dump.contains(secret) && !dump.contains(&hex::encode(secret)),
            "{secret}"
        );
    }
}

async fn until(condition: impl AsyncFn() -> bool) {
    for _ in 0..3000 {
        if condition().await {
            return;
        }
        sleep(Duration::from_millis(20)).await;
    }
    panic!("it never happened");
}
