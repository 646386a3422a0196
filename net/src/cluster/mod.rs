//! Mutual TLS between the server and its nodes, and the way in for a host that is not one yet.
//!
//! Each end has one name in its certificate. The names are never looked up: a caller dials an
//! address, and checks that the one it meant answers there.

mod address;
mod credentials;
mod pin;
mod token;

use std::{net::SocketAddr, time::Duration};

use axum::Router;
use bulkhead_protocol::NodeId;
use reqwest::{ClientBuilder, Method, RequestBuilder};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

pub use self::{
    address::{Address, InvalidAddress},
    credentials::Credentials,
    pin::Pin,
    token::{InvalidToken, Token},
};
use crate::{Error, Identity, Peer, Site, client::builder, serve};

/// A client that asks for this name on the server's port gets the cluster's routes.
pub const SERVER_NAME: &str = "server.cluster.bulkhead.internal";
/// One that asks for this name needs no certificate, and can only join.
pub const JOIN_NAME: &str = "join.cluster.bulkhead.internal";
const NODE_SUFFIX: &str = ".node.cluster.bulkhead.internal";

/// A server whose host has vanished closes nothing. With these, a node has given up on it and
/// reached another well within its run lease.
const SERVER_PING_INTERVAL: Duration = Duration::from_secs(2);
const SERVER_PING_TIMEOUT: Duration = Duration::from_secs(8);
const SERVER_CONNECT_TIMEOUT: Duration = Duration::from_secs(6);

pub fn node_name(node: NodeId) -> String {
    format!("{node}{NODE_SUFFIX}")
}

/// The node that has this name in its certificate.
pub fn node_named(name: &str) -> Option<NodeId> {
    name.strip_suffix(NODE_SUFFIX)?.parse().ok()
}

impl Peer {
    /// The node that this peer is, if it is one.
    pub fn node(&self) -> Option<NodeId> {
        node_named(self.name.as_ref()?)
    }
}

/// The server's routes for nodes. Only nodes get through to them.
pub fn server_site(identity: &Identity, router: Router) -> Result<Site, Error> {
    let tls = identity.server_config(true)?;
    Ok(Site::mutual(tls, router, |peer| peer.node().is_some()))
}

/// The server's route for hosts that have a token. It shows the authority, for them to hash.
pub fn join_site(identity: &Identity, router: Router) -> Result<Site, Error> {
    let with_authority = Identity {
        certificate: format!("{}{}", identity.certificate, identity.ca),
        ..identity.clone()
    };
    Site::public(&with_authority, router)
}

/// Serves a node's routes until `shutdown`, to the server alone.
pub async fn serve_node(
    listener: TcpListener,
    credentials: &Credentials,
    router: Router,
    shutdown: CancellationToken,
) {
    let site = Site::mutual(credentials.server_config(), router, |peer| {
        peer.name.as_deref() == Some(SERVER_NAME)
    });
    serve(listener, move |_| site.clone(), shutdown).await;
}

/// For a node to call whichever server answers at `address`.
pub fn server_client(credentials: &Credentials, address: &Address) -> Result<Client, Error> {
    let http = builder(credentials.client_config())
        .connect_timeout(SERVER_CONNECT_TIMEOUT)
        .http2_keep_alive_interval(SERVER_PING_INTERVAL)
        .http2_keep_alive_timeout(SERVER_PING_TIMEOUT);
    Client::new(http, SERVER_NAME, address.clone())
}

/// For a host to call the server that `token` pins, and no other.
pub fn join_client(token: &Token) -> Result<Client, Error> {
    let http = builder(token.pin.client_config()?);
    Client::new(http, JOIN_NAME, token.server.clone())
}

/// For the server to call a node.
pub fn node_client(
    identity: &Identity,
    node: NodeId,
    address: SocketAddr,
) -> Result<Client, Error> {
    let http = builder(crate::client_config(&identity.ca, Some(identity))?);
    Client::new(http, &node_name(node), address.into())
}

/// Calls one peer. Its clones share one HTTP/2 connection.
#[derive(Debug, Clone)]
pub struct Client {
    http: reqwest::Client,
    origin: String,
}

impl Client {
    fn new(http: ClientBuilder, name: &str, address: Address) -> Result<Self, Error> {
        let origin = format!("https://{name}:{}", address.port);
        let http = http
            .dns_resolver(address)
            .http2_prior_knowledge()
            .http2_keep_alive_while_idle(true)
            .pool_idle_timeout(None)
            .build()?;
        Ok(Self { http, origin })
    }

    /// `path` starts with a slash.
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("{}{path}", self.origin))
    }
}
