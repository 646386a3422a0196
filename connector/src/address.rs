//! Where a service is.

use std::{fmt, str::FromStr};

use bulkhead_protocol::egress::Host;
use serde::{Deserialize, Serialize};
use url::Url;

use super::request;

pub const MAX_URL_BYTES: usize = 2000;

/// What an admin sets for a self-hosted edition. Each replaces the file's own.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Addresses {
    pub base_url: Option<BaseUrl>,
    /// For a service whose OAuth server is elsewhere, such as a tenant of Entra ID.
    pub login_url: Option<BaseUrl>,
}

/// An HTTP or HTTPS URL with no user, query or fragment.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct BaseUrl {
    pub host: Host,
    pub port: u16,
    pub tls: bool,
    /// Empty, or from a slash on.
    path: String,
}

impl BaseUrl {
    pub(super) fn segments(&self) -> impl Iterator<Item = &str> {
        self.path.split_terminator('/').skip(1)
    }

    fn join(&self, path: &str) -> Self {
        let mut url = self.clone();
        if !path.is_empty() {
            url.path = format!("{}{path}", self.path.trim_end_matches('/'));
        }
        url
    }
}

impl FromStr for BaseUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let expected = "a URL starts with `https://` or `http://` and a host";
        if text.len() > MAX_URL_BYTES {
            return Err(format!("a URL has at most {MAX_URL_BYTES} bytes"));
        }
        let url = Url::parse(text.trim()).map_err(|error| format!("{expected}: {error}"))?;
        let (Some(host), Some(port), "http" | "https") =
            (url.host_str(), url.port_or_known_default(), url.scheme())
        else {
            return Err(expected.into());
        };
        if url.authority().contains('@') || url.query().or(url.fragment()).is_some() {
            return Err("this URL can have no user, password, query or fragment".into());
        }
        if text.contains(['{', '}']) {
            return Err("only `{base}` or `{login}` can stand in a URL, at its start".into());
        }
        request::segments(url.path()).map_err(|refusal| refusal.to_string())?;
        Ok(Self {
            host: host.parse::<Host>().map_err(|error| error.to_string())?,
            port,
            tls: url.scheme() == "https",
            path: Some(url.path())
                .filter(|&path| path != "/")
                .unwrap_or_default()
                .into(),
        })
    }
}

impl fmt::Display for BaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (scheme, usual_port) = if self.tls {
            ("https", 443)
        } else {
            ("http", 80)
        };
        write!(f, "{scheme}://{}", self.host)?;
        if self.port != usual_port {
            write!(f, ":{}", self.port)?;
        }
        f.write_str(&self.path)
    }
}

impl TryFrom<String> for BaseUrl {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<BaseUrl> for String {
    fn from(url: BaseUrl) -> Self {
        url.to_string()
    }
}

/// A URL in a file. [`Service::url`](super::Service::url) fills it in.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum UrlTemplate {
    Fixed(BaseUrl),
    /// `{base}` and a path.
    Base(String),
    /// `{login}` and a path.
    Login(String),
}

impl UrlTemplate {
    /// The error names the setting that is missing.
    pub(super) fn fill(&self, addresses: &Addresses) -> Result<BaseUrl, &'static str> {
        let (start, path, setting) = match self {
            Self::Fixed(url) => return Ok(url.clone()),
            Self::Base(path) => (&addresses.base_url, path, "base_url"),
            Self::Login(path) => (&addresses.login_url, path, "login_url"),
        };
        Ok(start.as_ref().ok_or(setting)?.join(path))
    }
}

impl TryFrom<String> for UrlTemplate {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let path = |rest: &str| {
            if !rest.is_empty() && !rest.starts_with('/') {
                return Err("a slash comes after `{base}` or `{login}`".to_owned());
            }
            Ok(format!("https://host{rest}").parse::<BaseUrl>()?.path)
        };
        match (text.strip_prefix("{base}"), text.strip_prefix("{login}")) {
            (Some(rest), _) => path(rest).map(Self::Base),
            (_, Some(rest)) => path(rest).map(Self::Login),
            _ => text.parse().map(Self::Fixed),
        }
    }
}
