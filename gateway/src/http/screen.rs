//! What a guest gets to see of a connector's response.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::{
    HeaderMap, StatusCode,
    body::Frame,
    header::{
        ACCEPT_RANGES, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, HeaderValue, SET_COOKIE,
        TRANSFER_ENCODING,
    },
};

use super::{Body, Response, head::tokens, redact::Redactor, tools::ToolFilter};
use crate::{credential::Credential, failure::Failure, limits::Room};

pub fn response(
    response: Response,
    credential: &Credential,
    room: Room,
) -> Result<Response, Failure> {
    let redactor = credential.redactor.clone();
    if redactor.is_idle() && credential.visible_tools.is_none() {
        return Ok(response);
    }
    let (mut head, body) = response.into_parts();
    if head.status == StatusCode::PARTIAL_CONTENT || is_encoded(&head.headers) {
        let detail = "the reply is compressed or partial, so it cannot be checked for credentials";
        return Err(Failure::upstream(detail));
    }
    // They hold the server's own reason phrase and spelling of header names.
    head.extensions.clear();
    head.headers.remove(ACCEPT_RANGES);
    if !redactor.is_idle() {
        // A session that the credential has opened is as good as the credential.
        head.headers.remove(SET_COOKIE);
    }
    let tools = credential.visible_tools.clone().map(|visible| {
        head.headers.remove(CONTENT_LENGTH);
        ToolFilter::new(visible, is_event_stream(&head.headers))
    });
    head.headers = redact_headers(&redactor, head.headers);
    let body = Screened {
        has_ended: hyper::body::Body::is_end_stream(&body),
        body,
        tools,
        redactor,
        room,
        trailers: None,
    };
    Ok(Response::from_parts(head, body.boxed()))
}

pub fn without_trailers(body: Body) -> Body {
    let data_only = |frame: Frame<Bytes>| Frame::data(frame.into_data().unwrap_or_default());
    match hyper::body::Body::is_end_stream(&body) {
        true => body,
        false => body.map_frame(data_only).boxed(),
    }
}

fn is_encoded(headers: &HeaderMap) -> bool {
    tokens(headers, CONTENT_ENCODING).any(|token| !token.eq_ignore_ascii_case(b"identity"))
        || tokens(headers, TRANSFER_ENCODING).any(|token| !token.eq_ignore_ascii_case(b"chunked"))
}

fn is_event_stream(headers: &HeaderMap) -> bool {
    let is_it = |kind: &[u8]| kind.to_ascii_lowercase().starts_with(b"text/event-stream");
    tokens(headers, CONTENT_TYPE).any(is_it)
}

fn redact_headers(redactor: &Redactor, headers: HeaderMap) -> HeaderMap {
    let is_clean = |text: &[u8]| !redactor.finds_secret_in(text);
    if (headers.iter()).all(|(name, value)| is_clean(name.as_ref()) && is_clean(value.as_ref())) {
        return headers;
    }
    (headers.iter())
        .filter(|(name, _)| is_clean(name.as_ref()))
        .filter_map(|(name, value)| {
            let value = HeaderValue::try_from(redactor.whole(value.as_bytes())).ok()?;
            Some((name.clone(), value))
        })
        .collect()
}

struct Screened {
    body: Body,
    tools: Option<ToolFilter>,
    redactor: Redactor,
    room: Room,
    has_ended: bool,
    /// They wait for the last of the data.
    trailers: Option<HeaderMap>,
}

impl Screened {
    fn push(&mut self, data: &[u8]) -> io::Result<Vec<u8>> {
        let Some(tools) = &mut self.tools else {
            return Ok(self.redactor.push(data));
        };
        let filtered = tools.push(data)?;
        if !self.room.resize(tools.held()) {
            return Err(io::Error::other("an MCP message is too large"));
        }
        Ok(self.redactor.push(&filtered))
    }

    fn finish(&mut self) -> io::Result<Vec<u8>> {
        self.has_ended = true;
        let rest = self.tools.take().map(ToolFilter::finish).transpose()?;
        Ok(self.redactor.finish(&rest.unwrap_or_default()))
    }
}

impl hyper::body::Body for Screened {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        while !self.has_ended {
            let frame = ready!(Pin::new(&mut self.body).poll_frame(context)).transpose()?;
            let data = match frame.map(Frame::into_data) {
                Some(Ok(data)) => self.push(&data)?,
                Some(Err(other)) => {
                    let trailers = other.into_trailers().ok();
                    self.trailers = trailers.map(|all| redact_headers(&self.redactor, all));
                    self.finish()?
                }
                None => self.finish()?,
            };
            if !data.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(data.into()))));
            }
        }
        Poll::Ready(
            self.trailers
                .take()
                .map(|trailers| Ok(Frame::trailers(trailers))),
        )
    }

    fn is_end_stream(&self) -> bool {
        self.has_ended && self.trailers.is_none()
    }
}
