//! The long-running processes that make up an appliance.

mod allocator;
pub mod confine;
pub mod gateway;
pub mod node;
pub mod postgres;
pub mod server;

use std::time::Duration;

use anyhow::{Result, ensure};
use nix::{
    sys::{
        prctl,
        signal::Signal,
        stat::{Mode, umask},
    },
    unistd::getppid,
};
use tokio::runtime::{Builder, Runtime};

use crate::{host::require_root, logging::Logging};

/// While the cores are busy, Tokio starts hundreds of threads for file work. It then wakes them in
/// turn, so at its default of 10 s a trickle of work keeps them all, with their stacks.
const IDLE_THREAD_LIFETIME: Duration = Duration::from_secs(1);

/// What every role takes.
#[derive(Debug, clap::Args)]
pub struct RoleOptions {
    #[command(flatten)]
    logging: Logging,
    /// The id of the parent, which this process must not outlive
    #[arg(long, hide = true)]
    supervisor: Option<i32>,
}

impl RoleOptions {
    fn begin(&self) -> Result<()> {
        require_root()?;
        allocator::limit_arenas();
        umask(Mode::S_IWGRP | Mode::S_IWOTH);
        // The supervisor starts this program as `/proc/self/exe`.
        prctl::set_name(c"bulkhead")?;
        self.logging.start()
    }

    /// Call it after any change of user, which undoes it.
    fn die_with_supervisor(&self, signal: Signal) -> Result<()> {
        if let Some(supervisor) = self.supervisor {
            prctl::set_pdeathsig(signal)?;
            ensure!(getppid().as_raw() == supervisor, "its supervisor has gone");
        }
        Ok(())
    }
}

fn runtime(mut kind: Builder) -> Result<Runtime> {
    kind.thread_keep_alive(IDLE_THREAD_LIFETIME);
    let runtime = kind.enable_all().build()?;
    runtime.spawn(allocator::keep_trimming());
    Ok(runtime)
}
