//! A real S3 server: Garage, behind TLS from a private CA.

use std::{
    env,
    fs::{self, File},
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener},
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::{Arc, Mutex},
    thread,
};

use bulkhead_net::Authority;
use bulkhead_store::{Address, Credentials, Settings};
use nix::{
    sched::{CloneFlags, setns},
    sys::signal::Signal,
};
use serde_json::Value;
use time::{Duration, OffsetDateTime};
use tokio::{io::copy_bidirectional, net::UnixStream, runtime};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{Finished, Process, isolation::assert_isolated, scratch_dir, until};

const BUCKET: &str = "snapshots";
const REGION: &str = "test";

/// Dropping it kills it.
#[derive(Debug)]
pub struct S3 {
    pub address: SocketAddr,
    pub key_id: String,
    pub secret: String,
    dir: PathBuf,
    /// A network namespace, as a path under `/proc`.
    namespace: PathBuf,
    rpc: SocketAddr,
    process: Mutex<Option<Child>>,
    _front: DropGuard,
}

impl S3 {
    /// On loopback.
    pub async fn start() -> Self {
        assert_isolated();
        let own = format!("/proc/{}/ns/net", std::process::id());
        Self::start_in(own, Ipv4Addr::LOCALHOST.into()).await
    }

    /// On an address of a network namespace, whose loopback must be up.
    pub async fn start_in(namespace: impl Into<PathBuf>, ip: IpAddr) -> Self {
        let (dir, namespace) = (scratch_dir(), namespace.into());
        let bind = || {
            setns(File::open(&namespace).unwrap(), CloneFlags::CLONE_NEWNET).unwrap();
            [ip, Ipv4Addr::LOCALHOST.into()].map(|ip| TcpListener::bind((ip, 0)).unwrap())
        };
        let [front, rpc] = thread::scope(|scope| scope.spawn(bind).join().unwrap());
        let random = || format!("{:032x}{:032x}", fastrand::u128(..), fastrand::u128(..));
        let s3 = Self {
            address: front.local_addr().unwrap(),
            key_id: format!("GK{}", &random()[..24]),
            secret: random(),
            rpc: rpc.local_addr().unwrap(),
            process: Mutex::default(),
            _front: serve_tls(front, &dir),
            dir,
            namespace,
        };
        drop(rpc);
        let (rpc, rpc_secret, key_id, secret) = (s3.rpc, random(), &s3.key_id, &s3.secret);
        let config = format!(
            "metadata_dir = 'meta'\ndata_dir = 'data'\ndb_engine = 'sqlite'\n\
             replication_factor = 1\ncompression_level = 'none'\n\
             rpc_bind_addr = '{rpc}'\nrpc_public_addr = '{rpc}'\nrpc_secret = '{rpc_secret}'\n\
             [s3_api]\ns3_region = '{REGION}'\napi_bind_addr = '/proc/self/cwd/s3.sock'\n"
        );
        fs::write(s3.dir.join("garage.toml"), config).unwrap();
        let credentials = format!("aws_access_key_id = {key_id}\naws_secret_access_key = {secret}");
        fs::write(s3.dir.join("credentials"), credentials).unwrap();

        s3.restart().await;
        let node = s3.garage("node id --quiet").await;
        for step in [
            format!("layout assign --zone here --capacity 100G {}", &node[..16]),
            "layout apply --version 1".into(),
            format!("key import --yes {key_id} {secret}"),
            format!("bucket create {BUCKET}"),
            format!("bucket allow --read --write --key {key_id} {BUCKET}"),
        ] {
            s3.garage(&step).await;
        }
        s3
    }

    /// Starts it again on the same address, with its data.
    pub async fn restart(&self) {
        self.stop();
        let log = self.dir.join("garage.log");
        let output = File::options()
            .create(true)
            .append(true)
            .open(&log)
            .unwrap();
        let mut server = self.command("server");
        server.stdout(output.try_clone().unwrap()).stderr(output);
        *self.process.lock().unwrap() = Some(server.spawn().unwrap());
        until("Garage to listen", async || {
            let ended = self.process.lock().unwrap().as_mut().unwrap().try_wait();
            let log = fs::read_to_string(&log);
            assert_eq!(ended.unwrap(), None, "`make test` installs Garage: {log:?}");
            let mut status = self.command("status").into();
            connect(&self.dir).await.is_ok() && Finished::of(&mut status).await.code == Some(0)
        })
        .await;
    }

    /// Kills it. Connections are closed from then on.
    pub fn stop(&self) {
        if let Some(mut process) = self.process.lock().unwrap().take() {
            let _ = process.kill();
            let _ = process.wait();
        }
    }

    /// Leaves every request hanging until [`Self::thaw`].
    pub fn freeze(&self) {
        self.signal(Signal::SIGSTOP);
    }

    pub fn thaw(&self) {
        self.signal(Signal::SIGCONT);
    }

    /// The arguments of the `bulkhead` command that moves a site here.
    pub fn move_command(&self) -> Vec<String> {
        let (address, dir) = (self.address, self.dir.display());
        let command = format!(
            "store move --endpoint https://{address} --region {REGION} --bucket {BUCKET} \
             --ca-file {dir}/ca.pem --credentials-file {dir}/credentials"
        );
        command.split(' ').map(Into::into).collect()
    }

    pub fn settings(&self) -> Settings {
        let read = |name| fs::read_to_string(self.dir.join(name)).unwrap();
        Settings {
            address: Address {
                endpoint: format!("https://{}", self.address),
                region: REGION.into(),
                bucket: BUCKET.into(),
                prefix: String::new(),
                virtual_hosted: false,
            },
            ca: Some(read("ca.pem")),
            credentials: Credentials::parse(&read("credentials")).unwrap(),
        }
    }

    /// Where Garage keeps what it is given.
    pub fn data_dirs(&self) -> [PathBuf; 2] {
        ["meta", "data"].map(|name| self.dir.join(name))
    }

    /// Makes another key for the bucket, and gives it as a credentials file would have it.
    pub async fn new_key(&self) -> String {
        let created = self.garage("json-api CreateKey {}").await;
        let created: Value = serde_json::from_str(&created).unwrap();
        let [id, secret] =
            ["accessKeyId", "secretAccessKey"].map(|it| created[it].as_str().unwrap());
        self.garage(&format!("bucket allow --read --write --key {id} {BUCKET}"))
            .await;
        format!("AWS_ACCESS_KEY_ID={id}\nAWS_SECRET_ACCESS_KEY={secret}\n")
    }

    /// Runs one of Garage's own commands, and asserts that it succeeds.
    pub async fn garage(&self, arguments: &str) -> String {
        let mut command = self.command(arguments).into();
        Finished::of(&mut command).await.success()
    }

    fn signal(&self, signal: Signal) {
        let id = self.process.lock().unwrap().as_ref().unwrap().id();
        Process::with_id(id.cast_signed()).unwrap().signal(signal);
    }

    fn command(&self, arguments: &str) -> Command {
        // `make test` installs it in cargo's target directory.
        let tests = env::current_exe().unwrap();
        let installed = tests.ancestors().nth(3).unwrap().join("garage/bin");
        let path = format!("{}:{}", installed.display(), env::var("PATH").unwrap());
        let mut command = Command::new("nsenter");
        command
            .arg(format!("--net={}", self.namespace.display()))
            .args([
                "setpriv",
                "--pdeathsig=KILL",
                "garage",
                "--config=garage.toml",
            ])
            .args(arguments.split(' '))
            .current_dir(&self.dir)
            .env_clear()
            .envs([("PATH", &*path), ("RUST_LOG", "warn")])
            .stdin(Stdio::null());
        command
    }
}

impl Drop for S3 {
    fn drop(&mut self) {
        self.stop();
        self.data_dirs()
            .iter()
            .for_each(|dir| crate::scratch::remove(dir));
    }
}

/// The directory's own path is too long for a socket's.
async fn connect(dir: &Path) -> std::io::Result<UnixStream> {
    let dir = File::open(dir)?;
    UnixStream::connect(format!("/proc/self/fd/{}/s3.sock", dir.as_raw_fd())).await
}

/// Garage leaves TLS to a proxy. This one has a thread of its own, so that a test may block.
fn serve_tls(listener: TcpListener, dir: &Path) -> DropGuard {
    let (now, ip) = (
        OffsetDateTime::now_utc(),
        listener.local_addr().unwrap().ip(),
    );
    let authority = Authority::generate("The S3 service's CA", now).unwrap();
    let identity = authority
        .issue(&[ip.to_string()], now, Duration::DAY)
        .unwrap();
    fs::write(dir.join("ca.pem"), &identity.ca).unwrap();
    let mut tls = identity.server_config(false).unwrap();
    tls.alpn_protocols.clear();
    let tls = TlsAcceptor::from(Arc::new(tls));

    let (dir, stop) = (dir.to_owned(), CancellationToken::new());
    let serve = async move {
        listener.set_nonblocking(true).unwrap();
        let listener = tokio::net::TcpListener::from_std(listener).unwrap();
        while let Ok((client, _)) = listener.accept().await {
            let (tls, dir) = (tls.clone(), dir.clone());
            tokio::spawn(async move {
                client.set_nodelay(true)?;
                let mut garage = connect(&dir).await?;
                copy_bidirectional(&mut tls.accept(client).await?, &mut garage).await
            });
        }
    };
    let serving = stop.clone().run_until_cancelled_owned(serve);
    let runtime = runtime::Builder::new_current_thread().enable_all().build();
    thread::spawn(move || runtime.unwrap().block_on(serving));
    stop.drop_guard()
}
