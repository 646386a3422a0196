//! What takes a started server to an appliance that apps can use. Each step can be repeated.

use anyhow::{Context, Result};
use bulkhead_node::NodeIdentity;
use bulkhead_protocol::{node::VmmKind, random_bytes};
use bulkhead_server::admin::{LOCAL_NODE, NewApiKey, NodeInfo, NodeState};
use secrecy::SecretString;
use time::OffsetDateTime;

use super::{POLL_INTERVAL, client_env};
use crate::{
    admin,
    config::Config,
    data_dir::{DataDir, replace_file},
    developer::{self, Problem},
    roles::node,
};

const TENANT: &str = "default";
/// Refusals that an appliance in good order gives, because of how it has been used.
const NO_FAULT: [&str; 6] = [
    "key_revoked",
    "key_unavailable",
    "no_capacity",
    "node_unavailable",
    "quota_exceeded",
    "rate_limited",
];

/// Gives the node beside this server a valid certificate, if it has none.
pub async fn enrol_node(admin: &admin::Client, dir: &DataDir, config: &Config) -> Result<()> {
    let path = node::identity_path(dir);
    let is_valid =
        || NodeIdentity::read(&path).is_ok_and(|own| !own.has_expired(OffsetDateTime::now_utc()));
    let is_first_hosts = |node: &NodeInfo| node.name == LOCAL_NODE && node.heartbeat_at.is_some();
    let name = match own_node(admin, dir).await? {
        Some(own) if is_valid() || own.state == NodeState::Revoked => return Ok(()),
        Some(own) => own.name,
        // Two hosts must never be one node, and this may be a site's second server.
        None if config.database_url.is_some()
            && admin.nodes().await?.iter().any(is_first_hosts) =>
        {
            format!("{LOCAL_NODE}-{}", hex::encode(random_bytes::<3>()))
        }
        None => LOCAL_NODE.into(),
    };
    node::enrol(admin, &name, &path).await
}

/// The node beside this server, if it is enrolled.
pub async fn own_node(admin: &admin::Client, dir: &DataDir) -> Result<Option<NodeInfo>> {
    let own = NodeIdentity::read(&node::identity_path(dir)).ok();
    let id = own.and_then(|own| own.node());
    let mut nodes = admin.nodes().await?.into_iter();
    Ok(nodes.find(|node| Some(node.id) == id))
}

/// Returns how many sandboxes it had.
pub async fn suspend_own_node(admin: &admin::Client, dir: &DataDir) -> Result<u32> {
    match own_node(admin, dir).await? {
        Some(own) if own.state != NodeState::Revoked => admin.suspend_node(&own.name).await,
        _ => Ok(0),
    }
}

/// Waits for the node, which may have to boot its templates first.
pub async fn ready_vmm(admin: &admin::Client, dir: &DataDir) -> Result<VmmKind> {
    loop {
        let own = own_node(admin, dir).await?;
        match own.filter(|own| own.state.is_up()).and_then(|own| own.vmm) {
            Some(vmm) => return Ok(vmm),
            None => tokio::time::sleep(POLL_INTERVAL).await,
        }
    }
}

/// Runs a command in a sandbox as an app would, and then writes what that app needs.
pub async fn admit_client(admin: &admin::Client, dir: &DataDir, url: &str) -> Result<()> {
    let ca = admin.ca().await?;
    let try_key = async |key: &SecretString| {
        developer::Client::new(url, key.clone(), &ca)?
            .smoke_test()
            .await
    };

    let saved = client_env::saved_key(dir);
    let has_run_before = dir.ca().exists();
    let mut tried = None;
    if let Some(key) = saved {
        tried = Some((try_key(&key).await, key));
    }
    let (outcome, key) = match tried {
        Some((outcome, key))
            if !outcome
                .as_ref()
                .is_err_and(|error| Problem::is(error, "unauthenticated")) =>
        {
            (outcome, key)
        }
        _ => {
            let key = new_key(admin).await?;
            (try_key(&key).await, key)
        }
    };
    match outcome {
        Err(error) if has_run_before && NO_FAULT.iter().any(|code| Problem::is(&error, code)) => {
            tracing::warn!("starting without a trial sandbox: {error:#}");
        }
        outcome => outcome.context("cannot run a command in a sandbox")?,
    }

    replace_file(&dir.ca(), ca.as_bytes(), 0o644)?;
    client_env::write(dir, url, &key)
}

/// Once operators have single sign-on, no link is printed: this output may go to a journal.
pub async fn way_into_portal(admin: &admin::Client, url: &str) -> Result<String> {
    if let Some(url) = admin.portal().await?.url {
        return Ok(format!("The portal: {url}"));
    }
    let path = admin.login_link(None).await?.path;
    Ok(format!("To open the portal (works once): {url}{path}"))
}

async fn new_key(admin: &admin::Client) -> Result<SecretString> {
    if !admin
        .tenants()
        .await?
        .iter()
        .any(|tenant| tenant.name == TENANT)
    {
        admin.create_tenant(TENANT).await?;
    }
    let new = NewApiKey {
        tenant: TENANT.into(),
        ..NewApiKey::default()
    };
    Ok(admin.create_api_key(&new).await?.secret)
}
