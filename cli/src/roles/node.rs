//! `bulkhead node run`, and the identity that a node keeps once it is enrolled.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    num::NonZeroU64,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use bulkhead_net::{
    SigningRequest,
    cluster::{Address, Credentials},
};
use bulkhead_node::{NodeIdentity, Server, ServerError};
use bulkhead_offline_bundle::Installation;
use bulkhead_server::admin::LOCAL_NODE;
use nix::sys::signal::Signal;
use time::OffsetDateTime;
use tokio::runtime::Builder;

use super::{RoleOptions, confine::set_limits, gateway, server::reachable};
use crate::{
    admin,
    config::{Config, ConfigFile},
    data_dir::DataDir,
    host::gateway_user,
    images::GuestOptions,
    join,
    signals::stop_token,
    up::first_use,
};

/// Where a node on a host of its own listens, unless it is told otherwise.
pub const WORKER_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 8444);

#[derive(Debug, clap::Args)]
pub struct Node {
    /// Where the server listens [default: as in the configuration, or in the node's token]
    #[arg(long, value_name = "HOST:PORT")]
    server: Option<Address>,
    /// Where to listen for the server [default: as in the configuration, or a free port on loopback]
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,
    #[command(flatten)]
    guests: GuestOptions,
    #[command(flatten)]
    config: ConfigFile,
    #[command(flatten)]
    role: RoleOptions,
}

impl Node {
    pub fn run(mut self, dir: &DataDir) -> Result<()> {
        self.role.begin()?;
        self.role.die_with_supervisor(Signal::SIGKILL)?;
        set_limits()?;
        // The gateway would make it too, but could fail only over and over.
        gateway_user()?;
        let config = self.config.load(dir)?;
        self.guests.settle(&config);
        let settings = &config.node;
        let listen = self.listen.or(settings.address);
        let outcome = super::runtime(Builder::new_multi_thread())?.block_on(async {
            let stop = stop_token()?;
            let identity = valid_identity(dir, &config).await?;
            let server = (self.server).unwrap_or_else(|| server_address(&identity, &config));
            let prepared = self.guests.prepare(&stop).await?;
            let config = bulkhead_node::Config {
                dir: dir.node(),
                store_dir: dir.store(),
                listen: listen.unwrap_or((Ipv4Addr::LOCALHOST, 0).into()),
                server,
                identity,
                images: prepared.images,
                imported_dir: dir.templates(),
                vmm: self.guests.vmm.into(),
                firecracker_dir: prepared.firecracker_dir,
                older_firecracker_dirs: Installation::on_this_host().older_firecrackers(),
                memory_mib: settings.memory_mib.map(NonZeroU64::get),
                reserve_mib: settings.reserve_mib,
                watchdog_arguments: vec![
                    "node".into(),
                    "watchdog".into(),
                    "--data-dir".into(),
                    dir.path().into(),
                ],
                gateway: gateway::command(dir, &self.role),
            };
            Ok(bulkhead_node::run(config, stop).await?)
        });
        // No server will ask for these VMs again, nor renew their tenants' key leases.
        if outcome.as_ref().is_err_and(is_revoked) {
            super::runtime(Builder::new_multi_thread())?
                .block_on(bulkhead_node::tear_down(&dir.node()))?;
        }
        outcome
    }
}

/// `bulkhead node watchdog`, which a node starts for itself.
pub async fn watchdog(dir: &DataDir, role: &RoleOptions) -> Result<()> {
    role.begin()?;
    Ok(bulkhead_node::watchdog(&dir.node()).await?)
}

#[derive(Debug, clap::Args)]
pub struct Enrol {
    name: String,
    /// It holds the node's private key: carry it safely, and then delete it
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
}

impl Enrol {
    pub async fn run(self, dir: &DataDir) -> Result<()> {
        ensure!(
            self.name != LOCAL_NODE,
            "that is the name of the node beside a server"
        );
        let output = std::path::absolute(&self.output)?;
        ensure!(!output.exists(), "{} exists", output.display());
        enrol(&admin::Client::new(dir.path()), &self.name, &output).await
    }
}

pub fn identity_path(dir: &DataDir) -> PathBuf {
    NodeIdentity::path(&dir.node())
}

/// Has the server certify a new key for the node `name`, and writes its identity to `path`.
pub async fn enrol(admin: &admin::Client, name: &str, path: &Path) -> Result<()> {
    let SigningRequest { request, key } = SigningRequest::generate()?;
    let enrolment = admin.enrol(name, &request).await?;
    Ok(NodeIdentity::new(enrolment, key, None).write(path)?)
}

/// The server of the node in `dir`, called as that node.
pub fn server_of(dir: &DataDir, config: &Config) -> Result<Server> {
    let own = NodeIdentity::read(&identity_path(dir))?;
    let credentials = Credentials::new(&own.identity)?;
    Ok(Server::new(&credentials, server_address(&own, config))?)
}

fn server_address(own: &NodeIdentity, config: &Config) -> Address {
    let named = config.node.server.as_ref().or(own.server.as_ref());
    named.map_or_else(|| reachable(config.listen()).into(), Address::clone)
}

/// A host may have been switched off for longer than a certificate lasts.
async fn valid_identity(dir: &DataDir, config: &Config) -> Result<NodeIdentity> {
    let read = || {
        NodeIdentity::read(&identity_path(dir))
            .context("the node is not enrolled: run `bulkhead up` or `bulkhead node join`")
    };
    if read()?.has_expired(OffsetDateTime::now_utc()) {
        ensure!(dir.has_server(), join::EXPIRED);
        first_use::enrol_node(&admin::Client::new(dir.path()), dir, config).await?;
    }
    read()
}

pub fn is_revoked(error: &anyhow::Error) -> bool {
    matches!(
        error.downcast_ref(),
        Some(bulkhead_node::Error::Server(ServerError::Revoked))
    )
}
