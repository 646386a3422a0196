//! Reads that come faster than the server decides them, from a client that no VM slows down.

use std::{cell::Cell, collections::BTreeSet, net::SocketAddr};

use bulkhead_tests::{
    Appliance, Outlet, Role, block_on, until,
    upstream::{Host, Web},
};
use futures::future::join_all;
use nix::sys::signal::Signal;
use reqwest::{Certificate, Client};
use serde_json::{Value, json};
use tokio::{sync::watch, task::spawn_blocking};

use crate::network::gateway_of;

const HOST: &str = "service.burst.test";

/// Each of several connections reads one new path after another, until one fails or is refused.
/// Returns how many requests passed that were begun while `is_off`.
async fn read_until_stopped(outlet: &Outlet, name: &str, is_off: watch::Receiver<bool>) -> usize {
    let client = Client::builder()
        .tls_certs_only([Certificate::from_pem(outlet.ca.as_bytes()).unwrap()])
        .resolve(HOST, SocketAddr::from((outlet.address, 443)))
        .no_proxy();
    let (client, next, late) = (client.build().unwrap(), Cell::new(0), Cell::new(0));
    let keep_reading = async |_| {
        loop {
            let url = format!("https://{HOST}/{name}-{}", next.replace(next.get() + 1));
            let began_late = *is_off.borrow();
            match client.get(url).send().await {
                Ok(reply) if reply.status() == 200 => {
                    late.update(|it| it + usize::from(began_late))
                }
                _ => break,
            }
            if began_late {
                break;
            }
        }
    };
    join_all((0..4).map(keep_reading)).await;
    late.get()
}

/// The requests that the log lists, one by one and in bursts.
async fn audited(appliance: &Appliance) -> [BTreeSet<String>; 2] {
    let admin = appliance.admin_of("default").await;
    let entries = admin.list("/v1/admin/audit?action=tool.call").await;
    let secrets = entries.iter().map(|entry| &entry["secret"]);
    let text = |request: &Value| request.as_str().map(String::from);
    let bursts = secrets.clone().filter_map(|it| it["requests"].as_array());
    [
        secrets.filter_map(|it| text(&it["request"])).collect(),
        bursts.flatten().filter_map(text).collect(),
    ]
}

#[tokio::test]
async fn a_burst_ends_with_its_switch_and_is_audited_whole_though_processes_are_killed() {
    let appliance = Appliance::start().await;
    let web = Web::start(&Host::public(HOST)).await;
    appliance.set_warm_pool(0).await;
    let (sandbox, outlet) = Outlet::to_connector(&appliance, HOST).await;
    let (admin, outlet) = (
        appliance.admin_of("default").await,
        &*Box::leak(outlet.into()),
    );

    for name in ["gateway", "node", "switch"] {
        let check = format!("curl -fsS https://{HOST}/ready");
        until("the connector to answer", async || {
            let reply = sandbox.post("/commands", json!({ "command": check })).await;
            reply.status == 200 && reply.json()["exit_code"] == 0
        })
        .await;
        let (switched_off, is_off) = watch::channel(false);
        let reading = move || block_on(read_until_stopped(outlet, name, is_off));
        let reading = spawn_blocking(move || outlet.namespace.within(reading));
        until("reads to pass under a permit", async || {
            let [_, bursts] = audited(&appliance).await;
            bursts.iter().any(|request| request.contains(name))
        })
        .await;
        match name {
            "gateway" => gateway_of(&appliance).await.signal(Signal::SIGKILL),
            "node" => appliance.kill(Role::Node).await,
            _ => {
                let off = json!({ "tools": { "read": "off" } });
                (admin.patch("/v1/admin/connectors/service", off).await).expect(200);
                switched_off.send_replace(true);
            }
        }
        assert_eq!(reading.await.unwrap(), 0);
    }

    let sent = web.requests();
    let credential = format!("Bearer {}", Outlet::SECRET);
    assert!(
        sent.iter()
            .all(|it| it.headers["authorization"] == credential)
    );
    until("every request to be in the audit log", async || {
        let logged = audited(&appliance).await;
        let mut lines = sent.iter().map(|request| format!("GET {}", request.path));
        lines.all(|line| logged.iter().any(|kind| kind.contains(&line)))
    })
    .await;
    appliance.stop().await;
}
