//! What monitoring sees of each node. Every server reports all of them, from the database.

use prometheus_client::{
    metrics::{family::Family, gauge::Gauge},
    registry::Registry,
};

use super::Node;
use crate::App;

const MIB: i64 = 1 << 20;

type Reading = fn(&Node) -> Option<i64>;

const GAUGES: [(&str, &str, Reading); 4] = [
    (
        "node_sandboxes",
        "Sandboxes that have a VM on the node",
        |node| Some(node.schedule.sandboxes()),
    ),
    (
        "node_memory_bytes",
        "What the memory of the node's sandboxes may add up to",
        |node| Some((node.report.as_ref()?.memory_mib.cast_signed()).saturating_mul(MIB)),
    ),
    (
        "node_memory_used_bytes",
        "What the memory of the node's sandboxes adds up to",
        |node| Some(node.schedule.used_mib * MIB),
    ),
    (
        "node_certificate_expiry_timestamp_seconds",
        "When the node's certificate expires",
        |node| Some(node.certified_until?.unix_timestamp()),
    ),
];

/// A revoked node is left out, so that its alerts end.
pub(crate) fn of(app: &App, nodes: &[Node]) -> Registry {
    let mut registry = Registry::with_prefix("bulkhead");
    let nodes = || nodes.iter().filter(|node| !node.revoked);
    let label = |node: &Node| ("node", node.name.clone());

    let states = Family::<_, Gauge>::default();
    for node in nodes() {
        let state = ("state", node.state(app.started_at).to_string());
        states.get_or_create(&[label(node), state]).set(1);
    }
    registry.register("node_state", "1 for the state that the node is in", states);

    for (name, help, read) in GAUGES {
        let family = Family::<_, Gauge>::default();
        for (node, value) in nodes().filter_map(|node| Some((node, read(node)?))) {
            family.get_or_create(&[label(node)]).set(value);
        }
        registry.register(name, help, family);
    }
    registry
}
