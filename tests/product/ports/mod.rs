//! Reaching servers in a sandbox.

mod browser;
mod domain;
mod routed;

use bulkhead_net::Authority;
use bulkhead_tests::{App, Reply, Sandbox};
use reqwest::{RequestBuilder, Upgraded};
use secrecy::ExposeSecret;
use serde_json::{Value, json};
use time::{Duration, OffsetDateTime};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const TOKEN: &str = "e2b-traffic-access-token";

/// A sandbox that runs `servers.py`.
async fn serving(app: &App, ports: Value) -> Sandbox {
    let settings = json!({ "ports": ports, "rolling_snapshots": false });
    let sandbox = app.create_with(settings).await;
    let now = OffsetDateTime::now_utc();
    let unknown = Authority::generate("unknown", now).unwrap();
    let own = (unknown.issue(&["a.test".into()], now, Duration::DAY)).unwrap();
    let pem = format!("{}{}", own.certificate, own.key.expose_secret());
    sandbox.upload("tls.pem", pem).await;
    (sandbox.upload("servers.py", include_str!("servers.py"))).await;
    let command = json!({ "command": "python3 servers.py", "background": true });
    let id = sandbox.exec(command).await["id"].take();
    let output = format!("/commands/{}/output", id.as_str().unwrap());
    let output = sandbox.request(reqwest::Method::GET, &output);
    let mut output = bulkhead_tests::Events::open(output).await;
    output.next_named("stdout").await;
    sandbox
}

async fn token_of(sandbox: &Sandbox) -> String {
    let directions = sandbox.get("/ports/8000").await.expect(200);
    directions["traffic_token"].as_str().unwrap().into()
}

/// Asserts that it is refused as the E2B SDKs expect, and gives the message.
async fn refusal(request: RequestBuilder, status: u16) -> String {
    let body = Reply::of(request).await.expect(status);
    assert_eq!(body["code"], status);
    body["message"].as_str().unwrap().into()
}

/// Opens one with the example of RFC 6455, and checks that it echoes.
async fn websocket(request: RequestBuilder) -> Upgraded {
    let request = request
        .header("connection", "keep-alive, Upgrade")
        .header("upgrade", "websocket")
        .header("sec-websocket-version", "13")
        .header("sec-websocket-key", "dGhlIHNhbXBsZSBub25jZQ==");
    let response = request.send().await.unwrap();
    assert_eq!(response.status(), 101);
    let accept = &response.headers()["sec-websocket-accept"];
    assert_eq!(accept, "s3pPLMBiTxaQ9kYGzzhZRbK+xOo=");
    let mut socket = response.upgrade().await.unwrap();
    for _ in 0..2 {
        let hello = b"\x81\x85\x37\xfa\x21\x3d\x7f\x9f\x4d\x51\x58";
        socket.write_all(hello).await.unwrap();
        socket.flush().await.unwrap();
        let mut echo = [0; 7];
        socket.read_exact(&mut echo).await.unwrap();
        assert_eq!(&echo, b"\x81\x05HELLO");
    }
    socket
}
