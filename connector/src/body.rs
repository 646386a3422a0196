//! Rails, Laravel and others take `_method` or `sudo` from a body as they do from a query.

use std::fmt;

use percent_encoding::percent_decode_str;
use serde::{
    Deserialize, Deserializer,
    de::{IgnoredAny, MapAccess, Visitor},
};

use super::{
    Refusal,
    request::{Request, check_form, check_name},
};

/// The kinds of body that servers read parameters from.
#[derive(Debug, Clone, Copy)]
pub enum Format {
    Form,
    Multipart,
    Json,
}

impl Format {
    pub fn of(request: &Request) -> Result<Option<Self>, Refusal> {
        let kind = request.header("content-type")?.unwrap_or_default();
        let kind = kind.to_ascii_lowercase();
        // Servers look for these anywhere in the header, so one that has two is unclear.
        let marks = [
            ("urlencoded", Self::Form),
            ("multipart/", Self::Multipart),
            ("json", Self::Json),
        ];
        let before_boundary = kind.split("boundary=").next().unwrap_or_default();
        let mut formats = marks
            .iter()
            .filter(|(mark, _)| before_boundary.contains(mark));
        match (formats.next(), formats.next()) {
            (Some(_), Some(_)) => Err(Refusal::Malformed("the content type names two formats")),
            (Some((_, format)), None) => Ok(Some(*format)),
            _ => Ok((request.method == "POST" && !kind.contains('/')).then_some(Self::Form)),
        }
    }

    pub fn check(
        self,
        request: &Request,
        body: &[u8],
        forbidden: &[String],
    ) -> Result<(), Refusal> {
        check_plain(request)?;
        match self {
            Self::Form => check_form(body, forbidden),
            Self::Multipart => check_multipart(body, forbidden),
            Self::Json if body.trim_ascii().is_empty() => Ok(()),
            Self::Json => check_json(body, forbidden),
        }
    }
}

/// A server must see the characters that were checked.
pub fn check_plain(request: &Request) -> Result<(), Refusal> {
    let kind = request.header("content-type")?.unwrap_or_default();
    let kind = kind.to_ascii_lowercase().replace(['"', ' '], "");
    let mut charsets = kind
        .split(';')
        .filter_map(|part| part.strip_prefix("charset="));
    let is_plain = charsets.all(|name| ["utf-8", "utf8", "us-ascii", "iso-8859-1"].contains(&name));
    let encoding = request.header("content-encoding")?;
    if !is_plain || encoding.is_some_and(|name| name != "identity") {
        return Err(Refusal::Malformed(
            "the body must be UTF-8, and not compressed",
        ));
    }
    Ok(())
}

/// Parsers of multipart differ in much, so this looks at each word that any could take for a name.
fn check_multipart(body: &[u8], forbidden: &[String]) -> Result<(), Refusal> {
    let body = String::from_utf8_lossy(body).to_ascii_lowercase();
    for block in body.split("\r\n\r\n") {
        let starts = ["content-disposition", "content-id"].map(|header| block.find(header));
        let Some(start) = starts.into_iter().flatten().min() else {
            continue;
        };
        let headers = percent_decode_str(&block[start..]).decode_utf8_lossy();
        let headers = headers.replace('\\', "");
        let mut words = headers.split(|c: char| !c.is_alphanumeric() && !"_-.".contains(c));
        words.try_for_each(|word| check_name(word, forbidden))?;
    }
    Ok(())
}

fn check_json(body: &[u8], forbidden: &[String]) -> Result<(), Refusal> {
    let malformed = |_| Refusal::Malformed("the body is not the JSON that its type says");
    if !body.trim_ascii_start().starts_with(b"{") {
        return serde_json::from_slice::<IgnoredAny>(body)
            .map(drop)
            .map_err(malformed);
    }
    let Entries::<IgnoredAny>(entries) = serde_json::from_slice(body).map_err(malformed)?;
    entries
        .iter()
        .try_for_each(|(name, _)| check_name(name, forbidden))
}

/// An object's members in their order, repeated ones included.
#[derive(Debug)]
pub struct Entries<T>(pub Vec<(String, T)>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Entries<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for Entries<T> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(entry) = map.next_entry()? {
            self.0.push(entry);
        }
        Ok(self)
    }
}
