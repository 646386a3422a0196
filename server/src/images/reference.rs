//! An image's name, as Docker reads it.

use std::{fmt, str::FromStr};

use bulkhead_net::destination;
use reqwest::Url;

use super::Digest;
use crate::{Error, Result};

const MAX_BYTES: usize = 512;
const MAX_TAG_BYTES: usize = 128;
const DOCKER_HUB: [&str; 3] = ["docker.io", "index.docker.io", "registry-1.docker.io"];

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Reference {
    written: String,
    /// None is Docker Hub.
    pub(super) registry: Option<Url>,
    pub(super) repository: String,
    tag: Option<String>,
    pub(super) digest: Option<Digest>,
}

impl Reference {
    /// What the registry is asked for. A digest outranks a tag.
    pub(super) fn version(&self) -> String {
        let digest = self.digest.as_ref().map(ToString::to_string);
        (digest.or_else(|| self.tag.clone())).unwrap_or_else(|| "latest".into())
    }
}

impl FromStr for Reference {
    type Err = Error;

    /// No error quotes the text, in which someone may have put a password.
    fn from_str(text: &str) -> Result<Self> {
        let refuse = |rule: &str| {
            Error::invalid(format!(
                "{rule}; an image is named like ubuntu:22.04 or registry.example.com/team/app:v1"
            ))
        };
        let written = text.trim();
        if written.len() > MAX_BYTES {
            return Err(refuse(&format!("the name has more than {MAX_BYTES} bytes")));
        }
        let (scheme, rest) = match written.split_once("://") {
            Some(("http", rest)) => ("http", rest),
            Some(("https" | "docker", rest)) => ("https", rest),
            Some(_) => return Err(refuse("the name has an unknown scheme")),
            None => ("https", written),
        };
        let (rest, digest) = match rest.split_once('@') {
            Some((_, after)) if after.contains('/') => {
                return Err(refuse("give the login apart from the name"));
            }
            Some((rest, digest)) => (rest, Some(digest.parse()?)),
            None => (rest, None),
        };
        let is_host = |first: &str| first.contains(['.', ':']) || first == "localhost";
        let (registry, rest) = match rest.split_once('/') {
            Some((first, rest)) if DOCKER_HUB.contains(&&*first.to_lowercase()) => (None, rest),
            Some((first, rest)) if is_host(first) => {
                let url = origin(scheme, first);
                (
                    Some(url.ok_or_else(|| refuse("the registry is not a host"))?),
                    rest,
                )
            }
            _ => (None, rest),
        };
        let (name, tag) = match rest.split_once(':') {
            Some((name, tag)) => (name, Some(tag)),
            None => (rest, None),
        };
        if !name.split('/').all(is_component) {
            return Err(refuse(
                "the name must be lower-case letters and digits, with . _ - or / between",
            ));
        }
        if !tag.is_none_or(is_tag) {
            return Err(refuse(&format!(
                "the tag must be up to {MAX_TAG_BYTES} letters, digits, . _ or -"
            )));
        }
        let is_official = registry.is_none() && !name.contains('/');
        Ok(Self {
            written: written.into(),
            registry,
            repository: format!("{}{name}", if is_official { "library/" } else { "" }),
            tag: tag.map(Into::into),
            digest,
        })
    }
}

fn origin(scheme: &str, authority: &str) -> Option<Url> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || ".-_:[]".contains(c);
    let url = Url::parse(&format!("{scheme}://{authority}/")).ok()?;
    (authority.chars().all(is_plain) && destination(&url).is_some()).then_some(url)
}

fn is_component(text: &str) -> bool {
    let is_edge = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    text.starts_with(is_edge)
        && text.ends_with(is_edge)
        && text.chars().all(|c| is_edge(c) || "._-".contains(c))
}

fn is_tag(text: &str) -> bool {
    let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    text.len() <= MAX_TAG_BYTES
        && text.starts_with(is_word)
        && text.chars().all(|c| is_word(c) || ".-".contains(c))
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.written)
    }
}
