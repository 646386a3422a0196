//! Keeping each node's system-wide templates as the tags say. A node's heartbeat tells what it has.

use std::{collections::BTreeMap, time::Duration};

use bulkhead_protocol::{
    BuildId, NodeId, Part, SnapshotId, TenantId,
    node::{BUILT_PREFIX, DiskRun, TEMPLATES_VERSION},
};
use futures::{StreamExt, TryStreamExt, stream};
use sqlx::FromRow;
use tokio::time::{Instant, sleep};

use super::Reference;
use crate::{App, Code, Error, Result, keys, node_client::NodeClient, nodes};

const PATIENCE: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Debug, Clone, FromRow)]
struct Wanted {
    name: String,
    tag: String,
    tenant_id: TenantId,
    build_id: BuildId,
    files_id: SnapshotId,
}

/// One name on one node, and the build that it should have, if any.
struct Change(NodeId, String, Option<Wanted>);

/// One change that fails holds up no other.
pub async fn spread(app: &App) -> Result<()> {
    let mut outcome = Ok(());
    for change in changes(app).await? {
        match change.apply(app).await {
            // The tenant's page tells of these.
            Err(error) if matches!(error.code, Code::KeyRevoked | Code::KeyUnavailable) => {}
            applied => outcome = outcome.and(applied),
        }
    }
    outcome
}

/// Until every ready node says that it has the build.
pub(super) async fn wait(app: &App, build: BuildId) -> Result<()> {
    let lacking = async || {
        let mut changes = changes(app).await?;
        changes.retain(|Change(.., it)| it.as_ref().is_some_and(|it| it.build_id == build));
        Ok::<_, Error>(changes)
    };
    for change in lacking().await? {
        change.apply(app).await?;
    }
    let deadline = Instant::now() + PATIENCE;
    while !lacking().await?.is_empty() {
        if Instant::now() > deadline {
            return Err(Error::new(Code::NodeUnavailable, "a node is silent"));
        }
        sleep(POLL_INTERVAL).await;
    }
    Ok(())
}

async fn changes(app: &App) -> Result<Vec<Change>> {
    let mut db = app.db.chore().await?;
    let nodes = nodes::list(&mut db).await?;
    let wanted: Vec<Wanted> = sqlx::query_as(
        "SELECT t.name, tag, t.tenant_id, build_id, files_id
         FROM templates t JOIN template_tags g ON (g.tenant_id, g.template_id) = (t.tenant_id, t.id)
             JOIN builds b ON b.id = build_id JOIN snapshots p ON p.id = snapshot_id
         WHERE system",
    )
    .fetch_all(&mut *db)
    .await?;
    let named = |it: Wanted| {
        let (name, tag) = (it.name.clone(), Some(it.tag.clone()));
        (Reference { name, tag }.to_string(), it)
    };
    let wanted = BTreeMap::from_iter(wanted.into_iter().map(named));
    let mut changes = Vec::new();
    for node in nodes.into_iter().filter(|node| node.ready) {
        let Some(report) = node.report.filter(|it| it.version >= TEMPLATES_VERSION) else {
            continue;
        };
        let has = report.versions.templates;
        for (name, it) in &wanted {
            // A pack of that name comes first.
            let is_settled = has.get(name).is_some_and(|version| {
                (version.strip_prefix(BUILT_PREFIX)).is_none_or(|id| id == it.build_id.as_str())
            });
            if !is_settled {
                changes.push(Change(node.id, name.clone(), Some(it.clone())));
            }
        }
        for (name, version) in has {
            if version.starts_with(BUILT_PREFIX) && !wanted.contains_key(&name) {
                changes.push(Change(node.id, name, None));
            }
        }
    }
    Ok(changes)
}

impl Change {
    async fn apply(self, app: &App) -> Result<()> {
        let Self(node, name, wanted) = self;
        let client = NodeClient::of(app, node).await?;
        let Some(wanted) = wanted else {
            return Ok(client.remove_template(&name).await?);
        };
        let disk = wanted.disk(app, node).await?;
        Ok((client.install_template(&name, wanted.build_id, disk)).await?)
    }
}

impl Wanted {
    async fn disk(&self, app: &App, node: NodeId) -> Result<reqwest::Body> {
        let keys = keys::for_node(app, self.tenant_id, node).await?;
        let store = app.store.get()?.tenant(&keys);
        let opened = store.runs(Part::Disk.of(self.files_id)).await;
        let (end, runs) = opened.map_err(Error::store)?;
        let frame = |(offset, data): (u64, Vec<u8>)| {
            let length = data.len() as u64;
            [&DiskRun { offset, length }.to_bytes()[..], &data].concat()
        };
        let runs = runs.chain(stream::iter([Ok((end, Vec::new()))]));
        Ok(reqwest::Body::wrap_stream(runs.map_ok(frame)))
    }
}
