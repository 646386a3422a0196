//! The gate before every `/v1` route: the API key, the request rate, and the audit of denials.

use axum::{
    extract::{FromRequestParts, Request, State},
    http::{Extensions, HeaderMap, header, request::Parts},
    middleware::Next,
    response::{IntoResponse, Response},
};
use bulkhead_net::Peer;
use time::OffsetDateTime;
use tracing::{Span, field::display};

use super::admin::gate;
use crate::{
    Actor, App, Caller, Code, Error, Result,
    api_keys::{self, Lapse},
    audit,
    manage::admin_keys,
    observe::Route,
    rate_limits::Limited,
};

pub(super) async fn middleware(State(app): State<App>, request: Request, next: Next) -> Response {
    let mut actor = Actor::Anonymous;
    let is_admin = Route::of(&request).route.starts_with("/v1/admin/");
    let admitted = admit(&app, is_admin, request.headers(), &mut actor).await;
    pass(&app, &actor, admitted, request, next).await
}

/// As [`middleware`], for an app's key in `X-API-Key`.
pub(crate) async fn by_header(State(app): State<App>, request: Request, next: Next) -> Response {
    let mut actor = Actor::Anonymous;
    let secret = request.headers().get(crate::e2b::API_KEY);
    let caller = match secret.and_then(|secret| secret.to_str().ok()) {
        Some(secret) => admit_app(&app, secret, &mut actor).await,
        None => Err(refuse("send an API key as `X-API-Key`")),
    };
    pass(&app, &actor, caller.map(holding), request, next).await
}

/// As [`middleware`], for a caller whom a token has named.
pub(crate) async fn by_token(
    app: &App,
    caller: Result<Caller>,
    request: Request,
    next: Next,
) -> Response {
    let mut actor = Actor::Anonymous;
    let caller = caller.and_then(|caller| admit_known(app, caller, None, &mut actor));
    pass(app, &actor, caller.map(holding), request, next).await
}

fn holding(caller: Caller) -> Extensions {
    let mut extensions = Extensions::new();
    extensions.insert(caller);
    extensions
}

async fn pass(
    app: &App,
    actor: &Actor,
    admitted: Result<Extensions>,
    mut request: Request,
    next: Next,
) -> Response {
    let route = Route::of(&request);
    let from = request.extensions().get().map(|peer: &Peer| peer.address);
    let response = match admitted {
        Ok(admitted) => {
            request.extensions_mut().extend(admitted);
            next.run(request).await
        }
        Err(error) => error.into_response(),
    };
    if let Some(error) = response.extensions().get::<Error>() {
        audit::record_if_denial(app, actor, error, &route, from).await;
    }
    response
}

/// Sets `actor` as soon as the key is recognised, so that a refusal is audited under its owner.
async fn admit(
    app: &App,
    is_admin: bool,
    headers: &HeaderMap,
    actor: &mut Actor,
) -> Result<Extensions> {
    let secret =
        bearer(headers).ok_or_else(|| refuse("send an API key as `Authorization: Bearer KEY`"))?;
    let mut admitted = Extensions::new();
    if is_admin {
        admitted.insert(gate::admit(app, secret, actor).await?);
    } else {
        admitted.insert(admit_app(app, secret, actor).await?);
    }
    Ok(admitted)
}

async fn admit_app(app: &App, secret: &str, actor: &mut Actor) -> Result<Caller> {
    if secret.starts_with(admin_keys::MARK) {
        return Err(refuse(
            "an admin key opens only /v1/admin; use an app's key",
        ));
    }
    let (caller, lapse) = api_keys::identify(app, secret, OffsetDateTime::now_utc())
        .await?
        .ok_or_else(unknown_key)?;
    admit_known(app, caller, lapse, actor)
}

fn admit_known(
    app: &App,
    caller: Caller,
    lapse: Option<Lapse>,
    actor: &mut Actor,
) -> Result<Caller> {
    *actor = caller.actor();
    Span::current()
        .record("tenant", display(caller.tenant))
        .record("key", display(caller.key));
    check_lapse(lapse)?;
    let (tenant, rate) = (Limited::Tenant(caller.tenant), caller.quotas.requests_per_s);
    app.rate_limits.check(tenant, rate).map(|()| caller)
}

fn refuse(detail: &'static str) -> Error {
    Error::new(Code::Unauthenticated, detail)
}

pub(crate) fn unknown_key() -> Error {
    refuse("this API key is not known here")
}

pub(crate) fn check_lapse(lapse: Option<Lapse>) -> Result<()> {
    match lapse {
        Some(Lapse::Revoked) => Err(refuse("this API key was revoked; ask for a new one")),
        Some(Lapse::Expired) => Err(refuse("this API key has expired; ask for a new one")),
        None => Ok(()),
    }
}

pub(crate) fn bearer(headers: &HeaderMap) -> Option<&str> {
    let value = headers.get(header::AUTHORIZATION)?.to_str().ok()?;
    let (scheme, secret) = value.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| secret.trim())
}

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let caller = parts.extensions.get().cloned();
        caller.ok_or_else(|| Error::internal("a route that needs a caller is outside the gate"))
    }
}
