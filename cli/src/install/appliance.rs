//! An installed appliance: starting its parts in order, and telling whether they work.

use std::{process::Command, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use bulkhead_node::ServerError;
use bulkhead_offline_bundle::{Release, Role, State};
use bulkhead_protocol::node::HEARTBEAT_INTERVAL;
use bulkhead_server::admin::NodeState;
use tokio::{
    net::TcpStream,
    time::{Instant, sleep, timeout},
};

use super::{say, units};
use crate::{
    admin,
    config::Config,
    data_dir::DataDir,
    images::Vmm,
    roles::{node, postgres, server::reachable},
    up::first_use,
};

/// For each unit. A server may be migrating, and a node booting its templates.
const START_PATIENCE: Duration = Duration::from_secs(300);
const CHECK_PATIENCE: Duration = Duration::from_secs(20);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const MAX_RESTARTS: u32 = 2;

pub struct Appliance {
    pub state: State,
    pub config: Config,
    pub dir: DataDir,
    pub admin: admin::Client,
}

impl Appliance {
    pub fn new(state: State, config: Config) -> Result<Self> {
        Ok(Self {
            dir: DataDir::new(state.data_dir.clone().into())?,
            admin: admin::Client::new(&state.data_dir),
            state,
            config,
        })
    }

    pub fn has_database(&self) -> bool {
        self.state.role.has_server() && self.config.database_url.is_none()
    }

    pub fn emulates(&self) -> bool {
        self.state.role.has_node() && self.config.node.vmm == Some(Vmm::Qemu)
    }

    pub fn needs_kvm(&self) -> bool {
        self.state.role.has_node() && !self.emulates()
    }

    /// The units with a process, in the order in which they start.
    pub fn processes(&self) -> Vec<&'static str> {
        let role = self.state.role;
        let units = [
            self.has_database().then_some(units::POSTGRES),
            role.has_server().then_some(units::SERVER),
            role.has_node().then_some(units::NODE),
        ];
        units.into_iter().flatten().collect()
    }

    /// The program of `release`, aimed at this appliance.
    pub fn command(&self, release: &Release) -> Command {
        let mut command = Command::new(release.program());
        command.env_remove("BULKHEAD_CONFIG");
        command.arg("--data-dir").arg(self.dir.path());
        command
    }

    /// Succeeds once every part works.
    pub async fn start(&self) -> Result<()> {
        for unit in self.processes() {
            say(&format!("Starting {unit}"));
            if unit == units::NODE && self.state.role == Role::AllInOne {
                let enrolled = first_use::enrol_node(&self.admin, &self.dir, &self.config).await;
                enrolled.context("cannot enrol the node")?;
            }
            units::systemctl(["start", unit])?;
            if let Err(error) = self.wait_for(unit).await {
                bail!(
                    "{unit} does not work: {error:#}. Its log ends:\n{}",
                    units::log(unit)
                );
            }
        }
        Ok(())
    }

    /// Leaves the VMs running.
    pub fn stop(&self) -> Result<()> {
        let mut last_first = self.processes().into_iter().rev();
        last_first.try_for_each(|unit| units::systemctl(["stop", unit]).map(drop))
    }

    async fn wait_for(&self, unit: &str) -> Result<()> {
        let deadline = Instant::now() + START_PATIENCE;
        let restarts = units::number(unit, "NRestarts")?;
        loop {
            let checked = timeout(CHECK_PATIENCE, self.check(unit)).await;
            let Err(fault) = checked.context("it does not answer").flatten() else {
                return Ok(());
            };
            ensure!(
                units::number(unit, "NRestarts")? <= restarts + MAX_RESTARTS,
                "it keeps exiting"
            );
            let is_refusal = |error: &ServerError| !error.is_transient();
            if Instant::now() > deadline || fault.downcast_ref().is_some_and(is_refusal) {
                return Err(fault);
            }
            sleep(CHECK_INTERVAL).await;
        }
    }

    async fn check(&self, unit: &str) -> Result<()> {
        match unit {
            units::POSTGRES => {
                let pid = units::number(unit, "MainPID")?;
                ensure!(
                    postgres::is_ready(&self.dir, pid),
                    "it takes no connections"
                );
            }
            units::SERVER => drop(self.admin.tenants().await?),
            _ if self.state.role.has_server() => {
                let node = first_use::own_node(&self.admin, &self.dir).await?;
                ensure!(
                    node.is_some_and(|node| node.state.is_up()),
                    "the server has not heard from it"
                );
            }
            _ => {
                let standing = node::server_of(&self.dir, &self.config)?.greet().await?;
                // A node listens only once it has booted its templates.
                let own = self.config.node.address.context("[node] needs `address`")?;
                TcpStream::connect(reachable(own))
                    .await
                    .context("it does not listen")?;
                let silence = standing.silent_millis.map(Duration::from_millis);
                ensure!(
                    silence.is_some_and(|silence| silence < 2 * HEARTBEAT_INTERVAL),
                    "the server has not heard from it"
                );
            }
        }
        Ok(())
    }

    pub async fn welcome(&self) -> Result<String> {
        let url = self.config.url();
        let nodes = self.admin.nodes().await?;
        let sandboxes = match (self.needs_kvm(), self.emulates()) {
            (true, _) => "with sandboxes on firecracker",
            (_, true) => "with sandboxes on qemu (emulated: slow, and no security boundary)",
            _ if nodes.iter().any(|node| node.state != NodeState::Revoked) => {
                "with sandboxes on the site's nodes"
            }
            _ => "and needs a node: see `bulkhead node token`",
        };
        Ok(format!(
            "\nBulkhead is ready at {url}, {sandboxes}.\nBrowsers and apps need to trust {}\n{}",
            self.dir.ca().display(),
            first_use::way_into_portal(&self.admin, &url).await?
        ))
    }
}
