//! An image's start and ready commands. They run once for each boot, and hold up only those who ask.
//!
//! They get no sandbox's environment, since a snapshot of them serves many sandboxes.

use std::{cell::Cell, rc::Rc, time::Duration};

use bulkhead_protocol::guest::{CommandSpec, ImageSettings};
use tokio::{
    sync::watch,
    task::spawn_local,
    time::{Instant, sleep},
};

use crate::{
    command::{Command, Commands},
    failure::{Context, Result, invalid},
    wake::Identity,
};

const RETRY_AFTER: Duration = Duration::from_millis(500);
/// Without a ready command, a start command has this long to show that it fails.
const SETTLE: Duration = Duration::from_secs(1);
const OUTPUT_BYTES: usize = 4000;

#[derive(Debug, Default)]
pub struct Startup {
    begun: Cell<bool>,
    outcome: watch::Sender<Option<Result<()>>>,
}

impl Startup {
    /// Not at the boot itself: a sandbox's first wake brings the authorities that they may need.
    pub fn begin(&self, commands: &Rc<Commands>) {
        if self.begun.replace(true) {
            return;
        }
        // Read now, since a build may write others as soon as this request is answered.
        let (settings, commands) = (super::settings(), commands.clone());
        let outcome = self.outcome.clone();
        spawn_local(async move { outcome.send_replace(Some(run(settings, &commands).await)) });
    }

    pub async fn outcome(&self) -> Result<()> {
        let mut outcome = self.outcome.subscribe();
        let settled = outcome.wait_for(Option::is_some).await;
        let settled = settled.map_err(std::io::Error::other);
        settled.context("start up")?.clone().unwrap_or(Ok(()))
    }
}

async fn run(settings: ImageSettings, commands: &Rc<Commands>) -> Result<()> {
    let start = |line| commands.start(&CommandSpec::shell(line), &Identity::default());
    let started = settings.start.map(start).transpose()?;
    let failed = async {
        if let Some(command) = &started {
            command.exited().await;
            if let Some(code) = failure_of(command) {
                let output = command.tail(OUTPUT_BYTES);
                return invalid(format!("the start command exited with {code}:\n{output}"));
            }
        }
        std::future::pending().await
    };
    let ready = async {
        match &settings.ready {
            Some(line) => repeat(line, started.as_deref(), commands).await?,
            None if started.is_some() => sleep(SETTLE).await,
            None => {}
        }
        Ok(())
    };
    tokio::select! {
        biased;
        failure = failed => Err(failure),
        ready = ready => ready,
    }
}

async fn repeat(line: &str, started: Option<&Command>, commands: &Rc<Commands>) -> Result<()> {
    let deadline = Instant::now() + ImageSettings::READY_WITHIN;
    loop {
        let left = deadline.saturating_duration_since(Instant::now()) + RETRY_AFTER;
        let spec = CommandSpec {
            timeout_ms: left.as_millis().try_into().ok(),
            ..CommandSpec::shell(line)
        };
        let attempt = commands.start(&spec, &Identity::default())?;
        commands.forget(attempt.id());
        attempt.exited().await;
        let Some(code) = failure_of(&attempt) else {
            return Ok(());
        };
        if Instant::now() >= deadline {
            let seconds = ImageSettings::READY_WITHIN.as_secs();
            let outputs = started.into_iter().chain([&*attempt]);
            let output: String = outputs.map(|it| it.tail(OUTPUT_BYTES / 2)).collect();
            return Err(invalid(format!(
                "the ready command still exited with {code} after {seconds} s:\n{output}"
            )));
        }
        sleep(RETRY_AFTER).await;
    }
}

fn failure_of(command: &Command) -> Option<i32> {
    let code = command.info().exit.map(|exit| exit.code);
    code.filter(|&code| code != 0)
}
