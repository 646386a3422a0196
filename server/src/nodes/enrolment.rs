//! Certifying nodes' keys: at first, again before they expire, and never after a revocation.
//!
//! A node's id is the name in its certificates, so revoking the id refuses all of them.

use std::net::IpAddr;

use bulkhead_net::cluster;
use bulkhead_protocol::{
    NodeId,
    membership::{Enrolment, Join},
};
use serde_json::json;
use sqlx::PgConnection;
use time::{Duration, OffsetDateTime};

use super::{LOCAL, admission, tokens::Presented};
use crate::{
    Actor, App, Code, Error, Result, Right,
    audit::{self, Chain, Entry},
    names,
};

const LIFETIME: Duration = Duration::days(365);
/// How much of its id a node adds to a name that is taken.
const SUFFIX_CHARS: usize = 6;

/// For root on a server's host. A name that is enrolled already keeps its id.
pub(crate) async fn enrol(
    app: &App,
    actor: &Actor,
    name: &str,
    signing_request: &str,
) -> Result<Enrolment> {
    names::check("node", name)?;
    let mut tx = app.db.system().await?;
    let node = sqlx::query_scalar(
        "INSERT INTO nodes (id, name) VALUES ($1, $2)
         ON CONFLICT (name) WHERE revoked_at IS NULL DO UPDATE SET name = $2 RETURNING id",
    )
    .bind(NodeId::random())
    .bind(name)
    .fetch_one(&mut *tx)
    .await?;
    let enrolment = certify(app, &mut tx, node, signing_request).await?;
    let entry = Entry::new("node.enrol", node).detail(json!({ "name": name }));
    audit::record(app, &mut tx, Chain::Operator, actor, entry).await?;
    tx.commit().await?;
    Ok(enrolment)
}

/// For a host with a token. A refusal leaves the token unused.
pub(crate) async fn join(app: &App, join: &Join, from: IpAddr) -> Result<Enrolment> {
    let mut tx = app.db.system().await?;
    let token = Presented::by(&mut tx, join).await?;
    let node = match (token.node_id, join.former, &token.name) {
        (Some(node), ..) => node,
        (None, Some(former), _) => readmit(&mut tx, former, &token).await?,
        (None, None, Some(name)) => add_as(&mut tx, name).await?,
        (None, None, None) => add_like(&mut tx, &join.name).await?,
    };
    let enrolment = certify(app, &mut tx, node, &join.request).await?;
    token.spend(&mut tx, join, node).await?;
    let name = super::get(&mut tx, node).await?.name;
    let detail = json!({ "name": name, "token": token.id, "from": from });
    let entry = Entry::new("node.join", node).detail(detail);
    audit::record(app, &mut tx, Chain::Operator, &Actor::Node(node), entry).await?;
    tx.commit().await?;
    Ok(enrolment)
}

/// The host is refused whether or not this succeeds.
pub(crate) async fn record_refusal(app: &App, error: &Error, from: IpAddr) {
    let (chain, kind) = (Chain::Operator, error.code.to_string());
    if error.code.status().is_client_error()
        && audit::is_worth_an_entry(app, chain, "node.refuse_more", kind)
    {
        let detail = json!({ "reason": error.detail, "from": from });
        let entry = Entry::new("node.refuse", "join").detail(detail);
        if let Err(error) = audit::record_alone(app, chain, &Actor::Anonymous, entry).await {
            tracing::error!(%error, "cannot audit a refused join");
        }
    }
}

/// Its containers open only under its old id. A token gives that away only if it was made to.
async fn readmit(tx: &mut PgConnection, former: NodeId, token: &Presented) -> Result<NodeId> {
    let node = super::get(tx, former).await;
    let node = node.map_err(|error| match error.code {
        Code::NotFound => admission::unknown(),
        _ => error,
    })?;
    let name = &node.name;
    let detail = match (node.revoked, node.ready) {
        (true, _) => return Err(admission::revoked()),
        (_, true) => format!("the node {name} is running elsewhere"),
        _ if token.name.as_ref() == Some(name) => return Ok(former),
        _ => format!(
            "this host was the node {name}; make its token with `bulkhead node token --name {name}`"
        ),
    };
    Err(Error::new(Code::Conflict, detail))
}

async fn add_as(tx: &mut PgConnection, name: &str) -> Result<NodeId> {
    insert(tx, NodeId::random(), name).await?.ok_or_else(|| {
        let detail = format!("there is a node named {name}; revoke it, or choose another name");
        Error::new(Code::Conflict, detail)
    })
}

/// Hosts that were cloned have one name, and so do several nodes on one host.
async fn add_like(tx: &mut PgConnection, name: &str) -> Result<NodeId> {
    let id = NodeId::random();
    if name != LOCAL && insert(tx, id, name).await?.is_some() {
        return Ok(id);
    }
    let suffixed = format!("{name}-{}", &id.as_str()[..SUFFIX_CHARS]);
    let added = insert(tx, id, &suffixed).await?;
    added.ok_or_else(|| Error::new(Code::Conflict, "the node's name is taken; try again"))
}

/// Nothing if the name is taken.
async fn insert(tx: &mut PgConnection, id: NodeId, name: &str) -> Result<Option<NodeId>> {
    names::check("node", name)?;
    let query = sqlx::query_scalar(
        "INSERT INTO nodes (id, name) VALUES ($1, $2) ON CONFLICT DO NOTHING RETURNING id",
    );
    Ok(query.bind(id).bind(name).fetch_optional(tx).await?)
}

pub(crate) async fn renew(app: &App, node: NodeId, signing_request: &str) -> Result<Enrolment> {
    let mut tx = app.db.system().await?;
    let enrolment = certify(app, &mut tx, node, signing_request).await?;
    let entry = Entry::new("node.renew", node);
    audit::record(app, &mut tx, Chain::Operator, &Actor::Node(node), entry).await?;
    tx.commit().await?;
    Ok(enrolment)
}

async fn certify(
    app: &App,
    tx: &mut PgConnection,
    node: NodeId,
    signing_request: &str,
) -> Result<Enrolment> {
    let (authority, now) = (&app.authorities.cluster, OffsetDateTime::now_utc());
    let query =
        sqlx::query("UPDATE nodes SET certified_until = $2 WHERE id = $1 AND revoked_at IS NULL");
    let noted = query.bind(node).bind(now + LIFETIME).execute(tx).await?;
    if noted.rows_affected() == 0 {
        return Err(admission::revoked());
    }
    let certificate = authority
        .sign(signing_request, cluster::node_name(node), now, LIFETIME)
        .map_err(|error| Error::invalid(error.to_string()))?;
    Ok(Enrolment {
        node,
        certificate,
        ca: authority.certificate().to_owned(),
    })
}

/// From now on no server hears or calls the node. It may still hold a run lease, so its sandboxes
/// come back elsewhere as those of any silent node do: once it is lost.
pub async fn revoke(app: &App, actor: &Actor, node: NodeId) -> Result<()> {
    actor.require(Right::Operate)?;
    let mut tx = app.db.system().await?;
    let name = super::get(&mut tx, node).await?.name;
    let query = sqlx::query(
        "UPDATE nodes SET revoked_at = now(), refusal = NULL WHERE id = $1 AND revoked_at IS NULL",
    );
    if query.bind(node).execute(&mut *tx).await?.rows_affected() > 0 {
        let entry = Entry::new("node.revoke", node).detail(json!({ "name": name }));
        audit::record(app, &mut tx, Chain::Operator, actor, entry).await?;
    }
    Ok(tx.commit().await?)
}
