//! The operator's pages. They show the appliance, and of a tenant only its totals.

mod certificates;
mod fleet;
mod network;
mod tenants;

use askama::Template;
use axum::{Router, response::Response};
use bulkhead_server::{
    App, Result,
    manage::{
        self, Chain,
        certificates::Source,
        fleet::{NodeState, NodeSummary},
        tenants::TenantInfo,
    },
    people::{links, sso},
};

use crate::{
    context::Context,
    ui::{
        Charts, Checklist, Input, Meter, Step,
        layout::Alarm,
        page,
        show::{Amount, mib, sentence},
    },
};

pub fn routes() -> Router<App> {
    tenants::routes()
        .merge(fleet::routes())
        .merge(network::routes())
        .merge(certificates::routes())
}

#[derive(Template)]
#[template(path = "operator/overview.html")]
struct Overview {
    checklist: Checklist,
    tenants: usize,
    nodes: usize,
    ready_nodes: usize,
    sandboxes: i64,
    outdated: i64,
    snapshot_mib: i64,
    memory: Meter,
    charts: Charts,
}

pub async fn overview(cx: &Context, input: &Input) -> Result<Response> {
    let tenants = manage::tenants::list(&cx.app, cx.actor()).await?;
    let mut nodes = manage::fleet::nodes(&cx.app, cx.actor()).await?;
    nodes.retain(|node| node.state != NodeState::Revoked);
    let is_ready = |node: &&NodeSummary| node.state.is_up();
    let ready = Vec::from_iter(nodes.iter().filter(is_ready));
    let used = ready.iter().map(|node| node.used_memory_mib).sum();
    let capacity = ready.iter().map(|node| node.memory_mib).sum();
    let outdated = manage::fleet::outdated(&cx.app, cx.actor()).await?;
    let overview = Overview {
        checklist: checklist(cx, &tenants).await?,
        tenants: tenants.len(),
        nodes: nodes.len(),
        ready_nodes: ready.len(),
        sandboxes: tenants.iter().map(|each| each.usage.sandboxes).sum(),
        outdated: outdated.iter().map(|each| each.sandboxes).sum(),
        snapshot_mib: tenants.iter().map(|each| each.usage.snapshot_mib).sum(),
        memory: Meter::new("Memory", used, capacity, mib),
        charts: Charts::load(cx, None, input).await?,
    };
    page("Overview", &overview)
}

async fn checklist(cx: &Context, tenants: &[TenantInfo]) -> Result<Checklist> {
    let (app, actor) = (&cx.app, cx.actor());
    let certificate = manage::certificates::status(app, actor).await?;
    // `bulkhead up` makes this one, for trying things out.
    let own = tenants.iter().filter(|tenant| tenant.name != "default");
    let first = own.min_by_key(|tenant| tenant.created_at);
    let is_handed_over = match first {
        Some(tenant) => !links::can_hand_over(app, actor, tenant.id).await?,
        None => false,
    };
    Ok(Checklist(vec![
        Step {
            is_done: sso::get(app, actor, Chain::Operator).await?.is_some(),
            title: "Set up single sign-on",
            why: "Operators then sign in through your identity provider, without a login link.",
            path: "/sso/edit".into(),
            action: "Set up SSO",
        },
        Step {
            is_done: first.is_some(),
            title: "Create a tenant",
            why: "A tenant is a team with its own admins, encryption key and quotas.",
            path: "/operator/tenants/new".into(),
            action: "Create a tenant",
        },
        Step {
            is_done: is_handed_over,
            title: "Hand the tenant to its admin",
            why: "A one-time link lets them set up their sign-in, their key and their first app.",
            path: first.map_or(tenants::LIST.into(), |tenant| tenants::path(tenant.id)),
            action: "Open the tenant",
        },
        Step {
            is_done: certificate.source != Source::SelfIssued,
            title: "Install your own certificate",
            why: "Browsers and apps then trust the appliance without further set-up.",
            path: certificates::PAGE.into(),
            action: "Go to certificates",
        },
    ]))
}

pub async fn alarm(cx: &Context) -> Result<Option<Alarm>> {
    let status = manage::certificates::status(&cx.app, cx.actor()).await?;
    Ok(status.warnings.first().map(|warning| Alarm {
        text: sentence(warning),
        path: certificates::PAGE,
        link: "See the certificates",
    }))
}
