//! Connect's streams, in JSON: each message has a flag byte and a 32-bit length before it.

use std::{convert::Infallible, io, time::Duration};

use axum::{
    body::Body,
    http::header,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::timeout;
use tokio_util::{codec::LengthDelimitedCodec, io::StreamReader};

use super::errors;
use crate::{
    Code, Error, Result,
    api::{extract, stream::upload},
    files::UPLOAD_PATIENCE,
};

pub const STREAM_TYPE: &str = "application/connect+json";
pub const MAX_MESSAGE_BYTES: usize = 32 << 20;
/// Shorter than proxies let a connection idle.
const KEEP_ALIVE: Duration = Duration::from_secs(15);
const MESSAGE: u8 = 0;
const END: u8 = 2;

/// What a stream of replies has next.
pub enum Next {
    Message(Value),
    /// Ends the stream with an error that only Connect has a code for.
    Failure(&'static str, &'static str),
}

pub fn requests<T: DeserializeOwned>(body: Body) -> impl Stream<Item = Result<T>> {
    let bytes = upload(body, UPLOAD_PATIENCE).map_err(io::Error::other);
    let frames = LengthDelimitedCodec::builder()
        .length_field_offset(1)
        .max_frame_length(MAX_MESSAGE_BYTES)
        .new_read(StreamReader::new(Box::pin(bytes)));
    frames.map(|frame| match frame {
        Ok(json) => extract::parse(&json),
        Err(error) if error.kind() == io::ErrorKind::InvalidData => Err(Error::new(
            Code::TooLarge,
            format!("a message of `{STREAM_TYPE}` may have at most {MAX_MESSAGE_BYTES} bytes"),
        )),
        Err(_) => Err(extract::incomplete_body()),
    })
}

/// The one request of a call whose replies stream.
pub async fn request<T: DeserializeOwned>(body: Body) -> Result<T> {
    // Reading to the end lets an HTTP/1.1 server notice when the caller hangs up.
    let mut all: Vec<T> = requests(body).take(2).try_collect().await?;
    let only = all.pop().filter(|_| all.is_empty());
    only.ok_or_else(|| Error::invalid("this call takes exactly one message"))
}

/// Sends `keep_alive` whenever there has been nothing else for a while.
pub fn replies(
    replies: impl Stream<Item = Result<Next>> + Send + 'static,
    keep_alive: Value,
) -> Response {
    let keep_alive = frame(MESSAGE, &keep_alive);
    let frames = stream::unfold(Some(replies.boxed()), move |replies| {
        let keep_alive = keep_alive.clone();
        async move {
            let mut replies = replies?;
            let end = match timeout(KEEP_ALIVE, replies.next()).await {
                Err(_) => return Some((keep_alive, Some(replies))),
                Ok(Some(Ok(Next::Message(reply)))) => {
                    return Some((frame(MESSAGE, &reply), Some(replies)));
                }
                Ok(Some(Ok(Next::Failure(code, message)))) => {
                    json!({ "error": { "code": code, "message": message } })
                }
                Ok(Some(Err(error))) => json!({ "error": errors::in_stream(&error) }),
                Ok(None) => json!({}),
            };
            Some((frame(END, &end), None))
        }
    });
    respond(Body::from_stream(frames.map(Ok::<_, Infallible>)))
}

pub fn refusal(error: &Error) -> Response {
    respond(frame(END, &json!({ "error": errors::in_stream(error) })).into())
}

fn respond(body: Body) -> Response {
    // nginx would hold messages back until it has a buffer full.
    let unbuffered = [("x-accel-buffering", "no")];
    ([(header::CONTENT_TYPE, STREAM_TYPE)], unbuffered, body).into_response()
}

fn frame(flags: u8, message: &Value) -> Bytes {
    let json = message.to_string();
    // A message is at most one of the guest's frames, which are far shorter.
    let length = u32::try_from(json.len()).unwrap_or(u32::MAX);
    [&[flags][..], &length.to_be_bytes(), json.as_bytes()]
        .concat()
        .into()
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn parsed(bytes: Vec<u8>) -> Result<Value, Code> {
        request(bytes.into()).await.map_err(|error| error.code)
    }

    #[tokio::test]
    async fn a_request_is_one_whole_message() {
        let (message, one) = (
            json!({ "a": 1 }),
            frame(MESSAGE, &json!({ "a": 1 })).to_vec(),
        );
        assert_eq!(parsed(one.clone()).await, Ok(message));
        assert_eq!(parsed(one.repeat(2)).await, Err(Code::InvalidRequest));
        assert_eq!(parsed(one[..8].to_vec()).await, Err(Code::InvalidRequest));
        assert_eq!(parsed(Vec::new()).await, Err(Code::InvalidRequest));
        assert_eq!(parsed(b"{\"bare\": 1}".to_vec()).await, Err(Code::TooLarge));
    }
}
