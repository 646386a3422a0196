//! `kill -9` of each process at each step of each lifecycle operation.
//!
//! `make test` runs a seeded sample of the cases, and `make test-crashes` all of them.

use std::{env, fs};

use bulkhead_tests::{App, Appliance, Footprint, Reply, Role, Sandbox, eventually, until};
use nix::sys::signal::Signal;
use reqwest::Method;
use serde_json::{Value, json};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Operation {
    Create,
    Snapshot,
    Suspend,
    Resume,
    Delete,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Victim {
    Role(Role),
    StorageDaemon,
    Vmm,
}

impl Operation {
    const ALL: [Self; 5] = [
        Self::Create,
        Self::Snapshot,
        Self::Suspend,
        Self::Resume,
        Self::Delete,
    ];

    fn steps(self) -> Vec<String> {
        let start = "node.vmm_spawned node.started started committed";
        let save = "claimed pending node.frozen captured node.part_uploaded uploaded committed";
        let steps = match self {
            Self::Create => format!("admitted {start}"),
            Self::Snapshot => save.to_owned(),
            Self::Suspend => format!("{save} node.stopping"),
            Self::Resume => format!("claimed issued {start}"),
            Self::Delete => "claimed committed node.stopping".to_owned(),
        };
        let qualify = |step: &str| {
            if step.contains('.') {
                step.to_owned()
            } else {
                format!("{self:?}.{step}").to_lowercase()
            }
        };
        steps.split(' ').map(qualify).collect()
    }

    /// `None` unless the call was acknowledged.
    async fn call(self, sandbox: &Sandbox) -> Option<Reply> {
        let request = match self {
            Self::Create => sandbox
                .app
                .request(Method::POST, "/v1/sandboxes")
                .json(&quiet()),
            Self::Snapshot => sandbox.request(Method::POST, "/snapshots"),
            Self::Suspend => sandbox.request(Method::POST, "/suspend"),
            Self::Resume => sandbox.request(Method::POST, "/resume"),
            Self::Delete => sandbox.request(Method::DELETE, ""),
        };
        Reply::try_of(request)
            .await
            .ok()
            .filter(|reply| reply.status < 300)
    }
}

/// A rolling snapshot would pass through the same steps on the node.
fn quiet() -> Value {
    json!({ "rolling_snapshots": false })
}

/// What must be as it was once everything has been deleted.
#[derive(Debug, PartialEq, Eq)]
pub struct Holdings {
    /// Processes other than PostgreSQL's, mounts, loop devices, namespaces and cgroups.
    counts: [usize; 5],
    jails: usize,
    local_snapshots: usize,
    stored_snapshots: usize,
}

impl Holdings {
    pub async fn at_rest(appliance: &Appliance) -> Self {
        let mut last = None;
        eventually("the appliance to come to rest", async || {
            tokio::time::sleep(std::time::Duration::from_secs(2)).await;
            last.replace(Self::of(appliance))
                .filter(|before| Some(before) == last.as_ref())
        })
        .await
    }

    pub async fn wait_for_return(&self, appliance: &Appliance) {
        until("everything to be freed", async || {
            let now = Self::of(appliance);
            println!("waiting for {self:?}, at {now:?}");
            now == *self
        })
        .await;
    }

    fn of(appliance: &Appliance) -> Self {
        let Footprint {
            processes,
            mounts,
            loop_devices,
            namespaces,
            cgroups,
        } = appliance.footprint();
        let processes = processes
            .iter()
            .filter(|process| process.name != "postgres")
            .count();
        let tenants = fs::read_dir(appliance.dir().join("store"))
            .unwrap()
            .flatten();
        Self {
            counts: [
                processes,
                mounts.len(),
                loop_devices.len(),
                namespaces.len(),
                cgroups.len(),
            ],
            jails: appliance.in_containers("vms/*").len(),
            local_snapshots: appliance.in_containers("snapshots").len(),
            stored_snapshots: tenants
                .flat_map(|tenant| fs::read_dir(tenant.path()))
                .flatten()
                .count(),
        }
    }
}

/// The versions in a file that was never flushed, and in the guest's memory.
async fn version(sandbox: &Sandbox) -> String {
    let read = json!({ "command": "cat version /dev/shm/version" });
    let result = eventually("the sandbox to answer", async || {
        Some(sandbox.post("/commands", read.clone()).await).filter(|reply| reply.status == 200)
    })
    .await;
    result.json()["stdout"].as_str().unwrap().into()
}

async fn set_version(sandbox: &Sandbox, version: &str) {
    sandbox
        .run(&format!("printf {version} | tee version /dev/shm/version"))
        .await;
}

/// Stops the operation at `step`, kills the victim, and lets the rest go on.
async fn interrupt(
    appliance: &Appliance,
    sandbox: &Sandbox,
    operation: Operation,
    step: &str,
    victim: Victim,
) -> Option<Reply> {
    appliance.stop_at(step);
    let strike = async {
        let stopped = appliance.process(appliance.stopped_role().await).unwrap();
        let processes = appliance.footprint().processes.into_iter();
        let victims: Vec<_> = match victim {
            Victim::Role(role) => appliance.process(role).into_iter().collect(),
            Victim::StorageDaemon => processes
                .filter(|process| process.is_storage_daemon())
                .collect(),
            Victim::Vmm => processes.filter(|process| process.is_vmm()).collect(),
        };
        victims
            .iter()
            .for_each(|process| process.signal(Signal::SIGKILL));
        stopped.signal(Signal::SIGCONT);
        until("the victim to die", async || {
            victims.iter().all(|process| !process.is_alive())
        })
        .await;
    };
    let (acknowledged, ()) = tokio::join!(operation.call(sandbox), strike);
    appliance.wait_until_ready().await;
    acknowledged
}

async fn check(appliance: &Appliance, app: &App, operation: Operation, step: &str, victim: Victim) {
    let sandbox = create(app).await;
    set_version(&sandbox, "1").await;
    sandbox.snapshot().await;
    set_version(&sandbox, "2").await;
    if operation == Operation::Resume {
        sandbox.suspend().await;
    }

    let acknowledged = interrupt(appliance, &sandbox, operation, step, victim).await;

    let exists = settled(async || sandbox.get("").await).await.status == 200;
    match operation {
        Operation::Delete => assert!(
            !exists || acknowledged.is_none(),
            "a deleted sandbox is back"
        ),
        _ => assert!(exists),
    }
    if exists {
        let was_saved = match operation {
            Operation::Snapshot | Operation::Suspend => acknowledged.is_some(),
            _ => operation == Operation::Resume,
        };
        // Only the VM's own death may cost what no snapshot had.
        let may_fall_back = !was_saved && !matches!(victim, Victim::Role(_));
        let found = version(&sandbox).await;
        assert!(
            found == "22" || (may_fall_back && found == "11"),
            "found {found:?}"
        );
    }
    match (operation, acknowledged) {
        (Operation::Create, Some(created)) => {
            assert_eq!(version(&app.sandbox(&created.json())).await, "")
        }
        (Operation::Snapshot, Some(snapshot)) => {
            let from = json!({ "snapshot": snapshot.json()["id"], "rolling_snapshots": false });
            let copy = settled(async || app.post("/v1/sandboxes", from.clone()).await).await;
            assert_eq!(version(&app.sandbox(&copy.expect(201))).await, "22");
        }
        _ => {}
    }
}

/// Repeats a call for as long as the appliance says that it is recovering.
pub async fn settled(mut call: impl AsyncFnMut() -> Reply) -> Reply {
    eventually("the appliance to recover", async || {
        Some(call().await).filter(|reply| reply.status < 500)
    })
    .await
}

pub async fn create(app: &App) -> Sandbox {
    app.sandbox(
        &settled(async || app.post("/v1/sandboxes", quiet()).await)
            .await
            .expect(201),
    )
}

pub async fn delete_all_but(app: &App, keep: &Sandbox) {
    for kind in ["/v1/sandboxes", "/v1/snapshots"] {
        for item in app
            .list(kind)
            .await
            .iter()
            .filter(|item| item["id"] != keep.id && item["sandbox"] != keep.id)
        {
            let path = format!("{kind}/{}", item["id"].as_str().unwrap());
            let status = settled(async || app.delete(&path).await).await.status;
            assert!(matches!(status, 204 | 404), "{path}: {status}");
        }
    }
}

async fn run(victims: &[Victim]) {
    let appliance = Appliance::start().await;
    appliance.set_warm_pool(0).await;
    let app = appliance.app();
    // A bystander, which also keeps the template in the store.
    let bystander = create(&app).await;
    set_version(&bystander, "0").await;
    bystander.suspend().await;
    let baseline = Holdings::at_rest(&appliance).await;

    let has_daemon = appliance
        .footprint()
        .processes
        .iter()
        .any(|process| process.is_storage_daemon());
    let all = env::var_os("BULKHEAD_TEST_ALL_CRASHES").is_some();
    let mut random = fastrand::Rng::with_seed(victims.len() as u64);
    for &victim in victims
        .iter()
        .filter(|&&victim| has_daemon || victim != Victim::StorageDaemon)
    {
        let at_each_step = |operation: Operation| {
            operation
                .steps()
                .into_iter()
                .map(move |step| (operation, step))
        };
        let mut cases: Vec<_> = Operation::ALL.into_iter().flat_map(at_each_step).collect();
        if !all {
            random.shuffle(&mut cases);
            cases.truncate(2);
        }
        for (operation, step) in cases {
            println!("killing {victim:?} at {step} of {operation:?}");
            check(&appliance, &app, operation, &step, victim).await;
            delete_all_but(&app, &bystander).await;
        }
        // This reopens a container that the last case has left closed.
        create(&app).await.delete().await;
        baseline.wait_for_return(&appliance).await;
    }
    assert_eq!(version(&bystander).await, "00");
    appliance.stop().await;
}

#[tokio::test]
async fn killing_the_control_plane_loses_and_leaks_nothing() {
    run(&Role::ALL.map(Victim::Role)).await;
}

#[tokio::test]
async fn killing_a_vm_or_its_storage_loses_nothing_acknowledged_and_leaks_nothing() {
    run(&[Victim::Vmm, Victim::StorageDaemon]).await;
}
