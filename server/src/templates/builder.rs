//! The sandbox in which a build runs.
//!
//! It belongs to an app that has no keys and that no list shows, and so do templates' snapshots. A
//! build speaks to one generation of it, so a recovery or a rollback fails the build instead of
//! losing some of its steps.

use bulkhead_protocol::{
    AppId, BuildId,
    guest::{
        Channel, ChannelError, CommandSpec, Exit, FailureKind, FileOperation, Frame,
        ImageOperation, ImageSettings, MAX_MESSAGE_BYTES, Reply, Request,
    },
};
use futures::FutureExt;

use super::{engine::Job, logs::Log};
use crate::{
    Code, Error, Result,
    guest::{self, EVENTUALLY, PROMPTLY, WHENEVER, within},
    images::Chunks,
    node_client::{NodeClient, Tunnel, Vm},
    sandboxes::{self, Claim, Operation, Sandbox, Shape, State},
    snapshots::{self, Order, Snapshot, SnapshotKind},
};

/// No user can give an app this name.
pub const BUILDERS: &str = "(template builds)";

pub(super) struct Builder<'a> {
    job: &'a Job,
    sandbox: Sandbox,
}

impl<'a> Builder<'a> {
    pub async fn create(job: &'a Job, shape: Shape, from: Option<Snapshot>) -> Result<Self> {
        let (app, tenant) = (&job.app, job.template.tenant_id);
        let owner: AppId = sqlx::query_scalar(
            "INSERT INTO apps (tenant_id, id, name) VALUES ($1, $2, $3)
             ON CONFLICT (tenant_id, name) DO UPDATE SET name = $3 RETURNING id",
        )
        .bind(tenant)
        .bind(AppId::random())
        .bind(BUILDERS)
        .fetch_one(&mut *app.db.connection().await?)
        .await?;
        let owner = sandboxes::Owner {
            actor: job.actor.clone(),
            tenant,
            app: owner,
            warm_pool: None,
        };
        let sandbox = sandboxes::create_builder(app, owner, shape, from, label(job.build.id));
        let sandbox = sandbox.await?;
        Ok(Self { job, sandbox })
    }

    pub async fn call(&self, operation: ImageOperation) -> Result<()> {
        within(
            EVENTUALLY,
            self.open(Request::Image(operation)).await?.done(),
        )
        .await
    }

    pub async fn send(&self, operation: ImageOperation, tar: Chunks) -> Result<()> {
        guest::feed(self.open(Request::Image(operation)).await?, tar, EVENTUALLY).await
    }

    pub async fn settings(&self) -> Result<ImageSettings> {
        let request = Request::File {
            path: ImageSettings::PATH.into(),
            user: Some("0".into()),
            operation: FileOperation::Read,
            unchecked: false,
        };
        let mut channel = self.open(request).await?;
        let mut json = Vec::new();
        let read = async {
            while json.len() <= MAX_MESSAGE_BYTES {
                match channel.frame().await {
                    Ok(Frame::Message(Reply::Entry(_))) if json.is_empty() => {}
                    Ok(Frame::Data(data)) => json.extend(data),
                    Ok(Frame::End) => return Ok(()),
                    Err(ChannelError::Failed(it)) if it.kind == FailureKind::FileNotFound => {
                        return Ok(());
                    }
                    Ok(Frame::Message(_)) => break,
                    Err(error) => return Err(error),
                }
            }
            Err(ChannelError::Unexpected)
        };
        within(PROMPTLY, read).await?;
        Ok(ImageSettings::parse(&json).unwrap_or_default())
    }

    /// Changes the settings that the guest has.
    pub async fn configure(&self, change: impl FnOnce(&mut ImageSettings)) -> Result<()> {
        let mut settings = self.settings().await?;
        change(&mut settings);
        self.call(ImageOperation::Configure(settings)).await
    }

    pub async fn run(&self, spec: CommandSpec, log: &Log) -> Result<Exit> {
        let mut channel = self.open(Request::Start { spec, attach: true }).await?;
        loop {
            match within(WHENEVER, channel.frame()).await? {
                Frame::Data(output) => log.output(&output),
                Frame::Message(Reply::Exited(exit)) => return Ok(exit),
                Frame::Message(Reply::Command(_) | Reply::Output { .. }) => {}
                Frame::Message(_) | Frame::End => return Err(guest::nonsense()),
            }
        }
    }

    pub async fn ready(&self) -> Result<()> {
        guest::ready(&self.vm().await?, ImageSettings::READY_WITHIN + PROMPTLY).await
    }

    /// Boots it afresh. Returns the disk from which it did.
    pub async fn reboot(&mut self) -> Result<Snapshot> {
        let disk = self.snapshot(false).await?;
        let (before, job) = (self.sandbox.clone(), self.job);
        let reboot =
            Operation::Resume.perform(&job.app, job.actor.clone(), before.target(), |claim| {
                async move {
                    check_unchanged(claim, &before)?;
                    sandboxes::restart_from_base(claim, sandboxes::Cause::Resume).await?;
                    Ok(claim.sandbox.clone())
                }
                .boxed()
            });
        self.sandbox = reboot.await?;
        Ok(disk)
    }

    pub async fn snapshot(&mut self, memory: bool) -> Result<Snapshot> {
        let (before, job) = (self.sandbox.clone(), self.job);
        let order = Order {
            memory,
            ..SnapshotKind::Named.order()
        };
        let take =
            Operation::Snapshot.perform(&job.app, job.actor.clone(), before.target(), |claim| {
                async move {
                    check_unchanged(claim, &before)?;
                    snapshots::take(claim, order).await
                }
                .boxed()
            });
        let snapshot = take.await?;
        self.sandbox.base = Some(snapshot.id);
        Ok(snapshot)
    }

    async fn vm(&self) -> Result<Vm> {
        let node = NodeClient::of(&self.job.app, self.sandbox.node_id).await?;
        Ok(node.vm(self.sandbox.id, self.sandbox.generation))
    }

    async fn open(&self, request: Request) -> Result<Channel<Tunnel>> {
        guest::open(&self.vm().await?, request).await
    }
}

/// How the sweep tells a builder's build.
fn label(build: BuildId) -> sandboxes::Metadata {
    [("build".to_owned(), build.to_string())].into()
}

fn check_unchanged(claim: &Claim, before: &Sandbox) -> Result<()> {
    let now = &claim.sandbox;
    if (now.state, now.generation, now.base) == (State::Running, before.generation, before.base) {
        return Ok(());
    }
    let detail = "the build's sandbox was stopped or restarted meanwhile; build again";
    Err(Error::new(Code::InvalidState, detail))
}
