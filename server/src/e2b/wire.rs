//! E2B's shapes for errors, lists, times and downloads.

use axum::{
    body::Body,
    extract::Request,
    http::{HeaderValue, StatusCode, header},
    middleware::Next,
    response::{IntoResponse, Response},
};
use serde::{Deserialize, Serialize};
use serde_json::json;
use time::{OffsetDateTime, format_description::well_known::Rfc3339};

use crate::{
    Code, Error, Result,
    api::extract::Json,
    files::Target,
    paging::{Page, PageQuery},
};

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Paging {
    limit: Option<u32>,
    next_token: Option<String>,
}

impl From<Paging> for PageQuery {
    fn from(paging: Paging) -> Self {
        Self {
            cursor: paging.next_token,
            limit: paging.limit,
        }
    }
}

/// An array, with the next page's token in a header.
#[derive(Debug)]
pub struct Paged<T>(pub Page<T>);

impl<T: Serialize> IntoResponse for Paged<T> {
    fn into_response(self) -> Response {
        let next = self.0.next.map(|token| [("x-next-token", token)]);
        (next, Json(self.0.items)).into_response()
    }
}

pub fn timestamp(at: OffsetDateTime) -> String {
    // Every time here has a year of four digits.
    at.format(&Rfc3339).unwrap_or_default()
}

/// A browser may follow a signed URL, and must not show the file as a page of the portal's.
pub async fn download(target: Target) -> Result<Response> {
    let (size, contents) = target.read().await?;
    let inert = [
        (header::CONTENT_TYPE, "application/octet-stream"),
        (header::CONTENT_DISPOSITION, "attachment"),
        (header::CONTENT_SECURITY_POLICY, "sandbox"),
    ];
    let length = size.map(|size| [(header::CONTENT_LENGTH, size)]);
    Ok((inert, length, Body::from_stream(contents)).into_response())
}

/// For an option of the SDKs that Bulkhead lacks.
pub fn unsupported(what: &str, instead: &str) -> Error {
    Error::invalid(format!("Bulkhead does not support {what}; {instead}"))
}

/// Turns the problems of the routes within into `{code, message}`.
pub async fn restate_errors(request: Request, next: Next) -> Response {
    let mut response = next.run(request).await;
    let Some(error) = response.extensions().get::<Error>().cloned() else {
        return response;
    };
    let content_type = response.headers().get(header::CONTENT_TYPE);
    if content_type.is_none_or(|kind| kind != "application/problem+json") {
        return response;
    }
    let status = match error.code {
        Code::UnknownTemplate => StatusCode::NOT_FOUND,
        _ => response.status(),
    };
    restate(&mut response, status, json!(status.as_u16()), &error.detail);
    response
}

/// Keeps the response's other headers, and its error for the log.
pub fn restate(
    response: &mut Response,
    status: StatusCode,
    code: serde_json::Value,
    message: &str,
) {
    *response.status_mut() = status;
    *response.body_mut() = Body::from(json!({ "code": code, "message": message }).to_string());
    let headers = response.headers_mut();
    headers.remove(header::CONTENT_LENGTH);
    let json = HeaderValue::from_static("application/json");
    headers.insert(header::CONTENT_TYPE, json);
}
