//! A sandbox's code interpreter: auditing cells, and running one for a caller within the server.

use std::{future::pending, time::Duration};

use axum::{
    body::Body,
    extract::Request,
    http::{Method, header},
};
use bulkhead_protocol::{SandboxId, TenantId};
use futures::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::timeout;
use tokio_util::{
    codec::{FramedRead, LinesCodec, LinesCodecError},
    io::StreamReader,
};

use super::{INTERPRETER_PORT, access::Pass, proxy, socket::Socket};
use crate::{
    Actor, App, Caller, Code, Error, Result,
    api::extract,
    audit::{self, Entry},
    guest::nonsense,
    sandboxes,
};

pub const TEMPLATE: &str = bulkhead_protocol::node::INTERPRETER_TEMPLATE;
const MAX_CODE_BYTES: usize = 1024 * 1024;
/// The interpreter's own limit.
const MAX_REQUEST_BYTES: usize = 32 * 1024 * 1024;
const MAX_OUTPUT_BYTES: usize = 16 * 1024 * 1024;
const MAX_REFUSAL_BYTES: usize = 4096;

#[derive(Debug)]
pub struct Cell {
    pub code: String,
    /// Python by default.
    pub language: Option<String>,
    /// In place of the language's default context.
    pub context_id: Option<String>,
    /// After this the cell is interrupted.
    pub timeout: Duration,
}

#[derive(Debug, Default)]
pub struct Execution {
    pub stdout: String,
    pub stderr: String,
    pub results: Vec<Display>,
    pub error: Option<Raised>,
    /// The cell was interrupted for having written too much.
    pub truncated: bool,
    pub timed_out: bool,
}

/// The cell's value, or something that it displayed. `png` and `jpeg` are in base64.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Display {
    pub text: Option<String>,
    pub markdown: Option<String>,
    pub png: Option<String>,
    pub jpeg: Option<String>,
}

#[derive(Debug, Deserialize)]
pub struct Raised {
    pub name: String,
    pub value: String,
    pub traceback: String,
}

/// What is audited of a cell: not `env_vars`, whose values are never recorded.
#[derive(Serialize, Deserialize)]
struct Sent {
    code: Option<String>,
    language: Option<String>,
    context_id: Option<String>,
    #[serde(skip_deserializing, skip_serializing_if = "std::ops::Not::not")]
    truncated: bool,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Line {
    Stdout {
        text: String,
    },
    Stderr {
        text: String,
    },
    Result(Display),
    Error(Raised),
    #[serde(other)]
    Other,
}

pub async fn run(app: &App, caller: &Caller, id: SandboxId, cell: Cell) -> Result<Execution> {
    if cell.code.len() > MAX_CODE_BYTES {
        let detail = format!("`code` is longer than {MAX_CODE_BYTES} bytes; upload it as a file");
        return Err(Error::new(Code::TooLarge, detail));
    }
    let guest = sandboxes::connect(app, caller, id).await?;
    let socket = Socket::open(app, &guest, INTERPRETER_PORT, true, "http").await;
    let socket = socket.map_err(|error| match error.code {
        Code::PortClosed => Error::invalid(format!(
            "this sandbox runs no code interpreter; create one from the template `{TEMPLATE}`"
        )),
        _ => error,
    })?;
    let body =
        json!({ "code": cell.code, "language": cell.language, "context_id": cell.context_id });
    record(app, caller.tenant, &caller.actor(), id, &body).await?;

    let request = Request::post("/execute")
        .header(header::HOST, "localhost")
        .header(header::CONTENT_TYPE, "application/json")
        .body(Body::from(body.to_string()))
        .map_err(Error::internal)?;
    let mut execution = Execution::default();
    match timeout(cell.timeout, execution.read(socket, request)).await {
        Ok(read) => read?,
        Err(_) => execution.timed_out = true,
    }
    Ok(execution)
}

/// A cell is audited as a command is, also when a client sends it to the port itself.
pub(super) async fn audited(app: &App, pass: &Pass, request: Request) -> Result<Request> {
    let is_cell = request.method() == Method::POST && request.uri().path() == "/execute";
    if pass.address.port != INTERPRETER_PORT || !is_cell {
        return Ok(request);
    }
    let (head, body) = request.into_parts();
    let body = extract::read(body, MAX_REQUEST_BYTES).await?;
    let mut sent: Sent = extract::parse(&body)?;
    if let Some(code) = &mut sent.code {
        sent.truncated = code.len() > MAX_CODE_BYTES;
        code.truncate(code.floor_char_boundary(MAX_CODE_BYTES));
    }
    record(
        app,
        pass.tenant,
        &pass.actor,
        pass.address.sandbox,
        &json!(sent),
    )
    .await?;
    Ok(Request::from_parts(head, body.into()))
}

async fn record(
    app: &App,
    tenant: TenantId,
    actor: &Actor,
    id: SandboxId,
    cell: &Value,
) -> Result<()> {
    let entry = Entry::new("code.run", id).secret(app, tenant, cell).await?;
    audit::record_alone(app, tenant, actor, entry).await
}

impl Execution {
    async fn read(&mut self, socket: Socket, request: Request) -> Result<()> {
        let (head, body) = (proxy::exchange(socket, request, pending()).await?).into_parts();
        if !head.status.is_success() {
            let text = axum::body::to_bytes(body, MAX_REFUSAL_BYTES).await;
            let text = String::from_utf8_lossy(&text.map_err(|_| nonsense())?).into_owned();
            return Err(Error::invalid(text));
        }
        let bytes = StreamReader::new(body.into_data_stream().map_err(std::io::Error::other));
        let mut lines = FramedRead::new(bytes, LinesCodec::new_with_max_length(MAX_OUTPUT_BYTES));
        let mut size = 0;
        while let Some(line) = lines.next().await {
            let line = match line {
                Ok(line) if size + line.len() <= MAX_OUTPUT_BYTES => line,
                Ok(_) | Err(LinesCodecError::MaxLineLengthExceeded) => {
                    self.truncated = true;
                    break;
                }
                Err(LinesCodecError::Io(_)) => {
                    let detail = "the connection to the sandbox broke while the code was running";
                    return Err(Error::new(Code::SandboxUnreachable, detail));
                }
            };
            size += line.len();
            match serde_json::from_str(&line).map_err(|_| nonsense())? {
                Line::Stdout { text } => self.stdout += &text,
                Line::Stderr { text } => self.stderr += &text,
                Line::Result(display) => self.results.push(display),
                Line::Error(raised) => self.error = Some(raised),
                Line::Other => {}
            }
        }
        Ok(())
    }
}
