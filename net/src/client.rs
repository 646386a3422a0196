//! The HTTP client for calling the appliance itself. [`crate::HttpClient`] calls everything else.

use std::time::Duration;

use reqwest::{ClientBuilder, redirect::Policy};
use rustls::ClientConfig;

use crate::{
    CONNECTION_WINDOW, Error, FRAME_BYTES, PING_INTERVAL, PING_TIMEOUT, STREAM_WINDOW,
    identity::{H2, client_config},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

/// A client that trusts only the authorities in `ca` (PEM), follows no redirect and ignores the
/// environment's proxy settings. Requests have no time-out of their own.
pub fn client(ca: &str) -> Result<ClientBuilder, Error> {
    Ok(builder(client_config(ca, None)?))
}

/// As [`client`], but it speaks only HTTP/1.1, whose connections can be upgraded.
pub fn http1_client(ca: &str) -> Result<ClientBuilder, Error> {
    let mut tls = client_config(ca, None)?;
    tls.alpn_protocols.retain(|protocol| protocol != H2);
    Ok(builder(tls).http1_only())
}

pub(crate) fn builder(tls: ClientConfig) -> ClientBuilder {
    ClientBuilder::new()
        .tls_backend_preconfigured(tls)
        .https_only(true)
        .redirect(Policy::none())
        .no_proxy()
        .connect_timeout(CONNECT_TIMEOUT)
        .http2_initial_stream_window_size(STREAM_WINDOW)
        .http2_initial_connection_window_size(CONNECTION_WINDOW)
        .http2_max_frame_size(FRAME_BYTES)
        .http2_keep_alive_interval(PING_INTERVAL)
        .http2_keep_alive_timeout(PING_TIMEOUT)
}
