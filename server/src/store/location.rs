//! The row that says where the store is.

use bulkhead_protocol::StoreId;
use bulkhead_store::{Address, Label, Settings, Store};
use secrecy::{ExposeSecret, SecretSlice};
use sqlx::{FromRow, PgConnection};

use crate::{App, Error, Result, app::locked};

#[derive(Debug, Clone)]
pub(super) struct Location {
    pub id: StoreId,
    pub bucket: Option<Address>,
    pub store: Store,
    row: Row,
}

#[derive(Debug, Clone, PartialEq, Eq, FromRow)]
struct Row {
    id: StoreId,
    sealed_bucket: Option<Vec<u8>>,
}

/// Finds the store at a server's start. A site that has none yet takes this server's directory.
pub(crate) async fn settle(app: &App) -> Result<()> {
    if row(app).await?.is_none() {
        let directory = &app.store.directory;
        let label = match directory.label().await.map_err(Error::store)? {
            Some(label) => label,
            None => {
                let label = Label::new(None);
                directory.set_label(label).await.map_err(Error::store)?;
                label
            }
        };
        let insert =
            sqlx::query("INSERT INTO store_location (id) VALUES ($1) ON CONFLICT DO NOTHING");
        insert.bind(label.id).execute(app.db.pool()).await?;
    }
    follow(app).await
}

/// Puts what the database says into force on this server.
pub(super) async fn follow(app: &App) -> Result<()> {
    let site = &app.store;
    let _turn = site.following.lock().await;
    let row = (row(app).await?).ok_or_else(|| Error::internal("store_location is empty"))?;
    if site.location().is_ok_and(|current| current.row == row) {
        return Ok(());
    }
    let (store, bucket) = match &row.sealed_bucket {
        None => (site.directory.clone(), None),
        Some(sealed) => {
            let json = app.appliance_key.secrets().open(&context(row.id), sealed)?;
            // The parser's error could quote the secret.
            let settings: Settings = serde_json::from_slice(&json)
                .map_err(|_| Error::internal("the store's settings are from a newer version"))?;
            let store = Store::bucket(&settings).map_err(Error::internal)?;
            // A node that has the directory turns to the server from now on.
            site.directory.remove_label().await.map_err(Error::store)?;
            (store, Some(settings.address))
        }
    };
    *locked(&site.current) = Some(Location {
        id: row.id,
        bucket,
        store: store.expecting(row.id),
        row,
    });
    Ok(())
}

pub(super) async fn save(
    app: &App,
    tx: &mut PgConnection,
    id: StoreId,
    bucket: &Settings,
) -> Result<()> {
    let json = SecretSlice::from(serde_json::to_vec(bucket).map_err(Error::internal)?);
    let sealed = (app.appliance_key.secrets()).seal(&context(id), json.expose_secret())?;
    let update = sqlx::query("UPDATE store_location SET id = $1, sealed_bucket = $2");
    update.bind(id).bind(sealed).execute(tx).await?;
    Ok(())
}

async fn row(app: &App) -> Result<Option<Row>> {
    let row = sqlx::query_as("SELECT id, sealed_bucket FROM store_location");
    Ok(row.fetch_optional(&mut *app.db.lookup().await?).await?)
}

fn context(id: StoreId) -> String {
    format!("store/v1/{id}")
}
