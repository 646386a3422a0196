//! The gateway: all that a sandbox sends ends here.
//!
//! ```text
//! query ──────► dns ──► a made-up address
//! connection ─► connection ─┬─ Tcp ─────────────────────────────┬─► destination ─► the server
//!                           └─ opening ─┬─ Tls ─────────────────┤   that was asked for
//!                                       └─ http ─► connector? ──┘
//! ```
//!
//! The node passes in each sandbox's sockets, so the socket says whose a packet is. The gateway
//! keeps nothing in memory that it cannot fetch again, and may be killed at any time.

mod cache;
mod connection;
mod control;
mod credential;
mod destination;
mod dns;
mod failure;
mod gateway;
mod http;
mod journal;
mod ledger;
mod limits;
mod names;
mod opening;
mod permits;
mod relay;
mod sandbox;
mod scope;
mod site;
#[cfg(test)]
mod tests;
mod workers;

use std::{
    io,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use tokio_util::sync::CancellationToken;

use crate::{control::Control, gateway::Gateway, workers::Workers};

#[derive(Debug, thiserror::Error)]
#[error("cannot start, or read the node's orders")]
pub struct Error(#[from] io::Error);

/// Obeys the [`Order`](bulkhead_protocol::gateway::Order)s on `control`, a `SOCK_SEQPACKET`
/// socket, until its end or `shutdown`. `relay` is where the node relays calls to the server. The
/// [`journal_dir`] beside it must be writable, or the server is asked about every call.
pub async fn run(
    control: OwnedFd,
    relay: PathBuf,
    shutdown: CancellationToken,
) -> Result<(), Error> {
    let (control, workers) = (Control::new(control)?, Workers::start()?);
    let gateway = Arc::new(Gateway::new(relay, limits::open_files()));
    let result = tokio::select! {
        result = gateway.obey(&control, &workers) => result,
        () = gateway.follow_changes() => Ok(()),
        () = gateway.report_decisions() => Ok(()),
        () = gateway.journal.keep_reporting(&gateway.relay) => Ok(()),
        () = shutdown.cancelled() => Ok(()),
    };
    gateway.stop().await;
    Ok(result?)
}

pub fn journal_dir(relay: &Path) -> PathBuf {
    relay.with_file_name("journal")
}

/// A panic in one connection must not take the others with it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
