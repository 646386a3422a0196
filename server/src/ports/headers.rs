//! Which headers cross the proxy. No credential of the appliance's goes in, and nothing comes out
//! that a browser would apply to the portal or to another sandbox.

use axum::http::{HeaderMap, HeaderName, HeaderValue, header};

use super::{access, address, address::Naming, links};
use crate::api_keys;

/// A name that ends in `-` stands for all that begin with it.
const HOP_BY_HOP: &[&str] = &[
    "connection",
    "keep-alive",
    "proxy-",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];
const NEVER_IN: &[&str] = &["expect", "forwarded", "host", "x-forwarded-", "x-real-ip"];
/// These reach beyond the origin, or give orders to a proxy in front of the appliance.
const NEVER_OUT: &[&str] = &[
    "alt-svc",
    "clear-site-data",
    "set-cookie2",
    "x-accel-redirect",
    "x-sendfile",
];
/// Browsers and caches would remember these for the portal's origin, or lend it to others.
const NOT_AS_PORTAL: &[&str] = &[
    "accept-ch",
    "access-control-",
    "attribution-reporting-",
    "cdn-cache-control",
    "content-security-policy-report-only",
    "critical-ch",
    "expect-ct",
    "expires",
    "nel",
    "origin-agent-cluster",
    "origin-trial",
    "public-key-pins",
    "refresh",
    "report-to",
    "reporting-endpoints",
    "sec-session-",
    "secure-session-",
    "service-worker-",
    "set-cookie",
    "set-login",
    "speculation-rules",
    "strict-transport-security",
    "surrogate-control",
    "timing-allow-origin",
    "use-as-dictionary",
    "x-accel-expires",
];
/// What is shown in spite of these has no origin, runs no script and loads nothing.
const CONFINEMENT: [(&str, &str); 5] = [
    (
        "content-security-policy",
        "sandbox; default-src 'none'; frame-ancestors 'none'",
    ),
    ("cache-control", "no-store"),
    ("cross-origin-resource-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
    ("x-frame-options", "DENY"),
];

fn remove(headers: &mut HeaderMap, patterns: &[&str]) {
    let is_listed = |name: &&HeaderName| {
        let name = name.as_str();
        (patterns.iter()).any(|&p| name == p || (p.ends_with('-') && name.starts_with(p)))
    };
    let listed: Vec<_> = headers.keys().filter(is_listed).cloned().collect();
    for name in listed {
        headers.remove(name);
    }
}

fn rewrite(headers: &mut HeaderMap, name: &'static str, f: impl Fn(&[u8]) -> Option<Vec<u8>>) {
    let values = headers.get_all(name).iter().map(HeaderValue::as_bytes);
    let values: Vec<_> = values.filter_map(f).collect();
    headers.remove(name);
    for value in values.into_iter().flat_map(HeaderValue::try_from) {
        headers.append(name, value);
    }
}

fn items(headers: &HeaderMap, name: HeaderName, separator: u8) -> impl Iterator<Item = &[u8]> {
    let lines = headers.get_all(name).into_iter();
    let items = lines.flat_map(move |line| line.as_bytes().split(move |&byte| byte == separator));
    items.map(<[u8]>::trim_ascii).filter(|i| !i.is_empty())
}

pub(super) fn cookies(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    items(headers, header::COOKIE, b';')
}

pub(super) fn upgrades_to(headers: &HeaderMap, protocol: &str) -> bool {
    let has = |name, wanted: &str| {
        items(headers, name, b',').any(|item| item.eq_ignore_ascii_case(wanted.as_bytes()))
    };
    has(header::CONNECTION, "upgrade") && has(header::UPGRADE, protocol)
}

pub(super) fn offer_websocket(headers: &mut HeaderMap) {
    headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
}

fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let named = items(headers, header::CONNECTION, b',').flat_map(HeaderName::from_bytes);
    for name in named.collect::<Vec<_>>() {
        headers.remove(name);
    }
    // The body has been read by its chunks, whatever length was claimed beside them.
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    remove(headers, HOP_BY_HOP);
}

fn is_own_cookie(pair: &[u8]) -> bool {
    let start = pair.trim_ascii().get(..links::COOKIE.len());
    start.is_some_and(|start| start.eq_ignore_ascii_case(links::COOKIE.as_bytes()))
}

pub(super) fn clean_request(headers: &mut HeaderMap, naming: &Naming) {
    remove_hop_by_hop(headers);
    remove(headers, NEVER_IN);
    remove(
        headers,
        &[address::OWN_HEADERS, address::E2B_HEADERS].concat(),
    );
    remove(headers, &access::TOKENS.map(|(name, _)| name));
    for name in access::KEYS {
        rewrite(headers, name, |value| {
            let text = String::from_utf8_lossy(value);
            let has_key = text.split([' ', '\t', ',']).any(api_keys::is_one);
            (!has_key).then(|| value.to_vec())
        });
    }
    // HTTP/2 may split the cookies over several headers, which HTTP/1.1 does not allow.
    let theirs: Vec<_> = cookies(headers).filter(|c| !is_own_cookie(c)).collect();
    let theirs = HeaderValue::try_from(theirs.join(&b"; "[..])).ok();
    headers.remove(header::COOKIE);
    if let (Naming::Host(_), Some(line)) = (naming, theirs.filter(|line| !line.is_empty())) {
        headers.insert(header::COOKIE, line);
    }
}

pub(super) fn clean_response(headers: &mut HeaderMap, naming: &Naming) {
    remove_hop_by_hop(headers);
    remove(headers, NEVER_OUT);
    match naming {
        Naming::Host(_) => rewrite(headers, "set-cookie", for_host_alone),
        Naming::Headers => confine(headers),
    }
}

pub(super) fn confine(headers: &mut HeaderMap) {
    remove(headers, NOT_AS_PORTAL);
    for (name, value) in CONFINEMENT {
        headers.insert(name, HeaderValue::from_static(value));
    }
}

fn for_host_alone(cookie: &[u8]) -> Option<Vec<u8>> {
    let is_domain = |attribute: &&[u8]| {
        let name = attribute.split(|&byte| byte == b'=').next();
        name.is_some_and(|name| name.trim_ascii().eq_ignore_ascii_case(b"domain"))
    };
    let mut parts = cookie.split(|&byte| byte == b';');
    let pair = parts.next().filter(|pair| !is_own_cookie(pair))?;
    let kept = std::iter::once(pair).chain(parts.filter(|part| !is_domain(part)));
    Some(kept.collect::<Vec<_>>().join(&b';'))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cleaned(clean: fn(&mut HeaderMap, &Naming), naming: &Naming, lines: &str) -> Vec<String> {
        let pairs = lines.lines().filter_map(|l| l.trim().split_once(": "));
        let pairs = pairs.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        let mut headers: HeaderMap = pairs.collect();
        clean(&mut headers, naming);
        let show = |(name, value): (&HeaderName, &HeaderValue)| {
            format!("{name}: {}", value.to_str().unwrap())
        };
        let mut lines: Vec<_> = headers.iter().map(show).collect();
        lines.sort();
        lines
    }

    #[test]
    fn the_workload_gets_its_own_credentials_and_none_of_ours() {
        let request = "authorization: Bearer its-own
            authorization: bearer  bha_0123
            x-api-key: bhk_0123
            x-access-token: t
            e2b-traffic-access-token: t
            connection: close, x-hop
            x-hop: 1
            x-forwarded-for: 10.0.0.1
            cookie: a=1; __Host-bulkhead-port=t
            cookie: b=2";
        let own = "authorization: Bearer its-own";
        let host = Naming::Host("a.test".into());
        let expected = [own, "cookie: a=1; b=2"];
        assert_eq!(cleaned(clean_request, &host, request), expected);
        assert_eq!(cleaned(clean_request, &Naming::Headers, request), [own]);
    }

    #[test]
    fn a_cookie_stays_with_its_host() {
        let response = "set-cookie: domain=1; DOMAIN =run.test; Path=/
            set-cookie: __Host-bulkhead-port=forged
            clear-site-data: \"*\"
            content-length: 3
            transfer-encoding: chunked";
        let cleaned = cleaned(clean_response, &Naming::Host("a.test".into()), response);
        assert_eq!(cleaned, ["set-cookie: domain=1; Path=/"]);
    }
}
