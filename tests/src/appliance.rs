//! A real `bulkhead up`, on a data directory and a port of its own.

use std::{
    collections::BTreeMap,
    fs::{self, File, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::Mutex,
    thread,
    time::Instant,
};

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::{
    App, Finished, Footprint, PATIENCE, Process, binary, bulkhead, eventually, scratch,
    scratch_dir, until, vmm, wait::POLL_INTERVAL,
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

    /// Starts `up`, on the same port if it has run before, and waits until it says it is ready.
    pub async fn up(&self) {
        // Booting a template is most of a first start, so only the run's first appliance does it.
        let (seed, templates) = (
            scratch::root().join("templates"),
            self.dir.join("node/templates"),
        );
        link_tree(&seed, &templates);
        self.spawn();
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
        let log = File::options()
            .create(true)
            .append(true)
            .open(self.log_path());
        let up = Command::new("prlimit")
            .arg(format!("--locks={}", self.tag))
            .args(["setpriv", "--pdeathsig=TERM"])
            .arg(binary())
            .args([
                "up",
                "--vmm",
                &vmm(),
                "--listen",
                listen.unwrap_or("127.0.0.1:0"),
            ])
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

    /// Waits for the step of [`Self::stop_at`]. Follow with [`Self::kill`] or `SIGCONT`.
    pub async fn stopped_role(&self) -> Role {
        let is_stopped = |&role: &Role| {
            let state = self
                .process(role)
                .and_then(|process| process.status("State"));
            state.is_some_and(|state| state.starts_with('T'))
        };
        eventually("a role to reach the step", async || {
            Role::ALL.into_iter().find(is_stopped)
        })
        .await
    }

    /// The `bulkhead` binary, as root runs it on this appliance's host.
    pub fn cli(&self) -> tokio::process::Command {
        let mut command = bulkhead();
        command.env("BULKHEAD_DATA_DIR", &self.dir);
        command
    }

    /// Runs an admin command, asserts that it succeeds, and gives its output, trimmed.
    pub async fn admin(&self, arguments: &[&str]) -> String {
        Finished::of(self.cli().args(arguments))
            .await
            .success()
            .trim()
            .into()
    }

    pub async fn admin_json(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&self.admin(&[arguments, &["--json"]].concat()).await).unwrap()
    }

    /// Runs a statement as the database's owner.
    pub async fn sql(&self, statement: &str) {
        let mut psql = tokio::process::Command::new("psql");
        // The directory's own path is too long for a socket's.
        psql.current_dir(self.dir.join("postgres/socket"));
        psql.env("PGHOST", "/proc/self/cwd");
        psql.args(["-U", "bulkhead", "postgres", "-c", statement]);
        Finished::of(&mut psql).await.success();
    }

    /// The app whose key is in `client.env`.
    pub fn app(&self) -> App {
        self.app_with_key(self.client_env()["BULKHEAD_API_KEY"].clone())
    }

    pub fn app_with_key(&self, key: String) -> App {
        let env = self.client_env();
        App::new(
            env["BULKHEAD_URL"].clone(),
            key,
            env["BULKHEAD_CA"].as_str().into(),
        )
    }

    /// A new app of an existing tenant.
    pub async fn new_app(&self, tenant: &str) -> App {
        let name = format!("test-{:08x}", fastrand::u32(..));
        self.app_with_key(
            self.admin(&["api-key", "create", "--tenant", tenant, "--app", &name])
                .await,
        )
    }

    /// The holder of a new admin key of this tenant.
    pub async fn admin_of(&self, tenant: &str) -> App {
        let create = ["admin-key", "create", "test", "--tenant", tenant];
        self.app_with_key(self.admin(&create).await)
    }

    /// The holder of a new operator's key.
    pub async fn operator(&self) -> App {
        self.app_with_key(self.admin(&["admin-key", "create", "test"]).await)
    }

    /// Replaces some of the site's network settings, and leaves the rest.
    pub async fn change_site(&self, changes: Value) {
        static ONE_AT_A_TIME: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
        let (operator, _turn) = (self.operator().await, ONE_AT_A_TIME.lock().await);
        let mut site = operator.get("/v1/admin/site").await.expect(200);
        for (name, value) in changes.as_object().unwrap() {
            site[name] = value.clone();
        }
        operator.put("/v1/admin/site", site).await.expect(200);
    }

    /// Lets tenants' admins name the Vaults, identity providers and SIEMs that tests start.
    pub async fn list_loopback_services(&self) {
        let services = serde_json::json!({ "services": ["127.0.0.1"] });
        self.change_site(services).await;
    }

    /// The variables in `client.env`; none before the first start.
    pub fn client_env(&self) -> BTreeMap<String, String> {
        let text = fs::read_to_string(self.dir.join("client.env")).unwrap_or_default();
        let words = shell_words::split(&text).unwrap();
        let pairs = words.iter().filter_map(|word| word.split_once('='));
        pairs
            .map(|(name, value)| (name.into(), value.into()))
            .collect()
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
        let _ = fs::remove_file(self.step_path());
        for process in self.footprint().processes {
            process.signal(Signal::SIGCONT);
        }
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
