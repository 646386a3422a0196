//! Calls to the server, which the node relays.

use std::{io, path::PathBuf, time::Duration};

use bulkhead_protocol::gateway::PATH;
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{
    Request, StatusCode,
    client::conn::http2::{self, SendRequest},
    header::CONTENT_TYPE,
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{net::UnixStream, sync::Mutex, time::timeout};

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REPLY_BYTES: usize = 32 * 1024 * 1024;

#[derive(Debug, thiserror::Error)]
pub enum RelayError {
    #[error("cannot reach the node: {0}")]
    Connect(#[from] io::Error),
    #[error("the call broke off: {0}")]
    Http(#[from] hyper::Error),
    #[error("the server answered {0}")]
    Status(StatusCode),
    #[error("the server did not answer in time")]
    Timeout,
    /// Without the parser's message, which may quote a secret.
    #[error("the message is malformed or incomplete")]
    Malformed,
}

impl RelayError {
    /// The same message would be refused for ever.
    pub fn is_final(&self) -> bool {
        matches!(
            self,
            Self::Status(StatusCode::BAD_REQUEST | StatusCode::UNPROCESSABLE_ENTITY)
        )
    }
}

/// One connection, made when it is first needed.
pub struct Relay {
    socket: PathBuf,
    sender: Mutex<Option<SendRequest<Full<Bytes>>>>,
}

impl Relay {
    pub fn new(socket: PathBuf) -> Self {
        let sender = Mutex::default();
        Self { socket, sender }
    }

    /// To the same node, on a connection of its own.
    pub fn another(&self) -> Self {
        Self::new(self.socket.clone())
    }

    pub async fn ask<T: DeserializeOwned>(
        &self,
        route: &str,
        body: &impl Serialize,
    ) -> Result<T, RelayError> {
        let answer = timeout(TIMEOUT, self.wait_for(route, body)).await;
        answer.unwrap_or(Err(RelayError::Timeout))
    }

    /// Has no time-out. Dropping it cancels the call at the server.
    pub async fn wait_for<T: DeserializeOwned>(
        &self,
        route: &str,
        body: &impl Serialize,
    ) -> Result<T, RelayError> {
        let body = serde_json::to_vec(body).or(Err(RelayError::Malformed))?;
        let request = Request::post(format!("http://node{PATH}{route}"))
            .header(CONTENT_TYPE, "application/json")
            .body(Full::from(body))
            .or(Err(RelayError::Malformed))?;
        let response = self.sender().await?.send_request(request).await?;
        if !response.status().is_success() {
            return Err(RelayError::Status(response.status()));
        }
        let reply = Limited::new(response.into_body(), MAX_REPLY_BYTES).collect();
        let reply = reply.await.or(Err(RelayError::Malformed))?.to_bytes();
        serde_json::from_slice(&reply).or(Err(RelayError::Malformed))
    }

    async fn sender(&self) -> Result<SendRequest<Full<Bytes>>, RelayError> {
        let mut kept = self.sender.lock().await;
        if let Some(sender) = kept.as_ref().filter(|sender| !sender.is_closed()) {
            return Ok(sender.clone());
        }
        let stream = TokioIo::new(UnixStream::connect(&self.socket).await?);
        let (sender, connection) = http2::handshake(TokioExecutor::new(), stream).await?;
        tokio::spawn(connection);
        Ok(kept.insert(sender).clone())
    }
}
