//! Where the time of an operation goes, by the steps that the server and the node log.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use bulkhead_tests::Appliance;
use serde_json::Value;
use time::{OffsetDateTime, format_description::well_known::Rfc3339};

use crate::report::{median, timed};

/// The usual log, and the steps.
pub const LOG_FILTER: &str = "bulkhead=info,bulkhead[{step}]=debug";

/// When each round of one operation ran.
#[derive(Debug, Default)]
pub struct Rounds(Vec<Range<OffsetDateTime>>);

impl Rounds {
    pub async fn time<T>(&mut self, work: impl Future<Output = T>) -> (Duration, T) {
        let began = OffsetDateTime::now_utc();
        let (took, result) = timed(work).await;
        self.0.push(began..began + took);
        (took, result)
    }

    pub fn times(&self) -> Vec<Duration> {
        let took = |round: &Range<OffsetDateTime>| (round.end - round.start).unsigned_abs();
        self.0.iter().map(took).collect()
    }

    /// The steps that most rounds took, in order, with the median time until each last came.
    pub fn steps(&self, appliance: &Appliance) -> Vec<(String, Duration)> {
        let logged = Vec::from_iter(appliance.log().lines().filter_map(step_in));
        let mut reached = BTreeMap::<&str, Vec<Duration>>::new();
        for round in &self.0 {
            let own = logged.iter().filter(|(_, at)| round.contains(at));
            let own = own.map(|(step, at)| (step, (*at - round.start).unsigned_abs()));
            for (step, after) in BTreeMap::from_iter(own) {
                reached.entry(step).or_default().push(after);
            }
        }
        reached.retain(|_, times| 2 * times.len() > self.0.len());
        let medians = (reached.into_iter()).map(|(step, times)| (step.to_owned(), median(times)));
        let mut medians = Vec::from_iter(medians);
        medians.sort_by_key(|(_, after)| *after);
        medians
    }
}

fn step_in(line: &str) -> Option<(String, OffsetDateTime)> {
    let line: Value = serde_json::from_str(line).ok()?;
    let at = OffsetDateTime::parse(line["timestamp"].as_str()?, &Rfc3339).ok()?;
    Some((line["step"].as_str()?.to_owned(), at))
}
