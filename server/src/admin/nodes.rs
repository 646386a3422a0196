//! What root does to nodes, which it knows by their names.

use axum::{
    Router,
    extract::State,
    routing::{get, post},
};
use bulkhead_protocol::{NodeId, membership::Enrolment};

use super::{Named, NewNode, NewNodeToken, NodeInfo, NodeReservation, NodeToken};
use crate::{
    Actor::Operator,
    App, Result,
    api::extract::Json,
    manage::fleet,
    nodes::{self, Node, enrolment, tokens},
    tenants,
};

pub(super) fn routes() -> Router<App> {
    Router::new()
        .route("/nodes", get(list).post(enrol))
        .route("/nodes/tokens", post(create_token))
        .route("/nodes/cordon", post(cordon))
        .route("/nodes/drain", post(drain))
        .route("/nodes/uncordon", post(uncordon))
        .route("/nodes/reserve", post(reserve))
        .route("/nodes/revoke", post(revoke))
        .route("/nodes/suspend", post(suspend))
}

fn describe(app: &App, node: Node) -> NodeInfo {
    NodeInfo {
        state: node.state(app.started_at),
        id: node.id,
        name: node.name,
        vmm: node.report.as_ref().map(|report| report.platform.vmm),
        heartbeat_at: node.heartbeat_at,
        certified_until: node.certified_until,
        refusal: node.refusal,
        sandboxes: node.schedule.sandboxes(),
        drain_error: node.schedule.last_error(),
        reserved_for: node.schedule.owner,
        report: node.report,
    }
}

async fn show(app: &App, node: NodeId) -> Result<Json<NodeInfo>> {
    let node = nodes::get(&mut *app.db.lookup().await?, node).await?;
    Ok(Json(describe(app, node)))
}

async fn list(State(app): State<App>) -> Result<Json<Vec<NodeInfo>>> {
    let nodes = nodes::list(&mut *app.db.lookup().await?).await?.into_iter();
    Ok(Json(nodes.map(|node| describe(&app, node)).collect()))
}

async fn enrol(State(app): State<App>, Json(new): Json<NewNode>) -> Result<Json<Enrolment>> {
    let enrolled = enrolment::enrol(&app, &Operator, &new.name, &new.request);
    enrolled.await.map(Json)
}

async fn create_token(
    State(app): State<App>,
    Json(new): Json<NewNodeToken>,
) -> Result<Json<NodeToken>> {
    tokens::create(&app, &Operator, new).await.map(Json)
}

async fn revoke(State(app): State<App>, Json(node): Json<Named>) -> Result<Json<NodeInfo>> {
    let node = nodes::named(&app, &node.name).await?;
    enrolment::revoke(&app, &Operator, node).await?;
    show(&app, node).await
}

async fn cordon(State(app): State<App>, Json(node): Json<Named>) -> Result<Json<NodeInfo>> {
    let node = nodes::named(&app, &node.name).await?;
    fleet::cordon(&app, &Operator, node).await?;
    show(&app, node).await
}

async fn drain(State(app): State<App>, Json(node): Json<Named>) -> Result<Json<NodeInfo>> {
    let node = nodes::named(&app, &node.name).await?;
    fleet::drain(&app, &Operator, node).await?;
    show(&app, node).await
}

async fn uncordon(State(app): State<App>, Json(node): Json<Named>) -> Result<Json<NodeInfo>> {
    let node = nodes::named(&app, &node.name).await?;
    fleet::uncordon(&app, &Operator, node).await?;
    show(&app, node).await
}

async fn reserve(
    State(app): State<App>,
    Json(wish): Json<NodeReservation>,
) -> Result<Json<NodeInfo>> {
    let node = nodes::named(&app, &wish.name).await?;
    let tenant = match &wish.tenant {
        Some(name) => Some(tenants::named(&app, name).await?),
        None => None,
    };
    fleet::reserve(&app, &Operator, node, tenant).await?;
    show(&app, node).await
}

async fn suspend(State(app): State<App>, Json(node): Json<Named>) -> Result<Json<u32>> {
    let node = nodes::named(&app, &node.name).await?;
    (nodes::admission::suspend(&app, &Operator, node).await).map(Json)
}
