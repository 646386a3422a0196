//! Machines on one switch. Each is a network namespace with no name and no route out.

use std::{
    ffi::OsString,
    fs::File,
    net::Ipv4Addr,
    os::fd::AsRawFd,
    path::PathBuf,
    process,
    sync::atomic::{AtomicU8, Ordering},
    thread,
};

use nix::sched::{CloneFlags, setns, unshare};
use tokio::process::Command;

use crate::{
    Finished,
    isolation::{assert_isolated, ip},
};

/// A bridge in the tests' own namespace, which has the first address on it.
#[derive(Debug)]
pub struct Switch {
    number: u8,
    hosts: AtomicU8,
}

#[derive(Debug)]
pub struct Machine {
    pub address: Ipv4Addr,
    namespace: File,
}

impl Switch {
    pub(super) fn new() -> Self {
        static COUNT: AtomicU8 = AtomicU8::new(0);
        assert_isolated();
        let number = COUNT.fetch_add(1, Ordering::Relaxed);
        ip(&format!("link add name switch{number} up type bridge"));
        ip(&format!(
            "address add 10.200.{number}.1/24 dev switch{number}"
        ));
        let hosts = AtomicU8::new(2);
        Self { number, hosts }
    }

    pub fn plug_in(&self) -> Machine {
        let (number, host) = (self.number, self.hosts.fetch_add(1, Ordering::Relaxed));
        let (address, port) = (
            Ipv4Addr::new(10, 200, number, host),
            format!("port{number}-{host}"),
        );
        let build = || {
            unshare(CloneFlags::CLONE_NEWNET).unwrap();
            let tests = process::id();
            ip(&format!(
                "link add eth0 type veth peer name {port} netns {tests}"
            ));
            ip(&format!("address add {address}/24 dev eth0"));
            ip("link set lo up");
            ip("link set eth0 up");
            File::open("/proc/thread-self/ns/net").unwrap()
        };
        let namespace = thread::scope(|scope| scope.spawn(build).join().unwrap());
        ip(&format!("link set {port} master switch{number} up"));
        Machine { address, namespace }
    }
}

impl Machine {
    pub fn namespace(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", process::id(), self.namespace.as_raw_fd()).into()
    }

    /// Runs `work` on the machine. A socket that it makes stays there.
    pub fn within<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let enter = || {
            setns(&self.namespace, CloneFlags::CLONE_NEWNET).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(enter).join().unwrap())
    }

    /// The words that run `program` there.
    pub(super) fn running(&self, program: impl Into<OsString>) -> [OsString; 3] {
        let namespace = format!("--net={}", self.namespace().display());
        ["nsenter".into(), namespace.into(), program.into()]
    }

    /// It is killed when its handle is dropped.
    pub(super) fn command(&self, program: &str) -> Command {
        let [nsenter, arguments @ ..] = self.running(program);
        let mut command = Command::new(nsenter);
        command.args(arguments).kill_on_drop(true);
        command
    }

    /// Silently drops every packet to or from these addresses, until [`Self::reconnect`].
    pub async fn cut_off_from(&self, others: &[Ipv4Addr]) {
        let others = Vec::from_iter(others.iter().map(ToString::to_string)).join(", ");
        self.filter(&format!(
            "table ip cut {{
                 chain in {{ type filter hook input priority 0; ip saddr {{ {others} }} drop; }};
                 chain out {{ type filter hook output priority 0; ip daddr {{ {others} }} drop; }};
             }}"
        ))
        .await;
    }

    pub async fn reconnect(&self) {
        self.filter("delete table ip cut").await;
    }

    async fn filter(&self, rules: &str) {
        Finished::of(self.command("nft").arg(rules)).await.success();
    }
}
