//! A PostgreSQL that someone else administers, on a machine of its own.

use std::{fs, os::unix::fs::chown, path::PathBuf, process::Stdio, sync::Mutex};

use nix::sys::signal::Signal;
use tempfile::TempDir;
use tokio::process::{Child, Command};

use super::Machine;
use crate::{Finished, Process, footprint::entries, until};

const NOBODY: u32 = 65534;

/// Dropping it ends it.
#[derive(Debug)]
pub struct Database {
    pub machine: Machine,
    process: Mutex<Option<Child>>,
    /// Outside the run's directory, which only root can enter.
    dir: TempDir,
}

impl Database {
    pub(super) async fn start(machine: Machine) -> Self {
        let dir = tempfile::tempdir_in("/var/tmp").unwrap();
        chown(&dir, Some(NOBODY), Some(NOBODY)).unwrap();
        let process = Mutex::default();
        let database = Self {
            machine,
            process,
            dir,
        };
        let mut initdb = database.program("initdb");
        initdb.args("--no-sync --locale=C -E UTF8 -A trust -U postgres -D .".split(' '));
        Finished::of(&mut initdb).await.success();
        let access = "host all postgres samenet trust\nhost site site samenet scram-sha-256\n";
        fs::write(database.dir.path().join("pg_hba.conf"), access).unwrap();
        database.restart().await;
        for statement in [
            "CREATE ROLE site LOGIN CREATEROLE PASSWORD 'of-the-site'",
            "CREATE DATABASE site OWNER site",
        ] {
            database.psql("postgres", statement).await.success();
        }
        database
    }

    pub fn url(&self) -> String {
        format!("postgres://site:of-the-site@{}/site", self.machine.address)
    }

    /// Ends it as a crash would.
    pub async fn kill(&self) {
        let mut process = self.interrupt().unwrap();
        process.wait().await.unwrap();
    }

    pub async fn restart(&self) {
        let mut postgres = self.program("postgres");
        postgres.args(["-D", ".", "-F", "-k", "", "-h", "*"]);
        postgres.stderr(Stdio::null()).kill_on_drop(false);
        *self.process.lock().unwrap() = Some(postgres.spawn().unwrap());
        until("PostgreSQL to start", async || {
            self.psql("postgres", "SELECT").await.code == Some(0)
        })
        .await;
    }

    /// The rows, as lines of text.
    pub async fn query(&self, statement: &str) -> String {
        self.psql("site", statement).await.success().trim().into()
    }

    async fn psql(&self, database: &str, statement: &str) -> Finished {
        let mut psql = Command::new("psql");
        psql.arg(format!(
            "postgres://postgres@{}/{database}",
            self.machine.address
        ));
        Finished::of(psql.args(["-XAtc", statement])).await
    }

    fn program(&self, name: &str) -> Command {
        let versions = entries("/usr/lib/postgresql").map(|dir| dir.join("bin").join(name));
        let program: Option<PathBuf> = versions.filter(|path| path.exists()).max();
        let mut command = self.machine.command("setpriv");
        command
            .args([format!("--reuid={NOBODY}"), format!("--regid={NOBODY}")])
            .args(["--clear-groups", "--pdeathsig=QUIT"])
            .arg(program.expect("PostgreSQL is not installed"))
            .current_dir(&self.dir);
        command
    }

    /// `SIGKILL` would leave its other processes running.
    fn interrupt(&self) -> Option<Child> {
        let process = self.process.lock().unwrap().take()?;
        Process::with_id(process.id()?.cast_signed())?.signal(Signal::SIGQUIT);
        Some(process)
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        self.interrupt();
    }
}
