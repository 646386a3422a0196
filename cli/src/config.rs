//! The optional configuration file.

use std::{
    collections::BTreeMap,
    fmt,
    fs::{self, File},
    io::{self, Read},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    num::NonZeroU64,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    str::FromStr,
};

use anyhow::{Context, Result, anyhow};
use bulkhead_net::{Authority, cluster::Address};
use bulkhead_server::{PgConnectOptions, SandboxDomain};
use serde::Deserialize;

use crate::{
    data_dir::DataDir,
    images::Vmm,
    key_config::{Holder, Pkcs11},
};

const DEFAULT_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 8443);
const MAX_FILE_BYTES: u64 = 1024 * 1024;
const IN_USE_LINK: &str = "configuration";

#[derive(Debug, Clone, clap::Args)]
pub struct ConfigFile {
    /// The configuration file [default: bulkhead.toml in the data directory, if it exists]
    #[arg(long = "config", env = "BULKHEAD_CONFIG", value_name = "FILE")]
    pub path: Option<PathBuf>,
}

impl ConfigFile {
    pub fn find(&self, dir: &DataDir) -> Option<PathBuf> {
        let default = || Some(dir.config()).filter(|path| path.exists());
        self.path.clone().or_else(default)
    }

    /// Leaves a link to the file, for [`Self::or_in_use`].
    pub fn mark_in_use(&self, dir: &DataDir) -> Result<()> {
        let link = dir.run().join(IN_USE_LINK);
        if link.is_symlink() {
            fs::remove_file(&link)?;
        }
        let path = self.path.as_ref().map(std::path::absolute).transpose()?;
        path.map_or(Ok(()), |path| symlink(path, &link))
            .with_context(|| format!("cannot make {}", link.display()))
    }

    /// Unless a file is named, the one that the server last started with.
    pub fn or_in_use(&self, dir: &DataDir) -> Self {
        let in_use = || fs::read_link(dir.run().join(IN_USE_LINK)).ok();
        let path = self.path.clone().or_else(in_use);
        Self { path }
    }

    pub fn load(&self, dir: &DataDir) -> Result<Config> {
        let Some(path) = self.find(dir) else {
            return Ok(Config::default());
        };
        let mut config = Config::parse(&read_small_file(&path)?)
            .with_context(|| format!("there is a mistake in {}", path.display()))?;
        let tls = config
            .tls
            .iter_mut()
            .flat_map(|tls| [&mut tls.certificate, &mut tls.key]);
        let holders = config
            .appliance_key
            .iter_mut()
            .chain(&mut config.previous_appliance_key);
        for file in tls.chain(holders.flat_map(|holder| &mut holder.credential_file)) {
            *file = path.parent().unwrap_or(&path).join(&file);
        }
        Ok(config)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub listen: Option<SocketAddr>,
    /// An outside PostgreSQL, in place of the private one.
    pub database_url: Option<DatabaseUrl>,
    /// More names for the certificate that the appliance makes for itself.
    pub names: Vec<HostName>,
    /// With wildcard DNS, each port of each sandbox has a host name under this.
    pub sandbox_domain: Option<String>,
    pub tls: Option<Tls>,
    pub node: Node,
    /// The PKCS#11 modules that may be loaded, by name.
    pub pkcs11: BTreeMap<String, Pkcs11>,
    /// Without it, the appliance key is a plain file.
    pub appliance_key: Option<Holder>,
    /// For one start, when the appliance key moves away from this holder.
    pub previous_appliance_key: Option<Holder>,
}

/// The site's own certificate. Relative paths start at the configuration file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Node {
    pub memory_mib: Option<NonZeroU64>,
    pub reserve_mib: Option<u64>,
    pub vmm: Option<Vmm>,
    /// For a node on a host of its own: where the servers are, if not where its token said.
    pub server: Option<Address>,
    /// Where the node listens for them.
    pub address: Option<SocketAddr>,
}

/// A name or an address that a certificate can hold.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct HostName(String);

impl TryFrom<String> for HostName {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        let name = Authority::can_certify(&name).then_some(Self(name));
        name.ok_or("expected a host's name or address, with no scheme or port")
    }
}

impl FromStr for HostName {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        name.to_owned().try_into()
    }
}

impl fmt::Display for HostName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct DatabaseUrl(pub PgConnectOptions);

impl TryFrom<String> for DatabaseUrl {
    type Error = &'static str;

    fn try_from(url: String) -> Result<Self, Self::Error> {
        let is_postgres = ["postgres://", "postgresql://"]
            .iter()
            .any(|scheme| url.starts_with(scheme));
        let options = url.parse().ok().filter(|_| is_postgres);
        options
            .map(Self)
            .ok_or("expected a URL like postgres://USER:PASSWORD@HOST/DATABASE")
    }
}

impl Config {
    pub fn listen(&self) -> SocketAddr {
        self.listen.unwrap_or(DEFAULT_ADDRESS)
    }

    pub fn sandbox_domain(&self) -> Result<Option<SandboxDomain>> {
        let names: Vec<_> = self.names.iter().map(ToString::to_string).collect();
        let domain = self.sandbox_domain.as_deref();
        Ok(domain
            .map(|text| SandboxDomain::new(text, &names))
            .transpose()?)
    }

    /// Where a browser finds the server.
    pub fn url(&self) -> String {
        let listen = self.listen();
        let name = self.names.iter().find(|name| !name.0.starts_with('*'));
        let host = match name {
            Some(name) => name.to_string(),
            None if !listen.ip().is_unspecified() => listen.ip().to_string(),
            None => nix::unistd::gethostname()
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned(),
        };
        match host.parse() {
            Ok(address) => format!("https://{}", SocketAddr::new(address, listen.port())),
            Err(_) => format!("https://{host}:{}", listen.port()),
        }
    }

    pub fn parse(file: &[u8]) -> Result<Self> {
        // An error gives the line's number and not its text, which may hold a password.
        let line_at = |offset| {
            file.iter()
                .take(offset)
                .filter(|&&byte| byte == b'\n')
                .count()
                + 1
        };
        let text = str::from_utf8(file).map_err(|error| {
            anyhow!(
                "line {}: save the file as UTF-8",
                line_at(error.valid_up_to())
            )
        })?;
        let config: Self = toml::from_str(text).map_err(|error| {
            let line = line_at(error.span().map_or(0, |span| span.start));
            anyhow!("line {line}: {}", error.message())
        })?;
        config.sandbox_domain()?;
        Ok(config)
    }
}

/// Reads the configuration, or a file that it names.
pub fn read_small_file(path: &Path) -> Result<Vec<u8>> {
    let content = File::open(path).and_then(read_small);
    content.with_context(|| format!("cannot read {}", path.display()))
}

/// `-` is standard input.
pub fn read_small_file_or_stdin(path: &Path) -> Result<Vec<u8>> {
    match path.to_str() {
        Some("-") => read_small(io::stdin()).context("cannot read standard input"),
        _ => read_small_file(path),
    }
}

pub fn read_small(source: impl Read) -> io::Result<Vec<u8>> {
    let mut content = Vec::new();
    let mut source = source.take(MAX_FILE_BYTES + 1);
    source.read_to_end(&mut content)?;
    match source.limit() {
        0 => Err(io::Error::other("it is larger than 1 MiB")),
        _ => Ok(content),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mistake(file: &[u8]) -> String {
        Config::parse(file).err().unwrap().to_string()
    }

    #[test]
    fn a_file_from_windows_is_read() {
        let file = "\u{feff}names = ['a.example']\r\n[node]\r\nmemory_mib = 2048\r\n";
        let config = Config::parse(file.as_bytes()).unwrap();
        assert_eq!(config.names, ["a.example".parse().unwrap()]);
        assert_eq!(config.node.memory_mib, NonZeroU64::new(2048));
    }

    #[test]
    fn a_mistake_names_its_line() {
        for (file, expected) in [
            (
                &b"\n[node]\nmemory = 1"[..],
                "line 3: unknown field `memory`",
            ),
            (b"[node]\nmemory_mib = 0", "line 2: invalid value"),
            (
                b"\n\n[tls]\nkey = 'k'",
                "line 3: missing field `certificate`",
            ),
            (b"\ndatabase_url = 'mysql://db/x'", "line 2: expected a URL"),
            (b"\nlisten = '8443'", "line 2: invalid socket address"),
            (b"\nnames = ['https://a']", "line 2: expected a host's name"),
            (b"[node]\r\nvmm = 'auto'", "line 2: unknown variant `auto`"),
            (
                b"names = ['a.corp.test']\nsandbox_domain = 'b.corp.test'",
                "pages under `sandbox_domain` could set cookies for a.corp.test",
            ),
            (b"\xff\xfen\0", "line 1: save the file as UTF-8"),
        ] {
            assert!(mistake(file).starts_with(expected), "{}", mistake(file));
        }
    }

    #[test]
    fn a_mistake_does_not_show_the_password() {
        for line in [
            "'postgres://u:hunter2@db:port/x'",
            "'postgres://u:hunter2@db",
        ] {
            assert!(!mistake(format!("database_url = {line}").as_bytes()).contains("hunter2"));
        }
    }

    #[test]
    fn an_endless_file_is_refused() {
        let error = read_small_file(Path::new("/dev/zero")).unwrap_err();
        assert!(format!("{error:#}").contains("larger than 1 MiB"));
    }
}
