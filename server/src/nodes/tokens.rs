//! One-time tokens, with which a host enrols itself as a node.

use bulkhead_net::cluster::{Address, Pin, Token};
use bulkhead_protocol::{Key, NodeId, NodeTokenId, membership::Join};
use secrecy::SecretString;
use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::{FromRow, PgConnection};
use time::OffsetDateTime;

use super::LOCAL;
use crate::{
    Actor, App, Code, Error, Result, Right,
    api_keys::{hash, show_once},
    audit::{self, Chain, Entry},
    names,
};

const DEFAULT_LIFETIME_S: u32 = 60 * 60;
const MAX_LIFETIME_S: u32 = 7 * 24 * 60 * 60;

#[derive(Debug, Clone, Default, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NewNodeToken {
    /// The node's name. By default, its host's.
    pub name: Option<String>,
    /// Where the node finds the servers, as `HOST:PORT`. By default, this server's first name.
    #[schema(value_type = Option<String>)]
    pub server: Option<Address>,
    /// An hour by default, and a week at most.
    pub expires_in_s: Option<u32>,
}

#[derive(Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct NodeToken {
    pub id: NodeTokenId,
    /// For `bulkhead node join`. It is shown only this once.
    #[serde(serialize_with = "show_once")]
    #[schema(value_type = String)]
    pub token: SecretString,
    #[schema(value_type = String)]
    pub server: Address,
    #[serde(with = "time::serde::rfc3339")]
    pub expires_at: OffsetDateTime,
}

pub async fn create(app: &App, actor: &Actor, new: NewNodeToken) -> Result<NodeToken> {
    actor.require(Right::Operate)?;
    if let Some(name) = &new.name {
        names::check("node", name)?;
    }
    if new.name.as_deref() == Some(LOCAL) {
        return Err(Error::invalid(
            "that is the name of the node beside a server",
        ));
    }
    let lifetime_s = new.expires_in_s.unwrap_or(DEFAULT_LIFETIME_S);
    if !(1..=MAX_LIFETIME_S).contains(&lifetime_s) {
        return Err(Error::invalid("a token lasts from a second to a week"));
    }
    let server = new.server.or_else(|| app.address.get().cloned());
    let token = Token {
        server: server.ok_or_else(|| Error::invalid("say where nodes find the `server`"))?,
        pin: Pin::of(app.authorities.cluster.certificate()).map_err(Error::internal)?,
        secret: Key::random(),
    };

    let (id, mut tx) = (NodeTokenId::random(), app.db.system().await?);
    // For a month, an old token is still refused with its reason.
    let expires_at = sqlx::query_scalar(
        "WITH forgotten AS (DELETE FROM node_tokens WHERE expires_at < now() - interval '30 days')
         INSERT INTO node_tokens (id, hash, name, expires_at)
         VALUES ($1, $2, $3, now() + $4 * interval '1 s') RETURNING expires_at",
    )
    .bind(id)
    .bind(hash_of(&token.secret))
    .bind(&new.name)
    .bind(i64::from(lifetime_s))
    .fetch_one(&mut *tx)
    .await?;
    let detail = json!({ "name": new.name, "server": token.server, "expires_in_s": lifetime_s });
    let entry = Entry::new("node.token", id).detail(detail);
    audit::record(app, &mut tx, Chain::Operator, actor, entry).await?;
    tx.commit().await?;
    Ok(NodeToken {
        id,
        token: token.encode(),
        server: token.server,
        expires_at,
    })
}

/// A token that admits a host. No other host can present it until the transaction ends.
#[derive(Debug, FromRow)]
pub(super) struct Presented {
    pub id: NodeTokenId,
    pub name: Option<String>,
    /// The node that this same host has become with it, though it may not have heard so.
    pub node_id: Option<NodeId>,
    node_key: Option<Vec<u8>>,
    has_expired: bool,
}

impl Presented {
    pub async fn by(tx: &mut PgConnection, join: &Join) -> Result<Self> {
        let query = sqlx::query_as::<_, Self>(
            "SELECT *, expires_at <= now() AS has_expired FROM node_tokens WHERE hash = $1 FOR UPDATE",
        );
        let found = query.bind(hash_of(&join.secret)).fetch_optional(tx).await?;
        let is_foreign = |key: &Vec<u8>| *key != hash(&join.request);
        let fault = match found {
            None => "is unknown",
            Some(token) if token.node_key.as_ref().is_some_and(is_foreign) => "has been used",
            Some(token) if token.has_expired => "has expired",
            Some(token) => return Ok(token),
        };
        let detail = format!("the token {fault}; make another with `bulkhead node token`");
        Err(Error::new(Code::Unauthenticated, detail))
    }

    pub async fn spend(&self, tx: &mut PgConnection, join: &Join, node: NodeId) -> Result<()> {
        let query = sqlx::query("UPDATE node_tokens SET node_id = $2, node_key = $3 WHERE id = $1");
        let query = query.bind(self.id).bind(node).bind(hash(&join.request));
        query.execute(tx).await?;
        Ok(())
    }
}

fn hash_of(secret: &Key) -> Vec<u8> {
    hash(&hex::encode(secret.expose()))
}
