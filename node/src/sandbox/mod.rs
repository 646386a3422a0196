//! The sandboxes on this node. One task owns each, and takes its operations in order.
//!
//! ```text
//!                     pause, or a capture that pauses
//! no VM ─ start ─► running ◄─────────────────────────► paused
//!   ▲                 │              unpause              │
//!   └─────────────────┴───────────────────────────────────┘
//!      stop, a newer start, the VMM's death, the container's locking or loss
//! ```
//!
//! Apart from that, every VM is frozen while the node has no run lease. An operation that has
//! begun always finishes, even if its caller has gone.

mod record;
mod running;
mod saved;
mod start;

use std::{
    cmp::Ordering,
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use bulkhead_protocol::{
    SandboxId,
    node::{Generation, Start, Started, VmStatus},
};
use futures::future::BoxFuture;
pub use record::Record;
pub use running::Running;
pub use saved::SavedVms;
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::sleep,
};

use crate::{
    Node,
    error::{Error, Result},
    guest::Guest,
    system::lock,
};

/// How long a stopped sandbox's generation is remembered: longer than a request can be on its way.
const REMEMBER_FOR: Duration = Duration::from_secs(600);

type Job = Box<dyn for<'a> FnOnce(&'a mut Owner) -> BoxFuture<'a, ()> + Send>;
/// What others may know of a VM without waiting for its task.
type Published = Option<(VmStatus, Guest)>;

#[derive(Debug, Default)]
pub struct Sandboxes(Mutex<HashMap<SandboxId, Mailbox>>);

#[derive(Debug)]
struct Mailbox {
    jobs: mpsc::UnboundedSender<Job>,
    published: watch::Receiver<Published>,
}

/// The state of one sandbox's task.
#[derive(Debug)]
pub struct Owner {
    node: Arc<Node>,
    id: SandboxId,
    /// Starts of this generation or an older one are refused.
    spent: Option<Generation>,
    running: Option<Running>,
    published: watch::Sender<Published>,
}

impl Node {
    /// Runs `operation` in the sandbox's task, after those before it.
    pub async fn with_sandbox<T: Send + 'static>(
        self: &Arc<Self>,
        id: SandboxId,
        operation: impl for<'a> FnOnce(&'a mut Owner) -> BoxFuture<'a, Result<T>> + Send + 'static,
    ) -> Result<T> {
        let (reply, replied) = oneshot::channel();
        let job: Job = Box::new(|owner| {
            Box::pin(async {
                let result = operation(owner).await;
                owner.publish();
                let _ = reply.send(result);
            })
        });
        // A task leaves the map under this lock, and only with an empty mailbox: no job is lost.
        let _ = lock(&self.sandboxes.0)
            .entry(id)
            .or_insert_with(|| Owner::spawn(self.clone(), id, None))
            .jobs
            .send(job);
        replied.await.map_err(|_| Error::NoSuchVm)?
    }

    /// [`Self::with_sandbox`], for an operation on one generation's VM.
    pub async fn with_vm<T: Send + 'static>(
        self: &Arc<Self>,
        id: SandboxId,
        generation: Generation,
        operation: impl for<'a> FnOnce(&'a mut Running) -> BoxFuture<'a, Result<T>> + Send + 'static,
    ) -> Result<T> {
        self.with_sandbox(id, move |owner| {
            Box::pin(async move { operation(owner.running(generation)?).await })
        })
        .await
    }

    pub fn adopt_sandbox(self: &Arc<Self>, running: Running) {
        let id = running.status().sandbox;
        lock(&self.sandboxes.0).insert(id, Owner::spawn(self.clone(), id, Some(running)));
    }
}

impl Sandboxes {
    pub fn statuses(&self) -> Vec<VmStatus> {
        let status = |mailbox: &Mailbox| {
            mailbox
                .published
                .borrow()
                .as_ref()
                .map(|(status, _)| status.clone())
        };
        lock(&self.0).values().filter_map(status).collect()
    }

    /// Commands and files do not queue behind operations: TCP carries them across a capture.
    pub fn guest(&self, id: SandboxId, generation: Generation) -> Result<Guest> {
        let published = lock(&self.0)
            .get(&id)
            .and_then(|mailbox| mailbox.published.borrow().clone());
        let (status, guest) = published.ok_or(Error::NoSuchVm)?;
        check_generation(status.generation, generation)?;
        if status.paused {
            Err(Error::Paused)
        } else {
            Ok(guest)
        }
    }
}

impl Owner {
    pub fn status(&self) -> Option<VmStatus> {
        self.running.as_ref().map(Running::status)
    }

    fn running(&mut self, generation: Generation) -> Result<&mut Running> {
        let running = self.running.as_mut().ok_or(Error::NoSuchVm)?;
        check_generation(running.generation(), generation)?;
        Ok(running)
    }

    pub async fn start(&mut self, generation: Generation, start: Start) -> Result<Started> {
        if let Ok(running) = self.running(generation) {
            return Ok(running.started());
        }
        if let Some(spent) = self.spent.filter(|&spent| spent >= generation) {
            return Err(Error::StaleGeneration(spent));
        }
        self.node.lease.require().await?;
        let term = self.node.lease.term();
        let prepared = start::prepare(&self.node, start).await?;
        tracing::debug!(step = "node.start_prepared");
        self.node.lease.check(term)?;
        self.stop(generation).await;
        let running = (prepared.launch(&self.node, self.id, generation, term)).await?;
        tracing::debug!(step = "node.started");
        Ok(self.running.insert(running).started())
    }

    /// Stops this generation or an older one, and refuses to start either from now on.
    pub async fn stop(&mut self, generation: Generation) {
        self.spent = self.spent.max(Some(generation));
        if let Some(running) = self
            .running
            .take_if(|running| running.generation() <= generation)
        {
            self.publish();
            tracing::debug!(step = "node.stopping");
            running.destroy().await;
        }
    }

    fn spawn(node: Arc<Node>, id: SandboxId, running: Option<Running>) -> Mailbox {
        let (jobs, mailbox) = mpsc::unbounded_channel();
        let (publisher, published) = watch::channel(None);
        let owner = Self {
            node,
            id,
            spent: running.as_ref().map(Running::generation),
            running,
            published: publisher,
        };
        owner.publish();
        tokio::spawn(owner.run(mailbox));
        Mailbox { jobs, published }
    }

    async fn run(mut self, mut mailbox: mpsc::UnboundedReceiver<Job>) {
        loop {
            let job = match &mut self.running {
                Some(running) => match running.tend_until(mailbox.recv()).await {
                    Ok(job) => job,
                    Err(error) => {
                        tracing::warn!(sandbox = %self.id, reason = error.for_log(), "stopping a VM");
                        let generation = running.generation();
                        self.stop(generation).await;
                        None
                    }
                },
                None => tokio::select! {
                    job = mailbox.recv() => job,
                    () = sleep(REMEMBER_FOR) => {
                        let mut sandboxes = lock(&self.node.sandboxes.0);
                        if mailbox.is_empty() {
                            sandboxes.remove(&self.id);
                            return;
                        }
                        None
                    }
                },
            };
            if let Some(job) = job {
                job(&mut self).await;
            }
        }
    }

    fn publish(&self) {
        self.published.send_replace(
            self.running
                .as_ref()
                .map(|running| (running.status(), running.guest())),
        );
    }
}

fn check_generation(running: Generation, asked_for: Generation) -> Result<()> {
    match asked_for.cmp(&running) {
        Ordering::Less => Err(Error::StaleGeneration(running)),
        Ordering::Equal => Ok(()),
        Ordering::Greater => Err(Error::NoSuchVm),
    }
}
