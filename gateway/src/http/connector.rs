//! A request to a connector: the server decides it, or has permitted it, and the gateway adds the credential.

use std::sync::Arc;

use base64::{Engine, prelude::BASE64_STANDARD};
use bulkhead_connector::permit::{self, Answer, Wish};
use bulkhead_protocol::{
    egress::{Denial, Endpoint, Grant, Host, Policy},
    gateway::{Call, MAX_HELD_BODY_BYTES, Verdict},
};
use http_body_util::BodyExt;
use hyper::{
    HeaderMap, StatusCode,
    body::Body as _,
    header::{ACCEPT_CHARSET, ACCEPT_ENCODING, HeaderName, HeaderValue, IF_RANGE, RANGE, TRAILER},
};
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::timeout;

use super::{
    Body, IDLE_TIMEOUT, Request, Response, Session, full,
    head::{self, Intent},
    screen,
};
use crate::{
    credential::Credential, destination::Destination, failure::Failure, limits::Room,
    permits::Course, sandbox::Sandbox,
};

/// The guest does not choose whether a credential travels in clear. Nor does it get a WebSocket,
/// whose messages would pass by the tools and the redaction.
pub fn check(
    policy: &Policy,
    host: &Host,
    port: u16,
    tls: bool,
    intent: Intent,
) -> Result<(), Denial> {
    let is_it =
        |endpoint: &Endpoint| (&endpoint.host, endpoint.port, endpoint.tls) == (host, port, tls);
    let is_fit = intent == Intent::Exchange && policy.connectors.iter().any(is_it);
    is_fit.then_some(()).ok_or(Denial::WrongProtocol)
}

pub async fn call(session: &Session, grant: &Grant, request: Request) -> Result<Response, Failure> {
    let Destination {
        sandbox,
        host,
        port,
        ..
    } = &*session.destination;
    let (mut head, mut body) = request.into_parts();
    // A secret is not recognised in pieces, compressed or in another character set. Trailers,
    // which the server never sees, are not sent.
    for name in [RANGE, IF_RANGE, ACCEPT_CHARSET, TRAILER] {
        head.headers.remove(name);
    }
    let identity = HeaderValue::from_static("identity");
    head.headers.insert(ACCEPT_ENCODING, identity);

    let mut call = Call {
        sandbox: sandbox.id,
        host: host.clone(),
        port: *port,
        tls: session.transport.tls,
        method: head.method.to_string(),
        path: head::path(&head.uri),
        headers: as_text(&head.headers)?,
        body: body.is_end_stream().then(String::new),
    };
    let mut room = sandbox.limits.room();
    let credential = match clear(sandbox, &call).await? {
        Some(credential) => {
            body = screen::without_trailers(body);
            credential
        }
        None => {
            let bytes = read_whole(body, &mut room).await?;
            call.body = Some(BASE64_STANDARD.encode(&bytes));
            body = full(bytes);
            obey(ask(sandbox, "/call", &call).await?)?.ok_or_else(Failure::unavailable)?
        }
    };
    drop(call);

    for (name, value) in &credential.headers {
        head.headers.insert(name, value.clone());
    }
    let response = (session
        .upstream
        .send(grant, Request::from_parts(head, body)))
    .await?;
    screen::response(response, &credential, sandbox.limits.room())
}

/// `None` if the server needs the body.
async fn clear(sandbox: &Sandbox, call: &Call) -> Result<Option<Arc<Credential>>, Failure> {
    let is_in_burst = permit::is_read(call) && !sandbox.limits.single_reads.try_turn();
    let wishing = match is_in_burst.then(|| sandbox.permits.course(call)) {
        Some(Course::Pass(credential)) => return Ok(Some(credential)),
        Some(Course::Wish(wishing)) => wishing,
        Some(Course::Ask) | None => return obey(ask(sandbox, "/call", call).await?),
    };
    let wish = Wish {
        call: call.clone(),
        known: wishing.known(),
    };
    let Answer { verdict, permit } = ask(sandbox, "/permit", &wish).await?;
    let credential = obey(verdict)?;
    if let Some((permit, credential)) = permit.zip(credential.clone()) {
        let journal = &sandbox.gateway.journal;
        (sandbox.permits).accept((call, wishing), permit, credential, journal);
    }
    Ok(credential)
}

/// If the guest goes away, this is dropped and the call ends.
async fn ask<T: DeserializeOwned>(
    sandbox: &Sandbox,
    route: &str,
    question: &impl Serialize,
) -> Result<T, Failure> {
    let _turn = sandbox.limits.calls.acquire().await;
    // Boxed, since the future of every request is as large as its rarest branch.
    let answer = Box::pin(sandbox.relay.wait_for(route, question)).await;
    answer.map_err(|error| {
        tracing::warn!(sandbox = %sandbox.id, %error, "cannot have a call decided");
        Failure::unavailable()
    })
}

fn obey(verdict: Verdict) -> Result<Option<Arc<Credential>>, Failure> {
    match verdict {
        Verdict::Pass(pass) => Ok(Some(Credential::of(pass)?.into())),
        Verdict::NeedsBody => Ok(None),
        Verdict::Refuse {
            status,
            code,
            detail,
        } => {
            let status = StatusCode::from_u16(status).unwrap_or(StatusCode::FORBIDDEN);
            Err(Failure::new(status, &code, detail))
        }
    }
}

fn as_text(headers: &HeaderMap) -> Result<Vec<(String, String)>, Failure> {
    let as_text =
        |(name, value): (&HeaderName, &HeaderValue)| match str::from_utf8(value.as_bytes()) {
            Ok(value) => Ok((name.to_string(), value.to_owned())),
            Err(_) => Err(Failure::invalid(format!("the header {name} is not UTF-8"))),
        };
    headers.iter().map(as_text).collect()
}

async fn read_whole(mut body: Body, room: &mut Room) -> Result<Vec<u8>, Failure> {
    let too_large = || {
        let mib = MAX_HELD_BODY_BYTES >> 20;
        let detail = format!("a body that must be checked or approved may have {mib} MiB");
        Failure::new(StatusCode::PAYLOAD_TOO_LARGE, "too_large", detail)
    };
    if body.size_hint().lower() > MAX_HELD_BODY_BYTES as u64 {
        return Err(too_large());
    }
    let mut bytes = Vec::new();
    let stalled = |_| Failure::invalid("the request's body stalled");
    while let Some(frame) = timeout(IDLE_TIMEOUT, body.frame()).await.map_err(stalled)? {
        let frame = frame.map_err(Failure::invalid)?;
        bytes.extend_from_slice(&frame.into_data().unwrap_or_default());
        if bytes.len() > MAX_HELD_BODY_BYTES {
            return Err(too_large());
        }
        if !room.resize(bytes.len()) {
            return Err(Denial::Limit.into());
        }
    }
    Ok(bytes)
}
