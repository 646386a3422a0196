//! Reads a request. What two servers could read in two ways is refused, never tidied, since the
//! gateway sends the request as the guest wrote it.

use std::collections::HashMap;

use bulkhead_protocol::gateway::Call;
use percent_encoding::percent_decode_str;

const MAX_TARGET_BYTES: usize = 16 * 1024;
const MAX_SEGMENTS: usize = 64;

/// Headers and parameters that change a request's method, its path or who makes it.
const FORBIDDEN: [&str; 16] = [
    "_method",
    "_httpmethod",
    "httpmethod",
    "x_http_method",
    "x_http_method_override",
    "x_method_override",
    "x_original_method",
    "x_original_uri",
    "x_original_url",
    "x_override_url",
    "x_rewrite_url",
    "sudo",
    "as_user",
    "impersonate_group",
    "impersonate_user",
    "x_redmine_switch_user",
];

/// A backslash, and what Unicode normalisation turns into dots and slashes.
const LOOKALIKES: [char; 9] = [
    '\\', '\u{2024}', '\u{2025}', '\u{fe30}', '\u{fe52}', '\u{fe68}', '\u{ff0e}', '\u{ff0f}',
    '\u{ff3c}',
];

/// The messages quote nothing of the request but the names that are forbidden, so they may be logged.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// Another connector on the same host may have one.
    #[error("the request matches no tool of the connector")]
    NoTool,
    #[error("the request could be taken for more than one tool; spell it as the API does")]
    Ambiguous,
    #[error("`{0}` could change the request's method, path or user; leave it out")]
    Forbidden(String),
    #[error("{0}")]
    Malformed(&'static str),
}

#[derive(Debug)]
pub struct Request<'a> {
    pub method: &'a str,
    pub path: Vec<Segment>,
    /// By [`key`], each name and value. It is `None` for a parameter that is repeated or stands
    /// beside a `;`: servers differ in which of two values they take, and in whether `;` ends one.
    pub query: HashMap<String, Option<(String, String)>>,
    headers: &'a [(String, String)],
    header_keys: Vec<String>,
}

#[derive(Debug)]
pub struct Segment {
    pub raw: String,
    pub decoded: String,
    /// What a lenient server may see: any case, no padding, and no ending such as `.json`.
    pub lenient: [String; 2],
    /// It has an escape that would change the path if it were decoded too early, such as `%2F`.
    pub is_encoded: bool,
}

impl<'a> Request<'a> {
    pub fn parse(call: &'a Call, forbidden: &[String]) -> Result<Self, Refusal> {
        if call.path.len() > MAX_TARGET_BYTES {
            return Err(Refusal::Malformed("the URL is too long"));
        }
        if call
            .path
            .contains(|c: char| c == '#' || !c.is_ascii_graphic())
        {
            return Err(Refusal::Malformed(
                "the URL has a character that needs escaping",
            ));
        }
        let (path, query) = call.path.split_once('?').unwrap_or((&call.path, ""));
        let header_keys = Vec::from_iter(call.headers.iter().map(|(name, _)| key(name)));
        (header_keys.iter()).try_for_each(|key| check_key(key, forbidden))?;
        check_form(query.as_bytes(), forbidden)?;
        let mut parameters = HashMap::new();
        for field in query.split('&') {
            let is_alone = !field.contains(';');
            for pair in lenient_pairs(field.as_bytes()) {
                let entry = parameters.entry(key(&pair.0));
                entry
                    .and_modify(|known| *known = None)
                    .or_insert(is_alone.then_some(pair));
            }
        }
        Ok(Self {
            method: &call.method,
            path: segments(path)?,
            query: parameters,
            headers: &call.headers,
            header_keys,
        })
    }

    /// A header that decides something must not be there twice, in any spelling.
    pub fn header(&self, name: &str) -> Result<Option<&'a str>, Refusal> {
        let wanted = key(name);
        let keyed = self.header_keys.iter().zip(self.headers);
        let mut found = keyed.filter_map(|(key, header)| (*key == wanted).then_some(header));
        match (found.next(), found.next()) {
            (None, _) => Ok(None),
            (Some((own, value)), None) if own == name => Ok(Some(value.trim())),
            _ => Err(Refusal::Malformed("a header is repeated or misspelt")),
        }
    }
}

/// One slash at the end makes no difference.
pub fn segments(path: &str) -> Result<Vec<Segment>, Refusal> {
    let no_slash = Refusal::Malformed("the path does not start with a slash");
    let raw = path
        .strip_prefix('/')
        .ok_or(no_slash)?
        .split_terminator('/');
    if raw.clone().count() > MAX_SEGMENTS {
        return Err(Refusal::Malformed("the path has too many segments"));
    }
    raw.map(|raw| segment(raw).map_err(Refusal::Malformed))
        .collect()
}

fn segment(raw: &str) -> Result<Segment, &'static str> {
    let escaped: Option<Vec<u8>> = escapes(raw).collect();
    let escaped = escaped.ok_or("the path has a `%` that starts no escape")?;
    let decoded = percent_decode_str(raw).decode_utf8();
    let decoded = decoded.or(Err("the path is not UTF-8"))?;
    let is_padding = |c: char| c == '.' || c.is_whitespace();
    if decoded.split('/').any(|part| part.chars().all(is_padding)) {
        return Err("the path has `.`, `..` or `//`");
    }
    if decoded.contains(|c: char| c == ';' || c.is_control() || LOOKALIKES.contains(&c)) {
        return Err("the path has a `;`, a backslash or a control character");
    }
    if escapes(&decoded).any(|byte| byte.is_some()) {
        return Err("the path is encoded twice");
    }
    if escaped
        .iter()
        .any(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(byte))
    {
        return Err("the path has an escape for a letter, a digit, `-` or `_`");
    }
    let whole = fold(decoded.trim_start().trim_end_matches(is_padding));
    let stem = whole
        .split(['.', '('])
        .next()
        .unwrap_or_default()
        .to_owned();
    Ok(Segment {
        raw: raw.to_owned(),
        lenient: [whole, stem],
        is_encoded: escaped.iter().any(|byte| b"/.?#".contains(byte)),
        decoded: decoded.into_owned(),
    })
}

/// The byte that each `%` stands for, if any.
fn escapes(text: &str) -> impl Iterator<Item = Option<u8>> {
    text.split('%').skip(1).map(|rest| {
        let mut byte = [0];
        hex::decode_to_slice(rest.get(..2)?, &mut byte).ok()?;
        Some(byte[0])
    })
}

/// By way of upper case, as servers that ignore case take `ſ` for `s` and `ı` for `i`.
pub fn fold(text: &str) -> String {
    if text.is_ascii() {
        return text.to_ascii_lowercase();
    }
    text.to_uppercase().to_lowercase().replace("i\u{307}", "i")
}

/// One spelling for the names that some server takes for the same: CGI reads `-` as `_`, PHP does
/// so with `.`, Rails ignores brackets, and Google's APIs a leading `$`.
pub fn key(name: &str) -> String {
    let name = name.trim().trim_start_matches(['$', '[', ']']);
    let name = name.split(['[', ']', '\0']).next().unwrap_or_default();
    let mut key = fold(name).into_bytes();
    for byte in key.iter_mut().filter(|byte| b"-. ".contains(byte)) {
        *byte = b'_';
    }
    String::from_utf8(key).unwrap_or_default()
}

pub fn check_name(name: &str, forbidden: &[String]) -> Result<(), Refusal> {
    check_key(&key(name), forbidden)
}

fn check_key(key: &str, forbidden: &[String]) -> Result<(), Refusal> {
    if FORBIDDEN.contains(&key) || forbidden.iter().any(|own| own == key) {
        return Err(Refusal::Forbidden(key.into()));
    }
    Ok(())
}

pub fn check_form(form: &[u8], forbidden: &[String]) -> Result<(), Refusal> {
    lenient_pairs(form).try_for_each(|(name, _)| check_name(&name, forbidden))
}

/// The fields of a query or a form, for a server that also splits at `;`.
fn lenient_pairs(form: &[u8]) -> impl Iterator<Item = (String, String)> {
    let parts = form.split(|&byte| byte == b';');
    parts.flat_map(|part| form_urlencoded::parse(part).into_owned())
}
