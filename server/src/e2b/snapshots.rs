//! Named snapshots, whose ids and names the SDKs pass where a template's would go.

use axum::{
    Router,
    extract::State,
    http::StatusCode,
    routing::{get, post},
};
use bulkhead_protocol::{SandboxId, SnapshotId};
use serde::Deserialize;
use serde_json::{Value, json};

use super::wire::{Paged, Paging};
use crate::{
    App, Caller, Result,
    api::extract::{Idempotent, Json, Path, Query},
    snapshots::{self, Snapshot, named},
};

/// E2B adds it to a name that has no tag.
const DEFAULT_TAG: &str = ":default";

pub(super) fn routes() -> Router<App> {
    Router::new()
        .route("/sandboxes/{id}/snapshots", post(create))
        .route("/snapshots", get(list))
}

/// The caller's snapshot with this id, or else its newest with this name.
pub async fn meant_by(app: &App, caller: &Caller, text: &str) -> Result<Option<SnapshotId>> {
    named::resolve(app, caller, untagged(text)).await
}

fn untagged(name: &str) -> &str {
    name.strip_suffix(DEFAULT_TAG).unwrap_or(name)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NewSnapshot {
    name: Option<String>,
    memory: Option<bool>,
}

async fn create(
    State(app): State<App>,
    caller: Caller,
    Path(id): Path<SandboxId>,
    Idempotent(request, idempotency): Idempotent<NewSnapshot>,
) -> Result<(StatusCode, Json<Value>)> {
    let name = request.name.as_deref().map(untagged).map(str::to_owned);
    let memory = request.memory != Some(false);
    let snapshot = snapshots::create(&app, &caller, id, name, memory, idempotency).await?;
    Ok((StatusCode::CREATED, Json(describe(snapshot))))
}

#[derive(Deserialize)]
struct Filter {
    #[serde(rename = "sandboxID")]
    sandbox: Option<String>,
    name: Option<String>,
}

async fn list(
    State(app): State<App>,
    caller: Caller,
    Query(filter): Query<Filter>,
    Query(paging): Query<Paging>,
) -> Result<Paged<Value>> {
    let (sandbox, name) = (filter.sandbox.as_deref(), filter.name.as_deref());
    let page = named::list(&app, &caller, sandbox, name.map(untagged), &paging.into()).await?;
    Ok(Paged(page.map(describe)))
}

fn describe(snapshot: Snapshot) -> Value {
    json!({ "snapshotID": snapshot.id, "names": snapshot.name.as_slice() })
}
