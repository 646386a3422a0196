//! Makes a connector file from an OpenAPI document. Nothing that it refers to is fetched.

mod document;

use std::collections::{HashMap, HashSet};

use self::document::{Document, Operation, Scheme, Security, Server};
use super::{
    BaseUrl, Invalid, UrlTemplate,
    address::MAX_URL_BYTES,
    draft::{Auth, Draft, Host, Tool},
    file::{
        MAX_AUTH, MAX_DESCRIPTION_CHARS, MAX_LIST, MAX_NAME_BYTES, MAX_ROUTES, MAX_TITLE_CHARS,
        is_word,
    },
    route::Route,
};

pub const MAX_DOCUMENT_BYTES: usize = 16 * 1024 * 1024;
/// Nobody wants more switches than this, so a larger API gets two for each tag.
const MAX_SINGLE_TOOLS: usize = 100;

/// The TOML text of the connector `name`. `text` is JSON or YAML.
pub fn import(name: &str, text: &str) -> Result<String, Invalid> {
    if text.len() > MAX_DOCUMENT_BYTES {
        let limit = MAX_DOCUMENT_BYTES / 1024 / 1024;
        return Err(Invalid::new(format!(
            "an OpenAPI document has at most {limit} MiB"
        )));
    }
    let document = Document::parse(text.trim_start_matches('\u{feff}'))?;
    if document.openapi.is_none() && document.swagger.is_none() {
        return Err(Invalid::at(
            "",
            0,
            "an OpenAPI document has the field `openapi` or `swagger`",
        ));
    }
    let mut notes = Vec::new();
    let (base_url, path) = server(&document);
    let url = format!("{{base}}{}", path.trim_end_matches('/'));
    UrlTemplate::try_from(url.clone())
        .map_err(|why| Invalid::new(format!("the server's path `{path:.100}`: {why}")))?;
    let draft = Draft {
        name: name.into(),
        title: document
            .info
            .title
            .as_deref()
            .map(|title| line(title, MAX_TITLE_CHARS)),
        base_url,
        mcp: None,
        hosts: vec![Host { name: "api", url }],
        auth: auth(&document, &mut notes),
        tools: tools(&document, &mut notes)?,
        notes,
    };
    draft.write()
}

/// The origin of the first server, unless that is left to the admin, and its path.
fn server(document: &Document) -> (Option<String>, String) {
    let url = match document.servers.first() {
        Some(server) => with_defaults(server),
        None => {
            let scheme = if document.schemes == ["http"] {
                "http"
            } else {
                "https"
            };
            let host = document.host.as_deref().unwrap_or_default();
            let path = document.base_path.as_deref().unwrap_or_default();
            format!("{scheme}://{host}/{}", path.trim_start_matches('/'))
        }
    };
    let url = url.trim();
    let start = url.find("//").map_or(0, |slashes| slashes + 2);
    let (origin, path) = url.split_at(url[start..].find('/').map_or(url.len(), |at| start + at));
    (
        origin.parse::<BaseUrl>().ok().map(String::from),
        path.to_owned(),
    )
}

fn with_defaults(server: &Server) -> String {
    let piece = |piece: &str| {
        let (before, name) = piece.strip_suffix('}')?.split_once('{')?;
        Some(format!(
            "{before}{}",
            server.variables.get(name)?.default.as_ref()?.0
        ))
    };
    let mut url = String::new();
    for text in server.url.split_inclusive('}') {
        // It is too long by now, and many uses of one long value could fill the memory.
        if url.len() > MAX_URL_BYTES {
            break;
        }
        url.push_str(piece(text).as_deref().unwrap_or(text));
    }
    url
}

fn schemes(document: &Document) -> impl Iterator<Item = &(String, Scheme)> {
    let current = document
        .components
        .iter()
        .flat_map(|parts| &parts.security_schemes);
    current
        .chain(&document.security_definitions)
        .flat_map(|schemes| &schemes.0)
}

fn auth(document: &Document, notes: &mut Vec<String>) -> Vec<Auth> {
    let (mut all, mut names) = (Vec::new(), Names::default());
    for (name, scheme) in schemes(document) {
        let methods = methods(scheme);
        if all.len() + methods.len() > MAX_AUTH {
            notes.push(format!(
                "Left out: the security schemes from `{name}` on, as too many."
            ));
            break;
        }
        if methods.is_empty() {
            notes.push(format!(
                "Left out: the security scheme `{name}`, which is not supported."
            ));
        }
        all.extend(methods.into_iter().map(|auth| Auth {
            name: names.unique(name),
            ..auth
        }));
    }
    if all.is_empty() { Auth::usual() } else { all }
}

fn methods(scheme: &Scheme) -> Vec<Auth> {
    let url = |url: &str| {
        let url = if url.starts_with('/') {
            format!("{{base}}{url}")
        } else {
            url.to_owned()
        };
        UrlTemplate::try_from(url.clone()).ok().map(|_| url)
    };
    let code = |authorize: &str, token: &str| {
        Some(Auth {
            authorize_url: Some(url(authorize)?),
            token_url: Some(url(token)?),
            ..Auth::of("authorization_code")
        })
    };
    let client = |token: &str| {
        Some(Auth {
            token_url: Some(url(token)?),
            ..Auth::of("client_credentials")
        })
    };
    let http = scheme.scheme.to_ascii_lowercase();
    let method = match (scheme.r#type.as_str(), http.as_str(), scheme.flow.as_str()) {
        ("http", "bearer", _) => Some(Auth::of("bearer")),
        ("http", "basic", _) | ("basic", ..) => Some(Auth::of("basic")),
        ("apiKey", ..) if scheme.r#in == "header" => Some(Auth {
            header: Some(scheme.name.clone()),
            ..Auth::of("header")
        }),
        ("oauth2", _, "accessCode") => code(&scheme.authorization_url, &scheme.token_url),
        ("oauth2", _, "application") => client(&scheme.token_url),
        _ => None,
    };
    let flows = &scheme.flows;
    let code = flows
        .authorization_code
        .as_ref()
        .and_then(|f| code(&f.authorization_url, &f.token_url));
    let client = flows
        .client_credentials
        .as_ref()
        .and_then(|flow| client(&flow.token_url));
    [method, code, client].into_iter().flatten().collect()
}

fn tools(document: &Document, notes: &mut Vec<String>) -> Result<Vec<Tool>, Invalid> {
    let operations = operations(document, notes)?;
    let is_grouped = operations.len() > MAX_SINGLE_TOOLS;
    let (mut tools, mut names) = (Vec::<Tool>::new(), Names::default());
    let mut groups = HashMap::new();
    let oauth = schemes(document).filter(|(_, scheme)| scheme.r#type == "oauth2");
    let oauth = HashSet::from_iter(oauth.map(|(name, _)| name));
    let usual_scopes = document
        .security
        .as_ref()
        .map(|usual| scopes(usual, &oauth));
    for (route, operation) in operations {
        let last = route
            .trim_end_matches('/')
            .rsplit('/')
            .next()
            .unwrap_or_default();
        let catch_all = ["graphql", "batch", "$batch"].contains(&last.to_lowercase().as_str());
        let mut add = |name: &str, description: &str| {
            tools.push(Tool {
                name: names.unique(name),
                description: line(description, MAX_DESCRIPTION_CHARS),
                scopes: Vec::new(),
                catch_all: catch_all.then_some(true),
                routes: Vec::new(),
            });
            tools.len() - 1
        };
        let index = if is_grouped && !catch_all {
            let first_segment = route.split('/').nth(1).unwrap_or_default();
            let tag = operation.tags.first().map_or(first_segment, String::as_str);
            let reads = ["GET ", "HEAD ", "OPTIONS "]
                .iter()
                .any(|verb| route.starts_with(verb));
            let (suffix, verb) = if reads {
                ("read", "Read")
            } else {
                ("write", "Change")
            };
            let name = format!("{tag}_{suffix}");
            *groups
                .entry(name.clone())
                .or_insert_with(|| add(&name, &format!("{verb}: {tag}")))
        } else {
            let description = operation
                .summary
                .as_ref()
                .or(operation.description.as_ref());
            add(
                operation.operation_id.as_ref().unwrap_or(&route),
                description.unwrap_or(&route),
            )
        };
        let tool = &mut tools[index];
        let own_scopes = operation.security.as_ref().map(|own| scopes(own, &oauth));
        tool.scopes
            .extend(own_scopes.or(usual_scopes.clone()).unwrap_or_default());
        tool.scopes.sort();
        tool.scopes.dedup();
        tool.routes.push(route);
    }
    Ok(tools)
}

/// Each operation on the first server that a request can tell from the others, with its route.
fn operations<'a>(
    document: &'a Document,
    notes: &mut Vec<String>,
) -> Result<Vec<(String, &'a Operation)>, Invalid> {
    let first = document.servers.first();
    let is_first = |server: &Server| first.is_some_and(|first| first.url == server.url);
    let (mut operations, mut seen) = (Vec::new(), HashMap::new());
    for (pattern, item) in &document.paths.0 {
        for (method, operation) in item.operations() {
            let route = format!("{method} {pattern}");
            let servers = [&operation.servers, &item.servers]
                .into_iter()
                .find(|s| !s.is_empty());
            if servers.is_some_and(|servers| !servers.iter().any(is_first)) {
                notes.push(format!("Left out: `{route}`, which is on another server."));
                continue;
            }
            let identity = route
                .parse::<Route>()
                .map_err(Invalid::new)?
                .identities()
                .next();
            if let Some(earlier) = seen.get(&identity) {
                notes.push(format!("`{earlier}` also stands for a later `{route}`."));
                continue;
            }
            seen.insert(identity, route.clone());
            operations.push((route, operation));
        }
    }
    if !(1..=MAX_ROUTES).contains(&operations.len()) {
        let count = operations.len();
        let cause = format!("`paths` has {count} operations, and a connector 1 to {MAX_ROUTES}");
        return Err(Invalid::new(cause));
    }
    Ok(operations)
}

/// Those of the first alternative that uses OAuth. One past the limit is enough to be refused.
fn scopes(security: &Security, oauth: &HashSet<&String>) -> Vec<String> {
    let found = security
        .iter()
        .flatten()
        .find(|(name, _)| oauth.contains(name));
    let scopes = found.into_iter().flat_map(|(_, scopes)| scopes).flatten();
    scopes
        .filter(|scope| is_word(scope))
        .take(MAX_LIST + 1)
        .cloned()
        .collect()
}

fn line(text: &str, limit: usize) -> String {
    let words = text.split(|c: char| c.is_whitespace() || c.is_control());
    let line = words
        .filter(|word| !word.is_empty())
        .collect::<Vec<_>>()
        .join(" ");
    line.chars().take(limit).collect()
}

#[derive(Default)]
struct Names(HashSet<String>);

impl Names {
    fn unique(&mut self, wish: &str) -> String {
        let words = wish
            .split(|c: char| !c.is_ascii_alphanumeric())
            .filter(|w| !w.is_empty());
        let mut stem = words.collect::<Vec<_>>().join("_");
        stem.truncate(MAX_NAME_BYTES - "_3000".len());
        let stem = if stem.is_empty() {
            "unnamed".to_owned()
        } else {
            stem
        };
        let (mut name, mut number) = (stem.clone(), 1);
        while !self.0.insert(name.clone()) {
            number += 1;
            name = format!("{stem}_{number}");
        }
        name
    }
}
