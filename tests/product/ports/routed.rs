//! By routing headers and by tunnel, which need no DNS.

use std::{io::ErrorKind, process::Stdio};

use bulkhead_tests::{App, Finished, Reply, Sandbox, shared, until};
use futures::{SinkExt, channel::mpsc};
use reqwest::{Body, Method, RequestBuilder};
use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
    process::Child,
};

use super::{TOKEN, refusal, serving, token_of, websocket};

fn to(app: &App, method: Method, sandbox: &str, port: u16, path: &str) -> RequestBuilder {
    let request = app.http.request(method, format!("{}{path}", app.url));
    let request = request.header("e2b-sandbox-id", sandbox);
    request.header("e2b-sandbox-port", port)
}

#[tokio::test]
async fn a_port_is_reached_by_its_owner_and_never_acts_as_the_portal() {
    let app = shared::app().await;
    let sandbox = serving(&app, json!({ "https_ports": [8443] })).await;
    let token = token_of(&sandbox).await;
    let bare = |port, path: &str| to(&app, Method::GET, &sandbox.id, port, path);
    let get = |port, path: &str| bare(port, path).header(TOKEN, &token);

    let directions = sandbox.get("/ports/8000").await.expect(200);
    let mut request = app.http.get(directions["url"].as_str().unwrap());
    for (name, value) in directions["headers"].as_object().unwrap() {
        request = request.header(name, value.as_str().unwrap());
    }
    let request = request.header("cookie", "__Host-bulkhead-session=s; a=1");
    let request = request.header("x-api-key", &app.key).bearer_auth("its-own");
    let reply = Reply::of(request).await;
    let expected = json!({
        "path": "/",
        "accept": "*/*",
        "authorization": "Bearer its-own",
        "host": "localhost:8000",
        "x-forwarded-for": "127.0.0.1",
        "x-forwarded-host": app.url.strip_prefix("https://"),
        "x-forwarded-proto": "https",
    });
    assert_eq!(reply.expect(200), expected);
    let mut names: Vec<_> = reply.headers.keys().map(|name| name.as_str()).collect();
    names.sort_unstable();
    assert_eq!(
        names.join(" "),
        "cache-control content-length content-security-policy cross-origin-resource-policy date \
         x-content-type-options x-frame-options"
    );
    assert_eq!(reply.headers["cache-control"], "no-store");
    let policy = reply.headers["content-security-policy"].to_str().unwrap();
    assert!(policy.starts_with("sandbox;"));

    for port in [8000, 8001, 8002, 8443, 49999] {
        let path = "/v1/sandboxes?a=%2F";
        assert_eq!(Reply::of(get(port, path)).await.expect(200)["path"], path);
    }
    let by_key = Reply::of(bare(8000, "/").bearer_auth(&app.key)).await;
    assert!(by_key.expect(200)["authorization"].is_null());
    assert!(refusal(get(9, "/"), 502).await.contains("port is not open"));
    let cut = Reply::try_of(get(8000, "/cut")).await;
    assert!(cut.is_err(), "half a body passed for a whole one");
    websocket(get(8000, "/")).await;
    for client in [app.clone(), app.clone().keeping_connections()] {
        let post = to(&client, Method::POST, &sandbox.id, 8000, "/");
        streams_both_ways(post.header(TOKEN, &token)).await;
    }

    strangers_learn_nothing(&sandbox).await;
    forwards_any_tcp(&sandbox).await;

    let admin = shared::appliance().admin_of("default").await;
    let log = format!("/v1/admin/audit?action=port.connect&object={}", sandbox.id);
    // Five ports over HTTP and two through the tunnel, however many requests there were.
    until("the audit log", async || admin.list(&log).await.len() >= 7).await;
    assert_eq!(admin.list(&log).await.len(), 7);

    let mut open = websocket(get(8000, "/")).await;
    sandbox.suspend().await;
    assert!(open.read_u8().await.is_err());
    Reply::of(get(8000, "/")).await.expect(200);

    let quarantine = format!("/v1/admin/sandboxes/{}/quarantine", sandbox.id);
    let imposed = admin.put(&quarantine, json!({ "reason": "test" })).await;
    imposed.expect(200);
    assert!(refusal(get(8000, "/"), 403).await.contains("quarantine"));
    assert!(admin.delete(&quarantine).await.status < 300);
    // The quarantine may have suspended it by now.
    sandbox.resume().await;

    let own = format!("/v1/sandboxes/{}", sandbox.id);
    (app.patch(&own, json!({ "wake_on_access": false })).await).expect(200);
    sandbox.pause().await;
    assert!(refusal(get(8000, "/"), 502).await.contains("was not found"));
    sandbox.delete().await;
    assert!(refusal(get(8000, "/"), 502).await.contains("was not found"));
}

/// Each piece comes back before the next is sent.
async fn streams_both_ways(request: RequestBuilder) {
    let (mut sender, pieces) = mpsc::channel::<std::io::Result<Vec<u8>>>(1);
    let mut response = (request.body(Body::wrap_stream(pieces)).send().await).unwrap();
    for size in [1, 1000, 700_000] {
        let (piece, mut echo) = (Vec::from_iter((0..size).map(|_| fastrand::u8(..))), vec![]);
        sender.send(Ok(piece.clone())).await.unwrap();
        while echo.len() < size {
            echo.extend(response.chunk().await.unwrap().unwrap());
        }
        assert!(echo == piece);
    }
    drop(sender);
    assert_eq!(response.bytes().await.unwrap(), "");
}

async fn strangers_learn_nothing(sandbox: &Sandbox) {
    let (app, unknown) = (&sandbox.app, "0".repeat(20));
    let (neighbour, sibling) = (shared::neighbour().await, shared::app().await);
    let mut forged = token_of(sandbox).await;
    forged.pop();
    for (name, value, status) in [
        ("x-nothing", "", 403),
        (TOKEN, &forged, 403),
        ("x-access-token", &token_of(sandbox).await, 403),
        ("x-api-key", &neighbour.key, 502),
        ("x-api-key", &sibling.key, 502),
    ] {
        let ask = |id| {
            refusal(
                to(app, Method::GET, id, 8000, "/").header(name, value),
                status,
            )
        };
        assert_eq!(ask(&sandbox.id).await, ask(&unknown).await, "{name}");
    }
    let ours = |port: &str| {
        let request = app.request(Method::GET, "/v1/sandboxes");
        let request = request.header("bulkhead-sandbox-id", &sandbox.id);
        Reply::of(request.header("bulkhead-sandbox-port", port))
    };
    ours("9").await.problem(502, "port_closed");
    for port in ["", "0", "65536", "http"] {
        ours(port).await.problem(400, "invalid_request");
    }
    let link = sandbox.post("/ports/8000/links", json!({})).await;
    assert!(
        link.problem(400, "invalid_request")
            .contains("sandbox_domain")
    );
}

async fn forward(sandbox: &Sandbox, port: u16) -> (Child, TcpStream) {
    let mut cli = sandbox.app.cli();
    cli.args(["sandbox", "forward", &sandbox.id, &format!("0:{port}")]);
    let cli = cli.stdout(Stdio::piped()).stderr(Stdio::piped());
    let (mut child, mut line) = (cli.spawn().unwrap(), String::new());
    let mut output = BufReader::new(child.stdout.take().unwrap());
    output.read_line(&mut line).await.unwrap();
    let stream = TcpStream::connect(line.split(' ').nth(1).unwrap()).await;
    (child, stream.unwrap())
}

async fn forwards_any_tcp(sandbox: &Sandbox) {
    let mut sent = Vec::from_iter((0..3_000_000).map(|_| fastrand::u8(..)));
    let (_cli, mut stream) = forward(sandbox, 7000).await;
    stream.write_all(&sent).await.unwrap();
    stream.shutdown().await.unwrap();
    let mut received = Vec::new();
    stream.read_to_end(&mut received).await.unwrap();
    sent.reverse();
    assert!(received == sent);

    let (_cli, mut stream) = forward(sandbox, 7001).await;
    let mut greeting = String::new();
    stream.read_to_string(&mut greeting).await.unwrap();
    assert_eq!(greeting, "bye");
    stream.write_all(&sent).await.unwrap();
    drop(stream);
    let size = "until test -s received; do sleep 0.1; done; cat received";
    assert_eq!(sandbox.run(size).await, "3000000");

    let (mut cli, mut stream) = forward(sandbox, 9).await;
    let closed = stream.read_u8().await.unwrap_err();
    assert_eq!(closed.kind(), ErrorKind::ConnectionReset);
    let mut errors = BufReader::new(cli.stderr.take().unwrap()).lines();
    let complaint = errors.next_line().await.unwrap().unwrap();
    assert!(complaint.contains("port is not open"), "{complaint}");

    let unknown = ["sandbox", "forward", &"0".repeat(20), "0:80"];
    let refused = Finished::of(sandbox.app.cli().args(unknown)).await;
    refused.failure("no such sandbox");
}
