//! Finding sandboxes, and seeing what became of one.

use askama::Template;
use axum::{Router, response::Response, routing::get};
use bulkhead_protocol::SandboxId;
use bulkhead_server::{
    App, Result,
    connectors::AccessState,
    manage::{
        apps::{self, AppInfo},
        audit::AuditEntry,
        quarantine::{self, Quarantine},
        sandboxes::{self, Cause, Component, OnIdle, Search, SnapshotKind, State, TenantSandbox},
    },
    people::members::{self, Member},
};

use crate::{
    context::{Context, Id},
    ui::{
        Input, Pager, page,
        show::{Amount, Badge, Moment, Status, Tone, sentence},
    },
};

pub const LIST: &str = "/sandboxes";
const QUARANTINED: &str = "quarantined";
const OUTDATED: &str = "outdated";
const STATES: [&str; 7] = [
    "running",
    "paused",
    "suspended",
    "creating",
    "failed",
    QUARANTINED,
    OUTDATED,
];

pub fn routes() -> Router<App> {
    Router::new()
        .route("/sandboxes", get(list))
        .route("/sandboxes/{id}", get(activity))
        .route("/sandboxes/{id}/timeline", get(timeline))
}

pub fn path(id: SandboxId) -> String {
    format!("{LIST}/{id}")
}

#[derive(Template)]
#[template(path = "tenant/sandboxes.html")]
struct List {
    pager: Pager,
    sandboxes: Vec<TenantSandbox>,
    apps: Vec<AppInfo>,
    is_filtered: bool,
    input: Input,
}

#[derive(Template)]
#[template(path = "tenant/sandbox.html")]
struct Details {
    it: TenantSandbox,
    user: Option<Member>,
    quarantines: Vec<Quarantine>,
    may_change: bool,
    pager: Pager,
    tab: Tab,
}

enum Tab {
    Activity(Vec<AuditEntry>),
    Timeline(Vec<sandboxes::Moment>),
}

impl Status for TenantSandbox {
    fn badge(&self) -> Badge {
        match self.sandbox.state {
            _ if self.sandbox.quarantined => Tone::Bad.badge("Quarantined"),
            State::Creating => Tone::Info.badge("Creating"),
            State::Running => Tone::Good.badge("Running"),
            State::Paused => Tone::Warning.badge("Paused"),
            State::Suspended => Tone::Neutral.badge("Suspended"),
            State::Failed => Tone::Bad.badge("Failed"),
        }
    }
}

impl Status for AccessState {
    fn badge(&self) -> Badge {
        match self {
            Self::Ready => Tone::Good.badge("Ready"),
            Self::NeedsConsent => Tone::Warning.badge("Needs consent"),
            Self::Unavailable => Tone::Neutral.badge("Unavailable"),
        }
    }
}

impl Status for Component {
    fn badge(&self) -> Badge {
        Tone::Warning.badge(match self {
            Self::Kernel => "Old kernel",
            Self::Template => "Old template",
            Self::Vmm => "Old VMM",
        })
    }
}

async fn list(cx: Context, input: Input) -> Result<Response> {
    let tenant = cx.inspect()?;
    let quarantined = (input.text("state") == QUARANTINED).then_some(true);
    let outdated = (input.text("state") == OUTDATED).then_some(true);
    let search = Search {
        q: input.optional("q"),
        app: input.parse("app", "the id of an app")?,
        state: quarantined
            .or(outdated)
            .map_or_else(|| input.choice("state"), |_| Ok(None))?,
        quarantined,
        outdated,
        parent: None,
    };
    let query = Pager::query(&input);
    let found = sandboxes::search(&cx.app, cx.actor(), tenant, &search, &query).await?;
    let list = List {
        pager: Pager::new(&input, &found),
        sandboxes: found.items,
        apps: apps::list(&cx.app, cx.actor(), tenant).await?,
        is_filtered: ["q", "app", "state"].iter().any(|name| input.has(name)),
        input,
    };
    page("Sandboxes", &list)
}

async fn activity(cx: Context, Id(id): Id<SandboxId>, input: Input) -> Result<Response> {
    let query = Pager::query(&input);
    let found = sandboxes::activity(&cx.app, cx.actor(), cx.inspect()?, id, &query).await?;
    let pager = Pager::new(&input, &found);
    details(&cx, id, pager, Tab::Activity(found.items)).await
}

async fn timeline(cx: Context, Id(id): Id<SandboxId>, input: Input) -> Result<Response> {
    let query = Pager::query(&input);
    let found = sandboxes::timeline(&cx.app, cx.actor(), cx.inspect()?, id, &query).await?;
    let pager = Pager::new(&input, &found);
    details(&cx, id, pager, Tab::Timeline(found.items)).await
}

async fn details(cx: &Context, id: SandboxId, pager: Pager, tab: Tab) -> Result<Response> {
    let tenant = cx.inspect()?;
    let it = sandboxes::get(&cx.app, cx.actor(), tenant, id).await?;
    let mut quarantines = quarantine::list(&cx.app, cx.actor(), tenant).await?;
    quarantines.retain(|each| each.app_id == it.app_id && each.sandbox.is_none_or(|of| of == id));
    let user = match it.sandbox.user {
        Some(user) => Some(members::get(&cx.app, cx.actor(), tenant.into(), user).await?),
        None => None,
    };
    let details = Details {
        it,
        user,
        quarantines,
        may_change: cx.may_change(),
        pager,
        tab,
    };
    page(id.to_string(), &details)
}

impl Details {
    fn may_act(&self) -> bool {
        self.may_change && !self.it.sandbox.quarantined
    }

    /// A verb, and what it was done to.
    fn deed(entry: &AuditEntry) -> (&str, String) {
        let verb = match entry.action.as_str() {
            "command.start" | "code.run" => "Ran",
            "command.signal" => "Signalled",
            "file.read" => "Read",
            "file.write" => "Wrote",
            "file.change" => "Changed",
            "file.mkdir" => "Made",
            "file.move" => "Moved",
            "file.remove" => "Removed",
            other => other,
        };
        let fields = entry.secret.as_ref().unwrap_or(&entry.detail);
        let texts = ["command", "code", "path", "to", "signal"].map(|name| fields[name].as_str());
        (
            verb,
            Vec::from_iter(texts.into_iter().flatten()).join(" → "),
        )
    }

    fn occasion(kind: &SnapshotKind) -> &'static str {
        match kind {
            SnapshotKind::Named => "Snapshot",
            SnapshotKind::Rolling => "Rolling snapshot",
            SnapshotKind::Suspend => "Suspended",
            SnapshotKind::Fork => "Forked",
            SnapshotKind::Rollback => "Before a rollback",
            SnapshotKind::Volume => "Volumes changed",
        }
    }
}
