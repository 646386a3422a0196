//! Commands.

use std::collections::BTreeMap;

use bulkhead_protocol::{CommandId, guest::OutputStream};
use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::ToSchema;

use super::{
    Context, DEFAULT_TIMEOUT_S, DONE, Done, Effect, Id, MAX_TIMEOUT_S, Tool, excerpt::Excerpt,
};
use crate::{
    Error, Result,
    api::extract::deserialize,
    commands::{Commands, Ending, Event, Output, Signal},
    guest::Wire,
    sandboxes::within,
};

#[derive(Serialize, ToSchema)]
pub(super) struct Outcome {
    command_id: String,
    /// 0 is success. Null while the command runs.
    exit_code: Option<i32>,
    /// It was killed at its `timeout_s`.
    timed_out: bool,
    stdout: String,
    stderr: String,
    /// Some output is left out. To see all, redirect it to a file and use read_file.
    truncated: bool,
    /// The `offset` at which get_command_output gives only newer output.
    next_offset: u64,
}

impl Outcome {
    async fn of(mut output: Output<impl Wire>) -> Result<Self> {
        let (mut stdout, mut stderr) = (Excerpt::default(), Excerpt::default());
        let (mut ending, mut has_gap) = (Ending::default(), false);
        while let Some(event) = output.next().await? {
            match event {
                Event::Exit(exit) => ending = exit,
                Event::Data {
                    stream,
                    bytes,
                    skipped,
                } => {
                    has_gap |= skipped > 0;
                    match stream {
                        OutputStream::Stdout => stdout.push(&bytes),
                        OutputStream::Stderr => stderr.push(&bytes),
                    }
                }
            }
        }
        Ok(Self {
            command_id: output.command.to_string(),
            exit_code: ending.exit_code,
            timed_out: ending.timed_out,
            stdout: stdout.text(),
            stderr: stderr.text(),
            truncated: has_gap || stdout.is_cut() || stderr.is_cut(),
            next_offset: output.offset,
        })
    }
}

/// Run a shell command in a sandbox, and get its exit code and output. Each call has a new shell:
/// files and processes last, but `cd` and `export` do not. Of long output, the first and the last
/// 16 KiB are returned. For a server or a long job, set `background` and use get_command_output.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Run {
    #[schema(inline)]
    sandbox_id: Id,
    /// A shell line or script, such as `python3 main.py && ls -l`.
    command: String,
    /// The folder to run in. The default is the template's, or the user's home.
    cwd: Option<String>,
    /// Further environment variables.
    env: Option<BTreeMap<String, String>>,
    /// Whom to run as, such as `root`. The default is the template's user.
    user: Option<String>,
    /// Text for its standard input.
    stdin: Option<String>,
    /// Seconds until it is killed: 60 by default, and at most 3600. In the background, never by
    /// default.
    timeout_s: Option<u32>,
    /// Return at once, and leave it running.
    background: Option<bool>,
}

impl Tool for Run {
    const NAME: &str = "run_command";
    const TITLE: &str = "Run a command";
    const EFFECT: Effect = Effect::Anything;
    type Output = Outcome;

    async fn call(mut self, cx: Context) -> Result<Outcome> {
        let background = self.background == Some(true);
        if !background {
            let timeout = self.timeout_s.get_or_insert(DEFAULT_TIMEOUT_S);
            within("timeout_s", *timeout, 1..=MAX_TIMEOUT_S)?;
        }
        let commands = Commands::new(cx.app.clone(), cx.caller, self.sandbox_id.get()?);
        let new = deserialize(json!({
            "command": self.command, "cwd": self.cwd, "env": self.env, "user": self.user,
            "stdin": self.stdin, "timeout_s": self.timeout_s, "background": background,
        }))?;
        let output = commands.start(new, false).await?;
        let command = output.command;
        let (finished, has_finished) = tokio::sync::oneshot::channel::<()>();
        // Hanging up is how a client cancels.
        cx.app.tasks.spawn(async move {
            if has_finished.await.is_err()
                && let Err(error) = commands.signal(command, Signal::KILL).await
            {
                tracing::info!(%command, %error, "cannot kill a cancelled command");
            }
        });
        let outcome = Outcome::of(output).await;
        _ = finished.send(());
        outcome
    }
}

/// Get the output so far of a command from run_command, and its exit code if it has ended. It does
/// not wait.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Look {
    #[schema(inline)]
    sandbox_id: Id,
    /// From run_command.
    command_id: String,
    /// The `next_offset` of the call before. By default, from the start.
    offset: Option<u64>,
}

impl Tool for Look {
    const NAME: &str = "get_command_output";
    const TITLE: &str = "Get a command's output";
    const EFFECT: Effect = Effect::Reads;
    type Output = Outcome;

    async fn call(self, cx: Context) -> Result<Outcome> {
        let commands = Commands::new(cx.app, cx.caller, self.sandbox_id.get()?);
        let (command, offset) = (parse(&self.command_id)?, self.offset.unwrap_or(0));
        Outcome::of(commands.attach(command, offset, false).await?).await
    }
}

/// Kill a background command, and every process that it started.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Kill {
    #[schema(inline)]
    sandbox_id: Id,
    /// From run_command.
    command_id: String,
}

impl Tool for Kill {
    const NAME: &str = "kill_command";
    const TITLE: &str = "Kill a command";
    const EFFECT: Effect = Effect::Destroys;
    type Output = Done;

    async fn call(self, cx: Context) -> Result<Done> {
        let commands = Commands::new(cx.app, cx.caller, self.sandbox_id.get()?);
        commands
            .signal(parse(&self.command_id)?, Signal::KILL)
            .await?;
        Ok(DONE)
    }
}

fn parse(id: &str) -> Result<CommandId> {
    id.parse().map_err(|_| Error::not_found("command"))
}
