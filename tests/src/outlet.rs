//! A sandbox's way out through the gateway, opened to a client on the host, which no VM slows down.

use std::net::Ipv4Addr;

use bulkhead_protocol::guest::EGRESS;

use serde_json::json;

use crate::{Appliance, Finished, Namespace, Process, Sandbox, eventually, upstream};

#[derive(Debug)]
pub struct Outlet {
    pub namespace: Namespace,
    /// What the gateway calls the host. In the namespace, each of its ports leads to the gateway.
    pub address: Ipv4Addr,
    /// The authority that the guest trusts.
    pub ca: String,
}

impl Outlet {
    pub const SECRET: &str = "a-credential-of-the-service";

    /// Makes `host` a connector whose bearer token is [`Self::SECRET`], and gives it to a sandbox
    /// that must be the appliance's only VM.
    pub async fn to_connector(appliance: &Appliance, host: &str) -> (Sandbox, Self) {
        upstream::introduce(appliance).await;
        let admin = appliance.admin_of("default").await;
        let definition = "version = 1\nname = 'service'\nauth = [{ name = 'key', kind = 'bearer' }]\n\
                          tools = [{ name = 'read', routes = ['GET|PUT /{size}'] }]";
        let new = json!({ "definition": definition, "base_url": format!("https://{host}") });
        admin.post("/v1/admin/connectors", new).await.expect(201);
        let (path, secret) = (
            "/v1/admin/connectors/service",
            json!({ "secret": Self::SECRET }),
        );
        (admin.put(&format!("{path}/credential"), secret).await).expect(200);
        let on = json!({ "enabled": true, "all_apps": true, "tools": { "read": "on" } });
        admin.patch(path, on).await.expect(200);
        let new =
            json!({ "connectors": ["service"], "rolling_snapshots": false, "idle_timeout_s": 0 });
        let sandbox = appliance.app().create_with(new).await;
        let [vmm] = eventually("the only VM", async || {
            appliance.footprint().vmms().try_into().ok()
        })
        .await;
        let outlet = Self::open(&sandbox, &vmm, host).await;
        (sandbox, outlet)
    }

    async fn open(sandbox: &Sandbox, vmm: &Process, host: &str) -> Self {
        let found = sandbox.run(&format!("getent ahostsv4 {host}")).await;
        let address = found.split(' ').next().unwrap().parse().unwrap();
        let namespace = Namespace::of(vmm);
        let sockets = Finished::of(namespace.command("ss").arg("-Hltn"))
            .await
            .success();
        let (_, port) = sockets
            .split_whitespace()
            .nth(3)
            .unwrap()
            .split_once(':')
            .unwrap();
        namespace.ip("link set lo up");
        namespace.ip(&format!("route add {address} dev {}", EGRESS.tap));
        let gateway = EGRESS.host_address;
        let rules = format!(
            "insert rule inet bulkhead from_guest iifname lo accept
             add table ip outlet
             add chain ip outlet out {{ type nat hook output priority -100; }}
             add rule ip outlet out ip daddr {address} meta l4proto {{ tcp, udp }} dnat to {gateway}:{port}"
        );
        namespace.nft(&rules).await;
        let ca = (sandbox.run("cat /usr/local/share/ca-certificates/bulkhead.crt")).await;
        Self {
            namespace,
            address,
            ca,
        }
    }
}
