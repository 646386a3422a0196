//! What `bulkhead node` does on a server's host.

use anyhow::Result;
use bulkhead_net::cluster::Address;
use bulkhead_server::admin::{NewNodeToken, NodeInfo};
use serde_json::json;

use super::{Client, seconds, values};
use crate::developer::output::{Column, Format};

const COLUMNS: &[Column] = &[
    ("NAME", "/name"),
    ("STATE", "/state"),
    ("VMM", "/vmm"),
    ("ENCRYPTION", "/report/encryption"),
    ("MEMORY MIB", "/report/memory_mib"),
    ("ADDRESS", "/report/address"),
    ("ID", "/id"),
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
            Self::Revoke(target) => target.show(&client.change_node("revoke", &target.name).await?),
        }
    }
}

impl Target {
    fn show(&self, node: &NodeInfo) -> Result<()> {
        let text = format!("{} is {}.", node.name, node.state);
        self.format.either(&json!(node), &text)
    }
}

/// A column that no node needs is left out.
fn list(format: Format, nodes: &[NodeInfo]) -> Result<()> {
    let mut columns = COLUMNS.to_vec();
    if nodes.iter().any(|node| node.refusal.is_some()) {
        columns.push(("REFUSED BECAUSE", "/refusal"));
    }
    format.list(values(nodes), &columns)
}
