//! A tenant's own settings.

use askama::Template;
use axum::{Router, response::Response, routing::get};
use bulkhead_server::{
    App, PublicPorts, Result,
    manage::tenants::{self, TenantInfo},
};
use serde_json::json;

use crate::{
    context::Context,
    ui::{
        Field, Form, Input, Scaled, done, page,
        show::{Amount, Moment},
    },
};

const PAGE: &str = "/settings";
const KEEP_ALL: &str = "keep_all_snapshots";

const PUBLIC_PORTS: &str = "public_ports";

/// Each with its name in the API, its label and its hint.
const PUBLICITY: [(PublicPorts, &str, &str, &str); 3] = [
    (
        PublicPorts::Never,
        "never",
        "Never",
        "Every request needs a credential, also for sandboxes that were public until now.",
    ),
    (
        PublicPorts::OnRequest,
        "on_request",
        "When a sandbox asks for it",
        "Its ports then answer anyone who can reach this appliance and knows its id.",
    ),
    (
        PublicPorts::ByDefault,
        "by_default",
        "Unless a sandbox declines",
        "As agents that were written for E2B expect.",
    ),
];

const NUMBERS: [Scaled; 2] = [
    Scaled {
        name: "snapshot_interval_s",
        label: "Take a rolling snapshot every",
        hint: "About as much work as a crash can cost an active sandbox.",
        unit: "seconds",
        scale: 1,
        range: (1, 86_400),
    },
    Scaled {
        name: "snapshot_retention_s",
        label: "Keep rolling snapshots for",
        hint: "If you shorten this, older ones are deleted for good. Named snapshots stay.",
        unit: "days",
        scale: 86_400,
        range: (1, 3650 * 86_400),
    },
];

pub fn routes() -> Router<App> {
    Router::new()
        .route("/settings", get(show))
        .route("/settings/edit", get(edit).post(edit))
}

#[derive(Template)]
#[template(path = "tenant/settings.html")]
struct Settings {
    tenant: TenantInfo,
    may_change: bool,
}

impl Settings {
    fn public_ports(&self) -> &'static str {
        let current = self.tenant.settings.public_ports;
        let found = PUBLICITY
            .into_iter()
            .find(|(policy, ..)| *policy == current);
        found.map_or("", |(_, _, label, _)| label)
    }
}

async fn show(cx: Context) -> Result<Response> {
    let tenant = tenants::get(&cx.app, cx.actor(), cx.inspect()?).await?;
    let may_change = cx.may_change();
    page("Settings", &Settings { tenant, may_change })
}

async fn edit(cx: Context, input: Input) -> Result<Response> {
    let tenant = cx.administer()?;
    let current = tenants::get(&cx.app, cx.actor(), tenant).await?.settings;
    let keep_all = "Keep every rolling snapshot for that long";
    let keep_all = Field::checkbox(KEEP_ALL, keep_all, current.keep_all_snapshots)
        .hint("Otherwise they are thinned out as they age.");
    let mut public = Field::radios(PUBLIC_PORTS, "Ports are public");
    for (policy, name, label, hint) in PUBLICITY {
        public = public.option(name, label, hint);
        if policy == current.public_ports {
            public = public.value(name);
        }
    }
    let form = Form::new("Edit settings", "Save settings", PAGE)
        .fields(NUMBERS.iter().map(|number| number.field(&json!(current))))
        .field(keep_all)
        .field(public);
    let act = async {
        let mut changes = Scaled::read_all(&NUMBERS, &input)?;
        changes.insert(KEEP_ALL.into(), input.has(KEEP_ALL).into());
        if let Some(policy) = input.choice::<PublicPorts>(PUBLIC_PORTS)? {
            changes.insert(PUBLIC_PORTS.into(), json!(policy));
        }
        tenants::change(&cx.app, cx.actor(), tenant, changes).await?;
        done(PAGE, "The settings are saved.")
    };
    form.handle(&input, act).await
}
