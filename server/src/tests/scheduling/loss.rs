use std::{pin::pin, time::Duration};

use bulkhead_protocol::{
    NodeId,
    node::{Generation, Lease},
};
use serde_json::json;
use tokio::time::timeout;

use super::Site;
use crate::{
    Actor, Code, keys,
    sandboxes::{Displaced, Sandbox, State},
    scheduling::loss,
};

impl Site {
    async fn heartbeat(&self, node: NodeId, running: &[&Sandbox]) -> Lease {
        let mut beat = self.report("a", 9);
        beat["vms"] = running.iter().map(|it| json!(it.expected_vm())).collect();
        self.hear(node, beat).await.unwrap()
    }

    async fn is_given_up(&self, node: NodeId) -> bool {
        let mut db = self.app().db.lookup().await.unwrap();
        loss::is_given_up(&mut db, node).await.unwrap()
    }

    async fn fail_over(&self, sandbox: &Sandbox) -> Result<(), Code> {
        let outcome = loss::fail_over(self.app().clone(), sandbox.target()).await;
        outcome.map_err(|error| error.code)
    }
}

#[tokio::test]
async fn a_node_is_given_up_only_if_another_was_heard_all_the_while() {
    let site = Site::new().await;
    let (node, witness) = (site.node("a", 9).await, site.node("a", 9).await);
    site.silence(node, 35).await;
    assert!(!site.is_given_up(node).await);
    site.silence(node, 46).await;
    site.heartbeat(witness, &[]).await;
    assert!(site.is_given_up(node).await);

    // An outage of the servers, after which one node is quicker than the other.
    site.silence(witness, 46).await;
    assert!(!site.is_given_up(node).await);
    site.heartbeat(witness, &[]).await;
    assert!(!site.is_given_up(node).await);

    let later = "UPDATE nodes SET heard_since = heard_since - interval '46 s'";
    site.server.sql(later).await;
    assert!(site.is_given_up(node).await);
}

#[tokio::test]
async fn a_sandbox_stays_until_another_node_has_room_and_is_then_stale_on_its_own() {
    let site = Site::new().await;
    let (node, other) = (site.node("a", 9).await, site.node("a", 1).await);
    let (moved, stays) = (site.sandbox_on(node).await, site.sandbox_on(node).await);
    site.silence(node, 46).await;

    // The other node is chosen, and does not answer.
    assert_eq!(site.fail_over(&moved).await, Err(Code::NodeUnavailable));
    let row = site.reread(&moved).await;
    assert_eq!(
        (row.node_id, row.displaced),
        (other, Some(Displaced::NodeLost))
    );
    for _ in 0..6 {
        site.silence(other, 0).await;
        assert_eq!(site.fail_over(&stays).await, Err(Code::NoCapacity));
    }
    let row = site.reread(&stays).await;
    assert_eq!((row.node_id, row.state), (node, State::Running));

    let lease = site.heartbeat(node, &[&moved, &stays]).await;
    assert_eq!(lease.stale, [(moved.id, Generation(1))]);
    site.assert_counters_are_right().await;
}

#[tokio::test]
async fn a_node_that_returns_amid_a_failover_gets_no_lease_before_that_has_committed() {
    let site = Site::new().await;
    let (node, other) = (site.node("a", 9).await, site.node("a", 9).await);
    let sandbox = site.sandbox_on(node).await;
    site.silence(node, 46).await;

    let mut tx = site.app().db.system().await.unwrap();
    loss::fence(&mut tx, node).await.unwrap();
    let running = [&sandbox];
    let mut answer = pin!(site.heartbeat(node, &running));
    let early = timeout(Duration::from_millis(500), &mut answer).await;
    assert!(early.is_err());
    let moved = sqlx::query("UPDATE sandboxes SET node_id = $1").bind(other);
    moved.execute(&mut *tx).await.unwrap();
    let (committed, lease) = tokio::join!(tx.commit(), answer);
    committed.unwrap();
    assert_eq!(lease.stale, [(sandbox.id, Generation(1))]);

    let mut tx = site.app().db.system().await.unwrap();
    let too_late = loss::fence(&mut tx, node).await;
    assert_eq!(too_late.unwrap_err().code, Code::NodeUnavailable);
}

#[tokio::test]
async fn a_start_that_may_have_happened_keeps_a_sandbox_on_its_node_until_that_is_given_up() {
    let site = Site::new().await;
    let (node, other) = (site.node("a", 9).await, site.node("a", 9).await);
    let sandbox = site.sandbox_on(node).await;
    let cut_short = "UPDATE sandboxes SET state = 'suspended', issued = 2";
    site.server.sql(cut_short).await;

    let resume = format!("POST /v1/sandboxes/{}/resume", sandbox.id);
    for (silent_s, expected) in [(31, node), (46, other)] {
        site.silence(node, silent_s).await;
        site.silence(other, 0).await;
        let reply = site.server.call(&site.key, &resume, "{}").await;
        reply.problem(503, "node_unavailable", "not answering");
        assert_eq!(site.reread(&sandbox).await.node_id, expected);
    }
}

#[tokio::test]
async fn under_a_revoked_key_a_lost_nodes_sandbox_is_suspended_and_says_what_it_lost() {
    let site = Site::new().await;
    let (node, _witness) = (site.node("a", 9).await, site.node("a", 9).await);
    let sandbox = site.sandbox_on(node).await;
    let revoked = keys::revoke(site.app(), &Actor::Operator, site.tenant);
    revoked.await.unwrap();
    site.silence(node, 46).await;

    site.fail_over(&sandbox).await.unwrap();
    let row = site.reread(&sandbox).await;
    assert_eq!(row.state, State::Suspended);
    assert!(row.reason.unwrap().contains("Its node was lost"));
    let lease = site.heartbeat(node, &[&sandbox]).await;
    assert_eq!(lease.stale, [(sandbox.id, Generation(1))]);
}
