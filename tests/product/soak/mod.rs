//! `make soak`: the appliance under load, under random kills and under hostile input.

mod chaos;
mod crowd;
mod fuzz;
mod model;
mod mutate;
mod schema;

use bulkhead_tests::Appliance;

/// It ends only its task, so no caller need notice.
const PANIC: &str = "panicked";
const INTERNAL_ERROR: &str = "\"status\":500";

fn assert_never_faulted(appliance: &Appliance) {
    assert_never_logged(appliance, &[PANIC, INTERNAL_ERROR]);
}

fn assert_never_logged(appliance: &Appliance, faults: &[&str]) {
    let log = appliance.log();
    let is_fault = |line: &&str| faults.iter().any(|fault| line.contains(fault));
    let faults = Vec::from_iter(log.lines().filter(is_fault).take(10));
    assert!(faults.is_empty(), "{faults:#?}");
}
