//! Any TCP, over an upgraded connection to the API.

use axum::{
    body::Body,
    extract::Request,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, copy_bidirectional_with_sizes};

use super::{
    Address,
    access::{self, Credential, Pass},
    headers,
    socket::Socket,
};
use crate::{Actor, App, Caller, Error, Result, Scope, api::auth, sandboxes};

const PROTOCOL: &str = "bulkhead-tcp";
const BUFFER_BYTES: usize = 64 * 1024;

pub async fn open(
    app: &App,
    caller: &Caller,
    address: Address,
    mut request: Request,
) -> Result<Response> {
    caller.require(Scope::Exec)?;
    sandboxes::find(app, caller, address.sandbox).await?;
    let wanted = headers::upgrades_to(request.headers(), PROTOCOL);
    let upgrade = request.extensions_mut().remove::<OnUpgrade>();
    let upgrade = upgrade.filter(|_| wanted).ok_or_else(|| {
        Error::invalid(format!(
            "send `Connection: upgrade` and `Upgrade: {PROTOCOL}` over HTTP/1.1"
        ))
    })?;
    let key = auth::bearer(request.headers()).unwrap_or_default();
    let pass = access::admit(
        app,
        address,
        Credential::Key(key.into()),
        &mut Actor::Anonymous,
    )
    .await?;
    let socket = Socket::open(app, &pass.guest(app).await?, address.port, true, "tcp").await?;
    tokio::spawn(splice(app.clone(), pass, upgrade, socket));
    let headers = [(header::CONNECTION, "upgrade"), (header::UPGRADE, PROTOCOL)];
    Ok((StatusCode::SWITCHING_PROTOCOLS, headers, Body::empty()).into_response())
}

/// Copies both ways until both have ended, either breaks, or the pass is withdrawn.
pub(super) async fn splice(
    app: App,
    pass: Pass,
    client: OnUpgrade,
    mut workload: impl AsyncRead + AsyncWrite + Unpin,
) {
    let Ok(mut client) = client.await.map(TokioIo::new) else {
        return;
    };
    tokio::select! {
        _ = copy_bidirectional_with_sizes(&mut client, &mut workload, BUFFER_BYTES, BUFFER_BYTES) => {}
        () = pass.withdrawn(&app) => {}
    }
}
