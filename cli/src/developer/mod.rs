//! The developer's commands. They use the public API and nothing else, so they work from any host.

mod client;
mod copy;
mod event_stream;
mod events;
mod exec;
mod forward;
mod lineage;
pub mod output;
mod sandbox;
mod snapshot;
pub mod template;
mod terminal;
mod volume;

use std::process::ExitCode;

use anyhow::Result;
pub use client::{Client, Problem};
pub use output::complain;
use serde_json::Value;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Run a command in a new sandbox, then delete the sandbox
    Run(exec::Run),
    /// Create, use and manage sandboxes
    #[command(subcommand)]
    Sandbox(sandbox::Command),
    /// List and delete snapshots
    #[command(subcommand)]
    Snapshot(snapshot::Command),
    /// Manage disks that outlive sandboxes
    #[command(subcommand)]
    Volume(volume::Command),
    /// Show what has happened to your sandboxes
    Events(events::Events),
}

impl Command {
    pub async fn run(self) -> Result<ExitCode> {
        let client = Client::from_env()?;
        let outcome = match self {
            Self::Run(run) => Ok(exec::exit_code(run.run(&client).await)),
            Self::Sandbox(command) => command.run(&client).await,
            Self::Snapshot(command) => command.run(&client).await,
            Self::Volume(command) => command.run(&client).await,
            Self::Events(events) => events.run(&client).await.map(|()| ExitCode::SUCCESS),
        };
        outcome.or_else(|error| output::reader_left(&error).ok_or(error))
    }
}

/// Parses `NAME=VALUE`.
fn pair(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("it has no `=`")?;
    Ok((name.into(), value.into()))
}

/// Parses `NAME=VALUE`, or takes the value of `NAME` from our own environment, which keeps a
/// secret out of the process list.
fn variable(text: &str) -> Result<(String, String), &'static str> {
    pair(text).or_else(|_| {
        let value = std::env::var(text).or(Err("it has no `=`, and no such variable is set"))?;
        Ok((text.into(), value))
    })
}

/// Leaves out the options that were not given, so that the server's defaults apply.
fn given(mut body: Value) -> Value {
    if let Some(fields) = body.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    body
}

fn object(pairs: &[(String, String)]) -> Option<Value> {
    (!pairs.is_empty()).then(|| pairs.iter().cloned().collect())
}

/// Acts on every item even if some fail, as `rm` does.
async fn each<T>(items: Vec<T>, act: impl AsyncFn(T) -> Result<()>) -> ExitCode {
    let mut code = ExitCode::SUCCESS;
    for item in items {
        if let Err(error) = act(item).await {
            output::complain(&error);
            code = ExitCode::FAILURE;
        }
    }
    code
}
