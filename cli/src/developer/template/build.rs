//! `bulkhead template build`.

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use bulkhead_protocol::SandboxId;
use reqwest::Method;
use serde_json::{Value, json};
use tokio::fs::File;

use super::Whose;
use crate::{
    developer::{
        Client, given,
        output::{Format, cell, printable},
        variable,
    },
    signals::stop_token,
};

const MAX_PASSWORD_BYTES: u64 = 64 << 10;

#[derive(Debug, clap::Args)]
pub struct Build {
    /// What sandboxes will ask for
    #[arg(value_name = "NAME[:TAG]")]
    name: String,
    #[command(flatten)]
    source: Source,
    /// Log in to the image's registry
    #[arg(long, value_name = "NAME", requires_all = ["image", "password_stdin"])]
    username: Option<String>,
    /// Read the registry's password or token from standard input
    #[arg(long, requires = "username")]
    password_stdin: bool,
    /// Set a variable for the build and for sandboxes; NAME alone takes your own value
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = build_variable)]
    env: Vec<(String, String)>,
    /// Where the build's and the sandboxes' commands run
    #[arg(long, value_name = "DIR")]
    workdir: Option<String>,
    /// Run a shell line as root, as a step of the build
    #[arg(long, value_name = "LINE")]
    run: Vec<String>,
    /// Whom the sandboxes' commands run as
    #[arg(short, long)]
    user: Option<String>,
    /// A shell line that is running in every new sandbox
    #[arg(long, value_name = "LINE")]
    start: Option<String>,
    /// A shell line that succeeds once --start is ready
    #[arg(long, value_name = "LINE")]
    ready: Option<String>,
    /// A further tag
    #[arg(short, long = "tag", value_name = "TAG")]
    tags: Vec<String>,
    /// The number of virtual CPUs of its sandboxes
    #[arg(long, value_name = "N")]
    vcpus: Option<u32>,
    /// The size of their memory
    #[arg(long, value_name = "MIB")]
    memory_mib: Option<u32>,
    /// The size of their disk
    #[arg(long, value_name = "MIB")]
    disk_mib: Option<u32>,
    #[command(flatten)]
    pub(super) whose: Whose,
    /// With --system: the tenant under whose network rules, key and quotas the build runs
    #[arg(
        long,
        value_name = "NAME",
        requires = "system",
        required_if_eq("system", "true")
    )]
    tenant: Option<String>,
    /// Return once the build has begun
    #[arg(long)]
    detach: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(Debug, clap::Args)]
#[group(multiple = false)]
struct Source {
    /// Start from an image in a registry, such as ubuntu:24.04
    #[arg(long)]
    image: Option<String>,
    /// Start from a `docker save` or OCI archive, or - for standard input
    #[arg(long, value_name = "FILE")]
    archive: Option<PathBuf>,
    /// Start from the files of a sandbox
    #[arg(long, value_name = "ID")]
    sandbox: Option<SandboxId>,
    /// Start from another template [default: base]
    #[arg(long, value_name = "NAME[:TAG]")]
    template: Option<String>,
}

impl Build {
    pub async fn run(self, client: &Client) -> Result<()> {
        let archive = match &self.source.archive {
            Some(path) => self.upload(client, path).await?,
            None => Value::Null,
        };
        let new = given(json!({
            "name": self.name, "tags": self.tags, "tenant": self.tenant,
            "image": self.source.image, "credentials": self.credentials()?, "archive": archive,
            "sandbox": self.source.sandbox, "template": self.source.template,
            "steps": self.steps(), "start": self.start, "ready": self.ready,
            "vcpus": self.vcpus, "memory_mib": self.memory_mib, "disk_mib": self.disk_mib,
        }));
        let stop = stop_token()?;
        let begun = client
            .call(Method::POST, &["templates"])
            .json(&new)
            .value()
            .await?;
        if self.detach {
            return self.format.field(&begun, "id");
        }
        let (template, build) = (cell(&begun["template_id"]), cell(&begun["id"]));
        let tell = |line: &str| Ok(writeln!(io::stderr(), "{line}")?);
        let Some(ended) = stop
            .run_until_cancelled(follow(client, &template, &build, tell))
            .await
        else {
            let path = ["templates", &template, "builds", &build, "cancel"];
            client
                .call(Method::POST, &path)
                .send()
                .await
                .context("cannot cancel the build")?;
            bail!("the build was cancelled");
        };
        let ended = ended.with_context(|| {
            format!("the build may still run; follow it with `bulkhead template logs {template} {build}`")
        })?;
        if ended["status"] != "ready" {
            let [step, message] = ["step", "message"].map(|field| cell(&ended["failure"][field]));
            bail!("the build failed at step {step}: {message}");
        }
        self.format.field(&ended, "id")
    }

    fn steps(&self) -> Vec<Value> {
        let env = self
            .env
            .iter()
            .map(|(name, value)| json!({ "type": "env", "env": { name: value } }));
        let workdir = self
            .workdir
            .iter()
            .map(|path| json!({ "type": "workdir", "path": path }));
        let run = self
            .run
            .iter()
            .map(|line| json!({ "type": "run", "command": line, "user": "root" }));
        let user = self
            .user
            .iter()
            .map(|user| json!({ "type": "user", "user": user }));
        env.chain(workdir).chain(run).chain(user).collect()
    }

    fn credentials(&self) -> Result<Value> {
        let Some(username) = &self.username else {
            return Ok(Value::Null);
        };
        let password = io::read_to_string(io::Read::take(io::stdin(), MAX_PASSWORD_BYTES + 1));
        let password = password.context("cannot read the password from standard input")?;
        ensure!(
            password.len() as u64 <= MAX_PASSWORD_BYTES,
            "the password is too long"
        );
        // A space may end a password, but not a blank line.
        let password = password.trim_start_matches('\u{feff}');
        let (text, blanks) = password.split_at(password.trim_end().len());
        let password = &password[..text.len() + blanks.find(['\r', '\n']).unwrap_or(blanks.len())];
        ensure!(!password.is_empty(), "standard input has no password");
        Ok(json!({ "username": username, "password": password }))
    }

    /// Returns the upload's id.
    async fn upload(&self, client: &Client, path: &Path) -> Result<Value> {
        let call = client.call(Method::POST, &["templates", "uploads"]);
        let call = call.query("tenant", &self.tenant);
        if path == Path::new("-") {
            return Ok(call.stdin().value().await?["id"].take());
        }
        let shown = path.display();
        let file = File::open(path)
            .await
            .with_context(|| format!("cannot read {shown}"))?;
        let metadata = file.metadata().await?;
        ensure!(
            !metadata.is_dir(),
            "{shown} is a directory: pipe `tar -C {shown} -c .` to `--archive -`"
        );
        Ok(call.file(file, metadata.len()).value().await?["id"].take())
    }
}

/// A value that comes from the caller's environment names no variable of the build's.
fn build_variable(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = variable(text)?;
    match text.contains('=') {
        true => Ok((name, value)),
        false => Ok((name, value.replace('$', r"\$"))),
    }
}

/// Tells each line of the log, and returns the build as it ended.
pub async fn follow(
    client: &Client,
    template: &str,
    build: &str,
    tell: impl Fn(&str) -> Result<()>,
) -> Result<Value> {
    let path = ["templates", template, "builds", build, "logs"];
    let mut events = client.call(Method::GET, &path).events().await?;
    loop {
        let event = events.next().await?;
        if event.name == "end" {
            return Ok(event.data);
        }
        let step = cell(&event.data["step"]);
        for line in event.data["text"].as_str().unwrap_or_default().lines() {
            tell(&format!(
                "[{step}] {}",
                printable(&line.replace('\t', "    "))
            ))?;
        }
    }
}
