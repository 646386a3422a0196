//! Reads a connector's TOML file.

mod auth;

use std::{collections::HashMap, fmt::Display};

use serde::Deserialize;
use toml::Spanned;

use self::auth::AuthTable;
use super::{BaseUrl, Definition, Host, Invalid, Tool, UrlTemplate, mcp, request, route::Route};

pub const VERSION: i64 = 1;
pub const MAX_FILE_BYTES: usize = 512 * 1024;
pub const MAX_TOOLS: usize = 500;
pub const MAX_ROUTES: usize = 3000;
pub const MAX_NAME_BYTES: usize = 64;
pub const MAX_TITLE_CHARS: usize = 100;
pub const MAX_DESCRIPTION_CHARS: usize = 500;
const MAX_HOSTS: usize = 8;
pub const MAX_AUTH: usize = 8;
pub const MAX_LIST: usize = 64;

type Text = Spanned<String>;

#[derive(Deserialize)]
struct Versioned {
    version: Option<Spanned<i64>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(rename = "version")]
    _version: i64,
    name: Text,
    title: Option<Text>,
    description: Option<Text>,
    base_url: Option<BaseUrl>,
    login_url: Option<BaseUrl>,
    #[serde(default)]
    mcp: bool,
    #[serde(default)]
    forbid: Vec<Text>,
    #[serde(default)]
    hosts: Vec<HostTable>,
    auth: Spanned<Vec<AuthTable>>,
    #[serde(default)]
    tools: Vec<ToolTable>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct HostTable {
    name: Text,
    url: UrlTemplate,
    self_hosted_url: Option<UrlTemplate>,
    token_user: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ToolTable {
    name: Text,
    description: Option<Text>,
    host: Option<Text>,
    #[serde(default)]
    scopes: Vec<Text>,
    #[serde(default)]
    catch_all: bool,
    #[serde(default)]
    streams: bool,
    routes: Vec<Text>,
}

impl Definition {
    pub fn parse(text: &str) -> Result<Self, Invalid> {
        if text.len() > MAX_FILE_BYTES {
            let limit = MAX_FILE_BYTES / 1024;
            return Err(Invalid::new(format!(
                "a connector file has at most {limit} KiB"
            )));
        }
        let reader = Reader(text.trim_start_matches('\u{feff}'));
        // A later version's fields would only be called unknown.
        match reader.deserialize::<Versioned>()?.version {
            Some(version) if *version.get_ref() == VERSION => {
                reader.definition(reader.deserialize()?)
            }
            Some(version) => Err(reader.at(&version, format!("only version {VERSION} is known"))),
            None => Err(Invalid::at(
                "",
                0,
                format!("start with `version = {VERSION}`"),
            )),
        }
    }
}

/// Holds the file's text, to turn offsets into lines.
struct Reader<'a>(&'a str);

impl Reader<'_> {
    fn deserialize<T: serde::de::DeserializeOwned>(&self) -> Result<T, Invalid> {
        toml::from_str(self.0).map_err(|error| {
            let offset = error.span().unwrap_or_default().start;
            Invalid::at(self.0, offset, error.message().trim())
        })
    }

    fn at<T>(&self, value: &Spanned<T>, cause: impl Display) -> Invalid {
        Invalid::at(self.0, value.span().start, cause)
    }

    fn definition(&self, file: File) -> Result<Definition, Invalid> {
        let name = file.name.get_ref();
        check_connector_name(name).map_err(|cause| self.at(&file.name, cause))?;
        self.names(file.hosts.iter().map(|host| &host.name), "hosts", MAX_HOSTS)?;
        self.names(
            file.auth.get_ref().iter().map(|auth| &auth.name),
            "auth",
            MAX_AUTH,
        )?;
        self.names(file.tools.iter().map(|tool| &tool.name), "tools", MAX_TOOLS)?;
        if file.auth.get_ref().is_empty() {
            return Err(self.at(&file.auth, "add an `[[auth]]`, if only of the kind `none`"));
        }
        let tools = match (file.mcp, file.tools.first(), file.hosts.get(1)) {
            (true, Some(tool), _) => Err(self.at(&tool.name, "an MCP server lists its own tools")),
            (true, _, Some(host)) => Err(self.at(&host.name, "an MCP server has one host")),
            (true, None, None) => Ok(mcp::tools()),
            (false, None, _) => Err(self.at(&file.name, "add `[[tools]]`, or set `mcp = true`")),
            (false, Some(_), _) => self.tools(&file),
        }?;
        let title = self.prose(file.title.as_ref(), MAX_TITLE_CHARS)?;
        let forbidden = self.words(&file.forbid)?;
        let auth = file
            .auth
            .into_inner()
            .into_iter()
            .map(|auth| self.auth(auth));
        Ok(Definition {
            name: name.clone(),
            title: if title.is_empty() {
                name.clone()
            } else {
                title
            },
            description: self.prose(file.description.as_ref(), MAX_DESCRIPTION_CHARS)?,
            base_url: file.base_url,
            login_url: file.login_url,
            auth: auth.collect::<Result<_, _>>()?,
            tools,
            is_mcp: file.mcp,
            hosts: self.hosts(file.hosts)?,
            forbidden: forbidden.iter().map(|name| request::key(name)).collect(),
        })
    }

    fn hosts(&self, tables: Vec<HostTable>) -> Result<Vec<Host>, Invalid> {
        let mut hosts: Vec<Host> = Vec::new();
        for table in tables {
            if hosts.iter().any(|host| host.url == table.url) {
                return Err(self.at(&table.name, "another host has the same `url`"));
            }
            hosts.push(Host {
                url: table.url,
                self_hosted_url: table.self_hosted_url,
                token_user: table.token_user,
            });
        }
        if hosts.is_empty() {
            hosts.push(Host {
                url: UrlTemplate::Base(String::new()),
                self_hosted_url: None,
                token_user: None,
            });
        }
        Ok(hosts)
    }

    fn tools(&self, file: &File) -> Result<Vec<Tool>, Invalid> {
        let mut owners = HashMap::new();
        let mut count = 0;
        let mut tool = |table: &ToolTable| {
            let name = table.name.get_ref();
            let host = table.host.as_ref().map_or(Ok(0), |wanted| {
                let found = file.hosts.iter().position(|host| host.name == *wanted);
                found.ok_or_else(|| self.at(wanted, "none of `[[hosts]]` has this name"))
            })?;
            if table.routes.is_empty() {
                return Err(self.at(&table.name, "a tool needs a route"));
            }
            let mut routes = Vec::new();
            for text in &table.routes {
                count += 1;
                if count > MAX_ROUTES {
                    return Err(self.at(text, format!("a file has at most {MAX_ROUTES} routes")));
                }
                let route: Route = text.get_ref().parse().map_err(|why| self.at(text, why))?;
                for identity in route.identities() {
                    let owner = owners.entry((host, identity)).or_insert(name.clone());
                    if owner != name {
                        return Err(self.at(text, format!("the tool `{owner}` has this route")));
                    }
                }
                routes.push(route);
            }
            Ok(Tool {
                name: name.clone(),
                description: self.prose(table.description.as_ref(), MAX_DESCRIPTION_CHARS)?,
                scopes: self.words(&table.scopes)?,
                catch_all: table.catch_all,
                streams: table.streams,
                host,
                routes,
            })
        };
        file.tools.iter().map(&mut tool).collect()
    }

    fn names<'t>(
        &self,
        names: impl Iterator<Item = &'t Text>,
        array: &str,
        limit: usize,
    ) -> Result<(), Invalid> {
        let mut seen = Vec::new();
        for text in names {
            let name = text.get_ref();
            let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
            let cause = if seen.len() == limit {
                format!("a file has at most {limit} `[[{array}]]`")
            } else if seen.contains(&name) {
                format!("another of `[[{array}]]` has this name")
            } else if name.len() > MAX_NAME_BYTES
                || !name.starts_with(|c: char| c.is_ascii_alphanumeric())
                || !name.chars().all(is_allowed)
            {
                format!(
                    "a name starts with a letter or digit, goes on with those, `_`, `-` or `.`, \
                     and has at most {MAX_NAME_BYTES}"
                )
            } else {
                seen.push(name);
                continue;
            };
            return Err(self.at(text, cause));
        }
        Ok(())
    }

    fn words(&self, words: &[Text]) -> Result<Vec<String>, Invalid> {
        if let Some(extra) = words.get(MAX_LIST) {
            return Err(self.at(extra, format!("this list has at most {MAX_LIST} entries")));
        }
        let word = |text: &Text| {
            let word = text.get_ref();
            let cause = "an entry of this list is one word, in ASCII";
            is_word(word)
                .then(|| word.clone())
                .ok_or_else(|| self.at(text, cause))
        };
        words.iter().map(word).collect()
    }

    /// On one line.
    fn prose(&self, text: Option<&Text>, limit: usize) -> Result<String, Invalid> {
        let Some(text) = text else {
            return Ok(String::new());
        };
        let line = text
            .get_ref()
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ");
        if line.chars().count() > limit || line.contains(char::is_control) {
            let cause = format!("this has at most {limit} characters, and no control character");
            return Err(self.at(text, cause));
        }
        Ok(line)
    }
}

pub fn is_word(text: &str) -> bool {
    (1..=256).contains(&text.len()) && text.chars().all(|c| c.is_ascii_graphic())
}

pub fn check_connector_name(name: &str) -> Result<(), String> {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    let is_valid = (1..=MAX_NAME_BYTES).contains(&name.len())
        && !name.starts_with('-')
        && name.chars().all(is_allowed);
    is_valid.then_some(()).ok_or_else(|| {
        format!("a connector's name is up to {MAX_NAME_BYTES} small letters, digits and hyphens")
    })
}
