//! The server's side of [`bulkhead_protocol::node`].

mod error;
mod tunnel;

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use bulkhead_net::cluster;
use bulkhead_protocol::{
    BuildId, NodeId, SandboxId, Slot, SnapshotId,
    node::{
        Attach, Capture, Captured, ContainerId, Generation, Saved, Start, Started, Upload,
        Uploaded, VmStatus,
    },
};
use reqwest::{Method, RequestBuilder, Response};
use serde::{Serialize, de::DeserializeOwned};
use tokio_util::sync::CancellationToken;

pub use error::NodeError;
pub use tunnel::Tunnel;

use crate::{
    App, Error, Result,
    app::locked,
    nodes::{self, Report},
    scheduling::loss,
};

/// A node that dies is noticed at once, by its connection. This is for one that hangs, and must
/// allow for a first boot under emulation and for moving a whole disk.
const PATIENCE: Duration = Duration::from_secs(2 * 60 * 60);

const PING_PATIENCE: Duration = Duration::from_secs(3);

/// One connection to each node that has answered.
#[derive(Debug, Clone, Default)]
pub struct Connections {
    open: Arc<Mutex<HashMap<NodeId, (SocketAddr, cluster::Client)>>>,
    /// Each ends the calls to one node, on whichever connection.
    given_up: Arc<Mutex<HashMap<NodeId, CancellationToken>>>,
}

impl Connections {
    pub fn give_up(&self, node: NodeId) {
        locked(&self.open).remove(&node);
        if let Some(calls) = locked(&self.given_up).remove(&node) {
            calls.cancel();
        }
    }
}

#[derive(Debug, Clone)]
pub struct NodeClient {
    node: NodeId,
    /// Of the protocol that it speaks.
    pub version: u32,
    http: cluster::Client,
    connections: Connections,
    given_up: CancellationToken,
}

impl NodeClient {
    /// The row is read every time: another server may have revoked the node, or heard that it has
    /// restarted at another address.
    pub async fn of(app: &App, node: NodeId) -> Result<Self> {
        let connections = &app.lifecycle.connections;
        let given_up = (locked(&connections.given_up).entry(node).or_default()).clone();
        let (ready, report) = nodes::contact(&mut *app.db.lookup().await?, node).await?;
        if !ready && loss::is_given_up(&mut *app.db.lookup().await?, node).await? {
            return Err(NodeError::GivenUp(node).into());
        }
        if report.is_none() {
            locked(&connections.open).remove(&node);
        }
        Self::reach(app, node, &report.ok_or_else(error::unavailable)?, given_up)
    }

    /// For a node whose report is not accepted yet.
    pub fn candidate(app: &App, node: NodeId, report: &Report) -> Result<Self> {
        Self::reach(app, node, report, CancellationToken::new())
    }

    fn reach(
        app: &App,
        node: NodeId,
        report: &Report,
        given_up: CancellationToken,
    ) -> Result<Self> {
        let (address, version) = (report.address, report.version);
        let connections = app.lifecycle.connections.clone();
        let mut open = locked(&connections.open);
        let http = match open.remove(&node) {
            Some((known, http)) if known == address => http,
            _ => cluster::node_client(&app.cluster_identity, node, address)
                .map_err(Error::internal)?,
        };
        open.insert(node, (address, http.clone()));
        drop(open);
        Ok(Self {
            node,
            version,
            http,
            connections,
            given_up,
        })
    }

    pub fn vm(&self, sandbox: SandboxId, generation: Generation) -> Vm {
        Vm {
            node: self.clone(),
            path: format!("/v1/vms/{sandbox}/{generation}"),
        }
    }

    /// What runs for the sandbox, once the node's operations on it have ended.
    pub async fn look(&self, sandbox: SandboxId) -> Result<Option<VmStatus>, NodeError> {
        let path = format!("/v1/vms/{sandbox}");
        self.call(self.http.request(Method::GET, &path)).await
    }

    pub async fn ping(&self) -> Result<(), NodeError> {
        let path = format!("/v1/vms/{}/saved", SandboxId::random());
        let request = self.http.request(Method::GET, &path);
        self.send(request.timeout(PING_PATIENCE)).await.map(drop)
    }

    pub async fn saved(&self, sandbox: SandboxId) -> Result<Option<Saved>, NodeError> {
        let path = format!("/v1/vms/{sandbox}/saved");
        self.call(self.http.request(Method::GET, &path)).await
    }

    pub async fn destroy(&self, container: ContainerId) -> Result<(), NodeError> {
        let path = format!(
            "/v1/containers/{}/{}",
            container.tenant, container.key_version
        );
        self.call(self.http.request(Method::DELETE, &path)).await
    }

    pub async fn upload(
        &self,
        snapshot: SnapshotId,
        upload: &Upload,
    ) -> Result<Uploaded, NodeError> {
        let path = format!("/v1/snapshots/{snapshot}/upload");
        self.call(self.http.request(Method::POST, &path).json(upload))
            .await
    }

    pub async fn install_template(
        &self,
        name: &str,
        build: BuildId,
        disk: reqwest::Body,
    ) -> Result<(), NodeError> {
        let path = format!("/v1/templates/{name}/{build}");
        self.call(self.http.request(Method::PUT, &path).body(disk))
            .await
    }

    pub async fn remove_template(&self, name: &str) -> Result<(), NodeError> {
        let path = format!("/v1/templates/{name}");
        self.call(self.http.request(Method::DELETE, &path)).await
    }

    async fn call<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T, NodeError> {
        let response = self.send(request.timeout(PATIENCE)).await?;
        response.json().await.map_err(|error| self.lost(error))
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response, NodeError> {
        let sent = self.given_up.run_until_cancelled(request.send()).await;
        let sent = sent.ok_or(NodeError::GivenUp(self.node))?;
        let response = sent.map_err(|error| self.lost(error))?;
        if response.status().is_success() {
            return Ok(response);
        }
        let refusal = response.json().await.map_err(|error| self.lost(error))?;
        Err(NodeError::Refused(refusal))
    }

    /// The node may be back at another address, so the next call looks it up again.
    fn lost(&self, source: reqwest::Error) -> NodeError {
        locked(&self.connections.open).remove(&self.node);
        let node = self.node;
        NodeError::Unreachable { node, source }
    }
}

/// One generation of one sandbox on one node.
#[derive(Debug)]
pub struct Vm {
    node: NodeClient,
    path: String,
}

impl Vm {
    pub async fn start(&self, start: &Start) -> Result<Started, NodeError> {
        self.node
            .call(self.request(Method::PUT, "").json(start))
            .await
    }

    pub async fn stop(&self) -> Result<(), NodeError> {
        self.node.call(self.request(Method::DELETE, "")).await
    }

    pub async fn set_paused(&self, paused: bool) -> Result<(), NodeError> {
        let action = if paused { "/pause" } else { "/unpause" };
        self.node.call(self.request(Method::POST, action)).await
    }

    pub async fn capture(&self, capture: &Capture) -> Result<Captured, NodeError> {
        self.post("/capture", capture).await
    }

    pub async fn attach(&self, attach: &Attach) -> Result<(), NodeError> {
        self.post("/attach", attach).await
    }

    pub async fn unmount(&self, slot: Slot) -> Result<(), NodeError> {
        self.post("/unmount", &slot).await
    }

    pub async fn detach(&self, slot: Slot) -> Result<(), NodeError> {
        self.post("/detach", &slot).await
    }

    async fn post<T: DeserializeOwned>(
        &self,
        action: &str,
        body: &impl Serialize,
    ) -> Result<T, NodeError> {
        self.node
            .call(self.request(Method::POST, action).json(body))
            .await
    }

    fn request(&self, method: Method, action: &str) -> RequestBuilder {
        self.node
            .http
            .request(method, &format!("{}{action}", self.path))
    }
}
