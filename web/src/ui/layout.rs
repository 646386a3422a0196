//! The frame around a page.
//!
//! A handler answers with a [`page`] or an [`Error`], and a middleware puts the frame around either.

use askama::Template;
use axum::{
    body::Body,
    extract::Request,
    http::{HeaderValue, StatusCode, header},
    middleware::Next,
    response::{IntoResponse, Redirect, Response},
};
use bulkhead_server::{Code, Error, Person, Result, Role};

use super::show::sentence;
use crate::{context::Context, cookies::NOTICE, home};

const NOTICE_LIFETIME_S: u32 = 30;

/// The path, the label and the icon.
type Tab = (&'static str, &'static str, &'static str);

const OPERATOR_TABS: &[Tab] = &[
    ("/", "Overview", "overview"),
    ("/operator/tenants", "Tenants", "tenant"),
    ("/operator/nodes", "Nodes", "node"),
    ("/templates", "Templates", "template"),
    ("/operator/network", "Network", "network"),
    ("/operator/certificates", "Certificates", "certificate"),
    ("/members", "Operators", "people"),
    ("/sso", "SSO", "sso"),
    ("/admin-keys", "Admin keys", "key"),
    ("/audit", "Audit", "audit"),
];

const TENANT_TABS: &[Tab] = &[
    ("/", "Overview", "overview"),
    ("/sandboxes", "Sandboxes", "sandbox"),
    ("/templates", "Templates", "template"),
    ("/volumes", "Volumes", "volume"),
    ("/apps", "Apps", "app"),
    ("/network", "Network", "network"),
    ("/connectors", "Connectors", "connector"),
    ("/approvals", "Approvals", "approval"),
    ("/encryption", "Encryption", "lock"),
    ("/members", "Members", "people"),
    ("/sso", "SSO", "sso"),
    ("/admin-keys", "Admin keys", "key"),
    ("/audit", "Audit", "audit"),
    ("/settings", "Settings", "settings"),
];

const MEMBER_TABS: &[Tab] = &[
    ("/account", "Your account", "people"),
    ("/approvals", "Approvals", "approval"),
];

/// Trouble that is shown on every page but the one that explains it.
pub struct Alarm {
    pub text: String,
    pub path: &'static str,
    pub link: &'static str,
}

#[derive(Clone)]
struct Content {
    title: String,
    html: String,
}

#[derive(Default)]
struct Frame {
    person: Option<Person>,
    path: String,
    notice: Option<String>,
    alarm: Option<Alarm>,
}

#[derive(Template)]
#[template(path = "ui/layout.html")]
struct Layout {
    frame: Frame,
    content: Content,
}

#[derive(Template)]
#[template(path = "ui/error.html")]
struct ErrorPage {
    title: &'static str,
    detail: String,
    advice: Option<(&'static str, &'static str)>,
}

#[derive(Template)]
#[template(path = "ui/leaving.html")]
struct Leaving<'a> {
    title: &'a str,
    place: &'a str,
    url: &'a str,
}

pub fn page(title: impl Into<String>, content: &impl Template) -> Result<Response> {
    let (title, html) = (title.into(), content.render().map_err(Error::internal)?);
    let mut response = StatusCode::OK.into_response();
    response.extensions_mut().insert(Content { title, html });
    Ok(response)
}

/// Ends a form: goes to `path`, and says there what was done.
pub fn done(path: &str, notice: &str) -> Result<Response> {
    Ok(([NOTICE.set(notice, NOTICE_LIFETIME_S)], Redirect::to(path)).into_response())
}

/// A page that moves on to `place` by itself. After a form, the Content-Security-Policy would stop a
/// redirect to another site.
pub fn leave(title: &str, place: &str, url: &str) -> Result<Response> {
    let refresh = [(header::REFRESH, format!("0; url={url}"))];
    Ok((refresh, page(title, &Leaving { title, place, url })?).into_response())
}

pub async fn with_navigation(cx: Context, request: Request, next: Next) -> Response {
    let mut frame = Frame::of(&request);
    let response = next.run(request).await;
    let Some(content) = Content::of(&response) else {
        return response;
    };
    // A page is still worth showing if the alarm cannot be read.
    let alarm = home::alarm(&cx).await.ok().flatten();
    frame.alarm = alarm.filter(|alarm| !frame.is_under(alarm.path));
    frame.person = Some(cx.visitor.person);
    frame.around(content, response)
}

/// For the pages that are seen before signing in.
pub async fn bare(request: Request, next: Next) -> Response {
    let frame = Frame::of(&request);
    let response = next.run(request).await;
    match Content::of(&response) {
        Some(content) => frame.around(content, response),
        None => response,
    }
}

impl Content {
    /// What a response has to show, unless it is framed already or is not a page.
    fn of(response: &Response) -> Option<Self> {
        let kind = response.headers().get(header::CONTENT_TYPE);
        if kind.is_some_and(|kind| kind.as_bytes().starts_with(b"text/html")) {
            return None;
        }
        let extensions = response.extensions();
        let explain = || Self::explaining(extensions.get()?);
        extensions.get().cloned().or_else(explain)
    }

    fn explaining(error: &Error) -> Option<Self> {
        let title = match error.code.status() {
            StatusCode::NOT_FOUND => "Not found",
            StatusCode::FORBIDDEN => "Not allowed",
            status if status.is_server_error() => "Something went wrong",
            _ => "That did not work",
        };
        let advice = matches!(error.code, Code::KeyRevoked | Code::KeyUnavailable)
            .then_some(("/encryption", "See the encryption key"));
        let page = ErrorPage {
            title,
            detail: sentence(&error.detail),
            advice,
        };
        let (title, html) = (title.into(), page.render().ok()?);
        Some(Self { title, html })
    }
}

impl Frame {
    fn of(request: &Request) -> Self {
        Self {
            path: request.uri().path().into(),
            notice: NOTICE.get(request.headers()),
            ..Self::default()
        }
    }

    fn tabs(&self) -> &'static [Tab] {
        match self.person.as_ref().map(|person| person.role) {
            Some(Role::Operator) => OPERATOR_TABS,
            Some(Role::Admin | Role::Auditor) => TENANT_TABS,
            Some(Role::Member) => MEMBER_TABS,
            None => &[],
        }
    }

    fn is_under(&self, path: &str) -> bool {
        let rest = self.path.strip_prefix(path);
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }

    fn around(self, content: Content, mut response: Response) -> Response {
        let headers = response.headers_mut();
        let (name, cleared) = NOTICE.clear();
        if let (Some(_), Ok(cleared)) = (&self.notice, cleared.parse()) {
            headers.append(name, cleared);
        }
        let kind = HeaderValue::from_static("text/html; charset=utf-8");
        headers.insert(header::CONTENT_TYPE, kind);
        headers.remove(header::CONTENT_LENGTH);
        let frame = self;
        match (Layout { frame, content }).render() {
            Ok(html) => response.map(|_| Body::from(html)),
            Err(error) => Error::internal(error).into_response(),
        }
    }
}
