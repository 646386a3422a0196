//! The database's rows, as numbered files of compressed `COPY` text with an index.
//!
//! The schema is not among them: the migrations make it again. So a backup holds no SQL, and suits
//! any version of PostgreSQL and any name of its user.

use std::{collections::BTreeMap, ops::Range};

use serde::{Deserialize, Serialize};
use sqlx::{FromRow, PgConnection};

use super::Plan;

pub const INDEX: &str = "index.v1.json";
/// The most text in one file.
pub const SEGMENT_BYTES: usize = 4 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub struct Index {
    pub plan: Plan,
    /// The numbers of each table's files.
    pub tables: BTreeMap<String, Range<u32>>,
    pub sequences: Vec<(String, i64)>,
}

/// Its names are quoted for SQL.
#[derive(Debug, FromRow)]
pub struct Table {
    pub name: String,
    pub columns: String,
    pub bytes: i64,
}

pub fn segment_name(number: u32) -> String {
    format!("rows-{number}.zst")
}

pub async fn list(db: &mut PgConnection) -> sqlx::Result<Vec<Table>> {
    let query = sqlx::query_as(
        "SELECT quote_ident(relname) AS name, pg_total_relation_size(c.oid) AS bytes,
                (SELECT string_agg(quote_ident(attname), ', ' ORDER BY attnum) FROM pg_attribute
                 WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND attgenerated = '') AS columns
         FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
         WHERE relkind = 'r' AND nspname = current_schema() AND relname <> '_sqlx_migrations'
         ORDER BY relname",
    );
    query.fetch_all(db).await
}

pub async fn sequences(db: &mut PgConnection) -> sqlx::Result<Vec<(String, i64)>> {
    let query = sqlx::query_as(
        "SELECT quote_ident(sequencename), last_value FROM pg_sequences
         WHERE schemaname = current_schema() AND last_value IS NOT NULL",
    );
    query.fetch_all(db).await
}

/// Pairs of statements: one that takes away what stands in the way of loading rows in any order,
/// and one that puts it back. Putting a foreign key back checks it.
pub async fn obstacles(db: &mut PgConnection) -> sqlx::Result<Vec<(String, String)>> {
    let query = sqlx::query_as(
        "SELECT format('ALTER TABLE %s %s', relation::regclass, lift),
                format('ALTER TABLE %s %s', relation::regclass, put_back)
         FROM (SELECT 1, oid, connamespace, conrelid, format('DROP CONSTRAINT %I', conname),
                      format('ADD CONSTRAINT %I %s', conname, pg_get_constraintdef(oid))
               FROM pg_constraint WHERE contype = 'f'
               UNION ALL
               SELECT 2, oid, relnamespace, oid, 'NO FORCE ROW LEVEL SECURITY', 'FORCE ROW LEVEL SECURITY'
               FROM pg_class WHERE relforcerowsecurity
               UNION ALL
               SELECT 3, t.oid, relnamespace, c.oid, format('DISABLE TRIGGER %I', tgname),
                      format('ENABLE TRIGGER %I', tgname)
               FROM pg_trigger t JOIN pg_class c ON c.oid = tgrelid WHERE NOT tgisinternal
         ) AS obstacles (stage, id, namespace, relation, lift, put_back)
         JOIN pg_namespace n ON n.oid = namespace
         WHERE nspname = current_schema() ORDER BY stage, id",
    );
    query.fetch_all(db).await
}
