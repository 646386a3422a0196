//! Hostile MCP messages, against a model of how servers read JSON.

use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};
use serde_json::json;

use super::mcp::{JSON, send};

const METHODS: &[&str] = &["tools/call", "subscriptions/listen", "prompts/get", "ping"];
const TOOLS: &[&str] = &["read", "erase", "read\0erase"];

/// How one server or another compares a member's name with the one that it expects.
const SPELLINGS: [fn(&str) -> String; 4] = [
    str::to_owned,
    |name| name.replace('ſ', "s").to_lowercase(),
    |name| name.replace(['_', '-'], "").to_lowercase(),
    |name| name.split('\0').next().unwrap().into(),
];

/// Unlike a `Value`, it can have a member twice.
#[derive(Debug, Clone)]
enum Json {
    Text(&'static str),
    Object(Vec<(String, Json)>),
}

impl Json {
    fn write(&self) -> String {
        let member = |(name, value): &(String, Json)| format!("{}:{}", json!(name), value.write());
        match self {
            Self::Text(text) => json!(text).to_string(),
            Self::Object(all) => {
                format!("{{{}}}", Vec::from_iter(all.iter().map(member)).join(","))
            }
        }
    }

    /// Whatever any server could find at `path`.
    fn at(&self, path: &[&str]) -> Vec<&Self> {
        match (self, path) {
            (_, []) => vec![self],
            (Self::Text(_), _) => Vec::new(),
            (Self::Object(members), [wanted, rest @ ..]) => (members.iter())
                .filter(|(name, _)| SPELLINGS.iter().any(|spell| spell(name) == spell(wanted)))
                .flat_map(|(_, value)| value.at(rest))
                .collect(),
        }
    }

    /// The tools that any server could take this message to use.
    fn tools(&self) -> Vec<&'static str> {
        let texts = |path| {
            let found = self.at(path).into_iter();
            found.filter_map(|value| match value {
                Self::Text(text) => Some(*text),
                Self::Object(_) => None,
            })
        };
        let watched = self.at(&["params", "notifications", "resourceSubscriptions"]);
        let needs = |method| match method {
            "tools/call" => texts(&["params", "name"]).collect(),
            "subscriptions/listen" if !watched.is_empty() => vec!["mcp:resources"],
            "prompts/get" => vec!["mcp:prompts"],
            _ => Vec::new(),
        };
        texts(&["method"]).flat_map(needs).collect()
    }
}

/// A member whose name is sometimes disguised.
fn member(
    name: &'static str,
    value: impl Strategy<Value = Json> + 'static,
) -> BoxedStrategy<(String, Json)> {
    let disguises = vec![
        name.to_uppercase(),
        name.replace('s', "ſ"),
        format!("{name}_"),
        format!("{name}\0"),
        format!("{name}\0ListChanged"),
    ];
    let name = prop_oneof![3 => Just(name.to_owned()), 1 => select(disguises)];
    (name, value).boxed()
}

fn messages() -> impl Strategy<Value = Json> {
    let text = |choices| select(choices).prop_map(Json::Text);
    let object = |members| vec(members, 1..3).prop_map(Json::Object);
    let filter = prop_oneof![
        member("resourceSubscriptions", text(TOOLS)),
        member("toolsListChanged", text(TOOLS)),
    ];
    let param = prop_oneof![
        member("name", text(TOOLS)),
        member("notifications", object(filter.boxed())),
    ];
    let (method, params) = (
        member("method", text(METHODS)),
        member("params", object(param.boxed())),
    );
    let more = vec(prop_oneof![method.clone(), params.clone()], 0..2);
    let members = (method, params, more).prop_map(|(a, b, more)| [vec![a, b], more].concat());
    members.prop_shuffle().prop_map(Json::Object)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 3000,
        rng_seed: RngSeed::Fixed(6),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn whatever_passes_uses_no_other_tool_on_any_server(message in messages()) {
        if let Ok(judged) = send("POST /", &[JSON], &message.write()) {
            for tool in message.tools() {
                prop_assert_eq!(tool, &judged, "{}", message.write());
            }
        }
    }

    #[test]
    fn a_damaged_message_passes_only_if_it_is_still_json(
        message in messages(),
        damage in vec((any::<prop::sample::Index>(), "[{}\\[\\]\",:\\\\u0 /*]{0,2}"), 1..3),
    ) {
        let mut pieces = Vec::from_iter(message.write().chars().map(String::from));
        for (place, text) in damage {
            *place.get_mut(&mut pieces) = text;
        }
        let body = pieces.concat();
        if send("POST /", &[JSON], &body).is_ok() {
            prop_assert!(serde_json::from_str::<serde::de::IgnoredAny>(&body).is_ok(), "{}", body);
        }
    }
}
