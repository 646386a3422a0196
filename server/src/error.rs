//! The server's one error type, and how it reaches a caller: as an RFC 9457 problem.

use std::{borrow::Cow, error::Error as StdError, fmt};

use axum::{
    Json,
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use bulkhead_kms::{KeyError, SealError};
use bulkhead_protocol::guest::{ChannelError, Failure, FailureKind};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::observe::RequestId;

pub type Result<T, E = Error> = std::result::Result<T, E>;

const MAX_GUEST_MESSAGE_CHARS: usize = 5000;

/// What went wrong, in a form that programs can rely on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    MalformedJson,
    UnknownField,
    InvalidRequest,
    UnknownTemplate,
    Unauthenticated,
    MissingScope,
    Forbidden,
    QuotaExceeded,
    PermissionDenied,
    KeyRevoked,
    Quarantined,
    ConnectorUnavailable,
    NoTool,
    ToolOff,
    ConsentRequired,
    ApprovalDenied,
    ApprovalExpired,
    NotFound,
    FileNotFound,
    MethodNotAllowed,
    InvalidState,
    Conflict,
    SandboxBusy,
    SnapshotDamaged,
    VolumeInUse,
    VolumeChanged,
    IdempotencyConflict,
    TooLarge,
    RateLimited,
    SandboxExhausted,
    Internal,
    SandboxUnreachable,
    PortClosed,
    IdentityProviderFailed,
    ConnectorFailed,
    NoCapacity,
    StillStarting,
    NodeUnavailable,
    DatabaseUnavailable,
    StoreUnavailable,
    KeyUnavailable,
    DiskFull,
}

impl Code {
    pub fn status(self) -> StatusCode {
        use Code::*;
        match self {
            MalformedJson | UnknownField | InvalidRequest | UnknownTemplate => {
                StatusCode::BAD_REQUEST
            }
            Unauthenticated => StatusCode::UNAUTHORIZED,
            Forbidden => StatusCode::FORBIDDEN,
            MissingScope | QuotaExceeded | PermissionDenied | KeyRevoked => StatusCode::FORBIDDEN,
            Quarantined => StatusCode::FORBIDDEN,
            ConnectorUnavailable | NoTool | ToolOff | ConsentRequired | ApprovalDenied
            | ApprovalExpired => StatusCode::FORBIDDEN,
            NotFound | FileNotFound => StatusCode::NOT_FOUND,
            MethodNotAllowed => StatusCode::METHOD_NOT_ALLOWED,
            InvalidState | Conflict | SandboxBusy | SnapshotDamaged | VolumeInUse
            | VolumeChanged | IdempotencyConflict => StatusCode::CONFLICT,
            TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            RateLimited | SandboxExhausted => StatusCode::TOO_MANY_REQUESTS,
            Internal => StatusCode::INTERNAL_SERVER_ERROR,
            SandboxUnreachable | PortClosed | IdentityProviderFailed | ConnectorFailed => {
                StatusCode::BAD_GATEWAY
            }
            NoCapacity | StillStarting | NodeUnavailable | DatabaseUnavailable
            | StoreUnavailable | KeyUnavailable => StatusCode::SERVICE_UNAVAILABLE,
            DiskFull => StatusCode::INSUFFICIENT_STORAGE,
        }
    }
}

/// The name on the wire.
impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// `detail` is for the caller and `cause` for the log. It displays as the log should have it:
/// without a `detail` that may quote a tenant.
#[derive(Debug, Clone)]
pub struct Error {
    pub code: Code,
    pub detail: Cow<'static, str>,
    /// The argument at fault, so that a form can show `detail` beside it.
    pub field: Option<&'static str>,
    cause: Option<String>,
}

impl Error {
    pub fn new(code: Code, detail: impl Into<Cow<'static, str>>) -> Self {
        let detail = detail.into();
        let cause = None;
        Self {
            code,
            detail,
            field: None,
            cause,
        }
    }

    pub fn invalid(detail: impl Into<Cow<'static, str>>) -> Self {
        Self::new(Code::InvalidRequest, detail)
    }

    /// Says the same of a malformed id, an unknown one and someone else's.
    pub fn not_found(kind: &str) -> Self {
        Self::new(Code::NotFound, format!("there is no such {kind}"))
    }

    /// Whether this is [`Self::not_found`] for that kind of object.
    pub(crate) fn is_missing(&self, kind: &str) -> bool {
        self.code == Code::NotFound && self.detail == Self::not_found(kind).detail
    }

    pub fn internal(cause: impl Into<Box<dyn StdError + Send + Sync>>) -> Self {
        let detail = "the server failed; its log has the cause under this request's id";
        Self::new(Code::Internal, detail).because(cause)
    }

    pub fn in_field(mut self, field: &'static str) -> Self {
        self.field = Some(field);
        self
    }

    pub fn store(cause: bulkhead_store::Error) -> Self {
        let detail = "the snapshot store is unreachable or full; try again later";
        Self::new(Code::StoreUnavailable, detail).because(cause)
    }

    /// Adds what the operator needs to know and the caller should not.
    pub fn because(mut self, cause: impl Into<Box<dyn StdError + Send + Sync>>) -> Self {
        let cause = cause.into();
        let chain = std::iter::successors(Some(&*cause as &dyn StdError), |&error| error.source());
        let mut messages: Vec<_> = chain.map(ToString::to_string).collect();
        messages.dedup_by(|source, error| error.ends_with(source.as_str()));
        self.cause = Some(messages.join(": "));
        self
    }

    pub(crate) fn database_unavailable() -> Self {
        let detail = "the database does not answer; try again shortly";
        Self::new(Code::DatabaseUnavailable, detail)
    }

    pub(crate) fn problem(&self, request_id: Option<RequestId>) -> Problem {
        let status = self.code.status();
        Problem {
            r#type: format!("urn:bulkhead:problem:{}", self.code),
            title: status.canonical_reason().unwrap_or_default().to_owned(),
            status: status.as_u16(),
            detail: self.detail.to_string(),
            code: self.code,
            request_id: request_id.map(|id| id.to_string()),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.cause {
            Some(cause) => write!(f, "{}: {cause}", self.code),
            None if self.code.status().is_server_error() => {
                write!(f, "{}: {}", self.code, self.detail)
            }
            None => self.code.fmt(f),
        }
    }
}

impl StdError for Error {}

/// An error, as RFC 9457 describes it.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Problem {
    pub r#type: String,
    pub title: String,
    pub status: u16,
    /// For people. Its wording may change.
    pub detail: String,
    pub code: Code,
    pub request_id: Option<String>,
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let status = self.code.status();
        let mut response = (status, Json(self.problem(RequestId::current()))).into_response();
        let mut set = |name, value| {
            let value = HeaderValue::from_static(value);
            response.headers_mut().insert(name, value);
        };
        set(header::CONTENT_TYPE, "application/problem+json");
        match status {
            StatusCode::UNAUTHORIZED => set(header::WWW_AUTHENTICATE, "Bearer"),
            // Longer than an E2B SDK has left by then, so that it reports this and not a time-out.
            _ if self.code == Code::StillStarting => set(header::RETRY_AFTER, "10"),
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                set(header::RETRY_AFTER, "1");
            }
            _ => {}
        }
        // For the log and the audit of denials.
        response.extensions_mut().insert(self);
        response
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        use sqlx::Error::{Io, PoolClosed, PoolTimedOut, Tls};
        let state = error.as_database_error().and_then(|error| error.code());
        let state = state.unwrap_or_default().into_owned();
        // Classes of SQLSTATE: a broken connection, exhausted resources, a shutdown or a start.
        let is_outage = ["08", "53", "57"].iter().any(|c| state.starts_with(c));
        if is_outage || matches!(error, Io(_) | Tls(_) | PoolTimedOut | PoolClosed) {
            Self::database_unavailable().because(error)
        } else if matches!(&*state, "22021" | "22P05") {
            Self::invalid("text may not contain a NUL character")
        } else {
            Self::internal(error)
        }
    }
}

impl From<KeyError> for Error {
    fn from(error: KeyError) -> Self {
        let (code, detail) = match error {
            KeyError::Revoked(_) | KeyError::LoginRefused(_) => (
                Code::KeyRevoked,
                "the tenant's key is revoked; its admin can restore it, or replace its credential",
            ),
            KeyError::Unavailable(_) => (
                Code::KeyUnavailable,
                "the tenant's key cannot be reached; try again shortly",
            ),
        };
        Self::new(code, detail).because(error)
    }
}

impl From<SealError> for Error {
    fn from(error: SealError) -> Self {
        Self::internal(error)
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let code = match failure.kind {
            FailureKind::Invalid | FailureKind::Unsupported => Code::InvalidRequest,
            FailureKind::CommandNotFound => return Self::not_found("command"),
            FailureKind::FileNotFound => Code::FileNotFound,
            FailureKind::PermissionDenied => Code::PermissionDenied,
            FailureKind::Conflict => Code::Conflict,
            FailureKind::DiskFull => Code::DiskFull,
            FailureKind::Exhausted => Code::SandboxExhausted,
            FailureKind::PortClosed => Code::PortClosed,
            FailureKind::Internal => Code::SandboxUnreachable,
        };
        let message = failure.message.chars().take(MAX_GUEST_MESSAGE_CHARS);
        Self::new(code, message.collect::<String>()).because("the guest refused")
    }
}

impl From<ChannelError> for Error {
    fn from(error: ChannelError) -> Self {
        let detail = "the connection to the sandbox broke; it may have been suspended, rolled \
                      back or deleted meanwhile";
        match error {
            ChannelError::Failed(failure) => failure.into(),
            error => Self::new(Code::SandboxUnreachable, detail).because(error),
        }
    }
}
