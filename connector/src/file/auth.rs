//! Reads an `[[auth]]` table.

use std::collections::BTreeMap;

use hyper::header::{HeaderName, HeaderValue};
use serde::Deserialize;
use toml::Spanned;

use super::{
    super::{Auth, ClientAuth, Invalid, Method, OAuth, UrlTemplate},
    MAX_DESCRIPTION_CHARS, Reader, Text,
};

/// What OAuth itself puts in a request, which a file must not replace.
const OAUTH_PARAMETERS: [&str; 12] = [
    "client_id",
    "client_secret",
    "code",
    "code_challenge",
    "code_challenge_method",
    "code_verifier",
    "grant_type",
    "redirect_uri",
    "refresh_token",
    "response_type",
    "scope",
    "state",
];
/// Headers that say where a request goes or where it ends.
const FRAMING_HEADERS: [&str; 6] = [
    "connection",
    "content-length",
    "host",
    "te",
    "transfer-encoding",
    "upgrade",
];

type Parameters = Option<BTreeMap<Text, String>>;

/// Flat, as the errors of a tagged enum would lose their place.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AuthTable {
    pub name: Text,
    kind: Spanned<Kind>,
    description: Option<Text>,
    authorize_url: Option<UrlTemplate>,
    authorize_parameters: Parameters,
    token_url: Option<UrlTemplate>,
    token_parameters: Parameters,
    revoke_url: Option<UrlTemplate>,
    client_auth: Option<ClientAuth>,
    scopes: Option<Vec<Text>>,
    tool_scopes: Option<bool>,
    header: Option<Text>,
    prefix: Option<Text>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    AuthorizationCode,
    ClientCredentials,
    Bearer,
    Basic,
    Header,
    None,
}

impl Reader<'_> {
    /// Each kind takes its own fields out of `table`, and none may be left.
    pub fn auth(&self, mut table: AuthTable) -> Result<Auth, Invalid> {
        let method = match table.kind.get_ref() {
            Kind::AuthorizationCode => Method::AuthorizationCode {
                authorize_url: self.needed(table.authorize_url.take(), &table, "authorize_url")?,
                authorize_parameters: self.parameters(table.authorize_parameters.take())?,
                oauth: self.oauth(&mut table)?,
            },
            Kind::ClientCredentials => Method::ClientCredentials(self.oauth(&mut table)?),
            Kind::Bearer => Method::Bearer,
            Kind::Basic => Method::Basic,
            Kind::Header => self.header(&mut table)?,
            Kind::None => Method::None,
        };
        let left = [
            ("authorize_url", table.authorize_url.is_some()),
            ("authorize_parameters", table.authorize_parameters.is_some()),
            ("token_url", table.token_url.is_some()),
            ("token_parameters", table.token_parameters.is_some()),
            ("revoke_url", table.revoke_url.is_some()),
            ("client_auth", table.client_auth.is_some()),
            ("scopes", table.scopes.is_some()),
            ("tool_scopes", table.tool_scopes.is_some()),
            ("header", table.header.is_some()),
            ("prefix", table.prefix.is_some()),
        ];
        if let Some((field, _)) = left.iter().find(|(_, is_left)| *is_left) {
            return Err(self.at(&table.kind, format!("this kind has no `{field}`")));
        }
        Ok(Auth {
            description: self.prose(table.description.as_ref(), MAX_DESCRIPTION_CHARS)?,
            name: table.name.into_inner(),
            method,
        })
    }

    fn needed<T>(&self, value: Option<T>, table: &AuthTable, field: &str) -> Result<T, Invalid> {
        value.ok_or_else(|| self.at(&table.kind, format!("this kind needs `{field}`")))
    }

    fn oauth(&self, table: &mut AuthTable) -> Result<OAuth, Invalid> {
        Ok(OAuth {
            token_url: self.needed(table.token_url.take(), table, "token_url")?,
            token_parameters: self.parameters(table.token_parameters.take())?,
            revoke_url: table.revoke_url.take(),
            client_auth: table.client_auth.take().unwrap_or_default(),
            scopes: self.words(&table.scopes.take().unwrap_or_default())?,
            tool_scopes: table.tool_scopes.take().unwrap_or(true),
        })
    }

    fn header(&self, table: &mut AuthTable) -> Result<Method, Invalid> {
        let header = self.needed(table.header.take(), table, "header")?;
        let name = header.get_ref().to_ascii_lowercase();
        if HeaderName::try_from(&name).is_err() || FRAMING_HEADERS.contains(&name.as_str()) {
            return Err(self.at(&header, "this is no header that can carry a secret"));
        }
        let prefix = match table.prefix.take() {
            Some(prefix) if HeaderValue::try_from(prefix.get_ref()).is_err() => {
                return Err(self.at(&prefix, "a header has no control characters"));
            }
            prefix => prefix.map(Spanned::into_inner).unwrap_or_default(),
        };
        Ok(Method::Header { name, prefix })
    }

    fn parameters(&self, parameters: Parameters) -> Result<BTreeMap<String, String>, Invalid> {
        let checked = |(name, value): (Text, String)| {
            if OAUTH_PARAMETERS.contains(&name.get_ref().as_str()) {
                return Err(self.at(&name, "Bulkhead sets this parameter itself"));
            }
            Ok((name.into_inner(), value))
        };
        parameters.into_iter().flatten().map(checked).collect()
    }
}
