//! Writes a connector file, which an admin may then edit.

use serde::Serialize;

use super::{
    Definition, Invalid,
    file::{VERSION, check_connector_name},
};

#[derive(Debug, Default, Serialize)]
pub struct Draft {
    /// Comments at the top.
    #[serde(skip)]
    pub notes: Vec<String>,
    pub name: String,
    pub title: Option<String>,
    pub base_url: Option<String>,
    pub mcp: Option<bool>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub hosts: Vec<Host>,
    pub auth: Vec<Auth>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tools: Vec<Tool>,
}

#[derive(Debug, Serialize)]
pub struct Host {
    pub name: &'static str,
    pub url: String,
}

#[derive(Debug, Default, Serialize)]
pub struct Auth {
    pub name: String,
    pub kind: &'static str,
    pub authorize_url: Option<String>,
    pub token_url: Option<String>,
    pub header: Option<String>,
}

impl Auth {
    pub fn of(kind: &'static str) -> Self {
        Self {
            kind,
            ..Self::default()
        }
    }

    /// For a service that does not say how it authenticates.
    pub fn usual() -> Vec<Self> {
        let named = |(name, kind): (&str, _)| Self {
            name: name.into(),
            ..Self::of(kind)
        };
        [("token", "bearer"), ("none", "none")].map(named).into()
    }
}

#[derive(Debug, Serialize)]
pub struct Tool {
    pub name: String,
    pub description: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub scopes: Vec<String>,
    pub catch_all: Option<bool>,
    pub routes: Vec<String>,
}

impl Draft {
    /// What this returns, [`Definition::parse`] accepts.
    pub fn write(&self) -> Result<String, Invalid> {
        check_connector_name(&self.name).map_err(Invalid::new)?;
        let comment = |note: &String| format!("# {}\n", note.replace(char::is_control, " "));
        let notes: String = self.notes.iter().map(comment).collect();
        let body = toml::to_string_pretty(self).map_err(Invalid::new)?;
        let text = format!("{notes}version = {VERSION}\n{body}");
        // The place would be one in a text that the admin has not seen.
        Definition::parse(&text).map_err(|invalid| Invalid::new(invalid.cause))?;
        Ok(text)
    }
}
