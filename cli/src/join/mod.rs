//! `bulkhead node join`: a worker, which runs sandboxes for servers elsewhere.
//!
//! ```text
//! check the host ─► enrol, once ─► prepare ─► node ─► a heartbeat is accepted ─► ready
//!                                                                                  │ a signal
//!                        tell the server ◄─ tear down ◄─ stop the node ◄─ suspend ◄┘
//! ```
//!
//! The node is restarted whenever it dies, until it is revoked.

mod enrol;

use std::{
    io::Write,
    net::SocketAddr,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use bulkhead_node::{Server, ServerError};
use nix::sys::stat::{Mode, umask};
use secrecy::SecretString;
use tokio::{sync::mpsc, time::sleep};

pub use self::enrol::{EXPIRED, enrol, read_token};
use crate::{
    config::ConfigFile,
    data_dir::DataDir,
    host,
    images::GuestOptions,
    logging::Logging,
    roles::{node, server::listen_error},
    signals::stop_token,
    up::{
        self,
        supervisor::{Options, Role, Supervised},
    },
};

const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Debug, clap::Args)]
pub struct Join {
    /// From `bulkhead node token`, or - to read it from standard input. Only the first run needs it.
    token: Option<SecretString>,
    /// Where to listen for the servers; port 0 picks a free one [default: `address` under [node] in the configuration, or 0.0.0.0:8444]
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,
    /// The node's name, unless the token has one; it gets a suffix if it is taken [default: this host's]
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    guests: GuestOptions,
    #[command(flatten)]
    config: ConfigFile,
    #[command(flatten)]
    logging: Logging,
}

impl Join {
    /// Must run on the main thread: a child's death signal follows the thread that started it.
    pub async fn run(mut self, dir: &DataDir) -> Result<()> {
        let token = self.token.as_ref().map(read_token).transpose()?;
        host::require_root()?;
        umask(Mode::S_IWGRP | Mode::S_IWOTH);
        self.logging.start()?;
        let stop = stop_token()?;
        let config = self.config.load(dir)?;
        self.guests.settle(&config);
        up::require_not_installed(dir)?;
        host::require_node_programs(self.guests.vmm)?;
        ensure!(
            !dir.has_server(),
            "{} belongs to a server: give the node a --data-dir of its own",
            dir.path().display()
        );

        let _lock = dir.lock()?;
        let listen = self.listen.or(config.node.address);
        let listen = listen.unwrap_or(node::WORKER_ADDRESS);
        let port = up::reserve(listen).map_err(|error| listen_error(listen, &error))?;
        dir.lay_out_node()?;
        enrol(dir, token.as_ref(), self.name.as_deref()).await?;
        self.guests.prepare(&stop).await?;

        let listen = port.local_addr()?;
        let options = Options::of(self.logging).config(&self.config);
        let options = options.guests(&self.guests).with("--listen", listen);
        let (failures, mut failure) = mpsc::channel(1);
        let node = Supervised::start(Role::Node, dir, options, failures);
        // Each call reads the identity anew, since the node renews it.
        let server = || node::server_of(dir, &config);
        let mut has_been_ready = false;
        let running = async {
            let name = tokio::select! {
                name = wait_until_ready(server()?) => name?,
                Some(failure) = failure.recv() => {
                    return Err(failure.context("cannot start (the lines above say why)"));
                }
            };
            has_been_ready = true;
            // Nobody reading this is no reason to stop.
            let _ = writeln!(
                std::io::stdout(),
                "Bulkhead is ready as the node {name}, at {listen}."
            );
            while failure.recv().await.is_some() {
                if let Err(revoked @ ServerError::Revoked) = server()?.greet().await {
                    return Err(revoked.into());
                }
            }
            Ok(())
        };
        let outcome = stop.run_until_cancelled(running).await.unwrap_or(Ok(()));
        let server = server().ok().filter(|_| has_been_ready && outcome.is_ok());
        outcome.and(shut_down(node, dir, server).await)
    }
}

/// Returns the node's name. It waits for a server that is away, but not for one that refuses.
async fn wait_until_ready(server: Server) -> Result<String> {
    let started = Instant::now();
    loop {
        // A heartbeat of an earlier run does not count.
        let running_millis = started.elapsed().as_millis();
        match server.greet().await {
            Ok(standing) => {
                if (standing.silent_millis).is_some_and(|it| u128::from(it) < running_millis) {
                    return Ok(standing.name);
                }
            }
            Err(error) if error.is_transient() => {}
            Err(error) => return Err(error.into()),
        }
        sleep(POLL_INTERVAL).await;
    }
}

/// Takes every step even if one fails. Without a `server`, nothing is suspended.
async fn shut_down(node: Supervised, dir: &DataDir, server: Option<Server>) -> Result<()> {
    let suspended = match &server {
        Some(server) => up::suspend_all(async { Ok(server.suspend().await?) }).await,
        None => Ok(()),
    };
    node.stop().await;
    let torn_down = bulkhead_node::tear_down(&dir.node()).await;
    torn_down.context("cannot remove all that the node had set up")?;
    if let (Some(server), Ok(())) = (server, &suspended)
        && let Err(error) = server.leave().await
    {
        tracing::warn!(%error, "the server will find out by itself that the node has gone");
    }
    suspended
}
