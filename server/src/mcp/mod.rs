//! `POST /mcp`: sandboxes as the tools of a Model Context Protocol server.
//!
//! It keeps no session and answers each request with one JSON object, so any server can take any
//! request. It stands behind the gate of `/v1`, and its tools call the same subject modules.

mod rpc;
mod tools;

use axum::{
    Router,
    extract::State,
    http::{HeaderMap, StatusCode, Uri, header},
    response::{IntoResponse, Response},
    routing::post,
};
use serde_json::{Value, json};

use self::rpc::{Era, Fault, Message, VERSIONS};
use crate::{App, Caller, Code, Error, Result, api::extract::Json};

/// How long a client may keep the list of tools, which only an upgrade changes.
const CACHE_MS: u32 = 10 * 60 * 1000;
const INSTRUCTIONS: &str = "Each sandbox is a Linux virtual machine of its own, in which any code \
    is safe to run. Call create_sandbox once, pass its sandbox_id to the other tools, and call \
    delete_sandbox when the work is done. Files and processes last from call to call. A sandbox \
    reaches only the hosts that an administrator has allowed.";

pub(crate) fn routes() -> Router<App> {
    Router::new().route("/mcp", post(serve))
}

async fn serve(
    State(app): State<App>,
    caller: Caller,
    uri: Uri,
    headers: HeaderMap,
    body: Result<Json<Value>>,
) -> Result<Response> {
    check_origin(&uri, &headers)?;
    let message = match body
        .map_err(Fault::from)
        .and_then(|json| Message::read(json.0))
    {
        Ok(message) => message,
        Err(fault) => return Ok(fault.reply(&Value::Null)),
    };
    let Some(id) = message.id.clone() else {
        // No notification asks anything of a server without sessions.
        return Ok(StatusCode::ACCEPTED.into_response());
    };
    let answered = answer(tools::Context { app, caller }, &headers, message).await;
    Ok(match answered {
        Ok((result, error)) => {
            let mut response = rpc::success(&id, result);
            // For the log and the audit of denials, which the status no longer tells.
            error.map(|error| response.extensions_mut().insert(error));
            response
        }
        Err(fault) => fault.reply(&id),
    })
}

/// Browsers send an `Origin`. No page of another site has business here.
fn check_origin(uri: &Uri, headers: &HeaderMap) -> Result<()> {
    let host = headers
        .get(header::HOST)
        .and_then(|host| host.to_str().ok());
    let host = uri.authority().map(|authority| authority.as_str()).or(host);
    let own = host.map(|host| format!("https://{host}"));
    let mut origins = headers.get_all(header::ORIGIN).iter();
    if origins.all(|origin| own.as_ref().is_some_and(|own| origin == own)) {
        return Ok(());
    }
    Err(Error::new(
        Code::Forbidden,
        "a page of another origin may not call /mcp",
    ))
}

/// The result, and the error of a tool that failed.
async fn answer(
    cx: tools::Context,
    headers: &HeaderMap,
    mut message: Message,
) -> Result<(Value, Option<Error>), Fault> {
    let era = message.era(headers)?;
    let server =
        json!({ "name": "bulkhead", "title": "Bulkhead", "version": env!("CARGO_PKG_VERSION") });
    let capabilities = json!({ "tools": {} });
    let mut error = None;
    let mut result = match (&*message.method, era) {
        ("initialize", Era::Handshake) => json!({
            "protocolVersion": rpc::agree(&message.params["protocolVersion"]),
            "serverInfo": server,
            "capabilities": capabilities,
            "instructions": INSTRUCTIONS,
        }),
        ("ping", Era::Handshake) => json!({}),
        ("server/discover", Era::Stateless) => json!({
            "supportedVersions": VERSIONS,
            "capabilities": capabilities,
            "instructions": INSTRUCTIONS,
        }),
        ("tools/list", _) => json!({ "tools": tools::describe() }),
        ("tools/call", _) => {
            let tool = message.params["name"].as_str().and_then(tools::find);
            let tool = tool.ok_or_else(Fault::no_such_tool)?;
            match tool.call(cx, message.params["arguments"].take()).await {
                Ok(result) => result,
                Err(failure) => tools::failed(error.insert(failure)),
            }
        }
        _ => return Err(Fault::no_such_method(era)),
    };
    if era == Era::Stateless {
        result["resultType"] = json!("complete");
        result["_meta"] = json!({ "io.modelcontextprotocol/serverInfo": server });
        if message.method != "tools/call" {
            (result["ttlMs"], result["cacheScope"]) = (json!(CACHE_MS), json!("private"));
        }
    }
    Ok((result, error))
}
