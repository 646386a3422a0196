//! The tools. Each is the type of its arguments, and its doc comments are what a model reads.

mod code;
mod commands;
mod excerpt;
mod files;
mod sandboxes;
mod templates;

use std::sync::LazyLock;

use bulkhead_protocol::SandboxId;
use futures::future::BoxFuture;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use utoipa::{PartialSchema, ToSchema};

use crate::{App, Caller, Error, Result, api::extract::deserialize};

const DEFAULT_TIMEOUT_S: u32 = 60;
const MAX_TIMEOUT_S: u32 = 3600;
/// What models' APIs take, once it is base64.
const MAX_PICTURE_BYTES: u64 = 3 * 1024 * 1024;
const PAGE_SIZE: u32 = 50;

static ALL: LazyLock<Vec<Entry>> = LazyLock::new(|| {
    vec![
        Entry::of::<sandboxes::Create>(),
        Entry::of::<sandboxes::List>(),
        Entry::of::<sandboxes::Suspend>(),
        Entry::of::<sandboxes::Resume>(),
        Entry::of::<sandboxes::Fork>(),
        Entry::of::<sandboxes::Delete>(),
        Entry::of::<commands::Run>(),
        Entry::of::<commands::Look>(),
        Entry::of::<commands::Kill>(),
        Entry::of::<code::Run>(),
        Entry::of::<files::Read>(),
        Entry::of::<files::Write>(),
        Entry::of::<files::List>(),
        Entry::of::<templates::List>(),
    ]
});

pub(super) struct Context {
    pub app: App,
    pub caller: Caller,
}

/// By this a client decides whether to ask its user first.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Effect {
    Reads,
    Adds,
    /// Loses nothing, and can be repeated.
    Switches,
    /// Can be repeated.
    Destroys,
    /// Runs the caller's code, which may reach the network.
    Anything,
}

trait Tool: DeserializeOwned + PartialSchema + Send + 'static {
    const NAME: &str;
    const TITLE: &str;
    const EFFECT: Effect;
    type Output: Serialize + PartialSchema;

    fn call(self, cx: Context) -> impl Future<Output = Result<Self::Output>> + Send;

    /// Takes out of the output what is to be looked at.
    fn pictures(_: &mut Self::Output) -> Vec<Picture> {
        Vec::new()
    }
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "image", rename_all = "camelCase")]
struct Picture {
    mime_type: &'static str,
    /// In base64.
    data: String,
}

pub(super) struct Entry {
    description: Value,
    call: fn(Context, Value) -> BoxFuture<'static, Result<Value>>,
}

impl Entry {
    fn of<T: Tool>() -> Self {
        let mut input = json!(T::schema());
        let about = input
            .as_object_mut()
            .and_then(|it| it.remove("description"));
        drop_nulls(&mut input);
        let description = json!({
            "name": T::NAME,
            "title": T::TITLE,
            "description": about.as_ref().and_then(Value::as_str).map(|it| it.replace('\n', " ")),
            "inputSchema": input,
            "outputSchema": T::Output::schema(),
            "annotations": {
                "readOnlyHint": T::EFFECT == Effect::Reads,
                "destructiveHint": matches!(T::EFFECT, Effect::Destroys | Effect::Anything),
                "idempotentHint": !matches!(T::EFFECT, Effect::Adds | Effect::Anything),
                "openWorldHint": T::EFFECT == Effect::Anything,
            },
        });
        Self {
            description,
            call: |cx, arguments| Box::pin(call::<T>(cx, arguments)),
        }
    }

    pub async fn call(&self, cx: Context, arguments: Value) -> Result<Value> {
        match arguments {
            Value::Null => (self.call)(cx, json!({})).await,
            Value::Object(_) => (self.call)(cx, arguments).await,
            _ => Err(Error::invalid("`arguments` must be an object")),
        }
    }
}

async fn call<T: Tool>(cx: Context, arguments: Value) -> Result<Value> {
    let mut output = deserialize::<T>(arguments)?.call(cx).await?;
    let pictures = T::pictures(&mut output);
    let output = json!(output);
    // Many clients show a model only the content.
    let mut content = vec![json!({ "type": "text", "text": output.to_string() })];
    content.extend(pictures.iter().map(|picture| json!(picture)));
    Ok(json!({ "content": content, "structuredContent": output, "isError": false }))
}

/// Some models' APIs refuse a list of types, and an optional argument can be left out instead.
fn drop_nulls(schema: &mut Value) {
    let properties = schema["properties"].as_object_mut().into_iter();
    for property in properties.flat_map(|all| all.values_mut()) {
        if property["type"][1] == "null" {
            property["type"] = property["type"][0].take();
        }
    }
}

pub(super) fn describe() -> Vec<&'static Value> {
    ALL.iter().map(|tool| &tool.description).collect()
}

pub(super) fn find(name: &str) -> Option<&'static Entry> {
    ALL.iter().find(|tool| tool.description["name"] == name)
}

pub(super) fn failed(error: &Error) -> Value {
    let text = format!("{}: {}", error.code, error.detail);
    json!({ "content": [{ "type": "text", "text": text }], "isError": true })
}

/// From create_sandbox or list_sandboxes.
#[derive(Deserialize, ToSchema)]
struct Id(String);

impl Id {
    /// A malformed one answers like an unknown one.
    fn get(&self) -> Result<SandboxId> {
        self.0.parse().map_err(|_| crate::sandboxes::not_found())
    }
}

#[derive(Serialize, ToSchema)]
struct Done {
    done: bool,
}

const DONE: Done = Done { done: true };
