//! `make soak`: the appliance under load, under random kills and under hostile input.

mod chaos;
mod crowd;
mod fuzz;
mod model;
mod mutate;
mod schema;

use bulkhead_tests::Appliance;

/// A panic in a task ends only that task, and an internal error is one even if no caller saw it.
fn assert_never_faulted(appliance: &Appliance) {
    let log = appliance.log();
    let is_fault = |line: &&str| line.contains("panicked") || line.contains("\"status\":500");
    let faults = Vec::from_iter(log.lines().filter(is_fault).take(10));
    assert!(faults.is_empty(), "{faults:#?}");
}
