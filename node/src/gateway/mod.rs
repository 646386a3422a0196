//! Keeps the gateway running, and in step with the sandboxes that may use it.
//!
//! The node only records which those are. One task tells the gateway of each difference from what
//! it was told before, so a start never waits for the gateway, and a new gateway is no special case.

mod orders;
pub mod relay;

use std::{
    collections::HashMap,
    convert::Infallible,
    ffi::OsString,
    os::{fd::OwnedFd, unix::process::CommandExt},
    process::{Command, Stdio},
    sync::Arc,
    time::Duration,
};

use bulkhead_protocol::{SandboxId, TenantId, gateway::Order};
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};
use tokio_util::sync::CancellationToken;

use self::orders::Orders;
use crate::{
    error::Result,
    host,
    lease::RunLease,
    network::Sockets,
    system::{
        GIB, MIB,
        cgroup::{Cgroup, Limits},
        process::Process,
    },
};

pub const CGROUP: &str = "gateway";
const MAX_TASKS: u64 = 4096;
/// Only a gateway that dies as it starts has to wait.
const START_INTERVAL: Duration = Duration::from_secs(1);

/// How this program runs as the gateway. Its standard input is the socket for its orders.
#[derive(Debug)]
pub struct GatewayCommand {
    pub arguments: Vec<OsString>,
    /// Its whole environment.
    pub env: Vec<(OsString, OsString)>,
}

#[derive(Debug, Clone)]
pub struct Admission {
    pub tenant: TenantId,
    pub sockets: Arc<Sockets>,
}

impl PartialEq for Admission {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.sockets, &other.sockets)
    }
}

type Admissions = HashMap<SandboxId, Admission>;

#[derive(Debug)]
pub struct Gateway {
    cgroup: Cgroup,
    admitted: watch::Sender<Admissions>,
}

impl Gateway {
    /// Ends an earlier node's gateway, which may still hold the ports of the VMs to be adopted.
    pub async fn take_over(node_cgroup: &Cgroup) -> Result<Self> {
        let cgroup = node_cgroup.child(CGROUP);
        cgroup.destroy().await?;
        Ok(Self {
            cgroup,
            admitted: watch::Sender::default(),
        })
    }

    /// Gives a VM its network, whenever the node has its run lease, until `end` is cancelled.
    pub fn admit(&self, sandbox: SandboxId, admission: Admission, end: CancellationToken) {
        let admitted = self.admitted.clone();
        admitted.send_modify(|all| drop(all.insert(sandbox, admission.clone())));
        tokio::spawn(async move {
            end.cancelled().await;
            // The sandbox may have its next VM already.
            admitted.send_if_modified(|all| {
                all.get(&sandbox) == Some(&admission) && all.remove(&sandbox).is_some()
            });
        });
    }

    /// Returns only if a gateway cannot start. The kernel kills the gateway when the thread that
    /// started it ends, so this must not be a spawned task.
    pub async fn keep_running(&self, command: &GatewayCommand, lease: &RunLease) -> Result<()> {
        self.cgroup.create()?;
        self.cgroup.limit(Limits {
            memory_bytes: GIB.max(host::total_memory_mib()? * MIB / 4),
            cpus: host::cpus() as u64,
            tasks: MAX_TASKS,
        })?;
        loop {
            let started = Instant::now();
            let (orders, their_end) = Orders::pair()?;
            let process = self.spawn(command, their_end)?;
            tokio::select! {
                () = process.exited() => tracing::warn!("the gateway exited, and is started again"),
                Err(error) = self.instruct(&orders, lease) => {
                    tracing::warn!(error = error.for_log(), "the gateway is replaced");
                    process.kill().await?;
                }
            }
            sleep_until(started + START_INTERVAL).await;
        }
    }

    fn spawn(&self, settings: &GatewayCommand, orders: OwnedFd) -> Result<Process> {
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("bulkhead")
            .args(&settings.arguments)
            .envs(settings.env.iter().cloned())
            .stdin(orders)
            .stdout(Stdio::null());
        Process::spawn(command, &self.cgroup, || Ok(()))
    }

    async fn instruct(&self, orders: &Orders, lease: &RunLease) -> Result<Infallible> {
        let (mut admitted, mut held) = (self.admitted.subscribe(), lease.watch());
        let mut told = Admissions::new();
        loop {
            let mut wanted = admitted.borrow_and_update().clone();
            if !*held.borrow_and_update() {
                wanted.clear();
            }
            for (&sandbox, admission) in &told {
                if wanted.get(&sandbox) != Some(admission) {
                    orders.send(Order::Close { sandbox }, &[]).await?;
                }
            }
            for (&sandbox, admission @ &Admission { tenant, .. }) in &wanted {
                if told.get(&sandbox) != Some(admission) {
                    let order = Order::Open { sandbox, tenant };
                    orders.send(order, &admission.sockets.descriptors()).await?;
                }
            }
            told = wanted;
            tokio::select! {
                _ = admitted.changed() => {}
                _ = held.changed() => {}
            }
        }
    }
}
