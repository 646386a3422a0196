//! The routes that nodes call under mutual TLS, for themselves and for their gateways, and the one
//! that makes a host a node.

use axum::{
    Extension, Router,
    body::to_bytes,
    extract::{FromRequest, Request, State},
    middleware::{Next, from_fn_with_state},
    response::Response,
    routing::post,
};
use bulkhead_connector::permit::{Answer, Wish};
use bulkhead_net::Peer;
use bulkhead_protocol::{
    NodeId, SandboxId,
    gateway::{self, Briefing, Call, Decision, Epoch, Remember, Site, Verdict},
    membership::{self, Enrolment, Greeting, Join, Renewal, Standing},
    node::{HEARTBEAT_PATH, Heartbeat, Lease},
};
use serde::de::DeserializeOwned;

use super::extract::{self, Json, deserialize};
use crate::{
    Actor, App, Code, Error, Result, audit,
    connectors::{self, permits},
    network::{authority, decisions, epochs, policy, remembered},
    nodes::{self, admission, enrolment},
    observe::Route,
    trial,
};

/// Room for the largest held body in Base64, and its headers.
const MAX_RELAYED_BYTES: usize = 2 * gateway::MAX_HELD_BODY_BYTES;
const MAX_HEARTBEAT_BYTES: usize = 4 * 1024 * 1024;
const MAX_JOIN_BYTES: usize = 16 * 1024;

pub(crate) fn router(app: &App) -> Router {
    let gateway = Router::new()
        .route("/site", post(site))
        .route("/policy", post(brief))
        .route("/changes", post(changes))
        .route("/remember", post(remember))
        .route("/decisions", post(record))
        .route("/call", post(call))
        .route("/permit", post(permit))
        .route("/journal", post(journal));
    let router = Router::new()
        .nest(gateway::PATH, gateway)
        .route(membership::RENEW_PATH, post(renew))
        .route(membership::SUSPEND_PATH, post(suspend))
        .route(membership::LEAVE_PATH, post(leave))
        .layer(from_fn_with_state(app.clone(), trial::refuse))
        .merge(super::objects::routes())
        .route(membership::GREET_PATH, post(greet))
        .route(HEARTBEAT_PATH, post(heartbeat));
    let router = router.route_layer(from_fn_with_state(app.clone(), admit));
    super::finish(app, router)
}

/// Anyone can call it.
pub(crate) fn join_router(app: &App) -> Router {
    let router = Router::new()
        .route(membership::JOIN_PATH, post(join))
        .layer(from_fn_with_state(app.clone(), trial::refuse));
    super::finish(app, router)
}

pub(super) fn node_of(peer: Option<&Peer>) -> Result<NodeId> {
    let refusal = || Error::new(Code::Unauthenticated, "only a node may call this");
    peer.and_then(Peer::node).ok_or_else(refusal)
}

/// A certificate outlives its node's enrolment, and so does a connection.
async fn admit(State(app): State<App>, request: Request, next: Next) -> Result<Response> {
    let peer = request.extensions().get::<Peer>();
    let (node, from) = (node_of(peer)?, peer.map(|peer| peer.address));
    let route = Route::of(&request);
    if let Err(error) = admission::require_enrolled(&app, node).await {
        audit::record_if_denial(&app, &Actor::Node(node), &error, &route, from).await;
        return Err(error);
    }
    Ok(next.run(request).await)
}

/// A message that begins like a [`Greeting`], from a host that this server can work with.
struct Greeted<T, const BYTES: usize>(T);

impl<T: DeserializeOwned, const BYTES: usize> FromRequest<App> for Greeted<T, BYTES> {
    type Rejection = Error;

    async fn from_request(request: Request, app: &App) -> Result<Self> {
        let node = request.extensions().get().and_then(Peer::node);
        let body = extract::read(request.into_body(), BYTES).await?;
        admission::require_fit(app, node, extract::parse(&body)?).await?;
        extract::parse(&body).map(Self)
    }
}

async fn join(
    State(app): State<App>,
    Extension(peer): Extension<Peer>,
    message: Result<Greeted<Join, MAX_JOIN_BYTES>>,
) -> Reply<Enrolment> {
    let from = peer.address.ip().to_canonical();
    let joined = match message {
        Ok(Greeted(join)) => enrolment::join(&app, &join, from).await,
        Err(error) => Err(error),
    };
    if let Err(error) = &joined {
        enrolment::record_refusal(&app, error, from).await;
    }
    joined.map(Json)
}

async fn greet(
    State(app): State<App>,
    Extension(peer): Extension<Peer>,
    _: Greeted<Greeting, MAX_JOIN_BYTES>,
) -> Reply<Standing> {
    let node = node_of(Some(&peer))?;
    admission::standing(&app, node).await.map(Json)
}

async fn renew(
    State(app): State<App>,
    Extension(peer): Extension<Peer>,
    Json(new): Json<Renewal>,
) -> Reply<Enrolment> {
    let node = node_of(Some(&peer))?;
    enrolment::renew(&app, node, &new.request).await.map(Json)
}

async fn suspend(State(app): State<App>, Extension(peer): Extension<Peer>) -> Reply<u32> {
    let node = node_of(Some(&peer))?;
    admission::suspend(&app, &Actor::Node(node), node)
        .await
        .map(Json)
}

async fn leave(State(app): State<App>, Extension(peer): Extension<Peer>) -> Reply<()> {
    let node = node_of(Some(&peer))?;
    admission::leave(&app, node).await.map(Json)
}

async fn heartbeat(
    State(app): State<App>,
    Extension(peer): Extension<Peer>,
    Greeted(beat): Greeted<Heartbeat, MAX_HEARTBEAT_BYTES>,
) -> Result<Json<Lease>> {
    let node = node_of(Some(&peer))?;
    Ok(Json(
        nodes::heartbeat(&app, node, peer.address, beat).await?,
    ))
}

/// A gateway's message, and the node that relayed it.
struct Relayed<T>(NodeId, T);

impl<T: DeserializeOwned> FromRequest<App> for Relayed<T> {
    type Rejection = Error;

    async fn from_request(request: Request, _: &App) -> Result<Self> {
        let node = node_of(request.extensions().get())?;
        let body = to_bytes(request.into_body(), MAX_RELAYED_BYTES).await;
        let body = body.map_err(|_| Error::invalid("the message is too large, or broke off"))?;
        let message = deserialize(&mut serde_json::Deserializer::from_slice(&body))?;
        Ok(Self(node, message))
    }
}

type Reply<T> = Result<Json<T>>;

async fn site(State(app): State<App>, Relayed(node, ()): Relayed<()>) -> Reply<Site> {
    authority::equip(&app, node).await.map(Json)
}

async fn brief(State(app): State<App>, Relayed(node, id): Relayed<SandboxId>) -> Reply<Briefing> {
    policy::brief(&app, node, id).await.map(Json)
}

async fn changes(
    State(app): State<App>,
    Relayed(node, known): Relayed<Option<Epoch>>,
) -> Reply<Epoch> {
    epochs::wait(&app, node, known).await.map(Json)
}

async fn remember(State(app): State<App>, Relayed(node, new): Relayed<Remember>) -> Reply<()> {
    remembered::add(&app, node, new).await.map(Json)
}

async fn record(State(app): State<App>, Relayed(node, all): Relayed<Vec<Decision>>) -> Reply<()> {
    decisions::record(&app, node, &all).await.map(Json)
}

async fn call(State(app): State<App>, Relayed(node, call): Relayed<Call>) -> Reply<Verdict> {
    connectors::call::decide(&app, node, call).await.map(Json)
}

async fn permit(State(app): State<App>, Relayed(node, wish): Relayed<Wish>) -> Reply<Answer> {
    permits::answer(&app, node, wish).await.map(Json)
}

async fn journal(State(app): State<App>, Relayed(node, pages): Relayed<Vec<String>>) -> Reply<()> {
    permits::record(&app, node, &pages).await.map(Json)
}
