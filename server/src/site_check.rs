//! Whether a further server can join a site. It only reads, whereas starting a server would
//! migrate the site's database, or found a new site in an empty one.

use std::{cmp::Ordering, time::Duration};

use bulkhead_kms::ApplianceKey;
use sqlx::{ConnectOptions, postgres::PgConnectOptions};
use tokio::time::timeout;

use crate::{certificates::sealing_context, db::MIGRATOR};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Debug, thiserror::Error)]
pub enum SiteError {
    #[error("cannot connect to the database at `database_url`")]
    Connect(#[source] sqlx::Error),
    #[error("cannot read the database at `database_url`")]
    Database(#[from] sqlx::Error),
    #[error("the database at `database_url` does not answer")]
    Silent,
    #[error("the database at `database_url` holds no site")]
    Empty,
    #[error("the site runs an older release: upgrade it first, or install its bundle here")]
    Older,
    #[error("the site runs a newer release: install its bundle here")]
    Newer,
    #[error("the appliance key does not open this database")]
    WrongKey,
}

/// Without a key, it checks the database alone.
pub async fn check(
    database: PgConnectOptions,
    key: Option<&ApplianceKey>,
) -> Result<(), SiteError> {
    let database = database.disable_statement_logging();
    let connected = timeout(CONNECT_TIMEOUT, database.connect()).await;
    let connected = connected.map_err(|_| SiteError::Silent)?;
    let mut db = connected.map_err(SiteError::Connect)?;

    let has_schema = sqlx::query_scalar("SELECT to_regclass('authorities') IS NOT NULL");
    if !has_schema.fetch_one(&mut db).await? {
        return Err(SiteError::Empty);
    }
    let applied = sqlx::query_scalar("SELECT max(version) FROM _sqlx_migrations");
    let applied: Option<i64> = applied.fetch_one(&mut db).await?;
    match applied.cmp(&MIGRATOR.iter().map(|migration| migration.version).max()) {
        Ordering::Less => return Err(SiteError::Older),
        Ordering::Greater => return Err(SiteError::Newer),
        Ordering::Equal => {}
    }

    let authority = sqlx::query_as("SELECT name, sealed_key FROM authorities LIMIT 1");
    let authority: Option<(String, Vec<u8>)> = authority.fetch_optional(&mut db).await?;
    let (name, sealed) = authority.ok_or(SiteError::Empty)?;
    if let Some(key) = key {
        let opened = key.secrets().open(&sealing_context(&name), &sealed);
        opened.map_err(|_| SiteError::WrongKey)?;
    }
    Ok(())
}
