//! What a connector needs of an OpenAPI document, version 2 or 3. The rest is skipped unread.

use std::{collections::BTreeMap, fmt};

use serde::{
    Deserialize, Deserializer,
    de::{self, IgnoredAny, MapAccess, Visitor},
};
use serde_saphyr::UserMessageFormatter;

use super::super::{Invalid, body::Entries, route::Route};

const MAX_YAML_NODES: usize = 2_000_000;

/// Alternatives, each of which names schemes and the scopes that it needs of them.
pub type Security = Vec<BTreeMap<String, Option<Vec<String>>>>;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", expecting = "an OpenAPI document")]
pub struct Document {
    pub openapi: Option<Version>,
    pub swagger: Option<Version>,
    pub info: Info,
    pub servers: Vec<Server>,
    pub schemes: Vec<String>,
    pub host: Option<String>,
    pub base_path: Option<String>,
    pub components: Option<Components>,
    pub security_definitions: Option<Entries<Scheme>>,
    pub security: Option<Security>,
    pub paths: Paths,
}

#[derive(Default, Deserialize)]
pub struct Info {
    pub title: Option<String>,
}

#[derive(Deserialize)]
pub struct Server {
    pub url: String,
    #[serde(default)]
    pub variables: BTreeMap<String, Variable>,
}

#[derive(Deserialize)]
pub struct Variable {
    pub default: Option<Scalar>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Components {
    pub security_schemes: Option<Entries<Scheme>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Scheme {
    pub r#type: String,
    pub scheme: String,
    pub r#in: String,
    pub name: String,
    pub flows: Flows,
    /// Version 2 has one flow, here.
    pub flow: String,
    pub authorization_url: String,
    pub token_url: String,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Flows {
    pub authorization_code: Option<Flow>,
    pub client_credentials: Option<Flow>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Flow {
    pub authorization_url: String,
    pub token_url: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Item {
    #[serde(rename = "$ref")]
    _reference: Option<Reference>,
    pub servers: Vec<Server>,
    get: Option<Operation>,
    head: Option<Operation>,
    post: Option<Operation>,
    put: Option<Operation>,
    patch: Option<Operation>,
    delete: Option<Operation>,
    options: Option<Operation>,
}

impl Item {
    pub fn operations(&self) -> impl Iterator<Item = (&'static str, &Operation)> {
        let all = [
            ("GET", &self.get),
            ("HEAD", &self.head),
            ("POST", &self.post),
            ("PUT", &self.put),
            ("PATCH", &self.patch),
            ("DELETE", &self.delete),
            ("OPTIONS", &self.options),
        ];
        all.into_iter()
            .filter_map(|(method, operation)| Some((method, operation.as_ref()?)))
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Operation {
    #[serde(rename = "$ref")]
    _reference: Option<Reference>,
    pub operation_id: Option<String>,
    pub summary: Option<String>,
    pub description: Option<String>,
    pub tags: Vec<String>,
    pub security: Option<Security>,
    pub servers: Vec<Server>,
}

/// Skipping one would leave its requests to whichever broader tool covers them.
#[derive(Deserialize)]
#[serde(try_from = "String")]
enum Reference {}

impl TryFrom<String> for Reference {
    type Error = &'static str;

    fn try_from(_: String) -> Result<Self, Self::Error> {
        Err("`$ref` is not followed for paths and operations; bundle the document with them inline")
    }
}

/// People leave the quotes off `2.0` and `443`.
#[derive(Deserialize)]
#[serde(from = "serde_json::Value")]
pub struct Scalar(pub String);

impl From<serde_json::Value> for Scalar {
    fn from(value: serde_json::Value) -> Self {
        Self(
            value
                .as_str()
                .map_or_else(|| value.to_string(), str::to_owned),
        )
    }
}

#[derive(Deserialize)]
#[serde(try_from = "Scalar")]
pub struct Version;

impl TryFrom<Scalar> for Version {
    type Error = &'static str;

    fn try_from(Scalar(version): Scalar) -> Result<Self, Self::Error> {
        let is_known = matches!(version.trim().split('.').next(), Some("2" | "3"));
        is_known
            .then_some(Self)
            .ok_or("only OpenAPI 2 and 3 are known")
    }
}

/// Each path as a route's pattern.
#[derive(Default)]
pub struct Paths(pub Vec<(String, Item)>);

impl<'de> Deserialize<'de> for Paths {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Paths {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of paths")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(Key(pattern)) = map.next_key()? {
            match pattern {
                Some(pattern) => {
                    let item: Option<Item> = map.next_value()?;
                    self.0.push((pattern, item.unwrap_or_default()));
                }
                None => drop(map.next_value::<IgnoredAny>()?),
            }
        }
        Ok(self)
    }
}

/// `None` for an extension.
struct Key(Option<String>);

impl<'de> Deserialize<'de> for Key {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let path = String::deserialize(deserializer)?;
        if path.starts_with("x-") {
            return Ok(Self(None));
        }
        let pattern = pattern(&path);
        match format!("GET {pattern}").parse::<Route>() {
            Ok(_) => Ok(Self(Some(pattern))),
            Err(why) => Err(de::Error::custom(format!("the path `{path}`: {why}"))),
        }
    }
}

/// Documents add `#…` or `?…` to list one path twice, and write `{+name}` for several segments.
fn pattern(path: &str) -> String {
    let mut pieces = path
        .trim()
        .split(['#', '?'])
        .next()
        .unwrap_or_default()
        .split('{');
    let mut pattern = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        pattern.push('{');
        match piece.split_once('}') {
            Some((name, after)) => {
                let many = if name.contains(['+', '*']) { "..." } else { "" };
                let name = name.replace(['+', '*'], "");
                let name = name.replace(|c: char| !c.is_alphanumeric() && c != '-', "_");
                pattern.extend([&name, many, "}", after]);
            }
            None => pattern.push_str(piece),
        }
    }
    pattern
}

impl Document {
    pub fn parse(text: &str) -> Result<Self, Invalid> {
        if text.trim_start().starts_with('{') {
            return serde_json::from_str(text).map_err(|error| {
                let (line, column) = (error.line(), error.column());
                placed(error.to_string(), line, column)
            });
        }
        let options = serde_saphyr::options! {
            budget: serde_saphyr::budget! { max_nodes: MAX_YAML_NODES, max_events: 2 * MAX_YAML_NODES },
            with_snippet: false,
        };
        serde_saphyr::from_str_with_options(text, options).map_err(|error| {
            let message = error.render_with_formatter(&UserMessageFormatter);
            let number = |n: u64| usize::try_from(n).unwrap_or(usize::MAX);
            match error.location() {
                Some(at) => placed(message, number(at.line()), number(at.column())),
                None => Invalid::new(message),
            }
        })
    }
}

/// Both parsers end their messages with the place.
fn placed(message: String, line: usize, column: usize) -> Invalid {
    let cause = message
        .rsplit_once(" at line ")
        .map_or(message.as_str(), |(cause, _)| cause);
    Invalid::new(cause).placed(line, column.max(1))
}
