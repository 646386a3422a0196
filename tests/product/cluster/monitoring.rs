//! The alert rules and the dashboard, against what a server really reports.

use bulkhead_tests::shared;
use serde_json::Value;

const ALERTS: &str = include_str!("../../../packaging/monitoring/alerts.yml");
const DASHBOARD: &str = include_str!("../../../packaging/monitoring/dashboard.json");

#[tokio::test]
async fn every_metric_that_they_read_exists() {
    serde_json::from_str::<Value>(DASHBOARD).unwrap();
    let metrics = shared::app().await.get("/metrics").await.text();
    assert!(metrics.contains(r#"bulkhead_node_state{node="local",state="ready"} 1"#));
    let words = [ALERTS, DASHBOARD].into_iter();
    let words = words.flat_map(|text| text.split(|it: char| !it.is_alphanumeric() && it != '_'));
    let used = Vec::from_iter(words.filter(|word| word.starts_with("bulkhead_")));
    assert!(used.len() > 20);
    for name in used {
        let is_sample = |line: &str| line.split(['{', ' ']).next() == Some(name);
        assert!(metrics.lines().any(is_sample), "there is no {name}");
    }
}
