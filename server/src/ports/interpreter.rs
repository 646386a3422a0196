//! Running one cell in a sandbox's code interpreter, for callers within the server.

use std::{future::pending, time::Duration};

use axum::{body::Body, extract::Request, http::header};
use bulkhead_protocol::SandboxId;
use futures::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::timeout;
use tokio_util::{
    codec::{FramedRead, LinesCodec, LinesCodecError},
    io::StreamReader,
};

use super::{INTERPRETER_PORT, proxy, socket::Socket};
use crate::{
    App, Caller, Code, Error, Result,
    audit::{self, Entry},
    guest::nonsense,
    sandboxes,
};

pub const TEMPLATE: &str = bulkhead_protocol::node::INTERPRETER_TEMPLATE;
const MAX_CODE_BYTES: usize = 1024 * 1024;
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

#[derive(Debug, Default, Serialize)]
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
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Display {
    pub text: Option<String>,
    pub html: Option<String>,
    pub markdown: Option<String>,
    pub svg: Option<String>,
    pub png: Option<String>,
    pub jpeg: Option<String>,
    pub is_main_result: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Raised {
    pub name: String,
    pub value: String,
    pub traceback: String,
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
    let entry = Entry::new("code.run", id).secret(app, caller.tenant, &body);
    audit::record_alone(app, caller.tenant, &caller.actor(), entry.await?).await?;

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
