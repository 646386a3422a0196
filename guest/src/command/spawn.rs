//! Starts a command's shell.

use std::{
    fs, io,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process,
    time::{SystemTime, UNIX_EPOCH},
};

use bulkhead_protocol::guest::{CommandInfo, CommandSpec, Failure, FailureKind};
use nix::errno::Errno;

use super::{
    environment,
    stdio::{self, Input, Outputs},
};
use crate::{
    account::{Account, Accounts, read_settings},
    failure::{Context, Result, invalid},
    image, kernel,
    wake::Identity,
    workload::Cgroup,
};

const SHELLS: [&str; 3] = ["/bin/bash", "/usr/bin/bash", "/bin/sh"];

pub fn spawn(
    spec: &CommandSpec,
    identity: &Identity,
    cgroup: &Cgroup,
) -> Result<(CommandInfo, Option<Input>, Outputs)> {
    let account = Accounts::load().find(spec.user.as_deref())?;
    let settings = image::settings();
    let workdir = (settings.workdir.as_deref()).filter(|dir| Path::new(dir).is_dir());
    let cwd = working_directory(&account, spec.cwd.as_deref().or(workdir))?;
    let shell = shell(&account, spec.line.is_none())?;
    let image_env = read_settings("/etc/environment").unwrap_or_default();

    let mut command = process::Command::new(shell);
    let name = shell.file_name().unwrap_or_default().display();
    command.args(spec.login.then_some("-l"));
    match &spec.line {
        Some(line) => command.arg0(name.to_string()).args(["-c", "--", line]),
        // The dash asks for a login shell.
        None => command.arg0(format!("-{name}")),
    };
    command.env_clear();
    command.envs(environment::layer(
        &account, shell, &image_env, &settings, identity, spec,
    ));
    let (input, outputs) = stdio::connect(&mut command, spec, &account)
        .context("connect the command's input and output")?;

    let on_terminal = spec.terminal.is_some();
    // The daemon's reaper waits for the child.
    let child = kernel::confine(
        &mut command,
        cgroup.entrance()?,
        &account,
        &cwd,
        on_terminal,
    )
    .and_then(|()| command.spawn())
    .context(format_args!(
        "run {} as {} in {}",
        shell.display(),
        account.name,
        cwd.display()
    ))?;

    let line = spec.line.as_deref().unwrap_or_default();
    let now = SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default();
    let info = CommandInfo {
        id: spec.id,
        pid: child.id(),
        line: line[..line.floor_char_boundary(CommandInfo::LINE_BYTES)].to_owned(),
        user: account.name,
        cwd: spec.cwd.clone(),
        terminal: on_terminal,
        started_unix_micros: now.as_micros().try_into().unwrap_or(u64::MAX),
        output_bytes: 0,
        exit: None,
    };
    Ok((info, input, outputs))
}

fn working_directory(account: &Account, cwd: Option<&str>) -> Result<PathBuf> {
    let Some(cwd) = cwd else {
        return Ok(if account.home.is_dir() {
            account.home.clone()
        } else {
            "/".into()
        });
    };
    let cwd = account.resolve(cwd)?;
    fs::metadata(&cwd)
        .and_then(|found| {
            found
                .is_dir()
                .then_some(())
                .ok_or(io::Error::from(Errno::ENOTDIR))
        })
        .at("work in", &cwd)
        .map_err(|failure| Failure::new(FailureKind::Invalid, failure.message))?;
    Ok(cwd)
}

/// A line means the same for every user; only a login gets the account's own shell.
fn shell(account: &Account, login: bool) -> Result<&Path> {
    let refuses_logins = account.shell.ends_with("nologin") || account.shell.ends_with("false");
    let own = (login && !refuses_logins).then_some(account.shell.as_path());
    own.into_iter()
        .chain(SHELLS.map(Path::new))
        .find(|shell| shell.is_file())
        .ok_or_else(|| invalid("the sandbox has neither /bin/bash nor /bin/sh"))
}
