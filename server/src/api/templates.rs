//! `/v1/templates` for apps, and the same routes under `/v1/admin` for admins and operators.

use axum::{
    body::Body,
    extract::{FromRequestParts, State},
    http::{HeaderMap, StatusCode, request::Parts},
    response::{IntoResponse, Response},
};
use bulkhead_protocol::BuildId;
use futures::{TryStreamExt, stream::iter};
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::{router::OpenApiRouter, routes};

use super::{
    admin::gate::Owner,
    extract::{Json, Path, Query},
    stream::{self, Binary},
};
use crate::{
    Actor, App, Caller, Error, Result,
    audit::Chain,
    guest::PROMPTLY,
    paging::{Page, PageQuery},
    templates::{
        self, Build, DEFAULT_TAG, Logs, NewBuild, Template, Upload, builds,
        logs::{self, Followed},
        tags, uploads,
    },
};

pub(super) fn routes() -> OpenApiRouter<App> {
    let mut for_admins = unprefixed();
    for path in for_admins.get_openapi_mut().paths.paths.values_mut() {
        let operations = [
            &mut path.get,
            &mut path.post,
            &mut path.put,
            &mut path.delete,
        ];
        for operation in operations.into_iter().flatten() {
            operation.operation_id = operation
                .operation_id
                .take()
                .map(|id| format!("admin_{id}"));
            operation.tags = Some(vec!["admin".into()]);
        }
    }
    OpenApiRouter::new()
        .nest("/v1", unprefixed())
        .nest("/v1/admin", for_admins)
}

fn unprefixed() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(build_template, list_templates))
        .routes(routes!(get_template, delete_template))
        .routes(routes!(upload_for_build))
        .routes(routes!(list_builds))
        .routes(routes!(get_build))
        .routes(routes!(cancel_build))
        .routes(routes!(read_build_logs))
        .routes(routes!(assign_tag, remove_tag))
}

/// An app or an admin, and whose templates it means.
struct Asker(Actor, Chain);

impl FromRequestParts<App> for Asker {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self> {
        if let Some(Owner(actor, owner)) = parts.extensions.get().cloned() {
            return Ok(Self(actor, owner));
        }
        let caller = Caller::from_request_parts(parts, app).await?;
        Ok(Self(caller.actor(), caller.tenant.into()))
    }
}

#[derive(Debug, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Workplace {
    /// For an operator: the name or id of the tenant in which the build will run.
    tenant: Option<String>,
}

#[derive(Debug, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Offset {
    /// The number of the first line, counted from zero.
    offset: Option<u32>,
}

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct TagSource {
    /// The tag whose build it is to name; `default` by default.
    from: Option<String>,
}

/// Build a template
///
/// The template is made if it is new. Its tags move once the build has succeeded.
#[utoipa::path(post, path = "/templates", tag = "templates", request_body = NewBuild,
    responses((status = ACCEPTED, description = "The build has begun", body = Build)))]
async fn build_template(
    State(app): State<App>,
    Asker(actor, owner): Asker,
    Json(new): Json<NewBuild>,
) -> Result<(StatusCode, Json<Build>)> {
    let build = templates::build(&app, &actor, owner, new).await?;
    Ok((StatusCode::ACCEPTED, Json(build)))
}

/// List templates
#[utoipa::path(get, path = "/templates", tag = "templates", params(PageQuery),
    responses((status = OK, description = "The caller's by name; the last page adds the shared ones",
        body = Page<Template>)))]
async fn list_templates(
    State(app): State<App>,
    Asker(actor, owner): Asker,
    Query(page): Query<PageQuery>,
) -> Result<Json<Page<Template>>> {
    templates::list(&app, &actor, owner, &page).await.map(Json)
}

/// Describe a template
#[utoipa::path(get, path = "/templates/{template}", tag = "templates",
    params(("template" = String, Path, description = "Its id or its name")),
    responses((status = OK, description = "The template", body = Template)))]
async fn get_template(
    State(app): State<App>,
    Asker(actor, owner): Asker,
    Path(template): Path<String>,
) -> Result<Json<Template>> {
    (templates::get(&app, &actor, owner, &template).await).map(Json)
}

/// Delete a template
#[utoipa::path(delete, path = "/templates/{template}", tag = "templates", params(("template" = String, Path)),
    responses((status = NO_CONTENT, description = "It is gone, and its sandboxes stay whole")))]
async fn delete_template(
    State(app): State<App>,
    Asker(actor, owner): Asker,
    Path(template): Path<String>,
) -> Result<StatusCode> {
    templates::delete(&app, &actor, owner, &template).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Upload an image archive, or a tar for a copy step
#[utoipa::path(post, path = "/templates/uploads", tag = "templates", params(Workplace),
    request_body(content = Binary, content_type = "application/octet-stream"),
    responses((status = CREATED, description = "It is kept for a day", body = Upload)))]
async fn upload_for_build(
    State(app): State<App>,
    Asker(actor, owner): Asker,
    Query(Workplace { tenant }): Query<Workplace>,
    body: Body,
) -> Result<(StatusCode, Json<Upload>)> {
    let body = stream::upload(body, PROMPTLY);
    let upload = uploads::put(&app, &actor, owner, tenant.as_deref(), body).await?;
    Ok((StatusCode::CREATED, Json(upload)))
}

/// List a template's builds
#[utoipa::path(get, path = "/templates/{template}/builds", tag = "templates",
    params(("template" = String, Path), PageQuery),
    responses((status = OK, description = "Newest first", body = Page<Build>)))]
async fn list_builds(
    State(app): State<App>,
    Asker(actor, owner): Asker,
    Path(template): Path<String>,
    Query(page): Query<PageQuery>,
) -> Result<Json<Page<Build>>> {
    (builds::list(&app, &actor, owner, &template, &page).await).map(Json)
}

/// Describe a build
#[utoipa::path(get, path = "/templates/{template}/builds/{build}", tag = "templates",
    params(("template" = String, Path), ("build" = String, Path)),
    responses((status = OK, description = "The build", body = Build)))]
async fn get_build(
    State(app): State<App>,
    Asker(actor, owner): Asker,
    Path((template, id)): Path<(String, BuildId)>,
) -> Result<Json<Build>> {
    (builds::get(&app, &actor, owner, &template, id).await).map(Json)
}

/// Cancel a build
#[utoipa::path(post, path = "/templates/{template}/builds/{build}/cancel", tag = "templates",
    params(("template" = String, Path), ("build" = String, Path)),
    responses((status = OK, description = "It has failed", body = Build)))]
async fn cancel_build(
    State(app): State<App>,
    Asker(actor, owner): Asker,
    Path((template, id)): Path<(String, BuildId)>,
) -> Result<Json<Build>> {
    (builds::cancel(&app, &actor, owner, &template, id).await).map(Json)
}

/// Read or follow a build's log
///
/// With `Accept: text/event-stream`, each line is a `log` event, and an `end` event has the build.
#[utoipa::path(get, path = "/templates/{template}/builds/{build}/logs", tag = "templates",
    params(("template" = String, Path), ("build" = String, Path), Offset, ("Last-Event-ID" = Option<u32>, Header)),
    responses((status = OK, description = "Oldest first",
        content((Logs = "application/json"), (String = "text/event-stream")))))]
async fn read_build_logs(
    State(app): State<App>,
    Asker(actor, owner): Asker,
    Path((template, id)): Path<(String, BuildId)>,
    Query(Offset { offset }): Query<Offset>,
    headers: HeaderMap,
) -> Result<Response> {
    let offset = stream::last_event_id(&headers)?.or(offset).unwrap_or(0);
    if !stream::wants_events(&headers) {
        let logs = logs::read(&app, &actor, owner, &template, id, offset, logs::MAX_READ);
        return Ok(Json(logs.await?).into_response());
    }
    builds::get(&app, &actor, owner, &template, id).await?;
    let events = |followed| match followed {
        Followed::End(build) => vec![Ok(stream::event("end", build))],
        Followed::Lines(Logs {
            items, next_offset, ..
        }) => {
            let first = next_offset as usize - items.len();
            let event = |(id, line): (usize, _)| Ok(stream::event("log", line).id(id.to_string()));
            (first + 1..).zip(items).map(event).collect()
        }
    };
    let followed = logs::follow(app, actor, owner, template, id, offset);
    Ok(stream::events(
        followed.map_ok(events).map_ok(iter).try_flatten(),
    ))
}

/// Point a tag at the build of another
#[utoipa::path(put, path = "/templates/{template}/tags/{tag}", tag = "templates",
    params(("template" = String, Path), ("tag" = String, Path)), request_body = TagSource,
    responses((status = OK, description = "The template", body = Template)))]
async fn assign_tag(
    State(app): State<App>,
    Asker(actor, owner): Asker,
    Path((template, tag)): Path<(String, String)>,
    Json(TagSource { from }): Json<TagSource>,
) -> Result<Json<Template>> {
    let from = from.as_deref().unwrap_or(DEFAULT_TAG);
    (tags::assign(&app, &actor, owner, &template, from, &[tag]).await).map(Json)
}

/// Remove a tag
#[utoipa::path(delete, path = "/templates/{template}/tags/{tag}", tag = "templates",
    params(("template" = String, Path), ("tag" = String, Path)),
    responses((status = NO_CONTENT, description = "It is gone")))]
async fn remove_tag(
    State(app): State<App>,
    Asker(actor, owner): Asker,
    Path((template, tag)): Path<(String, String)>,
) -> Result<StatusCode> {
    tags::remove(&app, &actor, owner, &template, &[tag]).await?;
    Ok(StatusCode::NO_CONTENT)
}
