//! The first start after a restore.
//!
//! ```text
//! rows on disk ─ one transaction ─► loaded ─ newer migrations ─► settled ─► the files go
//! ```
//!
//! Until the files have gone the server answers nobody, and each step can be repeated.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use bulkhead_protocol::random_bytes;
use serde_json::json;
use sqlx::{AssertSqlSafe, Connection, PgConnection, migrate::MigrateError};
use time::format_description::well_known::Rfc3339;

use super::{
    ROWS_DIR, record_everywhere, schema,
    tables::{self, INDEX, Index, SEGMENT_BYTES, Table},
};
use crate::{App, Error, Result, audit::Entry, db::MIGRATOR};

/// Names this restore in the table `restores`.
const ID_FILE: &str = "id";

/// What was true only of the appliance that was backed up, or must not work a second time.
const SETTLE: &str = "
    UPDATE sandboxes SET state = 'suspended', reason = 'It was restored from a backup.'
        WHERE state IN ('running', 'paused');
    UPDATE sandboxes SET saved_on_node = false WHERE saved_on_node;
    UPDATE nodes SET heartbeat_at = NULL, report = NULL, cordoned = false, draining = false;
    UPDATE store_usage SET has_garbage = true;
    DELETE FROM store_location;
    DELETE FROM node_tokens;
    DELETE FROM sessions;
    DELETE FROM sign_in_flows;
    DELETE FROM sign_in_links;
    DELETE FROM invitations;
    DELETE FROM consent_flows;
    DELETE FROM approvals";

#[derive(Debug, thiserror::Error)]
pub enum ImportError {
    #[error("cannot use the restored file {}; restore the backup again", .0.display())]
    File(PathBuf, #[source] io::Error),
    #[error("the restored backup is from another version of Bulkhead")]
    Schema,
    #[error("a backup was restored, but the database is in use; name an empty one in database_url")]
    InUse,
    #[error("cannot make the schema for the restored rows")]
    Migrate(#[from] MigrateError),
    #[error("cannot load the restored rows")]
    Database(#[from] sqlx::Error),
}

/// Rows that `bulkhead restore` has left in the server's directory.
#[derive(Debug)]
pub struct Pending {
    dir: PathBuf,
    index: Index,
}

impl Pending {
    pub fn find(server_dir: &Path) -> Result<Option<Self>, ImportError> {
        let dir = server_dir.join(ROWS_DIR);
        let path = dir.join(INDEX);
        match fs::read(&path).and_then(|json| Ok(serde_json::from_slice(&json)?)) {
            Ok(index) => Ok(Some(Self { dir, index })),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(ImportError::File(path, error)),
        }
    }

    /// Fills an empty database, with the schema that the backup was made under.
    pub async fn load(&self, db: &mut PgConnection) -> Result<(), ImportError> {
        let id = self.id()?;
        let mut tx = db.begin().await?;
        if !tables::list(&mut tx).await?.is_empty() {
            let own = sqlx::query("SELECT FROM restores WHERE id = $1").bind(&id);
            let is_own = matches!(own.fetch_optional(&mut *tx).await, Ok(Some(_)));
            tx.rollback().await?;
            return is_own.then_some(()).ok_or(ImportError::InUse);
        }
        tracing::info!(backup = self.index.plan.id, "loading a restored database");
        let theirs = &self.index.plan.schema;
        let last = MIGRATOR.iter().take(theirs.len()).next_back();
        let last = last.filter(|_| schema().starts_with(theirs));
        let last = last.ok_or(ImportError::Schema)?;
        MIGRATOR.run_to(last.version, &mut *tx).await?;

        let (lifts, put_backs): (Vec<_>, Vec<_>) =
            tables::obstacles(&mut tx).await?.into_iter().unzip();
        execute(&mut tx, lifts.join(";")).await?;
        for table in tables::list(&mut tx).await? {
            self.load_table(&mut tx, table).await?;
        }
        execute(&mut tx, put_backs.join(";")).await?;
        for (sequence, value) in &self.index.sequences {
            let set = sqlx::query("SELECT setval(to_regclass($1), $2)");
            set.bind(sequence).bind(value).execute(&mut *tx).await?;
        }
        let mark = sqlx::query("INSERT INTO restores VALUES ($1)");
        mark.bind(id).execute(&mut *tx).await?;
        Ok(tx.commit().await?)
    }

    async fn load_table(&self, db: &mut PgConnection, table: Table) -> Result<(), ImportError> {
        let Table { name, columns, .. } = table;
        let segments = self.index.tables.get(&name).ok_or(ImportError::Schema)?;
        // A migration may have put rows there.
        execute(db, format!("DELETE FROM {name}")).await?;
        let statement = format!("COPY {name} ({columns}) FROM STDIN");
        let mut rows = db.copy_in_raw(&statement).await?;
        for number in segments.clone() {
            let path = self.dir.join(tables::segment_name(number));
            let text =
                fs::read(&path).and_then(|text| zstd::bulk::decompress(&text, SEGMENT_BYTES));
            let text = text.map_err(|error| ImportError::File(path, error))?;
            rows.send(text).await?;
        }
        rows.finish().await?;
        Ok(())
    }

    fn id(&self) -> Result<String, ImportError> {
        let path = self.dir.join(ID_FILE);
        let make = || {
            let id = hex::encode(random_bytes::<8>());
            fs::write(&path, &id)?;
            File::open(&path)?.sync_all()?;
            File::open(&self.dir)?.sync_all()?;
            Ok(id)
        };
        let id = match fs::read_to_string(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => make(),
            read => read,
        };
        id.map_err(|error| ImportError::File(path, error))
    }

    /// Makes the loaded rows this appliance's own.
    pub async fn settle(self, app: &App) -> Result<()> {
        let plan = &self.index.plan;
        let made_at = plan.created_at.format(&Rfc3339).map_err(Error::internal)?;
        let entry = Entry::new("backup.restore", &plan.id).detail(json!({ "made_at": made_at }));
        let mut tx = app.db.system().await?;
        sqlx::raw_sql(SETTLE).execute(&mut *tx).await?;
        record_everywhere(app, &mut tx, entry).await?;
        tx.commit().await?;

        fs::remove_file(self.dir.join(INDEX))
            .and_then(|()| File::open(&self.dir)?.sync_all())
            .and_then(|()| fs::remove_dir_all(&self.dir))
            .map_err(Error::internal)
    }
}

/// For statements that are made of the catalogue's quoted names.
async fn execute(db: &mut PgConnection, statements: String) -> sqlx::Result<()> {
    let statements = sqlx::raw_sql(AssertSqlSafe(statements));
    statements.execute(db).await.map(drop)
}
