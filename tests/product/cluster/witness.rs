//! A server outside the site, to which a Python process in a sandbox counts aloud.

use std::{
    io::Read,
    net::{IpAddr, TcpListener},
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use bulkhead_tests::{
    App, Sandbox,
    cluster::{Cluster, Machine, Member},
    eventually,
};

/// The count is in its memory alone.
const COUNTER: &str = "
import itertools, socket, sys, time
for count in itertools.count():
    try:
        with socket.create_connection((sys.argv[1], 7000), 1) as witness:
            witness.sendall(b\"%d\\n\" % count)
    except OSError:
        pass
    time.sleep(0.25)
";

#[derive(Debug, Clone, Copy)]
pub struct Heard {
    pub at: Instant,
    /// A node's address, which tells one copy of the sandbox from another.
    pub from: IpAddr,
    pub count: u64,
}

pub struct Witness {
    pub sandbox: Sandbox,
    heard: Arc<Mutex<Vec<Heard>>>,
    pub machine: Machine,
}

impl Witness {
    /// Makes a tenant and its sandbox, and returns once that has been heard from `node`.
    pub async fn start(cluster: &Cluster, tenant: &str, node: &Member) -> Self {
        let (machine, app): (_, App) = (cluster.switch.plug_in(), cluster.tenant(tenant).await);
        let listener = machine.within(|| TcpListener::bind((machine.address, 7000)).unwrap());
        let heard = Arc::<Mutex<Vec<Heard>>>::default();
        let record = heard.clone();
        thread::spawn(move || {
            while let Ok((mut stream, from)) = listener.accept() {
                let (at, from, mut text) = (Instant::now(), from.ip(), String::new());
                stream
                    .set_read_timeout(Some(Duration::from_secs(1)))
                    .unwrap();
                let _ = stream.read_to_string(&mut text);
                if let Ok(count) = text.trim().parse() {
                    record.lock().unwrap().push(Heard { at, from, count });
                }
            }
        });

        let address = machine.address;
        let rule = format!("{address}:7000");
        (cluster.admin(&["network", "allow", "--tenant", tenant, &rule])).await;
        let sandbox = cluster.placing_on(node, app.create()).await;
        (sandbox.spawn(&format!("exec python3 -c '{COUNTER}' {address}"))).await;
        let witness = Self {
            sandbox,
            heard,
            machine,
        };
        witness
            .first(|heard| heard.from == node.machine.address)
            .await;
        witness
    }

    pub fn heard(&self) -> Vec<Heard> {
        self.heard.lock().unwrap().clone()
    }

    pub async fn first(&self, is_wanted: impl Fn(&Heard) -> bool) -> Heard {
        eventually("the sandbox to be heard", async || {
            self.heard().into_iter().find(&is_wanted)
        })
        .await
    }

    /// Waits until it has counted for a few seconds more.
    pub async fn listen_on(&self) {
        let later = Instant::now() + Duration::from_secs(5);
        self.first(|heard| heard.at > later).await;
    }

    /// Who spoke, in order. One that spoke again after another is in it twice.
    pub fn speakers(&self) -> Vec<IpAddr> {
        let mut speakers = Vec::from_iter(self.heard().iter().map(|heard| heard.from));
        speakers.dedup();
        speakers
    }
}
