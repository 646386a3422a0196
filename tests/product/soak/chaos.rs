//! Random lifecycle calls, while processes are killed at random.

use std::{
    fs,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use bulkhead_tests::{App, Appliance, Process, Reply, Role, Sandbox, eventually, until};
use fastrand::Rng;
use futures::future::join_all;
use nix::sys::signal::Signal;
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::model::{Content, Deaths, Numbers};
use crate::crashes::{Holdings, create, delete_all_but};

const OPERATIONS: u32 = 2000;
/// A restart would hide a leak, so the rest run undisturbed.
const WITH_KILLS: u32 = OPERATIONS * 3 / 4;
const WORKERS: u64 = 4;
const MAX_SNAPSHOTS: usize = 3;
const SPARE_DESCRIPTORS: usize = 24;
const SPARE_MIB: f64 = 32.0;

#[derive(Debug, Default)]
struct Tally {
    operations: AtomicU32,
    numbers: AtomicU32,
    unanswered: AtomicU32,
    checks: AtomicU32,
    exact_checks: AtomicU32,
    kills: AtomicU32,
}

struct Worker<'a> {
    rng: Rng,
    tally: &'a Tally,
    deaths: &'a Deaths,
    sandbox: Sandbox,
    content: Content<'a>,
    snapshots: Vec<(Value, Numbers)>,
}

async fn try_call(request: RequestBuilder) -> Option<Reply> {
    let reply = Reply::try_of(request).await.ok();
    reply.filter(|reply| reply.status < 500)
}

/// Repeats a call until it is answered.
async fn insist(request: impl Fn() -> RequestBuilder) -> Reply {
    eventually("an answer", async || try_call(request()).await).await
}

impl Worker<'_> {
    async fn run(&mut self) {
        while self.tally.operations.fetch_add(1, Relaxed) < OPERATIONS {
            if self.rng.u8(..4) == 0 {
                self.exchange().await;
            }
            if self.operate().await.is_none() {
                self.tally.unanswered.fetch_add(1, Relaxed);
                self.delete_others().await;
            }
        }
        self.exchange().await;
    }

    /// Checks the sandbox's number, and gives it a higher one. A command that got no answer may
    /// still be running, and must not overwrite what a later one has written.
    async fn exchange(&mut self) {
        let number = self.tally.numbers.fetch_add(1, Relaxed) + 1;
        let line = format!(
            "exec 9>lock; flock 9; found=$(readlink number || echo 0); echo $found
             ((found > {number})) || {{ ln -s {number} new.{number}; mv -T new.{number} number; }}"
        );
        let command = self.sandbox.request(Method::POST, "/commands");
        let reply = try_call(command.json(&json!({ "command": line }))).await;
        let result = reply.filter(|it| it.status == 200).map(|it| it.json());
        let result = result.filter(|it| it["exit_code"] == 0 && it["stderr"] == "");
        let found = result.map(|it| it["stdout"].as_str().unwrap().trim().parse().unwrap());
        let is_exact = self.content.exchanged(found, number);
        if found.is_some() {
            self.tally.checks.fetch_add(1, Relaxed);
            self.tally.exact_checks.fetch_add(is_exact.into(), Relaxed);
        }
    }

    /// `None` if the call got no answer, so that it may or may not have happened.
    async fn operate(&mut self) -> Option<()> {
        let earlier = self.rng.choice(0..self.snapshots.len());
        match (self.rng.u8(..16), earlier) {
            (0..=3, _) => self.post("/pause", json!({})).await.map(drop),
            (4..=5, _) => {
                let suspended = self.post("/suspend", json!({})).await?;
                drop(suspended.map(|_| self.content.save()));
                Some(())
            }
            (6..=7, _) if self.snapshots.len() < MAX_SNAPSHOTS => {
                if let Some(snapshot) = self.post("/snapshots", json!({})).await? {
                    self.snapshots.push((snapshot, self.content.save()));
                }
                Some(())
            }
            (6..=8, Some(index)) => {
                let path = format!("/v1/snapshots/{}", id(&self.snapshots.remove(index).0));
                let reply = try_call(self.sandbox.app.request(Method::DELETE, &path)).await?;
                reply.expect(204);
                Some(())
            }
            (9, Some(index)) => {
                let (snapshot, numbers) = self.snapshots[index].clone();
                let rolled = self
                    .post("/rollback", json!({ "snapshot": id(&snapshot) }))
                    .await;
                (self.content).roll_back(&numbers, matches!(rolled, Some(Some(_))));
                rolled.map(drop)
            }
            (10, _) => {
                if let Some(forks) = self.post("/fork", json!({ "count": 1 })).await? {
                    let numbers = self.content.possible();
                    self.replace(&forks["items"][0], numbers).await;
                }
                Some(())
            }
            (11, _) => {
                let (new, numbers) = match earlier.map(|index| &self.snapshots[index]) {
                    Some((from, numbers)) => (json!({ "snapshot": id(from) }), numbers.clone()),
                    None => (json!({}), [0].into()),
                };
                let create = self.sandbox.app.request(Method::POST, "/v1/sandboxes");
                let created = try_call(create.json(&new)).await?.expect(201);
                self.replace(&created, numbers).await;
                Some(())
            }
            _ => self.post("/resume", json!({})).await.map(drop),
        }
    }

    /// The inner `None` stands for a refusal because of the sandbox's state.
    async fn post(&self, path: &str, body: Value) -> Option<Option<Value>> {
        let reply = try_call(self.sandbox.request(Method::POST, path).json(&body)).await?;
        assert!(
            matches!(reply.status, 200 | 201 | 409),
            "{path}: {}",
            reply.text()
        );
        Some((reply.status != 409).then(|| reply.json()))
    }

    async fn replace(&mut self, new: &Value, numbers: Numbers) {
        self.sandbox = self.sandbox.app.sandbox(new);
        self.content = Content::new(numbers, self.deaths);
        self.snapshots.clear();
        self.delete_others().await;
    }

    /// Its last sandbox, and those whose creation was not acknowledged.
    async fn delete_others(&self) {
        let app = &self.sandbox.app;
        let listed = insist(|| app.request(Method::GET, "/v1/sandboxes")).await;
        let listed = listed.expect(200)["items"].take();
        let (own, others): (Vec<_>, _) =
            (listed.as_array().unwrap().iter()).partition(|it| id(it) == self.sandbox.id);
        assert_eq!(own.len(), 1, "{} is lost", self.sandbox.id);
        for other in others.into_iter().map(|it| app.sandbox(it)) {
            let status = insist(|| other.request(Method::DELETE, "")).await.status;
            assert!(matches!(status, 204 | 404), "{status}");
            assert_eq!(insist(|| other.request(Method::GET, "")).await.status, 404);
        }
    }
}

fn id(item: &Value) -> &str {
    item["id"].as_str().unwrap()
}

async fn kill_at_random(appliance: &Appliance, tally: &Tally, deaths: &Deaths) {
    let mut rng = Rng::with_seed(0);
    while tally.operations.load(Relaxed) < WITH_KILLS {
        sleep(Duration::from_millis(rng.u64(2000..16_000))).await;
        let footprint = appliance.footprint();
        let (vmms, mut all) = (footprint.vmms(), footprint.processes.iter());
        let (victim, doomed) = match rng.usize(..6) {
            role @ ..3 => {
                appliance.kill(Role::ALL[role]).await;
                tally.kills.fetch_add(1, Relaxed);
                continue;
            }
            3 => (all.find(|it| it.is_storage_daemon()), &vmms[..]),
            _ => (rng.choice(&vmms), &[][..]),
        };
        let Some(victim) = victim else { continue };
        tally.kills.fetch_add(1, Relaxed);
        let dying = async {
            victim.signal(Signal::SIGKILL);
            let are_dead = async || !doomed.iter().chain([victim]).any(Process::is_alive);
            until("the VMs to die", are_dead).await;
        };
        deaths.during(dying).await;
    }
}

/// The descriptors and the memory of the server and of the node.
fn weigh(appliance: &Appliance) -> [(usize, f64); 2] {
    [Role::Server, Role::Node].map(|role| {
        let process = appliance.process(role).unwrap();
        (process.descriptors(), process.mib("RssAnon"))
    })
}

fn stored_bytes(appliance: &Appliance) -> u64 {
    let inside = |dir| {
        fs::read_dir(dir)
            .into_iter()
            .flatten()
            .flatten()
            .map(|it| it.path())
    };
    let mut paths = appliance.stored_tenants();
    let mut bytes = 0;
    while let Some(path) = paths.pop() {
        bytes += path
            .metadata()
            .ok()
            .filter(fs::Metadata::is_file)
            .map_or(0, |it| it.len());
        paths.extend(inside(path));
    }
    bytes
}

#[tokio::test]
async fn random_calls_and_kills_lose_nothing_acknowledged_and_leak_nothing() {
    let appliance = &Appliance::start().await;
    appliance.set_warm_pool(0).await;
    let bystander = create(&appliance.app()).await;
    bystander.run("echo kept >note").await;
    bystander.suspend().await;
    let baseline = Holdings::at_rest(appliance).await;
    let (weights, stored) = (weigh(appliance), stored_bytes(appliance));

    let (tally, deaths) = (&Tally::default(), &Deaths::default());
    let mut workers = Vec::new();
    for seed in 1..=WORKERS {
        workers.push(Worker {
            rng: Rng::with_seed(seed),
            tally,
            deaths,
            sandbox: appliance.new_app("default").await.create().await,
            content: Content::new([0].into(), deaths),
            snapshots: Vec::new(),
        });
    }
    let work = join_all(workers.iter_mut().map(Worker::run));
    tokio::join!(work, kill_at_random(appliance, tally, deaths));
    println!("{tally:?}");
    assert!(tally.exact_checks.load(Relaxed) > OPERATIONS / 20);

    let apps: Vec<App> = workers.into_iter().map(|it| it.sandbox.app).collect();
    for app in &apps {
        delete_all_but(app, &bystander).await;
    }
    baseline.wait_for_return(appliance).await;
    until("the store to shrink", async || {
        stored_bytes(appliance) <= stored
    })
    .await;
    Holdings::at_rest(appliance).await;
    let after = weigh(appliance);
    println!("Descriptors and MiB of the server and the node: {weights:.0?}, then {after:.0?}");
    for (before, after) in weights.into_iter().zip(after) {
        assert!(after.0 <= before.0 + SPARE_DESCRIPTORS && after.1 <= before.1 + SPARE_MIB);
    }
    assert_eq!(bystander.run("cat note").await, "kept\n");
    // A call whose VMM or storage is killed under it may answer 500.
    super::assert_never_logged(appliance, &[super::PANIC]);
    appliance.stop().await;
}
