//! E2B's SDKs, as PyPI and npm have them, in programs that know only what `client.env` says.

use std::{
    env,
    path::{Path, PathBuf},
    process::Stdio,
};

use tokio::process::Command;

use crate::{App, Appliance, Finished, binary};

/// Runs programs as one app of one appliance.
#[derive(Debug, Clone, Copy)]
pub struct Sdk<'a>(pub &'a Appliance, pub &'a App);

impl Sdk<'_> {
    /// Runs a file of `tests/sdk`, with `pytest` or `node --test`, and asserts that it passes.
    pub async fn test(self, file: &str, variables: &[(&str, &str)]) {
        let mut command = match file.ends_with(".mjs") {
            true => self.node(&["--test", file]),
            false => self.python(&["-m", "pytest", file]),
        };
        let output = command.envs(variables.iter().copied()).output().await;
        let Finished {
            code,
            stdout,
            stderr,
        } = output.unwrap().into();
        assert_eq!(code, Some(0), "{stdout}{stderr}");
    }

    pub fn python(self, arguments: &[&str]) -> Command {
        let python = binary().with_file_name("../sdks/bin/python");
        assert!(python.exists(), "no SDKs: run `make test-peers`");
        self.command(python, arguments)
    }

    pub fn node(self, arguments: &[&str]) -> Command {
        self.command("node".into(), arguments)
    }

    /// It runs in `tests/sdk`.
    pub fn command(self, program: PathBuf, arguments: &[&str]) -> Command {
        let Self(appliance, app) = self;
        let mut command = Command::new(program);
        command
            .args(arguments)
            .current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("sdk"))
            .env_clear()
            .envs(env::vars().filter(|(name, _)| name == "PATH" || name == "HOME"))
            .env("PYTHONDONTWRITEBYTECODE", "1")
            .envs(appliance.client_env())
            .envs(["BULKHEAD_API_KEY", "E2B_API_KEY"].map(|name| (name, &app.key)))
            .stdin(Stdio::null())
            .kill_on_drop(true);
        command
    }
}
