//! Gives a restored guest the time, its own randomness, its name and whom to trust.

use std::{
    fs::{self, File, OpenOptions},
    io,
    os::unix::fs::FileExt,
    path::Path,
    time::Duration,
};

use bulkhead_protocol::{Env, SandboxId, guest::Wake};
use nix::{
    time::{ClockId, clock_settime},
    unistd::sethostname,
};

use crate::{
    account::read_settings,
    failure::{Context, Result, tolerate},
    kernel, trust,
};

const ENVIRON: &str = "/run/bulkhead/environ";
const HOSTS: &str = "/etc/hosts";
const DEFAULT_HOSTS: &str = "127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n";
/// Marks the one line of `/etc/hosts` that is ours.
const MARK: &str = "# this sandbox";

/// Which sandbox this guest is. One that has only booted is none yet.
#[derive(Debug, Default)]
pub struct Identity {
    pub sandbox: Option<SandboxId>,
    pub env: Env,
}

/// `random` is the device of the kernel's generator.
pub fn apply(wake: Wake, random: &File) -> Result<Identity> {
    set_clock(wake.unix_micros)?;
    kernel::reseed(random, wake.entropy.expose()).context("reseed the random generator")?;
    set_host_name(wake.sandbox.as_str())?;
    tolerate(trust::install(&wake.authorities));
    tolerate(publish(wake.sandbox, &wake.env).at("write", ENVIRON));
    Ok(Identity {
        sandbox: Some(wake.sandbox),
        env: wake.env,
    })
}

/// For programs that started with the template, before there was a sandbox. Every user's commands
/// get these variables anyway. `/run` is in memory, and the file has the form of `/proc/PID/environ`.
fn publish(sandbox: SandboxId, env: &Env) -> io::Result<()> {
    let id = ("BULKHEAD_SANDBOX_ID", sandbox.as_str());
    let pairs = std::iter::once(id).chain(env.iter());
    let text: String = pairs
        .flat_map(|(name, value)| [name, "=", value, "\0"])
        .collect();
    let unfinished = format!("{ENVIRON}.new");
    fs::create_dir_all(Path::new(ENVIRON).with_file_name(""))?;
    fs::write(&unfinished, text)?;
    fs::rename(unfinished, ENVIRON)
}

pub fn set_clock(unix_micros: u64) -> Result<()> {
    let now = Duration::from_micros(unix_micros);
    clock_settime(ClockId::CLOCK_REALTIME, now.into()).context("set the clock")
}

pub fn set_host_name(name: &str) -> Result<()> {
    sethostname(name).context("set the host name")?;
    tolerate(list_in_hosts(name).at("update", HOSTS));
    Ok(())
}

/// `sudo` looks the host name up. The file is overwritten in place, which works on a full disk.
fn list_in_hosts(name: &str) -> io::Result<()> {
    let old = match read_settings(HOSTS) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
        outcome => outcome?,
    };
    let new = hosts_with(&old, name);
    if new == old {
        return Ok(());
    }
    let mut options = OpenOptions::new();
    let file = options.read(true).write(true).create(true).open(HOSTS)?;
    file.write_all_at(new.as_bytes(), 0)?;
    if new.len() < old.len() {
        file.set_len(new.len() as u64)?;
    }
    Ok(())
}

fn hosts_with(hosts: &str, name: &str) -> String {
    let hosts = if hosts.trim().is_empty() {
        DEFAULT_HOSTS
    } else {
        hosts
    };
    let ours = format!("127.0.1.1 {name} {MARK}");
    let theirs = hosts.lines().filter(|line| !line.ends_with(MARK));
    theirs
        .chain([ours.as_str()])
        .flat_map(|line| [line, "\n"])
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_name_replaces_the_old_and_keeps_the_other_lines() {
        let edited = hosts_with("127.0.0.1 localhost", "parent") + "10.0.0.1 db\n";
        assert_eq!(
            hosts_with(&edited, "fork"),
            "127.0.0.1 localhost\n10.0.0.1 db\n127.0.1.1 fork # this sandbox\n"
        );
    }

    #[test]
    fn an_empty_file_gains_localhost() {
        assert!(hosts_with("", "a").starts_with("127.0.0.1 localhost\n"));
    }
}
