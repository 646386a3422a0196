//! The node's way to the snapshot store: the directory itself if it is on this host, and otherwise
//! through a server, which lets it touch only what its sandboxes need.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Mutex,
    time::Duration,
};

use async_trait::async_trait;
use axum::{
    body::Bytes,
    http::{HeaderMap, Method, StatusCode, header::CONTENT_LENGTH},
};
use bulkhead_net::cluster::Client;
use bulkhead_protocol::{
    StoreId,
    node::{STORE_PATH, TenantKeys},
};
use bulkhead_store::{Error, ObjectPath, Objects, Store, TenantStore};
use tokio::time::sleep;

use crate::system::lock;

const PATIENCE: Duration = Duration::from_secs(150);
/// Before each repetition of a request that got no answer, as when its server has died.
const RETRY_DELAYS: [Duration; 4] = [
    Duration::from_millis(50),
    Duration::from_millis(250),
    Duration::from_secs(1),
    Duration::from_secs(2),
];

#[derive(Debug)]
pub struct StoreAccess {
    /// It need not exist.
    directory: PathBuf,
    /// As of the last heartbeat's answer.
    site_directory: Mutex<Option<StoreId>>,
    relay: Relay,
}

impl StoreAccess {
    pub fn new(directory: PathBuf, server: Client) -> Self {
        Self {
            directory,
            site_directory: Mutex::default(),
            relay: Relay(server),
        }
    }

    pub fn follow(&self, site_directory: Option<StoreId>) {
        *lock(&self.site_directory) = site_directory;
    }

    pub async fn tenant(&self, keys: &TenantKeys) -> TenantStore {
        self.tenant_and_directory(keys).await.0
    }

    /// Also returns the directory that the store writes to on this host, if it does.
    pub async fn tenant_and_directory(&self, keys: &TenantKeys) -> (TenantStore, Option<&Path>) {
        match self.own_directory().await {
            Some(store) => (store.tenant(keys), Some(&self.directory)),
            None => (TenantStore::new(self.relay.clone(), keys), None),
        }
    }

    /// In any doubt, the way through the server is right.
    async fn own_directory(&self) -> Option<Store> {
        let wanted = (*lock(&self.site_directory))?;
        let store = Store::local(&self.directory).ok()?;
        (store.label().await.ok()??.id == wanted).then_some(store)
    }
}

#[derive(Debug, Clone)]
struct Relay(Client);

struct Answer {
    status: StatusCode,
    headers: HeaderMap,
    body: Bytes,
}

impl Relay {
    /// Nothing if the store lacks the object.
    async fn call(
        &self,
        method: Method,
        object: &ObjectPath,
        body: Bytes,
    ) -> Result<Option<Answer>, Error> {
        let operation = if method.is_safe() { "read" } else { "write" };
        let mut delays = RETRY_DELAYS.into_iter();
        let answer = loop {
            match self.send(method.clone(), object, body.clone()).await {
                Ok(answer) => break answer,
                Err(error) => match delays.next().filter(|_| !error.is_timeout()) {
                    Some(delay) => sleep(delay).await,
                    None => return Err(Error::unavailable(operation, object, error.without_url())),
                },
            }
        };
        match answer.status {
            StatusCode::OK => Ok(Some(answer)),
            StatusCode::GONE if method.is_safe() => Ok(None),
            status => {
                let problem = serde_json::from_slice::<serde_json::Value>(&answer.body);
                let problem = problem.unwrap_or_default();
                let detail = problem["detail"].as_str().unwrap_or("see its log");
                let cause = io::Error::other(format!("the server answered {status}: {detail}"));
                Err(Error::unavailable(operation, object, cause))
            }
        }
    }

    async fn send(
        &self,
        method: Method,
        object: &ObjectPath,
        body: Bytes,
    ) -> reqwest::Result<Answer> {
        let request = self.0.request(method, &format!("{STORE_PATH}/{object}"));
        let mut response = request.timeout(PATIENCE).body(body).send().await?;
        Ok(Answer {
            status: response.status(),
            headers: std::mem::take(response.headers_mut()),
            body: response.bytes().await?,
        })
    }
}

#[async_trait]
impl Objects for Relay {
    /// The server checks at each request.
    async fn check_reachable(&self) -> Result<(), Error> {
        Ok(())
    }

    async fn read(&self, object: &ObjectPath) -> Result<Vec<u8>, Error> {
        match self.call(Method::GET, object, Bytes::new()).await? {
            Some(answer) => Ok(answer.body.into()),
            None => Err(Error::Missing {
                object: object.to_string(),
            }),
        }
    }

    async fn size(&self, object: &ObjectPath) -> Result<Option<u64>, Error> {
        let Some(answer) = self.call(Method::HEAD, object, Bytes::new()).await? else {
            return Ok(None);
        };
        let length = answer.headers.get(CONTENT_LENGTH);
        let size = length.and_then(|length| length.to_str().ok()?.parse().ok());
        let cause = || io::Error::other("the server gave no size");
        (size.map(Some)).ok_or_else(|| Error::unavailable("read", object, cause()))
    }

    async fn write(&self, object: &ObjectPath, bytes: Vec<u8>) -> Result<(), Error> {
        self.call(Method::PUT, object, bytes.into()).await.map(drop)
    }
}
