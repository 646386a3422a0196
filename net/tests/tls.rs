//! Real TLS connections on loopback.

#![allow(clippy::unwrap_used)]

use std::{convert::Infallible, fs, net::SocketAddr, process::Command};

use axum::{
    Extension, Router,
    body::{Body, Bytes},
    http::{Method, StatusCode},
    routing::{get, put},
};
use bulkhead_net::{
    Authority, Error, Identity, Peer, SigningRequest, Site,
    cluster::{self, Credentials, Pin, Token},
};
use bulkhead_protocol::NodeId;
use secrecy::ExposeSecret;
use time::{Duration, OffsetDateTime};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use tokio_util::sync::CancellationToken;

fn authority() -> Authority {
    Authority::generate("Test CA", OffsetDateTime::now_utc()).unwrap()
}

fn issue(ca: &Authority, name: &str) -> Identity {
    ca.issue(&[name.into()], OffsetDateTime::now_utc(), Duration::DAY)
        .unwrap()
}

fn enrol(ca: &Authority, node: NodeId) -> Identity {
    let SigningRequest { request, key } = SigningRequest::generate().unwrap();
    let (name, now) = (cluster::node_name(node), OffsetDateTime::now_utc());
    Identity {
        certificate: ca.sign(&request, name, now, Duration::DAY).unwrap(),
        key,
        ca: ca.certificate().into(),
    }
}

fn routes() -> Router {
    let name = async |Extension(peer): Extension<Peer>| peer.name.unwrap_or_default().to_string();
    let endless = async || {
        let piece = Ok::<_, Infallible>(Bytes::from_static(&[0; 65536]));
        Body::from_stream(futures::stream::repeat(piece))
    };
    Router::new()
        .route("/", get(name))
        .route("/endless", get(endless))
        .route("/full", put(async || StatusCode::INSUFFICIENT_STORAGE))
}

async fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

async fn serve(site: Site) -> SocketAddr {
    let (listener, address) = listen().await;
    let choose = move |_: bulkhead_net::Hello<'_>| site.clone();
    tokio::spawn(bulkhead_net::serve(
        listener,
        choose,
        CancellationToken::new(),
    ));
    address
}

async fn serve_node(identity: Identity) -> SocketAddr {
    let (listener, address) = listen().await;
    tokio::spawn(async move {
        let credentials = Credentials::new(&identity).unwrap();
        cluster::serve_node(listener, &credentials, routes(), CancellationToken::new()).await;
    });
    address
}

/// The name that the other end knows the client by, if it answers.
async fn known_as(client: Result<cluster::Client, Error>) -> Option<String> {
    let reply = client.unwrap().request(Method::GET, "/").send().await;
    reply.ok()?.text().await.ok()
}

#[tokio::test]
async fn a_node_and_the_server_accept_only_each_other() {
    let (ca, node, other) = (authority(), NodeId::random(), NodeId::random());
    let (server, address) = (
        issue(&ca, cluster::SERVER_NAME),
        serve_node(enrol(&ca, node)).await,
    );
    let stranger = |identity| Identity {
        ca: ca.certificate().into(),
        ..identity
    };
    let call = |identity: &Identity, node| known_as(cluster::node_client(identity, node, address));
    assert_eq!(call(&server, node).await.unwrap(), cluster::SERVER_NAME);
    assert_eq!(call(&server, other).await, None);
    assert_eq!(call(&enrol(&ca, other), node).await, None);
    assert_eq!(
        call(&stranger(issue(&authority(), cluster::SERVER_NAME)), node).await,
        None
    );

    let address = serve(cluster::server_site(&server, routes()).unwrap()).await;
    let call = |identity: &Identity| {
        let credentials = Credentials::new(identity).unwrap();
        known_as(cluster::server_client(&credentials, &address.into()))
    };
    assert_eq!(
        call(&enrol(&ca, node)).await,
        Some(cluster::node_name(node))
    );
    assert_eq!(call(&stranger(enrol(&authority(), node))).await, None);
    let anonymous = bulkhead_net::client(ca.certificate()).unwrap();
    let anonymous = anonymous
        .resolve(cluster::SERVER_NAME, address)
        .build()
        .unwrap();
    let url = format!("https://{}:{}", cluster::SERVER_NAME, address.port());
    assert!(anonymous.get(url).send().await.is_err());
}

#[tokio::test]
async fn new_connections_both_ways_show_a_replaced_certificate() {
    let (ca, before, after) = (authority(), NodeId::random(), NodeId::random());
    let server = issue(&ca, cluster::SERVER_NAME);
    let credentials = Credentials::new(&enrol(&ca, before)).unwrap();
    let port = serve(cluster::server_site(&server, routes()).unwrap())
        .await
        .port();
    let by_name = format!("localhost:{port}").parse().unwrap();
    let client = cluster::server_client(&credentials, &by_name);
    let ((listener, address), shared) = (listen().await, credentials.clone());
    tokio::spawn(async move {
        cluster::serve_node(listener, &shared, routes(), CancellationToken::new()).await;
    });
    let call = |node| known_as(cluster::node_client(&server, node, address));
    assert!(call(before).await.is_some());

    credentials.replace(&enrol(&ca, after)).unwrap();
    assert_eq!(known_as(client).await, Some(cluster::node_name(after)));
    assert!(call(after).await.is_some() && call(before).await.is_none());
}

#[tokio::test]
async fn a_token_accepts_only_a_server_of_the_authority_that_it_pins() {
    let (ca, other) = (authority(), authority());
    let answers = async |identity: Identity| {
        let routes = Router::new().route("/", get(async || "hello"));
        let token = Token {
            server: serve(cluster::join_site(&identity, routes).unwrap())
                .await
                .into(),
            pin: Pin::of(ca.certificate()).unwrap(),
            secret: bulkhead_protocol::Key::random(),
        };
        known_as(cluster::join_client(&token)).await.is_some()
    };
    assert!(answers(issue(&ca, cluster::JOIN_NAME)).await);
    assert!(!answers(issue(&other, cluster::JOIN_NAME)).await);
    assert!(!answers(enrol(&ca, NodeId::random())).await);
    let showing_the_pinned_one = Identity {
        ca: ca.certificate().into(),
        ..issue(&other, cluster::JOIN_NAME)
    };
    assert!(!answers(showing_the_pinned_one).await);

    // To a host whose clock is a year behind, that is how the server's certificate looks.
    let year = Duration::days(365);
    let next_year = OffsetDateTime::now_utc() + year;
    let early = ca.issue(&[cluster::JOIN_NAME.into()], next_year, year);
    assert!(answers(early.unwrap()).await);
}

#[tokio::test]
async fn stalled_streams_do_not_stall_another() {
    let (ca, node) = (authority(), NodeId::random());
    let address = serve_node(enrol(&ca, node)).await;
    let client = cluster::node_client(&issue(&ca, cluster::SERVER_NAME), node, address).unwrap();
    let open = async || {
        client
            .request(Method::GET, "/endless")
            .send()
            .await
            .unwrap()
    };
    let _stalled = futures::future::join_all((0..20).map(|_| open())).await;
    let read = async {
        let (mut reply, mut bytes) = (open().await, 0);
        while bytes < 32 << 20 {
            bytes += reply.chunk().await.unwrap().unwrap().len();
        }
    };
    tokio::time::timeout(std::time::Duration::from_secs(120), read)
        .await
        .unwrap();
}

#[tokio::test]
async fn pem_as_windows_saves_it_works_and_a_foreign_key_does_not() {
    let ca = authority();
    let identity = issue(&ca, "127.0.0.1");
    let windows = |pem: &str| format!("\u{feff}{}", pem.replace('\n', "\r\n"));
    let utf16 = windows(&identity.certificate);
    let utf16: Vec<_> = utf16.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let saved = Identity {
        certificate: Identity::decode_pem(&utf16),
        key: windows(identity.key.expose_secret()).into(),
        ca: windows(&identity.ca),
    };
    let address = serve(Site::public(&saved, routes()).unwrap()).await;
    let client = bulkhead_net::client(&saved.ca).unwrap().build().unwrap();
    let reply = client
        .get(format!("https://{address}"))
        .send()
        .await
        .unwrap();
    assert_eq!(reply.status(), 200);

    let key = issue(&ca, "127.0.0.1").key;
    let mismatched = Site::public(&Identity { key, ..saved }, routes());
    assert!(matches!(mismatched, Err(Error::KeyMismatch)));
}

#[tokio::test]
async fn plain_http_is_told_to_use_https() {
    let site = Site::public(&issue(&authority(), "localhost"), routes());
    let mut stream = TcpStream::connect(serve(site.unwrap()).await)
        .await
        .unwrap();
    stream.write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
    let mut reply = String::new();
    stream.read_to_string(&mut reply).await.unwrap();
    assert!(
        reply.starts_with("HTTP/1.1 400") && reply.contains("https://"),
        "{reply}"
    );
}

/// Python writes a whole body before it reads, and from 3.13 on checks certificates strictly.
#[tokio::test]
async fn strict_python_accepts_the_certificate_and_sees_an_early_refusal() {
    const SCRIPT: &str = "
import http.client, ssl, sys
context = ssl.create_default_context(cafile=sys.argv[1])
context.verify_flags |= ssl.VERIFY_X509_STRICT
connection = http.client.HTTPSConnection(sys.argv[2], context=context)
connection.request('PUT', '/full', bytes(32 << 20))
print(connection.getresponse().status)";

    let made = authority();
    let loaded = Authority::load(made.certificate(), &made.key()).unwrap();
    let address = serve(Site::public(&issue(&loaded, "127.0.0.1"), routes()).unwrap()).await;
    let ca = tempfile::NamedTempFile::new().unwrap();
    fs::write(&ca, made.certificate()).unwrap();
    let mut python = Command::new("python3");
    python
        .args(["-c", SCRIPT])
        .arg(ca.path())
        .arg(address.to_string());
    let output = tokio::task::spawn_blocking(move || python.output());
    let output = output.await.unwrap().unwrap();
    assert_eq!(
        output.stdout,
        b"507\n",
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}
