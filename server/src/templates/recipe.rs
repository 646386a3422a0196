//! What a build is asked to do, and within which limits.

use std::fmt;

use bulkhead_protocol::{Env, SandboxId, UploadId, guest::CommandSpec};
use secrecy::SecretString;
use serde::Deserialize;
use utoipa::ToSchema;

use super::Reference;
use crate::{
    Error, Result,
    guest::{MAX_PATH_BYTES, MAX_USER_BYTES, check_text},
    images,
};

/// It has at most one of `image`, `archive`, `template` and `sandbox`, and by default starts from `base`.
#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewBuild {
    /// `name` or `name:tag`.
    pub name: String,
    /// More tags for the build. With none at all, it gets `default`.
    #[serde(default)]
    pub tags: Vec<String>,
    pub vcpus: Option<u32>,
    pub memory_mib: Option<u32>,
    pub disk_mib: Option<u32>,
    /// For a system-wide template: the name or id of the tenant in which it is built and stored.
    pub tenant: Option<String>,
    /// An image in a registry.
    pub image: Option<String>,
    /// For `image`. They are not stored.
    pub credentials: Option<Credentials>,
    /// An upload of what `docker save` writes, or of an OCI layout.
    pub archive: Option<UploadId>,
    pub template: Option<String>,
    /// Takes its disk: not its memory, volumes, `env`, `user` or connectors.
    pub sandbox: Option<SandboxId>,
    #[serde(default)]
    pub steps: Vec<Step>,
    /// A shell line that runs in the background of every sandbox.
    pub start: Option<String>,
    /// A shell line that succeeds once `start` is ready.
    pub ready: Option<String>,
}

#[derive(Debug, Clone, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = RegistryCredentials)]
pub struct Credentials {
    pub username: String,
    #[schema(value_type = String)]
    pub password: SecretString,
}

#[derive(Clone, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
#[schema(as = BuildStep)]
pub enum Step {
    Run {
        command: String,
        user: Option<String>,
    },
    Copy {
        /// A tar, which may be compressed.
        upload: UploadId,
        /// A file or directory in it. By default, all of it.
        source: Option<String>,
        destination: String,
        /// The files' owner, as `user` or `user:group`.
        user: Option<String>,
        /// In octal.
        mode: Option<String>,
    },
    /// `$NAME` in a value, a path or a user stands for a variable of an earlier step.
    Env {
        env: Env,
    },
    Workdir {
        path: String,
    },
    User {
        user: String,
    },
}

#[derive(Debug)]
pub(super) enum Source {
    Image(images::Reference, Option<images::Credentials>),
    Archive(UploadId),
    Template(Reference),
    Sandbox(SandboxId),
}

pub(super) struct Recipe {
    pub source: Source,
    pub steps: Vec<Step>,
    pub start: Option<String>,
    pub ready: Option<String>,
    /// An image gets the account `user`, a `user` step makes the account that it names, and an
    /// upload holds just what its step's `source` matched.
    pub as_on_e2b: bool,
}

impl NewBuild {
    pub const MAX_STEPS: usize = 1000;

    pub(super) fn recipe(self) -> Result<Recipe> {
        if self.credentials.is_some() && self.image.is_none() {
            return Err(Error::invalid("`credentials` go with `image`").in_field("credentials"));
        }
        let source = match (self.image, self.archive, self.template, self.sandbox) {
            (Some(image), None, None, None) => {
                let image = image.parse().map_err(|it: Error| it.in_field("image"))?;
                let credentials = self.credentials.map(|it| images::Credentials {
                    username: it.username,
                    password: it.password,
                });
                Source::Image(image, credentials)
            }
            (None, Some(upload), None, None) => Source::Archive(upload),
            (None, None, template, None) => {
                let template = Reference::parse(template.as_deref().unwrap_or("base"));
                Source::Template(template.map_err(|it| it.in_field("template"))?)
            }
            (None, None, None, Some(sandbox)) => Source::Sandbox(sandbox),
            _ => {
                let detail = "give only one of `image`, `archive`, `template` and `sandbox`";
                return Err(Error::invalid(detail));
            }
        };
        if self.steps.len() > Self::MAX_STEPS {
            let detail = format!("a build can have at most {} steps", Self::MAX_STEPS);
            return Err(Error::invalid(detail).in_field("steps"));
        }
        for (number, step) in (1..).zip(&self.steps) {
            step.check().map_err(|mut error| {
                error.detail = format!("in step {number}, {}", error.detail).into();
                error.in_field("steps")
            })?;
        }
        for (field, line) in [("start", &self.start), ("ready", &self.ready)] {
            check_text(field, line.as_deref(), CommandSpec::MAX_LINE_BYTES)
                .map_err(|error| error.in_field(field))?;
        }
        Ok(Recipe {
            source,
            steps: self.steps,
            start: self.start,
            ready: self.ready,
            as_on_e2b: false,
        })
    }
}

impl Recipe {
    pub fn uploads(&self) -> Vec<UploadId> {
        let copied = self.steps.iter().filter_map(|step| match step {
            Step::Copy { upload, .. } => Some(*upload),
            _ => None,
        });
        match self.source {
            Source::Archive(upload) => copied.chain([upload]).collect(),
            _ => copied.collect(),
        }
    }
}

impl Step {
    fn check(&self) -> Result<()> {
        match self {
            Self::Run { command, user } => {
                check_text("command", command.as_str(), CommandSpec::MAX_LINE_BYTES)?;
                check_text("user", user.as_deref(), MAX_USER_BYTES)
            }
            Self::Copy {
                source,
                destination,
                user,
                mode,
                ..
            } => {
                check_text("source", source.as_deref(), MAX_PATH_BYTES)?;
                check_text("destination", destination.as_str(), MAX_PATH_BYTES)?;
                check_text("user", user.as_deref(), MAX_USER_BYTES)?;
                parse_mode(mode.as_deref()).map(drop)
            }
            Self::Env { .. } => Ok(()),
            Self::Workdir { path } => check_text("path", path.as_str(), MAX_PATH_BYTES),
            Self::User { user } => check_text("user", user.as_str(), MAX_USER_BYTES),
        }
    }

    /// For the build's log. It leaves out the values of variables.
    pub(super) fn title(&self) -> String {
        match self {
            Self::Run { command, .. } => format!("RUN {command}"),
            Self::Copy {
                source,
                destination,
                ..
            } => format!("COPY {} {destination}", source.as_deref().unwrap_or(".")),
            Self::Env { env } => {
                let names: Vec<_> = env.iter().map(|(name, _)| name).collect();
                format!("ENV {}", names.join(" "))
            }
            Self::Workdir { path } => format!("WORKDIR {path}"),
            Self::User { user } => format!("USER {user}"),
        }
    }
}

pub(super) fn parse_mode(mode: Option<&str>) -> Result<Option<u32>> {
    let parse = |text| u32::from_str_radix(text, 8).ok().filter(|&it| it <= 0o7777);
    let refusal = || Error::invalid("`mode` must be octal, and at most 7777");
    mode.map(|text| parse(text).ok_or_else(refusal)).transpose()
}

/// It is stored in clear, and shown with the build.
impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Image(image, _) => write!(f, "image {image}"),
            Self::Archive(upload) => write!(f, "archive {upload}"),
            Self::Template(template) => write!(f, "template {template}"),
            Self::Sandbox(sandbox) => write!(f, "sandbox {sandbox}"),
        }
    }
}

/// These two leave out the shell lines, which are the tenant's secret.
impl fmt::Debug for NewBuild {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NewBuild").finish_non_exhaustive()
    }
}

impl fmt::Debug for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Step").finish_non_exhaustive()
    }
}
