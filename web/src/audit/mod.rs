//! The audit log of whoever is looking: their tenant's, or the operator's.

mod settings;
mod words;

use std::collections::HashMap;

use askama::Template;
use axum::{
    Router,
    response::{IntoResponse, Response},
    routing::get,
};
use bulkhead_server::{
    App, Code, Error, Result,
    manage::{
        self,
        audit::{self, AuditEntry, ChainReport, Filter},
    },
};
use serde_json::Value;
use time::{Date, Duration, OffsetDateTime, format_description::well_known::Iso8601};

use crate::{
    context::Context,
    ui::{
        Input, Pager, page,
        show::{Amount, Moment, sentence, who},
    },
};

pub fn routes() -> Router<App> {
    Router::new()
        .route("/audit", get(list))
        .route("/audit/export", get(export))
        .route("/audit/verify", get(verify))
        .merge(settings::routes())
}

#[derive(Template)]
#[template(path = "audit/log.html")]
struct Log {
    input: Input,
    /// The filters, as a query.
    filters: String,
    error: Option<String>,
    entries: Vec<AuditEntry>,
    names: Names,
    pager: Pager,
}

#[derive(Template)]
#[template(path = "audit/verified.html")]
struct Verified {
    report: ChainReport,
}

/// The names behind the ids of a tenant's apps, or of the operator's tenants.
struct Names(HashMap<String, String>);

impl Names {
    async fn load(cx: &Context) -> Result<Self> {
        let (app, actor) = (&cx.app, cx.actor());
        let mut names = HashMap::new();
        if let Some(tenant) = actor.tenant() {
            let apps = manage::apps::list(app, actor, tenant).await?;
            names.extend(apps.into_iter().map(|app| (app.id.to_string(), app.name)));
            let own = cx.visitor.person.tenant_name.clone();
            names.extend(own.map(|name| (tenant.to_string(), name)));
        } else {
            let tenants = manage::tenants::list(app, actor).await?;
            names.extend(tenants.into_iter().map(|it| (it.id.to_string(), it.name)));
        }
        Ok(Self(names))
    }

    fn object<'a>(&'a self, id: &'a str) -> &'a str {
        self.0.get(id).map_or(id, String::as_str)
    }

    /// A name for it, and what kind of actor it is.
    fn actor<'a>(&'a self, actor: &'a str) -> (&'a str, &'a str) {
        match actor.split_once(':') {
            Some(("app", ids)) => (self.object(ids.split('/').next().unwrap_or(ids)), "app"),
            _ => (who(actor), ""),
        }
    }
}

/// The fields of an entry's detail and of its encrypted part.
fn facts(entry: &AuditEntry) -> Vec<(&str, String)> {
    let parts = [Some(&entry.detail), entry.secret.as_ref()].into_iter();
    let fields = parts.filter_map(|part| part?.as_object()).flatten();
    let given = fields.filter(|(_, value)| !value.is_null());
    given.map(|(name, value)| (&**name, text(value))).collect()
}

/// A list has an item on each line.
fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) if !items.is_empty() => {
            Vec::from_iter(items.iter().map(text)).join("\n")
        }
        other => other.to_string(),
    }
}

fn filter(input: &Input) -> Result<Filter> {
    let day = |name| {
        let parse = |text: String| Date::parse(&text, &Iso8601::DATE);
        let day = input.optional(name).map(parse).transpose();
        let day = day.map_err(|_| Error::invalid("write dates as year-month-day"))?;
        Ok::<_, Error>(day.map(|day| day.midnight().assume_utc()))
    };
    let end_of = |day: OffsetDateTime| day.saturating_add(Duration::DAY);
    Ok(Filter {
        from: day("from")?,
        to: day("to")?.map(end_of),
        actor: input.optional("actor"),
        action: input.optional("action"),
        object: input.optional("object"),
        exact_action: None,
    })
}

async fn list(cx: Context, input: Input) -> Result<Response> {
    let (names, chain) = (Names::load(&cx).await?, cx.visitor.chain());
    let found = async {
        let (filter, page) = (filter(&input)?, Pager::query(&input));
        audit::list(&cx.app, cx.actor(), chain, &filter, &page).await
    };
    let (found, error) = match found.await {
        Ok(found) => (found, None),
        Err(error) if error.code == Code::InvalidRequest => {
            let (items, next) = (Vec::new(), None);
            (manage::Page { items, next }, Some(sentence(&error.detail)))
        }
        Err(error) => return Err(error),
    };
    let log = Log {
        filters: input.query_without("cursor").finish(),
        pager: Pager::new(&input, &found),
        entries: found.items,
        input,
        error,
        names,
    };
    page("Audit log", &log)
}

async fn export(cx: Context, input: Input) -> Result<Response> {
    let (chain, format) = (cx.visitor.chain(), input.choice("format")?);
    let (filter, format) = (filter(&input)?, format.unwrap_or_default());
    let export = audit::export(&cx.app, cx.actor(), chain, filter, format).await?;
    Ok(export.into_response())
}

async fn verify(cx: Context) -> Result<Response> {
    let report = audit::verify(&cx.app, cx.actor(), cx.visitor.chain()).await?;
    page("Verification", &Verified { report })
}
