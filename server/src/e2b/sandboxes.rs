//! The lifecycle. E2B's time-out is a [term](crate::sandboxes::term), and its pause sets one aside.

use std::time::Duration;

use axum::{
    Router,
    extract::State,
    http::StatusCode,
    routing::{get, post, put},
};
use bulkhead_protocol::{SandboxId, guest::Usage};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::{Value, json};
use time::OffsetDateTime;

use super::{
    DEFAULT_TIMEOUT_S,
    create::Create,
    describe,
    network::Network,
    wire::{Paged, Paging, unsupported},
};
use crate::{
    App, Caller, Code, Error, Result,
    api::extract::{Idempotent, Json, Path, Query},
    network::narrowing,
    ports::Exposure,
    sandboxes::{self, Metadata, Sandbox, Search, term, vitals},
};

/// The SDKs give up on a request after 60 s, and repeat one that is answered with a 503.
const CREATE_PATIENCE: Duration = Duration::from_secs(50);

pub(super) fn routes() -> Router<App> {
    Router::new()
        .route("/v2/sandboxes", post(create).get(list))
        .route("/v2/sandboxes/{id}/connect", post(connect))
        // Older SDKs call these two.
        .route("/sandboxes", post(create))
        .route("/sandboxes/{id}/connect", post(connect))
        .route("/sandboxes/{id}", get(info).delete(kill))
        .route("/sandboxes/{id}/timeout", post(set_timeout))
        .route("/sandboxes/{id}/pause", post(pause))
        .route("/sandboxes/{id}/fork", post(fork))
        .route("/sandboxes/{id}/network", put(set_network))
        .route("/sandboxes/{id}/paused-retention", put(set_retention))
        .route("/sandboxes/{id}/metrics", get(metrics))
}

type Created = Result<(StatusCode, Json<Value>)>;

async fn create(
    State(app): State<App>,
    caller: Caller,
    Idempotent(request, idempotency): Idempotent<Create>,
) -> Created {
    let request = request.translate(&app, &caller).await?;
    let sandbox =
        sandboxes::create_within(CREATE_PATIENCE, &app, &caller, request, idempotency).await?;
    let opened = describe::opened(&app, &caller, &sandbox).await?;
    Ok((StatusCode::CREATED, Json(opened)))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Filter {
    metadata: Option<String>,
    state: Option<String>,
    template: Option<String>,
    #[serde(default, with = "time::serde::rfc3339::option")]
    started_after: Option<OffsetDateTime>,
    order: Option<Order>,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Order {
    Asc,
    Desc,
}

async fn list(
    State(app): State<App>,
    caller: Caller,
    Query(filter): Query<Filter>,
    Query(paging): Query<Paging>,
) -> Result<Paged<Value>> {
    let search = Search {
        metadata: (filter.metadata.as_deref()).map_or_else(Metadata::new, decode_metadata),
        set_aside: match filter.state.as_deref().unwrap_or_default() {
            "running" => Some(false),
            "paused" => Some(true),
            "" | "running,paused" | "paused,running" => None,
            _ => return Err(Error::invalid("`state` is `running`, `paused` or both")),
        },
        template: filter.template,
        since: filter.started_after,
        oldest_first: filter.order == Some(Order::Asc),
    };
    let page = sandboxes::search(&app, &caller, search, &paging.into()).await?;
    Ok(Paged(page.map(|it| describe::detail(&app, &caller, &it))))
}

/// It is a query of its own, whose keys and values are encoded once more.
fn decode_metadata(query: &str) -> Metadata {
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let pairs = form_urlencoded::parse(query.as_bytes());
    pairs
        .map(|(key, value)| (decode(&key), decode(&value)))
        .collect()
}

async fn info(
    State(app): State<App>,
    caller: Caller,
    Path(id): Path<SandboxId>,
) -> Result<Json<Value>> {
    let sandbox = living(sandboxes::get(&app, &caller, id).await?)?;
    Ok(Json(describe::detail(&app, &caller, &sandbox)))
}

fn living(sandbox: Sandbox) -> Result<Sandbox> {
    match sandbox
        .term
        .is_as_good_as_deleted(OffsetDateTime::now_utc())
    {
        true => Err(sandboxes::not_found()),
        false => Ok(sandbox),
    }
}

async fn kill(
    State(app): State<App>,
    caller: Caller,
    Path(id): Path<SandboxId>,
) -> Result<StatusCode> {
    sandboxes::delete(&app, &caller, id).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Connect {
    timeout: Option<u32>,
    memory: Option<bool>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
}

async fn connect(
    State(app): State<App>,
    caller: Caller,
    Path(id): Path<SandboxId>,
    Json(request): Json<Connect>,
) -> Result<Json<Value>> {
    let shape = sandboxes::find(&app, &caller, id).await?.shape;
    let differs = |wanted: Option<u32>, own| wanted.is_some_and(|wanted| wanted != own);
    if differs(request.cpu_count, shape.vcpus.into())
        || differs(request.memory_mb, shape.memory_mib)
    {
        let instead = "make a template of it, and create a sandbox of the other size";
        return Err(unsupported("changing a sandbox's size", instead));
    }
    let timeout = request.timeout.unwrap_or(DEFAULT_TIMEOUT_S);
    let sandbox = term::resume(&app, &caller, id, timeout, request.memory != Some(false)).await?;
    describe::opened(&app, &caller, &sandbox).await.map(Json)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Timeout {
    timeout: u32,
}

async fn set_timeout(
    State(app): State<App>,
    caller: Caller,
    Path(id): Path<SandboxId>,
    Json(Timeout { timeout }): Json<Timeout>,
) -> Result<StatusCode> {
    term::set(&app, &caller, id, timeout).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Pause {
    memory: Option<bool>,
    require_healthy_guest: Option<bool>,
}

async fn pause(
    State(app): State<App>,
    caller: Caller,
    Path(id): Path<SandboxId>,
    Json(request): Json<Pause>,
) -> Result<StatusCode> {
    let paused = async {
        let runs = sandboxes::find(&app, &caller, id).await?.state == sandboxes::State::Running;
        if runs && request.require_healthy_guest == Some(true) {
            vitals::ping(&app, &caller, id).await?;
        }
        term::set_aside(&app, &caller, id, request.memory != Some(false)).await
    };
    match paused.await {
        Ok(true) => Ok(StatusCode::NO_CONTENT),
        Ok(false) => Err(Error::new(
            Code::InvalidState,
            "the sandbox is paused already",
        )),
        // The SDKs take any 409 for that.
        Err(error) if error.code.status() == StatusCode::CONFLICT => {
            Err(Error::new(Code::NodeUnavailable, error.detail))
        }
        Err(error) => Err(error),
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fork {
    count: Option<u32>,
    timeout: Option<u32>,
}

async fn fork(
    State(app): State<App>,
    caller: Caller,
    Path(id): Path<SandboxId>,
    Idempotent(Fork { count, timeout }, idempotency): Idempotent<Fork>,
) -> Created {
    living(sandboxes::find(&app, &caller, id).await?)?;
    let (count, term_s) = (count.unwrap_or(1), timeout.or(Some(DEFAULT_TIMEOUT_S)));
    let mut forks = Vec::new();
    for fork in sandboxes::fork_for(&app, &caller, id, count, term_s, idempotency).await? {
        forks.push(json!({ "sandbox": describe::opened(&app, &caller, &fork).await? }));
    }
    Ok((StatusCode::CREATED, Json(forks.into())))
}

async fn set_network(
    State(app): State<App>,
    caller: Caller,
    Path(id): Path<SandboxId>,
    Json(network): Json<Network>,
) -> Result<StatusCode> {
    if network.exposure() != Exposure::default() {
        return Err(Error::invalid(
            "how ports are reached is fixed when a sandbox is created",
        ));
    }
    let narrowing = network.narrowing(&app, &caller).await?;
    narrowing::replace(&app, &caller, id, narrowing).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Retention {
    paused_retention_seconds: Option<i64>,
}

async fn set_retention(
    State(app): State<App>,
    caller: Caller,
    Path(id): Path<SandboxId>,
    Json(request): Json<Retention>,
) -> Result<StatusCode> {
    term::keep_aside_for(&app, &caller, id, request.paused_retention_seconds).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
struct Period {
    start: Option<i64>,
    end: Option<i64>,
}

async fn metrics(
    State(app): State<App>,
    caller: Caller,
    Path(id): Path<SandboxId>,
    Query(Period { start, end }): Query<Period>,
) -> Result<Json<Value>> {
    let sandbox = living(sandboxes::get(&app, &caller, id).await?)?;
    let period = start.unwrap_or(i64::MIN)..=end.unwrap_or(i64::MAX);
    let is_wanted = |usage: &Usage| period.contains(&usage.unix_seconds);
    let samples = vitals::usage(&app, &caller, id).await?.into_iter();
    let metrics = (samples.filter(is_wanted)).map(|usage| describe::metric(&sandbox, usage));
    Ok(Json(metrics.collect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filter_keeps_the_characters_that_a_query_reserves() {
        let decoded = decode_metadata("a%2526b=1%253D%252B%2520%2525&c=%25C3%25A9");
        let expected =
            [("a&b", "1=+ %"), ("c", "é")].map(|(key, value)| (key.into(), value.into()));
        assert_eq!(decoded, expected.into());
    }
}
