//! By host name, on an appliance that has a sandbox domain.

use std::{fs, net::Ipv4Addr};

use bulkhead_tests::{Appliance, Reply};
use reqwest::{
    Certificate, Client,
    dns::{Addrs, Name, Resolve, Resolving},
    redirect::Policy,
};
use serde_json::json;
use tokio::io::AsyncReadExt;

use super::{TOKEN, refusal, serving, token_of, websocket};

struct Wildcard;

impl Resolve for Wildcard {
    fn resolve(&self, _: Name) -> Resolving {
        let loopback: Addrs = Box::new([(Ipv4Addr::LOCALHOST, 0).into()].into_iter());
        Box::pin(async { Ok(loopback) })
    }
}

#[tokio::test]
async fn each_port_has_a_host_that_is_private_until_both_sides_say_otherwise() {
    let appliance = Appliance::start_with("sandbox_domain = 'run.test'").await;
    let (app, admin) = (appliance.app(), appliance.admin_of("default").await);
    let client = || {
        let ca = Certificate::from_pem(&fs::read(&app.ca).unwrap()).unwrap();
        let client = Client::builder().tls_certs_only([ca]).no_proxy();
        client.dns_resolver(Wildcard).redirect(Policy::none())
    };
    let (http2, http1) = (
        client().build().unwrap(),
        client().http1_only().build().unwrap(),
    );
    let domain = app.url.replace("https://127.0.0.1", "run.test");
    let url = |port: u16, id: &str, path: &str| format!("https://{port}-{id}.{domain}{path}");
    let policy = async |policy: &str| {
        let changes = json!({ "public_ports": policy });
        admin.patch("/v1/admin/tenant", changes).await.expect(200);
    };

    let private = serving(&app, json!({})).await;
    let (id, token) = (private.id.as_str(), token_of(&private).await);
    let directions = private.get("/ports/8000").await.expect(200);
    assert_eq!(directions["url"], url(8000, id, ""));
    refusal(http2.get(url(8000, id, "/")), 403).await;
    let request = http2.get(url(8000, id, "/sign-in")).header(TOKEN, &token);
    let reply = Reply::of(request.header("cookie", "a=1").header("cookie", "b=2")).await;
    let seen = reply.expect(200);
    assert_eq!(seen["host"], format!("8000-{id}.{domain}"));
    assert_eq!(
        (&seen["cookie"], &seen[TOKEN]),
        (&json!("a=1; b=2"), &json!(null))
    );
    assert_eq!(reply.headers["set-cookie"], "a=1; Path=/");
    assert_eq!(reply.headers["cache-control"], "max-age=999");
    assert!(!reply.headers.contains_key("clear-site-data"));

    // Neither the portal nor the API answers within the domain.
    for path in ["/sign-in", "/v1/sandboxes", "/healthz", "/process.Process/"] {
        refusal(http2.get(url(49983, id, path)).bearer_auth(&app.key), 404).await;
        let other = http2.get(format!("https://api.{domain}{path}"));
        refusal(other.bearer_auth(&app.key), 400).await;
    }

    let link = private.post("/ports/8000/links", json!({ "path": "//a?b" }));
    let link = link.await.expect(201)["url"].as_str().unwrap().to_owned();
    refusal(http2.get(link.replacen("8000", "8001", 1)), 403).await;
    let entered = Reply::of(http2.get(&link)).await;
    assert_eq!(entered.status, 303);
    assert_eq!(entered.headers["location"], url(8000, id, "//a?b"));
    let set = entered.headers["set-cookie"].to_str().unwrap();
    assert!(set.starts_with("__Host-") && set.contains("HttpOnly") && !set.contains("Domain"));
    let cookie = set.split(';').next().unwrap();
    let browse = |port| http1.get(url(port, id, "/")).header("cookie", cookie);
    assert!(Reply::of(browse(8000)).await.expect(200)["cookie"].is_null());
    refusal(browse(8001), 403).await;
    refusal(browse(8000).header("origin", url(80, "other", "")), 403).await;
    let mut held = websocket(browse(8000).header("origin", url(8000, id, ""))).await;
    for bad in [
        json!({ "path": "a" }),
        json!({ "path": "/\r\n" }),
        json!({ "session_s": 0 }),
    ] {
        let refused = private.post("/ports/8000/links", bad).await;
        refused.problem(400, "invalid_request");
    }

    let wish = json!({ "public": true, "host": "app.test:${PORT}", "loopback": false });
    let public = serving(&app, wish.clone()).await;
    let open = |port, id: &str| http2.get(url(port, id, "/"));
    public.pause().await;
    let seen = Reply::of(open(8002, &public.id)).await.expect(200);
    assert_eq!(seen["host"], "app.test:8002");
    let on_loopback = refusal(open(8000, &public.id), 502).await;
    assert!(on_loopback.contains("port is not open"));
    refusal(open(49999, &public.id), 403).await;

    policy("by_default").await;
    Reply::of(open(8000, id)).await.expect(200);
    refusal(open(49999, id), 403).await;
    policy("never").await;
    refusal(open(8000, id), 403).await;
    refusal(open(8002, &public.id), 403).await;
    let refused = app.post("/v1/sandboxes", json!({ "ports": wish })).await;
    assert!(refused.problem(403, "forbidden").contains("public_ports"));
    policy("on_request").await;

    // All that came from an API key ends with it, an open connection too.
    let key = token.split('_').next().unwrap();
    appliance
        .admin(&["api-key", "revoke", "--tenant", "default", key])
        .await;
    refusal(open(8000, id).header(TOKEN, &token), 403).await;
    refusal(browse(8000), 403).await;
    assert!(held.read_u8().await.is_err());

    appliance
        .admin(&["key", "revoke", "--tenant", "default"])
        .await;
    bulkhead_tests::until("the revocation", async || {
        let reply = Reply::try_of(open(8002, &public.id)).await;
        reply.is_ok_and(|reply| reply.status == 403 && reply.text().contains("revoked"))
    })
    .await;
    assert!(!appliance.log().contains(&token));
}
