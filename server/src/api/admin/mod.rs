//! `/v1/admin`: all that the portal does, for admin keys. The key says whose things a route is
//! about: its tenant's, or the operator's.

mod appliance;
mod apps;
mod audit;
mod connectors;
mod encryption;
pub(super) mod gate;
mod network;
mod nodes;
mod people;
mod sandboxes;
mod site;
mod tenants;

use axum::http::StatusCode;
use serde::Deserialize;
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;

use self::gate::{Admin, Operator, Owner};
use super::extract::Json;
use crate::{App, Result, paging::Page};

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .merge(tenants::routes())
        .merge(appliance::routes())
        .merge(nodes::routes())
        .merge(site::routes())
        .merge(apps::routes())
        .merge(sandboxes::routes())
        .merge(network::routes())
        .merge(people::routes())
        .merge(connectors::routes())
        .merge(audit::routes())
        .merge(encryption::routes())
}

type Listed<T> = Result<Json<Page<T>>>;
type Created<T> = Result<(StatusCode, Json<T>)>;

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Named {
    name: String,
}

/// A list that is short enough for one page.
fn whole<T>(items: Vec<T>) -> Json<Page<T>> {
    Json(Page { items, next: None })
}

fn created<T>(item: T) -> (StatusCode, Json<T>) {
    (StatusCode::CREATED, Json(item))
}

fn done((): ()) -> StatusCode {
    StatusCode::NO_CONTENT
}
