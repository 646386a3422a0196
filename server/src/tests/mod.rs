//! Tests of the server on a real PostgreSQL, without a node.

mod access;
mod admin_api;
mod audit;
mod audit_files;
mod backup;
mod connectors;
mod images;
mod input;
mod isolation;
mod mcp;
mod network;
mod operation;
mod postgres;
mod scheduling;
mod site;

use axum::{
    Router,
    body::Body,
    http::{HeaderMap, Request},
};
use bulkhead_kms::{KeyFile, pkcs11::Modules};
use bulkhead_protocol::TenantId;
use http_body_util::BodyExt;
use serde_json::{Value, json};
use sqlx::AssertSqlSafe;
use tempfile::TempDir;
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

use crate::{App, Config, StartError, admin, api};

/// A server whose background work does not run, so that tests decide what happens when.
struct Server {
    app: App,
    api: Router,
    admin: Router,
    config: Config,
    _dir: TempDir,
}

#[derive(Debug)]
struct Reply {
    status: u16,
    headers: HeaderMap,
    body: Value,
}

impl Server {
    async fn start() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let config = Config {
            dir: dir.path().into(),
            key_file: KeyFile::in_dir(dir.path()),
            pkcs11: Modules::default(),
            store_dir: dir.path().into(),
            database: postgres::database().await,
            names: Vec::new(),
            sandbox_domain: None,
            certificate: None,
        };
        Self::open(config, dir).await.unwrap()
    }

    /// Keeps only what is in the database and the directory, as after `kill -9`.
    async fn restart(self) -> Result<Self, StartError> {
        Self::open(self.config, self._dir).await
    }

    async fn open(config: Config, dir: TempDir) -> Result<Self, StartError> {
        let app = App::open(&config, CancellationToken::new()).await?;
        Ok(Self {
            api: api::router(&app),
            admin: admin::routes::router(&app),
            app,
            config,
            _dir: dir,
        })
    }

    /// `call` is a method and a path.
    async fn admin(&self, call: &str, body: Value) -> Reply {
        send(&self.admin, call, "", body.to_string()).await
    }

    async fn call(&self, key: &str, call: &str, body: impl Into<Body>) -> Reply {
        send(&self.api, call, key, body).await
    }

    /// A new tenant, and a key with every scope.
    async fn tenant(&self, name: &str) -> (TenantId, String) {
        let tenant = self
            .admin("POST /tenants", json!({ "name": name }))
            .await
            .ok();
        let id = tenant["id"].as_str().unwrap().parse().unwrap();
        (id, self.key(json!({ "tenant": name })).await)
    }

    async fn key(&self, new: Value) -> String {
        let created = self.admin("POST /api-keys", new).await.ok();
        created["key"].as_str().unwrap().into()
    }

    async fn set(&self, tenant: &str, changes: Value) -> Reply {
        let change = json!({ "name": tenant, "changes": changes });
        self.admin("PATCH /tenants", change).await
    }

    /// Oldest first.
    async fn audit_log(&self, query: &str) -> Vec<Value> {
        let page = self
            .admin(&format!("GET /audit?{query}"), json!({}))
            .await
            .ok();
        page["items"]
            .as_array()
            .unwrap()
            .iter()
            .rev()
            .cloned()
            .collect()
    }

    /// Runs statements as the database's owner.
    async fn sql(&self, statements: &str) {
        let statements = sqlx::raw_sql(AssertSqlSafe(statements));
        statements.execute(self.app.db.pool()).await.unwrap();
    }
}

async fn send(router: &Router, call: &str, key: &str, body: impl Into<Body>) -> Reply {
    let (method, path) = call.split_once(' ').unwrap();
    let mut request = Request::builder().method(method).uri(path);
    if !key.is_empty() {
        request = request.header("authorization", format!("Bearer {key}"));
    }
    let response = router.clone().oneshot(request.body(body.into()).unwrap());
    let (head, body) = response.await.unwrap().into_parts();
    let body = body.collect().await.unwrap().to_bytes();
    Reply {
        status: head.status.as_u16(),
        headers: head.headers,
        body: serde_json::from_slice(&body).unwrap_or(String::from_utf8_lossy(&body).into()),
    }
}

impl Reply {
    #[track_caller]
    fn ok(self) -> Value {
        assert!((200..300).contains(&self.status), "{self:?}");
        self.body
    }

    /// Asserts that this is a well-formed problem whose detail mentions `cause`.
    #[track_caller]
    fn problem(&self, status: u16, code: &str, cause: &str) {
        assert_eq!(
            (self.status, &self.body["code"]),
            (status, &json!(code)),
            "{self:?}"
        );
        assert!(
            self.body["detail"].as_str().unwrap().contains(cause),
            "{self:?}"
        );
        assert_eq!(self.headers["content-type"], "application/problem+json");
        assert_eq!(
            self.body["request_id"],
            self.headers["x-request-id"].to_str().unwrap()
        );
    }
}
