//! What E2B's agent does inside a sandbox. Here the server does it, through the guest daemon, so
//! that each command and transfer is authorised and audited as on `/v1`.

mod errors;
mod filesystem;
mod process;
mod rpc;
mod signature;
mod transfer;

use axum::{
    Router,
    extract::{FromRequestParts, Request, State},
    http::{StatusCode, header, request::Parts},
    middleware::{Next, from_fn, from_fn_with_state},
    response::Response,
    routing::get,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use bulkhead_protocol::SandboxId;

use crate::{
    App, Caller, Code, Error, Result,
    api::auth,
    commands::Commands,
    files::{Location, Target},
    ports::Addressed,
    sandboxes::{
        self,
        tokens::{self, Purpose},
    },
};

const ACCESS_TOKEN: &str = "x-access-token";
pub const FILES_PATH: &str = "/files";

pub(super) fn routes(app: &App) -> Router<App> {
    Router::new()
        .route("/health", get(health))
        .route(FILES_PATH, get(transfer::download).post(transfer::upload))
        .merge(process::routes())
        .merge(filesystem::routes())
        .route_layer(from_fn_with_state(app.clone(), gate))
        .route_layer(from_fn(errors::restate))
}

async fn gate(State(app): State<App>, request: Request, next: Next) -> Response {
    let (mut parts, body) = request.into_parts();
    let caller = identify(&app, &mut parts).await.map(|(sandbox, caller)| {
        parts.extensions.insert(Addressed { sandbox });
        caller
    });
    auth::by_token(&app, caller, Request::from_parts(parts, body), next).await
}

async fn identify(app: &App, parts: &mut Parts) -> Result<(SandboxId, Caller)> {
    let addressed = parts.extensions.get().map(|it: &Addressed| it.sandbox);
    let token = parts.headers.get(ACCESS_TOKEN);
    match (addressed, token.and_then(|token| token.to_str().ok())) {
        (Some(id), Some(token)) => {
            Ok((id, tokens::identify(app, id, Purpose::Agent, token).await?))
        }
        _ if parts.uri.path() == FILES_PATH => signature::identify(app, addressed, parts).await,
        _ => Err(Error::new(
            Code::Unauthenticated,
            "send the sandbox's `X-Access-Token`, with `E2b-Sandbox-Id` and `E2b-Sandbox-Port`",
        )),
    }
}

/// One caller's business with one sandbox, as one of its users.
struct Session {
    app: App,
    caller: Caller,
    sandbox: SandboxId,
    user: Option<String>,
}

impl FromRequestParts<App> for Session {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self> {
        let addressed = parts.extensions.get::<Addressed>().copied();
        Ok(Self {
            app: app.clone(),
            caller: Caller::from_request_parts(parts, app).await?,
            sandbox: addressed.ok_or_else(sandboxes::not_found)?.sandbox,
            user: user_of(parts)?,
        })
    }
}

/// The name comes as that of Basic authentication, without a password.
fn user_of(parts: &Parts) -> Result<Option<String>> {
    let value = parts.headers.get(header::AUTHORIZATION);
    let Some(encoded) = value.and_then(|value| value.as_bytes().strip_prefix(b"Basic ")) else {
        return Ok(None);
    };
    let text = BASE64_STANDARD.decode(encoded).ok();
    let text = text.and_then(|text| String::from_utf8(text).ok());
    let name = text.and_then(|text| Some(text.split_once(':')?.0.to_owned()));
    (name.map(Some)).ok_or_else(|| Error::invalid("`Authorization` does not name a user"))
}

impl Session {
    fn commands(&self) -> Commands {
        Commands::new(self.app.clone(), self.caller.clone(), self.sandbox)
    }

    /// E2B's agent is root, so programs count on writing anywhere. The user owns what is made.
    fn file(&self, path: String) -> Target {
        Target {
            app: self.app.clone(),
            caller: self.caller.clone(),
            sandbox: self.sandbox,
            location: Location {
                path: if path.is_empty() { ".".into() } else { path },
                user: self.user.clone(),
                unchecked: true,
            },
        }
    }
}

async fn health(session: Session) -> Result<StatusCode> {
    sandboxes::connect(&session.app, &session.caller, session.sandbox).await?;
    Ok(StatusCode::NO_CONTENT)
}
