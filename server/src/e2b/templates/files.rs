//! The files of copy steps. The SDKs upload them without their API key, to a link that works once.

use axum::{
    Router,
    body::Body,
    extract::State,
    http::{HeaderMap, StatusCode, Uri},
    routing::put,
};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use bulkhead_protocol::UploadId;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    App, Caller, Code, Error, Result,
    api::{
        extract::{Json, Path, Query},
        stream,
    },
    guest::PROMPTLY,
    ports,
    templates::uploads,
};

const CONTEXT: &str = "upload-link/v1";
const MAX_HASH_BYTES: usize = 128;

pub fn signed_routes() -> Router<App> {
    Router::new().route("/v2/template-files", put(receive))
}

/// Nothing checks that files match their hash, so one app's never stand in for another's.
pub(super) fn label(caller: &Caller, hash: &str) -> Result<String> {
    if hash.len() > MAX_HASH_BYTES || !hash.chars().all(|it| it.is_ascii_hexdigit()) {
        return Err(Error::invalid("the files' hash must be hexadecimal"));
    }
    Ok(format!("{}/{hash}", caller.app))
}

pub(super) async fn link(
    State(app): State<App>,
    caller: Caller,
    Path((template, hash)): Path<(String, String)>,
    uri: Uri,
    headers: HeaderMap,
) -> Result<(StatusCode, Json<Value>)> {
    super::find(&app, &caller, &template).await?;
    let label = label(&caller, &hash)?;
    let host = ports::authority(&uri, &headers);
    let host = host.ok_or_else(|| Error::invalid("the request names no host"))?;
    // The link comes in any case, for a step that is to be uploaded afresh.
    let id = uploads::reserve(&app, &caller.actor(), caller.tenant, &label).await?;
    let is_present = uploads::labelled(&app, caller.tenant, &label)
        .await?
        .is_some();
    let signature = (app.appliance_key.secrets()).seal(CONTEXT, id.as_str().as_bytes())?;
    let signature = BASE64_URL_SAFE_NO_PAD.encode(signature);
    let url = format!("https://{host}/v2/template-files?signature={signature}");
    let reply = json!({ "present": is_present, "url": url });
    Ok((StatusCode::CREATED, Json(reply)))
}

#[derive(Deserialize)]
struct Signed {
    signature: String,
}

async fn receive(State(app): State<App>, Query(signed): Query<Signed>, body: Body) -> Result<()> {
    let id = || -> Option<UploadId> {
        let sealed = BASE64_URL_SAFE_NO_PAD.decode(signed.signature).ok()?;
        let id = app.appliance_key.secrets().open(CONTEXT, &sealed).ok()?;
        str::from_utf8(&id).ok()?.parse().ok()
    };
    let id = id().ok_or_else(|| Error::new(Code::Unauthenticated, "the link is not valid"))?;
    let filled = uploads::fill(&app, id, stream::upload(body, PROMPTLY));
    filled.await.map(drop)
}
