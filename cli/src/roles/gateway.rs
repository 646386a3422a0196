//! `bulkhead gateway`, which a node starts for itself. It starts as root, and gives that up before
//! it sees anything of a guest.

use std::{env, ffi::OsString, io, os::fd::AsFd, path::Path, process};

use anyhow::Result;
use bulkhead_node::{GatewayCommand, relay_socket};
use clap::ValueEnum;
use nix::sys::signal::Signal;
use tokio::runtime::Builder;
use tokio_util::sync::CancellationToken;

use super::{
    RoleOptions, allocator,
    confine::{Access, confine, inner_dir},
};
use crate::{
    data_dir::{DataDir, make_dir},
    host::gateway_user,
    logging::FILTER_VARIABLE,
};

/// For a node that was itself started with `role`.
pub fn command(dir: &DataDir, role: &RoleOptions) -> GatewayCommand {
    let mut arguments: Vec<OsString> = vec![
        "gateway".into(),
        "--data-dir".into(),
        dir.path().into(),
        format!("--supervisor={}", process::id()).into(),
    ];
    let format = role.logging.format.and_then(|f| f.to_possible_value());
    arguments.extend(format.map(|format| format!("--log-format={}", format.get_name()).into()));
    let env = env::vars_os().filter(|(name, _)| name == FILTER_VARIABLE);
    GatewayCommand {
        arguments,
        env: env.chain([allocator::thread_caches()]).collect(),
    }
}

pub fn run(dir: &DataDir, role: &RoleOptions) -> Result<()> {
    role.begin()?;
    let orders = io::stdin().as_fd().try_clone_to_owned()?;
    let (relay, user) = (relay_socket(&dir.node()), gateway_user()?);
    let owner = (user.uid.as_raw(), user.gid.as_raw());
    make_dir(&bulkhead_gateway::journal_dir(&relay), owner, 0o700)?;
    let parts = Vec::from_iter(relay.parent().map(Path::to_owned));
    confine(dir, &parts, &user, &Access::default())?;
    role.die_with_supervisor(Signal::SIGKILL)?;

    let relay = relay_socket(&inner_dir()?.node());
    let serving = bulkhead_gateway::run(orders, relay, CancellationToken::new());
    // It starts threads of its own for the sandboxes.
    Ok(super::runtime(Builder::new_current_thread())?.block_on(serving)?)
}
