//! What a connector is, as data, and which of its tools a request uses. Nothing here does I/O.
//!
//! ```text
//! OpenAPI ─import─► TOML ─parse─► Definition ─at(Addresses)─► Service ─classify(Call)─► Intent
//! ```
//!
//! The TOML text is what is stored. `docs/connector-files.md` describes it.

mod address;
mod auth;
mod body;
mod draft;
mod file;
mod invalid;
pub mod journal;
mod mcp;
mod openapi;
pub mod permit;
mod request;
mod route;
mod service;
#[cfg(test)]
mod tests;

use std::sync::LazyLock;

use self::route::Route;
pub use self::{
    address::{Addresses, BaseUrl, UrlTemplate},
    auth::{Auth, ClientAuth, Method, OAuth},
    file::{MAX_FILE_BYTES, check_connector_name},
    invalid::Invalid,
    mcp::{is_mcp_tool_name, mcp_file},
    openapi::{MAX_DOCUMENT_BYTES, import},
    request::Refusal,
    service::{Intent, Match, Service},
};

#[derive(Debug, Clone)]
pub struct Definition {
    /// Lower-case letters, digits and hyphens.
    pub name: String,
    pub title: String,
    pub description: String,
    /// What `{base}` and `{login}` stand for until an admin says otherwise.
    pub base_url: Option<BaseUrl>,
    pub login_url: Option<BaseUrl>,
    /// At least one. An admin picks one of them.
    pub auth: Vec<Auth>,
    /// For an MCP server only `mcp:resources` and `mcp:prompts`: the server lists the rest.
    pub tools: Vec<Tool>,
    pub is_mcp: bool,
    hosts: Vec<Host>,
    /// Further headers and parameters that no request may have, as [`request::key`] spells them.
    forbidden: Vec<String>,
}

#[derive(Debug, Clone)]
pub struct Host {
    url: UrlTemplate,
    /// Takes the place of `url` under another base URL than the file's.
    self_hosted_url: Option<UrlTemplate>,
    /// Git wants a token as the password of this user.
    token_user: Option<String>,
}

#[derive(Debug, Clone, Default)]
pub struct Tool {
    pub name: String,
    pub description: String,
    pub scopes: Vec<String>,
    /// It can do whatever the credential can, as GraphQL and batch endpoints do.
    pub catch_all: bool,
    /// Its bodies pass unread.
    streams: bool,
    /// An index into [`Definition::hosts`].
    host: usize,
    routes: Vec<Route>,
}

impl Tool {
    /// Such as `GET /repos/{owner}/{repo}`.
    pub fn routes(&self) -> impl Iterator<Item = &str> {
        self.routes.iter().map(Route::as_str)
    }
}

impl Definition {
    pub fn tool(&self, name: &str) -> Option<&Tool> {
        self.tools.iter().find(|tool| tool.name == name)
    }

    /// The tools that share a host with `tool`, and so get the credential in the same form.
    pub fn tools_beside(&self, tool: &Tool) -> impl Iterator<Item = &Tool> {
        self.tools.iter().filter(|other| other.host == tool.host)
    }

    pub fn auth(&self, name: &str) -> Option<&Auth> {
        self.auth.iter().find(|auth| auth.name == name)
    }
}

#[derive(Debug)]
pub struct BuiltIn {
    pub text: &'static str,
    pub definition: Definition,
}

const BUILT_IN: [&str; 7] = [
    include_str!("../built-in/gitea.toml"),
    include_str!("../built-in/github.toml"),
    include_str!("../built-in/gitlab.toml"),
    include_str!("../built-in/google-drive.toml"),
    include_str!("../built-in/jira.toml"),
    include_str!("../built-in/microsoft-graph.toml"),
    include_str!("../built-in/openai.toml"),
];

/// In the order of their names.
pub fn built_in() -> &'static [BuiltIn] {
    static PARSED: LazyLock<Vec<BuiltIn>> = LazyLock::new(|| {
        let parse = |text| {
            let definition = Definition::parse(text).ok()?;
            Some(BuiltIn { text, definition })
        };
        // A test sees to it that none is left out.
        BUILT_IN.into_iter().filter_map(parse).collect()
    });
    &PARSED
}
