//! A small process that outlives the node, and enforces its leases when the node does not. It
//! freezes the VMs when the run lease ends, and locks a container when its key lease ends. It saves
//! nothing: the sandboxes in that container fall back to their last snapshots.

use std::{
    ffi::OsString,
    fs::File,
    io,
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, Stdio},
    time::Duration,
};

use bulkhead_protocol::node::Encryption;
use tokio::{net::unix::pipe, time::sleep};

use crate::{
    error::{Context, Result},
    fence, host,
    instance::Instance,
    lease::RunLease,
    storage::{Container, SAVE_PATIENCE},
    system::{blocking, cgroup::Cgroup, process::Process},
};

const CGROUP: &str = "watchdog";
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A node that is alive gets this long to save and lock by itself, in case it is not hung.
const NODE_PATIENCE: Duration = SAVE_PATIENCE.saturating_add(Duration::from_secs(10));

/// Runs until the node in `dir` is gone and nothing is left unlocked. The node holds the other
/// end of standard input.
pub async fn watchdog(dir: &Path) -> Result<()> {
    let instance = Instance::at(dir)?;
    let encryption = host::encryption();
    let deadline = fence::listen();
    let node_is_gone = || deadline.has_changed().is_err();
    tokio::select! {
        done = keep_locking(&instance, encryption, node_is_gone) => done,
        never = fence::enforce(&instance, encryption, deadline.clone()) => never,
    }
}

async fn keep_locking(
    instance: &Instance,
    encryption: Encryption,
    node_is_gone: impl Fn() -> bool,
) -> Result<()> {
    loop {
        let node_is_gone = node_is_gone();
        let containers = Container::unlocked(instance, encryption);
        if node_is_gone && containers.is_empty() {
            return Ok(());
        }
        let patience = if node_is_gone {
            Duration::ZERO
        } else {
            NODE_PATIENCE
        };
        let overdue = containers
            .iter()
            .filter(|container| container.lease.overdue().is_some_and(|by| by >= patience));
        futures::future::join_all(overdue.map(async |container| match container.close().await {
            Ok(()) => tracing::warn!(container = %container.id, "locked a container in the node's stead"),
            Err(error) => tracing::error!(container = %container.id, error = error.for_log(), "cannot lock a container"),
        }))
        .await;
        sleep(CHECK_INTERVAL).await;
    }
}

/// Ends an earlier node's watchdog, which would go on freezing the VMs to be adopted.
pub async fn dismiss(node_cgroup: &Cgroup) -> Result<()> {
    node_cgroup.child(CGROUP).destroy().await
}

/// Keeps a watchdog running: this program, with `arguments`. Returns only if one cannot start.
pub async fn keep_running(
    instance: &Instance,
    arguments: &[OsString],
    lease: &RunLease,
) -> Result<()> {
    let cgroup = Cgroup::of(instance).child(CGROUP);
    cgroup.create()?;
    let log = instance.dir.join("watchdog.log");
    loop {
        let (stdin, pulses) = io::pipe().to("make a pipe")?;
        let mut pulses = pipe::Sender::from_owned_fd(pulses.into()).to("make a pipe")?;
        // Not our own output: that would keep its reader waiting long after we have gone.
        let log = File::options()
            .create(true)
            .append(true)
            .open(&log)
            .on("open", &log)?;
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("bulkhead")
            .args(arguments)
            .stdin(stdin)
            .stdout(Stdio::null())
            .stderr(log);
        let cgroup = cgroup.clone();
        let process = blocking(move || Process::spawn(command, &cgroup, || Ok(()))).await?;
        tokio::join!(process.exited(), fence::pulse(&mut pulses, lease));
        tracing::warn!("the watchdog exited, and is started again");
        sleep(CHECK_INTERVAL).await;
    }
}
