//! Samples of CPU, memory and disk use.
//!
//! Sampling begins when it is first asked for and stops an hour after the last time, since it
//! would otherwise wake every idle guest and add to each of its snapshots.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    fs,
    rc::{Rc, Weak},
    time::{Duration, UNIX_EPOCH},
};

use bulkhead_protocol::guest::Usage;
use nix::sys::statvfs::statvfs;
use tokio::{task::spawn_local, time::sleep};

use crate::{
    failure::{Context, Result, tolerate},
    workload::statistic,
};

const INTERVAL: Duration = Duration::from_secs(5);
const FIRST_INTERVAL: Duration = Duration::from_millis(200);

/// Sampling ends when this is dropped.
#[derive(Debug, Default)]
pub struct History {
    samples: RefCell<VecDeque<Usage>>,
    /// How many more samples to take unasked. Zero while none are being taken.
    wanted: Cell<usize>,
}

/// The ticks that the vCPUs have spent so far.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Ticks {
    busy: u64,
    all: u64,
}

impl History {
    /// Oldest first.
    pub async fn samples(self: Rc<Self>) -> Result<Vec<Usage>> {
        if self.wanted.get() == 0 {
            let mut ticks = Ticks::now()?;
            sleep(FIRST_INTERVAL).await;
            self.sample(&mut ticks)?;
            if self.wanted.get() == 0 {
                spawn_local(keep_sampling(Rc::downgrade(&self), ticks));
            }
        }
        self.wanted.set(Usage::MAX_SAMPLES);
        Ok(self.samples.borrow().iter().copied().collect())
    }

    fn sample(&self, ticks: &mut Ticks) -> Result<()> {
        let before = std::mem::replace(ticks, Ticks::now()?);
        let meminfo = fs::read_to_string("/proc/meminfo").at("read", "/proc/meminfo")?;
        let memory = |name| statistic(&meminfo, name).unwrap_or_default() * 1024;
        let disk = statvfs("/").at("measure", "/")?;
        let mut samples = self.samples.borrow_mut();
        if samples.len() == Usage::MAX_SAMPLES {
            samples.pop_front();
        }
        let now = UNIX_EPOCH.elapsed().unwrap_or_default();
        samples.push_back(Usage {
            unix_seconds: now.as_secs().cast_signed(),
            cpu_permille: ticks.busy_permille_since(before),
            memory_bytes: memory("MemTotal:"),
            memory_used_bytes: memory("MemTotal:").saturating_sub(memory("MemAvailable:")),
            memory_cached_bytes: memory("Cached:"),
            disk_bytes: disk.blocks() * disk.fragment_size(),
            disk_used_bytes: (disk.blocks() - disk.blocks_free()) * disk.fragment_size(),
        });
        Ok(())
    }
}

async fn keep_sampling(history: Weak<History>, mut ticks: Ticks) {
    loop {
        sleep(INTERVAL).await;
        let Some(history) = history.upgrade() else {
            return;
        };
        tolerate(history.sample(&mut ticks));
        history.wanted.update(|wanted| wanted.saturating_sub(1));
        if history.wanted.get() == 0 {
            return;
        }
    }
}

impl Ticks {
    fn now() -> Result<Self> {
        let stat = fs::read_to_string("/proc/stat").at("read", "/proc/stat")?;
        Ok(Self::parse(&stat))
    }

    /// The first line has user, nice, system, idle, iowait, irq, softirq and steal.
    fn parse(stat: &str) -> Self {
        let words = stat.split_whitespace().skip(1).take(8);
        let ticks: Vec<u64> = words.map_while(|word| word.parse().ok()).collect();
        let (all, idle): (u64, u64) = (ticks.iter().sum(), ticks.iter().skip(3).take(2).sum());
        let busy = all - idle;
        Self { busy, all }
    }

    fn busy_permille_since(self, before: Self) -> u64 {
        let all = self.all.saturating_sub(before.all).max(1);
        (self.busy.saturating_sub(before.busy) * 1000 / all).min(1000)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waiting_for_the_disk_is_not_use() {
        let before = Ticks::parse("cpu  10 0 10 100 5 0 0 0 0 0\ncpu0 10 0");
        let after = Ticks::parse("cpu  30 0 15 150 30 0 0 0 7 0\ncpu0 30 0");
        assert_eq!(after.busy_permille_since(before), 250);
        assert_eq!(before.busy_permille_since(before), 0);
    }
}
