//! Signed URLs. The SDKs sign them by themselves, with the sandbox's token.

use aws_lc_rs::{
    constant_time::verify_slices_are_equal,
    digest::{SHA256, digest},
};
use axum::{
    extract::FromRequestParts,
    http::{Method, request::Parts},
};
use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};
use bulkhead_protocol::SandboxId;
use serde::Deserialize;
use time::OffsetDateTime;

use crate::{
    App, Caller, Code, Error, Result,
    api::extract::Query,
    guest::{MAX_PATH_BYTES, MAX_USER_BYTES},
    sandboxes::tokens,
};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Signed {
    path: String,
    username: String,
    signature: String,
    signature_expiration: Option<i64>,
}

/// A URL names no sandbox, unless its host does.
pub async fn identify(
    app: &App,
    addressed: Option<SandboxId>,
    parts: &mut Parts,
) -> Result<(SandboxId, Caller)> {
    let Query(signed): Query<Signed> = Query::from_request_parts(parts, app).await?;
    let now = OffsetDateTime::now_utc().unix_timestamp();
    let refusal = match signed.signature_expiration {
        _ if signed.signature.is_empty() => "send the sandbox's `X-Access-Token`, or a `signature`",
        // The SDKs' users match these words.
        Some(expiry) if expiry < now => "signature is already expired",
        // Or one signature would stand for another path and user as well.
        _ if signed.username.contains(':') => "a signed `username` cannot contain a colon",
        _ if signed.path.len() > MAX_PATH_BYTES || signed.username.len() > MAX_USER_BYTES => {
            "the signed `path` or `username` is too long"
        }
        _ => {
            let writes = parts.method == Method::POST;
            return tokens::find(app, addressed, move |token| signed.is_by(token, writes)).await;
        }
    };
    Err(Error::new(Code::Unauthenticated, refusal))
}

impl Signed {
    fn is_by(&self, token: &str, writes: bool) -> bool {
        let operation = if writes { "write" } else { "read" };
        let expiry = self.signature_expiration.map(|at| format!(":{at}"));
        let (path, user, expiry) = (&self.path, &self.username, expiry.unwrap_or_default());
        let hash = digest(
            &SHA256,
            format!("{path}:{operation}:{user}:{token}{expiry}").as_bytes(),
        );
        let genuine = format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(hash));
        verify_slices_are_equal(genuine.as_bytes(), self.signature.as_bytes()).is_ok()
    }
}
