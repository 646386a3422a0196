//! One cgroup for each VMM and each storage daemon.
//!
//! Besides setting limits, the cgroups are the node's record of its processes. A child joins its
//! own before it executes, so however a node dies, the next one finds everything that it started.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    path::{Path, PathBuf},
    time::Duration,
};

use nix::{sys::signal::Signal, unistd::Pid};

use super::{files, process::Process, retry};
use crate::{
    error::{Context, Result},
    host,
    instance::Instance,
};

const ROOT: &str = "/sys/fs/cgroup";
const CONTROLLERS: [&str; 3] = ["memory", "cpu", "pids"];
const CPU_PERIOD_MICROS: u64 = 100_000;

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub memory_bytes: u64,
    pub cpus: u64,
    pub tasks: u64,
}

#[derive(Debug, Clone)]
pub struct Cgroup {
    /// Version 2 has one hierarchy; version 1 has one for each controller.
    unified: bool,
    path: PathBuf,
}

impl Cgroup {
    /// The parent of a node's cgroups.
    pub fn of(instance: &Instance) -> Self {
        Self {
            unified: Path::new(ROOT).join("cgroup.controllers").exists(),
            path: instance.name.clone().into(),
        }
    }

    pub fn child(&self, name: &str) -> Self {
        Self {
            unified: self.unified,
            path: self.path.join(name),
        }
    }

    pub fn child_names(&self) -> BTreeSet<String> {
        let entries = self.dirs().flat_map(|dir| host::list(&dir));
        entries
            .filter(|path| path.is_dir())
            .filter_map(|path| files::parse_name(&path))
            .collect()
    }

    pub fn create(&self) -> Result<()> {
        if self.unified {
            let control = self.dir("").with_file_name("cgroup.subtree_control");
            fs::write(&control, "+memory +cpu +pids").on("enable controllers in", &control)?;
        }
        self.dirs().try_for_each(|dir| files::ensure_dir(&dir))
    }

    /// Also keeps the processes' memory out of swap, which is not encrypted under a tenant's key.
    pub fn limit(&self, limits: Limits) -> Result<()> {
        let quota = limits.cpus * CPU_PERIOD_MICROS;
        if self.unified {
            self.set("memory", "max", limits.memory_bytes)?;
            self.set("cpu", "max", format!("{quota} {CPU_PERIOD_MICROS}"))?;
            // A kernel without swap has no such file.
            if self.dir("memory").join("memory.swap.max").exists() {
                self.set("memory", "swap.max", 0)?;
            }
        } else {
            self.set("memory", "limit_in_bytes", limits.memory_bytes)?;
            self.set("memory", "swappiness", 0)?;
            self.set("cpu", "cfs_period_us", CPU_PERIOD_MICROS)?;
            self.set("cpu", "cfs_quota_us", quota)?;
        }
        self.set("pids", "max", limits.tasks)
    }

    /// The files to which a process with one thread writes `0` in order to join.
    pub fn entrances(&self) -> Result<Vec<File>> {
        // Version 1 moves a single thread without taking the lock that stops every fork.
        let name = if self.unified {
            "cgroup.procs"
        } else {
            "tasks"
        };
        let paths = self.dirs().map(|dir| dir.join(name));
        paths
            .map(|path| File::options().write(true).open(&path).on("open", &path))
            .collect()
    }

    pub fn is_populated(&self) -> bool {
        !self.pids().is_empty()
    }

    /// The process in this cgroup, if it is alive.
    pub fn process(&self) -> Option<Process> {
        self.processes().into_iter().next()
    }

    pub fn signal(&self, signal: Signal) {
        for process in self.processes() {
            if let Err(error) = process.signal(signal) {
                tracing::error!(%signal, error = error.for_log(), "cannot signal a process");
            }
        }
    }

    /// Kills what runs in the cgroup and removes it.
    pub async fn destroy(&self) -> Result<()> {
        for process in self.processes() {
            process.kill().await?;
        }
        // The kernel lets go of an exited process's last threads a moment later.
        retry(Duration::from_secs(30), || {
            self.dirs()
                .try_for_each(|dir| files::remove_empty_dir(&dir))
        })
        .await
    }

    fn processes(&self) -> Vec<Process> {
        let opened: Vec<_> = self
            .pids()
            .into_iter()
            .filter_map(|pid| Process::open(pid).ok())
            .collect();
        // A number may have gone to a stranger before it was opened.
        let members = self.pids();
        opened
            .into_iter()
            .filter(|process| members.contains(&process.pid()))
            .collect()
    }

    fn pids(&self) -> BTreeSet<Pid> {
        let lists: String = self
            .dirs()
            .filter_map(|dir| fs::read_to_string(dir.join("cgroup.procs")).ok())
            .collect();
        lists
            .lines()
            .filter_map(|line| line.parse().ok())
            .map(Pid::from_raw)
            .collect()
    }

    fn set(&self, controller: &str, setting: &str, value: impl ToString) -> Result<()> {
        let path = self.dir(controller).join(format!("{controller}.{setting}"));
        fs::write(&path, value.to_string()).on("set", &path)
    }

    fn dir(&self, controller: &str) -> PathBuf {
        Path::new(ROOT)
            .join(if self.unified { "" } else { controller })
            .join(&self.path)
    }

    fn dirs(&self) -> impl Iterator<Item = PathBuf> {
        let hierarchies = if self.unified { 1 } else { CONTROLLERS.len() };
        CONTROLLERS
            .into_iter()
            .take(hierarchies)
            .map(|controller| self.dir(controller))
    }
}
