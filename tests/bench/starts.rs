//! Create, resume and fork, against the bare VMM. The two take turns, so that both meet the same noise.

use std::time::Duration;

use bulkhead_tests::{Appliance, Sandbox};
use futures::future::join_all;
use serde_json::json;
use tokio::time::sleep;

use crate::{
    bare::{Bare, BareVm, Files},
    lone_sandbox,
    report::{Report, median, percentile, rounds, timed},
    set_pool,
    steps::Rounds,
    wait_for_vms,
};

const POOL: usize = 10;
const FORKS: u32 = 10;
/// Lets the work that follows a start or a delete end before the next is timed.
const REST: Duration = Duration::from_millis(700);

pub async fn measure(appliance: &Appliance, report: &mut Report) {
    let (sandbox, vmm) = lone_sandbox(appliance, json!({})).await;
    let (bare, boot) = (Bare::like(&vmm), Files::behind(appliance));
    resume(appliance, &bare, &sandbox, report).await;
    fork(appliance, &bare, &sandbox, report).await;
    sandbox.delete().await;
    create_cold(appliance, &bare, &boot, report).await;
    create_warm(appliance, &bare, &boot, report).await;
}

async fn restore(bare: &Bare, files: &Files) -> Duration {
    let mut vm = bare.prepare(files);
    sleep(REST).await;
    timed(vm.restore()).await.0
}

async fn create_cold(appliance: &Appliance, bare: &Bare, boot: &Files, report: &mut Report) {
    let app = appliance.app().keeping_connections();
    let (mut baseline, mut ours, mut results) = (Vec::new(), Rounds::default(), Vec::new());
    for _ in 0..rounds(15) {
        baseline.push(restore(bare, boot).await);
        sleep(REST).await;
        let (time, sandbox) = ours.time(app.create()).await;
        results.push(time + timed(sandbox.run("echo hello")).await.0);
        sandbox.delete().await;
    }
    compare(
        appliance,
        report,
        "Create without a pool",
        baseline,
        ours,
        1.2,
    );
    report.time("Bulkhead, to the result of `echo hello`", median(results));
}

async fn create_warm(appliance: &Appliance, bare: &Bare, boot: &Files, report: &mut Report) {
    let app = appliance.app().keeping_connections();
    let (mut baseline, mut ours, mut results) = (Vec::new(), Rounds::default(), Vec::new());
    set_pool(appliance, POOL).await;
    for _ in 0..rounds(10) {
        // The last VM of the pool has yet to rehearse.
        sleep(baseline.last().map_or(5 * REST, |last| 3 * *last)).await;
        baseline.push(restore(bare, boot).await);
        sleep(REST).await;
        let mut created = Vec::new();
        for index in 0..POOL {
            let (time, sandbox) = ours.time(app.create()).await;
            if index == 0 {
                results.push(time + timed(sandbox.run("echo hello")).await.0);
            }
            created.push(sandbox);
        }
        join_all(created.iter().map(Sandbox::delete)).await;
        wait_for_vms(appliance, POOL).await;
    }
    set_pool(appliance, 0).await;

    let (slowest, bare) = (percentile(ours.times(), 99), median(baseline.clone()));
    compare(
        appliance,
        report,
        "Create from the warm pool",
        baseline,
        ours,
        0.2,
    );
    report.against("Bulkhead, 99th percentile", slowest, bare, 0.5);
    report.time("Bulkhead, to the result of `echo hello`", median(results));
}

async fn resume(appliance: &Appliance, bare: &Bare, sandbox: &Sandbox, report: &mut Report) {
    let (mut baseline, mut ours) = (Vec::new(), Rounds::default());
    for _ in 0..rounds(9) {
        let files = Files::of(appliance, &sandbox.suspend().await["last_snapshot"]);
        files.evict();
        baseline.push(restore(bare, &files).await);
        files.evict();
        sleep(REST).await;
        ours.time(sandbox.resume()).await;
    }
    compare(
        appliance,
        report,
        "Resume, with its memory in no page cache",
        baseline,
        ours,
        1.2,
    );
}

async fn fork(appliance: &Appliance, bare: &Bare, parent: &Sandbox, report: &mut Report) {
    let (mut baseline, mut ours) = (Vec::new(), Rounds::default());
    for _ in 0..3 {
        sleep(REST).await;
        let (_, forks) = ours.time(parent.fork(FORKS)).await;
        let files = Files::of(appliance, &parent.describe().await["last_snapshot"]);
        join_all(forks.iter().map(Sandbox::delete)).await;
        wait_for_vms(appliance, 1).await;

        let mut vms = Vec::from_iter(forks.iter().map(|_| bare.prepare(&files)));
        files.evict();
        sleep(REST).await;
        baseline.push(timed(join_all(vms.iter_mut().map(BareVm::restore))).await.0);
    }
    compare(
        appliance,
        report,
        &format!("Fork into {FORKS}, with the snapshot"),
        baseline,
        ours,
        1.5,
    );
}

fn compare(
    appliance: &Appliance,
    report: &mut Report,
    work: &str,
    bare: Vec<Duration>,
    ours: Rounds,
    at_most: f64,
) {
    report.heading(&format!("{work} (medians; {} rounds)", ours.times().len()));
    let bare = median(bare);
    report.time("bare VMM, to the guest's first answer", bare);
    report.against("Bulkhead", median(ours.times()), bare, at_most);
    report.steps(&ours.steps(appliance));
}
