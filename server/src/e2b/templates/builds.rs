//! E2B's builds: one call reserves a build, and after the uploads a second brings its steps.

use std::collections::BTreeMap;

use axum::{
    Router,
    extract::State,
    http::StatusCode,
    routing::{get, post},
};
use secrecy::SecretString;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{AGENT_VERSION, build_id, files, status, uuid};
use crate::{
    App, Caller, Error, Result,
    api::extract::{Json, Path, Query},
    e2b::wire::{Paged, Paging, timestamp, unsupported},
    templates::{Build, BuildFailure, Credentials, LogLine, NewBuild, Step, builds, logs, uploads},
};

/// The SDKs' default image.
const BASE_IMAGES: [&str; 2] = ["e2bdev/base", "e2bdev/base:latest"];
const LINES_PER_STATUS: u32 = 100;

pub(super) fn routes() -> Router<App> {
    Router::new()
        .route("/v3/templates", post(reserve))
        .route("/v2/templates/{id}/builds/{build}", post(begin))
        .route("/templates/{id}/builds", get(list))
        .route("/templates/{id}/builds/{build}/status", get(report))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Reservation {
    #[serde(alias = "alias")]
    name: String,
    tags: Option<Vec<String>>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    min_free_disk_mb: Option<u32>,
    max_cpu_count: Option<u32>,
    #[serde(rename = "maxMemoryMB")]
    max_memory_mb: Option<u32>,
}

async fn reserve(
    State(app): State<App>,
    caller: Caller,
    Json(asked): Json<Reservation>,
) -> Result<(StatusCode, Json<Value>)> {
    if asked.max_cpu_count.is_some() || asked.max_memory_mb.is_some() {
        let instead = "any sandbox can ask for another size, within its tenant's quotas";
        return Err(unsupported("a template's largest size", instead));
    }
    let new = NewBuild {
        name: asked.name,
        tags: asked.tags.unwrap_or_default(),
        vcpus: asked.cpu_count,
        memory_mib: asked.memory_mb,
        ..NewBuild::default()
    };
    let spare_mib = asked.min_free_disk_mb.unwrap_or(0);
    let build = builds::reserve(&app, &caller.actor(), caller.tenant, &new, spare_mib).await?;
    let reply = json!({
        "templateID": build.template_id,
        "buildID": uuid(build.id),
        "public": false,
        "names": [build.template],
        "aliases": [build.template],
        "tags": build.tags,
    });
    Ok((StatusCode::ACCEPTED, Json(reply)))
}

/// `force` is left aside here and in steps: no step is ever cached.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Plan {
    from_image: Option<String>,
    from_template: Option<String>,
    from_image_registry: Option<Registry>,
    #[serde(default)]
    steps: Vec<WireStep>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
}

#[derive(Deserialize)]
struct Registry {
    r#type: String,
    username: Option<String>,
    password: Option<SecretString>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WireStep {
    r#type: String,
    #[serde(default)]
    args: Vec<String>,
    files_hash: Option<String>,
}

async fn begin(
    State(app): State<App>,
    caller: Caller,
    Path((template, build)): Path<(String, String)>,
    Json(plan): Json<Plan>,
) -> Result<StatusCode> {
    let (id, actor, tenant) = (build_id(&build)?, caller.actor(), caller.tenant);
    let begun = async {
        let new = plan.translate(&app, &caller).await?;
        builds::begin(&app, &actor, tenant, &template, id, new).await
    };
    if let Err(error) = begun.await {
        // The SDKs do not try a refused build again.
        if error.code.status() == StatusCode::BAD_REQUEST {
            let _ = builds::cancel(&app, &actor, tenant.into(), &template, id).await;
        }
        return Err(error);
    }
    Ok(StatusCode::ACCEPTED)
}

impl Plan {
    async fn translate(self, app: &App, caller: &Caller) -> Result<NewBuild> {
        let credentials = match self.from_image_registry {
            None => None,
            Some(Registry {
                r#type,
                username: Some(username),
                password: Some(password),
            }) if r#type == "registry" => Some(Credentials { username, password }),
            Some(_) => {
                let instead = "give the registry's user name and a token to `from_image`";
                return Err(unsupported("the credentials of AWS and GCP", instead));
            }
        };
        if self.steps.len() > NewBuild::MAX_STEPS {
            let detail = format!("a build can have at most {} steps", NewBuild::MAX_STEPS);
            return Err(Error::invalid(detail));
        }
        let mut steps = Vec::new();
        for step in self.steps {
            steps.push(step.translate(app, caller).await?);
        }
        Ok(NewBuild {
            image: given(self.from_image).filter(|it| !BASE_IMAGES.contains(&it.as_str())),
            template: given(self.from_template),
            credentials,
            steps,
            start: given(self.start_cmd),
            ready: given(self.ready_cmd),
            ..NewBuild::default()
        })
    }
}

fn given(text: Option<String>) -> Option<String> {
    text.filter(|text| !text.is_empty())
}

impl WireStep {
    async fn translate(self, app: &App, caller: &Caller) -> Result<Step> {
        let optional = |index: usize| given(self.args.get(index).cloned());
        let lacking = || Error::invalid("a step lacks one of its arguments");
        let needed = |index| optional(index).ok_or_else(lacking);
        Ok(match self.r#type.to_ascii_uppercase().as_str() {
            "RUN" => Step::Run {
                command: needed(0)?,
                user: optional(1),
            },
            "COPY" => {
                let label = files::label(caller, self.files_hash.as_ref().ok_or_else(lacking)?)?;
                let upload = uploads::labelled(app, caller.tenant, &label).await?;
                Step::Copy {
                    upload: upload
                        .ok_or_else(|| Error::invalid("a copy step's files were not uploaded"))?,
                    source: optional(0),
                    destination: needed(1)?,
                    user: optional(2),
                    mode: optional(3),
                }
            }
            "ENV" => {
                let (pairs, []) = self.args.as_chunks() else {
                    return Err(lacking());
                };
                let env =
                    BTreeMap::from_iter(pairs.iter().cloned().map(|[name, value]| (name, value)));
                let env = env.try_into();
                Step::Env {
                    env: env.map_err(|error| Error::invalid(format!("in a step, {error}")))?,
                }
            }
            "WORKDIR" => Step::Workdir { path: needed(0)? },
            "USER" => Step::User { user: needed(0)? },
            _ => {
                let instead = "a build has RUN, COPY, ENV, WORKDIR and USER";
                return Err(unsupported("this kind of step", instead));
            }
        })
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Offset {
    logs_offset: Option<u32>,
}

async fn report(
    State(app): State<App>,
    caller: Caller,
    Path((template, build)): Path<(String, String)>,
    Query(offset): Query<Offset>,
) -> Result<Json<Value>> {
    let (id, actor, owner) = (build_id(&build)?, caller.actor(), caller.tenant.into());
    let build = builds::get(&app, &actor, owner, &template, id).await?;
    let offset = offset.logs_offset.unwrap_or(0);
    let logs = logs::read(&app, &actor, owner, &template, id, offset, LINES_PER_STATUS).await?;
    let entry = |it: LogLine| json!({ "timestamp": timestamp(it.at), "level": "info", "message": it.text, "step": step(&it.step) });
    let mut reply = json!({
        "templateID": build.template_id,
        "buildID": uuid(id),
        "status": status(build.status),
        "logs": [],
        "logEntries": Vec::from_iter(logs.items.into_iter().map(entry)),
    });
    if let Some(BuildFailure { step: at, message }) = build.failure {
        reply["reason"] = json!({ "message": reworded(message), "step": step(&at) });
    }
    Ok(Json(reply))
}

fn step(ours: &str) -> &str {
    if ours == "start" { "finalize" } else { ours }
}

/// Programs match on E2B's words for an unknown user.
fn reworded(message: String) -> String {
    match message.rsplit_once(": the sandbox has no user named ") {
        Some((what, user)) => {
            let user = user.trim_matches('"');
            format!("{what}: command failed: unauthenticated: invalid username: '{user}'")
        }
        None => message,
    }
}

#[derive(Deserialize)]
struct Filter {
    statuses: Option<String>,
    tags: Option<String>,
}

/// A filter may leave a page short.
async fn list(
    State(app): State<App>,
    caller: Caller,
    Path(template): Path<String>,
    Query(paging): Query<Paging>,
    Query(filter): Query<Filter>,
) -> Result<Paged<Value>> {
    let template = super::find(&app, &caller, &template).await?;
    let (actor, page) = (caller.actor(), paging.into());
    let mut page = builds::list(&app, &actor, caller.tenant.into(), &template.id, &page).await?;
    let tags_of = |build: &Build| {
        let own = template.tags.iter().filter(|it| it.build == build.id);
        Vec::from_iter(own.map(|it| it.tag.as_str()))
    };
    let passes = |wanted: &Option<String>, has: &[&str]| {
        (wanted.as_ref()).is_none_or(|wanted| wanted.split(',').any(|it| has.contains(&it)))
    };
    page.items.retain(|it| {
        passes(&filter.statuses, &[status(it.status)]) && passes(&filter.tags, &tags_of(it))
    });
    Ok(Paged(page.map(|build| {
        let mut wire = json!({
            "buildID": uuid(build.id),
            "status": status(build.status),
            "createdAt": timestamp(build.created_at),
            "updatedAt": timestamp(build.finished_at.unwrap_or(build.created_at)),
            "cpuCount": build.vcpus.unwrap_or(0),
            "memoryMB": build.memory_mib.unwrap_or(0),
            "diskSizeMB": build.disk_mib.unwrap_or(0),
            "envdVersion": AGENT_VERSION,
            "tags": tags_of(&build),
        });
        if let Some(at) = build.finished_at {
            wire["finishedAt"] = timestamp(at).into();
        }
        wire
    })))
}
