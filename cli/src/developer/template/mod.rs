//! `bulkhead template`, for the templates that the appliance builds.

mod build;

use std::{path::Path, process::ExitCode};

use anyhow::{Context, Result};
use bulkhead_protocol::BuildId;
use reqwest::Method;
use serde_json::{Value, json};

use super::{
    Client, each,
    output::{self, Column, Format, print},
};

const TEMPLATES: [Column; 5] = [
    ("NAME", "/name"),
    ("KIND", "/kind"),
    ("TAGS", "/tags"),
    ("LAST BUILD", "/last_build/status"),
    ("ID", "/id"),
];
const TAGS: [Column; 6] = [
    ("TAG", "/tag"),
    ("BUILD", "/build"),
    ("VCPUS", "/vcpus"),
    ("MEMORY MIB", "/memory_mib"),
    ("DISK MIB", "/disk_mib"),
    ("CREATED", "/created_at"),
];
const BUILDS: [Column; 5] = [
    ("ID", "/id"),
    ("STATUS", "/status"),
    ("TAGS", "/tags"),
    ("CREATED", "/created_at"),
    ("SOURCE", "/source"),
];

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Build a template from an image, an archive, a sandbox or another template
    Build(Box<build::Build>),
    /// List a template's builds, newest first
    Builds(Named),
    /// Print a build's log, and follow it to the build's end
    Logs {
        name: String,
        /// [default: the last]
        build: Option<BuildId>,
        #[command(flatten)]
        whose: Whose,
    },
    /// List a template's tags
    Tags(Named),
    /// Give a build further tags, or move them to it
    Tag {
        /// The build, by a tag that it has
        #[arg(value_name = "NAME[:TAG]")]
        name: String,
        #[arg(required = true)]
        tags: Vec<String>,
        #[command(flatten)]
        whose: Whose,
    },
    /// Delete built templates, or single tags of them
    Delete {
        #[arg(required = true, value_name = "NAME[:TAG]")]
        names: Vec<String>,
        #[command(flatten)]
        whose: Whose,
    },
}

#[derive(Debug, clap::Args)]
pub struct Named {
    name: String,
    #[command(flatten)]
    whose: Whose,
    #[command(flatten)]
    format: Format,
}

#[derive(Debug, Clone, Copy, clap::Args)]
pub struct Whose {
    /// The system-wide ones, which every tenant can use; needs root in place of an API key
    #[arg(long)]
    pub system: bool,
}

impl Whose {
    fn client(self, data_dir: &Path) -> Result<Client> {
        match self.system {
            true => Client::as_root(data_dir),
            false => Client::from_env(),
        }
    }

    pub async fn list(self, data_dir: &Path, format: Format) -> Result<()> {
        let client = self.client(data_dir)?;
        let mut templates = client.call(Method::GET, &["templates"]).items().await?;
        for template in templates.iter_mut().filter(|_| !format.json) {
            let tags = template["tags"].as_array().into_iter().flatten();
            template["tags"] = tags.map(|tag| tag["tag"].clone()).collect();
        }
        format.list(templates, &TEMPLATES)
    }
}

impl Command {
    pub async fn run(self, data_dir: &Path) -> Result<ExitCode> {
        let whose = match &self {
            Self::Build(build) => build.whose,
            Self::Builds(named) | Self::Tags(named) => named.whose,
            Self::Logs { whose, .. } | Self::Tag { whose, .. } | Self::Delete { whose, .. } => {
                *whose
            }
        };
        let outcome = self.call(&whose.client(data_dir)?).await;
        outcome.or_else(|error| output::reader_left(&error).ok_or(error))
    }

    async fn call(self, client: &Client) -> Result<ExitCode> {
        match self {
            Self::Build(build) => build.run(client).await?,
            Self::Builds(Named { name, format, .. }) => {
                let builds = client.call(Method::GET, &["templates", &name, "builds"]);
                format.list(builds.items().await?, &BUILDS)?;
            }
            Self::Logs { name, build, .. } => {
                let build = match build {
                    Some(build) => json!(build),
                    None => describe(client, &name).await?["last_build"]["id"].take(),
                };
                let build = build.as_str().context("this template has no builds")?;
                build::follow(client, &name, build, print).await?;
            }
            Self::Tags(Named { name, format, .. }) => {
                let tags = describe(client, &name).await?["tags"].take();
                format.list(serde_json::from_value(tags)?, &TAGS)?;
            }
            Self::Tag { name, tags, .. } => {
                let (name, from) = name.split_once(':').unwrap_or((&name, "default"));
                let assign = async |tag: String| {
                    let call =
                        client.call(Method::PUT, &["templates", name, "tags", segment(&tag)?]);
                    let assigned = call.json(&json!({ "from": from })).send().await;
                    assigned
                        .map(drop)
                        .with_context(|| format!("cannot set the tag {tag}"))
                };
                return Ok(each(tags, assign).await);
            }
            Self::Delete { names, .. } => {
                let delete = async |name: String| {
                    let path = match name.split_once(':') {
                        Some((name, tag)) => {
                            vec!["templates", segment(name)?, "tags", segment(tag)?]
                        }
                        None => vec!["templates", segment(&name)?],
                    };
                    let deleted = client.call(Method::DELETE, &path).send().await;
                    deleted
                        .map(drop)
                        .with_context(|| format!("cannot delete {name}"))
                };
                return Ok(each(names, delete).await);
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// A URL would drop these, and so name something else.
fn segment(name: &str) -> Result<&str> {
    let is_name = !matches!(name, "" | "." | "..");
    is_name
        .then_some(name)
        .with_context(|| format!("`{name}` names no template or tag"))
}

async fn describe(client: &Client, name: &str) -> Result<Value> {
    client
        .call(Method::GET, &["templates", segment(name)?])
        .value()
        .await
}
