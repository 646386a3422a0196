//! Commands and files through the API, against the shortest way to the same guest.

use std::{
    io::{self, Write},
    net::{Shutdown, TcpListener},
    time::{Duration, Instant},
};

use bulkhead_protocol::guest::{Channel, CommandSpec, EGRESS, Frame, Reply, Request};
use bulkhead_tests::{Appliance, Namespace, Sandbox};
use serde_json::json;
use tokio::task::spawn_blocking;

use crate::{
    bare::connect,
    cpu::Cpu,
    lone_sandbox,
    report::{Report, is_in_lab, median, rounds, timed},
};

const COMMAND: &str = "true";
const RAW_PORT: u16 = 7000;

pub async fn measure(appliance: &Appliance, report: &mut Report) {
    let (sandbox, vmm) = lone_sandbox(appliance, json!({})).await;
    let namespace = Namespace::of(&vmm);
    commands(appliance, &sandbox, &namespace, report).await;
    files(appliance, &sandbox, &namespace, report).await;
    sandbox.delete().await;
}

async fn commands(
    appliance: &Appliance,
    sandbox: &Sandbox,
    namespace: &Namespace,
    report: &mut Report,
) {
    let straight = async || {
        let (spec, attach) = (CommandSpec::shell(COMMAND), true);
        let channel = Channel::open(connect(namespace).await, Request::Start { spec, attach });
        let mut channel = channel.await.unwrap();
        while !matches!(
            channel.frame().await.unwrap(),
            Frame::Message(Reply::Exited(_))
        ) {}
    };
    let (mut baseline, mut ours) = (Vec::new(), Vec::new());
    let mut cpu = Cpu::default();
    let take_turns = async {
        for _ in 0..rounds(200) {
            baseline.push(timed(straight()).await.0);
            ours.push(timed(sandbox.run(COMMAND)).await.0);
        }
    };
    cpu.during(appliance, take_turns).await;
    report.heading(&format!(
        "The command `{COMMAND}` (medians of {})",
        ours.len()
    ));
    let baseline = median(baseline);
    report.time("straight to the guest daemon", baseline);
    report.against("through the API", median(ours), baseline, 1.5);
    report.profile("one of each", &cpu, rounds(200) as f64);
}

async fn files(
    appliance: &Appliance,
    sandbox: &Sandbox,
    namespace: &Namespace,
    report: &mut Report,
) {
    let mib: u32 = if is_in_lab() { 8 } else { 64 };
    let mut content = vec![0; (mib as usize) << 20];
    fastrand::fill(&mut content);
    let content = axum::body::Bytes::from(content);
    let bypass = |chain| format!("insert rule inet bulkhead {chain} tcp dport {RAW_PORT} accept\n");
    namespace
        .nft(&(bypass("to_gateway") + &bypass("from_guest")))
        .await;
    let listener = namespace.within(|| TcpListener::bind((EGRESS.host_address, RAW_PORT)).unwrap());
    let socket = format!("/dev/tcp/{}/{RAW_PORT}", EGRESS.host_address);

    // From the guest's connecting until it has closed the connection.
    let raw = async |line: String, sent: axum::body::Bytes| {
        let listener = listener.try_clone().unwrap();
        let copy = spawn_blocking(move || {
            let (mut guest, _) = listener.accept().unwrap();
            let started = Instant::now();
            guest.write_all(&sent).unwrap();
            guest.shutdown(Shutdown::Write).unwrap();
            io::copy(&mut guest, &mut io::sink()).unwrap();
            started.elapsed()
        });
        sandbox.run(&line).await;
        copy.await.unwrap()
    };
    let mut times: [Vec<Duration>; 4] = Default::default();
    let [mut uploading, mut downloading] = <[Cpu; 2]>::default();
    for _ in 0..rounds(7) {
        times[0].push(raw(format!("cat <{socket} >file"), content.clone()).await);
        times[1].push(raw(format!("cat file >{socket}"), Default::default()).await);
        sandbox.run("rm file").await;
        let upload = timed(sandbox.upload("file", content.clone()));
        times[2].push(uploading.during(appliance, upload).await.0);
        let download = timed(sandbox.download("file"));
        times[3].push(downloading.during(appliance, download).await.0);
        sandbox.run("rm file").await;
    }
    report.heading(&format!(
        "A file of {mib} MiB (medians of {})",
        times[0].len()
    ));
    let [raw_in, raw_out, upload, download] =
        times.map(|it| f64::from(mib) / median(it).as_secs_f64());
    for (way, raw, ours, cpu) in [
        ("upload", raw_in, upload, uploading),
        ("download", raw_out, download, downloading),
    ] {
        report.figure(&format!("{way}, as a raw TCP copy"), raw, "MiB/s");
        report.figure(&format!("{way}, through the API"), ours, "MiB/s");
        report.floor("  against the baseline", ours / raw, 0.8);
        report.profile("a MiB", &cpu, f64::from(mib) * rounds(7) as f64);
    }
}
