//! Choosing a node. Memory is never promised twice: placements take turns.
//!
//! The database counts what each node carries and keeps the nodes in order of free memory, so a
//! placement reads a few rows however large the site is.

use std::{collections::BTreeSet, time::Duration};

use bulkhead_protocol::{
    NodeId, TenantId,
    node::{OLDEST_VERSION, Platform, RUN_LEASE, TEMPLATES_VERSION, VmmKind},
};
use sqlx::{FromRow, PgConnection};

use crate::{
    Code, Error, Result,
    nodes::{self, Node, Report},
};

/// A node that has been silent for longer may have died, and is a last resort.
const RESPONSIVE: Duration = Duration::from_secs(6);

#[derive(Debug, Clone, Copy)]
pub struct Need<'a> {
    pub tenant: TenantId,
    pub memory_mib: u32,
    /// Nothing for a start from a snapshot, which any node can fetch.
    pub template: Option<&'a str>,
    /// Where its memory image was made, if it has one.
    pub image: Option<(&'a Platform, Boot)>,
    /// A node that probably has the snapshot already.
    pub prefer: Option<NodeId>,
    pub is_build: bool,
}

impl Need<'_> {
    /// Of the protocol that its node must speak.
    fn version(&self) -> u32 {
        let boots_a_snapshot = self.template.is_none() && self.image.is_none();
        match self.is_build || boots_a_snapshot {
            true => TEMPLATES_VERSION,
            false => OLDEST_VERSION,
        }
    }
}

/// When a sandbox may go to a node that cannot load its memory image, and boot there.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Boot {
    /// Its memory holds nothing of its own.
    IfNoRoom,
    /// If waiting would not help, since no node that can load it is left.
    IfNoneLoads,
    Never,
}

#[derive(Debug, Clone, Copy)]
pub struct Place {
    pub node: NodeId,
    pub vmm: VmmKind,
}

#[derive(Debug, FromRow)]
struct Candidate {
    id: NodeId,
    #[sqlx(json)]
    vmm: VmmKind,
    free_mib: i64,
    is_reserved: bool,
}

/// No other placement happens until the transaction ends.
pub async fn lock(db: &mut PgConnection) -> Result<()> {
    sqlx::query("SELECT lock_placement()").execute(db).await?;
    Ok(())
}

/// Places for `count` sandboxes, or for none. Call it once in the transaction that gives their
/// rows these nodes: the counters move when that commits.
pub async fn place(db: &mut PgConnection, need: Need<'_>, count: u32) -> Result<Vec<Place>> {
    lock(db).await?;
    let platform = need.image.map(|(platform, _)| platform);
    if let Some(places) = search(db, need, platform, count).await? {
        return Ok(places);
    }
    let nodes = nodes::list(db).await?;
    let may_boot = need.image.is_some_and(|(platform, boot)| match boot {
        Boot::IfNoRoom => true,
        Boot::IfNoneLoads => !nodes.iter().any(|node| could_load(node, need, platform)),
        Boot::Never => false,
    });
    if may_boot && let Some(places) = search(db, need, None, count).await? {
        return Ok(places);
    }
    Err(refusal(&nodes, need, need.image.is_some() && !may_boot))
}

pub async fn place_one(db: &mut PgConnection, need: Need<'_>) -> Result<Place> {
    let place = place(db, need, 1).await?.pop();
    place.ok_or_else(|| Error::not_found("node"))
}

async fn search(
    db: &mut PgConnection,
    need: Need<'_>,
    platform: Option<&Platform>,
    count: u32,
) -> Result<Option<Vec<Place>>> {
    for heard_within in [RESPONSIVE, RUN_LEASE] {
        let candidates = candidates(db, need, platform, heard_within, count).await?;
        if let Some(places) = share_out(candidates, need, count) {
            return Ok(Some(places));
        }
    }
    Ok(None)
}

/// The preferred node, and the emptiest of the tenant's own nodes and of the shared ones.
macro_rules! candidates {
    ($loads:literal) => {
        concat!(
            "WITH suitable AS NOT MATERIALIZED (
                 SELECT id, report->'platform'->'vmm' AS vmm, free_mib,
                        reserved_for IS NOT NULL AS is_reserved, coalesce(reserved_for, '') AS pool
                 FROM nodes
                 WHERE NOT cordoned AND NOT stopping AND revoked_at IS NULL AND heartbeat_at > now() - $2
                     AND free_mib >= $3 AND (report->>'version')::bigint >= $7
                     AND ($4::text IS NULL OR report->'templates' ? $4) AND ", $loads, ")
             (SELECT * FROM suitable WHERE pool = $1 ORDER BY free_mib DESC LIMIT $5)
             UNION (SELECT * FROM suitable WHERE pool = '' ORDER BY free_mib DESC LIMIT $5)
             UNION SELECT * FROM suitable WHERE id = $6 AND pool IN ($1, '')"
        )
    };
}

async fn candidates(
    db: &mut PgConnection,
    need: Need<'_>,
    platform: Option<&Platform>,
    heard_within: Duration,
    count: u32,
) -> Result<Vec<Candidate>> {
    let mut query = sqlx::query_as(match platform {
        None => candidates!("true"),
        Some(_) => candidates!(
            "machine = $8 AND (report->'platform'->>'vmm_version' = $9 OR report->'older_vmms' ? $9)"
        ),
    })
    .bind(need.tenant)
    .bind(heard_within)
    .bind(i64::from(need.memory_mib))
    .bind(need.template)
    .bind(i64::from(count))
    .bind(need.prefer)
    .bind(i64::from(need.version()));
    if let Some(platform) = platform {
        let machine = format!("{} {}", platform.vmm, platform.cpu);
        query = query.bind(machine).bind(&platform.vmm_version);
    }
    Ok(query.fetch_all(db).await?)
}

/// The tenant's own nodes come first, then the preferred one, then the emptiest.
fn share_out(mut nodes: Vec<Candidate>, need: Need<'_>, count: u32) -> Option<Vec<Place>> {
    let memory_mib = i64::from(need.memory_mib);
    let place = |_| {
        let node = (nodes.iter_mut())
            .filter(|node| node.free_mib >= memory_mib)
            .max_by_key(|node| {
                let is_preferred = Some(node.id) == need.prefer;
                (node.is_reserved, is_preferred, node.free_mib)
            })?;
        node.free_mib -= memory_mib;
        Some(Place {
            node: node.id,
            vmm: node.vmm,
        })
    };
    (0..count).map(place).collect()
}

fn serves(node: &Node, tenant: TenantId) -> bool {
    (node.schedule.reserved_for).is_none_or(|owner| owner == tenant)
}

/// Now, or once it has room, is heard again or is uncordoned.
fn could_load(node: &Node, need: Need<'_>, image: &Platform) -> bool {
    let loads = |report: &Report| {
        let own = &report.platform;
        let mut versions = report.older_vmms.iter().chain([&own.vmm_version]);
        (own.vmm, &own.cpu) == (image.vmm, &image.cpu)
            && versions.any(|version| *version == image.vmm_version)
    };
    !node.lost
        && !node.revoked
        && serves(node, need.tenant)
        && node.report.as_ref().is_some_and(loads)
}

fn refusal(nodes: &[Node], need: Need<'_>, must_load: bool) -> Error {
    let is_up = |node: &Node| node.ready && !node.schedule.stopping;
    let is_open =
        |node: &&Node| is_up(node) && !node.schedule.cordoned && serves(node, need.tenant);
    let open = nodes.iter().filter(is_open);
    let reports: Vec<_> = open.filter_map(|node| node.report.as_ref()).collect();
    if reports.is_empty() && nodes.iter().any(is_up) {
        let detail = "every node that is up is cordoned or reserved; try again later";
        return Error::new(Code::NoCapacity, detail);
    }
    if reports.is_empty() {
        let detail = "no node is ready to run sandboxes; try again shortly";
        return Error::new(Code::NodeUnavailable, detail);
    }
    if reports.iter().all(|report| report.version < need.version()) {
        return nodes::too_old();
    }
    let templates = reports.iter().flat_map(|report| &report.templates);
    let templates: BTreeSet<_> = templates.map(String::as_str).collect();
    if need.template.is_some_and(|name| !templates.contains(name)) {
        let known = Vec::from_iter(templates).join(", ");
        let detail = format!(
            "there is no such `template`; use one whose build has succeeded, or one of: {known}"
        );
        return Error::new(Code::UnknownTemplate, detail);
    }
    let which = match must_load {
        true => "no node with the snapshot's VMM and CPU",
        false => "no node",
    };
    let detail = format!(
        "{which} has {} MiB of memory free; delete or suspend sandboxes, or try again later",
        need.memory_mib
    );
    Error::new(Code::NoCapacity, detail)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fills_the_tenants_own_node_then_the_preferred_one_and_then_the_emptiest() {
        let ids = [(); 4].map(|()| NodeId::random());
        let nodes = || {
            let node = |(id, free_mib)| Candidate {
                id,
                vmm: VmmKind::Qemu,
                free_mib,
                is_reserved: id == ids[3],
            };
            let sizes = [600, 700, 1100, 512];
            ids.into_iter().zip(sizes).map(node).collect()
        };
        let need = Need {
            tenant: TenantId::random(),
            memory_mib: 512,
            template: None,
            image: None,
            prefer: Some(ids[0]),
            is_build: false,
        };
        let places = share_out(nodes(), need, 5).unwrap();
        let placed: Vec<_> = places.iter().map(|place| place.node).collect();
        assert_eq!(placed, [3, 0, 2, 1, 2].map(|index| ids[index]));
        assert!(share_out(nodes(), need, 6).is_none());
    }
}
