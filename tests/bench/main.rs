//! `make bench`: each figure beside its baseline or limit, from one run.
//!
//! Arguments choose benchmarks by name. The exit status is 1 if a target is missed.

#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod bare;
mod calls;
mod cpu;
mod gateway;
mod lists;
mod memory;
mod report;
mod snapshots;
mod starts;
mod steps;

use std::process::ExitCode;

use bulkhead_tests::{Appliance, Process, Sandbox, until};
use serde_json::json;

use crate::report::Report;

const ALL: [&str; 6] = ["memory", "starts", "calls", "snapshots", "gateway", "lists"];

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let names = Vec::from_iter(std::env::args().skip(1));
    let is_named = |name: &&str| names.iter().any(|chosen| chosen == name);
    let mut chosen = Vec::from_iter(ALL.into_iter().filter(is_named));
    // cargo adds `--bench`, and `placement` is run by another program.
    let is_known = |name: &str| ALL.contains(&name) || ["--bench", "placement"].contains(&name);
    if let Some(unknown) = names.iter().find(|name| !is_known(name)) {
        eprintln!("`{unknown}` is no benchmark; there are `placement` and {ALL:?}");
        return ExitCode::from(2);
    }
    if chosen.is_empty() {
        chosen.extend(ALL);
    }

    let appliance = &Appliance::stopped("data");
    appliance.set_env("BULKHEAD_LOG", steps::LOG_FILTER);
    appliance.up().await;
    set_pool(appliance, 0).await;
    let mut report = Report::begin(appliance).await;
    for name in chosen {
        match name {
            "memory" => memory::measure(appliance, &mut report).await,
            "starts" => starts::measure(appliance, &mut report).await,
            "calls" => calls::measure(appliance, &mut report).await,
            "snapshots" => snapshots::measure(appliance, &mut report).await,
            "gateway" => gateway::measure(appliance, &mut report).await,
            _ => lists::measure(&mut report).await,
        }
    }
    appliance.stop().await;
    report.finish()
}

async fn set_pool(appliance: &Appliance, size: usize) {
    appliance.set_warm_pool(size).await;
    appliance.app().create().await.delete().await;
    wait_for_vms(appliance, size).await;
}

async fn wait_for_vms(appliance: &Appliance, count: usize) {
    until("the VMs to settle", async || {
        appliance.footprint().vmms().len() == count
    })
    .await;
}

/// The appliance's only sandbox, and its VMM. It gets no snapshot unasked.
async fn lone_sandbox(appliance: &Appliance, mut new: serde_json::Value) -> (Sandbox, Process) {
    new["rolling_snapshots"] = json!(false);
    new["idle_timeout_s"] = json!(0);
    let sandbox = appliance.app().keeping_connections().create_with(new).await;
    wait_for_vms(appliance, 1).await;
    (sandbox, appliance.footprint().vmms().remove(0))
}
