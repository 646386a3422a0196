//! What a browser sent: a posted form, with or without files, or else the query.

use std::{
    str::FromStr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use axum::{
    body::{Body, Bytes, to_bytes},
    extract::{FromRequest, Request},
    http::{Method, header},
};
use bulkhead_server::{Code, Error, Result};
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use secrecy::SecretString;
use serde::de::{DeserializeOwned, IntoDeserializer, value};

const MIB: usize = 1024 * 1024;
const MAX_BODY_BYTES: usize = 4 * MIB;

type Upload = BoxStream<'static, Result<Bytes>>;

#[derive(Default)]
pub struct Input {
    pub posted: bool,
    pairs: Vec<(String, Bytes)>,
}

impl Input {
    /// Every value of the field that is not empty, as it was sent.
    fn raw<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a Bytes> {
        let pairs = self.pairs.iter();
        let given = pairs.filter(move |(key, value)| key == name && !value.is_empty());
        given.map(|(_, value)| value)
    }

    /// The chosen file of a [`super::Field::file`], or else what was pasted.
    pub fn file(&self, name: &str) -> Option<&[u8]> {
        let chosen = self.raw(&format!("{name}_file")).next();
        let pasted = self.raw(name).find(|text| !text.trim_ascii().is_empty());
        chosen.or(pasted).map(|bytes| &bytes[..])
    }

    /// Trimmed, and `None` if that leaves nothing.
    pub fn optional(&self, name: &str) -> Option<String> {
        let text = decode(self.file(name)?);
        Some(text.trim().to_owned()).filter(|text| !text.is_empty())
    }

    pub fn text(&self, name: &str) -> String {
        self.optional(name).unwrap_or_default()
    }

    pub fn required(&self, name: &'static str) -> Result<String> {
        self.optional(name).ok_or_else(|| missing(name))
    }

    /// As it was sent, since it need not be text.
    pub fn required_file(&self, name: &'static str) -> Result<&[u8]> {
        self.file(name).ok_or_else(|| missing(name))
    }

    pub fn secret(&self, name: &str) -> Option<SecretString> {
        self.optional(name).map(Into::into)
    }

    /// Whether a checkbox is ticked.
    pub fn has(&self, name: &str) -> bool {
        self.raw(name).next().is_some()
    }

    pub fn all(&self, name: &str) -> Vec<String> {
        self.raw(name).map(|value| decode(value)).collect()
    }

    /// `None` if it is empty. `expected` finishes the sentence "this must be".
    pub fn parse<T: FromStr>(&self, name: &'static str, expected: &str) -> Result<Option<T>> {
        let refuse = |_| Error::invalid(format!("this must be {expected}")).in_field(name);
        let parsed = self.optional(name).map(|text| text.parse().map_err(refuse));
        parsed.transpose()
    }

    /// The variants of an enum that were chosen, by their names in the API.
    pub fn choices<T: DeserializeOwned>(&self, name: &'static str) -> Result<Vec<T>> {
        let refuse = |_: value::Error| Error::invalid("choose one of the options").in_field(name);
        let variant = |text: String| T::deserialize(text.into_deserializer()).map_err(refuse);
        self.all(name).into_iter().map(variant).collect()
    }

    pub fn choice<T: DeserializeOwned>(&self, name: &'static str) -> Result<Option<T>> {
        Ok(self.choices(name)?.pop())
    }

    /// The same as a query string, without one parameter.
    pub fn query_without(&self, name: &str) -> form_urlencoded::Serializer<'static, String> {
        let pairs = self.pairs.iter();
        let kept = pairs.filter(|(key, value)| key != name && !value.is_empty());
        let mut query = form_urlencoded::Serializer::new(String::new());
        query.extend_pairs(kept.map(|(key, value)| (key, decode(value))));
        query
    }

    fn of_query(query: &[u8]) -> Self {
        let pairs = form_urlencoded::parse(query).into_owned();
        Self {
            posted: false,
            pairs: pairs.map(|(key, value)| (key, value.into())).collect(),
        }
    }

    async fn of_multipart(body: Bytes, boundary: String) -> multer::Result<Self> {
        let mut parts = multer::Multipart::new(Body::from(body).into_data_stream(), boundary);
        let mut input = Self::default();
        while let Some(part) = parts.next_field().await? {
            let name = part.name().unwrap_or_default().to_owned();
            input.pairs.push((name, part.bytes().await?));
        }
        Ok(input)
    }

    /// For a form that takes more than the usual limit.
    pub async fn up_to(max_bytes: usize, request: Request) -> Result<Self> {
        let (head, body) = request.into_parts();
        if head.method != Method::POST {
            let query = head.uri.query().unwrap_or_default();
            return Ok(Self::of_query(query.as_bytes()));
        }
        let limit = format!("this form can have at most {} MiB", max_bytes / MIB);
        let too_large = |_| Error::new(Code::TooLarge, limit);
        let body = to_bytes(body, max_bytes).await.map_err(too_large)?;
        let kind = head.headers.get(header::CONTENT_TYPE);
        let boundary = kind.and_then(|kind| multer::parse_boundary(kind.to_str().ok()?).ok());
        let mut input = match boundary {
            None => Self::of_query(&body),
            Some(boundary) => Self::of_multipart(body, boundary).await.map_err(damaged)?,
        };
        input.posted = true;
        Ok(input)
    }

    /// The fields before the file `name`, and that file as it arrives, if one was chosen.
    pub async fn before_upload(name: &str, request: Request) -> Result<(Self, Option<Upload>)> {
        let kind = request.headers().get(header::CONTENT_TYPE);
        let boundary = kind.and_then(|kind| multer::parse_boundary(kind.to_str().ok()?).ok());
        let Some(boundary) = boundary.filter(|_| request.method() == Method::POST) else {
            return Ok((Self::up_to(MAX_BODY_BYTES, request).await?, None));
        };
        // The parser holds whatever it has not passed on yet, and reads as far as it can.
        let held = Arc::new(AtomicUsize::new(0));
        let counted = held.clone();
        let body = request.into_body().into_data_stream().then(move |chunk| {
            let bytes = chunk.as_ref().map_or(0, Bytes::len);
            let fits = counted.fetch_add(bytes, Relaxed) <= MAX_BODY_BYTES;
            async move {
                tokio::task::yield_now().await;
                chunk
                    .ok()
                    .filter(|_| fits)
                    .ok_or("it broke off, or is too large")
            }
        });
        // It takes a body for cut short if the first bytes come together with the end.
        let pause = stream::once(tokio::task::yield_now()).flat_map(|()| stream::empty());
        let mut parts = multer::Multipart::new(body.chain(pause), boundary);
        let mut input = Self {
            posted: true,
            ..Self::default()
        };
        while let Some(part) = parts.next_field().await.map_err(damaged)? {
            let field = part.name().unwrap_or_default().to_owned();
            if field == name && part.file_name().is_some_and(|file| !file.is_empty()) {
                let file = part.inspect_ok(move |_| held.store(0, Relaxed));
                return Ok((input, Some(file.map_err(damaged).boxed())));
            }
            input
                .pairs
                .push((field, part.bytes().await.map_err(damaged)?));
        }
        Ok((input, None))
    }
}

impl<S: Send + Sync> FromRequest<S> for Input {
    type Rejection = Error;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        Self::up_to(MAX_BODY_BYTES, request).await
    }
}

fn damaged(_: multer::Error) -> Error {
    Error::invalid("the form arrived damaged; send it again")
}

fn missing(name: &'static str) -> Error {
    Error::invalid("fill this in").in_field(name)
}

/// Windows saves text with a byte order mark, and often as UTF-16.
fn decode(bytes: &[u8]) -> String {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units = bytes.as_chunks().0.iter().copied().map(unit);
        String::from_utf16_lossy(&Vec::from_iter(units))
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chosen_file_comes_before_pasted_text() {
        assert_eq!(Input::of_query(b"ca=a&ca_file=b").text("ca"), "b");
        assert_eq!(Input::of_query(b"ca=+a+&ca_file=").text("ca"), "a");
        assert_eq!(Input::of_query(b"ca=+").file("ca"), None);
    }

    #[test]
    fn files_from_windows_are_read() {
        for file in [&b"\xff\xfea\0"[..], b"\xfe\xff\0a", b"\xef\xbb\xbfa"] {
            assert_eq!(decode(file), "a");
        }
    }

    #[test]
    fn a_bad_value_names_its_field() {
        let error = Input::of_query(b"days=x").parse::<u32>("days", "a number");
        assert_eq!(error.unwrap_err().field, Some("days"));
    }
}
