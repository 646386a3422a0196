//! Commands, from their start until they are forgotten.
//!
//! ```text
//! running ── its shell exits ──► finished ── newer ones finish ──► forgotten
//! ```
//!
//! A command is finished as soon as its shell is. What it left in the background lives on in its
//! cgroup, where signals still reach it, and what that writes is discarded.

mod environment;
mod log;
mod process;
mod spawn;
mod stdio;

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    process::ExitStatus,
    rc::Rc,
};

use bulkhead_protocol::{
    CommandId,
    guest::{CommandSpec, Failure, FailureKind},
};
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::oneshot,
    task::{coop::consume_budget, spawn_local, yield_now},
};

pub use self::process::Command;
use crate::{
    failure::{Context, Result, conflict},
    kernel,
    wake::Identity,
    workload::Workload,
};

const MAX_RUNNING: usize = 1000;
const MAX_FINISHED: usize = 1000;
/// The output kept of all commands together.
const OUTPUT_BUDGET: usize = 32 << 20;
/// How much new output makes it worth adding all of it up.
const BUDGET_STEP: usize = 256 << 10;
/// The end of each log goes last, so that a flood does not cost small commands their results.
const TAIL_BYTES: usize = 128 << 10;

#[derive(Debug)]
pub struct Commands {
    workload: Workload,
    /// Oldest first.
    all: RefCell<Vec<Rc<Command>>>,
    /// Who waits for each running shell, by its pid.
    shells: RefCell<HashMap<u32, oneshot::Sender<ExitStatus>>>,
    /// Finished commands with processes in the background.
    lingering: RefCell<Vec<Rc<Command>>>,
    uncounted_output: Cell<usize>,
}

impl Commands {
    pub fn new(workload: Workload) -> Result<Rc<Self>> {
        let deaths = signal(SignalKind::child()).context("listen for SIGCHLD")?;
        let commands = Rc::new(Self {
            workload,
            all: RefCell::default(),
            shells: RefCell::default(),
            lingering: RefCell::default(),
            uncounted_output: Cell::default(),
        });
        spawn_local(commands.clone().reap(deaths));
        Ok(commands)
    }

    /// Never yields, so a shell is on record before it can be reaped, and a caller who attaches
    /// next misses no output.
    pub fn start(self: &Rc<Self>, spec: &CommandSpec, identity: &Identity) -> Result<Rc<Command>> {
        if self.find(spec.id).is_ok() {
            return Err(conflict(format!("command {} exists already", spec.id)));
        }
        if self.shells.borrow().len() >= MAX_RUNNING {
            return Err(Failure::new(
                FailureKind::Exhausted,
                format!("the sandbox is running {MAX_RUNNING} commands: end some first"),
            ));
        }
        let cgroup = self.workload.add(spec.id)?;
        let (info, input, mut outputs) = spawn::spawn(spec, identity, &cgroup)?;
        let (reaped, status) = oneshot::channel();
        self.shells.borrow_mut().insert(info.pid, reaped);
        let command = Rc::new(Command::new(info, input, cgroup));
        self.all.borrow_mut().push(command.clone());

        let (commands, supervised, timeout_ms) = (self.clone(), command.clone(), spec.timeout_ms);
        spawn_local(async move {
            let on_output = |bytes| commands.count_output(bytes);
            supervised
                .supervise(&mut outputs, status, timeout_ms, on_output)
                .await;
            // Readers report the exit first; tidying up can wait.
            yield_now().await;
            commands.retire(supervised);
            outputs.discard().await;
        });
        Ok(command)
    }

    pub fn find(&self, id: CommandId) -> Result<Rc<Command>> {
        let all = self.all.borrow();
        let found = all.iter().rev().find(|command| command.id() == id);
        found.cloned().ok_or_else(|| {
            Failure::new(
                FailureKind::CommandNotFound,
                format!("the sandbox has no command {id}"),
            )
        })
    }

    pub fn find_running(&self, pid: u32) -> Result<Rc<Command>> {
        let all = self.all.borrow();
        let mut running = all.iter().filter(|command| !command.is_finished());
        let found = running.find(|command| command.info().pid == pid);
        found.cloned().ok_or_else(|| {
            let message = format!("no command is running as process {pid}");
            Failure::new(FailureKind::CommandNotFound, message)
        })
    }

    pub fn all(&self) -> Vec<Rc<Command>> {
        self.all.borrow().clone()
    }

    pub fn forget(&self, id: CommandId) {
        self.all.borrow_mut().retain(|command| command.id() != id);
    }

    /// Forgets the oldest finished commands, but not one that may yet need a signal.
    fn forget_oldest(&self) {
        let mut all = self.all.borrow_mut();
        let mut excess = all
            .len()
            .saturating_sub(self.shells.borrow().len() + MAX_FINISHED);
        all.retain(|command| {
            let forget = excess > 0 && !command.has_processes();
            excess -= usize::from(forget);
            !forget
        });
    }

    fn retire(&self, command: Rc<Command>) {
        self.forget_oldest();
        if !command.release_cgroup() {
            self.lingering.borrow_mut().push(command);
        }
    }

    /// PID 1 inherits every orphan, so it also learns when a finished command's last process ends.
    async fn reap(self: Rc<Self>, mut deaths: Signal) {
        while deaths.recv().await.is_some() {
            let mut orphans = false;
            while let Some((pid, status)) = kernel::reap() {
                let waiter = self.shells.borrow_mut().remove(&pid);
                orphans |= waiter.is_none_or(|waiter| waiter.send(status).is_err());
                consume_budget().await;
            }
            if orphans {
                self.lingering
                    .borrow_mut()
                    .retain(|command| !command.release_cgroup());
            }
        }
    }

    fn count_output(&self, bytes: usize) {
        self.uncounted_output.update(|uncounted| uncounted + bytes);
        if self.uncounted_output.get() < BUDGET_STEP {
            return;
        }
        self.uncounted_output.set(0);
        let all = self.all.borrow();
        let kept: usize = all.iter().map(|command| command.kept_bytes()).sum();
        let mut excess = kept.saturating_sub(OUTPUT_BUDGET);
        for (finished, spared) in [
            (true, TAIL_BYTES),
            (false, TAIL_BYTES),
            (true, 0),
            (false, 0),
        ] {
            for command in all
                .iter()
                .filter(|command| command.is_finished() == finished)
            {
                if excess == 0 {
                    return;
                }
                let before = command.kept_bytes();
                command.keep_at_most(before.saturating_sub(excess).max(spared));
                excess = excess.saturating_sub(before - command.kept_bytes());
            }
        }
    }
}
