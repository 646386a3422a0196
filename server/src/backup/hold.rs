//! Keeping the store's objects as they are while a backup or a move copies them.
//!
//! The hold is a lock of the backup's own database session, so it binds every server and ends with
//! a crash. Whoever deletes looks for it *after* deciding what to delete: if there is none, any
//! later backup sees a database that needs none of that either.

use sqlx::{ConnectOptions, PgConnection};

use crate::{App, Code, Error, Result};

const LOCK_NOT_AVAILABLE: &str = "55P03";

/// Holds the store for as long as the connection lives.
pub(crate) async fn take(app: &App) -> Result<PgConnection> {
    let options = app.db.pool().connect_options();
    let mut connection = options.connect().await?;
    let settings = sqlx::query(
        "SELECT set_config('lock_timeout', '5s', false),
                set_config('statement_timeout', '0', false),
                set_config('idle_session_timeout', '0', false),
                set_config('idle_in_transaction_session_timeout', '0', false)",
    );
    settings.execute(&mut connection).await?;
    let lock = sqlx::query("SELECT pg_advisory_lock('store_usage'::regclass::integer, 0)");
    match lock.execute(&mut connection).await {
        Ok(_) => Ok(connection),
        Err(sqlx::Error::Database(error))
            if error.code().as_deref() == Some(LOCK_NOT_AVAILABLE) =>
        {
            let detail = "another backup is being made, or the store is being moved";
            Err(Error::new(Code::Conflict, detail))
        }
        Err(error) => Err(error.into()),
    }
}

/// If it is not, no backup begins before the connection's transaction ends.
pub async fn is_held(db: &mut PgConnection) -> Result<bool> {
    let query = sqlx::query_scalar(
        "SELECT NOT pg_try_advisory_xact_lock_shared('store_usage'::regclass::integer, 0)",
    );
    Ok(query.fetch_one(db).await?)
}

/// A rekey would seal the objects under a key that the backup lacks.
pub async fn check_may_rekey(tx: &mut PgConnection) -> Result<()> {
    if is_held(tx).await? {
        let detail =
            "the appliance is being backed up, or its store moved; rekey when that has ended";
        return Err(Error::new(Code::Conflict, detail));
    }
    Ok(())
}
