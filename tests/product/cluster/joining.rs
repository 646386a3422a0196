//! A site that begins on one box.

use std::time::{Duration, SystemTime};

use bulkhead_net::{
    SigningRequest,
    cluster::{self, Token},
};
use bulkhead_protocol::{
    membership::{Greeting, JOIN_PATH, Join},
    node::VERSION,
};
use bulkhead_tests::{Appliance, Finished, Footprint, Reply, S3, files_containing, shared, vmm};
use reqwest::Method;
use serde_json::json;

use super::{events, node};
use crate::{
    lifecycle::{add, start_counter},
    volumes,
};

const ANY_PORT: &str = "--listen=127.0.0.1:0";

async fn refused(token: &str, cause: &str) {
    let host = Appliance::stopped("data");
    let join = ["node", "join", "--vmm", &vmm(), ANY_PORT, token];
    Finished::of(host.cli().args(join)).await.failure(cause);
}

#[tokio::test]
async fn a_site_gains_a_worker_and_a_bucket_and_a_sandbox_follows() {
    let (site, s3) = tokio::join!(Appliance::start(), S3::start());
    site.set_warm_pool(0).await;
    let (app, worker) = (site.app(), Appliance::stopped("data"));
    volumes::volume(&app).await;
    let sandbox = volumes::with_volume(&app).await;
    start_counter(&sandbox).await;
    add(&sandbox, 7).await;
    sandbox.run("echo marmalade >/data/file").await;

    let token = site.admin(&["node", "token", "--name", "worker"]).await;
    worker.join(&[ANY_PORT, &token]).await;
    refused(&token, "the token has been used").await;
    assert_eq!(
        site.admin(&["node", "drain", "local"]).await,
        "local is drained."
    );
    assert_eq!(node(&site, "worker").await["sandboxes"], 1);
    assert_eq!(add(&sandbox, 1).await, 8);
    assert_eq!(events(&sandbox, "sandbox.moved").await.len(), 1);

    // Through the server, since the worker has no store.
    sandbox.suspend().await;
    assert!(!worker.dir().join("store").exists());
    Finished::of(site.cli().args(s3.move_command()))
        .await
        .success();
    for tenant in site.stored_tenants() {
        std::fs::remove_dir_all(tenant).unwrap();
    }
    site.admin(&["node", "uncordon", "local"]).await;
    site.admin(&["node", "cordon", "worker"]).await;
    assert_eq!(add(&sandbox, 1).await, 9);
    assert_eq!(sandbox.run("cat /data/file").await, "marmalade\n");
    assert_eq!(node(&site, "local").await["sandboxes"], 1);

    site.admin(&["node", "revoke", "worker"]).await;
    assert!(!worker.exited().await.success());
    assert!(worker.log().contains("this node has been revoked"));
    assert_eq!(worker.footprint(), Footprint::default());

    site.stop().await;
    for dir in s3.data_dirs() {
        assert!(files_containing(&dir, &["marmalade"]).is_empty());
    }
    for log in [site.log(), worker.log()] {
        assert!(!log.contains(&token) && !log.contains(&s3.secret));
    }
}

#[tokio::test]
async fn an_unfit_host_is_told_why_and_spends_no_token() {
    let site = shared::appliance();
    let brief = site.admin(&["node", "token", "--expires-in", "1s"]).await;
    let token: Token = site.admin(&["node", "token"]).await.parse().unwrap();
    let join = async |greeting| {
        let join = Join {
            greeting,
            secret: token.secret.clone(),
            name: "unfit".into(),
            request: SigningRequest::generate().unwrap().request,
            former: None,
        };
        let client = cluster::join_client(&token).unwrap();
        Reply::of(client.request(Method::POST, JOIN_PATH).json(&join)).await
    };
    let now = SystemTime::now();
    let speaking = |version| Greeting {
        version,
        ..Greeting::at(now)
    };
    for (greeting, reason) in [
        (speaking(0), "upgrade the node"),
        (speaking(VERSION + 1), "upgrade the servers first"),
        (
            Greeting::at(now - Duration::from_hours(1)),
            "s behind the server's",
        ),
        (
            Greeting::at(now + Duration::from_hours(1)),
            "s ahead of the server's",
        ),
    ] {
        let detail = join(greeting).await.problem(400, "invalid_request");
        assert!(detail.contains(reason), "{detail}");
    }
    let id = join(Greeting::at(SystemTime::now())).await.expect(200)["node"].take();
    let revoke = format!("/v1/admin/nodes/{}/revoke", id.as_str().unwrap());
    let revoked = site.operator().await.post(&revoke, json!({})).await;
    assert_eq!(revoked.expect(200)["state"], "revoked");

    tokio::time::sleep(Duration::from_secs(1)).await;
    refused(&brief, "the token has expired").await;
    refused(&brief[..40], "not a whole token").await;
}
