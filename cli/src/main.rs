//! The `bulkhead` binary: every role of an appliance, and the operator's and developer's commands.

mod admin;
mod backup;
mod bundle;
mod config;
mod data_dir;
mod developer;
mod doctor;
mod host;
mod images;
mod install;
mod join;
mod key_config;
mod logging;
mod manual;
mod roles;
mod signals;
mod support;
mod template;
mod up;

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::{
    Parser, Subcommand,
    builder::{OsStringValueParser, TypedValueParser},
};

use crate::data_dir::DataDir;

/// `EX_CONFIG`, upon which the node's systemd unit is not restarted.
const REVOKED_STATUS: u8 = 78;

/// Runs AI agents' code in microVMs
#[derive(Debug, Parser)]
#[command(version)]
struct Arguments {
    /// The appliance's data directory
    #[arg(
        long,
        global = true,
        env = "BULKHEAD_DATA_DIR",
        value_name = "DIR",
        default_value = "/var/lib/bulkhead"
    )]
    #[arg(value_parser = OsStringValueParser::new().try_map(DataDir::new))]
    data_dir: DataDir,
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Run a whole appliance on this host
    Up(up::Up),
    /// Say what this host lacks, and how to mend it
    Doctor(doctor::Doctor),
    /// Collect what support needs into one file, with no secret and nothing of a tenant
    SupportBundle(support::SupportBundle),
    /// Build templates from images, or carry them to an appliance that has no network
    #[command(subcommand)]
    Template(template::Command),
    /// Build the guest kernel and the templates, if they are missing
    Prepare(images::GuestOptions),
    #[command(flatten)]
    Developer(developer::Command),
    #[command(flatten)]
    Admin(admin::Command),
    #[command(flatten)]
    Backup(backup::Command),
    /// Print a one-time link that signs in to the portal without single sign-on
    LoginLink(admin::LoginLink),
    /// Manage the hosts that run sandboxes
    #[command(subcommand)]
    Node(NodeCommand),
    /// Install an appliance on this host from an offline bundle, as systemd services
    Install(Box<install::Install>),
    /// Upgrade the installed appliance from a newer bundle, and roll back if that fails
    Upgrade(install::Upgrade),
    /// Remove the installed appliance, and keep its data
    Uninstall(install::Uninstall),
    #[command(subcommand, hide = true)]
    Service(install::service::Command),
    /// Verify offline bundles, and replace the key that they must be signed with
    #[command(subcommand)]
    Bundle(bundle::Command),
    /// Print the script that completes this program's arguments in a shell
    Completions { shell: clap_complete::Shell },
    /// Write this program's man pages into a directory
    ManPages { dir: PathBuf },
    /// Run the server alone (`up` does this for you)
    Server(roles::server::Server),
    #[command(hide = true)]
    Postgres(roles::RoleOptions),
    #[command(hide = true)]
    Gateway(roles::RoleOptions),
    #[command(name = bulkhead_kms::pkcs11::HELPER_COMMAND, hide = true)]
    Pkcs11Helper,
}

#[derive(Debug, Subcommand)]
enum NodeCommand {
    #[command(flatten)]
    Admin(admin::NodeCommand),
    /// Enrol this host with a token, and run its node
    Join(join::Join),
    /// Write an identity for `bulkhead install --identity`, in place of a token
    Enrol(roles::node::Enrol),
    /// Run this host's node alone (`up` does this for you)
    Run(roles::node::Node),
    #[command(hide = true)]
    Watchdog(roles::RoleOptions),
}

fn main() -> ExitCode {
    let Arguments { data_dir, command } = Arguments::parse();
    let is_role = matches!(
        command,
        Command::Server(_) | Command::Gateway(_) | Command::Node(NodeCommand::Run(_))
    );
    command.run(&data_dir).unwrap_or_else(|error| {
        if is_role && tracing::enabled!(tracing::Level::ERROR) {
            tracing::error!("{error:#}");
        } else {
            developer::complain(&error);
        }
        match roles::node::is_revoked(&error) {
            true => REVOKED_STATUS.into(),
            false => ExitCode::FAILURE,
        }
    })
}

impl Command {
    fn run(self, dir: &DataDir) -> Result<ExitCode> {
        match self {
            Self::Developer(command) => return block_on(command.run()),
            Self::Doctor(doctor) => return block_on(doctor.run(dir)),
            Self::Up(up) => block_on(up.run(dir)),
            Self::SupportBundle(bundle) => block_on(bundle.run(dir)),
            Self::Template(command) => return block_on(command.run(dir)),
            Self::Prepare(guests) => block_on(images::prepare(&guests)),
            Self::Admin(command) => block_on(command.run(dir.path())),
            Self::Backup(command) => block_on(command.run(dir)),
            Self::Install(install) => block_on(install.run(dir)),
            Self::Upgrade(upgrade) => block_on(upgrade.run()),
            Self::Uninstall(uninstall) => block_on(uninstall.run()),
            Self::Service(command) => block_on(command.run(dir)),
            Self::Bundle(command) => block_on(command.run()),
            Self::Completions { shell } => manual::print_completions(shell),
            Self::ManPages { dir } => manual::write_man_pages(&dir),
            Self::LoginLink(command) => block_on(command.run(dir)),
            Self::Node(NodeCommand::Admin(command)) => {
                block_on(command.run(&admin::Client::new(dir.path())))
            }
            Self::Node(NodeCommand::Join(join)) => block_on(join.run(dir)),
            Self::Node(NodeCommand::Enrol(enrol)) => block_on(enrol.run(dir)),
            Self::Node(NodeCommand::Watchdog(role)) => block_on(roles::node::watchdog(dir, &role)),
            // The roles confine themselves before they start any thread.
            Self::Node(NodeCommand::Run(node)) => node.run(dir),
            Self::Pkcs11Helper => Ok(bulkhead_kms::pkcs11::serve()?),
            Self::Server(server) => server.run(dir),
            Self::Gateway(options) => roles::gateway::run(dir, &options),
            Self::Postgres(options) => roles::postgres::run(dir, &options),
        }?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Runs a command, and every task that it spawns, on the main thread.
fn block_on<T>(command: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(command);
    // A read of standard input may never return.
    runtime.shutdown_background();
    outcome
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn no_arguments_clash() {
        super::Arguments::command().debug_assert();
    }
}
