//! A real `bulkhead up`, on a data directory and a port of its own, or one host of a larger site.

mod clients;

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs::{self, File, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::Mutex,
    thread,
    time::Instant,
};

use nix::sys::signal::Signal;

use crate::{
    Footprint, PATIENCE, Process, binary, eventually, scratch, scratch_dir, until, vmm,
    wait::POLL_INTERVAL,
};

/// A child process of `up`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Postgres,
    Server,
    Node,
}

impl Role {
    pub const ALL: [Self; 3] = [Self::Postgres, Self::Server, Self::Node];
}

/// Dropping it stops it and deletes its data.
#[derive(Debug)]
pub struct Appliance {
    /// Holds the logs, and by default the data directory.
    home: PathBuf,
    dir: PathBuf,
    tag: u64,
    env: Mutex<BTreeMap<String, String>>,
    /// What its subcommands follow.
    program: Mutex<Vec<OsString>>,
    up: Mutex<Option<Child>>,
}

impl Appliance {
    pub async fn start() -> Self {
        Self::start_with("").await
    }

    /// Starts one with `config` as its `bulkhead.toml`.
    pub async fn start_with(config: &str) -> Self {
        let appliance = Self::stopped("data");
        appliance.configure(config);
        appliance.up().await;
        appliance
    }

    /// One that has not started yet, with its data in `dir` under a scratch directory.
    pub fn stopped(dir: impl AsRef<Path>) -> Self {
        let home = scratch_dir();
        // The server removes its step from here, and is not root.
        fs::create_dir(home.join("steps")).unwrap();
        fs::set_permissions(home.join("steps"), Permissions::from_mode(0o777)).unwrap();
        Self {
            dir: home.join(dir),
            home,
            tag: fastrand::u64(1 << 32..1 << 62),
            env: Mutex::default(),
            program: Mutex::new(vec![binary().into()]),
            up: Mutex::default(),
        }
    }

    /// Writes `bulkhead.toml`, for the next start.
    pub fn configure(&self, config: &str) {
        fs::create_dir_all(&self.dir).unwrap();
        fs::write(self.dir.join("bulkhead.toml"), config).unwrap();
    }

    /// Sets an environment variable, for the next start.
    pub fn set_env(&self, name: &str, value: &str) {
        self.env.lock().unwrap().insert(name.into(), value.into());
    }

    /// Runs another `bulkhead` from the next start on, or this one through another program.
    pub fn set_program(&self, words: impl IntoIterator<Item = impl Into<OsString>>) {
        *self.program.lock().unwrap() = words.into_iter().map(Into::into).collect();
    }

    /// Starts `up`, on the same port if it has run before, and waits until it says it is ready.
    pub async fn up(&self) {
        self.start_up(|| self.spawn()).await;
    }

    /// Makes it a worker with `bulkhead node join ARGUMENTS`, and waits until it says it is ready.
    pub async fn join(&self, arguments: &[&str]) {
        self.start_up(|| self.launch(&[&["node", "join", "--vmm", &vmm()], arguments].concat()))
            .await;
    }

    async fn start_up(&self, spawn: impl FnOnce()) {
        // Booting a template is most of a first start, so only the run's first appliance does it.
        let (seed, templates) = (
            scratch::root().join("templates"),
            self.dir.join("node/templates"),
        );
        link_tree(&seed, &templates);
        spawn();
        until("`Bulkhead is ready`", async || {
            assert_eq!(self.exit_status(), None, "`up` exited");
            self.stdout()
                .lines()
                .any(|line| line.starts_with("Bulkhead is ready"))
        })
        .await;
        link_tree(&templates, &seed);
    }

    /// Starts `up` without waiting.
    pub fn spawn(&self) {
        let url = self.client_env().remove("BULKHEAD_URL");
        let listen = url.as_deref().and_then(|url| url.strip_prefix("https://"));
        let listen = listen.unwrap_or("127.0.0.1:0");
        self.launch(&["up", "--vmm", &vmm(), "--listen", listen]);
    }

    /// Starts any long-running subcommand, which the other methods then take for `up`.
    pub fn launch(&self, arguments: &[&str]) {
        let log = File::options()
            .create(true)
            .append(true)
            .open(self.log_path());
        let up = Command::new("prlimit")
            .arg(format!("--locks={}", self.tag))
            .args(["setpriv", "--pdeathsig=TERM"])
            .args(&*self.program.lock().unwrap())
            .args(arguments)
            .env("BULKHEAD_DATA_DIR", &self.dir)
            .env("BULKHEAD_STOP_AT_STEP", self.step_path())
            .env_remove("SUDO_UID")
            .envs(&*self.env.lock().unwrap())
            .stdin(Stdio::null())
            .stdout(File::create(self.home.join("stdout")).unwrap())
            .stderr(log.unwrap())
            .spawn();
        let previous = self.up.lock().unwrap().replace(up.unwrap());
        assert!(previous.is_none(), "the appliance was running already");
    }

    /// Sends `up` a signal and waits for it to exit. After `SIGKILL` the VMs live on.
    pub async fn end(&self, signal: Signal) -> ExitStatus {
        self.supervisor()
            .expect("`up` is not running")
            .signal(signal);
        self.exited().await
    }

    pub async fn exited(&self) -> ExitStatus {
        let status = eventually("`up` to exit", async || self.exit_status()).await;
        self.up.lock().unwrap().take();
        status
    }

    /// Sends `SIGTERM`, and asserts that the appliance ends well and leaves nothing.
    pub async fn stop(&self) {
        let status = self.end(Signal::SIGTERM).await;
        let left = self.footprint();
        if !status.success() || left != Footprint::default() {
            scratch::report(&self.log_path());
            panic!("`up` ended with {status} and left {left:#?}");
        }
    }

    pub async fn restart(&self) {
        self.stop().await;
        self.up().await;
    }

    /// The `up` process itself.
    pub fn supervisor(&self) -> Option<Process> {
        Process::with_id(self.up.lock().unwrap().as_ref()?.id().try_into().ok()?)
    }

    /// `None` between its death and its restart.
    pub fn process(&self, role: Role) -> Option<Process> {
        let file = self.dir.join(format!("run/{role:?}.pid").to_lowercase());
        let pid = fs::read_to_string(file).ok()?.trim().parse().ok()?;
        Process::with_id(pid).filter(Process::is_alive)
    }

    /// Kills a role with `SIGKILL`, and waits until `up` has replaced it and the API is ready.
    pub async fn kill(&self, role: Role) {
        let old = eventually("the role to run", async || self.process(role)).await;
        old.signal(Signal::SIGKILL);
        until("the role to restart", async || {
            self.process(role).is_some_and(|new| new.pid != old.pid)
        })
        .await;
        self.wait_until_ready().await;
    }

    pub async fn wait_until_ready(&self) {
        let app = self.app();
        until("/readyz", async || {
            let reply = app.http.get(format!("{}/readyz", app.url)).send().await;
            reply.is_ok_and(|reply| reply.status().is_success())
        })
        .await;
    }

    /// Makes the next process that logs an event with this `step` stop itself there.
    pub fn stop_at(&self, step: &str) {
        fs::write(self.step_path(), step).unwrap();
    }

    /// Undoes [`Self::stop_at`], whether or not a process has got there.
    pub fn carry_on(&self) {
        let _ = fs::remove_file(self.step_path());
        for process in self.footprint().processes {
            process.signal(Signal::SIGCONT);
        }
    }

    /// Waits for the step of [`Self::stop_at`]. Follow with [`Self::kill`] or `SIGCONT`.
    pub async fn stopped_role(&self) -> Role {
        let is_stopped = |&role: &Role| self.process(role).is_some_and(|it| it.is_stopped());
        eventually("a role to reach the step", async || {
            Role::ALL.into_iter().find(is_stopped)
        })
        .await
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Each tenant's directory in the store.
    pub fn stored_tenants(&self) -> Vec<PathBuf> {
        let entries = crate::footprint::entries(self.dir.join("store"));
        entries.filter(|entry| entry.is_dir()).collect()
    }

    /// The files under `dir` in each unlocked container, such as `vms/*` or `snapshots`.
    pub fn in_containers(&self, dir: &str) -> Vec<PathBuf> {
        let mut found = vec![crate::footprint::run_dir(&self.dir)];
        for level in format!("*/mount/v1/{dir}/*").split('/') {
            found = match level {
                "*" => found
                    .into_iter()
                    .flat_map(crate::footprint::entries)
                    .collect(),
                name => found.into_iter().map(|dir| dir.join(name)).collect(),
            };
        }
        found
    }

    pub fn footprint(&self) -> Footprint {
        Footprint::of(&self.dir, self.tag)
    }

    /// What the latest `up` has printed.
    pub fn stdout(&self) -> String {
        fs::read_to_string(self.home.join("stdout")).unwrap()
    }

    /// What all its processes have logged, over all its starts.
    pub fn log(&self) -> String {
        fs::read_to_string(self.log_path()).unwrap()
    }

    pub fn log_path(&self) -> PathBuf {
        self.home.join("log")
    }

    fn step_path(&self) -> PathBuf {
        self.home.join("steps/stop-at")
    }

    fn exit_status(&self) -> Option<ExitStatus> {
        self.up.lock().unwrap().as_mut()?.try_wait().unwrap()
    }

    /// Stops it from any state that a failed test may leave, short of a dead `up`.
    fn abandon(&self) {
        self.carry_on();
        if self.exit_status().is_none()
            && let Some(up) = self.supervisor()
        {
            up.signal(Signal::SIGTERM);
            let deadline = Instant::now() + PATIENCE;
            while up.is_alive() && Instant::now() < deadline {
                thread::sleep(POLL_INTERVAL);
            }
        }
        let left = self.footprint();
        for process in left.processes {
            process.signal(Signal::SIGKILL);
        }
        for mount in left.mounts.iter().rev() {
            let _ = nix::mount::umount2(mount, nix::mount::MntFlags::MNT_DETACH);
        }
        for cgroup in left.cgroups {
            let _ = fs::remove_dir(cgroup);
        }
    }
}

impl Drop for Appliance {
    fn drop(&mut self) {
        if thread::panicking() {
            scratch::report(&self.log_path());
        }
        self.abandon();
        scratch::remove(&self.dir);
    }
}

/// Copies a directory as hard links, unless there is nothing to copy or the copy exists.
fn link_tree(from: &Path, to: &Path) {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    if from.exists() && !to.exists() {
        fs::create_dir_all(to.parent().unwrap()).unwrap();
        let status = Command::new("cp").arg("-al").args([from, to]).status();
        assert!(status.unwrap().success(), "cannot copy {}", from.display());
    }
}
