//! The node's side of [`bulkhead_protocol::membership`], and of the heartbeat.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::{Duration, SystemTime},
};

use bulkhead_net::cluster::{self, Address, Client, Credentials, Token};
use bulkhead_protocol::{
    NodeId,
    membership::{
        Enrolment, GREET_PATH, Greeting, JOIN_PATH, Join, LEAVE_PATH, RENEW_PATH, Renewal,
        SUSPEND_PATH, Standing,
    },
    node::{HEARTBEAT_PATH, Heartbeat, Lease},
};
use reqwest::{Method, RequestBuilder, StatusCode};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::net::UdpSocket;

const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum ServerError {
    #[error(
        "this node has been revoked; to use the host again, remove `node` from its data directory \
         and join with a new token, or restart it if it is a server's"
    )]
    Revoked,
    /// Asking again will not help until someone has dealt with the reason.
    #[error("the server refused: {0}")]
    Refused(String),
    #[error("the server is unavailable: {0}")]
    Unavailable(String),
    #[error("cannot reach the server at {0}")]
    Unreachable(Address, #[source] reqwest::Error),
    #[error("cannot set up TLS")]
    Tls(#[from] bulkhead_net::Error),
}

impl ServerError {
    /// It may pass by itself.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Unavailable(_) | Self::Unreachable(..))
    }
}

#[derive(Deserialize)]
struct Problem {
    detail: String,
}

/// Whichever server answers at one address.
#[derive(Debug)]
pub struct Server {
    http: Client,
    address: Address,
}

impl Server {
    pub fn new(credentials: &Credentials, address: Address) -> Result<Self, ServerError> {
        let http = cluster::server_client(credentials, &address)?;
        Ok(Self { http, address })
    }

    /// Spends the token. The arguments are those of [`Join`].
    pub async fn join(
        token: &Token,
        name: String,
        request: String,
        former: Option<NodeId>,
    ) -> Result<Enrolment, ServerError> {
        let server = Self {
            http: cluster::join_client(token)?,
            address: token.server.clone(),
        };
        let join = Join {
            greeting: Greeting::at(SystemTime::now()),
            secret: token.secret.clone(),
            name,
            request,
            former,
        };
        server.ask(JOIN_PATH, &join).await
    }

    /// Fails for the same reasons as a heartbeat would.
    pub async fn greet(&self) -> Result<Standing, ServerError> {
        self.ask(GREET_PATH, &Greeting::at(SystemTime::now())).await
    }

    /// Has the node's sandboxes suspended, however long that takes, and returns their number.
    pub async fn suspend(&self) -> Result<u32, ServerError> {
        (self.send(self.http.request(Method::POST, SUSPEND_PATH))).await
    }

    /// Says that every VM here has ended, so that nothing waits for this node or is sent to it.
    pub async fn leave(&self) -> Result<(), ServerError> {
        self.ask(LEAVE_PATH, &()).await
    }

    pub(crate) async fn renew(&self, request: String) -> Result<Enrolment, ServerError> {
        self.ask(RENEW_PATH, &Renewal { request }).await
    }

    pub(crate) async fn heartbeat(&self, heartbeat: &Heartbeat) -> Result<Lease, ServerError> {
        self.ask(HEARTBEAT_PATH, heartbeat).await
    }

    /// Where servers can call a node that listens on `own`. They cannot tell by where its calls come
    /// from, which may be a load balancer.
    pub(crate) async fn way_back_to(&self, mut own: SocketAddr) -> SocketAddr {
        if own.ip().is_unspecified()
            && let Some(source) = self.source_address(own.is_ipv6()).await
        {
            own.set_ip(source);
        }
        own
    }

    async fn source_address(&self, takes_ipv6: bool) -> Option<IpAddr> {
        let mut servers = self.address.look_up().await.ok()?.into_iter();
        let server = servers.find(|server| takes_ipv6 || server.is_ipv4())?;
        let any = match server {
            SocketAddr::V4(_) => IpAddr::from(Ipv4Addr::UNSPECIFIED),
            SocketAddr::V6(_) => IpAddr::from(Ipv6Addr::UNSPECIFIED),
        };
        // This sends nothing, but makes the kernel choose a route.
        let socket = UdpSocket::bind((any, 0)).await.ok()?;
        socket.connect(server).await.ok()?;
        Some(socket.local_addr().ok()?.ip())
    }

    async fn ask<T: DeserializeOwned>(
        &self,
        path: &str,
        body: &impl Serialize,
    ) -> Result<T, ServerError> {
        let request = self.http.request(Method::POST, path);
        self.send(request.timeout(PATIENCE).json(body)).await
    }

    async fn send<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T, ServerError> {
        let unreachable = |error: reqwest::Error| {
            ServerError::Unreachable(self.address.clone(), error.without_url())
        };
        let response = request.send().await.map_err(unreachable)?;
        let status = response.status();
        if status.is_success() {
            return response.json().await.map_err(unreachable);
        }
        let Problem { detail } = response.json().await.map_err(unreachable)?;
        Err(match status {
            StatusCode::FORBIDDEN => ServerError::Revoked,
            StatusCode::NOT_FOUND => ServerError::Refused(
                "it is of an older release than this node; upgrade the servers first".into(),
            ),
            _ if status.is_client_error() => ServerError::Refused(detail),
            _ => ServerError::Unavailable(detail),
        })
    }
}
