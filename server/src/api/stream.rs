//! Bodies that stream: uploads in, server-sent events out.

use std::{convert::Infallible, time::Duration};

use axum::{
    body::Body,
    http::{HeaderMap, header},
    response::{
        IntoResponse, Response, Sse,
        sse::{Event, KeepAlive},
    },
};
use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use serde::Serialize;
use tokio::time::timeout;

use super::extract::incomplete_body;
use crate::{Error, Result, observe::RequestId};

/// Shorter than proxies let a connection idle.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

/// Raw bytes.
#[derive(utoipa::ToSchema)]
#[schema(value_type = String, format = Binary)]
#[expect(dead_code, reason = "it only describes bodies")]
pub(super) struct Binary(Vec<u8>);

/// A request's body, which fails if the caller sends nothing for `patience`.
pub(crate) fn upload(body: Body, patience: Duration) -> impl Stream<Item = Result<Bytes>> {
    stream::try_unfold(body.into_data_stream(), move |mut body| async move {
        match timeout(patience, body.next()).await {
            Ok(Some(Ok(bytes))) => Ok(Some((bytes, body))),
            Ok(None) => Ok(None),
            Ok(Some(Err(_))) | Err(_) => Err(incomplete_body()),
        }
    })
}

pub(super) fn wants_events(headers: &HeaderMap) -> bool {
    let accepted = headers.get_all(header::ACCEPT).into_iter();
    let mut accepted = accepted.filter_map(|value| value.to_str().ok());
    accepted.any(|types| types.to_ascii_lowercase().contains("text/event-stream"))
}

/// Where a client that reconnects wants to go on.
pub(super) fn last_event_id<T: std::str::FromStr>(headers: &HeaderMap) -> Result<Option<T>> {
    let parse = |id: &axum::http::HeaderValue| {
        let id = id.to_str().ok().and_then(|id| id.parse().ok());
        id.ok_or_else(|| Error::invalid("`Last-Event-ID` is not the id of one of these events"))
    };
    headers.get("last-event-id").map(parse).transpose()
}

pub(super) fn event(name: &str, data: impl Serialize) -> Event {
    Event::default()
        .event(name)
        .data(serde_json::json!(data).to_string())
}

/// An error becomes an `error` event. The stream must end after one.
pub(super) fn events(events: impl Stream<Item = Result<Event>> + Send + 'static) -> Response {
    let request_id = RequestId::current();
    let problem = move |error: Error| event("error", error.problem(request_id));
    let events = events.map(move |event| Ok::<_, Infallible>(event.unwrap_or_else(problem)));
    let events = Sse::new(events).keep_alive(KeepAlive::new().interval(KEEP_ALIVE));
    // nginx would hold events back until it has a buffer full.
    ([("x-accel-buffering", "no")], events).into_response()
}
