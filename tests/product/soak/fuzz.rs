//! Damaged input for the parsers that face a client or a guest. None may panic or answer 500.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use axum::Router;
use bulkhead_tests::{
    Appliance, Outlet, Reply, Role, block_on,
    upstream::{Host, Web},
};
use fastrand::Rng;
use futures::{StreamExt, stream};
use rustls::{
    ClientConfig, ClientConnection, RootCertStore,
    crypto::aws_lc_rs::default_provider,
    pki_types::{CertificateDer, pem::PemObject},
};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpStream, UdpSocket},
    time::timeout,
};
use tokio_rustls::TlsConnector;

use super::mutate;

const CASES: u64 = 300;
const AT_ONCE: usize = 8;
/// Damaged input may leave the other side waiting for more.
const PATIENCE: Duration = Duration::from_millis(500);
const HOST: &str = "service.fuzz.test";

#[derive(Debug, Clone)]
enum Body {
    Raw(&'static str),
    Json(Value),
    /// A message of a Connect stream.
    Framed(Value),
}

/// An HTTP/1.1 request. Its `fixed` headers get it past the gate.
#[derive(Debug)]
struct Request {
    line: String,
    fixed: String,
    headers: &'static str,
    body: Body,
}

impl Request {
    fn damaged(&self, rng: &mut Rng) -> Vec<u8> {
        let mut body = self.body.clone();
        // The parts are the line, the headers, the body's bytes and, most often, its meaning.
        let part = rng.usize(..if let Body::Raw(_) = body { 3 } else { 6 });
        if let (3.., Body::Json(value) | Body::Framed(value)) = (part, &mut body) {
            mutate::json(rng, value);
        }
        self.encode(&body, |index, bytes| match index == part {
            true => mutate::bytes(rng, bytes),
            false => bytes.to_vec(),
        })
    }

    fn encode(&self, body: &Body, mut change: impl FnMut(usize, &[u8]) -> Vec<u8>) -> Vec<u8> {
        let body = match body {
            Body::Raw(text) => text.as_bytes().to_vec(),
            Body::Json(value) => value.to_string().into(),
            Body::Framed(value) => {
                let text = value.to_string();
                let length = u32::try_from(text.len()).unwrap().to_be_bytes();
                [&[0], &length[..], text.as_bytes()].concat()
            }
        };
        let (line, headers) = (
            change(0, self.line.as_bytes()),
            change(1, self.headers.as_bytes()),
        );
        let body = change(2, &body);
        let fixed = format!(
            " HTTP/1.1\r\n{}content-length: {}\r\n",
            self.fixed,
            body.len()
        );
        [&line, fixed.as_bytes(), &headers, b"\r\n\r\n", &body].concat()
    }
}

struct Server {
    address: SocketAddr,
    name: &'static str,
    tls: Arc<ClientConfig>,
}

impl Server {
    fn new(address: SocketAddr, name: &'static str, ca: &[u8]) -> Self {
        let mut roots = RootCertStore::empty();
        roots
            .add(CertificateDer::from_pem_slice(ca).unwrap())
            .unwrap();
        let tls = ClientConfig::builder_with_provider(default_provider().into());
        let tls = tls.with_safe_default_protocol_versions().unwrap();
        let tls = tls.with_root_certificates(roots);
        let tls = Arc::new(tls.with_no_client_auth());
        Self { address, name, tls }
    }

    async fn status(&self, request: &[u8], patience: Duration) -> Option<u16> {
        let stream = TcpStream::connect(self.address).await.unwrap();
        let tls = TlsConnector::from(self.tls.clone());
        let stream = tls.connect(self.name.try_into().unwrap(), stream).await;
        exchange(stream.unwrap(), request, patience).await
    }

    async fn fuzz(&self, request: &Request) {
        let valid = request.encode(&request.body, |_, bytes| bytes.to_vec());
        let status = self.status(&valid, bulkhead_tests::PATIENCE).await;
        assert!(
            matches!(status, Some(200..300)),
            "{status:?}: {}",
            request.line
        );
        let case = async |seed| {
            let damaged = request.damaged(&mut Rng::with_seed(seed));
            let status = self.status(&damaged, PATIENCE).await;
            assert_ne!(status, Some(500), "case {seed} of {}", request.line);
            status.is_some()
        };
        let cases = stream::iter(0..CASES).map(case).buffer_unordered(AT_ONCE);
        let answered = cases.filter(|&is_answered| async move { is_answered });
        println!(
            "{} of {CASES} answered: {}",
            answered.count().await,
            request.line
        );
    }
}

async fn exchange(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    request: &[u8],
    patience: Duration,
) -> Option<u16> {
    let mut start = [0; b"HTTP/1.1 200".len()];
    let talk = async {
        stream.write_all(request).await?;
        stream.flush().await?;
        stream.read_exact(&mut start).await
    };
    timeout(patience, talk).await.ok()?.ok()?;
    str::from_utf8(&start[9..]).ok()?.parse().ok()
}

#[tokio::test]
async fn nothing_that_a_client_sends_faults_the_server() {
    let appliance = &Appliance::start().await;
    appliance.set_warm_pool(0).await;
    (appliance.admin(&["network", "allow", "--tenant", "default", "*.a.test"])).await;
    let app = appliance.app();
    let create = app
        .request(reqwest::Method::POST, "/v2/sandboxes")
        .header("x-api-key", &app.key);
    let create = create.json(&json!({ "templateID": "base", "timeout": 3600 }));
    let created = Reply::of(create).await.expect(201);
    let [id, token] = ["sandboxID", "envdAccessToken"].map(|it| created[it].as_str().unwrap());
    let address = app
        .url
        .trim_start_matches("https://")
        .replace("localhost", "127.0.0.1");
    let ca = std::fs::read(&app.ca).unwrap();
    let server = Server::new(address.parse().unwrap(), "localhost", &ca);

    let host = format!("host: {address}\r\n");
    let keyed = format!(
        "{host}authorization: Bearer {0}\r\nx-api-key: {0}\r\n",
        app.key
    );
    let agent = format!(
        "{host}x-access-token: {token}\r\ne2b-sandbox-id: {id}\r\ne2b-sandbox-port: 49983\r\n"
    );
    let plain = "content-type: application/json";
    let as_user = "content-type: application/json\r\nauthorization: Basic dXNlcjo=";
    let form = "--b\r\nContent-Disposition: form-data; name=\"file\"; filename=\"d/a.txt\"\r\n\r\nhi\r\n--b--\r\n";
    let process = json!({ "cmd": "true", "args": ["a"], "envs": { "A": "1" }, "cwd": "/tmp" });
    let tool =
        json!({ "name": "read_file", "arguments": { "sandbox_id": id, "path": "/etc/passwd" } });
    let rules = json!({ "allowOut": ["*.a.test"], "denyOut": ["0.0.0.0/0"] });
    let file = format!("/v1/sandboxes/{id}/files?path=/etc/passwd");
    #[rustfmt::skip]
    let requests = [
        ("POST /process.Process/Start".into(), &agent, "content-type: application/connect+json\r\nconnect-timeout-ms: 1000",
            Body::Framed(json!({ "process": process, "tag": "t", "stdin": false }))),
        ("POST /filesystem.Filesystem/ListDir".into(), &agent, as_user, Body::Json(json!({ "path": "~", "depth": 1 }))),
        ("POST /filesystem.Filesystem/Stat".into(), &agent, as_user, Body::Json(json!({ "path": "/etc/passwd" }))),
        ("POST /files?username=user".into(), &agent, "content-type: multipart/form-data; boundary=b", Body::Raw(form)),
        ("GET /files?path=/etc/passwd&username=user".into(), &agent, "range: bytes=1-2\r\naccept-encoding: gzip", Body::Raw("")),
        (format!("GET {file}"), &keyed, "range: bytes=1-2", Body::Raw("")),
        ("GET /v2/sandboxes?metadata=a%3Db&state=running,paused&limit=5".into(), &keyed, plain, Body::Raw("")),
        (format!("GET /sandboxes/{id}/metrics?start=1&end=4000000000"), &keyed, plain, Body::Raw("")),
        (format!("PUT /sandboxes/{id}/network"), &keyed, plain, Body::Json(rules)),
        ("POST /v3/templates".into(), &keyed, plain,
            Body::Json(json!({ "name": "a:b", "tags": ["c"], "cpuCount": 1, "memoryMB": 512 }))),
        ("POST /mcp".into(), &keyed, "content-type: application/json\r\nmcp-protocol-version: 2025-11-25",
            Body::Json(json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": tool }))),
        // Last, since it may end the sandbox.
        (format!("POST /sandboxes/{id}/timeout"), &keyed, plain, Body::Json(json!({ "timeout": 3600 }))),
    ];
    let before = appliance.process(Role::Server).unwrap();
    for (line, fixed, headers, body) in requests {
        let fixed = fixed.clone();
        server
            .fuzz(&Request {
                line,
                fixed,
                headers,
                body,
            })
            .await;
    }
    assert!(before.is_alive());
    super::assert_never_faulted(appliance);
    appliance.stop().await;
}

#[tokio::test]
async fn nothing_that_a_guest_sends_faults_the_gateway() {
    let appliance = &Appliance::start().await;
    appliance.set_warm_pool(0).await;
    Web::serve(&Host::public(HOST), Router::new().fallback("hello")).await;
    let (_sandbox, outlet) = Outlet::to_connector(appliance, HOST).await;
    let processes = appliance.footprint().processes;
    let fuzz = move || outlet.namespace.within(|| block_on(fuzz_gateway(&outlet)));
    tokio::task::spawn_blocking(fuzz).await.unwrap();
    assert!(
        processes
            .iter()
            .all(|it| it.is_alive() || it.name == "postgres")
    );
    super::assert_never_faulted(appliance);
    appliance.stop().await;
}

async fn fuzz_gateway(outlet: &Outlet) {
    let server = Server::new((outlet.address, 443).into(), HOST, outlet.ca.as_bytes());
    let request = Request {
        line: "GET /a%20b?c=d&e".into(),
        fixed: String::new(),
        headers: "host: service.fuzz.test:443\r\naccept-encoding: gzip\r\nconnection: keep-alive, te",
        body: Body::Raw("f"),
    };
    let mut hello = Vec::new();
    let client = ClientConnection::new(server.tls.clone(), HOST.try_into().unwrap());
    client.unwrap().write_tls(&mut hello).unwrap();
    let query = b"\0\x07\x01\0\0\x01\0\0\0\0\0\0\x07service\x04fuzz\x04test\0\0\x01\0\x01";
    let stream_query = [&[0, 35], &query[..]].concat();
    let plain = request.encode(&request.body, |_, bytes| bytes.to_vec());

    let datagrams = &UdpSocket::bind("0.0.0.0:0").await.unwrap();
    let case = async |seed| {
        let rng = &mut Rng::with_seed(seed);
        for (port, valid) in [(443, &hello), (80, &plain), (53, &stream_query)] {
            let stream = TcpStream::connect((outlet.address, port)).await.unwrap();
            exchange(stream, &mutate::bytes(rng, valid), PATIENCE / 5).await;
        }
        let damaged = mutate::bytes(rng, query);
        datagrams.send_to(&damaged, (outlet.address, 53)).await.ok();
    };
    let cases = stream::iter(0..CASES * 5).map(case);
    cases.buffer_unordered(AT_ONCE).count().await;
    server.fuzz(&request).await;
}
