//! Debian's `docker-registry`, and a stand-in for Docker Hub's tokens and storage.

use std::fs;

use axum::{
    Json, Router,
    extract::Path,
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Redirect},
    routing::get,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use bulkhead_tests::{
    Appliance, until,
    upstream::{Host, Web},
};
use serde_json::Value;
use tokio::{net::TcpStream, process::Child};

use super::*;

const PASSWORD: &str = "p4ss: wörd-7c1e";
/// From `htpasswd -nbB ci PASSWORD`.
const HTPASSWD: &str = "ci:$2y$04$wxbXn1vt.tFq0A.r8Bh/De2UwYVW6iHU8H9Gp0QPOMc4ICeqKvw4u";
const LOGIN: &str = "--username ci --password-stdin";

async fn start_registry(host: &Host) -> Child {
    host.certificate().await;
    let (dir, pki) = (scratch_dir(), &upstream::authority().await.dir);
    let file = |ending| pki.join(format!("{}.{ending}", host.name));
    let config = json!({
        "version": "0.1",
        "log": { "level": "error", "accesslog": { "disabled": true } },
        "storage": { "filesystem": { "rootdirectory": dir } },
        "auth": { "htpasswd": { "realm": "test", "path": dir.join("htpasswd") } },
        "http": { "addr": format!("{}:5000", host.address), "tls": { "certificate": file("pem"), "key": file("key") } },
    });
    fs::write(dir.join("htpasswd"), HTPASSWD).unwrap();
    fs::write(dir.join("config.yml"), config.to_string()).unwrap();
    let mut registry = upstream::command("setpriv");
    registry.args(["--pdeathsig=KILL", "docker-registry", "serve", "config.yml"]);
    let registry = registry.current_dir(dir).stderr(Stdio::null());
    let mut registry = registry.kill_on_drop(true).spawn().unwrap();
    until("the registry to listen", async || {
        assert_eq!(registry.try_wait().unwrap(), None, "the registry exited");
        TcpStream::connect((host.address, 5000)).await.is_ok()
    })
    .await;
    registry
}

async fn allow(appliance: &Appliance, arguments: &[&str]) {
    let allow = [&["network", "allow", "--tenant", "default"], arguments];
    appliance.admin(&allow.concat()).await;
}

#[tokio::test]
async fn an_image_from_a_private_registry_runs_and_outlasts_failed_pulls() {
    let (appliance, app) = (upstream::shared().await, shared::app().await);
    let host = Host::private("registry.images.test");
    let (mut registry, baked) = tokio::join!(start_registry(&host), Baked::new(None));
    for (tag, format) in [("amd64", "v2s2"), ("arm64", "oci")] {
        let to = format!("docker://{}:5000/team/app:{tag}", host.address);
        let login = format!("--dest-creds=ci:{PASSWORD}");
        baked
            .copy(
                tag,
                &to,
                &["--dest-tls-verify=false", &login, "--format", format],
            )
            .await;
    }
    let target = "registry.images.test:5000";
    let build = async |tag: &str, password: &str| {
        let login = if password.is_empty() { "" } else { LOGIN };
        let line = format!("build pulled --image {target}/team/app:{tag} {login}");
        template(app.cli(), &line, password.as_bytes()).await
    };
    assert_fails(
        &build("amd64", PASSWORD).await,
        &format!("allow {target} under"),
    );
    allow(appliance, &[target]).await;
    assert_fails(&build("amd64", PASSWORD).await, "with private addresses");
    allow(appliance, &[target, "--private"]).await;
    let built = build("amd64", &format!("{PASSWORD}\r\n")).await;
    assert!(built.stderr.contains("Layer 3 of 3"), "{built:?}");
    built.success();

    assert_fails(
        &build("amd64", "wrong").await,
        "refused the user name and password",
    );
    assert_fails(&build("amd64", "").await, "wants a user name and password");
    assert_fails(&build("arm64", PASSWORD).await, "for linux/arm64");
    assert_fails(&build("none", PASSWORD).await, "no such image or tag");
    registry.kill().await.unwrap();
    assert_fails(
        &build("amd64", PASSWORD).await,
        &format!("cannot call {target}"),
    );

    let sandbox = assert_is_baked(&app, "pulled").await;
    sandbox.upload("/srv/app/note", "kept").await;
    sandbox.suspend().await;
    assert_eq!(sandbox.run("cat note").await, "kept");
    assert!(!appliance.log().contains(PASSWORD));
    app.delete("/v1/templates/pulled").await.expect(204);
}

/// Its image is for another architecture, so a build that says so has read its manifest and a blob.
#[tokio::test]
async fn a_password_goes_to_the_token_service_alone_and_each_host_needs_a_rule() {
    let (appliance, app) = (upstream::shared().await, shared::app().await);
    let baked = Baked::new(None).await;
    baked.copy("arm64", "dir:flat", &[]).await;
    let flat = baked.0.join("flat");
    let manifest = fs::read(flat.join("manifest.json")).unwrap();
    let hub = get(async move |Path(path): Path<String>, headers: HeaderMap| {
        if headers
            .get("authorization")
            .is_none_or(|it| it != "Bearer t0ken")
        {
            let challenge = r#"Bearer realm="https://auth.images.test/token",service="hub""#;
            return (StatusCode::UNAUTHORIZED, [("www-authenticate", challenge)]).into_response();
        }
        match path.split_once("/blobs/sha256:") {
            Some((_, hex)) => {
                Redirect::temporary(&format!("https://blobs.images.test/{hex}")).into_response()
            }
            None => manifest.into_response(),
        }
    });
    let serve = async |name, path, route| {
        Web::serve(&Host::public(name), Router::new().route(path, route)).await
    };
    let hub = serve("hub.images.test", "/v2/{*path}", hub).await;
    let token = get(async || Json(json!({ "token": "t0ken" })));
    let auth = serve("auth.images.test", "/token", token).await;
    let blob = get(async move |Path(hex): Path<String>| fs::read(flat.join(hex)).unwrap());
    let blobs = serve("blobs.images.test", "/{hex}", blob).await;

    let line = format!("build hub --image hub.images.test/team/app {LOGIN}");
    let build = async || template(app.cli(), &line, PASSWORD.as_bytes()).await;
    for web in [&hub, &auth, &blobs] {
        let name = &web.host.name;
        assert_fails(&build().await, &format!("allow {name}:443"));
        assert_eq!(web.connections(), 0);
        allow(appliance, &[name]).await;
    }
    assert_fails(&build().await, "for linux/arm64");
    let shown = |web: &Web| {
        let header = |seen: upstream::Seen| {
            Some(seen.headers.get("authorization")?.to_str().ok()?.to_owned())
        };
        let mut all = Vec::from_iter(web.requests().into_iter().filter_map(header));
        all.dedup();
        all
    };
    let basic = format!("Basic {}", BASE64_STANDARD.encode(format!("ci:{PASSWORD}")));
    assert_eq!(
        [&hub, &auth, &blobs].map(shown),
        [vec!["Bearer t0ken".into()], vec![basic], vec![]]
    );

    let mirror = Web::serve(&Host::private("mirror.images.test"), Router::new()).await;
    let operator = appliance.operator().await;
    let mut mirrors: Value = operator.get("/v1/admin/site").await.expect(200)["mirrors"].take();
    mirrors["docker"] = json!("https://mirror.images.test/hub");
    appliance.change_site(json!({ "mirrors": mirrors })).await;
    let short = template(app.cli(), "build hub --image ubuntu:22.04", b"").await;
    assert_fails(&short, "mirror.images.test has no such image");
    assert_eq!(
        mirror.requests()[0].path,
        "/v2/hub/library/ubuntu/manifests/22.04"
    );
    app.delete("/v1/templates/hub").await.expect(204);
}
