//! The way to a sandbox's guest daemon, for commands, files and ports.

use std::time::Duration;

use bulkhead_protocol::{
    SandboxId,
    guest::{Channel, ChannelError, Codec, Frame, Reply, Request},
    node::RefusalKind,
};
use bytes::{Bytes, BytesMut};
use futures::FutureExt;
use tokio::time::{Instant, sleep};
use tokio_util::codec::Encoder;

use super::{Operation, Sandbox, State, Target, activity::InUse};
use crate::{
    Actor, App, Caller, Code, Error, Result, Scope,
    node_client::{NodeClient, NodeError, Tunnel},
};

/// How long a call waits for a node that is restarting, or for a dead VM to be noticed.
const PATIENCE: Duration = Duration::from_secs(20);
const RETRY_AFTER: Duration = Duration::from_millis(200);
const ACTION: &str = "run commands or reach files or ports in";

/// A sandbox that the caller may use. It is not idle while this or one of its channels lives.
#[derive(Debug, Clone)]
pub struct Guest {
    app: App,
    actor: Actor,
    sandbox: Sandbox,
    in_use: InUse,
}

pub async fn connect(app: &App, caller: &Caller, id: SandboxId) -> Result<Guest> {
    caller.require(Scope::Exec)?;
    connect_as(app, caller.actor(), super::find(app, caller, id).await?).await
}

/// For a caller that has itself decided that `actor` may, as for a stranger at a public port.
pub async fn connect_as(app: &App, actor: Actor, sandbox: Sandbox) -> Result<Guest> {
    sandbox.check_not_quarantined()?;
    // Its node may not have frozen it yet.
    crate::keys::secrets(app, sandbox.tenant_id).await?;
    if sandbox.state != State::Creating {
        sandbox.check_wakeable(ACTION)?;
    }
    let mut guest = Guest {
        app: app.clone(),
        actor,
        in_use: app.lifecycle.activity.begin(sandbox.id),
        sandbox,
    };
    if guest.sandbox.state != State::Running {
        guest.sandbox = guest.wake(false, Instant::now() + PATIENCE).await?;
    }
    Ok(guest)
}

impl Guest {
    pub fn target(&self) -> Target {
        self.sandbox.target()
    }

    pub fn actor(&self) -> &Actor {
        &self.actor
    }

    /// Sends `request` to the guest, at most once. If the VM turns out to be frozen or gone, this
    /// waits for whatever is happening to the sandbox, and wakes or recovers it.
    pub async fn open(&self, request: Request) -> Result<Channel<Tunnel>> {
        let first = encode(request)?;
        let deadline = Instant::now() + PATIENCE;
        let (mut node, mut generation) = (self.sandbox.node_id, self.sandbox.generation);
        let mut retried = false;
        loop {
            let vm = NodeClient::of(&self.app, node)
                .await?
                .vm(self.sandbox.id, generation);
            let error = match vm.tunnel(first.clone(), self.in_use.clone()).await {
                Ok(tunnel) => return Ok(Channel::over(tunnel)),
                Err(error) => error,
            };
            if !never_arrived(&error) || Instant::now() >= deadline {
                return Err(error.into());
            }
            if std::mem::replace(&mut retried, true) {
                sleep(RETRY_AFTER).await;
            }
            let sandbox = self.wake(true, deadline).await?;
            (node, generation) = (sandbox.node_id, sandbox.generation);
        }
    }

    /// As [`Self::open`], but it wakes nothing: a VM that is frozen or gone gives no channel.
    pub async fn open_if_awake(&self, request: Request) -> Result<Option<Channel<Tunnel>>> {
        let node = NodeClient::of(&self.app, self.sandbox.node_id).await?;
        let vm = node.vm(self.sandbox.id, self.sandbox.generation);
        match vm.tunnel(encode(request)?, self.in_use.clone()).await {
            Ok(tunnel) => Ok(Some(Channel::over(tunnel))),
            Err(error) if never_arrived(&error) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// With `doubt`, checks that a sandbox that is said to be running has its VM.
    async fn wake(&self, doubt: bool, deadline: Instant) -> Result<Sandbox> {
        loop {
            let actor = self.actor.clone();
            let woken =
                Operation::Resume.perform(&self.app, actor, self.sandbox.target(), move |claim| {
                    async move {
                        if doubt && claim.sandbox.state == State::Running {
                            crate::reconciler::repair(claim).await?;
                        }
                        claim.wake(ACTION).await?;
                        Ok(claim.sandbox.clone())
                    }
                    .boxed()
                });
            match woken.await {
                Err(Error {
                    code: Code::NodeUnavailable,
                    ..
                }) if Instant::now() < deadline => {
                    sleep(RETRY_AFTER).await;
                }
                result => return result,
            }
        }
    }
}

fn encode(request: Request) -> Result<Bytes> {
    let mut bytes = BytesMut::new();
    let encoded = Codec::<Reply>::default().encode(Frame::Message(request), &mut bytes);
    encoded.map_err(ChannelError::from)?;
    Ok(bytes.freeze())
}

fn never_arrived(error: &NodeError) -> bool {
    use RefusalKind::{GuestUnresponsive, NoLease, NoSuchVm, Paused, StaleGeneration};
    error.is_unsent()
        || matches!(
            error.refusal(),
            Some(NoSuchVm | StaleGeneration | Paused | NoLease | GuestUnresponsive)
        )
}
