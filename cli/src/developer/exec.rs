//! `bulkhead run`, `sandbox exec` and `sandbox shell`: a command in a sandbox that behaves like a
//! local one.

use std::{
    convert::Infallible,
    future,
    io::{self, IsTerminal},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use bulkhead_protocol::{CommandId, SandboxId};
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncWrite, AsyncWriteExt},
    signal::unix::{SignalKind, signal},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    Client,
    client::{Call, Problem},
    event_stream::EventStream,
    given, object,
    output::{complain, reader_left},
    sandbox::Shape,
    terminal::{self, RawMode},
    variable,
};
use crate::signals::stop_token;

/// The codes of `timeout(1)`, and a shell's for Ctrl-C.
const TIMED_OUT: u8 = 124;
const OUR_FAILURE: u8 = 125;
const INTERRUPTED: u8 = 130;
/// How long a command has to end by itself after Ctrl-C, or after its input broke off.
const GRACE: Duration = Duration::from_secs(5);

#[derive(Debug, clap::Args)]
pub struct Run {
    #[command(flatten)]
    shape: Shape,
    #[command(flatten)]
    invocation: Invocation,
}

#[derive(Debug, clap::Args)]
pub struct Exec {
    sandbox: SandboxId,
    #[command(flatten)]
    invocation: Invocation,
}

#[derive(Debug, clap::Args)]
pub struct Shell {
    sandbox: SandboxId,
    #[command(flatten)]
    setting: Setting,
}

#[derive(Debug, clap::Args)]
struct Invocation {
    #[command(flatten)]
    setting: Setting,
    /// Kill the command after this long
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<u32>,
    /// Run it on a terminal
    #[arg(short, long)]
    tty: bool,
    /// Leave standard input alone
    #[arg(short, long, conflicts_with = "tty")]
    no_stdin: bool,
    /// The program and its arguments; for a shell line, use `sh -c LINE`
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

#[derive(Debug, clap::Args)]
struct Setting {
    /// Set a variable; NAME alone passes on your own
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = variable)]
    env: Vec<(String, String)>,
    /// Work in this directory [default: the user's home]
    #[arg(long, value_name = "DIR")]
    cwd: Option<String>,
    /// Act as this user [default: user]
    #[arg(short, long)]
    user: Option<String>,
}

/// Keeps our own failures apart from the command's.
pub fn exit_code(outcome: Result<u8>) -> ExitCode {
    outcome.map(ExitCode::from).unwrap_or_else(|error| {
        reader_left(&error).unwrap_or_else(|| {
            complain(&error);
            OUR_FAILURE.into()
        })
    })
}

impl Run {
    pub async fn run(self, client: &Client) -> Result<u8> {
        // From here on Ctrl-C waits for the sandbox's id, so that it can be deleted.
        let stop = stop_token()?;
        // The idle time-out cleans up if this process is killed outright.
        let disposable = json!({ "on_idle": "delete", "rolling_snapshots": false });
        let sandbox = client.create(&self.shape.request(disposable)).await?;
        let outcome = self.invocation.run(client, sandbox, &stop).await;
        let deleted = client.delete(sandbox).await;
        if let (Err(error), Err(_)) = (&outcome, &deleted) {
            complain(error);
        }
        deleted.and(outcome)
    }
}

impl Exec {
    pub async fn run(self, client: &Client) -> Result<u8> {
        self.invocation
            .run(client, self.sandbox, &stop_token()?)
            .await
    }
}

impl Shell {
    pub async fn run(self, client: &Client) -> Result<u8> {
        // A terminal has no end of file, so the shell would wait for ever after piped input.
        ensure!(
            io::stdin().is_terminal(),
            "a shell needs a terminal: for a script, use `bulkhead sandbox exec {} -- bash`",
            self.sandbox
        );
        let login = Invocation {
            setting: self.setting,
            timeout: None,
            tty: true,
            no_stdin: false,
            command: Vec::new(),
        };
        login.run(client, self.sandbox, &stop_token()?).await
    }
}

impl Invocation {
    fn request(&self) -> Value {
        given(json!({
            "command": (!self.command.is_empty()).then(|| quote(&self.command)),
            "env": object(&self.setting.env),
            "cwd": self.setting.cwd,
            "user": self.setting.user,
            "timeout_s": self.timeout.unwrap_or(0),
            "stdin": (!self.no_stdin).then_some(true),
            "terminal": self.tty.then(terminal::size),
        }))
    }

    async fn run(
        &self,
        client: &Client,
        sandbox: SandboxId,
        stop: &CancellationToken,
    ) -> Result<u8> {
        if stop.is_cancelled() {
            return Ok(INTERRUPTED);
        }
        let start = client
            .sandbox(Method::POST, sandbox, "commands")
            .query("encoding", "base64");
        let mut events = start.json(&self.request()).events().await?;
        let id = CommandId::deserialize(&events.next().await?.data["id"])?;
        let remote = Remote {
            client,
            sandbox,
            id,
        };

        let interactive = self.tty && io::stdin().is_terminal();
        let outcome = async {
            let _raw = interactive.then(RawMode::enter).transpose()?;
            tokio::select! {
                code = relay_output(&mut events) => code.map(Some),
                Err(error) = remote.relay_input(), if !self.no_stdin => Err(error),
                Err(error) = remote.relay_size(), if interactive => Err(error),
                () = remote.relay_stop(stop, self.tty) => Ok(None),
            }
        };
        let outcome = outcome.await;
        if !matches!(outcome, Ok(Some(_))) {
            remote.signal("KILL").await;
        }
        outcome.map(|code| code.unwrap_or(INTERRUPTED))
    }
}

/// Makes a shell line in which every word stays a word, even one like `if` or `{a,b}`.
fn quote(words: &[String]) -> String {
    let quoted = words
        .iter()
        .map(|word| format!("'{}'", word.replace('\'', r"'\''")));
    quoted.collect::<Vec<_>>().join(" ")
}

/// Returns the exit code.
async fn relay_output(events: &mut EventStream) -> Result<u8> {
    let (mut stdout, mut stderr) = (tokio::io::stdout(), tokio::io::stderr());
    loop {
        let event = events.next().await?;
        match event.name.as_str() {
            "stdout" => write(&mut stdout, &event.data).await?,
            "stderr" => write(&mut stderr, &event.data).await?,
            "gap" => bail!(
                "{} bytes of output were lost to a faster reader",
                event.data["bytes"]
            ),
            "exit" if event.data["timed_out"] == true => {
                complain(&anyhow!("the command timed out"));
                return Ok(TIMED_OUT);
            }
            "exit" => return Ok(u8::deserialize(&event.data["exit_code"])?),
            _ => {}
        }
    }
}

async fn write(stream: &mut (impl AsyncWrite + Unpin), output: &Value) -> Result<()> {
    let bytes = BASE64_STANDARD.decode(<&str>::deserialize(&output["data"])?)?;
    stream.write_all(&bytes).await?;
    Ok(stream.flush().await?)
}

/// A command that has started.
struct Remote<'a> {
    client: &'a Client,
    sandbox: SandboxId,
    id: CommandId,
}

impl Remote<'_> {
    fn post(&self, route: &str) -> Call {
        self.client.sandbox(
            Method::POST,
            self.sandbox,
            &format!("commands/{}/{route}", self.id),
        )
    }

    /// The command may have ended already, or the appliance may be gone.
    async fn signal(&self, name: &str) {
        let _ = timeout(
            GRACE,
            self.post("signal").json(&json!({ "signal": name })).send(),
        )
        .await;
    }

    async fn relay_input(&self) -> Result<()> {
        let call = self.post("stdin").query("close", true);
        match call.stdin().send().await {
            // A command is free not to read all of its input.
            Err(error) if !Problem::is(&error, "conflict") => {
                sleep(GRACE).await;
                Err(error).context("cannot pass on standard input")
            }
            _ => Ok(()),
        }
    }

    async fn relay_size(&self) -> Result<Infallible> {
        let mut changes = signal(SignalKind::window_change())?;
        while changes.recv().await.is_some() {
            // A wrong size is no reason to end the session.
            let _ = self
                .post("resize")
                .json(&json!(terminal::size()))
                .send()
                .await;
        }
        future::pending().await
    }

    /// Ends once the command has been asked to stop, and has had its time.
    async fn relay_stop(&self, stop: &CancellationToken, on_terminal: bool) {
        stop.cancelled().await;
        self.signal(if on_terminal { "HUP" } else { "INT" }).await;
        sleep(GRACE).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arguments_stay_arguments() {
        let words = [
            "printf", "[%s]", "", "a b", "it's", "$HOME;*", "{a,b}", "\\\n",
        ]
        .map(String::from);
        let shell = std::process::Command::new("bash")
            .args(["-c", &quote(&words)])
            .output();
        assert_eq!(
            shell.unwrap().stdout,
            b"[][a b][it's][$HOME;*][{a,b}][\\\n]"
        );
    }
}
