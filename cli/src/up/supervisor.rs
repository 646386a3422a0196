//! Keeps one role running as a child process.

use std::{
    ffi::{OsStr, OsString},
    fmt, fs,
    path::PathBuf,
    process::Stdio,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use clap::ValueEnum;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, ChildStderr, Command},
    sync::{mpsc, watch},
    task::JoinHandle,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{
    config::ConfigFile, data_dir::DataDir, images::GuestOptions, logging::Logging, roles::postgres,
};

const FIRST_DELAY: Duration = Duration::from_millis(100);
const LONGEST_DELAY: Duration = Duration::from_secs(5);
const STOP_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Postgres,
    Server,
    Node,
}

impl Role {
    fn subcommand(self) -> &'static [&'static str] {
        match self {
            Self::Postgres => &["postgres"],
            Self::Server => &["server"],
            Self::Node => &["node", "run"],
        }
    }

    fn stop_signal(self) -> Signal {
        match self {
            Self::Postgres => postgres::STOP_SIGNAL,
            Self::Server | Self::Node => Signal::SIGTERM,
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.subcommand()[0])
    }
}

/// Those of the supervisor's own options that it passes on to a role.
pub struct Options(Vec<OsString>);

impl Options {
    pub fn of(logging: Logging) -> Self {
        Self(Vec::new()).add("--log-format", logging.format.and_then(value_name))
    }

    pub fn config(self, config: &ConfigFile) -> Self {
        self.add("--config", config.path.as_ref())
    }

    pub fn guests(self, guests: &GuestOptions) -> Self {
        self.add("--vmm", value_name(guests.vmm))
            .add("--firecracker-dir", guests.firecracker_dir.as_ref())
            .add("--cache-dir", Some(&guests.cache.dir))
    }

    pub fn with(self, name: &str, value: impl fmt::Display) -> Self {
        self.add(name, Some(value.to_string()))
    }

    fn add(mut self, name: &str, value: Option<impl AsRef<OsStr>>) -> Self {
        let option = value.map(|value| [name.as_ref(), value.as_ref()].join(OsStr::new("=")));
        self.0.extend(option);
        self
    }
}

fn value_name(value: impl ValueEnum) -> Option<String> {
    Some(value.to_possible_value()?.get_name().into())
}

/// A role that is restarted whenever it ends, until it is stopped.
pub struct Supervised {
    pid: watch::Receiver<Option<u32>>,
    stop: CancellationToken,
    task: JoinHandle<()>,
}

impl Supervised {
    /// Each time that the role ends by itself, `failures` hears why, if it has room.
    pub fn start(
        role: Role,
        dir: &DataDir,
        Options(arguments): Options,
        failures: mpsc::Sender<anyhow::Error>,
    ) -> Self {
        // Not the binary's path: a restart must run this version, even if that file was replaced.
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("bulkhead")
            .args(role.subcommand())
            .arg("--data-dir")
            .arg(dir.path())
            .args(["--supervisor", &std::process::id().to_string()])
            .args(arguments)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            // Out of the reach of the terminal's Ctrl-C, so that the roles stop in order.
            .process_group(0);
        if role == Role::Postgres {
            command.stderr(Stdio::piped());
        }

        let (pid_sender, pid) = watch::channel(None);
        let stop = CancellationToken::new();
        let keeper = Keeper {
            role,
            command,
            pid_file: dir.run().join(format!("{role}.pid")),
            pid: pid_sender,
            stop: stop.clone(),
        };
        Self {
            pid,
            stop,
            task: tokio::spawn(keeper.run(failures)),
        }
    }

    pub fn pid(&self) -> Option<u32> {
        *self.pid.borrow()
    }

    pub async fn stop(self) {
        self.stop.cancel();
        let _ = self.task.await;
    }
}

struct Keeper {
    role: Role,
    command: Command,
    pid_file: PathBuf,
    pid: watch::Sender<Option<u32>>,
    stop: CancellationToken,
}

impl Keeper {
    async fn run(mut self, failures: mpsc::Sender<anyhow::Error>) {
        let mut delay = Duration::ZERO;
        while self.stop.run_until_cancelled(sleep(delay)).await.is_some() {
            let started = Instant::now();
            let outcome = self.run_once().await;
            self.pid.send_replace(None);
            let _ = fs::remove_file(&self.pid_file);
            if let Err(error) = outcome {
                tracing::error!(role = %self.role, "{error:#}");
                let _ = failures.try_send(error);
            }
            delay = next_delay(delay, started.elapsed());
        }
    }

    /// Succeeds if the process ran until it was told to stop.
    async fn run_once(&mut self) -> Result<()> {
        let role = self.role;
        let mut child = self
            .command
            .spawn()
            .with_context(|| format!("cannot start the {role} process"))?;
        let pid = child.id().context("the process has no id")?;
        self.pid.send_replace(Some(pid));
        if let Err(error) = fs::write(&self.pid_file, format!("{pid}\n")) {
            tracing::warn!(%role, %error, "cannot write the pid file");
        }
        if let Some(stderr) = child.stderr.take() {
            tokio::spawn(relay(role, stderr));
        }
        match self.stop.run_until_cancelled(child.wait()).await {
            Some(status) => Err(anyhow!("the {role} process ended with {}", status?)),
            None => self.end(child, Pid::from_raw(pid.try_into()?)).await,
        }
    }

    async fn end(&self, mut child: Child, pid: Pid) -> Result<()> {
        kill(pid, self.role.stop_signal())?;
        if timeout(STOP_TIMEOUT, child.wait()).await.is_err() {
            tracing::warn!(role = %self.role, "killing a process that does not stop");
            child.kill().await?;
        }
        Ok(())
    }
}

/// Backs off from a process that keeps failing at once.
fn next_delay(previous: Duration, ran_for: Duration) -> Duration {
    if ran_for > LONGEST_DELAY {
        FIRST_DELAY
    } else {
        (previous * 2).clamp(FIRST_DELAY, LONGEST_DELAY)
    }
}

/// Puts another program's messages into the log's format.
async fn relay(role: Role, stderr: ChildStderr) {
    let mut lines = BufReader::new(stderr).split(b'\n');
    while let Ok(Some(line)) = lines.next_segment().await {
        tracing::warn!(%role, "{}", String::from_utf8_lossy(&line));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn restarts_slow_down_until_one_lasts() {
        let mut delay = Duration::ZERO;
        let delays = [(); 8].map(|()| {
            delay = next_delay(delay, Duration::ZERO);
            delay.as_millis()
        });
        assert_eq!(delays, [100, 200, 400, 800, 1600, 3200, 5000, 5000]);
        assert_eq!(next_delay(delay, Duration::from_secs(60)), FIRST_DELAY);
    }
}
