use bulkhead_protocol::Key;

use super::{BASE, addresses, call, file_of};
use crate::{
    Definition,
    journal::{Page, Writer},
    mcp_file,
};

#[test]
fn only_a_read_without_a_body_can_pass_under_a_permit() {
    let tools = [("any", "GET|PUT /{page}"), ("drafts", "GET /drafts")];
    let wiki = Definition::parse(&file_of(&tools)).unwrap();
    let mcp = Definition::parse(&mcp_file("mcp", &BASE.parse().unwrap()).unwrap()).unwrap();
    for (definition, line, header, expected) in [
        (&wiki, "GET /a", None, Some("any")),
        (&wiki, "HEAD /drafts", None, Some("drafts")),
        (&wiki, "PUT /a", None, None),
        (&wiki, "GET /DRAFTS", None, None),
        (&wiki, "GET /a?_method=PUT", None, None),
        (&wiki, "GET /a", Some(("sudo", "root")), None),
        (
            &wiki,
            "GET /a",
            Some(("content-type", "text/json")),
            Some("any"),
        ),
        (&mcp, "GET /", None, None),
    ] {
        for (body, expected) in [(Some(""), expected), (Some("e30="), None), (None, None)] {
            let mut call = call(BASE, line, header.as_slice());
            call.body = body.map(String::from);
            let tool = definition.tool_read_by(&addresses(BASE), &call);
            assert_eq!(tool.map(|tool| &*tool.name), expected, "{call:?}");
        }
    }
}

#[test]
fn a_page_hides_its_paths_and_keeps_every_whole_line_wherever_it_is_cut() {
    let key = Key::random();
    let mut writer = Writer::new("ticket".into(), &key).unwrap();
    let lines = ["GET /first?query", "HEAD /second"];
    let lines = lines.map(|line| writer.note("read", &call(BASE, line, &[])).unwrap());
    let text = String::from_utf8(lines.concat()).unwrap();
    assert!(!text.contains("first"), "{text}");

    let read = |text, key| {
        let excerpts = Page::parse(text).map_or(Vec::new(), |page| page.excerpts());
        Vec::from_iter(excerpts.iter().flat_map(|it| it.requests(key).unwrap()))
    };
    let all = ["GET /first", "HEAD /second"].map(|line| Some(line.to_owned()));
    for cut in 0..=text.len() {
        let ends = [lines[0].len(), text.len()];
        let whole = ends.iter().filter(|&&end| cut >= end - 1).count();
        assert_eq!(read(&text[..cut], &key), all[..whole], "cut at {cut}");
    }
    let other = Key::random();
    assert_eq!(read(&text, &other), [None, None]);
    assert!(Page::parse(&text.replace("\"version\":1", "\"version\":2")).is_none());
}

#[test]
fn long_paths_push_no_other_out_of_a_syslog_message() {
    let key = Key::random();
    let mut writer = Writer::new("ticket".into(), &key).unwrap();
    let note = |number: usize| {
        let line = format!("GET /{}", "\"".repeat(number * number % 2500));
        let tool = ["read", "list"][number % 2];
        writer.note(tool, &call(BASE, &line, &[])).unwrap()
    };
    let text = String::from_utf8((0..500).flat_map(note).collect()).unwrap();
    let excerpts = Page::parse(&text).unwrap().excerpts();
    assert_eq!(excerpts.iter().map(|it| it.count()).sum::<usize>(), 500);
    for excerpt in excerpts {
        let json = serde_json::json!(excerpt.requests(&key)).to_string();
        assert!(json.len() < 6500 && !json.contains("null"), "{json}");
    }
}
