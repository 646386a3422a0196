//! What a guest says of its own health.

use std::time::Duration;

use bulkhead_protocol::{
    SandboxId,
    guest::{Reply, Request, Usage},
};

use super::{State, connect, connect_as};
use crate::{
    App, Caller, Result,
    guest::{PROMPTLY, nonsense, within},
};

const PING_PATIENCE: Duration = Duration::from_secs(10);

/// Oldest first. A sandbox that is not running has none, and is not woken.
pub async fn usage(app: &App, caller: &Caller, id: SandboxId) -> Result<Vec<Usage>> {
    let sandbox = super::get(app, caller, id).await?;
    if sandbox.state != State::Running {
        return Ok(Vec::new());
    }
    let guest = connect_as(app, caller.actor(), sandbox).await?;
    let Some(mut channel) = guest.open_if_awake(Request::Usage).await? else {
        return Ok(Vec::new());
    };
    match within(PROMPTLY, channel.reply()).await? {
        Reply::Usage { samples } if samples.len() <= Usage::MAX_SAMPLES => Ok(samples),
        _ => Err(nonsense()),
    }
}

pub async fn ping(app: &App, caller: &Caller, id: SandboxId) -> Result<()> {
    let mut channel = connect(app, caller, id).await?.open(Request::Ping).await?;
    within(PING_PATIENCE, channel.done()).await
}
