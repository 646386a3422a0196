//! JSON-RPC, and which of the protocol's revisions a request speaks.

use axum::{
    Json,
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use crate::{Code, Error};

/// Newest first. All but the first begin with `initialize`.
pub(super) const VERSIONS: [&str; 4] = ["2026-07-28", "2025-11-25", "2025-06-18", "2025-03-26"];
const VERSION_HEADER: &str = "MCP-Protocol-Version";
const VERSION_KEY: &str = "io.modelcontextprotocol/protocolVersion";
const CAPABILITIES_KEY: &str = "io.modelcontextprotocol/clientCapabilities";

const PARSE_ERROR: i32 = -32700;
const INVALID_REQUEST: i32 = -32600;
const METHOD_NOT_FOUND: i32 = -32601;
const INVALID_PARAMS: i32 = -32602;
const HEADER_MISMATCH: i32 = -32020;
const UNSUPPORTED_VERSION: i32 = -32022;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Era {
    Handshake,
    /// Each request names its revision, and repeats its method in a header.
    Stateless,
}

pub(super) struct Message {
    /// A notification has none.
    pub id: Option<Value>,
    pub method: String,
    /// An object, or null.
    pub params: Value,
}

impl Message {
    /// `json` is an object.
    pub fn read(mut json: Value) -> Result<Self, Fault> {
        let (id, params) = (json.get("id").cloned(), json["params"].take());
        let is_sound = json["jsonrpc"] == "2.0"
            && id
                .as_ref()
                .is_none_or(|id| id.is_string() || id.is_number())
            && (params.is_object() || params.is_null());
        match json["method"].take() {
            Value::String(method) if is_sound => Ok(Self { id, method, params }),
            _ => Err(Fault::new(
                INVALID_REQUEST,
                "the body is no JSON-RPC 2.0 request",
            )),
        }
    }

    pub fn era(&self, headers: &HeaderMap) -> Result<Era, Fault> {
        let (sent, meta) = (header(headers, VERSION_HEADER), &self.params["_meta"]);
        let has_handshake = |version: &str| VERSIONS[1..].contains(&version);
        let Some(version) = meta.get(VERSION_KEY) else {
            return match sent.as_deref() {
                _ if self.method == "initialize" => Ok(Era::Handshake),
                // The oldest revision has no such header.
                None => Ok(Era::Handshake),
                Some(sent) if has_handshake(sent) => Ok(Era::Handshake),
                Some(sent) if sent == VERSIONS[0] => Err(Fault::lacks(VERSION_KEY)),
                Some(sent) => Err(Fault::unsupported(sent)),
            };
        };
        let name = self
            .params
            .get("name")
            .filter(|_| self.method == "tools/call");
        let method = json!(self.method);
        let mirrored = [(VERSION_HEADER, version), ("Mcp-Method", &method)];
        // A proxy may have decided by the headers what the body would then do.
        for (name, value) in mirrored
            .into_iter()
            .chain(name.map(|name| ("Mcp-Name", name)))
        {
            if header(headers, name).is_none_or(|sent| *value != sent) {
                let message = format!("the header `{name}` must be sent once, and match the body");
                return Err(Fault::new(HEADER_MISMATCH, message));
            }
        }
        match version.as_str().unwrap_or_default() {
            version if has_handshake(version) => Ok(Era::Handshake),
            version if version != VERSIONS[0] => Err(Fault::unsupported(version)),
            _ if !meta[CAPABILITIES_KEY].is_object() => Err(Fault::lacks(CAPABILITIES_KEY)),
            _ => Ok(Era::Stateless),
        }
    }
}

/// None unless it was sent exactly once.
fn header(headers: &HeaderMap, name: &str) -> Option<String> {
    let [value] = Vec::from_iter(headers.get_all(name))[..] else {
        return None;
    };
    let text = value.to_str().ok()?;
    match text
        .strip_prefix("=?base64?")
        .and_then(|rest| rest.strip_suffix("?="))
    {
        Some(encoded) => String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok(),
        None => Some(text.into()),
    }
}

/// The revision that `initialize` asked for, or else the newest that has it.
pub(super) fn agree(asked: &Value) -> &'static str {
    let known = VERSIONS[1..].iter().find(|version| asked == *version);
    known.unwrap_or(&VERSIONS[1])
}

pub(super) fn success(id: &Value, result: Value) -> Response {
    Json(json!({ "jsonrpc": "2.0", "id": id, "result": result })).into_response()
}

/// An error of the protocol. A tool's failure is a result, so that the model reads it.
pub(super) struct Fault {
    status: StatusCode,
    error: Value,
}

impl Fault {
    fn new(code: i32, message: impl Into<String>) -> Self {
        Self {
            status: StatusCode::BAD_REQUEST,
            error: json!({ "code": code, "message": message.into() }),
        }
    }

    fn with_status(self, status: StatusCode) -> Self {
        Self { status, ..self }
    }

    fn lacks(key: &str) -> Self {
        Self::new(INVALID_PARAMS, format!("`params._meta` lacks `{key}`"))
    }

    fn unsupported(version: &str) -> Self {
        let mut fault = Self::new(UNSUPPORTED_VERSION, "this protocol version is not served");
        fault.error["data"] = json!({ "supported": VERSIONS, "requested": version });
        fault
    }

    pub fn no_such_tool() -> Self {
        Self::new(
            INVALID_PARAMS,
            "there is no such tool; tools/list names them",
        )
        .with_status(StatusCode::OK)
    }

    /// To a client with a handshake, 404 would say that its session has ended.
    pub fn no_such_method(era: Era) -> Self {
        Self::new(
            METHOD_NOT_FOUND,
            "there is no such method; this server has only tools",
        )
        .with_status(match era {
            Era::Handshake => StatusCode::OK,
            Era::Stateless => StatusCode::NOT_FOUND,
        })
    }

    pub fn reply(self, id: &Value) -> Response {
        let body = json!({ "jsonrpc": "2.0", "id": id, "error": self.error });
        (self.status, Json(body)).into_response()
    }
}

/// Of a body that cannot be read.
impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        let code = match error.code {
            Code::MalformedJson => PARSE_ERROR,
            _ => INVALID_REQUEST,
        };
        Self::new(code, error.detail).with_status(error.code.status())
    }
}
