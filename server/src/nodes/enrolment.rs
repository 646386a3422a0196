//! Certifying nodes' keys.

use bulkhead_net::cluster;
use bulkhead_protocol::NodeId;
use serde::{Deserialize, Serialize};
use serde_json::json;
use time::OffsetDateTime;

use crate::{
    Actor, App, Error, Result,
    audit::{self, Chain, Entry},
    certificates::CLUSTER_LIFETIME,
    names,
};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Enrolment {
    pub node: NodeId,
    pub certificate: String,
    /// The cluster's certificate authority.
    pub ca: String,
}

/// Certifies a node's key. A name that is enrolled already keeps its id.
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
    let authority = &app.authorities.cluster;
    let (subject, now) = (cluster::node_name(node), OffsetDateTime::now_utc());
    let certificate = authority
        .sign(signing_request, subject, now, CLUSTER_LIFETIME)
        .map_err(|error| Error::invalid(error.to_string()))?;
    let entry = Entry::new("node.enrol", node).detail(json!({ "name": name }));
    audit::record(app, &mut tx, Chain::Operator, actor, entry).await?;
    tx.commit().await?;
    Ok(Enrolment {
        node,
        certificate,
        ca: authority.certificate().to_owned(),
    })
}
