//! A whole site, with each part on a [`Machine`] of its own.
//!
//! ```text
//! apps, nodes ─► HAProxy ─► two servers ─► PostgreSQL, S3
//!                                └───────► three nodes
//! ```

mod database;
mod network;

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr},
    ops::Deref,
    path::PathBuf,
    process::{self, Command, Stdio},
};

use bulkhead_net::Authority;
pub use database::Database;
use futures::future::join_all;
pub use network::{Machine, Switch};
use nix::sys::signal::Signal;
use secrecy::ExposeSecret;
use serde_json::Value;
use time::{Duration, OffsetDateTime};
use tokio::process::Child;

use crate::{App, Appliance, Finished, S3, Sandbox, binary, scratch_dir, until};

const PORT: u16 = 8443;
/// The configuration in it is the one that the tests use.
const MANUAL: &str = include_str!("../../../docs/cluster.md");

/// Its parts stop in this order.
#[derive(Debug)]
pub struct Cluster {
    pub nodes: [Member; 3],
    pub servers: [Member; 2],
    _balancer: Child,
    pub s3: S3,
    pub database: Database,
    front: Machine,
    _storage: Machine,
    pub switch: Switch,
    ca: PathBuf,
}

/// A server or a node.
#[derive(Debug)]
pub struct Member {
    pub name: &'static str,
    appliance: Appliance,
    pub machine: Machine,
}

impl Deref for Member {
    type Target = Appliance;

    fn deref(&self) -> &Appliance {
        &self.appliance
    }
}

impl Member {
    fn new(name: &'static str, switch: &Switch) -> Self {
        let (appliance, machine) = (Appliance::stopped("data"), switch.plug_in());
        appliance.set_program(machine.running(binary()));
        Self {
            name,
            appliance,
            machine,
        }
    }

    /// Starts it as a server.
    pub async fn serve(&self) {
        self.launch(&["server", "--supervisor", &process::id().to_string()]);
        until("the server to answer", async || {
            assert!(self.supervisor().unwrap().is_alive(), "the server exited");
            Finished::of(self.cli().args(["node", "ls"])).await.code == Some(0)
        })
        .await;
    }

    /// Kills everything on it, VMs too.
    pub async fn lose_power(&self) {
        let kill_all = || {
            let processes = self.footprint().processes;
            for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
                processes.iter().for_each(|process| process.signal(signal));
            }
            processes.is_empty()
        };
        until("its processes to end", async || kill_all()).await;
        self.exited().await;
    }
}

impl Cluster {
    pub async fn start() -> Self {
        let (switch, dir) = (Switch::new(), scratch_dir());
        let (front, storage) = (switch.plug_in(), switch.plug_in());
        let servers = ["first", "second"].map(|name| Member::new(name, &switch));
        let (database, s3) = tokio::join!(
            Database::start(switch.plug_in()),
            S3::start_in(storage.path(), storage.address.into())
        );
        let addresses = servers.each_ref().map(|server| server.machine.address);

        let now = OffsetDateTime::now_utc();
        let names = [front.address, addresses[0], addresses[1]].map(|it| it.to_string());
        let authority = Authority::generate("The company's CA", now).unwrap();
        let identity = authority.issue(&names, now, Duration::DAY).unwrap();
        fs::write(dir.join("ca.pem"), &identity.ca).unwrap();
        fs::write(dir.join("site.pem"), &identity.certificate).unwrap();
        fs::write(dir.join("site.key"), identity.key.expose_secret()).unwrap();
        let config = format!(
            "listen = '0.0.0.0:{PORT}'\nnames = ['{}']\ndatabase_url = '{}'\n\
             [tls]\ncertificate = '{dir}/site.pem'\nkey = '{dir}/site.key'",
            front.address,
            database.url(),
            dir = dir.display(),
        );

        let [first, second] = &servers;
        servers.iter().for_each(|server| server.configure(&config));
        first.serve().await;
        Finished::of(first.cli().args(s3.move_command()))
            .await
            .success();
        fs::create_dir(second.dir().join("server")).unwrap();
        let keys = [first, second].map(|server| server.dir().join("server/appliance.key"));
        assert!(
            Command::new("cp")
                .arg("-a")
                .args(keys)
                .status()
                .unwrap()
                .success()
        );
        second.serve().await;

        let cluster = Self {
            nodes: ["one", "two", "three"].map(|name| Member::new(name, &switch)),
            _balancer: balance(&front, addresses),
            ca: dir.join("ca.pem"),
            servers,
            s3,
            database,
            front,
            _storage: storage,
            switch,
        };
        let health = format!("{}/healthz", cluster.url());
        let http = cluster.app_at(cluster.url(), String::new()).http;
        until("the load balancer", async || {
            http.get(&health).send().await.is_ok()
        })
        .await;
        // The others find the templates booted.
        cluster.enrol(&cluster.nodes[0]).await;
        join_all(cluster.nodes[1..].iter().map(|node| cluster.enrol(node))).await;
        cluster
    }

    async fn enrol(&self, node: &Member) {
        let token = self.admin(&["node", "token", "--name", node.name]).await;
        node.join(&[&token]).await;
    }

    /// One that is running.
    pub fn server(&self) -> &Member {
        let mut servers = self.servers.iter();
        let is_running = |it: &&Member| it.supervisor().is_some_and(|it| !it.is_stopped());
        servers.find(is_running).unwrap()
    }

    pub async fn admin(&self, arguments: &[&str]) -> String {
        self.server().admin(arguments).await
    }

    /// A new tenant without a warm pool, and an app of it that calls the load balancer.
    pub async fn tenant(&self, name: &str) -> App {
        self.admin(&["tenant", "create", name]).await;
        self.admin(&["tenant", "set", name, "--warm-pool", "0"])
            .await;
        let key = self.admin(&["api-key", "create", "--tenant", name]).await;
        self.app_at(self.url(), key)
    }

    /// The same app, calling one server directly.
    pub fn through(&self, server: &Member, app: &App) -> App {
        let url = format!("https://{}:{PORT}", server.machine.address);
        self.app_at(url, app.key.clone())
    }

    /// Runs `work` while no other node takes sandboxes.
    pub async fn placing_on<T>(&self, node: &Member, work: impl Future<Output = T>) -> T {
        let order = async |order: &str| {
            for other in self.nodes.iter().filter(|other| other.name != node.name) {
                self.admin(&["node", order, other.name]).await;
            }
        };
        order("cordon").await;
        let done = work.await;
        order("uncordon").await;
        done
    }

    pub async fn node_of(&self, sandbox: &Sandbox) -> &Member {
        let query = format!(
            "SELECT name FROM nodes n JOIN sandboxes s ON n.id = node_id WHERE s.id = '{}'",
            sandbox.id
        );
        let name = self.database.query(&query).await;
        self.nodes.iter().find(|node| node.name == name).unwrap()
    }

    pub async fn wait_for_state(&self, node: &Member, state: &str) {
        until(&format!("{} to be {state}", node.name), async || {
            let nodes = self.server().admin_json(&["node", "ls"]).await;
            let is_so = |it: &Value| it["name"] == node.name && it["state"] == state;
            nodes.as_array().unwrap().iter().any(is_so)
        })
        .await;
    }

    /// Cuts a node off from the servers, and from nothing else.
    pub async fn partition(&self, node: &Member) {
        let [first, second] = self.servers.each_ref().map(|it| it.machine.address);
        (node
            .machine
            .cut_off_from(&[self.front.address, first, second]))
        .await;
    }

    /// Asserts that each part ends well and leaves nothing.
    pub async fn stop(&self) {
        join_all(self.nodes.iter().map(|node| node.stop())).await;
        join_all(self.servers.iter().map(|server| server.stop())).await;
    }

    fn url(&self) -> String {
        format!("https://{}", SocketAddr::from((self.front.address, PORT)))
    }

    fn app_at(&self, url: String, key: String) -> App {
        App::new(url, key, self.ca.clone())
    }
}

fn balance(front: &Machine, [first, second]: [Ipv4Addr; 2]) -> Child {
    let mut blocks = MANUAL.split("```");
    let config = blocks.find_map(|block| block.strip_prefix("haproxy\n"));
    let config = (config.unwrap().replace("192.0.2.11", &first.to_string()))
        .replace("192.0.2.12", &second.to_string());
    let file = scratch_dir().join("haproxy.cfg");
    fs::write(&file, config).unwrap();
    let mut haproxy = front.command("setpriv");
    haproxy
        .args(["--pdeathsig=KILL", "haproxy", "-q", "-f"])
        .arg(file);
    haproxy.stdin(Stdio::null()).spawn().unwrap()
}
