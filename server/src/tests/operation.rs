//! Starting, outages, and what the server says of itself.

use std::{fs, time::Duration};

use bulkhead_net::SigningRequest;
use futures::future::join_all;
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::{Server, postgres};
use crate::{StartError, site_check};

#[tokio::test]
async fn the_openapi_document_changes_only_on_purpose() {
    let reply = Server::start()
        .await
        .call("", "GET /openapi.json", "")
        .await;
    let mut document = reply.ok();
    document.sort_all_objects();
    document["info"]["version"] = "[version]".into();
    insta::assert_snapshot!("openapi", format!("{document:#}"));
    for (path, item) in document["paths"].as_object().unwrap() {
        for operation in item.as_object().unwrap().values() {
            let parameters = operation["parameters"].as_array().into_iter().flatten();
            let declared = parameters.filter(|it| it["in"] == "path").count();
            assert_eq!(declared, path.matches('{').count(), "{path}");
        }
    }
}

#[tokio::test]
async fn no_part_of_a_schema_forbids_the_fields_of_another() {
    let server = Server::start().await;
    let document = server.call("", "GET /openapi.json", "").await.ok();
    let mut nodes = vec![&document];
    while let Some(node) = nodes.pop() {
        for part in node["allOf"].as_array().into_iter().flatten() {
            let named = |name: &str| document.pointer(name.strip_prefix('#')?);
            let part = part["$ref"].as_str().and_then(named).unwrap_or(part);
            assert_ne!(part["additionalProperties"], false, "{node}");
        }
        nodes.extend(node.as_array().into_iter().flatten());
        nodes.extend(node.as_object().into_iter().flat_map(|it| it.values()));
    }
}

#[tokio::test]
async fn a_missing_or_foreign_appliance_key_stops_the_start() {
    let server = Server::start().await;
    fs::remove_file(server.config.key_file.path()).unwrap();
    assert!(matches!(
        server.restart().await,
        Err(StartError::MissingKey(_))
    ));

    let (server, other) = (Server::start().await, Server::start().await);
    fs::copy(other.config.key_file.path(), server.config.key_file.path()).unwrap();
    assert!(matches!(
        server.restart().await,
        Err(StartError::WrongKey(_))
    ));
}

#[tokio::test]
async fn a_further_server_needs_a_site_of_its_release_and_that_sites_key() {
    use site_check::{SiteError::*, check};

    let (site, other) = (Server::start().await, Server::start().await);
    let with = |key| check(site.config.database.clone(), key);
    with(Some(&site.app.appliance_key)).await.unwrap();
    with(None).await.unwrap();
    let foreign = with(Some(&other.app.appliance_key)).await;
    assert!(matches!(foreign, Err(WrongKey)), "{foreign:?}");

    site.sql("UPDATE _sqlx_migrations SET version = 9999 WHERE version = 1")
        .await;
    assert!(matches!(with(None).await, Err(Newer)));
    site.sql("DELETE FROM _sqlx_migrations WHERE version > 2")
        .await;
    assert!(matches!(with(None).await, Err(Older)));
    site.sql("DROP TABLE authorities").await;
    assert!(matches!(with(None).await, Err(Empty)));
}

#[tokio::test]
async fn more_admins_than_connections_can_look_at_keys_and_verify_logs_at_once() {
    let server = Server::start().await;
    server.tenant("acme").await;
    for call in ["GET /keys", "POST /audit/verify"] {
        for reply in join_all((0..64).map(|_| server.admin(call, json!({})))).await {
            reply.ok();
        }
    }
}

#[tokio::test]
async fn a_node_keeps_its_id_and_a_bad_request_enrols_nothing() {
    let server = Server::start().await;
    let enrol =
        |name, request| server.admin("POST /nodes", json!({ "name": name, "request": request }));
    let request = || SigningRequest::generate().unwrap().request;
    let (first, second) = (
        enrol("a", request()).await.ok(),
        enrol("a", request()).await.ok(),
    );
    assert_eq!(first["node"], second["node"]);
    enrol("b", "nonsense".into())
        .await
        .problem(400, "invalid_request", "signing request");

    let nodes = server.admin("GET /nodes", json!({})).await.ok();
    assert_eq!(
        (&nodes[0]["state"], nodes.get(1)),
        (&json!("enrolled"), None)
    );
    server
        .call("", "GET /readyz", "")
        .await
        .problem(503, "node_unavailable", "no node");
}

#[tokio::test]
async fn the_server_says_when_the_database_is_down_and_recovers() {
    let server = Server::start().await;
    let (_, key) = server.tenant("acme").await;
    let name = server.config.database.get_database().unwrap();
    let until_up_is = async |up| {
        while server.app.db.is_up() != up {
            sleep(Duration::from_millis(20)).await;
        }
    };
    let outage = async {
        postgres::administer(&format!("ALTER DATABASE {name} ALLOW_CONNECTIONS false")).await;
        postgres::administer(&format!(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{name}'"
        ))
        .await;
        until_up_is(false).await;
        for call in ["GET /v1/sandboxes", "GET /readyz"] {
            server
                .call(&key, call, "")
                .await
                .problem(503, "database_unavailable", "try again");
        }
        server.call("", "GET /healthz", "").await.ok();
        let metrics = server.call("", "GET /metrics", "").await.ok();
        assert!(
            metrics
                .as_str()
                .unwrap()
                .contains("bulkhead_database_up 0\n")
        );

        postgres::administer(&format!("ALTER DATABASE {name} ALLOW_CONNECTIONS true")).await;
        until_up_is(true).await;
        server.call(&key, "GET /v1/sandboxes", "").await.ok();
    };
    tokio::select! {
        () = server.app.db.monitor() => {}
        finished = timeout(Duration::from_secs(120), outage) => finished.unwrap(),
    }
}

#[tokio::test]
async fn a_server_on_trial_answers_root_alone_until_its_file_goes() {
    let server = Server::start().await;
    let (_, key) = server.tenant("acme").await;
    let file = server.config.dir.join(crate::TRIAL_FILE);
    fs::write(&file, "").unwrap();
    let server = server.restart().await.unwrap();
    let public = crate::api::beside(&server.app, axum::Router::new());
    let list = async || super::send(&public, "GET /v1/sandboxes", &key, "").await;

    assert_eq!(list().await.status, 503);
    server.admin("GET /tenants", json!({})).await.ok();

    fs::remove_file(file).unwrap();
    server.app.trial.passed().await;
    list().await.ok();
}

#[tokio::test]
async fn a_chore_that_meets_a_lock_gives_its_connection_up() {
    const LOCK_NOT_AVAILABLE: &str = "55P03";
    let server = Server::start().await;
    let lock = || sqlx::query("SELECT FROM site_epoch FOR UPDATE");
    let mut holder = server.app.db.system().await.unwrap();
    lock().execute(&mut *holder).await.unwrap();

    let mut chore = server.app.db.chore().await.unwrap();
    let waited = timeout(Duration::from_secs(60), lock().execute(&mut *chore)).await;
    let error = waited.unwrap().unwrap_err().into_database_error().unwrap();
    assert_eq!(error.code().unwrap(), LOCK_NOT_AVAILABLE);
}
