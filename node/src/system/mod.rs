//! Processes, cgroups and waiting: what the rest of the node builds on.

pub mod cgroup;
pub mod files;
pub mod process;
pub mod qmp;
pub mod turns;

use std::{
    io::Write,
    path::Path,
    process::{Command, Stdio},
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tokio::time::{Instant, sleep};

use crate::{
    error::{Context, Error, Result},
    host,
};

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

/// The node's mutexes guard plain maps, which a panic cannot leave half-changed.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs file work off the async threads: a write to a container can stall for seconds.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .to("finish blocking work")?
}

/// Tries until `attempt` succeeds, and gives its last error once `patience` has run out.
pub async fn retry<T>(patience: Duration, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let started = Instant::now();
    loop {
        match attempt() {
            Err(_) if started.elapsed() < patience => sleep(poll_interval(started)).await,
            result => return result,
        }
    }
}

/// Notices a quick event quickly, without spinning on a slow one.
pub fn poll_interval(waiting_since: Instant) -> Duration {
    (waiting_since.elapsed() / 50).clamp(Duration::from_millis(1), Duration::from_millis(100))
}

/// [`run_at`], for a program on `PATH`.
pub fn run(
    program: &'static str,
    input: &[u8],
    configure: impl FnOnce(&mut Command) -> &mut Command,
) -> Result<String> {
    run_at(&host::require_program(program)?, input, configure)
}

/// Runs a program to its end and returns what it printed. Blocks.
pub fn run_at(
    path: &Path,
    input: &[u8],
    configure: impl FnOnce(&mut Command) -> &mut Command,
) -> Result<String> {
    let mut command = Command::new(path);
    configure(&mut command)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = command.spawn().on("run", path)?;
    if let Some(mut stdin) = child.stdin.take() {
        // A program that does not read its input says why in its exit status.
        let _ = stdin.write_all(input);
    }
    let output = child.wait_with_output().on("wait for", path)?;
    if !output.status.success() {
        let message = String::from_utf8_lossy(&output.stderr).trim().to_owned();
        return Err(Error::Program {
            program: path.display().to_string(),
            message,
        });
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
