//! What a request's head may say, and what of it is passed on.

use bulkhead_protocol::egress::{Denial, Host};
use hyper::{
    HeaderMap, Method, Request, Uri, Version,
    header::{
        CONNECTION, CONTENT_LENGTH, COOKIE, EXPECT, FORWARDED, HOST, HeaderName, HeaderValue, TE,
        TRANSFER_ENCODING, UPGRADE,
    },
    http::uri::Authority,
};

use super::Transport;

const HOP_BY_HOP: [&str; 8] = [
    "connection",
    "http2-settings",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Intent {
    Exchange,
    WebSocket,
}

/// Any other tunnel would carry requests that nobody checks.
pub fn intent<B>(request: &Request<B>) -> Result<Intent, Denial> {
    let headers = request.headers();
    let may_upgrade = request.method() == Method::GET && request.version() == Version::HTTP_11;
    match () {
        () if request.method() == Method::CONNECT => Err(Denial::WrongProtocol),
        () if may_upgrade && upgrades_to(headers, "websocket") => Ok(Intent::WebSocket),
        // Java offers this with every request, and goes on if the offer is ignored.
        () if !headers.contains_key(UPGRADE) || upgrades_to(headers, "h2c") => Ok(Intent::Exchange),
        () => Err(Denial::WrongProtocol),
    }
}

pub fn upgrades_to(headers: &HeaderMap, protocol: &str) -> bool {
    let mut offered = tokens(headers, UPGRADE);
    (offered.next()).is_some_and(|first| first.eq_ignore_ascii_case(protocol.as_bytes()))
        && offered.next().is_none()
}

/// Every name that the guest has given must be `host`, or a server that has many could be asked
/// for another.
pub fn check_names<B>(
    request: &Request<B>,
    host: &Host,
    port: u16,
    transport: &Transport,
) -> Result<(), Denial> {
    let agrees = |authority: &Authority| {
        let rest = authority.as_str().strip_prefix(authority.host());
        authority.host().parse().as_ref() == Ok(host)
            && rest.is_some_and(|rest| rest.is_empty() || rest == format!(":{port}"))
            && !authority.as_str().contains('@')
    };
    let mut headers = request.headers().get_all(HOST).iter();
    let all_agree = transport.sni.as_ref().is_none_or(|sni| sni == host)
        && request.uri().authority().is_none_or(agrees)
        && headers.all(|value| Authority::try_from(value.as_bytes()).is_ok_and(|a| agrees(&a)));
    all_agree.then_some(()).ok_or(Denial::NamesDiffer)
}

/// With the query.
pub fn path(uri: &Uri) -> String {
    let path = Some(uri.path()).filter(|path| !path.is_empty());
    let path = path.unwrap_or("/");
    (uri.query()).map_or(path.to_owned(), |query| format!("{path}?{query}"))
}

/// Leaves what is meant for the server. The host is named again when the request is sent.
pub fn prepare(headers: &mut HeaderMap, intent: Intent) {
    let takes_trailers = tokens(headers, TE).any(|token| token.eq_ignore_ascii_case(b"trailers"));
    remove_hop_by_hop(headers);
    // Some servers let the last two stand in for the first.
    for name in [
        EXPECT,
        HOST,
        FORWARDED,
        HeaderName::from_static("x-forwarded-host"),
    ] {
        headers.remove(name);
    }
    // HTTP/2 may split them, and HTTP/1.1 may not.
    let cookies: Vec<_> = (headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes)).collect();
    if cookies.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&cookies.join(&b"; "[..]))
    {
        headers.insert(COOKIE, joined);
    }
    if takes_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }
    if intent == Intent::WebSocket {
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
    }
}

pub fn remove_hop_by_hop(headers: &mut HeaderMap) {
    if headers.contains_key(TRANSFER_ENCODING) {
        headers.remove(CONTENT_LENGTH);
    }
    let named = tokens(headers, CONNECTION).filter_map(|name| HeaderName::from_bytes(name).ok());
    let usual = (headers.keys()).filter(|name| HOP_BY_HOP.contains(&name.as_str()));
    for name in Vec::from_iter(named.chain(usual.cloned())) {
        headers.remove(name);
    }
}

/// The items of a header that is a list.
pub fn tokens(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    (headers.get_all(name).into_iter())
        .flat_map(|value| value.as_bytes().split(|&byte| byte == b','))
        .map(<[u8]>::trim_ascii)
        .filter(|token| !token.is_empty())
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, option, prelude::*, sample::select};

    use super::*;
    use crate::tests::seeded;

    const SAME: &[&str] = &["a.test", "A.Test", "a.test.", "a.test:443", "a.test.:443"];
    const OTHER: &[&str] = &[
        "b.test",
        "a.test.b.test",
        "b.a.test",
        "a.test..",
        "a.test:80",
        "a.test:65979",
        "a.test:443x",
        "a.test@b.test",
        "b.test@a.test",
        "a.test:443@a.test",
        "a.test,b.test",
        "[a.test]",
        "192.0.2.1",
    ];

    fn request(method: &str, uri: &str, headers: &[(&str, &str)]) -> Request<()> {
        let start = Request::builder().method(method).uri(uri);
        let with = (headers.iter()).fold(start, |with, (name, value)| with.header(*name, *value));
        with.body(()).unwrap()
    }

    fn authority() -> impl Strategy<Value = &'static str> {
        prop_oneof![3 => select(SAME), 1 => select(OTHER)]
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, ..seeded() })]

        #[test]
        fn a_request_passes_exactly_if_every_name_in_it_is_the_host(
            sni in option::of(select(&["a.test", "A.TEST.", "b.test"][..])),
            target in option::of(authority()),
            hosts in vec(authority(), 0..3),
        ) {
            let uri = target.map_or("/".into(), |target| format!("https://{target}/"));
            prop_assume!(uri.parse::<Uri>().is_ok());
            let headers: Vec<_> = hosts.iter().map(|&host| ("host", host)).collect();
            let transport = Transport { tls: true, sni: sni.map(|sni| sni.parse().unwrap()), http2: false };
            let host = "a.test".parse().unwrap();
            let checked = check_names(&request("GET", &uri, &headers), &host, 443, &transport);
            let all_same = hosts.iter().chain(&target).all(|name| SAME.contains(name));
            prop_assert_eq!(checked.is_ok(), all_same && sni != Some("b.test"));
        }
    }

    #[test]
    fn the_only_tunnel_is_a_websocket() {
        for (method, upgrade, expected) in [
            ("GET", "WebSocket", Some(Intent::WebSocket)),
            ("POST", "h2c", Some(Intent::Exchange)),
            ("POST", "websocket", None),
            ("GET", "websocket, h2c", None),
            ("GET", "SPDY/3.1", None),
            ("CONNECT", "websocket", None),
        ] {
            let actual = intent(&request(method, "/", &[("upgrade", upgrade)]));
            assert_eq!(actual.ok(), expected, "{method} {upgrade}");
        }
    }

    #[test]
    fn only_what_is_meant_for_the_server_is_passed_on() {
        let sent = [
            ("connection", "Upgrade, X-Private"),
            ("upgrade", "h2c"),
            ("x-private", "1"),
            ("x-forwarded-host", "b.test"),
            ("transfer-encoding", "chunked"),
            ("content-length", "5"),
            ("te", "gzip, trailers"),
            ("cookie", "a=1"),
            ("cookie", "b=2"),
        ];
        let mut sent = request("POST", "/", &sent);
        prepare(sent.headers_mut(), Intent::Exchange);
        let expected = request("POST", "/", &[("te", "trailers"), ("cookie", "a=1; b=2")]);
        assert_eq!(sent.headers(), expected.headers());
    }
}
