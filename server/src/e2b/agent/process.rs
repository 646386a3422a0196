//! `process.Process`: commands and terminals, which E2B knows by their pid.

use std::pin::pin;

use axum::{Router, body::Body, http::HeaderMap, response::Response, routing::post};
use base64::{Engine, prelude::BASE64_STANDARD};
use bulkhead_protocol::{Env, guest::OutputStream};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, future::ready, stream};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};

use super::{
    Session,
    rpc::{self, Next},
};
use crate::{
    App, Code, Error, Result,
    api::extract::{Json, LargeJson},
    commands::{Command, Ending, Event, NewCommand, Output, Signal, Size, Stdin},
    node_client::Tunnel,
};

/// What the SDKs run everything with. An image without it gets its `/bin/sh`.
const SHELL: &str = "/bin/bash";

pub fn routes() -> Router<App> {
    Router::new()
        .route("/process.Process/Start", post(start))
        .route("/process.Process/Connect", post(connect))
        .route("/process.Process/List", post(list))
        .route("/process.Process/SendInput", post(send_input))
        .route("/process.Process/StreamInput", post(stream_input))
        .route("/process.Process/CloseStdin", post(close_stdin))
        .route("/process.Process/SendSignal", post(send_signal))
        .route("/process.Process/Update", post(resize))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Start {
    process: Program,
    pty: Option<Pty>,
    stdin: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Program {
    cmd: String,
    #[serde(default)]
    args: Vec<String>,
    envs: Option<Env>,
    cwd: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Pty {
    size: Size,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Selector {
    #[serde(default)]
    pid: u32,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Selected {
    process: Selector,
}

impl Program {
    /// The shell line, and whether the profiles come before it.
    fn line(&self) -> (Option<String>, bool) {
        let arguments: Vec<_> = self.args.iter().map(String::as_str).collect();
        match (&*self.cmd, &arguments[..]) {
            (SHELL, ["-i", "-l"]) => (None, false),
            // The SDKs' empty command succeeds.
            (SHELL, ["-l", "-c", ""]) => (Some(":".into()), true),
            (SHELL, ["-l", "-c", line]) => (Some((*line).to_owned()), true),
            (program, _) => {
                let words = shell_words::join([program].into_iter().chain(arguments));
                (Some(format!("exec {words}")), false)
            }
        }
    }
}

async fn start(session: Session, headers: HeaderMap, body: Body) -> Result<Response> {
    let Start {
        process,
        pty,
        stdin,
    } = rpc::request(body).await?;
    let ((command, login), is_terminal) = (process.line(), pty.is_some());
    let new = NewCommand {
        command,
        login,
        env: process.envs,
        cwd: process.cwd.filter(|cwd| !cwd.is_empty()),
        user: session.user.clone(),
        timeout_s: Some(timeout_s(&headers)?),
        background: false,
        stdin: Some(Stdin::Open(stdin != Some(false))),
        terminal: pty.map(|pty| pty.size),
    };
    Ok(events(
        session.commands().start(new, true).await?,
        is_terminal,
    ))
}

/// The call's deadline is the command's too.
fn timeout_s(headers: &HeaderMap) -> Result<f64> {
    let Some(value) = headers.get("connect-timeout-ms") else {
        return Ok(0.0);
    };
    let ms = value.to_str().ok().and_then(|ms| ms.parse::<f64>().ok());
    let ms = ms.ok_or_else(|| Error::invalid("`Connect-Timeout-Ms` must be a number"))?;
    Ok(ms / 1000.0)
}

/// Only what it writes from now on.
async fn connect(session: Session, body: Body) -> Result<Response> {
    let Selected { process } = rpc::request(body).await?;
    let commands = session.commands();
    let command = commands.find(process.pid).await?;
    let output = commands.attach(command.id, command.output_bytes, true);
    Ok(events(output.await?, command.terminal))
}

fn events(output: Output<Tunnel>, is_terminal: bool) -> Response {
    let event = |event| Next::Message(json!({ "event": event }));
    let started = event(json!({ "start": { "pid": output.pid } }));
    let rest = stream::try_unfold((output, true), move |(mut output, is_first)| async move {
        let next = output.next().await?.map(|next| match next {
            Event::Data { skipped: 1.., .. } if !is_first => Next::Failure(
                "data_loss",
                "another reader of this command was faster, and some output is gone",
            ),
            Event::Data { stream, bytes, .. } => {
                let name = match stream {
                    _ if is_terminal => "pty",
                    OutputStream::Stdout => "stdout",
                    OutputStream::Stderr => "stderr",
                };
                event(json!({ "data": { name: BASE64_STANDARD.encode(bytes) } }))
            }
            Event::Exit(Ending {
                timed_out: true, ..
            }) => Next::Failure(
                "deadline_exceeded",
                "the command was killed at its time-out",
            ),
            Event::Exit(ending) => event(json!({ "end": end(ending) })),
        });
        Ok(next.map(|next| (next, (output, false))))
    });
    let keep_alive = json!({ "event": { "keepalive": {} } });
    rpc::replies(stream::iter([Ok(started)]).chain(rest), keep_alive)
}

fn end(ending: Ending) -> Value {
    let (code, status) = match (ending.signal, ending.exit_code.unwrap_or(-1)) {
        (Some(signal), _) => (-1, format!("signal: {}", String::from(signal))),
        (None, code) => (code, format!("exit status {code}")),
    };
    let mut end = json!({ "exitCode": code, "exited": ending.signal.is_none(), "status": status });
    if code != 0 {
        end["error"] = json!(status);
    }
    end
}

async fn list(session: Session) -> Result<Json<Value>> {
    let describe = |command: Command| {
        let args = match &*command.command {
            "" => json!(["-i", "-l"]),
            line => json!(["-l", "-c", line]),
        };
        let mut config = json!({ "cmd": SHELL, "args": args });
        if let Some(cwd) = command.cwd {
            config["cwd"] = json!(cwd);
        }
        json!({ "pid": command.pid, "config": config })
    };
    let running = session.commands().running().await?.into_iter();
    Ok(Json(
        json!({ "processes": running.map(describe).collect::<Value>() }),
    ))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SendInput {
    process: Selector,
    input: Input,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Input {
    Stdin(String),
    Pty(String),
}

impl Input {
    fn bytes(self) -> Result<Bytes> {
        let (Self::Stdin(encoded) | Self::Pty(encoded)) = self;
        let decoded = BASE64_STANDARD.decode(encoded).map(Bytes::from);
        decoded.map_err(|_| Error::invalid("`input` is not base64"))
    }
}

async fn send_input(
    session: Session,
    LargeJson(request): LargeJson<SendInput, { rpc::MAX_MESSAGE_BYTES }>,
) -> Result<Json<Value>> {
    let (commands, data) = (session.commands(), request.input.bytes()?);
    let command = commands.find(request.process.pid).await?;
    done(
        commands
            .input(command.id, stream::iter([Ok(data)]), false)
            .await,
    )
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum StreamInput {
    Start(Selected),
    Data { input: Input },
    Keepalive(IgnoredAny),
}

async fn stream_input(session: Session, body: Body) -> Result<Response> {
    let out_of_turn = || Error::invalid("`start` comes first, and once");
    let mut messages = pin!(rpc::requests(body));
    let Some(StreamInput::Start(Selected { process })) = messages.try_next().await? else {
        return Err(out_of_turn());
    };
    let data = messages.try_filter_map(|message| {
        ready(match message {
            StreamInput::Start(_) => Err(out_of_turn()),
            StreamInput::Data { input } => input.bytes().map(Some),
            StreamInput::Keepalive(_) => Ok(None),
        })
    });
    let commands = session.commands();
    let command = commands.find(process.pid).await?;
    commands.input(command.id, data, false).await?;
    Ok(rpc::replies(
        stream::iter([Ok(Next::Message(json!({})))]),
        Value::Null,
    ))
}

async fn close_stdin(session: Session, Json(request): Json<Selected>) -> Result<Json<Value>> {
    let commands = session.commands();
    let command = commands.find(request.process.pid).await?;
    done(commands.input(command.id, stream::empty(), true).await)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SendSignal {
    process: Selector,
    signal: SignalName,
}

#[derive(Deserialize)]
enum SignalName {
    #[serde(rename = "SIGNAL_SIGTERM")]
    Term,
    #[serde(rename = "SIGNAL_SIGKILL")]
    Kill,
}

async fn send_signal(session: Session, Json(request): Json<SendSignal>) -> Result<Json<Value>> {
    let signal = match request.signal {
        SignalName::Term => Signal::TERM,
        SignalName::Kill => Signal::KILL,
    };
    let commands = session.commands();
    let command = commands.find(request.process.pid).await?;
    match commands.signal(command.id, signal).await {
        // It has exited since.
        Err(error) if error.code == Code::Conflict => Err(Error::not_found("command")),
        signalled => done(signalled),
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Update {
    process: Selector,
    pty: Pty,
}

async fn resize(session: Session, Json(request): Json<Update>) -> Result<Json<Value>> {
    let commands = session.commands();
    let command = commands.find(request.process.pid).await?;
    done(commands.resize(command.id, request.pty.size).await)
}

fn done(outcome: Result<()>) -> Result<Json<Value>> {
    outcome.map(|()| Json(json!({})))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_arguments_of_another_shell_stay_text() {
        let program = json!({ "cmd": "/bin/my sh", "args": ["-c", "echo '$a'; b"] });
        let (line, login) = serde_json::from_value::<Program>(program).unwrap().line();
        let words = shell_words::split(&line.unwrap()).unwrap();
        assert_eq!(words, ["exec", "/bin/my sh", "-c", "echo '$a'; b"]);
        assert!(!login);
    }
}
