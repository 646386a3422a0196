//! Strict extractors. Their errors name the field at fault and never repeat its value, which may
//! be a secret.

use std::{fmt::Display, time::Duration};

use axum::{
    body::{Body, Bytes},
    extract::{FromRequest, FromRequestParts, MatchedPath, Request},
    http::request::Parts,
    response::{IntoResponse, Response},
};
use bulkhead_protocol::SandboxId;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde::{Deserialize, Deserializer, Serialize, de::DeserializeOwned, de::IgnoredAny};
use serde_json::Value;
use tokio::time::timeout;

use crate::{App, Caller, Code, Error, Result, idempotency::Idempotency};

const MAX_JSON_BYTES: usize = 4 * 1024 * 1024;
const JSON_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_QUOTED_CHARS: usize = 100;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// A JSON object, whatever the `Content-Type` says: `curl -d` sends the wrong one.
#[derive(Debug)]
pub struct Json<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Json<T> {
    type Rejection = Error;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        parse(&read(request.into_body(), MAX_JSON_BYTES).await?).map(Self)
    }
}

impl<T: Serialize> IntoResponse for Json<T> {
    fn into_response(self) -> Response {
        axum::Json(self.0).into_response()
    }
}

/// As [`Json`], of up to `BYTES`.
#[derive(Debug)]
pub struct LargeJson<T, const BYTES: usize>(pub T);

impl<T: DeserializeOwned, S: Sync, const BYTES: usize> FromRequest<S> for LargeJson<T, BYTES> {
    type Rejection = Error;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        parse(&read(request.into_body(), BYTES).await?).map(Self)
    }
}

/// As [`Json`], with the request's `Idempotency-Key`.
#[derive(Debug)]
pub struct Idempotent<T>(pub T, pub Idempotency);

impl<T: DeserializeOwned + Send> FromRequest<App> for Idempotent<T> {
    type Rejection = Error;

    async fn from_request(request: Request, app: &App) -> Result<Self> {
        let (mut parts, body) = request.into_parts();
        let json = read(body, MAX_JSON_BYTES).await?;
        let value = parse(&json)?;
        let Some(key) = parts.headers.remove("idempotency-key") else {
            return Ok(Self(value, Idempotency::default()));
        };
        let caller = Caller::from_request_parts(&mut parts, app).await?;
        let mut canonical: Value = parse(&json)?;
        canonical.sort_all_objects();
        let request = format!("{} {} {canonical}", parts.method, parts.uri.path());
        let idempotency = Idempotency::new(app, caller, key.as_bytes(), request.as_bytes());
        Ok(Self(value, idempotency.await?))
    }
}

/// Some of the query's parameters. A handler may take several of these: parameters that its
/// OpenAPI description lacks are refused before it runs.
#[derive(Debug)]
pub struct Query<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Query<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let query = parts.uri.query().unwrap_or_default();
        // The parser would put U+FFFD in the place of such bytes, and so name another file.
        if percent_encoding::percent_decode_str(query)
            .decode_utf8()
            .is_err()
        {
            return Err(Error::invalid("the query is not UTF-8"));
        }
        let pairs = form_urlencoded::parse(query.as_bytes());
        deserialize(serde_urlencoded::Deserializer::new(pairs)).map(Self)
    }
}

/// The path's ids. A malformed one answers like an unknown one.
#[derive(Debug)]
pub struct Path<T>(pub T);

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for Path<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        match axum::extract::Path::from_request_parts(parts, state).await {
            Ok(axum::extract::Path(ids)) => Ok(Self(ids)),
            Err(_) => {
                let pattern = parts.extensions.get().map_or("", MatchedPath::as_str);
                Err(Error::not_found(malformed_kind(pattern, parts.uri.path())))
            }
        }
    }
}

/// What the first malformed id in `path` should have named: the segment before it says.
fn malformed_kind<'a>(pattern: &'a str, path: &str) -> &'a str {
    let segments = pattern.split('/').zip(path.split('/')).skip(1);
    let collection = pattern
        .split('/')
        .zip(segments)
        .find_map(|(before, (name, value))| {
            (name.starts_with('{') && value.parse::<SandboxId>().is_err()).then_some(before)
        });
    match collection.unwrap_or("objects") {
        "sandboxes" => "sandbox",
        plural => plural.trim_end_matches('s'),
    }
}

pub(crate) async fn read(body: Body, limit: usize) -> Result<Bytes> {
    match timeout(JSON_TIMEOUT, Limited::new(body, limit).collect()).await {
        Ok(Ok(body)) => Ok(body.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(Error::new(
            Code::TooLarge,
            format!("a JSON body may have at most {limit} bytes"),
        )),
        Ok(Err(_)) | Err(_) => Err(incomplete_body()),
    }
}

pub(crate) fn incomplete_body() -> Error {
    Error::invalid("the request's body broke off or stalled before its end")
}

pub(crate) fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    let json = match body.strip_prefix(BYTE_ORDER_MARK).unwrap_or(body) {
        blank if blank.trim_ascii().is_empty() => "{}",
        bytes => str::from_utf8(bytes)
            .map_err(|_| Error::new(Code::MalformedJson, "the body is not JSON in UTF-8"))?,
    };
    // Syntax comes first, so that broken JSON is never reported as a wrong field.
    serde_json::from_str::<IgnoredAny>(json).map_err(|error| {
        Error::new(
            Code::MalformedJson,
            format!("the body is not JSON: {error}"),
        )
    })?;
    if !json.trim_start().starts_with('{') {
        return Err(Error::invalid("the body must be a JSON object"));
    }
    deserialize(&mut serde_json::Deserializer::from_str(json))
}

pub(crate) fn deserialize<'de, T: Deserialize<'de>>(input: impl Deserializer<'de>) -> Result<T> {
    serde_path_to_error::deserialize(input).map_err(|error| explain(error.path(), error.inner()))
}

pub(crate) fn unknown(kind: &str, name: &str) -> Error {
    let detail = format!("unknown {kind} `{}`", shorten(name));
    Error::new(Code::UnknownField, detail)
}

/// Rewrites serde's message, which quotes what it found before it says what it expected.
fn explain(path: &impl Display, error: &impl Display) -> Error {
    let (path, message) = (shorten(&path.to_string()), error.to_string());
    let message = message
        .rsplit_once(" at line ")
        .filter(|(_, position)| !position.contains(", expected "))
        .map_or(&*message, |(message, _)| message);
    let expected = message
        .rsplit_once(", expected ")
        .map(|(_, expected)| expected);
    if message.starts_with("unknown field `") {
        let expected = expected.unwrap_or("no fields");
        let detail = format!("unknown field `{path}`; expected {expected}");
        return Error::new(Code::UnknownField, detail);
    }
    let reason = match expected {
        Some(expected) => format!("expected {}", in_plain_words(expected)),
        None => message.to_owned(),
    };
    Error::invalid(match &*path {
        "." => reason,
        path => format!("`{path}`: {reason}"),
    })
}

fn in_plain_words(expected: &str) -> &str {
    match expected {
        "u8" => "a whole number from 0 to 255",
        "u16" => "a whole number from 0 to 65535",
        "u32" => "a whole number from 0 to 4294967295",
        "u64" => "a whole number that is not negative",
        "a nonzero u16" => "a whole number from 1 to 65535",
        "a nonzero u32" => "a whole number from 1 to 4294967295",
        "a map" => "an object",
        "a sequence" => "an array",
        _ if expected.starts_with("struct ") => "an object",
        _ => expected,
    }
}

/// A name with `=` in it probably carries its value.
fn shorten(name: &str) -> String {
    let name = name.chars().take_while(|&character| character != '=');
    name.take(MAX_QUOTED_CHARS).collect()
}
