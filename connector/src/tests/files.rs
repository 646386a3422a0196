use super::{
    super::{BUILT_IN, MAX_FILE_BYTES},
    *,
};

#[test]
fn each_built_in_route_leads_to_its_own_tool() {
    for text in BUILT_IN {
        let definition = Definition::parse(text).unwrap();
        let service = definition.at(&addresses(BASE)).unwrap();
        for each in &definition.tools {
            assert!(each.description.ends_with('.'), "{}", each.name);
            assert_eq!(each.catch_all, ["graphql", "batch"].contains(&&*each.name));
            let prefix = service.urls()[each.host].to_string().replace(BASE, "");
            for (methods, pattern) in each.routes().filter_map(|route| route.split_once(' ')) {
                let texts = pattern.split(['{', '}']).step_by(2);
                let path = Vec::from_iter(texts).join("7");
                for method in methods.split('|') {
                    let line = format!("{method} {prefix}{path}");
                    assert_eq!(tool(&definition, &line).as_ref(), Ok(&each.name), "{line}");
                }
            }
        }
    }
    assert!(built_in().is_sorted_by_key(|each| &each.definition.name));
}

#[test]
fn the_manuals_examples_are_valid() {
    let manual = include_str!("../../../docs/connector-files.md");
    let blocks = manual.split("```toml\n").skip(1);
    let files = blocks.map(|block| Definition::parse(block.split("```").next().unwrap()).unwrap());
    assert_eq!(Vec::from_iter(files.map(|file| file.is_mcp)), [false, true]);
}

#[test]
fn a_file_from_windows_is_read() {
    let text = format!("\u{feff}{}", BUILT_IN[0].replace('\n', "\r\n"));
    let read = Definition::parse(&text).unwrap();
    assert_eq!(
        format!("{read:?}"),
        format!("{:?}", built_in()[0].definition)
    );
}

#[test]
fn a_mistake_is_named_with_its_place() {
    let good = file_of(&[("read", "GET /a/{x}"), ("write", "PUT /a/{x}")]);
    let oauth = "'client_credentials'\ntoken_url = '{base}/token'\n";
    for (from, to, place, cause) in [
        (
            "version = 1",
            "version = 2\nlater = 1",
            (1, 11),
            "only version 1",
        ),
        ("version = 1", "", (1, 1), "start with `version = 1`"),
        ("'test'", "'My Test'", (2, 8), "small letters"),
        ("'test'", "'test", (2, 13), "string"),
        (
            "'test'",
            "'test'\nbase_url = 'forge.test'",
            (3, 12),
            "starts with `https://`",
        ),
        (
            "'test'",
            "'test'\nbase_url = 'https://a:b@c'",
            (3, 12),
            "no user",
        ),
        (
            "'test'",
            "'test'\nmcp = true",
            (8, 8),
            "lists its own tools",
        ),
        (
            "'test'",
            "'test'\n[[hosts]]\nname = 'a'\nurl = '{base}.evil'",
            (5, 7),
            "a slash comes",
        ),
        ("'bearer'", "'beaver'", (5, 8), "unknown variant `beaver`"),
        ("'bearer'", "'header'", (5, 8), "needs `header`"),
        (
            "'bearer'",
            "'header'\nheader = 'Host'",
            (6, 10),
            "no header that can",
        ),
        (
            "'bearer'",
            "'bearer'\nscopes = []",
            (5, 8),
            "has no `scopes`",
        ),
        (
            "'bearer'",
            &format!("{oauth}scopes = ['a b']"),
            (7, 11),
            "one word",
        ),
        (
            "'bearer'",
            &format!("{oauth}token_parameters.scope = 'a'"),
            (7, 18),
            "sets this",
        ),
        ("'write'", "'read'", (10, 8), "has this name"),
        (
            "'write'",
            "'write'\nscope = []",
            (11, 1),
            "unknown field `scope`",
        ),
        (
            "'write'",
            "'write'\nhost = 'api'",
            (11, 8),
            "none of `[[hosts]]`",
        ),
        ("['PUT /a/{x}']", "[]", (10, 8), "needs a route"),
        (
            "PUT /a/{x}",
            "HEAD /A/{y}/",
            (11, 11),
            "the tool `read` has this route",
        ),
        ("PUT /a/{x}", "/a", (11, 11), "a method and a path"),
        ("PUT /a/{x}", "PUTT /a", (11, 11), "`PUTT` is none of"),
        (
            "PUT /a/{x}",
            "PUT /a/*",
            (11, 11),
            "`{name...}` for several",
        ),
        ("PUT /a/{x}", "PUT /a/{x", (11, 11), "has no `}`"),
        ("PUT /a/{x}", "PUT /a/../b", (11, 11), "`..`"),
        ("PUT /a/{x}", "PUT /{a...}/{b...}", (11, 11), "at most one"),
        ("PUT /a/{x}", "PUT /a?b={c}", (11, 11), "one exact value"),
    ] {
        let invalid = Definition::parse(&good.replace(from, to)).unwrap_err();
        assert!(invalid.cause.contains(cause), "{to}: {invalid}");
        assert_eq!(invalid.place, Some(place), "{to}: {invalid}");
    }
}

#[test]
fn a_file_has_limits() {
    let cause = |text: &str| Definition::parse(text).unwrap_err().cause;
    let tools = Vec::from_iter((0..501).map(|n| (format!("t{n}"), format!("GET /{n}"))));
    assert_eq!(
        cause(&file_of(&tools)),
        "a file has at most 500 `[[tools]]`"
    );
    let routes = ["GET /a"; 3001].join("', '");
    assert_eq!(
        cause(&file_of(&[("t", &*routes)])),
        "a file has at most 3000 routes"
    );
    assert!(cause(&" ".repeat(MAX_FILE_BYTES + 1)).contains("512 KiB"));
    assert!(cause(&format!("a = {}", "[".repeat(100_000))).contains("recurs"));
}
