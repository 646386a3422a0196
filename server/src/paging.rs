//! Lists, a page at a time. A cursor is the last item's sort key, opaque to callers.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use time::{OffsetDateTime, PrimitiveDateTime};
use utoipa::{IntoParams, ToSchema};

use crate::{Error, Result};

const DEFAULT_LIMIT: u32 = 100;
const MAX_LIMIT: u32 = 1000;

#[derive(Debug, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct PageQuery {
    /// The `next` of the page before.
    pub cursor: Option<String>,
    /// The most items on the page.
    #[param(minimum = 1, maximum = 1000, default = 100)]
    pub limit: Option<u32>,
}

impl PageQuery {
    pub fn limit(&self) -> Result<u32> {
        Some(self.limit.unwrap_or(DEFAULT_LIMIT))
            .filter(|limit| (1..=MAX_LIMIT).contains(limit))
            .ok_or_else(|| Error::invalid(format!("`limit` must be from 1 to {MAX_LIMIT}")))
    }

    /// The sort key that the page starts after.
    pub fn cursor<K: DeserializeOwned>(&self) -> Result<Option<K>> {
        let decode = |cursor| {
            let json = BASE64_URL_SAFE_NO_PAD.decode(cursor).ok();
            json.and_then(|json| serde_json::from_slice(&json).ok())
                .ok_or_else(|| Error::invalid("`cursor` is not a `next` from this list"))
        };
        let cursor = self.cursor.as_deref().filter(|cursor| !cursor.is_empty());
        cursor.map(decode).transpose()
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Page<T> {
    pub items: Vec<T>,
    /// The `cursor` of the next page, or null on the last.
    pub next: Option<String>,
}

impl<T> Page<T> {
    /// Fetch `limit + 1` items: the extra one shows that there is another page.
    pub fn new<K: Serialize>(mut items: Vec<T>, limit: u32, key: impl FnOnce(&T) -> K) -> Self {
        let has_more = items.len() > limit as usize;
        items.truncate(limit as usize);
        let last = items.last().filter(|_| has_more);
        let next = last
            .map(|last| BASE64_URL_SAFE_NO_PAD.encode(serde_json::json!(key(last)).to_string()));
        Self { items, next }
    }

    pub fn map<U>(self, convert: impl FnMut(T) -> U) -> Page<U> {
        Page {
            items: self.items.into_iter().map(convert).collect(),
            next: self.next,
        }
    }
}

/// The sort key of the lists that are newest first.
#[derive(Debug, Serialize, Deserialize)]
pub struct Created<Id>(#[serde(with = "time::serde::rfc3339")] OffsetDateTime, Id);

impl<Id> Created<Id> {
    pub fn key(at: OffsetDateTime, id: Id) -> Self {
        Self(at, id)
    }
}

impl Created<String> {
    /// That of the last item before this page.
    pub fn of(page: &PageQuery) -> Result<Option<(OffsetDateTime, String)>> {
        Ok(page.cursor()?.map(|Self(at, id)| (at, id)))
    }

    /// What `(created_at, id)` is less than, for every item from this page on.
    pub fn before(page: &PageQuery) -> Result<(OffsetDateTime, String)> {
        let end_of_time = || (PrimitiveDateTime::MAX.assume_utc(), String::new());
        Ok(Self::of(page)?.unwrap_or_else(end_of_time))
    }
}
