//! What the operator wants installed: from options, from questions, or from an earlier run.

use std::{net::SocketAddr, path::PathBuf};

use anyhow::{Result, anyhow, ensure};
use bulkhead_net::cluster::{Address, Token};
use bulkhead_node::NodeIdentity;
use bulkhead_offline_bundle::Role;
use clap::ValueEnum;
use secrecy::SecretString;

use super::{appliance::Appliance, dialogue::Dialogue, load_config};
use crate::{
    config::{Config, HostName},
    data_dir::DataDir,
    images::Vmm,
    join,
    roles::node::{WORKER_ADDRESS, identity_path},
};

const TEMPLATE: &str = include_str!("../../../packaging/bulkhead.toml");
const DEFAULT_SERVER_ADDRESS: &str = "0.0.0.0:8443";

#[derive(Debug, clap::Args)]
pub struct Install {
    pub(super) bundle: PathBuf,
    /// The signer's public key, whose fingerprint you have checked. Upgrades must match it too.
    #[arg(long, value_name = "PUBLIC_KEY")]
    pub(super) key: PathBuf,
    /// What this host runs [default: all-in-one]
    #[arg(long)]
    role: Option<RoleName>,
    /// Where to listen [default: 0.0.0.0:8443, or for a node alone 0.0.0.0:8444]
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,
    /// A name or address that clients use, for the certificate; can be repeated
    #[arg(long = "name", value_name = "NAME")]
    names: Vec<HostName>,
    /// Run sandboxes under software emulation, which is slow and no security boundary
    #[arg(long)]
    emulate: bool,
    /// For a node alone: from `bulkhead node token`, or - to read it from standard input
    #[arg(long = "token", value_name = "TOKEN", conflicts_with = "identity")]
    token_argument: Option<SecretString>,
    #[arg(skip)]
    pub(super) token: Option<Token>,
    /// For a node alone: where its servers are [default: as its token says]
    #[arg(long, value_name = "HOST:PORT")]
    server: Option<Address>,
    /// For a node alone, in place of a token: the file that `bulkhead node enrol` wrote on its server
    #[arg(long, value_name = "FILE")]
    pub(super) identity: Option<PathBuf>,
    /// For a further server of a site: a copy of `server/appliance.key` from one that it has
    #[arg(long, value_name = "FILE")]
    pub(super) appliance_key: Option<PathBuf>,
    /// Take the data and the configuration from a backup
    #[arg(long, value_name = "BACKUP", requires = "recovery_key_file")]
    #[arg(conflicts_with_all = ["names", "server", "identity", "token_argument", "appliance_key"])]
    pub(super) restore: Option<PathBuf>,
    /// Write the recovery key here, in place of printing it. With --restore, read it from here.
    #[arg(long, value_name = "PATH")]
    pub(super) recovery_key_file: Option<PathBuf>,
    #[command(flatten)]
    dialogue: Dialogue,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum RoleName {
    AllInOne,
    Server,
    Node,
}

impl From<RoleName> for Role {
    fn from(name: RoleName) -> Self {
        match name {
            RoleName::AllInOne => Self::AllInOne,
            RoleName::Server => Self::Server,
            RoleName::Node => Self::Node,
        }
    }
}

impl Install {
    /// Asks for what is not settled yet, and returns the role.
    pub(super) fn complete(&mut self, installed: Option<Role>, dir: &DataDir) -> Result<Role> {
        let dialogue = self.dialogue;
        self.token = (self.token_argument.as_ref().map(join::read_token)).transpose()?;
        let implied = self.token.as_ref().map(|_| Role::Node);
        let role = match self.role.map(Role::from).or(installed).or(implied) {
            Some(role) => role,
            None => dialogue
                .ask(
                    "This host is: all-in-one, server or node",
                    "all-in-one",
                    |answer| RoleName::from_str(answer, true).map_err(|error| anyhow!(error)),
                )?
                .into(),
        };
        ensure!(
            installed.is_none_or(|installed| installed == role),
            "this host is installed in another role: run `bulkhead uninstall` first"
        );
        if role.has_server() {
            ensure!(
                self.server.is_none() && self.identity.is_none() && self.token.is_none(),
                "--token, --server and --identity go with --role node"
            );
        } else {
            ensure!(self.restore.is_none(), "a backup is restored on a server");
            ensure!(
                self.appliance_key.is_none(),
                "only servers have the appliance key"
            );
            self.complete_identity(dir)?;
        }
        if !dir.config().exists() && self.restore.is_none() {
            self.ask_for_settings(role)?;
        }
        Ok(role)
    }

    fn complete_identity(&mut self, dir: &DataDir) -> Result<()> {
        let own = Some(identity_path(dir)).filter(|path| path.exists());
        let file = self.identity.as_ref().or(own.as_ref());
        let identity = file.map(|path| NodeIdentity::read(path)).transpose()?;
        if identity.is_none() && self.token.is_none() {
            let question = "The token from `bulkhead node token` (--token, or else --identity)";
            self.token = Some(self.dialogue.ask(question, "", required)?);
        }
        match (&mut self.token, &self.server) {
            (Some(token), Some(server)) => token.server = server.clone(),
            (_, None) if !dir.config().exists() => {
                let named = self.token.as_ref().map(|token| token.server.clone());
                self.server = named.or(identity.and_then(|identity| identity.server));
            }
            _ => {}
        }
        Ok(())
    }

    fn ask_for_settings(&mut self, role: Role) -> Result<()> {
        let dialogue = self.dialogue;
        if self.listen.is_none() {
            let default = match role {
                Role::Node => &WORKER_ADDRESS.to_string(),
                _ => DEFAULT_SERVER_ADDRESS,
            };
            self.listen = Some(dialogue.ask("Listen on", default, required)?);
        }
        if role == Role::Node && self.server.is_none() {
            self.server =
                Some(dialogue.ask("The server's address and port (--server)", "", required)?);
        }
        if role.has_server() && self.names.is_empty() {
            self.names = dialogue.ask(
                "Names that clients use, besides this host's own",
                "",
                |answer| {
                    let names = answer.split([' ', ',']).filter(|name| !name.is_empty());
                    names.map(required).collect()
                },
            )?;
        }
        Ok(())
    }

    /// An existing file is the operator's, so options may agree with it but not change it.
    pub(super) fn planned_config(&self, dir: &DataDir) -> Result<Config> {
        if !dir.config().exists() {
            return Config::parse(self.fill_in(TEMPLATE).as_bytes());
        }
        let config = load_config(dir)?;
        let listens = [config.listen, config.node.address];
        ensure!(
            (self.listen.is_none() || listens.contains(&self.listen))
                && (self.server.is_none() || config.node.server == self.server)
                && (!self.emulate || config.node.vmm == Some(Vmm::Qemu))
                && self.names.iter().all(|name| config.names.contains(name)),
            "{} says otherwise than these options: edit it, or leave them out",
            dir.config().display()
        );
        Ok(config)
    }

    /// Puts each chosen setting in the place of its example.
    pub(super) fn fill_in(&self, template: &str) -> String {
        let text = |value: &dyn ToString| toml::Value::from(value.to_string());
        let names: Vec<_> = self.names.iter().map(|name| text(name)).collect();
        let listen = if self.server.is_some() {
            "address"
        } else {
            "listen"
        };
        let address = self.listen.map(|address| text(&address));
        let settings = [
            (listen, address.or(Some(DEFAULT_SERVER_ADDRESS.into()))),
            ("server", self.server.as_ref().map(|address| text(address))),
            ("names", (!names.is_empty()).then(|| names.into())),
            ("vmm", self.emulate.then(|| "qemu".into())),
        ];
        let fill = |line: &str| {
            let chosen = settings.iter().find_map(|(name, value)| {
                let value = value
                    .as_ref()
                    .filter(|_| line.starts_with(&format!("#{name} = ")))?;
                Some(format!("{name} = {value}\n"))
            });
            chosen.unwrap_or_else(|| format!("{line}\n"))
        };
        template.lines().map(fill).collect()
    }

    pub(super) fn confirm(&self, appliance: &Appliance) -> Result<()> {
        let dir = appliance.dir.path().display();
        self.dialogue
            .confirm(&format!("Install Bulkhead, with its data in {dir}?"))
    }
}

fn required<T: std::str::FromStr<Err: std::fmt::Display>>(answer: &str) -> Result<T> {
    ensure!(!answer.is_empty(), "this is required");
    answer.parse().map_err(|error| anyhow!("{error}"))
}

#[cfg(test)]
mod tests {
    use bulkhead_net::{Authority, cluster::Pin};
    use bulkhead_protocol::Key;
    use clap::Parser;
    use secrecy::ExposeSecret;
    use time::OffsetDateTime;

    use super::*;

    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        install: Install,
    }

    fn install(options: &str) -> Install {
        Line::parse_from(format!("install b.tar --key k --unattended {options}").split_whitespace())
            .install
    }

    #[test]
    fn every_example_in_the_configuration_file_is_valid() {
        let uncomment = |line: &'static str| {
            line.strip_prefix('#')
                .filter(|rest| !rest.is_empty() && !rest.starts_with(' '))
        };
        let lines: Vec<_> = TEMPLATE
            .lines()
            .map(|line| uncomment(line).unwrap_or(line))
            .collect();
        let config = Config::parse(lines.join("\n").as_bytes()).unwrap();
        assert!(config.tls.is_some() && config.node.address.is_some());
    }

    #[test]
    fn options_fill_in_a_new_file_and_never_change_an_old_one() {
        let scratch = tempfile::tempdir().unwrap();
        let dir = DataDir::new(scratch.path().into()).unwrap();
        let mut first = install("--name a.example --name 192.0.2.7");
        assert_eq!(first.complete(None, &dir).unwrap(), Role::AllInOne);
        std::fs::write(dir.config(), first.fill_in(TEMPLATE)).unwrap();

        let config = first.planned_config(&dir).unwrap();
        assert_eq!(config.url(), "https://a.example:8443");
        assert_eq!(config.node.vmm, None);
        assert!(install("").planned_config(&dir).is_ok());
        for other in ["--emulate", "--listen 0.0.0.0:443", "--name b.example"] {
            assert!(install(other).planned_config(&dir).is_err(), "{other}");
        }
        assert!(
            install("--role server")
                .complete(Some(Role::AllInOne), &dir)
                .is_err()
        );
        let error = install("--role node").complete(None, &dir).unwrap_err();
        assert!(error.to_string().contains("--identity"), "{error}");
    }

    #[test]
    fn a_token_makes_a_worker_of_the_server_that_it_names() {
        let scratch = tempfile::tempdir().unwrap();
        let dir = DataDir::new(scratch.path().into()).unwrap();
        let ca = Authority::generate("test", OffsetDateTime::now_utc()).unwrap();
        let token = Token {
            server: "site.example:443".parse().unwrap(),
            pin: Pin::of(ca.certificate()).unwrap(),
            secret: Key::random(),
        };
        let option = format!("--token {}", token.encode().expose_secret());
        for (more, server) in [("", "site.example:443"), ("--server b:1", "b:1")] {
            let mut worker = install(&format!("{option} {more}"));
            assert_eq!(worker.complete(None, &dir).unwrap(), Role::Node);
            let node = worker.planned_config(&dir).unwrap().node;
            assert_eq!(node.address, Some(WORKER_ADDRESS));
            assert_eq!(node.server.unwrap().to_string(), server);
            assert_eq!(worker.token.unwrap().server.to_string(), server);
        }
        let mut server = install(&format!("{option} --role server"));
        assert!(server.complete(None, &dir).is_err());
    }
}
