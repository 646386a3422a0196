//! Adding entries, each under its MAC.

use sqlx::PgConnection;
use time::OffsetDateTime;

use super::{
    Chain, Entry,
    chain::{self, Content},
};
use crate::{Actor, App, Error, Result, observe::RequestId};

/// Adds an entry, which stands or falls with the connection's transaction.
pub async fn record(
    app: &App,
    connection: &mut PgConnection,
    chain: impl Into<Chain>,
    actor: &Actor,
    entry: Entry,
) -> Result<()> {
    insert(app, connection, vec![content(chain.into(), actor, entry)?]).await
}

/// As [`record`], for many entries in one round trip.
pub(crate) async fn record_all(
    app: &App,
    connection: &mut PgConnection,
    actor: &Actor,
    entries: Vec<(Chain, Entry)>,
) -> Result<()> {
    let contents = entries.into_iter();
    let contents = contents.map(|(chain, entry)| content(chain, actor, entry));
    insert(app, connection, contents.collect::<Result<_>>()?).await
}

/// Adds an entry that has no transaction to join. It is durable after one round trip.
pub async fn record_alone(
    app: &App,
    chain: impl Into<Chain>,
    actor: &Actor,
    entry: Entry,
) -> Result<()> {
    record(app, &mut *app.db.connection().await?, chain, actor, entry).await
}

/// As [`record_alone`], for entries that come in floods: those that arrive together share a commit.
pub async fn record_batched(app: &App, chain: Chain, actor: &Actor, entry: Entry) -> Result<()> {
    let own = app.clone();
    let commit = move |contents| {
        let app = own.clone();
        async move { insert(&app, &mut *app.db.connection().await?, contents).await }
    };
    let content = content(chain, actor, entry)?;
    app.audit.commits.join(chain, content, commit).await
}

fn content(chain: Chain, actor: &Actor, entry: Entry) -> Result<Content> {
    let now = OffsetDateTime::now_utc();
    let request_id = match actor {
        Actor::App(caller) => caller.request_id,
        _ => RequestId::current(),
    };
    Ok(Content {
        tenant_id: chain.to_string(),
        version: chain::VERSION,
        // PostgreSQL keeps microseconds.
        at: (now.replace_microsecond(now.microsecond())).map_err(Error::internal)?,
        actor: actor.to_string(),
        action: entry.action.to_owned(),
        object: entry.object,
        request_id: request_id.map(|id| id.to_string()),
        detail: entry.detail.to_string(),
        secret: entry.secret,
    })
}

async fn insert(app: &App, connection: &mut PgConnection, all: Vec<Content>) -> Result<()> {
    let key = &app.audit.key;
    let macs = Vec::from_iter(all.iter().map(|content| content.mac(key)));
    let secret_macs = all.iter().zip(&macs).map(|(content, mac)| {
        (content.secret.as_deref()).map(|secret| chain::secret_mac(key, mac, secret))
    });
    macro_rules! column {
        ($field:ident) => {
            Vec::from_iter(all.iter().map(|content| content.$field.clone()))
        };
    }
    sqlx::query(
        "INSERT INTO audit_entries
             (mac, secret_mac, tenant_id, version, at, actor, action, object, request_id, detail, secret)
         SELECT * FROM unnest($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)",
    )
    .bind(&macs)
    .bind(Vec::from_iter(secret_macs))
    .bind(column!(tenant_id))
    .bind(column!(version))
    .bind(column!(at))
    .bind(column!(actor))
    .bind(column!(action))
    .bind(column!(object))
    .bind(column!(request_id))
    .bind(column!(detail))
    .bind(column!(secret))
    .execute(connection)
    .await?;
    Ok(())
}
