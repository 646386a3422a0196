//! `bulkhead up`: a whole appliance on one host.
//!
//! ```text
//! check the host ─► prepare ─► PostgreSQL ─► server ─► node ─► run a command ─► ready
//!                                  │            │        │           │            │ a signal
//!                                  └────────────┴─ a failure or a signal ─────────┤
//!                                                                                 ▼
//!            stop PostgreSQL ◄─ stop the server ◄─ tear down ◄─ stop the node ◄─ suspend
//! ```
//!
//! A role that dies fails a start, but is simply restarted once the appliance is ready.

pub mod client_env;
pub mod first_use;
pub mod supervisor;

use std::{io::Write, net::SocketAddr, time::Duration};

use anyhow::{Context, Result, ensure};
use bulkhead_offline_bundle::Installation;
use bulkhead_protocol::node::VmmKind;
use nix::sys::stat::{Mode, umask};
use tokio::{net::TcpSocket, sync::mpsc};

use self::supervisor::{Options, Role, Supervised};
use crate::{
    admin,
    config::{Config, ConfigFile},
    data_dir::DataDir,
    host,
    images::GuestOptions,
    logging::Logging,
    roles::{
        postgres,
        server::{self, reachable},
    },
    signals::stop_token,
};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Debug, clap::Args)]
pub struct Up {
    /// Where to serve HTTPS; port 0 picks a free one [default: `listen` in the configuration, or 127.0.0.1:8443]
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,
    #[command(flatten)]
    guests: GuestOptions,
    #[command(flatten)]
    config: ConfigFile,
    #[command(flatten)]
    logging: Logging,
}

impl Up {
    /// Must run on the main thread: a child's death signal follows the thread that started it.
    pub async fn run(mut self, dir: &DataDir) -> Result<()> {
        host::require_root()?;
        umask(Mode::S_IWGRP | Mode::S_IWOTH);
        self.logging.start()?;
        let stop = stop_token()?;
        let config = self.config.load(dir)?;
        self.guests.settle(&config);
        self.check_host(dir, &config)?;

        // A second appliance is told about the directory, not the port; yet a start that is
        // refused must not have made the directory.
        let lock = dir.path().exists().then(|| dir.lock()).transpose()?;
        let listen = self.listen.unwrap_or(config.listen());
        let port = reserve(listen).map_err(|error| server::listen_error(listen, &error))?;
        self.guests.prepare(&stop).await?;
        let _lock = lock.map_or_else(|| dir.lock(), Ok)?;
        dir.lay_out(&host::service_user()?)?;

        let (failures, mut first_failure) = mpsc::channel(1);
        let mut appliance = Appliance {
            up: &self,
            listen: port.local_addr()?,
            dir,
            admin: admin::Client::new(dir.path()),
            failures,
            postgres: None,
            server: None,
            node: None,
        };
        let started = tokio::select! {
            started = appliance.start(&config) => started,
            Some(failure) = first_failure.recv() => Err(failure.context("cannot start (the lines above say why)")),
            () = stop.cancelled() => Ok(()),
        };
        if started.is_ok() {
            stop.cancelled().await;
        }
        let stopped = appliance.stop(started.is_ok()).await;
        started.and(stopped)
    }

    fn check_host(&self, dir: &DataDir, config: &Config) -> Result<()> {
        require_not_installed(dir)?;
        host::require_node_programs(self.guests.vmm)?;
        if config.database_url.is_none() {
            postgres::find_programs(dir)?;
        }
        server::site_certificate(config).map(drop)
    }

    /// The options of this command that `role` needs.
    fn options(&self, role: Role, listen: SocketAddr) -> Options {
        let options = Options::of(self.logging);
        match role {
            Role::Postgres => options,
            Role::Server => options.config(&self.config).with("--listen", listen),
            Role::Node => (options.config(&self.config).guests(&self.guests))
                .with("--server", reachable(listen)),
        }
    }
}

pub fn require_not_installed(dir: &DataDir) -> Result<()> {
    let installed = Installation::on_this_host().state().ok().flatten();
    ensure!(
        installed.is_none_or(|installed| installed.data_dir != dir.path()),
        "{} belongs to the installed appliance: run `systemctl start bulkhead`, or choose another --data-dir",
        dir.path().display()
    );
    Ok(())
}

/// The roles that have been started so far.
struct Appliance<'a> {
    up: &'a Up,
    listen: SocketAddr,
    dir: &'a DataDir,
    admin: admin::Client,
    failures: mpsc::Sender<anyhow::Error>,
    postgres: Option<Supervised>,
    server: Option<Supervised>,
    node: Option<Supervised>,
}

impl Appliance<'_> {
    fn supervise(&self, role: Role) -> Supervised {
        tracing::info!(%role, "starting");
        Supervised::start(
            role,
            self.dir,
            self.up.options(role, self.listen),
            self.failures.clone(),
        )
    }

    async fn start(&mut self, config: &Config) -> Result<()> {
        if config.database_url.is_none() {
            let database = self.postgres.insert(self.supervise(Role::Postgres));
            while !database
                .pid()
                .is_some_and(|pid| postgres::is_ready(self.dir, pid))
            {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        }

        self.server = Some(self.supervise(Role::Server));
        while self.admin.nodes().await.is_err() {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        first_use::enrol_node(&self.admin, self.dir, config)
            .await
            .context("cannot enrol the node")?;

        self.node = Some(self.supervise(Role::Node));
        let url = format!("https://{}", reachable(self.listen));
        let vmm = first_use::ready_vmm(&self.admin, self.dir).await?;
        first_use::admit_client(&self.admin, self.dir, &url).await?;

        let vmm = match vmm {
            VmmKind::Firecracker => "firecracker",
            VmmKind::Qemu => "qemu (emulated: slow, and no security boundary)",
        };
        let portal = first_use::way_into_portal(&self.admin, &url).await?;
        let env = self.dir.client_env();
        let env = shell_words::quote(&env.to_string_lossy()).into_owned();
        // Nobody reading this is no reason to stop.
        let _ = writeln!(
            std::io::stdout(),
            "Bulkhead is ready at {url}, with sandboxes on {vmm}.\n{portal}\nTo use it: source {env}"
        );
        Ok(())
    }

    /// Takes every step even if one fails.
    async fn stop(self, roles_work: bool) -> Result<()> {
        let mut suspended = Ok(());
        if let Some(node) = self.node {
            if roles_work {
                suspended = suspend_all(first_use::suspend_own_node(&self.admin, self.dir)).await;
            }
            node.stop().await;
        }
        let torn_down = bulkhead_node::tear_down(&self.dir.node()).await;
        for role in [self.server, self.postgres].into_iter().flatten() {
            role.stop().await;
        }
        torn_down.context("cannot remove all that the node had set up")?;
        suspended
    }
}

pub async fn suspend_all(suspend: impl Future<Output = Result<u32>>) -> Result<()> {
    tracing::info!("suspending all sandboxes; another signal skips this");
    let suspended = stop_token()?.run_until_cancelled_owned(suspend).await;
    (suspended.context("interrupted").flatten().map(drop))
        .context("some sandboxes were not suspended, and will come back from their last snapshots")
}

/// Binds without listening. That keeps a port from being handed out, yet lets each server bind it.
pub fn reserve(address: SocketAddr) -> std::io::Result<TcpSocket> {
    let socket = if address.is_ipv4() {
        TcpSocket::new_v4()
    } else {
        TcpSocket::new_v6()
    }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket)
}
