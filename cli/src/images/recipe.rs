//! A shell script from `packaging/recipes` that fills a directory.

use std::{
    collections::VecDeque,
    fs::{self, File},
    path::Path,
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Command,
};
use tokio_util::sync::CancellationToken;

use crate::host::Program;

const COMMON: &str = include_str!("../../../packaging/recipes/common.sh");
const LINES_IN_ERROR: usize = 15;

#[derive(Debug, Clone, Copy)]
pub struct Recipe<'a> {
    pub name: &'static str,
    /// Completes "Preparing".
    pub title: &'static str,
    pub script: &'static str,
    /// They follow the output directory.
    pub arguments: &'a [&'a str],
    /// Names and contents of files to put beside the script.
    pub files: &'static [(&'static str, &'static str)],
    pub programs: &'static [Program],
}

impl Recipe<'_> {
    /// Changes whenever the recipe does.
    pub fn key(&self) -> String {
        let files: Vec<_> = self.files.iter().flat_map(|&(a, b)| [a, b]).collect();
        let content = [&[COMMON, self.script], self.arguments, &files].concat();
        let content = content.join("\0");
        format!(
            "{}-{:016x}",
            self.name,
            xxhash_rust::xxh3::xxh3_64(content.as_bytes())
        )
    }

    /// Fills `out`. The script inherits `lock`, so holds it even if this process is killed.
    pub async fn run(&self, out: &Path, lock: File, stop: &CancellationToken) -> Result<()> {
        let scripts = tempfile::tempdir()?;
        fs::write(scripts.path().join("common.sh"), COMMON)?;
        fs::write(scripts.path().join("recipe.sh"), self.script)?;
        for (name, content) in self.files {
            fs::write(scripts.path().join(name), content)?;
        }
        let mut child = Command::new("bash")
            .arg(scripts.path().join("recipe.sh"))
            .arg(out)
            .args(self.arguments)
            .stdin(lock)
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .process_group(0)
            .spawn()
            .context("cannot run bash")?;
        let group = Pid::from_raw(child.id().context("bash has no id")?.try_into()?);
        let mut lines =
            BufReader::new(child.stderr.take().context("bash has no output")?).split(b'\n');

        let progress = ProgressBar::new_spinner().with_style(ProgressStyle::with_template(
            "{spinner} {elapsed:>3} {wide_msg}",
        )?);
        progress.enable_steady_tick(Duration::from_millis(200));
        let mut last_lines = VecDeque::new();
        let mut interrupted = false;
        loop {
            tokio::select! {
                line = lines.next_segment() => {
                    // The output ends once every process of the script has gone.
                    let Some(line) = line? else { break };
                    let line = String::from_utf8_lossy(&line).into_owned();
                    progress.set_message(line.clone());
                    last_lines.push_front(line);
                    last_lines.truncate(LINES_IN_ERROR);
                }
                () = stop.cancelled(), if !interrupted => {
                    interrupted = true;
                    killpg(group, Signal::SIGTERM)?;
                }
            }
        }
        progress.finish_and_clear();

        let status = child.wait().await?;
        ensure!(!interrupted, "interrupted");
        if !status.success() {
            let output: Vec<_> = last_lines.into_iter().rev().collect();
            bail!("its recipe ended with {status}:\n{}", output.join("\n"));
        }
        Ok(())
    }
}
