//! The database's way through a backup, with an owner that is no superuser.

use std::{fs, io::BufRead, path::Path};

use axum::body::to_bytes;
use bulkhead_kms::KeyFile;
use serde_json::json;
use sqlx::{AssertSqlSafe, postgres::PgConnectOptions};

use super::{Server, postgres};
use crate::{
    Config, StartError,
    backup::{self, Piece, ROWS_DIR, import::ImportError},
};

pub(super) async fn back_up(server: &Server) -> Vec<u8> {
    let stream = to_bytes(backup::stream(&server.app), usize::MAX).await;
    stream.unwrap().into()
}

/// Does what `bulkhead restore` does with the server's files.
fn unpack(mut stream: &[u8], dir: &Path) {
    fs::create_dir(dir.join(ROWS_DIR)).unwrap();
    loop {
        let line = (&mut stream).lines().next().unwrap().unwrap();
        match serde_json::from_str(&line).unwrap() {
            Piece::Plan(_) => {}
            Piece::File { path, bytes } => {
                let path = dir.join(path.strip_prefix("server/").unwrap());
                fs::write(path, stream.split_off(..bytes).unwrap()).unwrap();
            }
            Piece::Done(_) => return,
            Piece::Failed(reason) => panic!("{reason}"),
        }
    }
}

pub(super) async fn restore(
    stream: &[u8],
    database: PgConnectOptions,
) -> Result<Server, StartError> {
    let dir = tempfile::tempdir().unwrap();
    unpack(stream, dir.path());
    let config = Config {
        dir: dir.path().into(),
        key_file: KeyFile::in_dir(dir.path()),
        pkcs11: Default::default(),
        store_dir: dir.path().into(),
        database,
        names: Vec::new(),
        sandbox_domain: None,
        certificate: None,
    };
    Server::open(config, dir).await
}

async fn answer(server: &Server, query: &str) -> String {
    let query = format!("SELECT md5(string_agg(r::text, '' ORDER BY r::text)) FROM ({query}) r");
    let answer = sqlx::query_scalar(AssertSqlSafe(query));
    answer.fetch_one(server.app.db.pool()).await.unwrap()
}

#[tokio::test]
async fn rows_guards_and_the_audit_log_come_back_as_they_were() {
    let original = Server::start().await;
    let (_, key) = original.tenant("research").await;
    // More than one file's worth, with all that COPY has to escape.
    let rows = r"INSERT INTO deleted_tenants (id, is_swept)
                 SELECT n || repeat(E'\t\\.\né', 100), true FROM generate_series(1, 6000) n";
    original.sql(rows).await;
    original.admin("POST /login-links", json!({})).await.ok();
    let stream = back_up(&original).await;
    original.tenant("later").await;

    let restored = restore(&stream, postgres::empty_database().await).await;
    let restored = restored.unwrap().restart().await.unwrap();
    for query in [
        "SELECT * FROM deleted_tenants",
        "SELECT * FROM authorities",
        "SELECT * FROM site_epoch",
        "SELECT conname, pg_get_constraintdef(oid) FROM pg_constraint",
        "SELECT relname FROM pg_class WHERE relforcerowsecurity",
    ] {
        assert_eq!(
            answer(&restored, query).await,
            answer(&original, query).await,
            "{query}"
        );
    }
    restored.call(&key, "GET /v1/sandboxes", "").await.ok();
    let tenants = restored.admin("GET /tenants", json!({})).await.ok();
    assert_eq!(tenants.as_array().unwrap().len(), 1);
    let links = sqlx::query("SELECT FROM sign_in_links");
    assert!(
        links
            .fetch_all(restored.app.db.pool())
            .await
            .unwrap()
            .is_empty()
    );

    let chains = restored.admin("POST /audit/verify", json!({})).await.ok();
    for chain in chains.as_array().unwrap() {
        assert_eq!(chain["faults"], json!([]), "{chain}");
    }
    let log = restored.audit_log("tenant=research").await;
    let actions = Vec::from_iter(log.iter().map(|entry| entry["action"].as_str().unwrap()));
    assert!(
        actions.ends_with(&["backup.create", "backup.restore"]),
        "{actions:?}"
    );
}

#[tokio::test]
async fn a_database_in_use_is_refused_and_one_that_this_restore_loaded_is_not() {
    let original = Server::start().await;
    let stream = back_up(&original).await;
    let refused = restore(&stream, original.config.database.clone()).await;
    assert!(matches!(
        refused,
        Err(StartError::Restore(ImportError::InUse))
    ));

    // As after a crash between the commit and the removal of the files.
    let restored = restore(&stream, postgres::empty_database().await).await;
    let restored = restored.unwrap();
    let id = sqlx::query_scalar("SELECT id FROM restores");
    let id: String = id.fetch_one(restored.app.db.pool()).await.unwrap();
    unpack(&stream, &restored.config.dir);
    fs::write(restored.config.dir.join(ROWS_DIR).join("id"), id).unwrap();
    let restarted = restored.restart().await.unwrap();
    assert!(!restarted.config.dir.join(ROWS_DIR).exists());
}
