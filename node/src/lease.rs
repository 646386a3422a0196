//! The run lease: a node that the server has not heard from must not run VMs, since the server
//! may start their sandboxes elsewhere.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use bulkhead_protocol::node::RUN_LEASE;
use tokio::{
    sync::watch,
    time::{Instant, timeout, timeout_at},
};

use crate::error::{Error, Result};

/// The server may send work as soon as it has answered a heartbeat, before the answer is here.
const ANSWER_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct RunLease {
    expiry: watch::Sender<Instant>,
    held: watch::Receiver<bool>,
    lapses: AtomicU64,
}

/// One unbroken stretch of holding the lease.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Term(u64);

impl RunLease {
    /// Starts out lapsed.
    pub fn start() -> Self {
        let (expiry, mut renewals) = watch::channel(Instant::now());
        let (announce, held) = watch::channel(false);
        tokio::spawn(async move {
            loop {
                let expiry = *renewals.borrow_and_update();
                let held = Instant::now() < expiry;
                if announce.send_if_modified(|was| std::mem::replace(was, held) != held) {
                    tracing::info!(held, "the run lease changed; VMs are frozen without it");
                }
                let renewed = if held {
                    timeout_at(expiry, renewals.changed()).await
                } else {
                    Ok(renewals.changed().await)
                };
                if let Ok(Err(_dropped)) = renewed {
                    return;
                }
            }
        });
        Self {
            expiry,
            held,
            lapses: AtomicU64::new(0),
        }
    }

    /// The lease counts from when the heartbeat was sent, so it ends before the server thinks
    /// that it has, however late the answer came.
    pub fn renew(&self, sent: Instant) {
        if self.has_run_out() {
            self.lapses.fetch_add(1, Ordering::SeqCst);
        }
        self.expiry.send_replace(sent + RUN_LEASE);
    }

    pub fn left(&self) -> Duration {
        (self.expiry.borrow()).saturating_duration_since(Instant::now())
    }

    pub fn has_run_out(&self) -> bool {
        self.left().is_zero()
    }

    pub fn term(&self) -> Term {
        Term(self.lapses.load(Ordering::SeqCst))
    }

    /// Fails if the lease has lapsed since `term` was read, even if it is back: what the server
    /// asked for then, it may since have had done elsewhere.
    pub fn check(&self, term: Term) -> Result<()> {
        match !self.has_run_out() && self.term() == term {
            true => Ok(()),
            false => Err(Error::NoLease),
        }
    }

    pub fn is_held(&self) -> bool {
        *self.held.borrow()
    }

    /// Changes when the lease lapses or returns.
    pub fn watch(&self) -> watch::Receiver<bool> {
        let mut held = self.held.clone();
        held.mark_unchanged();
        held
    }

    /// Drops `work` if the lease lapses, so that a guest cannot put off its freezing by stalling.
    pub async fn while_held<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut held = self.watch();
        tokio::select! {
            result = work => result,
            _ = held.wait_for(|&held| !held) => Err(Error::NoLease),
        }
    }

    pub async fn require(&self) -> Result<()> {
        match timeout(ANSWER_PATIENCE, self.watch().wait_for(|&held| held)).await {
            Ok(Ok(_)) => Ok(()),
            _ => Err(Error::NoLease),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn runs_from_when_the_heartbeat_was_sent_and_returns_with_the_next() {
        let lease = RunLease::start();
        assert!(!lease.is_held());
        lease.renew(Instant::now());
        lease.require().await.unwrap();

        let (mut changes, term) = (lease.watch(), lease.term());
        let nearly_over = Instant::now() + Duration::from_millis(20) - RUN_LEASE;
        lease.renew(nearly_over);
        changes.changed().await.unwrap();
        assert!(!lease.is_held());
        assert!(nearly_over.elapsed() >= RUN_LEASE);

        lease.renew(Instant::now());
        lease.require().await.unwrap();
        assert!(lease.check(term).is_err());
        let term = lease.term();
        lease.renew(Instant::now());
        lease.check(term).unwrap();
    }
}
