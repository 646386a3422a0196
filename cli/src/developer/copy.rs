//! `bulkhead sandbox cp`. Either way, the destination changes only once the last byte has come.

use std::{
    convert::Infallible,
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    str::FromStr,
};

use anyhow::{Context, Result, bail, ensure};
use bulkhead_protocol::SandboxId;
use reqwest::{Method, Response};
use tokio::{
    fs::File,
    io::{AsyncWrite, AsyncWriteExt},
};

use super::{
    Client,
    client::{Call, Problem},
};
use crate::signals::stop_token;

const USE_TAR: &str = "is a directory: pipe `tar` through `bulkhead sandbox exec` to copy one";

#[derive(Debug, clap::Args)]
pub struct Copy {
    /// A local file, SANDBOX:PATH, or - for standard input
    source: Place,
    /// A local file or directory, SANDBOX:PATH, or - for standard output
    destination: Place,
    /// Act as this user in the sandbox [default: user]
    #[arg(short, long)]
    user: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum Place {
    /// `None` is standard input or output.
    Local(Option<PathBuf>),
    Sandbox(SandboxId, String),
}

impl FromStr for Place {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        let remote = text.split_once(':').and_then(|(id, path)| {
            Some(Self::Sandbox(
                id.parse().ok()?,
                if path.is_empty() { "." } else { path }.into(),
            ))
        });
        Ok(remote.unwrap_or_else(|| Self::Local((text != "-").then(|| text.into()))))
    }
}

impl Copy {
    pub async fn run(self, client: &Client) -> Result<()> {
        let remote = |sandbox, path| Remote {
            client,
            sandbox,
            path,
            user: self.user,
        };
        let copy = async {
            match (self.source, self.destination) {
                (Place::Local(from), Place::Sandbox(id, to)) => remote(id, to).upload(from).await,
                (Place::Sandbox(id, from), Place::Local(to)) => remote(id, from).download(to).await,
                _ => bail!("exactly one of the two paths must be SANDBOX:PATH"),
            }
        };
        // Dropping the copy removes its temporary file, which dying of a signal would not.
        stop_token()?
            .run_until_cancelled(copy)
            .await
            .context("the copy was interrupted")?
    }
}

/// A path in a sandbox.
struct Remote<'a> {
    client: &'a Client,
    sandbox: SandboxId,
    path: String,
    user: Option<String>,
}

impl Remote<'_> {
    fn call(&self, method: Method, route: &str) -> Call {
        let call = self.client.sandbox(method, self.sandbox, route);
        call.query("path", &self.path).query("user", &self.user)
    }

    async fn is_directory(&self) -> Result<bool> {
        match self.call(Method::GET, "files/stat").value().await {
            Err(error) if Problem::is(&error, "file_not_found") => Ok(self.path.ends_with('/')),
            entry => Ok(entry?["kind"] == "directory"),
        }
    }

    async fn upload(mut self, source: Option<PathBuf>) -> Result<()> {
        let Some(source) = source else {
            return self
                .call(Method::PUT, "files")
                .stdin()
                .send()
                .await
                .map(drop);
        };
        let shown = source.display();
        let file = File::open(&source)
            .await
            .with_context(|| format!("cannot read {shown}"))?;
        let metadata = file.metadata().await?;
        ensure!(!metadata.is_dir(), "{shown} {USE_TAR}");
        if self.is_directory().await? {
            let name = source.file_name().unwrap_or_default().display();
            self.path = format!("{}/{name}", self.path);
        }
        let mode = metadata
            .is_file()
            .then(|| format!("{:o}", metadata.permissions().mode() & 0o777));
        self.call(Method::PUT, "files")
            .query("mode", mode)
            .file(file, metadata.len())
            .send()
            .await
            .map(drop)
    }

    async fn download(self, destination: Option<PathBuf>) -> Result<()> {
        ensure!(!self.is_directory().await?, "{} {USE_TAR}", self.path);
        let response = self.call(Method::GET, "files").send().await?;
        let Some(mut destination) = destination else {
            return receive(response, tokio::io::stdout()).await;
        };
        if destination.is_dir() {
            // The name comes from our own argument, never from the guest.
            destination.push(Path::new(&self.path).file_name().unwrap_or_default());
        }
        let saved = save(response, &destination).await;
        saved.with_context(|| format!("cannot write {}", destination.display()))
    }
}

async fn save(response: Response, path: &Path) -> Result<()> {
    let existing = fs::metadata(path).ok();
    if existing
        .as_ref()
        .is_some_and(|metadata| !metadata.is_file())
    {
        // A device or a pipe must not be replaced.
        return receive(response, File::create(path).await?).await;
    }
    let target = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let partial = tempfile::Builder::new()
        .prefix(".bulkhead-cp-")
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(target.parent().unwrap_or(&target))?;
    if let Some(existing) = existing {
        partial.as_file().set_permissions(existing.permissions())?;
    }
    receive(response, File::from_std(partial.as_file().try_clone()?)).await?;
    partial.persist(target).map_err(|failure| failure.error)?;
    Ok(())
}

async fn receive(mut response: Response, mut sink: impl AsyncWrite + Unpin) -> Result<()> {
    while let Some(chunk) = response.chunk().await.context("the download broke off")? {
        sink.write_all(&chunk).await?;
    }
    Ok(sink.flush().await?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_sandbox_id_makes_a_path_remote() {
        let id = SandboxId::random();
        let place = |text: &str| text.parse::<Place>().unwrap();
        assert_eq!(
            place(&format!("{id}:a:b")),
            Place::Sandbox(id, "a:b".into())
        );
        assert_eq!(place(&format!("{id}:")), Place::Sandbox(id, ".".into()));
        assert_eq!(place("notes:1"), Place::Local(Some("notes:1".into())));
        assert_eq!(place("-"), Place::Local(None));
    }
}
