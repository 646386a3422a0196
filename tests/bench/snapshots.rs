//! What a snapshot costs should follow what changed, not the size of the VM.

use std::time::Duration;

use bulkhead_tests::{App, Appliance, Finished, scratch_dir, vmm};
use serde_json::{Value, json};
use tokio::{process::Command, time::sleep};

use crate::{
    bare::{Bare, Files},
    lone_sandbox,
    report::{Report, is_in_lab, median, timed},
};

const ROUNDS: usize = 3;
const WRITTEN_MIB: u32 = 32;
/// As long as between two rolling snapshots.
const IDLE: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy)]
struct Cost {
    stored_mib: f64,
    read_mib: f64,
    frozen_ms: f64,
}

pub async fn measure(appliance: &Appliance, report: &mut Report) {
    if vmm() == "firecracker" {
        against_a_full_snapshot(appliance, report).await;
    }
    // The lab VM has no restic, and the store is the same on both VMMs.
    if !is_in_lab() {
        against_restic(appliance, report).await;
    }
    by_size(appliance, report).await;
}

async fn against_a_full_snapshot(appliance: &Appliance, report: &mut Report) {
    let (sandbox, vmm) = lone_sandbox(appliance, json!({})).await;
    let mut snapshot = sandbox.snapshot().await;
    let mut frozen_ms = Vec::new();
    for _ in 0..ROUNDS {
        sandbox
            .run("head -c 16M /dev/urandom >/dev/shm/random")
            .await;
        snapshot = sandbox.snapshot().await;
        frozen_ms.push(cost(&snapshot).frozen_ms);
    }
    let mut bare = Bare::like(&vmm).prepare(&Files::of(appliance, &snapshot["id"]));
    bare.restore().await;
    let (full, ()) = timed(bare.take_full_snapshot()).await;
    drop(bare);
    sandbox.delete().await;

    report.heading("Time frozen for a snapshot, with 16 of 512 MiB changed");
    report.time("a bare full snapshot", full);
    let frozen = Duration::from_secs_f64(median(frozen_ms) / 1000.0);
    report.against(
        &format!("Bulkhead (median of {ROUNDS})"),
        frozen,
        full,
        0.15,
    );
}

async fn against_restic(appliance: &Appliance, report: &mut Report) {
    let (sandbox, _) = lone_sandbox(appliance, json!({})).await;
    let repository = scratch_dir();
    let restic = || {
        let mut restic = Command::new("restic");
        restic.arg("--no-cache").arg("--repo").arg(&repository);
        restic.env("RESTIC_PASSWORD", "bench");
        restic
    };
    let repository_mib = async || {
        let size = Finished::of(Command::new("du").arg("-sb").arg(&repository))
            .await
            .success();
        size.split('\t').next().unwrap().parse::<f64>().unwrap() / f64::from(1 << 20)
    };
    let back_up = async |snapshot: &Value| {
        let mut backup = restic();
        backup
            .args(["backup", "."])
            .current_dir(Files::of(appliance, &snapshot["id"]).0);
        let before = repository_mib().await;
        let (time, finished) = timed(Finished::of(&mut backup)).await;
        finished.success();
        (time, repository_mib().await - before)
    };
    Finished::of(restic().arg("init")).await.success();
    back_up(&sandbox.snapshot().await).await;
    (sandbox.run(&format!("head -c {WRITTEN_MIB}M /dev/urandom >random"))).await;
    let (ours, second) = timed(sandbox.snapshot()).await;
    let (theirs, their_mib) = back_up(&second).await;
    sandbox.delete().await;

    report.heading(&format!(
        "A second snapshot, after writing {WRITTEN_MIB} MiB"
    ));
    report.time("`restic backup` of its files", theirs);
    report.time("Bulkhead, with the capture", ours);
    report.floor("  faster", theirs.div_duration_f64(ours), 5.0);
    report.figure("stored by restic", their_mib, "MiB");
    report.target(
        "stored by Bulkhead, against that",
        cost(&second).stored_mib / their_mib,
        "×",
        1.0,
    );
}

async fn by_size(appliance: &Appliance, report: &mut Report) {
    let app = appliance.app();

    let (idle, small) = costs(&app, 1).await;
    report.heading("Snapshots of a sandbox with 512 MiB of memory and a 4 GiB disk");
    report.target(
        &format!("stored after {} s idle", IDLE.as_secs()),
        idle.stored_mib,
        "MiB",
        2.0,
    );
    print(report, small);
    report.target(
        "stored, against what was written",
        small.stored_mib / f64::from(WRITTEN_MIB),
        "×",
        2.5,
    );

    // QEMU has no dirty-page record, so its captures do scan the whole memory's page table.
    if vmm() == "firecracker" {
        let (_, large) = costs(&app, 8).await;
        report.heading("The same with 8 times the memory and disk");
        print(report, large);
        report.target(
            "frozen, against the small one",
            large.frozen_ms / small.frozen_ms,
            "×",
            2.0,
        );
        report.target(
            "read, against the small one",
            large.read_mib / small.read_mib,
            "×",
            2.0,
        );
    }
}

/// Of an idle sandbox's snapshot, and the medians of those that follow a write.
async fn costs(app: &App, scale: u32) -> (Cost, Cost) {
    let size =
        json!({ "memory_mib": 512 * scale, "disk_mib": 4096 * scale, "rolling_snapshots": false });
    let sandbox = app.create_with(size).await;
    sandbox.run("true").await;
    sandbox.snapshot().await;
    sleep(if scale == 1 { IDLE } else { Duration::ZERO }).await;
    let idle = cost(&sandbox.snapshot().await);

    let mut busy = Vec::new();
    for round in 0..ROUNDS {
        sandbox
            .run(&format!(
                "head -c {WRITTEN_MIB}M /dev/urandom > random{round}"
            ))
            .await;
        busy.push(cost(&sandbox.snapshot().await));
    }
    sandbox.delete().await;
    let of = |pick: fn(&Cost) -> f64| median(busy.iter().map(pick));
    let busy = Cost {
        stored_mib: of(|cost| cost.stored_mib),
        read_mib: of(|cost| cost.read_mib),
        frozen_ms: of(|cost| cost.frozen_ms),
    };
    (idle, busy)
}

fn cost(snapshot: &Value) -> Cost {
    let number = |field: &str| snapshot[field].as_f64().unwrap();
    let mib = |field| number(field) / f64::from(1 << 20);
    Cost {
        stored_mib: mib("stored_bytes"),
        read_mib: mib("read_bytes"),
        frozen_ms: number("frozen_ms"),
    }
}

fn print(report: &Report, cost: Cost) {
    let after = format!("after writing {WRITTEN_MIB} MiB of random data (median of {ROUNDS})");
    report.figure(&format!("stored {after}"), cost.stored_mib, "MiB");
    report.figure("read", cost.read_mib, "MiB");
    report.figure("frozen", cost.frozen_ms, "ms");
}
