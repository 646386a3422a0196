//! `bulkhead server`: starts as root, and gives that up before it serves anything.

use std::{
    io::{self, ErrorKind},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener},
};

use anyhow::{Context, Result, anyhow};
use bulkhead_server::SiteCertificate;
use nix::sys::signal::Signal;
use tokio::runtime::Builder;

use super::{
    RoleOptions,
    confine::{confine, inner_dir},
    postgres,
};
use crate::{
    config::{Config, ConfigFile, read_small_file},
    data_dir::DataDir,
    host::service_user,
    signals::stop_token,
};

#[derive(Debug, clap::Args)]
pub struct Server {
    /// Where to serve HTTPS [default: `listen` in the configuration, or 127.0.0.1:8443]
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,
    #[command(flatten)]
    config: ConfigFile,
    #[command(flatten)]
    role: RoleOptions,
}

impl Server {
    pub fn run(self, dir: &DataDir) -> Result<()> {
        self.role.begin()?;
        let config = self.config.load(dir)?;
        let certificate = site_certificate(&config)?;
        let sandbox_domain = config.sandbox_domain()?;
        let listen = self.listen.unwrap_or(config.listen());
        let listener = TcpListener::bind(listen).map_err(|error| listen_error(listen, &error))?;
        listener.set_nonblocking(true)?;

        let user = service_user()?;
        dir.lay_out(&user)?;
        self.config.mark_in_use(dir)?;
        let inner = inner_dir()?;
        let (key_file, pkcs11) = (config.key_file(&inner.server())?, config.modules());
        let access = config.module_access()?;
        let mut parts = vec![dir.server(), dir.store()];
        let database = config.database_url.map(|url| url.0).unwrap_or_else(|| {
            parts.push(postgres::socket_dir(dir));
            postgres::connect_options(&inner)
        });
        confine(dir, &parts, &user, &access)?;
        self.role.die_with_supervisor(Signal::SIGKILL)?;

        let config = bulkhead_server::Config {
            dir: inner.server(),
            key_file,
            pkcs11,
            store_dir: inner.store(),
            database,
            names: config.names.iter().map(ToString::to_string).collect(),
            sandbox_domain,
            certificate,
        };
        super::runtime(Builder::new_multi_thread())?.block_on(async {
            let listener = tokio::net::TcpListener::from_std(listener)?;
            let (portal, stop) = (bulkhead_web::router, stop_token()?);
            Ok(bulkhead_server::run(config, portal, listener, stop).await?)
        })
    }
}

pub fn site_certificate(config: &Config) -> Result<Option<SiteCertificate>> {
    let Some(tls) = &config.tls else {
        return Ok(None);
    };
    let site = SiteCertificate {
        chain: read_small_file(&tls.certificate)?,
        key: read_small_file(&tls.key)?.into(),
    };
    site.identity().check().with_context(|| {
        let (certificate, key) = (tls.certificate.display(), tls.key.display());
        format!("cannot use the HTTPS certificate {certificate} with the key {key}")
    })?;
    Ok(Some(site))
}

pub fn listen_error(address: SocketAddr, error: &io::Error) -> anyhow::Error {
    let reason = match error.kind() {
        ErrorKind::AddrInUse => "the port is in use".to_owned(),
        ErrorKind::AddrNotAvailable => "this host has no such address".to_owned(),
        _ => error.to_string(),
    };
    anyhow!("cannot listen on {address}: {reason}; choose another with --listen")
}

/// Where a client on this host reaches a server that listens on `address`.
pub fn reachable(mut address: SocketAddr) -> SocketAddr {
    match address.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
        _ => {}
    }
    address
}
