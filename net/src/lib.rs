//! Certificates, TLS set-up, the accept loop and the guarded way out.
//!
//! An appliance has three certificate authorities. The public one vouches for the API to apps and
//! browsers. The [`cluster`] one vouches for the server and its nodes to each other. The third
//! vouches for gateways to guests.

mod authority;
mod certificate;
mod client;
pub mod cluster;
mod http;
mod identity;
mod linger;
mod outbound;
mod proxy;
mod resolver;
mod serve;
mod stream;
mod unverified;

pub use authority::{Authority, SigningRequest};
pub use certificate::Certificate;
pub use client::{client, http1_client};
pub use http::{HttpClient, HttpError, Request, Response, destination};
pub use identity::{Identity, client_config};
pub use linger::Lingering;
pub use outbound::{ConnectError, Guard, Outbound, own_addresses};
pub use proxy::ProxyError;
pub use serve::{Hello, Peer, Site, SiteKey, serve};
pub use stream::Dialer;
pub use unverified::tls_with_anyone;

/// How much of one HTTP/2 stream may be in flight, and so wait in the receiver's memory.
const STREAM_WINDOW: u32 = 1024 * 1024;
/// The most that HTTP/2 allows, so that streams which nobody reads do not starve the others.
const CONNECTION_WINDOW: u32 = u32::MAX >> 1;
const FRAME_BYTES: u32 = 256 * 1024;
const PING_INTERVAL: std::time::Duration = std::time::Duration::from_secs(15);
const PING_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(45);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("found no {0} in PEM form")]
    Pem(&'static str),
    #[error("the private key does not belong to the first certificate of the chain")]
    KeyMismatch,
    #[error("`{0}` is neither a host name nor an IP address")]
    Name(String),
    #[error("the certificate signing request is malformed or wrongly signed")]
    SigningRequest,
    #[error("cannot make a certificate")]
    Certificate(#[from] rcgen::Error),
    #[error("cannot set up TLS")]
    Tls(#[from] rustls::Error),
    #[error("cannot set up the verification of clients")]
    Verifier(#[from] rustls::server::VerifierBuilderError),
    #[error("cannot set up the HTTP client")]
    Client(#[from] reqwest::Error),
}
