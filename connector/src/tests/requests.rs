use super::*;

fn broad_and_narrow() -> Definition {
    let tools = [
        ("broad", "GET|POST /repos/{rest...}"),
        ("hooks", "GET|POST /repos/{repo}/hooks"),
        ("diff", "GET /repos/{repo}/{number}.diff"),
        ("content", "GET /repos/{repo}/file?alt=media"),
        ("left", "GET /a/{x}"),
        ("right", "GET /{x}/b"),
    ];
    Definition::parse(&file_of(&tools)).unwrap()
}

#[test]
fn the_narrowest_route_wins() {
    let definition = broad_and_narrow();
    for (line, expected) in [
        ("GET /repos/r/issues", "broad"),
        ("GET /repos/r/issues?label=a&label=b;c", "broad"),
        ("GET /repos/r/100%25%20caf%C3%A9.txt", "broad"),
        ("GET /repos/r/.github/x", "broad"),
        ("GET /repos/r/hooks", "hooks"),
        ("HEAD /repos/r/hooks/", "hooks"),
        ("POST /repos/r/hooks?x=1", "hooks"),
        ("GET /repos/r/7.diff", "diff"),
        ("GET /repos/r/file?alt=json", "broad"),
        ("GET /repos/r/file?x=1&%61lt=m%65dia", "content"),
        ("GET /a/c", "left"),
    ] {
        assert_eq!(tool(&definition, line).as_deref(), Ok(expected), "{line}");
    }
    for line in [
        "GET /repos",
        "DELETE /repos/r",
        "get /repos/r",
        "GET /REPOS/r",
        "GET /",
    ] {
        assert_eq!(tool(&definition, line), Err(Refusal::NoTool), "{line}");
    }
}

#[test]
fn a_request_that_could_be_another_tools_is_refused() {
    let definition = broad_and_narrow();
    for path in [
        "/a/b",
        "/repos/r/HOOKS",
        "/repos/r/hook%C5%BF",
        "/repos/r/hooks.json",
        "/repos/r/hooks()",
        "/repos/r/hooks%20",
        "/repos/r/hooks.",
        "/repos/r/7.DIFF",
        "/repos/r/file?alt=json&alt=media",
        "/repos/r/file?alt=media&alt=json",
        "/repos/r/file?ALT=media",
        "/repos/r/file?alt=Media",
        "/repos/r/file?$alt=media",
        "/repos/r/file?alt[]=media",
        "/repos/r/file?x=1;alt=media",
    ] {
        let found = tool(&definition, &format!("GET {path}"));
        assert_eq!(found, Err(Refusal::Ambiguous), "{path}");
    }
}

#[test]
fn a_path_that_a_server_might_rewrite_is_refused() {
    let definition = broad_and_narrow();
    let deep = "x/".repeat(64);
    let long = "x".repeat(16 * 1024);
    for rest in [
        "x/../hooks",
        "./hooks",
        "/hooks",
        "hooks//",
        "x/%2e%2e/hooks",
        "x/.%2E/hooks",
        "x/..%20/hooks",
        "x%2F..%2Fhooks",
        "x/%252e%252e/hooks",
        "x%252Fhooks",
        "x\\..\\hooks",
        "x%5Chooks",
        "hooks;x",
        "hooks%3Bx",
        "x/..;/hooks",
        "%68ooks",
        "hooks%00",
        "hooks%0A",
        "hooks#x",
        "hooks%",
        "hooks%+1",
        "%u0068ooks",
        "x/%C0%AE%C0%AE/hooks",
        "x/%EF%BC%8E%EF%BC%8E/hooks",
        "hooks x",
        "h\u{f6}oks",
        &deep,
        &long,
    ] {
        let found = tool(&definition, &format!("GET /repos/r/{rest}"));
        assert!(
            matches!(found, Err(Refusal::Malformed(_))),
            "{rest}: {found:?}"
        );
    }
    for line in [
        "GET /repos/r%2Fhooks",
        "GET /repos/r/7%2Ediff",
        "GET /repos/r/hooks%3F/x",
    ] {
        assert_eq!(tool(&definition, line), Err(Refusal::NoTool), "{line}");
    }
    assert!(tool(&definition, "GET https://forge.test/repos/r").is_err());
}

#[test]
fn an_encoded_slash_passes_only_where_it_is_declared() {
    let get = |path| {
        tool(
            definition("gitlab"),
            &format!("GET /api/v4/projects/{path}"),
        )
    };
    let file = get("group%2Fapp/repository/files/lib%2Fclass%2Erb/raw?ref=main");
    assert_eq!(file.unwrap(), "repositories_read");
    assert_eq!(get("group%2fapp/issues/1").unwrap(), "issues_read");
    for path in [
        "1/issues/1%2Fnotes",
        "1/repository/files/..%2Fx",
        "a%2F%2Fb",
        "a%252Fb",
    ] {
        assert!(get(path).is_err(), "{path}");
    }
}

#[test]
fn nothing_overrides_the_method_or_the_user() {
    let gitea = definition("gitea");
    let line = "POST /api/v1/repos/o/r/issues";
    let is_forbidden = |found| matches!(found, Err(Refusal::Forbidden(_)));
    for name in [
        "x-http-method-override",
        "x_http_method",
        "x-original-url",
        "sudo",
    ] {
        assert!(
            is_forbidden(tool_with(gitea, line, &[(name, "x")], "")),
            "{name}"
        );
    }
    for field in [
        "_method=PUT",
        "%5FMETHOD=PUT",
        ".method=PUT",
        "a=1;sudo=x",
        "sudo[]=x",
        "token=x",
    ] {
        assert!(
            is_forbidden(tool(gitea, &format!("{line}?{field}"))),
            "{field}"
        );
        assert!(is_forbidden(tool_with(gitea, line, &[], field)), "{field}");
    }
    let send = |kind, body: &str| tool_with(gitea, line, &[("content-type", kind)], body);
    let part = |name| format!("--b\r\nContent-Disposition: form-data; {name}\r\n\r\nsudo\r\n--b--");
    for (kind, body) in [
        ("application/x-www-form-urlencoded", "a=1&_method=PUT"),
        (
            "application/vnd.api+JSON",
            r#"{"a": 1, "\u0073udo": "root"}"#,
        ),
        ("multipart/form-data; boundary=b", &part("name=\"_method\"")),
        (
            "multipart/form-data; boundary=b",
            &part("\r\n name*=utf-8''%5Fmethod"),
        ),
    ] {
        assert!(is_forbidden(send(kind, body)), "{body}");
    }
    for (kind, body) in [
        (
            "application/json",
            r#"{"title": "sudo", "more": {"_method": 1}}"#,
        ),
        ("application/json; charset=UTF-8", "[1]"),
        ("multipart/form-data; boundary=b", &part("name=\"title\"")),
    ] {
        assert_eq!(send(kind, body).as_deref(), Ok("issues_write"), "{body}");
    }
    assert!(send("application/json", "{'sudo': 1}").is_err());
    assert!(send("application/json; charset=utf-7", "{}").is_err());
    assert!(send("application/x-www-form-urlencoded; x=json", "{}").is_err());
    for second in [("content-encoding", "gzip"), ("content-type", "text/plain")] {
        let headers = [("content-type", "application/json"), second];
        assert!(tool_with(gitea, line, &headers, "{}").is_err());
    }
}

#[test]
fn only_a_body_that_could_hold_parameters_is_asked_for() {
    let needs_body = |name, line, kind| {
        let service = definition(name).at(&addresses(BASE)).unwrap();
        let found = service.classify(&call(BASE, line, &[("content-type", kind)]), None);
        matches!(found.unwrap().intent, Intent::NeedsBody)
    };
    assert!(needs_body(
        "gitea",
        "POST /api/v1/repos/o/r/issues",
        "application/json"
    ));
    let pack = "application/x-git-receive-pack-request";
    assert!(!needs_body("gitea", "POST /o/r.git/git-receive-pack", pack));
    assert!(!needs_body(
        "openai",
        "POST /audio/transcriptions",
        "multipart/form-data"
    ));
}

#[test]
fn git_tells_fetch_from_push_and_stays_out_of_the_api() {
    for name in ["gitea", "github", "gitlab"] {
        let refs = |query| tool(definition(name), &format!("GET /o/r.git/info/refs{query}"));
        assert_eq!(refs("?service=git-upload-pack").unwrap(), "git_read");
        assert_eq!(refs("?service=git-receive-pack").unwrap(), "git_write");
        assert!(refs("?service=git-upload-pack&service=git-receive-pack").is_err());
        assert!(refs("").is_err());
    }
    let post = |path| {
        tool(
            definition("gitlab"),
            &format!("POST {path}/r.git/git-upload-pack"),
        )
    };
    assert_eq!(post("/group/subgroup").unwrap(), "git_read");
    assert_eq!(post("/api/v4/projects/1"), Err(Refusal::NoTool));
    assert_eq!(post("/API/v4/projects/1"), Err(Refusal::NoTool));
}

#[test]
fn the_base_url_moves_every_host_and_each_gets_the_token_its_way() {
    let github = definition("github");
    let presented = |addresses: &Addresses, origin, line| {
        let found = github
            .at(addresses)
            .unwrap()
            .classify(&call(origin, line, &[]), None)?;
        let pass = github.auth[0].present(found.host, "s3cret");
        assert_eq!(pass.redact[0].expose(), "s3cret");
        Ok(pass.headers[0].1.expose().to_owned())
    };
    let (cloud, own) = (
        Addresses::default(),
        addresses("https://forge.test:8443/hub/"),
    );
    let bearer = Ok("Bearer s3cret".to_owned());
    assert_eq!(
        presented(&cloud, "https://api.github.com", "GET /user"),
        bearer
    );
    assert_eq!(
        presented(&own, "https://forge.test:8443", "GET /hub/api/v3/user"),
        bearer
    );
    let refs = "GET /o/r/info/refs?service=git-upload-pack";
    let basic = presented(&cloud, "https://github.com", refs).unwrap();
    assert_eq!(basic, "Basic eC1hY2Nlc3MtdG9rZW46czNjcmV0");
    for (addresses, origin, line) in [
        (&own, "https://api.github.com", "GET /user"),
        (&own, "https://forge.test:8443", "GET /api/v3/user"),
        (&own, "http://forge.test:8443", "GET /hub/api/v3/user"),
        (&cloud, "https://github.com", "GET /user"),
    ] {
        assert_eq!(presented(addresses, origin, line), Err(Refusal::NoTool));
    }
    let service = github.at(&own).unwrap();
    assert_eq!(service.endpoints(false).len(), 1);
    let token_url = service.url(&github.auth[0].oauth().unwrap().token_url);
    assert_eq!(
        token_url,
        "https://forge.test:8443/hub/login/oauth/access_token"
    );
    let missing = definition("gitea").at(&cloud).unwrap_err();
    assert_eq!(
        missing.to_string(),
        "the connector `gitea` needs a `base_url`"
    );
}

#[test]
fn every_form_of_a_static_secret_is_redacted() {
    let present = |connector, auth, secret| {
        let definition = definition(connector);
        let pass = definition
            .auth(auth)
            .unwrap()
            .present(&definition.hosts[0], secret);
        let headers = pass
            .headers
            .iter()
            .map(|(name, value)| format!("{name}: {}", value.expose()));
        Vec::from_iter(headers.chain(pass.redact.iter().map(|form| form.expose().to_owned())))
    };
    let basic = [
        "authorization: Basic YW5uOmtleQ==",
        "ann:key",
        "YW5uOmtleQ",
        "key",
    ];
    assert_eq!(present("jira", "basic", "ann:key"), basic);
    assert_eq!(present("openai", "azure", "key"), ["api-key: key", "key"]);
    assert!(present("openai", "none", "").is_empty());
}

#[test]
fn consent_asks_for_the_scopes_of_the_given_tools() {
    let graph = definition("microsoft-graph");
    let scopes = |auth| Vec::from_iter(graph.auth(auth).unwrap().scopes(graph.tool("mail_read")));
    assert_eq!(scopes("oauth"), ["Mail.Read", "offline_access"]);
    assert_eq!(
        scopes("application"),
        ["https://graph.microsoft.com/.default"]
    );
}
