//! The agent's errors. The SDKs choose their exception by the code, and some by the words.

use axum::{
    extract::Request,
    http::{StatusCode, header},
    middleware::Next,
    response::Response,
};
use serde_json::{Value, json};

use super::rpc;
use crate::{Code, Error, e2b::wire};

/// Gives the problems of the routes within the form that their protocol has.
pub async fn restate(request: Request, next: Next) -> Response {
    let is_rpc = request.uri().path().contains('.');
    let content_type = request.headers().get(header::CONTENT_TYPE);
    let is_stream = content_type.is_some_and(|kind| kind == rpc::STREAM_TYPE);
    let mut response = next.run(request).await;
    let Some(error) = response.extensions().get::<Error>().cloned() else {
        return response;
    };
    if is_stream {
        let mut ended = rpc::refusal(&error);
        ended.extensions_mut().insert(error);
        return ended;
    }
    let (status, code, message) = translate(&error);
    let code = if is_rpc {
        json!(code)
    } else {
        json!(status.as_u16())
    };
    wire::restate(&mut response, status, code, &message);
    response
}

pub fn in_stream(error: &Error) -> Value {
    let (_, code, message) = translate(error);
    json!({ "code": code, "message": message })
}

/// The status, Connect's code, and the message.
fn translate(error: &Error) -> (StatusCode, &'static str, String) {
    let (status, detail) = (error.code.status(), &error.detail);
    if error.is_missing("sandbox") || error.code == Code::InvalidState {
        let message = format!("A running sandbox was not found: {detail}");
        return (StatusCode::BAD_GATEWAY, "unavailable", message);
    }
    let code = match status {
        StatusCode::BAD_REQUEST | StatusCode::PAYLOAD_TOO_LARGE => "invalid_argument",
        StatusCode::UNAUTHORIZED => "unauthenticated",
        StatusCode::FORBIDDEN => "permission_denied",
        StatusCode::NOT_FOUND => "not_found",
        StatusCode::CONFLICT => "failed_precondition",
        StatusCode::TOO_MANY_REQUESTS => "resource_exhausted",
        StatusCode::BAD_GATEWAY | StatusCode::SERVICE_UNAVAILABLE => "unavailable",
        _ => "internal",
    };
    (status, code, detail.to_string())
}
