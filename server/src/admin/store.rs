//! What root does to the snapshot store.

use axum::{
    Router,
    extract::State,
    routing::{get, post},
};

use super::{BucketSettings, MoveProgress, StoreStatus};
use crate::{Actor::Operator, App, Result, api::extract::Json, store};

pub(super) fn routes() -> Router<App> {
    Router::new()
        .route("/store", get(describe))
        .route("/store/move", post(move_to))
}

async fn describe(State(app): State<App>) -> Result<Json<StoreStatus>> {
    store::status(&app).await.map(Json)
}

/// A caller that hangs up ends the move.
async fn move_to(
    State(app): State<App>,
    Json(bucket): Json<BucketSettings>,
) -> Result<Json<MoveProgress>> {
    let moving = Box::pin(store::moving::move_to(&app, &Operator, &bucket));
    moving.await.map(Json)
}
