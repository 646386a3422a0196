//! A typed client for the server's admin socket.

use std::{
    fs::File,
    io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail};
use bulkhead_server::admin::{
    ApiKey, AuditEntry, AuditQuery, BucketSettings, ChainReport, CreatedApiKey, Enrolment, HostAct,
    KeyDetails, KeyQuery, KeyRequest, MoveProgress, Named, NetworkRequest, NewApiKey, NewLoginLink,
    NewNode, NewNodeToken, NodeInfo, NodeReservation, NodeToken, Page, PageQuery, Portal, Problem,
    Revocation, SOCKET, SignInLink, StoreStatus, Tenant, TenantChange,
};
use bulkhead_server::manage::admin_keys::{CreatedAdminKey, NewAdminKey};
use reqwest::{Method, RequestBuilder, Response};
use serde::{Serialize, de::DeserializeOwned};

const UNREADABLE: &str = "cannot read the server's answer; is it the same version of bulkhead?";

#[derive(Debug, Clone)]
pub struct Client {
    data_dir: PathBuf,
}

impl Client {
    pub fn new(data_dir: &Path) -> Self {
        let data_dir = data_dir.to_owned();
        Self { data_dir }
    }

    pub async fn tenants(&self) -> Result<Vec<Tenant>> {
        self.get("/tenants", &()).await
    }

    pub async fn create_tenant(&self, name: &str) -> Result<Tenant> {
        self.post("/tenants", &named(name)).await
    }

    pub async fn change_tenant(&self, change: &TenantChange) -> Result<Tenant> {
        self.call(Method::PATCH, "/tenants", |request| request.json(change))
            .await
    }

    pub async fn delete_tenant(&self, name: &str) -> Result<()> {
        self.post("/tenants/delete", &named(name)).await
    }

    pub async fn api_keys(&self, tenant: &str) -> Result<Vec<ApiKey>> {
        self.get("/api-keys", &named(tenant)).await
    }

    pub async fn create_api_key(&self, new: &NewApiKey) -> Result<CreatedApiKey> {
        self.post("/api-keys", new).await
    }

    pub async fn revoke_api_key(&self, revocation: &Revocation) -> Result<ApiKey> {
        self.post("/api-keys/revoke", revocation).await
    }

    pub async fn create_admin_key(
        &self,
        owner: &AuditQuery,
        new: &NewAdminKey,
    ) -> Result<CreatedAdminKey> {
        let fill = |call: RequestBuilder| call.query(owner).json(new);
        self.call(Method::POST, "/admin-keys", fill).await
    }

    pub async fn portal(&self) -> Result<Portal> {
        self.get("/portal", &()).await
    }

    pub async fn login_link(&self, tenant: Option<String>) -> Result<SignInLink> {
        self.post("/login-links", &NewLoginLink { tenant }).await
    }

    pub async fn keys(&self, tenant: Option<String>) -> Result<Vec<KeyDetails>> {
        self.get("/keys", &KeyQuery { tenant }).await
    }

    pub async fn change_key(&self, request: &KeyRequest) -> Result<KeyDetails> {
        self.post("/keys", request).await
    }

    pub async fn network<T: DeserializeOwned>(&self, request: &NetworkRequest) -> Result<T> {
        self.post("/network", request).await
    }

    pub async fn nodes(&self) -> Result<Vec<NodeInfo>> {
        self.get("/nodes", &()).await
    }

    /// `request` is a certificate signing request in PEM form.
    pub async fn enrol(&self, name: &str, request: &str) -> Result<Enrolment> {
        let (name, request) = (name.to_owned(), request.to_owned());
        self.post("/nodes", &NewNode { name, request }).await
    }

    pub async fn node_token(&self, new: &NewNodeToken) -> Result<NodeToken> {
        self.post("/nodes/tokens", new).await
    }

    /// `action` is the last part of a route that takes a node's name.
    pub async fn change_node(&self, action: &str, name: &str) -> Result<NodeInfo> {
        self.post(&format!("/nodes/{action}"), &named(name)).await
    }

    pub async fn reserve_node(&self, wish: &NodeReservation) -> Result<NodeInfo> {
        self.post("/nodes/reserve", wish).await
    }

    /// Suspends every sandbox on a node that is about to stop, and returns how many there were.
    pub async fn suspend_node(&self, name: &str) -> Result<u32> {
        self.post("/nodes/suspend", &named(name)).await
    }

    pub async fn store(&self) -> Result<StoreStatus> {
        self.get("/store", &()).await
    }

    pub async fn move_store(&self, bucket: &BucketSettings) -> Result<MoveProgress> {
        self.post("/store/move", bucket).await
    }

    pub async fn vmm_versions(&self) -> Result<Vec<String>> {
        self.get("/vmm-versions", &()).await
    }

    /// The certificate of the authority that vouches for the API.
    pub async fn ca(&self) -> Result<String> {
        self.get("/ca", &()).await
    }

    pub async fn audit(&self, chain: &AuditQuery, page: &PageQuery) -> Result<Page<AuditEntry>> {
        self.call(Method::GET, "/audit", |call| call.query(chain).query(page))
            .await
    }

    pub async fn verify_audit(&self) -> Result<Vec<ChainReport>> {
        self.post("/audit/verify", &()).await
    }

    pub async fn metrics(&self) -> Result<String> {
        let response = self.send(Method::GET, "/metrics", |call| call).await?;
        response.text().await.context(UNREADABLE)
    }

    pub async fn record(&self, act: &HostAct) -> Result<()> {
        self.post("/audit/acts", act).await
    }

    /// The body is a stream of [`bulkhead_server::backup::Piece`]s.
    pub async fn back_up(&self) -> Result<Response> {
        self.send(Method::POST, "/backup", |call| call).await
    }

    async fn get<T: DeserializeOwned>(&self, path: &str, query: &impl Serialize) -> Result<T> {
        self.call(Method::GET, path, |call| call.query(query)).await
    }

    async fn post<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T> {
        self.call(Method::POST, path, |call| call.json(body)).await
    }

    async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        fill: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<T> {
        let response = self.send(method, path, fill).await?;
        response.json().await.context(UNREADABLE)
    }

    async fn send(
        &self,
        method: Method,
        path: &str,
        fill: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response> {
        let (http, _dir) = self.socket()?;
        let request = fill(http.request(method, format!("http://admin{path}")));
        let response = match request.send().await {
            Ok(response) => response,
            Err(error) if error.is_connect() => return Err(self.not_running()),
            Err(error) => return Err(error.without_url()).context("the server hung up"),
        };
        if response.status().is_success() {
            return Ok(response);
        }
        bail!(response.json::<Problem>().await.context(UNREADABLE)?.detail)
    }

    /// The client works for as long as the directory stays open.
    pub fn socket(&self) -> Result<(reqwest::Client, File)> {
        // A socket's path has room for 107 bytes, which a data directory's may exceed.
        let dir = File::open(self.data_dir.join("server")).map_err(|error| match error.kind() {
            io::ErrorKind::PermissionDenied => anyhow!("this command needs root: use sudo"),
            _ => self.not_running(),
        })?;
        let http = reqwest::Client::builder()
            .unix_socket(format!("/proc/self/fd/{}/{SOCKET}", dir.as_raw_fd()))
            .tls_certs_only([])
            .build()?;
        Ok((http, dir))
    }

    fn not_running(&self) -> anyhow::Error {
        anyhow!(
            "no appliance is running on {}: start it with `bulkhead up` or `systemctl start \
             bulkhead`, or name another --data-dir",
            self.data_dir.display()
        )
    }
}

fn named(name: &str) -> Named {
    let name = name.to_owned();
    Named { name }
}
