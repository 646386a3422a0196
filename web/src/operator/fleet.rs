//! Nodes.

use askama::Template;
use axum::{
    Router,
    response::{Redirect, Response},
    routing::get,
};
use bulkhead_protocol::{NodeId, node::VmmKind};
use bulkhead_server::{
    App, Error, Result,
    manage::fleet::{self, NodeState, NodeSummary},
};

use crate::{
    context::{Context, Id},
    ui::{
        Form, Input, Meter, done, page,
        show::{Amount, Badge, Moment, Status, Tone, mib},
    },
};

const NODES: &str = "/operator/nodes";

pub fn routes() -> Router<App> {
    Router::new()
        .route("/operator/nodes", get(nodes))
        .route("/operator/nodes/{id}/suspend", get(suspend).post(suspend))
        .route("/operator/templates", get(templates))
}

#[derive(Template)]
#[template(path = "operator/nodes.html")]
struct Nodes {
    nodes: Vec<NodeSummary>,
}

impl Nodes {
    fn memory(node: &NodeSummary) -> Meter {
        Meter::new("Memory", node.used_memory_mib, node.memory_mib, mib)
    }
}

impl Status for NodeState {
    fn badge(&self) -> Badge {
        match self {
            Self::Enrolled => Tone::Info.badge("Enrolled"),
            Self::Ready => Tone::Good.badge("Ready"),
            Self::Cordoned => Tone::Info.badge("Cordoned"),
            Self::Draining => Tone::Warning.badge("Draining"),
            Self::Drained => Tone::Info.badge("Drained"),
            Self::Silent => Tone::Warning.badge("Silent"),
            Self::Lost => Tone::Bad.badge("Lost"),
            Self::Revoked => Tone::Bad.badge("Revoked"),
        }
    }
}

async fn nodes(cx: Context) -> Result<Response> {
    let nodes = fleet::nodes(&cx.app, cx.actor()).await?;
    page("Nodes", &Nodes { nodes })
}

async fn templates(cx: Context) -> Result<Redirect> {
    cx.operate().map(|()| Redirect::to(crate::templates::LIST))
}

async fn suspend(cx: Context, Id(id): Id<NodeId>, input: Input) -> Result<Response> {
    let nodes = fleet::nodes(&cx.app, cx.actor()).await?;
    let node = nodes.iter().find(|node| node.id == id);
    let node = node.ok_or_else(|| Error::not_found("node"))?;
    let title = format!("Suspend every sandbox on {}?", node.name);
    let form = Form::new(title, "Suspend sandboxes", NODES)
        .intro("They keep their memory and files, and carry on when they are resumed or next used.")
        .loses(format!(
            "This stops {} and breaks open connections, whatever the tenant.",
            node.sandboxes.of("sandbox")
        ));
    let act = async {
        let count = fleet::suspend_node(&cx.app, cx.actor(), id).await?;
        done(NODES, &format!("Suspended {}.", count.of("sandbox")))
    };
    form.handle(&input, act).await
}
