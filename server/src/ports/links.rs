//! A browser's way in: a short-lived link, which leaves a cookie for one port's host alone.
//!
//! Both hold a sealed traffic token, so they end with the API key that asked for the link.

use axum::{
    http::{HeaderMap, Method, StatusCode, Uri, header, uri::PathAndQuery},
    response::{IntoResponse, Response},
};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};
use serde_json::json;
use time::{Duration, OffsetDateTime, serde::rfc3339};
use utoipa::ToSchema;

use super::{Address, address::Naming, headers};
use crate::{
    App, Caller, Code, Error, Result,
    audit::{self, Entry},
    sandboxes::within,
};

pub(super) const PATH: &str = "/.bulkhead/enter";
pub(super) const COOKIE: &str = "__Host-bulkhead-port";
const LINK_LIFETIME: Duration = Duration::minutes(5);
const DEFAULT_SESSION_S: u32 = 8 * 60 * 60;
const MAX_SESSION_S: u32 = 7 * 24 * 60 * 60;
const MAX_PATH_BYTES: usize = 2048;

#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[schema(as = NewPortLink)]
pub struct NewLink {
    /// Where the browser lands. The default is `/`.
    pub path: Option<String>,
    /// How long the browser stays admitted. The default is 8 hours.
    pub session_s: Option<u32>,
}

#[derive(Debug, Serialize, ToSchema)]
#[schema(as = PortLink)]
pub struct Link {
    pub url: String,
    /// It must be opened by then.
    #[serde(with = "rfc3339")]
    pub expires_at: OffsetDateTime,
}

#[derive(Serialize, Deserialize)]
struct Ticket {
    token: String,
    until: i64,
    #[serde(default)]
    path: String,
    session_s: u32,
}

/// Bound into the seal, so that neither passes for the other, or at another port.
#[derive(Debug, Clone, Copy)]
enum Kind {
    Link,
    Cookie,
}

impl Ticket {
    fn context(kind: Kind, Address { sandbox, port }: Address) -> String {
        format!("port/v1/{kind:?}/{sandbox}/{port}")
    }

    fn seal(&self, app: &App, kind: Kind, address: Address) -> Result<String> {
        let json = serde_json::to_vec(self).map_err(Error::internal)?;
        let secrets = app.appliance_key.secrets();
        Ok(URL_SAFE_NO_PAD.encode(secrets.seal(&Self::context(kind, address), &json)?))
    }

    fn open(
        app: &App,
        kind: Kind,
        address: Address,
        text: &str,
        now: OffsetDateTime,
    ) -> Result<Self> {
        let open = || {
            let (secrets, sealed) = (app.appliance_key.secrets(), URL_SAFE_NO_PAD.decode(text));
            let json = secrets.open(&Self::context(kind, address), &sealed.ok()?);
            serde_json::from_slice::<Self>(&json.ok()?).ok()
        };
        let detail = "this link has expired, or is not for this port; ask for a new one";
        let ticket = open().filter(|ticket| now.unix_timestamp() < ticket.until);
        ticket.ok_or_else(|| Error::new(Code::Unauthenticated, detail))
    }
}

pub async fn link(
    app: &App,
    caller: &Caller,
    address: Address,
    new: NewLink,
    now: OffsetDateTime,
) -> Result<Link> {
    let (_, token) = super::with_token(app, caller, address).await?;
    let domain = app.ports.domain.as_ref().ok_or_else(|| {
        Error::invalid(
            "a browser needs the appliance to have a `sandbox_domain`; ask its operator, or use \
             `bulkhead sandbox forward`",
        )
    })?;
    let path = new.path.unwrap_or_else(|| "/".into());
    let is_plain = path.starts_with('/') && path.bytes().all(|byte| byte.is_ascii_graphic());
    if !is_plain || path.len() > MAX_PATH_BYTES || path.parse::<PathAndQuery>().is_err() {
        return Err(Error::invalid(format!(
            "`path` must begin with `/`, be percent-encoded and have at most {MAX_PATH_BYTES} bytes"
        )));
    }
    let session_s = new.session_s.unwrap_or(DEFAULT_SESSION_S);
    let expires_at = now + LINK_LIFETIME;
    let ticket = Ticket {
        token,
        until: expires_at.unix_timestamp(),
        path,
        session_s: within("session_s", session_s, 1..=MAX_SESSION_S)?,
    };
    let ticket = ticket.seal(app, Kind::Link, address)?;
    let detail = json!({ "port": address.port, "session_s": session_s });
    let entry = Entry::new("port.link", address.sandbox).detail(detail);
    audit::record_alone(app, caller.tenant, &caller.actor(), entry).await?;
    let url = format!("{}{PATH}?{ticket}", domain.origin(address));
    Ok(Link { url, expires_at })
}

/// Answers a request for [`PATH`] under `host`.
pub(super) fn enter(
    app: &App,
    address: Address,
    host: &str,
    uri: &Uri,
    now: OffsetDateTime,
) -> Result<Response> {
    let text = uri.query().and_then(|query| query.split('&').next());
    let mut ticket = Ticket::open(app, Kind::Link, address, text.unwrap_or_default(), now)?;
    let location = format!("https://{host}{}", std::mem::take(&mut ticket.path));
    ticket.until = now.unix_timestamp() + i64::from(ticket.session_s);
    // Partitioned, so that it works in a frame of the app's own page and under no other site's.
    let cookie = format!(
        "{COOKIE}={}; Max-Age={}; Path=/; Secure; HttpOnly; SameSite=None; Partitioned",
        ticket.seal(app, Kind::Cookie, address)?,
        ticket.session_s
    );
    let headers = [
        (header::LOCATION, location),
        (header::SET_COOKIE, cookie),
        (header::REFERRER_POLICY, "no-referrer".into()),
    ];
    Ok((StatusCode::SEE_OTHER, headers).into_response())
}

pub(super) fn token_in(
    app: &App,
    address: Address,
    cookie: &SecretString,
    now: OffsetDateTime,
) -> Result<String> {
    Ticket::open(app, Kind::Cookie, address, cookie.expose_secret(), now).map(|t| t.token)
}

/// The cookie, unless another page has made the browser send it.
pub(super) fn cookie(
    method: &Method,
    headers: &HeaderMap,
    naming: &Naming,
) -> Option<SecretString> {
    let Naming::Host(host) = naming else {
        return None;
    };
    let prefix = format!("{COOKIE}=");
    let value = headers::cookies(headers).find_map(|pair| pair.strip_prefix(prefix.as_bytes()))?;
    let value = str::from_utf8(value).ok()?;
    is_wanted(method, headers, host).then(|| value.into())
}

/// To a browser all sandboxes are one site, whichever tenants they belong to, so `SameSite` would
/// not keep one's page from acting at another.
fn is_wanted(method: &Method, headers: &HeaderMap, host: &str) -> bool {
    let get = |name: &str| headers.get(name).map(|value| value.as_bytes());
    let own = format!("https://{}", host.strip_suffix(":443").unwrap_or(host));
    match (get("sec-fetch-site"), get("sec-fetch-dest")) {
        (Some(b"same-origin" | b"none"), _) => true,
        (Some(_), Some(b"document")) | (Some(b"cross-site"), Some(b"iframe")) => method.is_safe(),
        (Some(_), _) => false,
        (None, _) => get("origin").is_none_or(|origin| origin == own.as_bytes()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_page_can_only_lead_the_browser_here() {
        let wanted = |method, pairs: &[(&str, &str)]| {
            let parse =
                |(name, value): &(&str, &str)| (name.parse().unwrap(), value.parse().unwrap());
            is_wanted(&method, &pairs.iter().map(parse).collect(), "a.test:443")
        };
        let fetch = |site, dest| [("sec-fetch-site", site), ("sec-fetch-dest", dest)];
        assert!(wanted(Method::POST, &fetch("same-origin", "empty")));
        assert!(wanted(Method::GET, &fetch("same-site", "document")));
        assert!(wanted(Method::GET, &fetch("cross-site", "iframe")));
        assert!(wanted(Method::GET, &[("origin", "https://a.test")]));
        assert!(!wanted(Method::POST, &fetch("same-site", "document")));
        assert!(!wanted(Method::GET, &fetch("same-site", "iframe")));
        assert!(!wanted(Method::GET, &fetch("same-site", "script")));
        assert!(!wanted(Method::GET, &[("origin", "https://b.a.test")]));
    }
}
