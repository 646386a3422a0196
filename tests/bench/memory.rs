//! What Bulkhead's own processes take, beside PostgreSQL and the VMs.

use std::{fs, time::Duration};

use bulkhead_tests::{Appliance, Process, Sandbox};
use futures::future::join_all;
use tokio::time::sleep;

use crate::{
    report::{Report, rounds},
    wait_for_vms,
};

pub async fn measure(appliance: &Appliance, report: &mut Report) {
    let app = appliance.app();
    let idle = at_rest(appliance).await;
    let mut sandboxes = Vec::new();
    for _ in 0..rounds(20) {
        let sandbox = app.create().await;
        sandbox.run("true").await;
        sandboxes.push(sandbox);
    }
    let each = (at_rest(appliance).await - idle) / sandboxes.len() as f64;
    let daemon = sandboxes[0]
        .run("sudo awk '/VmRSS/ { print $2 / 1024 }' /proc/1/status")
        .await;
    join_all(sandboxes.iter().map(Sandbox::delete)).await;
    wait_for_vms(appliance, 0).await;

    report.heading("Memory, without PostgreSQL and the VMs");
    report.target("the idle appliance", idle, "MiB", 100.0);
    report.target(
        &format!("more for each of {} sandboxes", sandboxes.len()),
        each,
        "MiB",
        2.0,
    );
    report.target(
        "the guest daemon",
        daemon.trim().parse().unwrap(),
        "MiB",
        10.0,
    );
}

async fn at_rest(appliance: &Appliance) -> f64 {
    sleep(Duration::from_secs(3)).await;
    let processes = appliance.footprint().processes.into_iter();
    let own = processes.filter(|process| !process.is_vmm() && process.name != "postgres");
    own.map(|process| proportional_mib(&process)).sum()
}

/// The roles are one program, whose pages this counts once.
fn proportional_mib(process: &Process) -> f64 {
    let sizes = fs::read_to_string(format!("/proc/{}/smaps_rollup", process.pid));
    let sizes = sizes.unwrap_or_default();
    let kib = sizes
        .split_whitespace()
        .skip_while(|word| *word != "Pss:")
        .nth(1);
    kib.map_or(0.0, |kib| kib.parse::<f64>().unwrap() / 1024.0)
}
