//! Accepts connections, and hands each request to the module that carries it out.

use std::{
    cell::RefCell, collections::BTreeMap, convert::Infallible, fs::File, rc::Rc, time::Duration,
};

use bulkhead_protocol::guest::{CommandSpec, Failure, FailureKind, Frame, Reply, Request, Wake};
use tokio::{
    net::TcpListener,
    task::{AbortHandle, spawn_blocking, spawn_local},
    time::{sleep, timeout},
};

use crate::{
    command::Commands,
    connection::Connection,
    failure::{Context, Result, tolerate},
    file,
    image::{self, Startup},
    port, trust, volume,
    wake::{self, Identity},
    workload::Workload,
};

const MAX_CONNECTIONS: usize = 2048;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
const WARM_UP_DEADLINE: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub struct Daemon {
    commands: Rc<Commands>,
    identity: RefCell<Identity>,
    /// Opened before the workload could replace it.
    random: File,
    watchers: file::Watchers,
    usage: RefCell<Rc<crate::usage::History>>,
    startup: Startup,
    /// Keyed by order of arrival.
    connections: RefCell<BTreeMap<u64, AbortHandle>>,
}

impl Daemon {
    /// The boot snapshot is taken right after this, so what it touches no sandbox has to load.
    pub async fn start() -> Result<Rc<Self>> {
        let commands = Commands::new(Workload::create()?)?;
        wake::set_host_name("sandbox")?;
        let random = File::open("/dev/urandom").at("open", "/dev/urandom")?;
        tolerate(trust::prepare());
        tolerate(image::prepare());
        tolerate(warm_up(&commands).await);
        nix::unistd::sync();
        Ok(Rc::new(Self {
            commands,
            identity: RefCell::default(),
            random,
            watchers: file::Watchers::default(),
            usage: RefCell::default(),
            startup: Startup::default(),
            connections: RefCell::default(),
        }))
    }

    pub async fn serve(self: Rc<Self>, listener: TcpListener) -> Result<Infallible> {
        let mut serial = 0;
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                // Out of memory or descriptors, which passes.
                sleep(ACCEPT_RETRY).await;
                continue;
            };
            serial += 1;
            let task = spawn_local(self.clone().converse(serial, Connection::new(stream)));
            self.connections
                .borrow_mut()
                .insert(serial, task.abort_handle());
        }
    }

    async fn converse(self: Rc<Self>, serial: u64, mut connection: Connection) {
        let last = self.answer(serial, &mut connection).await;
        let failed = |failure| Frame::Message(Reply::Failed(failure));
        connection.finish(last.unwrap_or_else(failed)).await;
        self.connections.borrow_mut().remove(&serial);
    }

    /// Carries out one request, and returns the frame that ends its answer.
    async fn answer(&self, serial: u64, connection: &mut Connection) -> Result<Frame<Reply>> {
        let request = connection.request().await?;
        self.admit(&request)?;
        let commands = &self.commands;
        let done = |()| Reply::Done;
        let reply = match request {
            Request::Ping => Reply::Done,
            Request::Ready => {
                self.startup.begin(commands);
                connection.wait_for(self.startup.outcome()).await??;
                Reply::Done
            }
            Request::Rehearse => warm_up(commands).await.map(done)?,
            Request::Wake(wake) => {
                // The guest wakes while the server commits its start. Nothing yields from the
                // answer on, so no request finds it half awake.
                connection.reply(Reply::Done).await?;
                connection.flush().await?;
                self.wake(serial, wake);
                return Ok(Frame::End);
            }
            Request::SetClock { unix_micros } => wake::set_clock(unix_micros).map(done)?,
            Request::Sync => spawn_blocking(nix::unistd::sync)
                .await
                .context("sync")
                .map(done)?,
            Request::Mount { slot, bytes, path } => {
                volume::attach(slot, bytes, path).await.map(done)?
            }
            Request::Unmount { slot } => volume::detach(slot).await.map(done)?,
            Request::Start { spec, attach } => {
                let command = commands.start(&spec, &self.identity.borrow())?;
                drop(spec);
                if attach {
                    command.attach(0, true, connection).await?
                } else {
                    Reply::Command(command.info())
                }
            }
            Request::Attach {
                command,
                offset,
                follow,
            } => {
                commands
                    .find(command)?
                    .attach(offset, follow, connection)
                    .await?
            }
            Request::Input { command, close } => commands
                .find(command)?
                .feed(connection, close)
                .await
                .map(done)?,
            Request::Signal { command, signal } => {
                commands.find(command)?.signal(signal).map(done)?
            }
            Request::Resize { command, size } => commands.find(command)?.resize(size).map(done)?,
            Request::Describe { command } => Reply::Command(commands.find(command)?.info()),
            Request::FindCommand { pid } => Reply::Command(commands.find_running(pid)?.info()),
            Request::ReadWatcher { watcher } => {
                for change in self.watchers.changes(watcher).await? {
                    connection.reply(Reply::Changed(change)).await?;
                }
                Reply::Done
            }
            Request::RemoveWatcher { watcher } => self.watchers.remove(watcher).map(done)?,
            Request::Usage => {
                let history = self.usage.borrow().clone();
                let samples = history.samples().await?;
                Reply::Usage { samples }
            }
            Request::ListCommands => {
                for command in commands.all() {
                    connection.reply(Reply::Command(command.info())).await?;
                }
                Reply::Done
            }
            Request::Connect { port, loopback } => {
                port::serve(port, loopback, connection).await.map(done)?
            }
            Request::Image(operation) => image::serve(operation, connection).await.map(done)?,
            Request::File {
                path,
                user,
                unchecked,
                operation,
            } => {
                let subject = file::Subject::new(&path, user.as_deref(), unchecked)?;
                return file::serve(subject, operation, &self.watchers, connection).await;
            }
        };
        Ok(Frame::Message(reply))
    }

    fn wake(&self, serial: u64, wake: Wake) {
        self.drop_connections_before(serial);
        if self.identity.borrow().sandbox != Some(wake.sandbox) {
            self.usage.take();
        }
        match wake::apply(wake, &self.random) {
            Ok(identity) => *self.identity.borrow_mut() = identity,
            // It must not go on with the randomness of its clones.
            Err(failure) => crate::halt(failure),
        }
        self.startup.begin(&self.commands);
    }

    /// The limit never stands in the way of the node, or of ending the work that reached it.
    fn admit(&self, request: &Request) -> Result<()> {
        let may_linger = matches!(
            request,
            Request::Start { .. }
                | Request::Attach { .. }
                | Request::Input { .. }
                | Request::Connect { .. }
                | Request::File { .. }
        );
        if may_linger && self.connections.borrow().len() > MAX_CONNECTIONS {
            return Err(Failure::new(
                FailureKind::Exhausted,
                format!("the sandbox has {MAX_CONNECTIONS} calls open: close some streams first"),
            ));
        }
        Ok(())
    }

    fn drop_connections_before(&self, serial: u64) {
        let mut connections = self.connections.borrow_mut();
        for (_, task) in connections.extract_if(..serial, |_, _| true) {
            task.abort();
        }
    }
}

async fn warm_up(commands: &Rc<Commands>) -> Result<()> {
    let command = commands.start(&CommandSpec::shell("echo; env"), &Identity::default())?;
    let exited = timeout(WARM_UP_DEADLINE, command.exited()).await;
    commands.forget(command.id());
    exited.context("run a first command")
}
