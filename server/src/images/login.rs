//! Answering a registry's challenge, with a password or with a token that it buys.

use base64::{Engine, engine::general_purpose::STANDARD};
use bulkhead_net::HttpClient;
use reqwest::{
    Url,
    header::{AUTHORIZATION, HeaderMap, WWW_AUTHENTICATE},
};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;

use super::registry::unreachable;
use crate::{Error, Result};

const MAX_TOKEN_REPLY_BYTES: usize = 1024 * 1024;

#[derive(Debug, Clone)]
pub(crate) struct Credentials {
    pub username: String,
    pub password: SecretString,
}

impl Credentials {
    fn header(&self, to: &Url) -> Result<SecretString> {
        if to.scheme() != "https" {
            return Err(Error::invalid("a password is never sent over plain HTTP"));
        }
        let pair = format!("{}:{}", self.username, self.password.expose_secret());
        Ok(format!("Basic {}", STANDARD.encode(pair)).into())
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Challenge {
    Basic,
    Bearer {
        realm: Url,
        service: Option<String>,
        scope: Option<String>,
    },
}

#[derive(Deserialize)]
struct Reply {
    token: Option<String>,
    access_token: Option<String>,
}

impl Challenge {
    /// A token is preferred, since it needs no password where the image is public.
    pub fn in_headers(headers: &HeaderMap) -> Option<Self> {
        let lines = headers.get_all(WWW_AUTHENTICATE).iter();
        let offered = (lines.filter_map(|line| line.to_str().ok()))
            .flat_map(|line| http_auth::ChallengeParser::new(line).map_while(Result::ok));
        let known = offered.filter_map(|challenge| {
            let param = |name: &str| {
                let mut params = challenge.params.iter();
                let (_, value) = params.find(|(key, _)| key.eq_ignore_ascii_case(name))?;
                Some(value.to_unescaped())
            };
            match &*challenge.scheme.to_lowercase() {
                "basic" => Some(Self::Basic),
                "bearer" => Some(Self::Bearer {
                    realm: param("realm")?.parse().ok()?,
                    service: param("service"),
                    scope: param("scope"),
                }),
                _ => None,
            }
        });
        known.min_by_key(|challenge| *challenge == Self::Basic)
    }

    /// The `Authorization` header, unless the login is missing or refused.
    pub async fn answer(
        self,
        client: &HttpClient,
        registry: &Url,
        repository: &str,
        credentials: Option<&Credentials>,
    ) -> Result<Option<SecretString>> {
        let Self::Bearer {
            mut realm,
            service,
            scope,
        } = self
        else {
            return credentials.map(|it| it.header(registry)).transpose();
        };
        let scope = scope.unwrap_or_else(|| format!("repository:{repository}:pull"));
        (realm.query_pairs_mut())
            .extend_pairs(service.map(|service| ("service", service)))
            .extend_pairs(scope.split(' ').map(|scope| ("scope", scope)));
        let mut request = client.get(&realm);
        if let Some(credentials) = credentials {
            request = request.header(AUTHORIZATION, credentials.header(&realm)?.expose_secret());
        }
        let mut response = request.send().await.map_err(unreachable)?;
        let failed = |how: String| {
            let host = realm.host_str().unwrap_or_default();
            Error::invalid(format!(
                "the registry's token service at {host} answered {how}"
            ))
        };
        match response.status().as_u16() {
            200 => {}
            401 | 403 => return Ok(None),
            _ => return Err(failed(response.status().to_string())),
        }
        let body = response.bytes(MAX_TOKEN_REPLY_BYTES).await;
        let reply = serde_json::from_slice::<Reply>(&body.map_err(unreachable)?).ok();
        let mut tokens = reply
            .into_iter()
            .flat_map(|it| [it.token, it.access_token])
            .flatten();
        let token = tokens.find(|token| !token.is_empty());
        let token = token.ok_or_else(|| failed("with no token".into()))?;
        Ok(Some(format!("Bearer {token}").into()))
    }
}
