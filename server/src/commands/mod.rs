//! Commands and terminals in a sandbox. The guest keeps them and their output; the server keeps
//! only the audit log's entry.

mod output;
mod spec;
mod text;

use std::{collections::BTreeMap, time::Duration};

use bulkhead_protocol::{
    CommandId, SandboxId,
    guest::{Channel, CommandInfo, Reply, Request},
};
use bytes::Bytes;
use futures::{Stream, stream};
use serde::Serialize;
use serde_json::json;
use time::OffsetDateTime;
use utoipa::ToSchema;

pub use self::{
    output::{Collected, Ending, Event, Output},
    spec::{NewCommand, Signal, Size, Stdin},
    text::{Decoder, Encoding},
};
use crate::{
    App, Caller, Code, Result,
    audit::{self, Entry},
    guest::{self, MAX_PATH_BYTES, MAX_USER_BYTES, PROMPTLY, WHENEVER, Wire, nonsense, within},
    node_client::Tunnel,
    paging::{Page, PageQuery},
    sandboxes::{self, Guest},
};

/// Above what a guest remembers.
const MAX_LISTED: usize = 50_000;
const MAX_RUNNING: usize = 2000;
/// How long the server holds a `stdin` string for a command that does not read it.
const INPUT_PATIENCE: Duration = Duration::from_hours(1);

#[derive(Serialize, ToSchema)]
pub struct Command {
    pub id: CommandId,
    pub pid: u32,
    /// The shell line's first 4 KiB.
    pub command: String,
    pub user: String,
    #[serde(skip)]
    pub cwd: Option<String>,
    pub terminal: bool,
    #[serde(with = "time::serde::rfc3339")]
    pub started_at: OffsetDateTime,
    /// The offset that its next output will have.
    pub output_bytes: u64,
    pub running: bool,
    #[serde(flatten)]
    pub ending: Ending,
}

impl TryFrom<Reply> for Command {
    type Error = crate::Error;

    fn try_from(reply: Reply) -> Result<Self> {
        let Reply::Command(info) = reply else {
            return Err(nonsense());
        };
        if info.line.len() > CommandInfo::LINE_BYTES
            || info.user.len() > MAX_USER_BYTES
            || info
                .cwd
                .as_ref()
                .is_some_and(|cwd| cwd.len() > MAX_PATH_BYTES)
        {
            return Err(nonsense());
        }
        Ok(Self {
            id: info.id,
            pid: info.pid,
            command: info.line,
            user: info.user,
            cwd: info.cwd,
            terminal: info.terminal,
            started_at: guest::time(info.started_unix_micros),
            output_bytes: info.output_bytes,
            running: info.exit.is_none(),
            ending: info.exit.into(),
        })
    }
}

/// One caller's business with the commands of one sandbox.
pub struct Commands {
    app: App,
    caller: Caller,
    sandbox: SandboxId,
}

impl Commands {
    pub fn new(app: App, caller: Caller, sandbox: SandboxId) -> Self {
        Self {
            app,
            caller,
            sandbox,
        }
    }

    /// The command is in the audit log before it starts. The output of a background command is
    /// empty, unless the caller wants to `follow` it.
    pub async fn start(&self, new: NewCommand, follow: bool) -> Result<Output<Tunnel>> {
        let attach = follow || !new.background;
        let (spec, input) = new.into_spec()?;
        let (id, close, timeout_ms) = (spec.id, spec.terminal.is_none(), spec.timeout_ms);
        let guest = self.connect().await?;

        let detail = json!({ "command_id": id, "terminal": spec.terminal.is_some() });
        let secret = json!({ "command": spec.line, "cwd": spec.cwd, "user": spec.user });
        let entry = Entry::new("command.start", self.sandbox).detail(detail);
        self.audit(entry.secret(&self.app, self.caller.tenant, &secret).await?)
            .await?;

        let mut channel = guest.open(Request::Start { spec, attach }).await?;
        let pid = describe(&mut channel).await?.pid;
        if let Some(input) = input {
            self.app.tasks.spawn(feed_input(guest, id, input, close));
        }
        let patience = timeout_ms.map_or(WHENEVER, |ms| Duration::from_millis(ms) + PROMPTLY);
        Ok(Output::new(id, pid, attach.then_some(channel), 0, patience))
    }

    /// The output from `offset` on: to the command's exit with `follow`, or else what there is.
    pub async fn attach(&self, id: CommandId, offset: u64, follow: bool) -> Result<Output<Tunnel>> {
        let request = Request::Attach {
            command: id,
            offset,
            follow,
        };
        let mut channel = self.open(request).await?;
        let pid = describe(&mut channel).await?.pid;
        let patience = if follow { WHENEVER } else { PROMPTLY };
        Ok(Output::new(id, pid, Some(channel), offset, patience))
    }

    pub async fn get(&self, command: CommandId) -> Result<Command> {
        describe(&mut self.open(Request::Describe { command }).await?).await
    }

    /// The running command whose shell has this pid.
    pub async fn find(&self, pid: u32) -> Result<Command> {
        describe(&mut self.open(Request::FindCommand { pid }).await?).await
    }

    pub async fn running(&self) -> Result<Vec<Command>> {
        let mut channel = self.open(Request::ListCommands).await?;
        let mut running = Vec::new();
        for _ in 0..MAX_LISTED {
            match within(PROMPTLY, channel.reply()).await? {
                Reply::Done => return Ok(running),
                reply => running.extend(Some(Command::try_from(reply)?).filter(|it| it.running)),
            }
            if running.len() > MAX_RUNNING {
                break;
            }
        }
        Err(nonsense())
    }

    /// Oldest first.
    pub async fn list(&self, page: &PageQuery) -> Result<Page<Command>> {
        let (limit, after) = (page.limit()?, page.cursor()?);
        let order = |command: &Command| (command.started_at, command.id);
        let mut channel = self.open(Request::ListCommands).await?;
        let mut first = BTreeMap::new();
        for _ in 0..MAX_LISTED {
            let command = match within(PROMPTLY, channel.reply()).await? {
                Reply::Done => return Ok(Page::new(first.into_values().collect(), limit, order)),
                reply => Command::try_from(reply)?,
            };
            if Some(order(&command)) > after {
                first.insert(order(&command), command);
            }
            if first.len() > limit as usize + 1 {
                first.pop_last();
            }
        }
        Err(nonsense())
    }

    /// Returns once the command has been given all of `data`, which is as slow as it reads.
    pub async fn input(
        &self,
        command: CommandId,
        data: impl Stream<Item = Result<Bytes>>,
        close: bool,
    ) -> Result<()> {
        let channel = self.open(Request::Input { command, close }).await?;
        guest::feed(channel, data, WHENEVER).await
    }

    pub async fn signal(&self, command: CommandId, signal: Signal) -> Result<()> {
        let guest = self.connect().await?;
        let detail = json!({ "command_id": command, "signal": signal });
        self.audit(Entry::new("command.signal", self.sandbox).detail(detail))
            .await?;
        let signal = signal.number();
        let mut channel = guest.open(Request::Signal { command, signal }).await?;
        within(PROMPTLY, channel.done()).await
    }

    pub async fn resize(&self, command: CommandId, size: Size) -> Result<()> {
        let size = size.into();
        let mut channel = self.open(Request::Resize { command, size }).await?;
        within(PROMPTLY, channel.done()).await
    }

    async fn connect(&self) -> Result<Guest> {
        sandboxes::connect(&self.app, &self.caller, self.sandbox).await
    }

    async fn open(&self, request: Request) -> Result<Channel<Tunnel>> {
        self.connect().await?.open(request).await
    }

    async fn audit(&self, entry: Entry) -> Result<()> {
        audit::record_alone(&self.app, self.caller.tenant, &self.caller.actor(), entry).await
    }
}

async fn describe(channel: &mut Channel<impl Wire>) -> Result<Command> {
    within(PROMPTLY, channel.reply()).await?.try_into()
}

/// Runs beside the reading of the output, which the command may have to write before it reads on.
async fn feed_input(guest: Guest, command: CommandId, input: Bytes, close: bool) {
    let feed = async {
        let channel = guest.open(Request::Input { command, close }).await?;
        guest::feed(channel, stream::iter([Ok(input)]), INPUT_PATIENCE).await
    };
    match feed.await {
        // A command need not read its input.
        Err(error) if error.code != Code::Conflict => {
            tracing::info!(%command, %error, "a command did not get all of its input");
        }
        _ => {}
    }
}
