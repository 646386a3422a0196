//! Freezing the VMs of a node that is dead or stuck, whose sandboxes may soon start elsewhere.
//!
//! Every second the node sends its watchdog one byte: for how many seconds to leave the VMs alone.
//! When that time has passed, the watchdog stops their processes and kills the gateway.

use std::{
    io::{self, Read},
    time::Duration,
};

use bulkhead_protocol::node::Encryption;
use nix::sys::signal::Signal;
use tokio::{
    io::AsyncWriteExt,
    net::unix::pipe,
    sync::watch,
    time::{Instant, sleep},
};

use crate::{
    gateway, instance::Instance, lease::RunLease, storage::Container, system::cgroup::Cgroup,
};

const PULSE_INTERVAL: Duration = Duration::from_secs(1);
/// A node that is alive freezes its VMs itself, and needs their VMMs in order to save them.
const LEAST_SECONDS: u8 = 5;
const CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// The node's side. It returns if the watchdog is gone.
pub async fn pulse(watchdog: &mut pipe::Sender, lease: &RunLease) {
    loop {
        let left = u8::try_from(lease.left().as_secs()).unwrap_or(u8::MAX);
        if watchdog.write_u8(left.max(LEAST_SECONDS)).await.is_err() {
            return;
        }
        sleep(PULSE_INTERVAL).await;
    }
}

/// When to freeze, as the node says on standard input. The channel closes when the node is gone.
pub fn listen() -> watch::Receiver<Instant> {
    let after = |seconds: u8| Instant::now() + Duration::from_secs(seconds.into());
    let (sender, deadline) = watch::channel(after(LEAST_SECONDS));
    std::thread::spawn(move || {
        for seconds in io::stdin().lock().bytes().map_while(Result::ok) {
            sender.send_replace(after(seconds));
        }
    });
    deadline
}

/// The watchdog's side.
pub async fn enforce(
    instance: &Instance,
    encryption: Encryption,
    deadline: watch::Receiver<Instant>,
) -> ! {
    let signal_vms = |signal| {
        let containers = Container::unlocked(instance, encryption);
        for jail in containers.iter().flat_map(Container::jails) {
            jail.cgroup.signal(signal);
        }
    };
    // An earlier watchdog may have stopped them.
    let mut was_overdue = None;
    loop {
        let is_overdue = *deadline.borrow() <= Instant::now();
        if is_overdue {
            let gateway = Cgroup::of(instance).child(gateway::CGROUP);
            gateway.signal(Signal::SIGKILL);
            signal_vms(Signal::SIGSTOP);
            if was_overdue != Some(true) {
                tracing::warn!("froze the VMs in the node's stead");
            }
        } else if was_overdue != Some(false) {
            signal_vms(Signal::SIGCONT);
        }
        was_overdue = Some(is_overdue);
        sleep(CHECK_INTERVAL).await;
    }
}
