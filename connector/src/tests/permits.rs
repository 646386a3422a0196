use bulkhead_protocol::Key;

use super::{BASE, addresses, call, file_of};
use crate::{
    Definition,
    journal::{Noted, Page, Writer},
    mcp_file,
};

#[test]
fn only_a_read_whose_head_settles_its_tool_can_pass_under_a_permit() {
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
        (&wiki, "GET /a", Some(("content-type", "text/json")), None),
        (&mcp, "GET /", None, None),
    ] {
        let call = call(BASE, line, header.as_slice());
        let tool = definition.tool_read_by(&addresses(BASE), &call);
        assert_eq!(tool.map(|tool| &*tool.name), expected, "{line} {header:?}");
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

    let noted = |request: Option<&str>| Noted {
        tool: "read".into(),
        request: request.map(String::from),
    };
    let read = |text, key| Page::parse(text).map_or(Vec::new(), |page| page.calls(key).collect());
    let all = ["GET /first", "HEAD /second"].map(|line| noted(Some(line)));
    for cut in 0..=text.len() {
        let ends = [lines[0].len(), text.len()];
        let whole = ends.iter().filter(|&&end| cut >= end - 1).count();
        assert_eq!(read(&text[..cut], Some(&key)), all[..whole], "cut at {cut}");
    }
    let other = Key::random();
    for key in [None, Some(&other)] {
        assert_eq!(read(&text, key), [noted(None), noted(None)]);
    }
    assert!(Page::parse(&text.replace("\"version\":1", "\"version\":2")).is_none());
}
