//! `bulkhead install`, `upgrade` and `uninstall`.
//!
//! ```text
//! signature ─► questions ─► checks ─► unpack ─► boot a guest ─┬─► refused: the host is as it was
//!    ┌────────────────────────────────────────────────────────┘
//!    └─► packages ─► users ─► data ─► configuration ─► units ─► start ─► recovery key ─► link
//! ```
//!
//! Each step does only what is still undone, so a second run finishes an interrupted one.

mod appliance;
mod checks;
mod dialogue;
mod further_server;
mod options;
mod packages;
pub mod service;
mod uninstall;
mod units;
mod upgrade;

use std::{
    fs::File,
    io::Write,
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};
use bulkhead_offline_bundle::{Archive, Installation, PublicKey, Release, ReleaseId, State};
use nix::sys::stat::{Mode, umask};
use secrecy::{ExposeSecret, SecretString};

use self::{appliance::Appliance, further_server::SiteKey};
pub use self::{options::Install, uninstall::Uninstall, upgrade::Upgrade};
use crate::{
    backup,
    bundle::{read_public_key, refusing},
    config::{Config, ConfigFile, read_small_file},
    data_dir::{DataDir, replace_file},
    developer::output::print,
    host, join,
    roles::node::identity_path,
};

const LINES_IN_ERROR: usize = 20;

impl Install {
    pub async fn run(mut self, dir: &DataDir) -> Result<()> {
        let (host, _lock) = take_over_host()?;
        let key = self.signing_key(&host)?;
        let bundle = Archive::open(&self.bundle, &key).with_context(refusing(&self.bundle))?;
        let id = ReleaseId::of(&bundle.manifest().label).with_context(refusing(&self.bundle))?;
        say(&format!(
            "Bulkhead {id}, signed by the key {}",
            key.fingerprint()
        ));

        let earlier = host.state()?;
        if let Some(state) = &earlier {
            self.check_repeat(&host, state, &id, dir)?;
        }
        let role = self.complete(earlier.as_ref().map(|state| state.role), dir)?;
        let new = || State::new(role, dir.path().into());
        let mut state = earlier.clone().unwrap_or_else(new);
        if is_blank(dir) {
            state.is_restored = self.restore.is_some();
        }
        state.owes_recovery_key = role.has_server()
            && self.restore.is_none()
            && self.appliance_key.is_none()
            && (state.owes_recovery_key || !dir.recovery_key().exists());
        self.check_data(&state, earlier.is_some(), dir)?;
        let mut appliance = Appliance::new(state, self.planned_config(dir)?)?;

        let site_key = match &self.appliance_key {
            Some(file) => Some(SiteKey::checked(file, &appliance).await?),
            None => None,
        };
        checks::before_unpacking(&appliance, bundle.manifest(), &host, earlier.is_none())?;
        say("Verifying and unpacking the bundle");
        let accepted = async {
            let release = host.stage(bundle).with_context(refusing(&self.bundle))?;
            checks::of_release(&appliance, &release).await?;
            self.check_backup(&appliance, &release)?;
            self.confirm(&appliance)?;
            // The last thing that can be refused, since it spends the token.
            if let Some(token) = &self.token {
                dir.lay_out_node()?;
                join::enrol(dir, Some(token), None).await?;
            }
            Ok(release)
        };
        let release = accepted
            .await
            .or_else(|error| forget_unused(&host, error))?;

        host.save(&appliance.state)?;
        host.trust(&key)?;
        host.switch_to(&release)?;
        let finished = self.set_up(&host, &release, &mut appliance, site_key).await;
        finished.context("the installation is unfinished, and the same command will finish it")
    }

    async fn set_up(
        &self,
        host: &Installation,
        release: &Release,
        appliance: &mut Appliance,
        site_key: Option<SiteKey>,
    ) -> Result<()> {
        let dir = &appliance.dir.clone();
        packages::install(release, appliance)?;
        let user = host::service_user()?;
        host::gateway_user()?;
        if let Some(mut restore) = self.pending_restore(appliance, release) {
            say("Restoring the backup");
            run(&mut restore)?;
        }
        dir.lay_out(&user)?;
        if !dir.config().exists() {
            let text = self.fill_in(&release.read("bulkhead.toml")?);
            replace_file(&dir.config(), text.as_bytes(), 0o600)?;
        }
        if let Some(identity) = &self.identity {
            replace_file(&identity_path(dir), &read_small_file(identity)?, 0o600)?;
        }
        if let Some(key) = &site_key {
            key.adopt(dir, &user)?;
        }
        appliance.config = self.planned_config(dir)?;
        if self.restore.is_some() {
            // The restored configuration may call for others.
            packages::install(release, appliance)?;
        }

        units::install(release, appliance)?;
        appliance.start().await?;
        units::systemctl(["start", units::APPLIANCE])?;
        if !appliance.state.role.has_server() {
            return print("Bulkhead's node is installed, and reaches its server.");
        }
        replace_file(&dir.ca(), appliance.admin.ca().await?.as_bytes(), 0o644)?;
        if site_key.is_some() {
            further_server::check_what_it_shares(appliance).await?;
        }
        if appliance.state.owes_recovery_key {
            self.hand_over_recovery_key(release, appliance)?;
            appliance.state.owes_recovery_key = false;
            host.save(&appliance.state)?;
        }
        print(&appliance.welcome().await?)
    }

    fn pending_restore(&self, appliance: &Appliance, release: &Release) -> Option<Command> {
        let backup = self.restore.as_ref().filter(|_| is_blank(&appliance.dir))?;
        let mut command = appliance.command(release);
        command.arg("restore").arg(backup);
        command
            .arg("--recovery-key-file")
            .args(&self.recovery_key_file);
        Some(command)
    }

    fn check_backup(&self, appliance: &Appliance, release: &Release) -> Result<()> {
        if let Some(mut restore) = self.pending_restore(appliance, release) {
            say("Checking the backup");
            let age = packages::borrow(release, "age")?;
            run(restore
                .arg("--check")
                .env("PATH", age.path().join("usr/bin")))?;
        }
        Ok(())
    }

    fn signing_key(&self, host: &Installation) -> Result<PublicKey> {
        let key = read_public_key(&self.key)?;
        ensure!(
            host.trusted_key()?.is_none_or(|trusted| trusted == key),
            "this host trusts another key: `bulkhead bundle trust` replaces it"
        );
        Ok(key)
    }

    fn check_repeat(
        &self,
        host: &Installation,
        state: &State,
        id: &ReleaseId,
        dir: &DataDir,
    ) -> Result<()> {
        ensure!(
            state.upgrading_from.is_none(),
            "an upgrade was interrupted: run `bulkhead upgrade` again"
        );
        if let Some(installed) = host.current().map(|release| release.id()).transpose()? {
            ensure!(
                installed == *id,
                "Bulkhead {installed} is installed: `bulkhead upgrade` takes a newer bundle"
            );
        }
        ensure!(
            state.data_dir == dir.path(),
            "Bulkhead is installed with --data-dir {}",
            state.data_dir.display()
        );
        Ok(())
    }

    fn check_data(&self, state: &State, is_repeat: bool, dir: &DataDir) -> Result<()> {
        units::check_path(dir.path())?;
        if dir.path().exists() && !is_repeat {
            dir.lock()?;
        }
        if self.restore.is_some() && is_blank(dir) {
            backup::require_empty(dir)?;
        } else if self.restore.is_some() {
            ensure!(
                state.is_restored,
                "{} has an appliance already, and a backup needs an empty data directory: \
                 `bulkhead uninstall --delete-data` empties it",
                dir.path().display()
            );
        } else if let Some(file) = self
            .recovery_key_file
            .as_ref()
            .filter(|_| state.owes_recovery_key)
        {
            ensure!(
                !file.exists(),
                "{} exists: name a new file for the recovery key",
                file.display()
            );
            let parent = std::path::absolute(file)?.with_file_name(".");
            ensure!(
                parent.is_dir(),
                "there is no directory for {}",
                file.display()
            );
        }
        Ok(())
    }

    fn hand_over_recovery_key(&self, release: &Release, appliance: &Appliance) -> Result<()> {
        let key = run(appliance.command(release).args(["recovery-key", "issue"]))?;
        let key = SecretString::from(key);
        let place = match &self.recovery_key_file {
            Some(file) => {
                replace_file(
                    &std::path::absolute(file)?,
                    key.expose_secret().as_bytes(),
                    0o600,
                )?;
                format!("is in {}", file.display())
            }
            None => format!("is\n\n    {}", key.expose_secret()),
        };
        print(&format!(
            "\nThe recovery key {place}\nBackups open with nothing else, and the appliance has no copy. Keep it off this host."
        ))
    }
}

fn take_over_host() -> Result<(Installation, File)> {
    host::require_root()?;
    umask(Mode::S_IWGRP | Mode::S_IWOTH);
    let host = Installation::on_this_host();
    let lock = host.lock()?;
    Ok((host, lock))
}

/// The state of this host's installation, which must exist.
pub fn installed(host: &Installation) -> Result<State> {
    (host.state()?).context("Bulkhead is not installed here from a bundle: see `bulkhead install`")
}

/// Removes a release that was unpacked and then refused.
fn forget_unused<T>(host: &Installation, refusal: anyhow::Error) -> Result<T> {
    if let Err(error) = host.drop_unused_releases() {
        say(&format!("warning: {:#}", anyhow::Error::from(error)));
    }
    Err(refusal)
}

/// The file that the units read, whatever this process's environment says.
fn load_config(dir: &DataDir) -> Result<Config> {
    ConfigFile { path: None }.load(dir)
}

/// No server has run on it, and no restore into it has finished.
fn is_blank(dir: &DataDir) -> bool {
    !dir.has_server() || dir.restoring().exists()
}

/// Reports progress. A terminal that has gone must not stop the work.
fn say(line: &str) {
    let _ = writeln!(std::io::stderr(), "{line}");
}

/// Gives the program's output, or an error with the end of it.
fn run(command: &mut Command) -> Result<String> {
    let program = Path::new(command.get_program()).display().to_string();
    // Out of the reach of Ctrl-C, which would leave dpkg's work half done.
    let output = command.stdin(Stdio::null()).process_group(0).output();
    let output = output.with_context(|| format!("cannot run {program}"))?;
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|text| String::from_utf8_lossy(&text).into_owned());
    if !output.status.success() {
        let lines: Vec<_> = stdout.lines().chain(stderr.lines()).collect();
        let last = &lines[lines.len().saturating_sub(LINES_IN_ERROR)..];
        bail!(
            "{program} ended with {}:\n{}",
            output.status,
            last.join("\n")
        );
    }
    Ok(stdout)
}
