//! Random connectors and hostile requests, against a model of how servers read a path.

use percent_encoding::percent_decode_str;
use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

use super::*;

const PARTS: &[&str] = &["a", "b", "{x}", "{x}", "{x...}"];
const PLAIN: &[&str] = &["a", "b", "c"];
const HOSTILE: &[&str] = &[
    "a", "b", "c", "a", "b", "c", "a", "b", "A", "B", "b.json", "a%20", "%61", "%2561", "", ".",
    "..", "%2e%2e", "..;", "a;x", "a%2Fb", "a%252Fb", "a\\b", "a%5Cb", "a%3F", "b%00",
];

/// What one server or another does to a path before routing it.
const QUIRKS: [fn(&str) -> String; 9] = [
    decode,
    decode,
    |path| path.split(['?', '\0']).next().unwrap().into(),
    |path| path.replace('\\', "/"),
    |path| each_segment(path, |segment| segment.split(';').next().unwrap()),
    |path| each_segment(path, str::trim_end),
    without_dots,
    |path| path.trim_end_matches(".json").into(),
    str::to_lowercase,
];

fn decode(path: &str) -> String {
    percent_decode_str(path).decode_utf8_lossy().into()
}

fn each_segment(path: &str, change: fn(&str) -> &str) -> String {
    Vec::from_iter(path.split('/').map(change)).join("/")
}

fn without_dots(path: &str) -> String {
    let mut kept = Vec::new();
    for segment in path.split('/') {
        match segment {
            ".." => drop(kept.pop()),
            "" | "." => {}
            _ => kept.push(segment),
        }
    }
    kept.join("/")
}

/// The patterns that a route tree tries: text before a parameter before the rest, from the left.
fn routed(patterns: &[Vec<&str>], path: &str) -> Option<usize> {
    fn walk(pattern: &[&str], path: &[&str]) -> Option<Vec<u8>> {
        let (Some(&part), Some(&segment)) = (pattern.first(), path.first()) else {
            return (pattern.len() == path.len()).then(Vec::new);
        };
        let (rank, rest) = match part {
            "{x...}" => (
                0,
                walk(&pattern[1..], &path[1..]).or_else(|| walk(pattern, &path[1..])),
            ),
            "{x}" => (1, walk(&pattern[1..], &path[1..])),
            _ => (
                2,
                walk(&pattern[1..], &path[1..]).filter(|_| part == segment),
            ),
        };
        Some([vec![rank], rest?].concat())
    }
    let path = Vec::from_iter(path.split_terminator('/'));
    let ranked = patterns
        .iter()
        .enumerate()
        .filter_map(|(n, p)| Some((walk(p, &path)?, n)));
    ranked.max().map(|(_, index)| index)
}

fn patterns() -> impl Strategy<Value = Vec<Vec<&'static str>>> {
    let is_valid = |parts: &Vec<&str>| parts.iter().filter(|&&part| part == "{x...}").count() < 2;
    let pattern = vec(select(PARTS), 1..4).prop_filter("two rests", is_valid);
    proptest::collection::btree_set(pattern, 1..7).prop_map(Vec::from_iter)
}

fn tools(patterns: &[Vec<&str>]) -> Vec<(String, String)> {
    let tool =
        |(n, parts): (usize, &Vec<&str>)| (n.to_string(), format!("GET /{}", parts.join("/")));
    patterns.iter().enumerate().map(tool).collect()
}

fn classify(tools: &[(String, String)], path: &str) -> Result<usize, Refusal> {
    let definition = Definition::parse(&file_of(tools)).unwrap();
    tool(&definition, &format!("GET /{path}")).map(|name| name.parse().unwrap())
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(6),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn whatever_passes_reaches_its_tool_on_every_server(
        patterns in patterns(),
        paths in vec(vec(select(HOSTILE), 1..4), 40),
    ) {
        let definition = Definition::parse(&file_of(&tools(&patterns))).unwrap();
        for path in paths.iter().map(|segments| segments.join("/")) {
            let Ok(name) = tool(&definition, &format!("GET /{path}")) else { continue };
            let mut seen = std::collections::BTreeSet::from([path.clone()]);
            for quirk in QUIRKS {
                seen.extend(Vec::from_iter(seen.iter().map(|path| quirk(path))));
            }
            for read_as in seen {
                prop_assert_eq!(routed(&patterns, &read_as), name.parse().ok(), "{} as {}", path, read_as);
            }
        }
    }

    #[test]
    fn a_plain_path_is_refused_only_without_a_route_or_with_two(
        patterns in patterns(),
        segments in vec(select(PLAIN), 1..4),
    ) {
        let path = segments.join("/");
        let fitting = patterns.chunks(1).filter(|one| routed(one, &path).is_some()).count();
        match classify(&tools(&patterns), &path) {
            Ok(index) => prop_assert_eq!(Some(index), routed(&patterns, &path)),
            Err(Refusal::NoTool) => prop_assert_eq!(fitting, 0),
            Err(refusal) => prop_assert!(refusal == Refusal::Ambiguous && fitting > 1),
        }
    }

    #[test]
    fn the_order_of_tools_makes_no_difference(
        patterns in patterns(),
        segments in vec(select(HOSTILE), 1..4),
    ) {
        let (mut tools, path) = (tools(&patterns), segments.join("/"));
        let forwards = classify(&tools, &path);
        tools.reverse();
        prop_assert_eq!(classify(&tools, &path), forwards);
    }

    #[test]
    fn any_text_is_a_route_or_a_mistake_on_its_line(route in "GET /[a/{}.:%2F?=&é]{0,12}") {
        if let Err(invalid) = Definition::parse(&file_of(&[("t", &*route)])) {
            prop_assert_eq!(invalid.place, Some((8, 11)));
        }
    }
}
