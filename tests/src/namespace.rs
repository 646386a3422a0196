//! A network namespace that has no name, and so ends with the last who holds it.

use std::{ffi::OsString, fs::File, os::fd::AsRawFd, path::PathBuf, process, thread};

use nix::sched::{CloneFlags, setns, unshare};
use tokio::process::Command;

use crate::{
    Process,
    isolation::{assert_isolated, ip},
};

#[derive(Debug)]
pub struct Namespace(File);

impl Namespace {
    /// It has only loopback.
    pub fn empty() -> Self {
        assert_isolated();
        on_own_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET).unwrap();
            ip("link set lo up");
            Self(File::open("/proc/thread-self/ns/net").unwrap())
        })
    }

    pub fn of(process: &Process) -> Self {
        Self(File::open(format!("/proc/{}/ns/net", process.pid)).unwrap())
    }

    pub fn path(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", process::id(), self.0.as_raw_fd()).into()
    }

    /// Runs `work` in the namespace. A socket or a process that it makes stays there.
    pub fn within<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        on_own_thread(|| {
            setns(&self.0, CloneFlags::CLONE_NEWNET).unwrap();
            work()
        })
    }

    pub fn ip(&self, arguments: &str) -> String {
        self.within(|| ip(arguments))
    }

    /// Makes a veth pair from `inner`, which is up, to `outer` in the tests' own namespace.
    pub(crate) fn link(&self, inner: &str, outer: &str) {
        let tests = process::id();
        self.ip(&format!(
            "link add {inner} type veth peer name {outer} netns {tests}"
        ));
        self.ip(&format!("link set {inner} up"));
    }

    /// The words that run `program` there.
    pub(crate) fn running(&self, program: impl Into<OsString>) -> [OsString; 3] {
        let namespace = format!("--net={}", self.path().display());
        ["nsenter".into(), namespace.into(), program.into()]
    }

    /// A program that will run there, and is killed when its handle is dropped.
    pub fn command(&self, program: impl Into<OsString>) -> Command {
        let [nsenter, arguments @ ..] = self.running(program);
        let mut command = Command::new(nsenter);
        command.args(arguments).kill_on_drop(true);
        command
    }

    pub async fn nft(&self, rules: &str) {
        crate::Finished::of(self.command("nft").arg(rules))
            .await
            .success();
    }
}

fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join().unwrap())
}
