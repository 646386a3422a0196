//! Prints figures as they come, and remembers whether every target held.

use std::{
    fs,
    process::ExitCode,
    time::{Duration, Instant},
};

use bulkhead_tests::{Appliance, vmm};

use crate::cpu::Cpu;

#[derive(Debug, Default)]
pub struct Report {
    missed: u32,
}

impl Report {
    pub async fn begin(appliance: &Appliance) -> Self {
        let nodes = appliance.admin_json(&["node", "ls"]).await;
        let node = &nodes[0]["report"];
        println!("VMM: {}, {}", vmm(), node["platform"]["vmm_version"]);
        println!(
            "CPU: {}, {} cores",
            node["platform"]["cpu"],
            std::thread::available_parallelism().unwrap()
        );
        println!("Encryption: {}", node["encryption"]);
        if vmm() == "qemu" || is_in_lab() {
            println!("These figures are taken under emulation: compare them with each other only.");
        }
        Self::default()
    }

    pub fn heading(&self, text: &str) {
        println!("\n{text}");
    }

    pub fn figure(&self, name: &str, value: f64, unit: &str) {
        println!("  {name:<62}{value:>9.2} {unit}");
    }

    pub fn time(&self, name: &str, time: Duration) {
        self.figure(name, time.as_secs_f64() * 1000.0, "ms");
    }

    /// For each of `count` times that `what` was done.
    pub fn profile(&self, what: &str, Cpu(spent): &Cpu, count: f64) {
        let spent = spent.iter().filter(|(_, time)| !time.is_zero());
        let share = |(name, time): (&String, &Duration)| {
            format!("{name} {:.3}", time.as_secs_f64() * 1000.0 / count)
        };
        let shares = Vec::from_iter(spent.map(share)).join(", ");
        println!("    ms of CPU for {what}: {shares}");
    }

    pub fn steps(&self, steps: &[(String, Duration)]) {
        let mark = |(step, after): &(String, Duration)| {
            format!("{step} {:.1}", after.as_secs_f64() * 1000.0)
        };
        let marks = Vec::from_iter(steps.iter().map(mark)).join(", ");
        println!("    ms until each step: {marks}");
    }

    pub fn target(&mut self, name: &str, value: f64, unit: &str, at_most: f64) {
        self.judge(
            name,
            value,
            unit,
            &format!("at most {at_most}"),
            value <= at_most,
        );
    }

    pub fn floor(&mut self, name: &str, ratio: f64, at_least: f64) {
        self.judge(
            name,
            ratio,
            "×",
            &format!("at least {at_least}"),
            ratio >= at_least,
        );
    }

    /// A time, and its target as a multiple of the baseline.
    pub fn against(&mut self, name: &str, time: Duration, baseline: Duration, at_most: f64) {
        self.time(name, time);
        self.target(
            "  against the baseline",
            time.div_duration_f64(baseline),
            "×",
            at_most,
        );
    }

    fn judge(&mut self, name: &str, value: f64, unit: &str, target: &str, is_met: bool) {
        let verdict = if is_met { "met" } else { "MISSED" };
        self.missed += u32::from(!is_met);
        println!("  {name:<62}{value:>9.2} {unit:<4} {target}: {verdict}");
    }

    pub fn finish(self) -> ExitCode {
        if self.missed == 0 {
            ExitCode::SUCCESS
        } else {
            ExitCode::FAILURE
        }
    }
}

/// There everything takes several times as long, so the benchmarks do fewer rounds.
pub fn is_in_lab() -> bool {
    fs::read_to_string("/proc/cpuinfo").unwrap().contains("TCG")
}

pub fn rounds(usual: usize) -> usize {
    if is_in_lab() {
        (usual / 5).max(3)
    } else {
        usual
    }
}

pub async fn timed<T>(work: impl Future<Output = T>) -> (Duration, T) {
    let started = Instant::now();
    let result = work.await;
    (started.elapsed(), result)
}

pub fn median<T: PartialOrd>(values: impl IntoIterator<Item = T>) -> T {
    percentile(values, 50)
}

pub fn percentile<T: PartialOrd>(values: impl IntoIterator<Item = T>, percent: usize) -> T {
    let mut values = Vec::from_iter(values);
    values.sort_by(|a, b| a.partial_cmp(b).unwrap());
    values.swap_remove((values.len() * percent).div_ceil(100) - 1)
}
