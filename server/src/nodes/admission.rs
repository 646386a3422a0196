//! Which nodes a server listens to: those that are enrolled, speak its protocol and know the time.

use std::{cmp::Ordering, time::Duration};

use bulkhead_protocol::{
    NodeId,
    membership::{Greeting, MAX_CLOCK_SKEW, Standing},
    node::{OLDEST_VERSION, RUN_LEASE, VERSION},
};
use serde_json::json;
use time::OffsetDateTime;

use super::Report;
use crate::{
    Actor, App, Code, Error, Result,
    audit::{self, Chain, Entry},
    lifecycle,
    node_client::NodeClient,
    scheduling::placement,
};

pub(super) fn revoked() -> Error {
    Error::new(Code::Forbidden, "this node has been revoked")
}

pub(super) fn unknown() -> Error {
    let detail = "this node is not enrolled; remove `node` from its data directory, and join again";
    Error::new(Code::Unauthenticated, detail)
}

/// It is asked for every request, so a revocation holds at once on every server.
pub(crate) async fn require_enrolled(app: &App, node: NodeId) -> Result<()> {
    let own = app.clone();
    let look_up = move |_| look_up_enrolment(own.clone(), node);
    app.enrolments.join(node, (), look_up).await
}

async fn look_up_enrolment(app: App, node: NodeId) -> Result<()> {
    let query = sqlx::query_scalar("SELECT revoked_at IS NOT NULL FROM nodes WHERE id = $1");
    let query = query.bind(node);
    match query.fetch_optional(&mut *app.db.lookup().await?).await? {
        Some(false) => Ok(()),
        Some(true) => Err(revoked()),
        None => Err(unknown()),
    }
}

/// Refuses a host with which this server cannot work. If it is a node, the reason stays on its row
/// until a heartbeat is accepted.
pub(crate) async fn require_fit(app: &App, node: Option<NodeId>, greeting: Greeting) -> Result<()> {
    let Some(reason) = fault(app, greeting).await? else {
        return Ok(());
    };
    if let Some(node) = node {
        note_refusal(app, node, &reason).await?;
    }
    Err(Error::invalid(reason))
}

async fn fault(app: &App, greeting: Greeting) -> Result<Option<String>> {
    if let Some(fault) = version_fault(greeting.version) {
        return Ok(Some(fault));
    }
    let Some(theirs) = greeting.clock_millis else {
        return Ok(None);
    };
    let Some(fault) = clock_fault(theirs, OffsetDateTime::now_utc()) else {
        return Ok(None);
    };
    // One server whose own clock jumps must not freeze the nodes that it happens to serve.
    let now = sqlx::query_scalar("SELECT now()");
    let now = now.fetch_one(&mut *app.db.lookup().await?).await?;
    Ok(clock_fault(theirs, now).and(Some(fault)))
}

fn version_fault(theirs: u32) -> Option<String> {
    let remedy = match theirs {
        OLDEST_VERSION..=VERSION => return None,
        ..OLDEST_VERSION => "upgrade the node",
        _ => "upgrade the servers first",
    };
    Some(format!(
        "the node speaks protocol version {theirs}, and the server supports {OLDEST_VERSION} to \
         {VERSION}; {remedy}"
    ))
}

fn clock_fault(theirs_millis: u64, now: OffsetDateTime) -> Option<String> {
    let theirs = Duration::from_millis(theirs_millis);
    let ours = (now - OffsetDateTime::UNIX_EPOCH).unsigned_abs();
    let direction = match theirs.cmp(&ours) {
        _ if theirs.abs_diff(ours) <= MAX_CLOCK_SKEW => return None,
        Ordering::Less => "behind",
        _ => "ahead of",
    };
    Some(format!(
        "the node's clock is {} s {direction} the server's, and at most {} s of skew is allowed; \
         have both follow one time source",
        theirs.abs_diff(ours).as_secs(),
        MAX_CLOCK_SKEW.as_secs()
    ))
}

/// Refuses a new run that this server cannot call, or that is on a second host.
pub(super) async fn check_run(app: &App, node: NodeId, report: &Report) -> Result<()> {
    let Some(run) = &report.run else {
        return Ok(());
    };
    let known = super::get(&mut *app.db.lookup().await?, node).await?;
    if let Some(last) = known.report.filter(|_| known.ready) {
        if (&last.run, last.address) == (&report.run, report.address) {
            return Ok(());
        }
        if last.run.is_some_and(|last| last.boot != run.boot) {
            let detail = "another host holds this node's lease; unless this one has just been \
                          restarted, its identity is a copy, and it must join with a token";
            return Err(Error::invalid(detail));
        }
    }
    if NodeClient::candidate(app, node, report)?
        .ping()
        .await
        .is_ok()
    {
        return Ok(());
    }
    let reason = format!(
        "the server cannot call the node at {}; check the node's `--listen` and the firewall",
        report.address
    );
    note_refusal(app, node, &reason).await?;
    Err(Error::invalid(reason))
}

/// A run of refusals is audited once.
async fn note_refusal(app: &App, node: NodeId, reason: &str) -> Result<()> {
    let mut tx = app.db.system().await?;
    let is_first = sqlx::query_scalar(
        "UPDATE nodes SET refusal = $2 FROM (SELECT refusal FROM nodes WHERE id = $1 FOR UPDATE) earlier
         WHERE id = $1 RETURNING earlier.refusal IS NULL",
    );
    if is_first.bind(node).bind(reason).fetch_one(&mut *tx).await? {
        tracing::warn!(%node, reason, "refusing a node");
        let entry = Entry::new("node.refuse", node).detail(json!({ "reason": reason }));
        audit::record(app, &mut tx, Chain::Operator, &Actor::System, entry).await?;
    }
    Ok(tx.commit().await?)
}

pub(crate) async fn standing(app: &App, node: NodeId) -> Result<Standing> {
    let query = sqlx::query_as(
        "SELECT name, (extract(epoch FROM now() - heartbeat_at) * 1000)::bigint FROM nodes WHERE id = $1",
    );
    let query = query.bind(node);
    let (name, silent): (_, Option<i64>) = query.fetch_one(&mut *app.db.lookup().await?).await?;
    Ok(Standing {
        name,
        silent_millis: silent.map(i64::unsigned_abs),
    })
}

/// For a node that is shutting down. Returns how many sandboxes it had.
pub(crate) async fn suspend(app: &App, actor: &Actor, node: NodeId) -> Result<u32> {
    let mut tx = app.db.system().await?;
    // Or a call could wake a sandbox on it again, and lose its work when the node stops.
    placement::lock(&mut tx).await?;
    let close = sqlx::query("UPDATE nodes SET stopping = true WHERE id = $1");
    close.bind(node).execute(&mut *tx).await?;
    let entry = Entry::new("node.suspend", node);
    audit::record(app, &mut tx, Chain::Operator, actor, entry).await?;
    tx.commit().await?;
    lifecycle::suspend_node(app, node).await
}

/// The node has stopped, and gives up the rest of its run lease. Nothing more is placed on it.
pub(crate) async fn leave(app: &App, node: NodeId) -> Result<()> {
    let mut tx = app.db.system().await?;
    let query = sqlx::query(
        "UPDATE nodes SET heartbeat_at = now() - $2 WHERE id = $1 AND heartbeat_at > now() - $2",
    );
    let query = query.bind(node).bind(RUN_LEASE);
    if query.execute(&mut *tx).await?.rows_affected() > 0 {
        let entry = Entry::new("node.leave", node);
        audit::record(app, &mut tx, Chain::Operator, &Actor::Node(node), entry).await?;
    }
    Ok(tx.commit().await?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clock_may_be_off_by_30_s_either_way() {
        let now = OffsetDateTime::from_unix_timestamp(1000).unwrap();
        let fault = |millis| clock_fault(millis, now).unwrap_or_default();
        assert_eq!([970_000, 1_030_000].map(fault), ["", ""]);
        assert!(fault(969_000).contains("31 s behind"));
        assert!(fault(1_031_000).contains("31 s ahead"));
        assert!(fault(u64::MAX).contains("ahead"));
    }
}
