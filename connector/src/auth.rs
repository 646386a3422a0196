//! The ways to get a credential, and how a request presents it.

use std::collections::{BTreeMap, BTreeSet};

use base64::{Engine, prelude::BASE64_STANDARD};
use bulkhead_protocol::gateway::{Pass, Secret};
use serde::Deserialize;

use super::{Host, Tool, UrlTemplate};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Auth {
    pub name: String,
    /// Tells an admin where the secret comes from.
    pub description: String,
    pub method: Method,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Method {
    /// With PKCE, for each end user.
    AuthorizationCode {
        authorize_url: UrlTemplate,
        /// Added to the query of `authorize_url`.
        authorize_parameters: BTreeMap<String, String>,
        oauth: OAuth,
    },
    ClientCredentials(OAuth),
    Bearer,
    /// The secret is `user:password`.
    Basic,
    /// `name` is in lower case, and `prefix` stands before the secret.
    Header {
        name: String,
        prefix: String,
    },
    /// The service wants no credential.
    None,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct OAuth {
    pub token_url: UrlTemplate,
    /// Added to each request for a token.
    pub token_parameters: BTreeMap<String, String>,
    /// As in RFC 7009.
    pub revoke_url: Option<UrlTemplate>,
    pub client_auth: ClientAuth,
    /// Asked for whichever tools are on.
    pub(super) scopes: Vec<String>,
    pub(super) tool_scopes: bool,
}

/// Where a request for a token has the client's id and secret.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ClientAuth {
    #[default]
    Body,
    Basic,
}

impl Auth {
    pub fn oauth(&self) -> Option<&OAuth> {
        match &self.method {
            Method::AuthorizationCode { oauth, .. } | Method::ClientCredentials(oauth) => {
                Some(oauth)
            }
            _ => None,
        }
    }

    /// What to ask for when `tools` are on.
    pub fn scopes<'a>(&self, tools: impl IntoIterator<Item = &'a Tool>) -> BTreeSet<String> {
        let Some(oauth) = self.oauth() else {
            return BTreeSet::new();
        };
        let tools = tools.into_iter().filter(|_| oauth.tool_scopes);
        let scopes = tools.flat_map(|tool| tool.scopes.iter().cloned());
        scopes.chain(oauth.scopes.iter().cloned()).collect()
    }

    /// The header that carries `secret`, a static one or an access token, to `host`, and each form
    /// of it that a response must not show.
    pub fn present(&self, host: &Host, secret: &str) -> Pass {
        let mut forms = vec![secret.to_owned()];
        let mut basic = |pair: &str| {
            let encoded = BASE64_STANDARD.encode(pair);
            forms.push(encoded.trim_end_matches('=').to_owned());
            ("authorization", format!("Basic {encoded}"))
        };
        let (name, value) = match (&self.method, &host.token_user) {
            (Method::None, _) => return Pass::default(),
            (Method::Basic, _) => basic(secret),
            (_, Some(user)) => basic(&format!("{user}:{secret}")),
            (Method::Header { name, prefix }, None) => (name.as_str(), format!("{prefix}{secret}")),
            (_, None) => ("authorization", format!("Bearer {secret}")),
        };
        if let (Method::Basic, Some((user, password))) = (&self.method, secret.split_once(':')) {
            // Some services take a key as the user, with no password.
            forms.push(if password.is_empty() { user } else { password }.to_owned());
        }
        forms.retain(|form| !form.is_empty());
        Pass {
            headers: vec![(name.to_owned(), value.into())],
            redact: forms.into_iter().map(Secret::from).collect(),
            visible_tools: None,
        }
    }

    pub fn urls(&self) -> impl Iterator<Item = &UrlTemplate> {
        let authorize = match &self.method {
            Method::AuthorizationCode { authorize_url, .. } => Some(authorize_url),
            _ => None,
        };
        let others = self.oauth().into_iter();
        let others = others.flat_map(|oauth| oauth.revoke_url.iter().chain([&oauth.token_url]));
        others.chain(authorize)
    }
}
