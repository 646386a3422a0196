//! E2B's routes for templates and their tags.

mod builds;
mod files;

use axum::{
    Router,
    extract::State,
    http::StatusCode,
    routing::{delete, get, post},
};
use bulkhead_protocol::{BuildId, node::Size};
use serde::Deserialize;
use serde_json::{Value, json};
use time::OffsetDateTime;

pub(super) use self::files::signed_routes;
use super::{
    AGENT_VERSION,
    snapshots::meant_by,
    wire::{Paged, Paging, timestamp},
};
use crate::{
    App, Caller, Error, Result,
    api::extract::{Json, Path, Query},
    snapshots,
    templates::{self, BuildStatus, DEFAULT_TAG, Reference, Template, TemplateKind, tags},
};

pub(super) fn routes() -> Router<App> {
    Router::new()
        .route("/v2/templates", get(list))
        .route("/v2/templates/{id}", get(describe))
        .route("/templates/{id}", delete(remove))
        .route("/templates/aliases/{name}", get(look_up))
        .route("/templates/tags", post(assign_tags).delete(remove_tags))
        .route("/templates/{id}/tags", get(list_tags))
        .route("/templates/{id}/files/{hash}", get(files::link))
        .merge(builds::routes())
}

/// The SDKs parse a build's id as a UUID, which has room for one of ours as a number in base 36.
fn uuid(build: BuildId) -> String {
    let number = u128::from_str_radix(build.as_str(), 36).unwrap_or_default();
    let mut text = format!("{number:032x}");
    for place in [20, 16, 12, 8] {
        text.insert(place, '-');
    }
    text
}

fn build_id(uuid: &str) -> Result<BuildId> {
    let id = || {
        let mut number = u128::from_str_radix(&uuid.replace('-', ""), 16).ok()?;
        let mut id = String::new();
        while number > 0 || id.len() < 20 {
            id.insert(0, char::from_digit(u32::try_from(number % 36).ok()?, 36)?);
            number /= 36;
        }
        id.parse().ok()
    };
    id().ok_or_else(|| Error::not_found("build"))
}

fn status(status: BuildStatus) -> &'static str {
    match status {
        BuildStatus::Waiting => "waiting",
        BuildStatus::Building => "building",
        BuildStatus::Ready => "ready",
        BuildStatus::Failed => "error",
    }
}

fn untagged(reference: &str) -> &str {
    reference
        .split_once(':')
        .map_or(reference, |(name, _)| name)
}

async fn find(app: &App, caller: &Caller, reference: &str) -> Result<Template> {
    templates::get(
        app,
        &caller.actor(),
        caller.tenant.into(),
        untagged(reference),
    )
    .await
}

/// It has the fields of both of E2B's shapes for a template.
fn wire(template: Template) -> Value {
    let default = template.tags.iter().find(|it| it.tag == DEFAULT_TAG);
    let newest = template.tags.iter().max_by_key(|it| it.created_at);
    let (shown, plain) = (default.or(newest), Size::default_for(&template.name));
    let created = template.created_at.unwrap_or(OffsetDateTime::UNIX_EPOCH);
    let is_shared = template.kind != TemplateKind::Own;
    let mut wire = json!({
        "templateID": template.id,
        "buildID": shown.map_or("00000000-0000-0000-0000-000000000000".into(), |it| uuid(it.build)),
        "cpuCount": shown.map_or(plain.vcpus.into(), |it| it.vcpus),
        "memoryMB": shown.map_or(plain.memory_mib, |it| it.memory_mib),
        "diskSizeMB": shown.map_or(plain.disk_mib, |it| it.disk_mib),
        "public": is_shared,
        "isDefault": is_shared,
        "aliases": [template.name],
        "names": [template.name],
        "createdAt": timestamp(created),
        "updatedAt": timestamp(newest.map_or(created, |it| it.created_at)),
        "createdBy": null,
        "lastSpawnedAt": template.used_at.map(timestamp),
        "spawnCount": template.uses,
        "buildCount": template.builds,
        "envdVersion": AGENT_VERSION,
        "buildStatus": status(template.last_build.map_or(BuildStatus::Ready, |it| it.status)),
    });
    if let Some(default) = default {
        let same = template.tags.iter().filter(|it| it.build == default.build);
        wire["defaultBuild"] = json!({
            "buildID": uuid(default.build),
            "status": status(BuildStatus::Ready),
            "createdAt": timestamp(default.created_at),
            "updatedAt": timestamp(default.created_at),
            "cpuCount": default.vcpus,
            "memoryMB": default.memory_mib,
            "diskSizeMB": default.disk_mib,
            "envdVersion": AGENT_VERSION,
            "tags": Vec::from_iter(same.map(|it| &it.tag)),
        });
    }
    wire
}

async fn list(
    State(app): State<App>,
    caller: Caller,
    Query(paging): Query<Paging>,
) -> Result<Paged<Value>> {
    let (actor, page) = (caller.actor(), paging.into());
    let mut page = templates::list(&app, &actor, caller.tenant.into(), &page).await?;
    page.items.retain(|it| it.kind == TemplateKind::Own);
    Ok(Paged(page.map(wire)))
}

async fn describe(
    State(app): State<App>,
    caller: Caller,
    Path(id): Path<String>,
) -> Result<Json<Value>> {
    find(&app, &caller, &id).await.map(wire).map(Json)
}

async fn look_up(
    State(app): State<App>,
    caller: Caller,
    Path(name): Path<String>,
) -> Result<Json<Value>> {
    let template = find(&app, &caller, &name).await?;
    let tag = name
        .split_once(':')
        .map(|(_, tag)| tag.to_ascii_lowercase());
    if let Some(tag) = tag.filter(|tag| tag != DEFAULT_TAG || template.kind != TemplateKind::Node)
        && !template.tags.iter().any(|it| it.tag == tag)
    {
        return Err(Error::not_found("tag"));
    }
    let is_shared = template.kind != TemplateKind::Own;
    Ok(Json(
        json!({ "templateID": template.id, "public": is_shared }),
    ))
}

/// To E2B a snapshot is a template too.
async fn remove(
    State(app): State<App>,
    caller: Caller,
    Path(id): Path<String>,
) -> Result<StatusCode> {
    if let Some(snapshot) = meant_by(&app, &caller, &id).await? {
        snapshots::delete(&app, &caller, snapshot).await?;
        return Ok(StatusCode::NO_CONTENT);
    }
    let name = untagged(&id);
    if name != id && id != format!("{name}:{DEFAULT_TAG}") {
        find(&app, &caller, name).await?;
        let detail = "this would delete every tag: leave the tag out, or remove that tag alone";
        return Err(Error::invalid(detail));
    }
    templates::delete(&app, &caller.actor(), caller.tenant.into(), name).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
struct Tagging {
    #[serde(alias = "name")]
    target: String,
    tags: Vec<String>,
}

impl Tagging {
    /// The SDKs let a tag come with its template's name.
    fn read(self) -> Result<(Reference, Vec<String>)> {
        let target = Reference::parse(&self.target)?;
        let own = |tag: String| {
            let (name, tag) = tag.split_once(':').unwrap_or((&target.name, &tag));
            let is_own = name.eq_ignore_ascii_case(&target.name);
            let refusal = || Error::invalid("a tag cannot name another template, or none");
            is_own.then(|| tag.to_ascii_lowercase()).ok_or_else(refusal)
        };
        let tags: Result<_> = self.tags.into_iter().map(own).collect();
        Ok((target, tags?))
    }
}

async fn assign_tags(
    State(app): State<App>,
    caller: Caller,
    Json(tagging): Json<Tagging>,
) -> Result<(StatusCode, Json<Value>)> {
    let ((target, new), actor, owner) = (tagging.read()?, caller.actor(), caller.tenant.into());
    let template = tags::assign(&app, &actor, owner, &target.name, target.tag(), &new).await?;
    let assigned = template.tags.iter().find(|it| new.contains(&it.tag));
    let build = assigned.ok_or_else(|| Error::not_found("tag"))?.build;
    let reply = json!({ "buildID": uuid(build), "tags": new });
    Ok((StatusCode::CREATED, Json(reply)))
}

async fn remove_tags(
    State(app): State<App>,
    caller: Caller,
    Json(tagging): Json<Tagging>,
) -> Result<StatusCode> {
    let ((target, old), actor) = (tagging.read()?, caller.actor());
    tags::remove(&app, &actor, caller.tenant.into(), &target.name, &old).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn list_tags(
    State(app): State<App>,
    caller: Caller,
    Path(id): Path<String>,
) -> Result<Json<Vec<Value>>> {
    let tags = find(&app, &caller, &id).await?.tags.into_iter();
    let wire = |it: templates::Tag| json!({ "tag": it.tag, "buildID": uuid(it.build), "createdAt": timestamp(it.created_at) });
    Ok(Json(tags.map(wire).collect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_build_id_is_a_uuid_and_back() {
        let edges = ["0", "z"].map(|it| it.repeat(20).parse().unwrap());
        for id in edges.into_iter().chain([BuildId::random()]) {
            let text = uuid(id);
            assert_eq!(
                Vec::from_iter(text.split('-').map(str::len)),
                [8, 4, 4, 4, 12]
            );
            assert_eq!(build_id(&text).unwrap(), id);
        }
        assert!(build_id("ffffffff-ffff-ffff-ffff-ffffffffffff").is_err());
        assert!(build_id("").is_err());
    }
}
