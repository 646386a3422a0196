//! PID 1 of a sandbox: it brings the machine up, then serves the guest protocol.
//!
//! The binary is static and asks nothing of the root filesystem: no C library, no NSS and no
//! helper programs. All state lives on one thread; only calls that may wait for a disk leave it.

mod account;
mod boot;
mod command;
mod connection;
mod daemon;
mod failure;
mod file;
mod image;
mod kernel;
mod port;
mod trust;
mod usage;
mod volume;
mod wake;
mod workload;

use std::{convert::Infallible, process::ExitCode};

use bulkhead_protocol::guest::Failure;
use nix::sys::reboot::{RebootMode, reboot};
use tokio::{runtime, task::LocalSet};

use crate::{
    daemon::Daemon,
    failure::{Context, Result, report},
};

const FILE_THREADS: usize = 64;
/// Address space only. Removing a directory tree recurses once for each level.
const FILE_THREAD_STACK_BYTES: usize = 32 << 20;

fn main() -> ExitCode {
    if std::process::id() != 1 {
        report("this program is a sandbox's init, and runs only as PID 1 of its VM");
        return ExitCode::FAILURE;
    }
    let Err(failure) = run();
    halt(failure)
}

/// Ends the VM.
fn halt(failure: Failure) -> ! {
    report(failure);
    // The VMM exits when its guest reboots.
    let Err(errno) = reboot(RebootMode::RB_AUTOBOOT);
    report(format_args!("cannot reboot: {errno}"));
    std::process::exit(1)
}

fn run() -> Result<Infallible> {
    boot::prepare_machine()?;
    let runtime = runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(FILE_THREADS)
        .thread_stack_size(FILE_THREAD_STACK_BYTES)
        .build()
        .context("start the runtime")?;
    LocalSet::new().block_on(&runtime, async {
        let listener = boot::connect_network().await?;
        Daemon::start().await?.serve(listener).await
    })
}
