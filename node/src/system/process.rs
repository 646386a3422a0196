//! Processes that outlive the node that started them.

#![allow(unsafe_code)]

use std::{
    io,
    os::{
        fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd},
        unix::process::CommandExt,
    },
    path::Path,
    process::Command,
    ptr,
    time::Duration,
};

use nix::{
    errno::Errno,
    libc,
    sys::{
        resource::{Resource, setrlimit},
        signal::Signal,
        wait::{Id, WaitPidFlag, waitid},
    },
    unistd::{Pid, setsid, write},
};
use tokio::{
    io::{Interest, unix::AsyncFd},
    net::UnixStream,
    time::{Instant, sleep, timeout},
};

use super::{cgroup::Cgroup, files, poll_interval};
use crate::error::{Context, Result};

/// How long a process may take to listen, or to die. Both take milliseconds on a healthy host.
const PATIENCE: Duration = Duration::from_secs(60);

/// A process held by its pidfd, so a signal can never reach a stranger with the same number.
#[derive(Debug)]
pub struct Process {
    pid: Pid,
    pidfd: AsyncFd<OwnedFd>,
}

impl Process {
    /// Starts `command` in `cgroup` and a session of its own, without core dumps and without
    /// the node's environment. Blocks.
    ///
    /// `confine` runs between fork and exec, where it may make system calls but not allocate.
    pub fn spawn(
        mut command: Command,
        cgroup: &Cgroup,
        confine: impl Fn() -> nix::Result<()> + Send + Sync + 'static,
    ) -> Result<Self> {
        let entrances = cgroup.entrances()?;
        let prepare = move || {
            for entrance in &entrances {
                write(entrance, b"0")?;
            }
            setsid()?;
            setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
            Ok(confine()?)
        };
        // SAFETY: `prepare` makes system calls only, and `confine` promises the same.
        unsafe { command.pre_exec(prepare) };
        let env: Vec<_> = (command.get_envs())
            .filter_map(|(name, value)| Some((name.to_owned(), value?.to_owned())))
            .collect();
        let child = command
            .env_clear()
            .envs(env)
            .spawn()
            .on("start", Path::new(command.get_program()))?;
        Self::open(Pid::from_raw(child.id().cast_signed())).to("watch a new process")
    }

    pub fn open(pid: Pid) -> io::Result<Self> {
        // SAFETY: the call takes no pointer.
        let fd = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid.as_raw(), 0) })?;
        let fd = RawFd::try_from(fd).map_err(io::Error::other)?;
        // SAFETY: the descriptor is new, and the `OwnedFd` keeps it open while it is registered.
        let pidfd = unsafe {
            AsyncFd::register_with_interest(OwnedFd::from_raw_fd(fd), Interest::READABLE)
        }?;
        Ok(Self { pid, pidfd })
    }

    pub fn pid(&self) -> Pid {
        self.pid
    }

    pub async fn exited(&self) {
        // This fails only while the runtime shuts down.
        let _ = self.pidfd.readable().await;
        // An adopted process is not our child, and init reaps it instead.
        let _ = waitid(
            Id::PIDFd(self.pidfd.as_fd()),
            WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG,
        );
    }

    pub fn has_exited(&self) -> bool {
        futures::FutureExt::now_or_never(tokio::task::unconstrained(self.exited())).is_some()
    }

    pub async fn kill(&self) -> Result<()> {
        self.signal(Signal::SIGKILL)?;
        timeout(PATIENCE, self.exited()).await.to("end a process")
    }

    /// A process that has exited is no error.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        let no_details = ptr::null::<libc::siginfo_t>();
        // SAFETY: the descriptor is open, and the kernel accepts a null pointer here.
        let sent = unsafe {
            libc::syscall(
                libc::SYS_pidfd_send_signal,
                self.pidfd.as_raw_fd(),
                signal as libc::c_int,
                no_details,
                0,
            )
        };
        match Errno::result(sent) {
            Ok(_) | Err(Errno::ESRCH) => Ok(()),
            Err(errno) => Err(errno).to("signal a process"),
        }
    }

    /// Connects to the socket `name` in `dir` once this process listens on it.
    pub async fn connect(&self, dir: &Path, name: &str) -> Result<UnixStream> {
        let opened = files::open(dir)?;
        let connect = || UnixStream::connect(files::short_path(&opened, name));
        let stream = (self.once_ready(connect).await).on("connect to", &dir.join(name))?;
        // A VMM owns its jail, and could leave a link to some other socket there.
        let listener = stream.peer_cred().to("identify a socket's listener")?.pid();
        if listener != Some(self.pid.as_raw()) {
            return Err(Errno::EPERM).on("trust", &dir.join(name));
        }
        Ok(stream)
    }

    /// Returns once this process has made the file.
    pub async fn wait_for_file(&self, path: &Path) -> Result<()> {
        let look = || std::future::ready(path.metadata().map(drop));
        self.once_ready(look).await.on("wait for", path)
    }

    /// Tries until `attempt` succeeds, this process exits, or it has had long enough.
    async fn once_ready<T, F>(&self, attempt: impl Fn() -> F) -> io::Result<T>
    where
        F: Future<Output = io::Result<T>>,
    {
        let started = Instant::now();
        loop {
            match attempt().await {
                Err(_) if !self.has_exited() && started.elapsed() < PATIENCE => {
                    sleep(poll_interval(started)).await
                }
                result => return result,
            }
        }
    }
}
