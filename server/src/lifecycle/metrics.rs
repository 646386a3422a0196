//! What operators can see of sandboxes and snapshots. No label names a tenant.

use std::time::Duration;

use bulkhead_protocol::node::{Captured, Uploaded};
use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

use crate::{App, Result, sandboxes::Operation};

type Labels<const N: usize> = [(&'static str, String); N];

#[derive(Debug, Clone)]
pub struct Metrics {
    sandboxes: Family<Labels<1>, Gauge>,
    operations: Family<Labels<2>, Histogram, fn() -> Histogram>,
    frozen: Histogram,
    stored_bytes: Counter,
}

impl Metrics {
    pub fn new(registry: &mut Registry) -> Self {
        let seconds: fn() -> Histogram = || Histogram::new(exponential_buckets(0.005, 2.0, 16));
        let metrics = Self {
            sandboxes: Family::default(),
            operations: Family::new_with_constructor(seconds),
            frozen: seconds(),
            stored_bytes: Counter::default(),
        };
        let own = metrics.clone();
        registry.register("sandboxes", "Sandboxes in each state", own.sandboxes);
        registry.register(
            "operation_seconds",
            "How long lifecycle operations took",
            own.operations,
        );
        registry.register(
            "snapshot_frozen_seconds",
            "How long VMs stood still for a capture",
            own.frozen,
        );
        registry.register(
            "snapshot_stored_bytes",
            "What snapshots added to the store",
            own.stored_bytes,
        );
        metrics
    }

    pub fn operation(&self, operation: Operation, succeeded: bool, took: Duration) {
        let outcome = if succeeded { "ok" } else { "error" };
        let labels = [
            ("operation", operation.to_string()),
            ("outcome", outcome.into()),
        ];
        self.operations
            .get_or_create(&labels)
            .observe(took.as_secs_f64());
    }

    pub fn snapshot(&self, captured: &Captured, uploaded: Uploaded) {
        self.frozen
            .observe(Duration::from_micros(captured.frozen_micros).as_secs_f64());
        self.stored_bytes.inc_by(uploaded.stored_bytes);
    }
}

pub async fn count_sandboxes(app: &App) -> Result<()> {
    let counts: Vec<(String, i64)> = sqlx::query_as(
        "SELECT state, coalesce(sum(count), 0)::bigint
         FROM unnest(ARRAY['creating', 'running', 'paused', 'suspended', 'failed']) state
         LEFT JOIN sandbox_counts USING (state) GROUP BY state",
    )
    .fetch_all(&mut *app.db.chore().await?)
    .await?;
    for (state, count) in counts {
        app.lifecycle
            .metrics
            .sandboxes
            .get_or_create(&[("state", state)])
            .set(count);
    }
    Ok(())
}
