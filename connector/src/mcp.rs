//! Reads requests to an MCP server over Streamable HTTP. Each is judged alone: since the revision
//! of 2026-07-28 there need be no `initialize`.

use std::collections::{BTreeMap, BTreeSet};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::value::RawValue;

use super::{
    BaseUrl, Definition, Intent, Invalid, Refusal, Tool,
    body::{self, Entries},
    draft::{Auth, Draft},
    request::{Request, fold},
};

/// The colon keeps them apart from a server's own tools.
const RESOURCES: &str = "mcp:resources";
const PROMPTS: &str = "mcp:prompts";
const MAX_TOOL_NAME_BYTES: usize = 128;

const MEMBERS: [&str; 6] = ["jsonrpc", "id", "method", "params", "result", "error"];
/// The tasks are those that permitted calls began.
const PROTOCOL_METHODS: [&str; 8] = [
    "initialize",
    "logging/setLevel",
    "ping",
    "server/discover",
    "tasks/cancel",
    "tasks/get",
    "tasks/result",
    "tools/list",
];

/// A tool with any other name cannot be called.
pub fn is_mcp_tool_name(name: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_-./".contains(c);
    (1..=MAX_TOOL_NAME_BYTES).contains(&name.len()) && name.chars().all(is_allowed)
}

/// The file for the MCP server at `url`, with a bearer `token` or `none`.
pub fn mcp_file(name: &str, url: &BaseUrl) -> Result<String, Invalid> {
    let draft = Draft {
        name: name.into(),
        base_url: Some(url.to_string()),
        mcp: Some(true),
        auth: Auth::usual(),
        ..Draft::default()
    };
    draft.write()
}

pub fn tools() -> Vec<Tool> {
    let tool = |name: &str, description: &str| Tool {
        name: name.into(),
        description: description.into(),
        ..Tool::default()
    };
    vec![
        tool(
            RESOURCES,
            "List, read and watch all of the server's resources.",
        ),
        tool(PROMPTS, "List and get all of the server's prompts."),
    ]
}

pub fn classify<'a>(
    definition: &'a Definition,
    request: &Request,
    body: Option<&[u8]>,
) -> Result<Intent<'a>, Refusal> {
    // Calls on a WebSocket would pass unread.
    if !request.query.is_empty() || request.header("upgrade")?.is_some() {
        return Err(Refusal::Malformed(
            "an MCP request has no query and no upgrade",
        ));
    }
    let Some(body) = body else {
        return Ok(Intent::NeedsBody);
    };
    let message = match request.method {
        "POST" => Object::message(request, body)?,
        // These open the server's stream and end a session.
        "GET" | "DELETE" if body.is_empty() => Object::default(),
        _ => return Err(Refusal::NoTool),
    };
    let method = message.text("method")?;
    check_header(request, "mcp-method", method.as_deref())?;
    let Some(method) = method else {
        check_header(request, "mcp-name", None)?;
        return Ok(Intent::McpProtocol);
    };

    let params = message.object("params")?;
    let tool = |name| {
        definition
            .tool(name)
            .map(Intent::Tool)
            .ok_or(Refusal::NoTool)
    };
    match method.as_str() {
        "tools/call" => {
            let name = params.text("name")?.filter(|name| is_mcp_tool_name(name));
            check_header(request, "mcp-name", name.as_deref())?;
            name.map(Intent::McpTool).ok_or(Refusal::NoTool)
        }
        "completion/complete" => match params.object("ref")?.text("type")?.as_deref() {
            Some("ref/prompt") => tool(PROMPTS),
            Some("ref/resource") => tool(RESOURCES),
            _ => Err(Refusal::NoTool),
        },
        "subscriptions/listen" => {
            let filter = params.object("notifications")?;
            let is_harmless =
                |name: &String| plain(name).ends_with("listchanged") || name == "taskIds";
            if filter.0.keys().all(is_harmless) {
                return Ok(Intent::McpProtocol);
            }
            tool(RESOURCES)
        }
        _ if !method
            .chars()
            .all(|c| c.is_ascii_alphabetic() || "/_".contains(c)) =>
        {
            Err(Refusal::NoTool)
        }
        method if method.starts_with("resources/") => tool(RESOURCES),
        method if method.starts_with("prompts/") => tool(PROMPTS),
        method if method.starts_with("notifications/") || PROTOCOL_METHODS.contains(&method) => {
            Ok(Intent::McpProtocol)
        }
        _ => Err(Refusal::NoTool),
    }
}

/// A router in front of the server may go by these headers.
fn check_header(request: &Request, name: &str, in_body: Option<&str>) -> Result<(), Refusal> {
    let Some(value) = request.header(name)? else {
        return Ok(());
    };
    let wrapped = |text| format!("=?base64?{}?=", BASE64_STANDARD.encode(text));
    if !in_body.is_some_and(|text| value == text || value == wrapped(text)) {
        return Err(Refusal::Malformed("an `Mcp-` header and the body disagree"));
    }
    Ok(())
}

/// A JSON object in which no parser could take one member for another.
#[derive(Default)]
struct Object<'a>(BTreeMap<String, &'a RawValue>);

impl<'a> Object<'a> {
    fn message(request: &Request, body: &'a [u8]) -> Result<Self, Refusal> {
        body::check_plain(request)?;
        let kind = request.header("content-type")?.unwrap_or_default();
        let kind = kind.split(';').next().unwrap_or_default().trim();
        if !kind.eq_ignore_ascii_case("application/json") {
            return Err(Refusal::Malformed(
                "an MCP message is sent as application/json",
            ));
        }
        if body.trim_ascii_start().starts_with(b"[") {
            return Err(Refusal::Malformed(
                "send one MCP message at a time, not a batch",
            ));
        }
        let message = Self::parse(body)?;
        let is_reply = ["result", "error"]
            .iter()
            .any(|name| message.0.contains_key(*name));
        let is_known = message
            .0
            .keys()
            .all(|name| MEMBERS.contains(&name.as_str()));
        if !is_known || is_reply == message.0.contains_key("method") {
            return Err(Refusal::Malformed("the body is not a JSON-RPC message"));
        }
        Ok(message)
    }

    fn parse(json: &'a [u8]) -> Result<Self, Refusal> {
        let malformed = Refusal::Malformed("an MCP message and its `params` are JSON objects");
        let Entries(members) = serde_json::from_slice(json).or(Err(malformed))?;
        let names = BTreeSet::from_iter(members.iter().map(|(name, _)| plain(name)));
        if names.len() != members.len() {
            return Err(Refusal::Malformed("the message has a member twice"));
        }
        Ok(Self(members.into_iter().collect()))
    }

    /// A member that only some servers would find under this name is refused.
    fn json(&self, name: &str) -> Result<Option<&'a str>, Refusal> {
        match self.0.iter().find(|(own, _)| plain(own) == plain(name)) {
            Some((own, _)) if own != name => {
                Err(Refusal::Malformed("a member's name is misspelled"))
            }
            found => Ok(found.map(|(_, value)| value.get())),
        }
    }

    fn object(&self, name: &str) -> Result<Self, Refusal> {
        let value = self.json(name)?.filter(|&json| json != "null");
        value.map_or(Ok(Self::default()), |json| Self::parse(json.as_bytes()))
    }

    fn text(&self, name: &str) -> Result<Option<String>, Refusal> {
        let text = self.json(name)?.map(serde_json::from_str);
        text.transpose().or(Err(Refusal::Malformed(
            "a method or a name is not a string",
        )))
    }
}

/// Go matches members in any case, and optionally without `_` and `-`. C stops at a NUL.
fn plain(name: &str) -> String {
    fold(name.split('\0').next().unwrap_or_default()).replace(['_', '-'], "")
}
