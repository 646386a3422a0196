//! One HTTP exchange with a server in a sandbox, on a connection of its own.

use axum::{
    body::Body,
    extract::Request,
    http::{HeaderValue, Method, StatusCode, Uri, Version, header},
    response::Response,
};
use bulkhead_net::Peer;
use http_body_util::BodyExt;
use hyper::{client::conn::http1, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;
use tokio::{task::JoinSet, time::timeout};

use super::{
    Relayed,
    access::Pass,
    address::{self, Naming},
    headers, interpreter,
    socket::Socket,
    tunnel,
};
use crate::{
    App, Code, Error, Result,
    guest::{PROMPTLY, Wire},
};

/// Also the most that a response's headers may take.
const BUFFER_BYTES: usize = 128 * 1024;
const MAX_HEADERS: usize = 256;

pub(super) async fn forward(
    app: &App,
    pass: Pass,
    naming: &Naming,
    mut request: Request,
) -> Result<Response> {
    if request.method() == Method::CONNECT {
        let detail = "`CONNECT` is not passed on; `bulkhead sandbox forward` carries any TCP";
        return Err(Error::new(Code::MethodNotAllowed, detail));
    }
    let upgrade = request.extensions_mut().remove::<OnUpgrade>();
    let upgrade = upgrade.filter(|_| headers::upgrades_to(request.headers(), "websocket"));
    let mut request = inward(request, &pass, naming)?;
    if upgrade.is_some() {
        headers::offer_websocket(request.headers_mut());
    }

    let (port, guest) = (pass.address.port, pass.guest(app).await?);
    let loopback = pass.exposure().reaches_loopback(port);
    let socket = Socket::open(app, &guest, port, loopback, "http").await?;
    let request = interpreter::audited(app, &pass, request).await?;
    let (own, watched) = (app.clone(), pass.clone());
    let withdrawn = async move { watched.withdrawn(&own).await };
    let mut response = if pass.exposure().https_ports.contains(&port) {
        let secured = timeout(PROMPTLY, bulkhead_net::tls_with_anyone(socket)).await;
        let secured = secured.ok().and_then(Result::ok);
        exchange(secured.ok_or_else(|| no_answer("TLS"))?, request, withdrawn).await?
    } else {
        exchange(socket, request, withdrawn).await?
    };

    let switches = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    let is_websocket = switches && headers::upgrades_to(response.headers(), "websocket");
    headers::clean_response(response.headers_mut(), naming);
    if switches {
        let client = upgrade.filter(|_| is_websocket);
        let client = client.ok_or_else(|| no_answer("HTTP"))?;
        let workload = hyper::upgrade::on(&mut response).await;
        let workload = TokioIo::new(workload.map_err(|_| no_answer("HTTP"))?);
        tokio::spawn(tunnel::splice(app.clone(), pass, client, workload));
        headers::offer_websocket(response.headers_mut());
        *response.body_mut() = Body::empty();
    }
    *response.version_mut() = Version::HTTP_11;
    response.extensions_mut().clear();
    response.extensions_mut().insert(Relayed);
    Ok(response)
}

/// The request as the workload is to see it.
fn inward(request: Request, pass: &Pass, naming: &Naming) -> Result<Request> {
    let (mut head, body) = request.into_parts();
    let port = pass.address.port;
    let asked = address::authority(&head.uri, &head.headers).map(|host| host.to_string());
    let host = pass
        .exposure()
        .masked_host(port)
        .unwrap_or_else(|| match naming {
            Naming::Host(host) => host.clone(),
            // Development servers refuse hosts that they do not know.
            Naming::Headers => format!("localhost:{port}"),
        });
    let from = head.extensions.get::<Peer>();
    let added = [
        ("host", Some(host)),
        ("x-forwarded-host", asked),
        (
            "x-forwarded-for",
            from.map(|p| p.address.ip().to_canonical().to_string()),
        ),
        ("x-forwarded-proto", Some("https".into())),
    ];
    headers::clean_request(&mut head.headers, naming);
    for (name, value) in added {
        if let Some(value) = value {
            let value = HeaderValue::try_from(value).map_err(Error::internal)?;
            head.headers.insert(name, value);
        }
    }
    let is_empty = hyper::body::Body::is_end_stream(&body);
    if is_empty && [Method::POST, Method::PUT, Method::PATCH].contains(&head.method) {
        head.headers.insert(header::CONTENT_LENGTH, 0.into());
    }
    let target = head.uri.path_and_query().cloned();
    head.uri = target.map_or_else(|| Uri::from_static("/"), Uri::from);
    head.version = Version::HTTP_11;
    head.extensions.clear();
    Ok(Request::from_parts(head, body))
}

/// The connection lasts until the response's body is dropped, or until `withdrawn` ends.
pub(super) async fn exchange(
    socket: impl Wire,
    request: Request,
    withdrawn: impl Future<Output = ()> + Send + 'static,
) -> Result<Response> {
    let handshake = http1::Builder::new()
        .max_buf_size(BUFFER_BYTES)
        .max_headers(MAX_HEADERS)
        .title_case_headers(true)
        .handshake(TokioIo::new(socket));
    let (mut sender, connection) = handshake.await.map_err(Error::internal)?;
    let mut task = JoinSet::new();
    task.spawn(async move {
        tokio::select! {
            _ = connection.with_upgrades() => {}
            () = withdrawn => {}
        }
    });
    // The parser's error could quote the workload, so it stays out of the log.
    let response = sender.send_request(request).await;
    Ok(response.map_err(|_| no_answer("HTTP"))?.map(|body| {
        Body::new(body.map_frame(move |frame| {
            let _ = &task;
            frame
        }))
    }))
}

fn no_answer(protocol: &str) -> Error {
    let detail = format!("the server at this port hung up, or does not speak {protocol}");
    Error::new(Code::SandboxUnreachable, detail)
}
