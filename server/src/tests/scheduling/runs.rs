//! How a node's run begins and ends.

use bulkhead_protocol::{NodeId, node::Verdict};
use serde_json::{Value, json};

use super::{Site, need};
use crate::{
    Actor, Code,
    admin::NodeState,
    keys,
    nodes::{self, Node, admission},
    scheduling::orders,
};

impl Site {
    fn run_on(&self, boot: &str, began_millis: u64) -> Value {
        let mut report = self.report("a", 9);
        report["run"] = json!({ "boot": boot, "began_millis": began_millis });
        report
    }

    /// A simulated node cannot be called back, so its first run is taken on trust.
    async fn running_node(&self) -> NodeId {
        let (node, report) = (self.node("a", 9).await, self.run_on("first", 1));
        let update = format!("UPDATE nodes SET report = '{report}' WHERE id = '{node}'");
        self.server.sql(&update).await;
        node
    }

    async fn described(&self, node: NodeId) -> Node {
        let mut db = self.app().db.lookup().await.unwrap();
        nodes::get(&mut db, node).await.unwrap()
    }
}

#[tokio::test]
async fn a_stopping_node_takes_nothing_until_it_runs_anew() {
    let site = Site::new().await;
    let node = site.running_node().await;
    (admission::suspend(site.app(), &Actor::Node(node), node).await).unwrap();
    site.hear(node, site.run_on("first", 1)).await.unwrap();
    let refusal = site.placed(need(site.tenant)).await.unwrap_err();
    assert_eq!(refusal.code, Code::NodeUnavailable);

    site.hear(node, site.report("a", 9)).await.unwrap();
    assert_eq!(site.placed(need(site.tenant)).await.unwrap(), node);
}

#[tokio::test]
async fn a_second_host_and_a_run_that_cannot_be_called_get_no_lease() {
    let site = Site::new().await;
    let node = site.running_node().await;
    let copy = site.hear(node, site.run_on("second", 2)).await.unwrap_err();
    assert!(copy.detail.contains("another host"), "{copy}");

    let walled = site.hear(node, site.run_on("first", 2)).await.unwrap_err();
    assert!(walled.detail.contains("cannot call the node"), "{walled}");
    assert_eq!(site.described(node).await.refusal.unwrap(), walled.detail);
}

#[tokio::test]
async fn a_drain_lasts_until_the_last_move_ends_and_then_locks_the_containers() {
    let site = Site::new().await;
    let (node, other) = (site.node("a", 9).await, site.node("a", 9).await);
    keys::secrets(site.app(), site.tenant).await.unwrap();
    site.sandbox_on(node).await;
    orders::drain(site.app(), &Actor::Operator, node)
        .await
        .unwrap();
    let is_locked = async || {
        let mut report = site.report("a", 9);
        report["containers"] = json!([{ "tenant": site.tenant, "key_version": 1 }]);
        site.hear(node, report).await.unwrap().containers[0].1 == Verdict::Keep { millis: 0 }
    };
    assert!(!is_locked().await);

    let issued = format!("drained_off = node_id, node_id = '{other}', displaced = 'moved'");
    for (change, state) in [
        (issued.as_str(), NodeState::Draining),
        ("displaced = NULL", NodeState::Drained),
    ] {
        (site.server.sql(&format!("UPDATE sandboxes SET {change}"))).await;
        assert_eq!(site.described(node).await.schedule.state(), state);
    }
    assert!(is_locked().await);
}
