//! HTTPS with a credential added: the gateway against Squid with TLS interception.

use std::{
    fs::{self, Permissions},
    net::SocketAddr,
    os::unix::fs::PermissionsExt,
    process::Stdio,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{Router, body::Bytes, http::HeaderMap, routing::any};
use bulkhead_tests::{
    Appliance, Outlet, block_on, until,
    upstream::{self, Host, Web},
};
use futures::future::join_all;
use reqwest::{Certificate, Client, ClientBuilder, Method, Proxy};
use tempfile::TempDir;
use tokio::{
    net::TcpStream,
    process::{Child, Command},
    task::spawn_blocking,
    time::sleep,
};

use crate::{
    cpu::Cpu,
    report::{Report, median},
};

const HOST: &str = "service.bench.test";
const SECRET: &str = Outlet::SECRET;
const SQUID: &str = "127.0.0.1:3128";
const CONNECTIONS: usize = 16;
const ROUNDS: usize = 3;
const DURATION: Duration = Duration::from_secs(5);
/// The last reads reach the audit log within this, and not during Squid's turn.
const AUDIT_LAG: Duration = Duration::from_secs(1);
const LARGE_MIB: u32 = 16;

pub async fn measure(appliance: &Appliance, report: &mut Report) {
    let host = Host::public(HOST);
    Web::serve(&host, service()).await;
    let (sandbox, outlet) = Outlet::to_connector(appliance, HOST).await;
    let (_squid, _dir) = start_squid(&host).await;

    let (ca, outlet) = (upstream::authority().await.read("ca.pem"), Arc::new(outlet));
    let through_squid = async |method, size| {
        let proxied = client(&ca).proxy(Proxy::https(format!("http://{SQUID}")).unwrap());
        let load = spawn_blocking(move || block_on(per_second(proxied, method, size)));
        load.await.unwrap()
    };
    let through_gateway = async |method, size| {
        let outlet = outlet.clone();
        let direct = client(&outlet.ca).resolve(HOST, SocketAddr::from((outlet.address, 443)));
        let load = move || block_on(per_second(direct, method, size));
        let load = spawn_blocking(move || outlet.namespace.within(load));
        let rate = load.await.unwrap();
        sleep(AUDIT_LAG).await;
        rate
    };

    report.heading(&format!(
        "HTTPS with a credential added, on {CONNECTIONS} connections (medians of {ROUNDS})"
    ));
    for (method, size, scale, unit, at_least) in [
        (Method::GET, "small", 1.0, "/s", 2.0),
        (Method::PUT, "small", 1.0, "/s", 2.0),
        (Method::GET, "large", f64::from(LARGE_MIB), "MiB/s", 1.0),
    ] {
        let (mut theirs, mut ours, mut cpu) = (Vec::new(), Vec::new(), Cpu::default());
        for _ in 0..ROUNDS {
            theirs.push(through_squid(method.clone(), size).await);
            ours.push(
                cpu.during(appliance, through_gateway(method.clone(), size))
                    .await,
            );
        }
        let requests = ours.iter().sum::<f64>() * DURATION.as_secs_f64();
        let (theirs, ours) = (median(theirs), median(ours));
        report.figure(
            &format!("Squid, {method} with {size} replies"),
            theirs * scale,
            unit,
        );
        report.figure("Bulkhead", ours * scale, unit);
        report.floor("  against the baseline", ours / theirs, at_least);
        report.profile("a request", &cpu, requests);
    }
    sandbox.delete().await;
}

fn service() -> Router {
    let mut large = vec![0; (LARGE_MIB as usize) << 20];
    fastrand::fill(&mut large);
    let answer = |body: Bytes| {
        any(async move |headers: HeaderMap| {
            assert_eq!(headers["authorization"], format!("Bearer {SECRET}"));
            body
        })
    };
    (Router::new().route("/small-{which}", answer("hello".into())))
        .route("/large-{which}", answer(large.into()))
}

/// Like the gateway, it logs each request.
async fn start_squid(host: &Host) -> (Child, TempDir) {
    // Squid gives up root before it opens its files.
    let everyone = Permissions::from_mode(0o777);
    let home = tempfile::tempdir_in("/var/tmp").unwrap();
    fs::set_permissions(&home, everyone).unwrap();
    let (dir, authority) = (home.path().display(), upstream::authority().await);
    let config = format!(
        "http_port {SQUID} ssl-bump cert={dir}/ca.pem key={dir}/ca.key generate-host-certificates=on
         sslcrtd_program /usr/lib/squid/security_file_certgen
         ssl_bump bump all
         tls_outgoing_options cafile={dir}/ca.pem
         request_header_add Authorization \"Bearer {SECRET}\" all
         http_access allow all
         cache deny all
         hosts_file {dir}/hosts
         dns_nameservers 127.0.0.1
         access_log stdio:{dir}/access.log
         cache_log {dir}/cache.log
         pid_filename none
         pinger_enable off
         visible_hostname bench\n"
    );
    for (name, text) in [
        ("squid.conf", config),
        ("hosts", format!("{} {HOST}\n", host.address)),
        ("ca.pem", authority.read("ca.pem")),
        ("ca.key", authority.read("ca.key")),
    ] {
        fs::write(home.path().join(name), text).unwrap();
    }
    let mut squid = Command::new("squid");
    squid.args(["-N", "-f"]).arg(home.path().join("squid.conf"));
    let mut squid = squid
        .stdin(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    until("Squid to listen", async || {
        assert_eq!(squid.try_wait().unwrap(), None, "Squid exited");
        TcpStream::connect(SQUID).await.is_ok()
    })
    .await;
    (squid, home)
}

fn client(ca: &str) -> ClientBuilder {
    let ca = Certificate::from_pem(ca.as_bytes()).unwrap();
    Client::builder()
        .tls_certs_only([ca])
        .http1_only()
        .no_proxy()
}

async fn per_second(client: ClientBuilder, method: Method, size: &str) -> f64 {
    let (client, started) = (&client.build().unwrap(), Instant::now());
    let keep_asking = async |connection| {
        let mut count = 0_u32;
        while started.elapsed() < DURATION {
            // No two are alike, so nothing is gained by remembering one.
            let url = format!("https://{HOST}/{size}-{connection}-{count}");
            let mut reply = client.request(method.clone(), url).send().await.unwrap();
            assert_eq!(reply.status(), 200, "{:?}", reply.text().await);
            while reply.chunk().await.unwrap().is_some() {}
            count += 1;
        }
        count
    };
    let counts = join_all((0..CONNECTIONS).map(keep_asking)).await;
    f64::from(counts.iter().sum::<u32>()) / started.elapsed().as_secs_f64()
}
