//! Which processes a piece of work costs how much CPU time.

use std::{collections::BTreeMap, fs, time::Duration};

use bulkhead_tests::{Appliance, Process};

/// The unit of `/proc/PID/stat`.
const TICK: Duration = Duration::from_millis(10);

/// By the name of a role or a program.
#[derive(Debug, Default)]
pub struct Cpu(pub BTreeMap<String, Duration>);

impl Cpu {
    /// Adds what is spent while `work` runs.
    pub async fn during<T>(&mut self, appliance: &Appliance, work: impl Future<Output = T>) -> T {
        let mut processes = appliance.footprint().processes;
        processes.push(Process {
            pid: std::process::id().cast_signed(),
            name: "the benchmark itself".into(),
        });
        let before = Vec::from_iter(processes.iter().map(spent));
        let result = work.await;
        for (process, before) in processes.iter().zip(before) {
            if let Some((before, after)) = before.zip(spent(process)) {
                *self.0.entry(role(process)).or_default() += after - before;
            }
        }
        result
    }
}

fn spent(process: &Process) -> Option<Duration> {
    let stat = fs::read_to_string(format!("/proc/{}/stat", process.pid)).ok()?;
    let user_and_system = stat.rsplit(')').next()?.split_whitespace().skip(11).take(2);
    let ticks = user_and_system.map(|ticks| ticks.parse::<u32>().unwrap());
    Some(TICK * ticks.sum::<u32>())
}

fn role(process: &Process) -> String {
    let line = fs::read_to_string(format!("/proc/{}/cmdline", process.pid)).unwrap_or_default();
    let subcommand = line.split('\0').nth(1);
    let subcommand = subcommand.filter(|_| process.name == "bulkhead");
    subcommand.unwrap_or(&process.name).into()
}
