//! One command: its supervision, and what callers can do with it.

use std::{
    cell::{Cell, RefCell},
    os::unix::process::ExitStatusExt,
    pin::pin,
    process::ExitStatus,
    rc::Rc,
    time::Duration,
};

use bulkhead_protocol::{
    CommandId,
    guest::{CommandInfo, Exit, Failure, Frame, Reply, TerminalSize},
};
use futures::future::OptionFuture;
use tokio::{
    sync::{Notify, oneshot},
    time::sleep,
};

use super::{
    log::{Log, Piece, ReaderId},
    stdio::{Input, Outputs},
};
use crate::{
    connection::Connection,
    failure::{Context, Result, conflict, invalid, tolerate},
    kernel,
    workload::Cgroup,
};

const SIGKILL: u8 = 9;
const LAST_SIGNAL: u8 = 64;
/// Control-D.
const END_OF_FILE: &[u8] = b"\x04";

#[derive(Debug)]
pub struct Command {
    /// As it was at the start.
    info: CommandInfo,
    log: RefCell<Log>,
    exit: Cell<Option<Exit>>,
    input: RefCell<Option<Rc<Input>>>,
    /// Present until the last process has gone.
    cgroup: RefCell<Option<Cgroup>>,
    /// New output, or the exit.
    progressed: Notify,
    /// A reader came, went or advanced.
    readers_moved: Notify,
}

impl Command {
    pub(super) fn new(info: CommandInfo, input: Option<Input>, cgroup: Cgroup) -> Self {
        Self {
            info,
            log: RefCell::default(),
            exit: Cell::default(),
            input: RefCell::new(input.map(Rc::new)),
            cgroup: RefCell::new(Some(cgroup)),
            progressed: Notify::new(),
            readers_moved: Notify::new(),
        }
    }

    pub fn id(&self) -> CommandId {
        self.info.id
    }

    pub fn info(&self) -> CommandInfo {
        CommandInfo {
            output_bytes: self.log.borrow().end(),
            exit: self.exit.get(),
            ..self.info.clone()
        }
    }

    pub fn is_finished(&self) -> bool {
        self.exit.get().is_some()
    }

    pub async fn exited(&self) {
        while !self.is_finished() {
            self.progressed.notified().await;
        }
    }

    /// The end of its output.
    pub fn tail(&self, bytes: usize) -> String {
        let from = self.log.borrow().end().saturating_sub(bytes as u64);
        let reader = Reader::new(self, from);
        let pieces = std::iter::from_fn(|| reader.next(u64::MAX));
        let output: Vec<u8> = pieces.flat_map(|piece| piece.data).collect();
        String::from_utf8_lossy(&output).into_owned()
    }

    /// Sends output from `offset` on, and returns the reply that ends it.
    pub async fn attach(
        &self,
        offset: u64,
        follow: bool,
        connection: &mut Connection,
    ) -> Result<Reply> {
        let reader = Reader::new(self, offset);
        let info = self.info();
        // A reader who does not follow must not be kept for ever by a busy command.
        let limit = if follow { u64::MAX } else { info.output_bytes };
        let ending = info.exit.map_or(Reply::Done, Reply::Exited);
        connection.reply(Reply::Command(info)).await?;
        loop {
            let progressed = self.progressed.notified();
            if let Some(Piece {
                stream,
                offset,
                data,
            }) = reader.next(limit)
            {
                connection.reply(Reply::Output { stream, offset }).await?;
                connection.queue(Frame::Data(data)).await?;
            } else if !follow {
                return Ok(ending);
            } else if let Some(exit) = self.exit.get() {
                return Ok(Reply::Exited(exit));
            } else {
                connection.wait_for(progressed).await?;
            }
        }
    }

    /// Passes the caller's bytes to standard input.
    pub async fn feed(&self, connection: &mut Connection, close: bool) -> Result<()> {
        self.input()?;
        while let Some(data) = connection.data().await? {
            self.write(&data).await?;
        }
        if close && self.info.terminal {
            self.write(END_OF_FILE).await?;
        } else if close {
            self.input.take();
        }
        Ok(())
    }

    pub fn signal(&self, signal: u8) -> Result<()> {
        if !(1..=LAST_SIGNAL).contains(&signal) {
            return Err(invalid(format!("there is no signal {signal}")));
        }
        self.cgroup
            .borrow()
            .as_ref()
            .ok_or_else(|| self.has_exited())?
            .signal(signal)
    }

    pub fn resize(&self, size: TerminalSize) -> Result<()> {
        if !self.info.terminal {
            return Err(invalid(format!("command {} has no terminal", self.id())));
        }
        let input = self.input()?;
        let resized = input
            .terminal()
            .map(|terminal| kernel::resize_terminal(terminal, size));
        resized.transpose().context("resize the terminal").map(drop)
    }

    /// Logs the output and enforces the time-out until the shell exits. `on_output` learns what
    /// each piece costs to keep.
    pub(super) async fn supervise(
        &self,
        outputs: &mut Outputs,
        mut reaped: oneshot::Receiver<ExitStatus>,
        timeout_ms: Option<u64>,
        on_output: impl Fn(usize),
    ) {
        let record = |stream, data: &[u8]| {
            let cost = self.log.borrow_mut().append(stream, data);
            self.progressed.notify_waiters();
            on_output(cost);
        };
        let deadline = timeout_ms.map(|ms| sleep(Duration::from_millis(ms)));
        let mut deadline = pin!(OptionFuture::from(deadline));
        let mut timed_out = false;
        let status = loop {
            let has_room = self.log.borrow().has_room();
            tokio::select! {
                biased;
                status = &mut reaped => break status.unwrap_or_default(),
                Some(()) = &mut deadline, if !timed_out => {
                    timed_out = true;
                    tolerate(self.signal(SIGKILL));
                }
                () = outputs.read(record), if has_room => {}
                () = self.readers_moved.notified(), if !has_room => {}
            }
        };
        outputs.drain(record);
        self.input.take();
        self.exit.set(Some(exit_of(status, timed_out)));
        self.progressed.notify_waiters();
    }

    pub(super) fn has_processes(&self) -> bool {
        self.cgroup.borrow().is_some()
    }

    /// Removes the cgroup if no process is left, and says whether it is gone.
    pub(super) fn release_cgroup(&self) -> bool {
        self.cgroup.borrow_mut().take_if(|cgroup| cgroup.remove());
        !self.has_processes()
    }

    pub(super) fn kept_bytes(&self) -> usize {
        self.log.borrow().kept_bytes()
    }

    pub(super) fn keep_at_most(&self, bytes: usize) {
        self.log.borrow_mut().keep_at_most(bytes);
    }

    async fn write(&self, data: &[u8]) -> Result<()> {
        let input = self.input()?;
        tokio::select! {
            biased;
            written = input.write(data) => written.context("write to the command's standard input"),
            () = self.exited() => Err(self.has_exited()),
        }
    }

    fn input(&self) -> Result<Rc<Input>> {
        if self.is_finished() {
            return Err(self.has_exited());
        }
        self.input.borrow().clone().ok_or_else(|| {
            conflict(format!(
                "the standard input of command {} is not open",
                self.id()
            ))
        })
    }

    fn has_exited(&self) -> Failure {
        conflict(format!("command {} has exited", self.id()))
    }
}

fn exit_of(status: ExitStatus, timed_out: bool) -> Exit {
    let signal = status.signal();
    Exit {
        code: status.code().unwrap_or(128 + signal.unwrap_or_default()),
        signal: signal.and_then(|signal| signal.try_into().ok()),
        timed_out,
    }
}

/// A place in the log, given up when its connection ends.
struct Reader<'a> {
    command: &'a Command,
    id: ReaderId,
}

impl<'a> Reader<'a> {
    fn new(command: &'a Command, offset: u64) -> Self {
        let id = command.log.borrow_mut().add_reader(offset);
        Self { command, id }
    }

    fn next(&self, limit: u64) -> Option<Piece> {
        self.command.readers_moved.notify_one();
        self.command.log.borrow_mut().read(self.id, limit)
    }
}

impl Drop for Reader<'_> {
    fn drop(&mut self) {
        self.command.log.borrow_mut().remove_reader(self.id);
        self.command.readers_moved.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signal_shows_as_a_shell_would_report_it() {
        let exit = |raw| exit_of(ExitStatus::from_raw(raw), false);
        assert_eq!((exit(3 << 8).code, exit(3 << 8).signal), (3, None));
        assert_eq!((exit(15).code, exit(15).signal), (143, Some(15)));
    }
}
