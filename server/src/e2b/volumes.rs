//! Volumes. Their files have [routes of their own](super::volume_files).

use axum::{Router, extract::State, http::StatusCode, routing::get};
use bulkhead_protocol::VolumeId;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    App, Caller, Result,
    api::extract::{Idempotent, Json, Path},
    paging::PageQuery,
    sandboxes::tokens::{self, Purpose},
    volumes::{self, NewVolume, Volume, access},
};

pub(super) fn routes() -> Router<App> {
    Router::new()
        .route("/volumes", get(list).post(create))
        .route("/volumes/{id}", get(info).delete(delete))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Create {
    name: String,
}

async fn create(
    State(app): State<App>,
    caller: Caller,
    Idempotent(Create { name }, idempotency): Idempotent<Create>,
) -> Result<(StatusCode, Json<Value>)> {
    let size_mib = None;
    let volume = volumes::create(&app, &caller, NewVolume { name, size_mib }, idempotency).await?;
    Ok((StatusCode::CREATED, opened(&app, &caller, &volume)))
}

/// The SDKs ask for no second page.
async fn list(State(app): State<App>, caller: Caller) -> Result<Json<Vec<Value>>> {
    let (mut all, mut query) = (Vec::new(), PageQuery::default());
    loop {
        let page = volumes::list(&app, &caller, &query).await?;
        all.extend(page.items.iter().map(named));
        query.cursor = page.next;
        if query.cursor.is_none() {
            return Ok(Json(all));
        }
    }
}

async fn info(
    State(app): State<App>,
    caller: Caller,
    Path(id): Path<VolumeId>,
) -> Result<Json<Value>> {
    Ok(opened(
        &app,
        &caller,
        &volumes::get(&app, &caller, id).await?,
    ))
}

async fn delete(
    State(app): State<App>,
    caller: Caller,
    Path(id): Path<VolumeId>,
) -> Result<StatusCode> {
    access::close(&app, &caller, id.as_str()).await?;
    volumes::delete(&app, &caller, id).await?;
    Ok(StatusCode::NO_CONTENT)
}

fn named(volume: &Volume) -> Value {
    json!({ "volumeID": volume.id, "name": volume.name })
}

fn opened(app: &App, caller: &Caller, volume: &Volume) -> Json<Value> {
    let mut opened = named(volume);
    opened["token"] = json!(tokens::issue(app, caller, volume.id, Purpose::Volume));
    Json(opened)
}
