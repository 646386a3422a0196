//! What `bulkhead node` does on a server's host.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use bulkhead_net::cluster::Address;
use bulkhead_server::admin::{NewNodeToken, NodeInfo, NodeReservation, NodeState};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;
use tokio::time::sleep;

use super::{Client, seconds, values};
use crate::developer::output::{Column, Format};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// A failed move is tried again after 15 s, so this outlasts one that failed by chance.
const STALL_PATIENCE: Duration = Duration::from_secs(40);

const COLUMNS: &[Column] = &[
    ("NAME", "/name"),
    ("STATE", "/state"),
    ("VMM", "/vmm"),
    ("ENCRYPTION", "/report/encryption"),
    ("MEMORY MIB", "/report/memory_mib"),
    ("ADDRESS", "/report/address"),
    ("ID", "/id"),
    ("SANDBOXES", "/sandboxes"),
];
/// Each is left out unless some node has a value for it.
const RARE_COLUMNS: [Column; 3] = [
    ("RESERVED FOR", "/reserved_for"),
    ("REFUSED BECAUSE", "/refusal"),
    ("LAST MOVE FAILED BECAUSE", "/drain_error"),
];

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// List the nodes
    #[command(visible_alias = "list")]
    Ls(Format),
    /// Print a one-time token with which another host joins as a node
    Token {
        /// The node's name [default: its host's]
        #[arg(long)]
        name: Option<String>,
        /// Where the node finds the servers [default: this server's first name, and its port]
        #[arg(long, value_name = "HOST:PORT")]
        server: Option<Address>,
        /// How long the token lasts, up to 7d [default: 1h]
        #[arg(long, value_name = "TIME", value_parser = seconds)]
        expires_in: Option<u32>,
        #[command(flatten)]
        format: Format,
    },
    /// Keep new sandboxes off a node
    Cordon(Target),
    /// Cordon a node, and move its sandboxes to others with their memory and volumes
    Drain {
        #[command(flatten)]
        target: Target,
        /// Return at once, and let the sandboxes move in the background
        #[arg(long)]
        no_wait: bool,
    },
    /// End a node's cordon or drain
    Uncordon(Target),
    /// Keep a node for one tenant. Other tenants' sandboxes move off it.
    Reserve {
        #[command(flatten)]
        target: Target,
        #[arg(long, value_name = "NAME")]
        tenant: String,
    },
    /// Share a reserved node among all tenants again
    Unreserve(Target),
    /// Shut a node out for good. Its sandboxes come back elsewhere, from their last snapshots.
    Revoke(Target),
}

#[derive(Debug, clap::Args)]
pub struct Target {
    name: String,
    #[command(flatten)]
    format: Format,
}

impl Command {
    pub async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Ls(format) => list(format, &client.nodes().await?),
            Self::Token {
                name,
                server,
                expires_in,
                format,
            } => {
                let new = NewNodeToken {
                    name,
                    server,
                    expires_in_s: expires_in,
                };
                format.field(&json!(client.node_token(&new).await?), "token")
            }
            Self::Cordon(target) => target.change(client, "cordon").await,
            Self::Drain { target, no_wait } if no_wait => target.change(client, "drain").await,
            Self::Drain { target, .. } => target.show(&drain(client, &target.name).await?),
            Self::Uncordon(target) => target.change(client, "uncordon").await,
            Self::Reserve { target, tenant } => target.reserve(client, Some(tenant)).await,
            Self::Unreserve(target) => target.reserve(client, None).await,
            Self::Revoke(target) => target.change(client, "revoke").await,
        }
    }
}

impl Target {
    async fn change(&self, client: &Client, action: &str) -> Result<()> {
        self.show(&client.change_node(action, &self.name).await?)
    }

    async fn reserve(&self, client: &Client, tenant: Option<String>) -> Result<()> {
        let name = self.name.clone();
        self.show(&(client.reserve_node(&NodeReservation { name, tenant })).await?)
    }

    fn show(&self, node: &NodeInfo) -> Result<()> {
        let owner = node.reserved_for.as_ref();
        let owner = owner.map(|tenant| format!(", and reserved for {tenant}"));
        let text = format!(
            "{} is {}{}.",
            node.name,
            node.state,
            owner.unwrap_or_default()
        );
        self.format.either(&json!(node), &text)
    }
}

/// Returns once the node is empty. The servers do the moving, so giving up here stops nothing.
async fn drain(client: &Client, name: &str) -> Result<NodeInfo> {
    let mut node = client.change_node("drain", name).await?;
    let style = ProgressStyle::with_template("Moving sandboxes {wide_bar} {pos}/{len}")?;
    let total = node.sandboxes.unsigned_abs();
    let bar = ProgressBar::new(total).with_style(style);
    let mut progressed = Instant::now();
    while node.sandboxes > 0 || node.state == NodeState::Draining {
        sleep(POLL_INTERVAL).await;
        let (id, before) = (node.id, node.sandboxes);
        let found = client.nodes().await?.into_iter().find(|it| it.id == id);
        node = found.context("the node has gone")?;
        bar.set_position(total.saturating_sub(node.sandboxes.unsigned_abs()));
        ensure!(
            !matches!(node.state, NodeState::Ready | NodeState::Cordoned),
            "someone has ended the drain"
        );
        let obstacle = match node.sandboxes {
            0 => Some("it has the newest state of sandboxes whose key is revoked or unreachable"),
            _ if node.state == NodeState::Lost => Some("it is lost, and no other node takes them"),
            _ => node.drain_error.as_deref(),
        };
        match obstacle.filter(|_| node.sandboxes == before) {
            None => progressed = Instant::now(),
            Some(_) if progressed.elapsed() < STALL_PATIENCE => {}
            Some(obstacle) => bail!(
                "{name} is not empty: {obstacle}. The drain goes on until `bulkhead node uncordon`"
            ),
        }
    }
    Ok(node)
}

fn list(format: Format, nodes: &[NodeInfo]) -> Result<()> {
    let nodes = values(nodes);
    let is_used = |(_, field): &Column| {
        let mut values = nodes.iter().filter_map(|node| node.pointer(field));
        values.any(|value| !value.is_null())
    };
    let columns = COLUMNS.iter().copied();
    let columns = Vec::from_iter(columns.chain(RARE_COLUMNS.into_iter().filter(is_used)));
    format.list(nodes, &columns)
}
