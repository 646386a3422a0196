//! What an appliance holds on the host, found without its help.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use xxhash_rust::xxh3::xxh3_64;

/// A process of an appliance.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Process {
    pub pid: i32,
    /// The kernel's name for it, cut to 15 bytes: `qemu-system-x86`, `firecracker`, `postgres`.
    pub name: String,
}

impl Process {
    pub(crate) fn with_id(pid: i32) -> Option<Self> {
        let name = fs::read_to_string(format!("/proc/{pid}/comm")).ok()?;
        Some(Self {
            pid,
            name: name.trim_end().into(),
        })
    }

    /// A field of `/proc/PID/status`, such as `State`, `Uid` or `VmHWM`.
    pub fn status(&self, field: &str) -> Option<String> {
        self.line("status", &format!("{field}:"))
    }

    pub fn is_alive(&self) -> bool {
        self.status("State")
            .is_some_and(|state| !state.starts_with(['Z', 'X']))
    }

    pub fn is_stopped(&self) -> bool {
        (self.status("State")).is_some_and(|state| state.starts_with('T'))
    }

    pub fn is_vmm(&self) -> bool {
        ["qemu-system", "firecracker"]
            .iter()
            .any(|vmm| self.name.starts_with(vmm))
    }

    pub fn is_storage_daemon(&self) -> bool {
        self.name.starts_with("qemu-storage")
    }

    /// A field of its status that is a size, such as `VmRSS`.
    pub fn mib(&self, field: &str) -> f64 {
        let size = self.status(field).unwrap();
        size.trim_end_matches(" kB").parse::<f64>().unwrap() / 1024.0
    }

    pub fn descriptors(&self) -> usize {
        entries(format!("/proc/{}/fd", self.pid)).count()
    }

    /// Does nothing if the process has gone.
    pub fn signal(&self, signal: Signal) {
        let _ = kill(Pid::from_raw(self.pid), signal);
    }

    fn tag(&self) -> Option<u64> {
        self.line("limits", "Max file locks")?
            .split_whitespace()
            .next()?
            .parse()
            .ok()
    }

    fn line(&self, file: &str, label: &str) -> Option<String> {
        let text = fs::read_to_string(format!("/proc/{}/{file}", self.pid)).ok()?;
        text.lines()
            .find_map(|line| Some(line.strip_prefix(label)?.trim().into()))
    }

    /// The network namespaces that it is in or holds open.
    fn namespaces(&self) -> impl Iterator<Item = PathBuf> + use<> {
        entries(format!("/proc/{}/fd", self.pid))
            .chain([format!("/proc/{}/ns/net", self.pid).into()])
            .filter_map(|link| fs::read_link(link).ok())
            .filter(|target| target.to_string_lossy().starts_with("net:["))
    }
}

/// Everything of an appliance that is not a file. A stopped one has the default: nothing.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    pub processes: Vec<Process>,
    pub mounts: Vec<PathBuf>,
    /// By their backing files. A dm-crypt device always has one.
    pub loop_devices: Vec<PathBuf>,
    /// Network namespaces, other than the tests' own.
    pub namespaces: BTreeSet<PathBuf>,
    /// Children before their parent.
    pub cgroups: Vec<PathBuf>,
}

impl Footprint {
    /// `tag` is the appliance's limit on file locks. The kernel ignores that limit, but hands it
    /// down through every fork, jail and change of user, so it marks even an orphaned VMM.
    pub(crate) fn of(dir: &Path, tag: u64) -> Self {
        let processes: Vec<_> = entries("/proc")
            .filter_map(|entry| Process::with_id(entry.file_name()?.to_str()?.parse().ok()?))
            .filter(|process| process.tag() == Some(tag) && process.is_alive())
            .collect();
        let mut namespaces: BTreeSet<_> = processes.iter().flat_map(Process::namespaces).collect();
        namespaces.remove(&fs::read_link("/proc/self/ns/net").unwrap());
        let (run_dir, name) = (run_dir(dir), instance_name(dir));
        let is_own = |path: &PathBuf| path.starts_with(dir) || path.starts_with(&run_dir);
        let cgroups = ["", "cpu", "memory", "pids"]
            .map(|hierarchy| Path::new("/sys/fs/cgroup").join(hierarchy).join(&name))
            .into_iter()
            .flat_map(|parent| entries(parent.clone()).chain([parent]))
            .filter(|path| path.is_dir())
            .collect();
        let mounts = fs::read_to_string("/proc/self/mounts")
            .unwrap()
            .lines()
            .filter_map(|line| Some(PathBuf::from(line.split(' ').nth(1)?.replace("\\040", " "))))
            .filter(is_own)
            .collect();
        let loop_devices = entries("/sys/block")
            .filter_map(|device| fs::read_to_string(device.join("loop/backing_file")).ok())
            .map(|file| PathBuf::from(file.trim_end()))
            .filter(is_own)
            .collect();
        Self {
            processes,
            mounts,
            loop_devices,
            namespaces,
            cgroups,
        }
    }

    pub fn vmms(&self) -> Vec<Process> {
        self.processes
            .iter()
            .filter(|process| process.is_vmm())
            .cloned()
            .collect()
    }
}

/// What the node of the appliance in `dir` names its cgroup and its mounts after.
fn instance_name(dir: &Path) -> String {
    let node_dir = dir.canonicalize().unwrap_or_default().join("node");
    format!(
        "bulkhead-{:016x}",
        xxh3_64(node_dir.as_os_str().as_encoded_bytes())
    )
}

/// Where that node mounts its containers.
pub(crate) fn run_dir(dir: &Path) -> PathBuf {
    Path::new("/run").join(instance_name(dir))
}

pub(crate) fn entries(dir: impl Into<PathBuf>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(dir.into())
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
}
