//! Nodes.

use askama::Template;
use axum::{
    Router,
    response::{Redirect, Response},
    routing::{get, post},
};
use bulkhead_protocol::{NodeId, node::VmmKind};
use bulkhead_server::{
    App, Result,
    manage::{
        fleet::{self, NewNodeToken, NodeState, NodeSummary},
        tenants,
    },
};
use secrecy::ExposeSecret;

use crate::{
    context::{Context, Id},
    ui::{
        Field, Form, Input, Meter, done, page,
        show::{Amount, Badge, Moment, Status, Tone, mib, sentence},
    },
};

const NODES: &str = "/operator/nodes";

pub fn routes() -> Router<App> {
    Router::new()
        .route("/operator/nodes", get(nodes))
        .route("/operator/nodes/new", get(add).post(add))
        .route("/operator/nodes/{id}", get(node))
        .route("/operator/nodes/{id}/suspend", get(suspend).post(suspend))
        .route("/operator/nodes/{id}/cordon", post(cordon))
        .route("/operator/nodes/{id}/drain", get(drain).post(drain))
        .route("/operator/nodes/{id}/uncordon", post(uncordon))
        .route("/operator/nodes/{id}/reserve", get(reserve).post(reserve))
        .route("/operator/nodes/{id}/revoke", get(revoke).post(revoke))
        .route("/operator/templates", get(templates))
}

#[derive(Template)]
#[template(path = "operator/nodes.html")]
struct Nodes {
    nodes: Vec<NodeSummary>,
}

#[derive(Template)]
#[template(path = "operator/node.html")]
struct Details {
    node: NodeSummary,
}

#[derive(Template)]
#[template(path = "operator/node_token.html")]
struct Token<'a> {
    token: &'a str,
    server: String,
}

fn memory(node: &NodeSummary) -> Meter {
    Meter::new("Memory", node.used_memory_mib, node.memory_mib, mib)
}

fn path(node: NodeId) -> String {
    format!("{NODES}/{node}")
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

async fn node(cx: Context, Id(id): Id<NodeId>) -> Result<Response> {
    let node = fleet::node(&cx.app, cx.actor(), id).await?;
    page(node.name.clone(), &Details { node })
}

async fn add(cx: Context, input: Input) -> Result<Response> {
    cx.operate()?;
    let name = Field::text("name", "Name").hint("By default, the name of its host.");
    let server = Field::text("server", "Where it finds the servers")
        .placeholder("sandboxes.example.com:8443")
        .hint("By default, this server's first name and its port.");
    let form = Form::new("Add a node", "Create a token", NODES)
        .intro("A token lets one host join, within an hour.")
        .fields([name.optional(), server.optional()]);
    let act = async {
        let new = NewNodeToken {
            name: input.optional("name"),
            server: input.parse("server", "a host and a port")?,
            expires_in_s: None,
        };
        let made = fleet::create_token(&cx.app, cx.actor(), new).await?;
        let (token, server) = (made.token.expose_secret(), made.server.to_string());
        page("Your node's token", &Token { token, server })
    };
    form.handle(&input, act).await
}

async fn cordon(cx: Context, Id(id): Id<NodeId>) -> Result<Response> {
    fleet::cordon(&cx.app, cx.actor(), id).await?;
    done(&path(id), "The node takes no new sandboxes.")
}

async fn uncordon(cx: Context, Id(id): Id<NodeId>) -> Result<Response> {
    fleet::uncordon(&cx.app, cx.actor(), id).await?;
    done(&path(id), "The node takes sandboxes again.")
}

async fn drain(cx: Context, Id(id): Id<NodeId>, input: Input) -> Result<Response> {
    let node = fleet::node(&cx.app, cx.actor(), id).await?;
    let form = Form::new(format!("Drain {}?", node.name), "Drain node", &path(id))
        .intro("Its sandboxes move to other nodes, with their memory and volumes, and it takes no new ones.")
        .loses("Each sandbox stands still while it moves, and its open connections break.");
    let act = async {
        fleet::drain(&cx.app, cx.actor(), id).await?;
        done(&path(id), "The node is being drained.")
    };
    form.handle(&input, act).await
}

async fn reserve(cx: Context, Id(id): Id<NodeId>, input: Input) -> Result<Response> {
    let node = fleet::node(&cx.app, cx.actor(), id).await?;
    let mut owner = Field::select("tenant", "Runs the sandboxes of").option("", "Every tenant", "");
    for tenant in tenants::list(&cx.app, cx.actor()).await? {
        owner = owner.option(tenant.id, &tenant.name, "");
        if node.reserved_for == Some(tenant.name) {
            owner = owner.value(tenant.id);
        }
    }
    let form = Form::new(format!("Reserve {}", node.name), "Save", &path(id))
        .intro("A tenant fills its own nodes first. Other tenants' sandboxes move off them.")
        .field(owner);
    let act = async {
        let tenant = input.parse("tenant", "one of the options")?;
        fleet::reserve(&cx.app, cx.actor(), id, tenant).await?;
        done(&path(id), "The reservation is saved.")
    };
    form.handle(&input, act).await
}

async fn revoke(cx: Context, Id(id): Id<NodeId>, input: Input) -> Result<Response> {
    let node = fleet::node(&cx.app, cx.actor(), id).await?;
    let form = Form::new(format!("Revoke {}?", node.name), "Revoke node", &path(id))
        .loses("No server hears or calls it again. Its host can come back only as a new node.")
        .loses("Its sandboxes fall back to their last snapshots, on other nodes. Drain it first to lose nothing.")
        .confirmed_by(&node.name);
    let act = async {
        fleet::revoke(&cx.app, cx.actor(), id).await?;
        done(NODES, "The node is revoked.")
    };
    form.handle(&input, act).await
}

async fn suspend(cx: Context, Id(id): Id<NodeId>, input: Input) -> Result<Response> {
    let node = fleet::node(&cx.app, cx.actor(), id).await?;
    let title = format!("Suspend every sandbox on {}?", node.name);
    let form = Form::new(title, "Suspend sandboxes", &path(id))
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
