//! Files in a sandbox.

use axum::{
    body::{Body, HttpBody},
    extract::FromRequestParts,
    http::{HeaderMap, StatusCode, header, request::Parts},
    response::{IntoResponse, Response},
};
use futures::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::json;
use utoipa::IntoParams;
use utoipa_axum::{router::OpenApiRouter, routes};

use super::{
    extract::{Json, Path, Query},
    stream::{Binary, event, events, upload},
};
use crate::{
    App, Caller, Error, Result,
    files::{File, Labels, Location, Target, UPLOAD_PATIENCE},
    paging::{Page, PageQuery},
};

pub(super) fn routes() -> OpenApiRouter<App> {
    OpenApiRouter::new()
        .routes(routes!(upload_file, download_file, remove_file))
        .routes(routes!(stat_file))
        .routes(routes!(list_files))
        .routes(routes!(make_directory))
        .routes(routes!(move_file))
        .routes(routes!(watch_files))
}

impl FromRequestParts<App> for Target {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self> {
        Ok(Self {
            app: app.clone(),
            caller: Caller::from_request_parts(parts, app).await?,
            sandbox: Path::from_request_parts(parts, app).await?.0,
            location: Query::from_request_parts(parts, app).await?.0,
        })
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct ModeQuery {
    /// The permission bits, in octal. The default is the old file's, or 644.
    mode: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct DepthQuery {
    /// Includes everything below the directory.
    #[serde(default)]
    recursive: bool,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct MoveQuery {
    /// The new path.
    to: String,
}

/// Upload a file
///
/// Makes missing parents. The old file stays until the last byte has come.
#[utoipa::path(put, path = "/v1/sandboxes/{id}/files", tag = "files",
    params(("id" = String, Path, description = "The sandbox."), Location, ModeQuery),
    request_body(content = Binary, content_type = "application/octet-stream"),
    responses((status = NO_CONTENT, description = "Written")))]
async fn upload_file(
    target: Target,
    Query(query): Query<ModeQuery>,
    headers: HeaderMap,
    body: Body,
) -> Result<StatusCode> {
    refuse_form(&headers)?;
    let mode = query.mode.as_deref().map(parse_mode).transpose()?;
    let bytes = body.size_hint().exact();
    target
        .write(mode, bytes, Labels::new(), upload(body, UPLOAD_PATIENCE))
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

/// A form's boundaries would end up in the file.
fn refuse_form(headers: &HeaderMap) -> Result<()> {
    match headers.get(header::CONTENT_TYPE) {
        Some(kind) if kind.as_bytes().starts_with(b"multipart/form-data") => Err(Error::invalid(
            "send the file's own bytes as the body, as `curl -T FILE` does, and not a form",
        )),
        _ => Ok(()),
    }
}

fn parse_mode(octal: &str) -> Result<u32> {
    let mode = u32::from_str_radix(octal, 8)
        .ok()
        .filter(|&mode| mode <= 0o7777);
    mode.ok_or_else(|| Error::invalid("`mode` must be permission bits in octal, such as 644"))
}

/// Download a file
///
/// If the download fails midway, the reply is broken off, so that it cannot pass for whole.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files", tag = "files",
    params(("id" = String, Path, description = "The sandbox."), Location),
    responses((status = OK, description = "Its bytes", body = Binary,
        content_type = "application/octet-stream")))]
async fn download_file(target: Target) -> Result<Response> {
    let (size, contents) = target.read().await?;
    let kind = [(header::CONTENT_TYPE, "application/octet-stream")];
    let length = size.map(|size| [(header::CONTENT_LENGTH, size)]);
    Ok((kind, length, Body::from_stream(contents)).into_response())
}

/// Remove a file or directory
#[utoipa::path(delete, path = "/v1/sandboxes/{id}/files", tag = "files",
    params(("id" = String, Path, description = "The sandbox."), Location, DepthQuery),
    responses((status = NO_CONTENT, description = "Removed")))]
async fn remove_file(target: Target, Query(depth): Query<DepthQuery>) -> Result<StatusCode> {
    target.remove(depth.recursive).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Describe a file or directory
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files/stat", tag = "files",
    params(("id" = String, Path, description = "The sandbox."), Location),
    responses((status = OK, description = "What is at the path", body = File)))]
async fn stat_file(target: Target) -> Result<Json<File>> {
    target.stat().await.map(Json)
}

/// List a directory, by name
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files/list", tag = "files",
    params(("id" = String, Path, description = "The sandbox."), Location, PageQuery),
    responses((status = OK, description = "Its entries", body = Page<File>)))]
async fn list_files(target: Target, Query(page): Query<PageQuery>) -> Result<Json<Page<File>>> {
    target.list(&page).await.map(Json)
}

/// Make a directory and its missing parents
#[utoipa::path(post, path = "/v1/sandboxes/{id}/files/mkdir", tag = "files",
    params(("id" = String, Path, description = "The sandbox."), Location),
    responses((status = NO_CONTENT, description = "It exists")))]
async fn make_directory(target: Target) -> Result<StatusCode> {
    target.make_directory().await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Move a file or directory
#[utoipa::path(post, path = "/v1/sandboxes/{id}/files/move", tag = "files",
    params(("id" = String, Path, description = "The sandbox."), Location, MoveQuery),
    responses((status = NO_CONTENT, description = "Moved")))]
async fn move_file(target: Target, Query(query): Query<MoveQuery>) -> Result<StatusCode> {
    target.move_to(query.to).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Watch a directory
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files/watch", tag = "files",
    params(("id" = String, Path, description = "The sandbox."), Location, DepthQuery),
    responses((status = OK, description = "The event `ready`, then `change` with `{path, change}`",
        body = String, content_type = "text/event-stream")))]
async fn watch_files(target: Target, Query(depth): Query<DepthQuery>) -> Result<Response> {
    let changes = target.watch(depth.recursive, false).await?;
    let ready = stream::iter([Ok(event("ready", json!({})))]);
    let changes = changes.map_ok(|it| json!({ "path": it.path, "change": it.change }));
    Ok(events(
        ready.chain(changes.map_ok(|it| event("change", it))),
    ))
}
