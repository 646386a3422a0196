//! The cgroups that keep commands from starving the daemon or each other.
//!
//! ```text
//! /                the daemon, which as PID 1 is exempt from the OOM killer
//! └─ workload      memory.max, pids.max
//!    └─ <command>  pids.max, an equal share of the CPU
//! ```

use std::{
    fs::{self, File, OpenOptions},
    io::{self, Write},
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    time::Duration,
};

use bulkhead_protocol::CommandId;
use nix::libc;
use tokio::{
    io::{Interest, unix::AsyncFd},
    time::sleep,
};

use crate::{
    failure::{Context, Result, tolerate},
    kernel,
};

const ROOT: &str = "/sys/fs/cgroup";
const WORKLOAD: &str = "/sys/fs/cgroup/workload";
const MIB: u64 = 1 << 20;
/// Holds the kept output, the daemon and its sockets.
const DAEMON_BYTES: u64 = 48 * MIB;
/// Waiting for memory during a twentieth of 2 seconds is worth a closer look.
const PRESSURE_TRIGGER: &[u8] = b"some 100000 2000000\0";
/// Thrashing is this many major faults in each of several seconds, with memory all but used up.
const THRASHING_FAULTS: u64 = 20;
const THRASHING_SECONDS: usize = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Workload {
    memory_bytes: u64,
    tasks: u64,
}

impl Workload {
    pub fn create() -> Result<Self> {
        let meminfo = fs::read_to_string("/proc/meminfo").at("read", "/proc/meminfo")?;
        let available_kib = statistic(&meminfo, "MemAvailable:")
            .ok_or_else(|| io::Error::other("it has no MemAvailable"))
            .at("read", "/proc/meminfo")?;
        let workload = Self::within(available_kib * 1024);

        let directory = Path::new(WORKLOAD);
        kernel::set(
            Path::new(ROOT).join("cgroup.subtree_control"),
            "+cpu +memory +pids",
        )?;
        fs::create_dir(directory).at("make", directory)?;
        kernel::set(directory.join("memory.max"), workload.memory_bytes)?;
        kernel::set(directory.join("pids.max"), workload.tasks)?;
        kernel::set(directory.join("cgroup.subtree_control"), "+cpu +pids")?;
        tokio::spawn(async move { tolerate(workload.end_thrashing().await) });
        Ok(workload)
    }

    fn within(available_bytes: u64) -> Self {
        Self {
            memory_bytes: available_bytes - DAEMON_BYTES.min(available_bytes / 4),
            // Well below the kernel's own limits, so the daemon can always fork.
            tasks: (available_bytes / MIB * 4).min(30_000),
        }
    }

    /// No command gets every task, so another can run beside a fork bomb.
    pub fn add(self, command: CommandId) -> Result<Cgroup> {
        let cgroup = Cgroup(Path::new(WORKLOAD).join(command.as_str()));
        fs::create_dir(&cgroup.0).context("make the command's cgroup")?;
        kernel::set(cgroup.0.join("pids.max"), self.tasks / 4 * 3)?;
        Ok(cgroup)
    }

    /// Without swap, a workload just short of its limit evicts its own code and reads it back for
    /// ever. The kernel counts that as progress, so it has to be told to kill the largest process.
    async fn end_thrashing(self) -> Result<()> {
        let directory = Path::new(WORKLOAD);
        let pressure = subscribe(&directory.join("memory.pressure")).context("watch memory")?;
        loop {
            let event = pressure.ready(Interest::PRIORITY).await;
            event.context("watch memory")?.clear_ready();
            if self.keeps_thrashing().await.context("measure memory")? {
                kernel::set("/proc/sysrq-trigger", "f")?;
            }
        }
    }

    async fn keeps_thrashing(self) -> io::Result<bool> {
        let measure = || fs::read_to_string(Path::new(WORKLOAD).join("memory.stat"));
        let mut before = measure()?;
        for _ in 0..THRASHING_SECONDS {
            sleep(Duration::from_secs(1)).await;
            let after = measure()?;
            if !self.thrashed(&before, &after) {
                return Ok(false);
            }
            before = after;
        }
        Ok(true)
    }

    /// Compares two readings of `memory.stat`.
    fn thrashed(self, before: &str, after: &str) -> bool {
        let now = |name| statistic(after, name).unwrap_or_default();
        let faults =
            now("pgmajfault").saturating_sub(statistic(before, "pgmajfault").unwrap_or_default());
        let held =
            (now("anon") + now("shmem") + now("kernel")).saturating_sub(now("slab_reclaimable"));
        let spare = self.memory_bytes.saturating_sub(held);
        faults >= THRASHING_FAULTS && spare < DAEMON_BYTES.min(self.memory_bytes / 8)
    }
}

fn subscribe(pressure: &Path) -> io::Result<AsyncFd<OwnedFd>> {
    let mut file = OpenOptions::new().read(true).write(true).open(pressure)?;
    file.write_all(PRESSURE_TRIGGER)?;
    kernel::register(file.into(), Interest::PRIORITY)
}

/// Reads a value from lines of `name value`.
pub fn statistic(table: &str, name: &str) -> Option<u64> {
    table.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.next()?.parse().ok())?
    })
}

/// Everything that one command started, whatever became of its session and its parents.
#[derive(Debug)]
pub struct Cgroup(PathBuf);

impl Cgroup {
    /// A process joins by writing `0` to this file.
    pub fn entrance(&self) -> Result<File> {
        let opened = OpenOptions::new()
            .write(true)
            .open(self.0.join("cgroup.procs"));
        opened.context("open the command's cgroup")
    }

    pub fn signal(&self, signal: u8) -> Result<()> {
        if i32::from(signal) == libc::SIGKILL {
            // No fork can outrun this.
            return kernel::set(self.0.join("cgroup.kill"), 1);
        }
        let members = fs::read_to_string(self.0.join("cgroup.procs"))
            .context("list the command's processes")?;
        for pid in members.lines().filter_map(|pid| pid.parse().ok()) {
            // It may have exited since.
            let _ = kernel::kill(pid, signal);
        }
        Ok(())
    }

    /// Removes the cgroup if it is empty, and says whether it is gone.
    pub fn remove(&self) -> bool {
        fs::remove_dir(&self.0)
            .err()
            .is_none_or(|error| error.kind() == io::ErrorKind::NotFound)
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        self.remove();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_daemon_keeps_room_at_every_size() {
        assert_eq!(Workload::within(64 * MIB).memory_bytes, 48 * MIB);
        assert_eq!(Workload::within(448 * MIB).memory_bytes, 400 * MIB);
        assert_eq!(Workload::within(65_536 * MIB).tasks, 30_000);
    }

    #[test]
    fn thrashing_takes_both_faults_and_a_lack_of_memory() {
        let thrashed = |anon_mib: u64, faults: u64| {
            let after = format!(
                "anon_thp 0\nanon {}\npgmajfault {}\n",
                anon_mib * MIB,
                7000 + faults
            );
            Workload::within(448 * MIB).thrashed("pgmajfault 7000\n", &after)
        };
        assert!(thrashed(395, 500));
        assert!(!thrashed(395, 0));
        assert!(!thrashed(100, 500));
    }
}
