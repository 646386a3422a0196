//! `bulkhead uninstall`.

use std::{fs, io::ErrorKind};

use anyhow::{Context, Result, ensure};
use bulkhead_offline_bundle::Savepoint;

use super::{dialogue::Dialogue, installed, load_config, take_over_host, units};
use crate::{data_dir::DataDir, developer::output::print};

#[derive(Debug, clap::Args)]
pub struct Uninstall {
    /// Also delete the data and the configuration, for good
    #[arg(long)]
    delete_data: bool,
    #[command(flatten)]
    dialogue: Dialogue,
}

impl Uninstall {
    pub async fn run(self) -> Result<()> {
        let (host, _lock) = take_over_host()?;
        let state = installed(&host)?;
        let dir = DataDir::new(state.data_dir.clone().into())?;
        let shown = dir.path().display();
        let has_outside_database = load_config(&dir).is_ok_and(|it| it.database_url.is_some());
        if self.delete_data {
            ensure!(
                self.dialogue.is_attended() || self.dialogue.unattended,
                "to delete the data with no terminal to ask on, add --unattended"
            );
            self.dialogue.confirm(&match has_outside_database {
                true => format!("Delete the appliance key and all other data in {shown}?"),
                false => format!("Delete every tenant, sandbox and key in {shown}?"),
            })?;
        } else {
            ensure!(
                state.upgrading_from.is_none(),
                "an upgrade was interrupted, and has the data half migrated: run `bulkhead upgrade` again first"
            );
            self.dialogue
                .confirm("Suspend every sandbox, and uninstall Bulkhead?")?;
        }

        units::uninstall()?;
        // A unit whose stop failed counts as stopped.
        bulkhead_node::tear_down(&dir.node()).await?;
        if self.delete_data {
            delete(&dir, state.role.has_server())?;
        }
        host.remove()?;
        print(&match (self.delete_data, dir.path().exists()) {
            (false, _) => {
                format!("Bulkhead is uninstalled. Its data stays in {shown}, for the next install.")
            }
            (true, true) => {
                format!("Bulkhead and its data are gone. Other files remain in {shown}.")
            }
            (true, false) => "Bulkhead and its data are gone.".into(),
        })?;
        if self.delete_data && has_outside_database {
            print("The outside PostgreSQL and any bucket are as they were.")?;
        }
        Ok(())
    }
}

/// Deletes by name, since the directory may hold the operator's files too. The store of a node
/// alone is its server's.
fn delete(dir: &DataDir, owns_store: bool) -> Result<()> {
    Savepoint::of(dir.path()).discard()?;
    let mut parts = vec![
        dir.server(),
        dir.postgres(),
        dir.node(),
        dir.templates(),
        dir.run(),
        dir.config(),
        dir.ca(),
        dir.recovery_key(),
        dir.restoring(),
        dir.path().join("tls"),
    ];
    parts.extend(owns_store.then(|| dir.store()));
    for part in parts.iter().filter(|part| part.exists()) {
        let removed = if part.is_dir() {
            fs::remove_dir_all(part)
        } else {
            fs::remove_file(part)
        };
        match removed {
            // A mount point, now empty.
            Err(error) if error.kind() == ErrorKind::ResourceBusy => {}
            removed => removed.with_context(|| format!("cannot delete {}", part.display()))?,
        }
    }
    let _ = fs::remove_dir(dir.path());
    Ok(())
}
