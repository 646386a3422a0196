//! The way out for pulling an image. A developer chose its address, so the tenant's rules apply.

use std::{io, sync::Arc};

use async_trait::async_trait;
use bulkhead_net::{ConnectError, Guard, HttpClient, Outbound};
use bulkhead_protocol::{
    TenantId,
    egress::{Denial, Host, Policy},
};
use serde_json::json;
use tokio::net::TcpStream;

use super::{policy, site};
use crate::{
    Actor, App, Error, Result,
    app::WeakApp,
    audit::{self, Entry},
    manage::trust,
};

pub(crate) async fn client(app: &App, tenant: TenantId) -> Result<HttpClient> {
    let guard = Arc::new(RulesGuard {
        app: app.downgrade(),
        tenant,
    });
    let client = HttpClient::new(&trust::bundle(app).await?, guard);
    Ok(client.map_err(Error::internal)?.allow_plain_http())
}

#[derive(Debug)]
struct RulesGuard {
    app: WeakApp,
    tenant: TenantId,
}

#[async_trait]
impl Guard for RulesGuard {
    async fn open(&self, host: &Host, port: u16) -> io::Result<TcpStream> {
        let app = self.app.upgrade().ok_or(io::ErrorKind::Interrupted)?;
        let failed = |error: Error| {
            tracing::error!(%error, "cannot apply the network rules to a pull");
            io::Error::other("the network rules cannot be applied")
        };
        let site = site::load(&app).await.map_err(failed)?;
        let policy = policy::assemble(&app, self.tenant, None).await;
        let mut policy: Policy = policy.map_err(failed)?.map_err(io::Error::other)?;
        // A connector opens its host to its own tools only.
        policy.connectors.clear();
        policy.mirrors.extend(site.image_mirror);
        let admit = |address| match address {
            Some(address) => policy.admit(host, address, port).map(drop),
            None => policy.admit_unresolved(host, port).map(drop),
        };
        // Decided first, so that no resolver hears of a name that nothing allows.
        let connected = match policy.decide(host, port) {
            Ok(_) => Outbound::new(site.route).connect(host, port, admit).await,
            Err(denial) => Err(denial.into()),
        };
        let Err(ConnectError::Denied(denial)) = connected else {
            return connected.map_err(io::Error::other);
        };
        let target = format!("{host}:{port}");
        let recorded = self.record(&app, &target, &denial).await;
        recorded.map_err(failed)?;
        Err(io::Error::other(advice(&target, &denial)))
    }
}

impl RulesGuard {
    async fn record(&self, app: &App, target: &str, denial: &Denial) -> Result<()> {
        let detail = json!({ "denial": denial, "reason": denial.to_string() });
        let entry = Entry::new("image_pull.deny", target).detail(detail);
        let mut tx = app.db.tenant(self.tenant).await?;
        audit::record(app, &mut tx, self.tenant, &Actor::System, entry).await?;
        Ok(tx.commit().await?)
    }
}

fn advice(target: &str, denial: &Denial) -> String {
    let remedy = match denial {
        Denial::NoRule => "",
        Denial::PrivateAddress => " with private addresses",
        _ => return denial.to_string(),
    };
    format!("{denial}; ask the tenant's admin to allow {target}{remedy} under Network")
}
