//! What all sandboxes share, and the three loops that keep it in step with the node and server.

use std::{
    collections::HashMap,
    io,
    os::fd::OwnedFd,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use bulkhead_protocol::{
    SandboxId, TenantId,
    gateway::{CHANGES_WAIT, Decision, Epoch, Order},
};
use tokio::{
    net::{TcpListener, UdpSocket},
    sync::Semaphore,
    time::{Instant, sleep, timeout},
};

use crate::{
    cache::Cache,
    connection,
    control::Control,
    dns,
    failure::Failure,
    journal::Journal,
    journal_dir,
    ledger::Ledger,
    lock,
    relay::Relay,
    sandbox::Sandbox,
    scope::{Guard, Scope},
    site::Site,
    workers::Workers,
};

const RETRY: Duration = Duration::from_millis(500);
/// The site comes with the issuer of certificates, which lasts only days.
const SITE_LIFETIME: Duration = Duration::from_secs(3600);
const REPORT_INTERVAL: Duration = Duration::from_millis(250);
const REPORT_PERIOD: Duration = Duration::from_secs(10);
const REPORT_BATCH: usize = 200;
const LAST_REPORT_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Gateway {
    pub relay: Relay,
    pub ledger: Mutex<Ledger>,
    pub journal: Arc<Journal>,
    pub shared_slots: Arc<Semaphore>,
    site: Cache<Site>,
    sandboxes: Mutex<HashMap<SandboxId, (Arc<Sandbox>, Guard)>>,
    /// Taken from the ledger, and not yet in the audit log.
    outbox: tokio::sync::Mutex<Vec<Decision>>,
}

impl Gateway {
    pub fn new(relay: PathBuf, open_files: usize) -> Self {
        let shared_slots = (open_files / 2).min(Semaphore::MAX_PERMITS);
        Self {
            journal: Journal::open(journal_dir(&relay)).into(),
            relay: Relay::new(relay),
            ledger: Mutex::default(),
            shared_slots: Semaphore::new(shared_slots).into(),
            site: Cache::new(),
            sandboxes: Mutex::default(),
            outbox: tokio::sync::Mutex::default(),
        }
    }

    pub async fn site(&self) -> Result<Arc<Site>, Failure> {
        let site = self.site.get(|| Site::fetch(&self.relay)).await;
        site.ok_or_else(Failure::unavailable)
    }

    pub async fn obey(self: &Arc<Self>, control: &Control, workers: &Workers) -> io::Result<()> {
        while let Some((order, sockets)) = control.next().await? {
            match order {
                Order::Open { sandbox, tenant } => {
                    let worker = workers.least_busy();
                    let _on_worker = worker.enter();
                    if let Err(error) = self.open(sandbox, tenant, sockets) {
                        tracing::error!(%sandbox, %error, "cannot serve a sandbox");
                    }
                }
                Order::Close { sandbox } => drop(lock(&self.sandboxes).remove(&sandbox)),
            }
        }
        Ok(())
    }

    fn open(
        self: &Arc<Self>,
        id: SandboxId,
        tenant: TenantId,
        sockets: Vec<OwnedFd>,
    ) -> io::Result<()> {
        let [tcp, udp] = <[OwnedFd; 2]>::try_from(sockets)
            .or(Err(io::Error::other("the order lacks its two sockets")))?;
        let tcp = std::net::TcpListener::from(tcp);
        let udp = std::net::UdpSocket::from(udp);
        tcp.set_nonblocking(true)?;
        udp.set_nonblocking(true)?;
        let (tcp, udp) = (TcpListener::from_std(tcp)?, UdpSocket::from_std(udp)?);

        let (scope, guard) = Scope::new();
        let sandbox = Arc::new(Sandbox::new(self.clone(), id, tenant));
        lock(&self.sandboxes).insert(id, (sandbox.clone(), guard));
        scope.spawn(connection::accept(sandbox.clone(), tcp, scope.clone()));
        scope.spawn(dns::serve_datagrams(sandbox, udp, scope.clone()));
        Ok(())
    }

    /// While the server is away nothing can change, so what was fetched stays in force.
    pub async fn follow_changes(&self) {
        let (mut known, mut renewed) = (None::<Epoch>, Instant::now());
        loop {
            let poll = self.relay.wait_for::<Epoch>("/changes", &known);
            let Ok(Ok(epoch)) = timeout(2 * CHANGES_WAIT, poll).await else {
                sleep(RETRY).await;
                continue;
            };
            let before = known.filter(|before| before.site == epoch.site);
            if before.is_none() || renewed.elapsed() > SITE_LIFETIME {
                self.site.invalidate();
                renewed = Instant::now();
            }
            for (sandbox, _) in lock(&self.sandboxes).values() {
                let counter = |epoch: &Epoch| epoch.tenants.get(&sandbox.tenant).copied();
                if before.as_ref().map(counter) != Some(counter(&epoch)) {
                    sandbox.invalidate();
                }
            }
            known = Some(epoch);
        }
    }

    /// While the server is away the period does not end, so the ledger only counts.
    pub async fn report_decisions(&self) {
        let mut period_began = Instant::now();
        loop {
            sleep(REPORT_INTERVAL).await;
            let due = if period_began.elapsed() < REPORT_PERIOD {
                lock(&self.ledger).take_news()
            } else {
                period_began = Instant::now();
                lock(&self.ledger).end_period()
            };
            self.report(due).await;
        }
    }

    async fn report(&self, decisions: Vec<Decision>) {
        let mut outbox = self.outbox.lock().await;
        outbox.extend(decisions);
        while let Some(batch) = outbox.chunks(REPORT_BATCH).next() {
            let count = batch.len();
            match self.relay.ask("/decisions", &batch).await {
                Ok(()) => {}
                // It would hold up all others.
                Err(error) if error.is_final() => {
                    tracing::error!(%error, count, "the server refused to audit decisions");
                }
                Err(_) => {
                    sleep(RETRY).await;
                    continue;
                }
            }
            outbox.drain(..count);
        }
    }

    pub async fn stop(&self) {
        lock(&self.sandboxes).clear();
        let rest = lock(&self.ledger).end_period();
        if (timeout(LAST_REPORT_TIMEOUT, self.report(rest)).await).is_err() {
            tracing::warn!("the last decisions did not reach the audit log");
        }
    }
}
