//! A registry like Docker Hub, on loopback: tokens from one host, and blobs from another.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use axum::{
    Router,
    extract::Request,
    http::StatusCode,
    response::{IntoResponse, Redirect, Response},
};
use tokio::net::TcpListener;

use super::*;
use crate::{images::Credentials, network::outbound, tests::Server};

#[derive(Default)]
struct Books {
    /// By tag or digest.
    contents: HashMap<String, Vec<u8>>,
    tokens: u32,
    /// How many more requests the last token is good for.
    uses: u32,
    requests: u32,
}

struct Registry {
    url: String,
    books: Arc<Mutex<Books>>,
}

async fn serve(answer: impl Fn(Request) -> Response + Clone + Send + Sync + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let router = Router::new().fallback(move |request| std::future::ready(answer(request)));
    tokio::spawn(axum::serve(listener, router).into_future());
    url
}

impl Registry {
    async fn start(blobs: Vec<Vec<u8>>) -> Self {
        let books = Arc::new(Mutex::new(Books::default()));
        let named = blobs.into_iter().map(|blob| (digest_of(&blob), blob));
        books.lock().unwrap().contents.extend(named);
        let shared = books.clone();
        let other = serve(move |request| {
            assert!(!request.headers().contains_key("authorization"));
            let mut books = shared.lock().unwrap();
            if let Some(query) = request.uri().query() {
                assert_eq!(query, "service=a%2C+b&scope=repository%3Ateam%2Fapp%3Apull");
                (books.tokens, books.uses) = (books.tokens + 1, 2);
                return axum::Json(json!({ "access_token": books.tokens.to_string() }))
                    .into_response();
            }
            let blob = books.contents.get(&request.uri().path()[1..]);
            blob.cloned().ok_or(StatusCode::FORBIDDEN).into_response()
        })
        .await;
        let shared = books.clone();
        let url = serve(move |request| {
            let mut books = shared.lock().unwrap();
            books.requests += 1;
            let token = request.headers().get("authorization");
            if books.uses == 0 || token.is_none_or(|it| *it != format!("Bearer {}", books.tokens)) {
                let offer =
                    format!(r#"Basic realm="x", bearer Realm="{other}/token",service="a, b""#);
                return (StatusCode::UNAUTHORIZED, [("www-authenticate", offer)]).into_response();
            }
            books.uses -= 1;
            match request.uri().path().rsplit_once('/').unwrap() {
                ("/v2/team/app/blobs", digest) => {
                    Redirect::temporary(&format!("{other}/{digest}")).into_response()
                }
                ("/v2/team/app/manifests", name) => books
                    .contents
                    .get(name)
                    .cloned()
                    .ok_or(StatusCode::NOT_FOUND)
                    .into_response(),
                _ => StatusCode::NOT_FOUND.into_response(),
            }
        })
        .await;
        Self { url, books }
    }

    fn put(&self, name: &str, content: &[u8]) {
        self.books
            .lock()
            .unwrap()
            .contents
            .insert(name.into(), content.into());
    }

    async fn pull(&self, server: &Server, version: &str) -> Result<Image> {
        pull(server, &format!("{}/team/app{version}", self.url)).await
    }
}

async fn pull(server: &Server, name: &str) -> Result<Image> {
    pull_as(server, name, None).await
}

/// No tenant's rule can allow loopback.
async fn pull_as(server: &Server, name: &str, login: Option<Credentials>) -> Result<Image> {
    let (operator, site) = (
        server.admin_key("", "operator").await,
        json!({ "services": ["127.0.0.1"] }),
    );
    server.manage(&operator, "PUT /site", site).await.ok();
    let client = outbound::client(&server.app, None).await?;
    Image::pull_through(client, None, &name.parse()?, login).await
}

#[tokio::test]
async fn an_index_is_followed_with_tokens_that_expire_and_that_storage_never_sees() {
    let (server, ours) = (Server::start().await, Sample::new("amd64"));
    let registry = Registry::start(ours.blobs()).await;
    let listed = index(&[
        ("unknown/unknown", b"attestation"),
        ("windows/amd64", b"windows"),
        ("linux/amd64/v3", b"newer CPUs"),
        ("linux/amd64", &ours.manifest),
    ]);
    registry.put("latest", &listed);
    ours.assert_is(registry.pull(&server, "").await).await;
    assert_eq!(registry.books.lock().unwrap().tokens, 3);
    let pinned = format!("@{}", digest_of(&ours.manifest));
    ours.assert_is(registry.pull(&server, &pinned).await).await;
}

#[tokio::test]
async fn nothing_that_differs_from_its_digest_is_taken() {
    let (server, ours) = (Server::start().await, Sample::new("amd64"));
    let other = Sample::new("arm64");
    let pinned = format!("@{}", digest_of(&ours.manifest));
    let [gzipped, _, plain] = &ours.stored[..] else {
        unreachable!()
    };
    for (version, real, false_one, cause) in [
        (
            &*pinned,
            &ours.manifest,
            &other.manifest[..],
            "does not match",
        ),
        ("", &ours.manifest, &other.manifest, "does not match"),
        ("", &ours.config, &other.config, "does not match"),
        ("", plain, &other.stored[2], "does not match"),
        ("", plain, &[&plain[..], b"more"].concat(), "has more than"),
        ("", gzipped, &gzipped[..gzipped.len() / 2], "does not match"),
    ] {
        let registry = Registry::start(ours.blobs()).await;
        registry.put("latest", &index(&[("linux/amd64", &ours.manifest)]));
        registry.put(&digest_of(real), false_one);
        assert_fails(registry.pull(&server, version).await, cause).await;
    }
}

#[tokio::test]
async fn what_cannot_be_pulled_says_why() {
    let (server, arm) = (Server::start().await, Sample::new("arm64"));
    let registry = Registry::start(arm.blobs()).await;
    let chart = json!({ "schemaVersion": 2, "config": descriptor("helm", b"") });
    let lost = json!({ "schemaVersion": 2, "config": descriptor("config.v1+json", b"") });
    for (manifest, cause) in [
        (
            arm.manifest.clone(),
            "for linux/arm64, and sandboxes need linux/amd64",
        ),
        (
            index(&[
                ("linux/s390x", b"a"),
                ("linux/arm64", b"b"),
                ("unknown/unknown", b"c"),
            ]),
            "for linux/arm64, linux/s390x, and",
        ),
        (
            br#"{"schemaVersion":1,"fsLayers":[]}"#.into(),
            "push the image again",
        ),
        (chart.to_string().into(), "no container image"),
        (lost.to_string().into(), "storage at 127.0.0.1 answered 403"),
        (b"<html>".into(), "manifest is malformed"),
    ] {
        registry.put("latest", &manifest);
        assert_fails(registry.pull(&server, "").await, cause).await;
    }
    assert_fails(
        registry.pull(&server, ":other").await,
        "no such image or tag",
    )
    .await;

    let looping = serve(|_| Redirect::temporary("/again").into_response()).await;
    assert_fails(
        pull(&server, &format!("{looping}/a")).await,
        "more than 5 times",
    )
    .await;
    let name = format!("{}/team/app", registry.url);
    let login = Credentials {
        username: "me".into(),
        password: "hunter2".into(),
    };
    let in_clear = pull_as(&server, &name, Some(login)).await;
    assert_fails(in_clear, "never sent over plain HTTP").await;
}

#[tokio::test]
async fn a_tenants_pull_needs_a_rule_and_its_refusal_is_audited() {
    let (server, registry) = (Server::start().await, Registry::start(Vec::new()).await);
    let (tenant, _) = server.tenant("acme").await;
    let name = format!("{}/team/app", registry.url).parse().unwrap();
    let target = registry.url.replace("http://", "");
    let advice = format!("ask the tenant's admin to allow {target} under Network");
    assert_fails(Image::pull(&server.app, tenant, &name, None).await, &advice).await;
    assert_eq!(registry.books.lock().unwrap().requests, 0);
    let mut log = server.audit_log("tenant=acme").await;
    log.retain(|entry| entry["action"] == "image_pull.deny");
    assert_eq!((log.len(), &log[0]["object"]), (1, &json!(target)));
}
