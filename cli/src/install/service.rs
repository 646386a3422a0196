//! What the systemd units run when they stop.

use anyhow::Result;

use super::{load_config, say};
use crate::{admin, data_dir::DataDir, host::require_root, roles::node, up::first_use};

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Suspend the sandboxes on this host's node
    Suspend,
    /// End every VM and lock every container; the node must have stopped
    TearDown,
}

impl Command {
    pub async fn run(self, dir: &DataDir) -> Result<()> {
        require_root()?;
        let has_node = node::identity_path(dir).exists();
        let server = || node::server_of(dir, &load_config(dir)?);
        match self {
            Self::Suspend if has_node => {
                let count = match dir.has_server() {
                    true => {
                        first_use::suspend_own_node(&admin::Client::new(dir.path()), dir).await?
                    }
                    false => server()?.suspend().await?,
                };
                say(&format!("Suspended {count} sandboxes."));
            }
            Self::Suspend => {}
            Self::TearDown => {
                bulkhead_node::tear_down(&dir.node()).await?;
                if has_node
                    && !dir.has_server()
                    && let Err(error) = server()?.leave().await
                {
                    say(&format!("warning: cannot tell the server: {error}"));
                }
            }
        }
        Ok(())
    }
}
