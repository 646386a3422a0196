//! Issuing [permits](bulkhead_connector::permit), and auditing the calls that passed under them.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use bulkhead_connector::{
    journal::Page,
    permit::{Answer, Permit, Wish, fingerprint},
};
use bulkhead_protocol::{Key, NodeId, SandboxId, TenantId};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use time::{OffsetDateTime, format_description::well_known::Rfc3339};
use tokio::time::sleep;

use super::{
    call::{self, Grounds},
    facts::Means,
    record::Switch,
};
use crate::{
    Actor, App, Error, Result,
    audit::{self, Entry, PageKey},
};

const LIFETIME_MS: u32 = 200;
const TICKET_CONTEXT: &str = "permit/1";

/// All that the server needs to audit a permit's page, when the sandbox may be long gone.
#[derive(Serialize, Deserialize)]
struct Ticket {
    tenant: TenantId,
    sandbox: SandboxId,
    detail: Value,
    key: PageKey,
}

/// Whoever has committed a change that may forbid a call waits for this before they answer.
pub(crate) async fn outlast() {
    sleep(Duration::from_millis(LIFETIME_MS.into())).await;
}

pub(crate) async fn answer(app: &App, node: NodeId, wish: Wish) -> Result<Answer> {
    let (verdict, grounds) = call::judge(app, node, &wish.call).await?;
    let permit = match grounds {
        Some(grounds) => issue(app, &wish, &grounds)?,
        None => None,
    };
    Ok(Answer { verdict, permit })
}

/// For the tools that would get the same pass as the wish's call, with nobody's approval.
fn issue(app: &App, wish: &Wish, grounds: &Grounds) -> Result<Option<Permit>> {
    let (call, sandbox) = (&wish.call, &grounds.facts.sandbox);
    let Means { connectors, key } = grounds.facts.means.as_ref().map_err(Error::clone)?;
    let serving = connectors.iter();
    let serving = serving.filter(|each| each.service().is_ok_and(|it| it.serves(call)));
    // Choosing among several is left to the server.
    let [connector] = Vec::from_iter(serving)[..] else {
        return Ok(None);
    };
    let (definition, auth) = (&connector.definition, connector.auth()?);
    let Some(tool) = definition.tool_read_by(&connector.addresses, call) else {
        return Ok(None);
    };
    let tools = definition.tools_beside(tool).filter(|&tool| {
        let mut consent = grounds.consent.iter();
        connector.switch(&tool.name) == Switch::On
            && consent.all(|grant| grant.covers(&auth.scopes([tool])))
    });

    let page_key = Key::random();
    let ticket = Ticket {
        tenant: sandbox.tenant_id,
        sandbox: sandbox.id,
        detail: json!({
            "connector": connector.name,
            "app": sandbox.app_id,
            "user": sandbox.access.person_id,
            "host": format!("{}:{}", call.host, call.port),
            "since": OffsetDateTime::now_utc().format(&Rfc3339).map_err(Error::internal)?,
        }),
        key: PageKey::seal(key, &page_key)?,
    };
    let is_known = wish.known == Some(fingerprint(connector.text()));
    Ok(Some(Permit {
        lifetime_ms: LIFETIME_MS,
        definition: (!is_known).then(|| connector.text().to_owned()),
        addresses: connector.addresses.clone(),
        tools: tools.map(|tool| tool.name.clone()).collect(),
        ticket: ticket.seal(app)?,
        key: page_key,
    }))
}

/// All of the pages or none. It needs no tenant's key.
pub(crate) async fn record(app: &App, node: NodeId, texts: &[String]) -> Result<()> {
    let mut entries = Vec::new();
    for text in texts {
        let page = Page::parse(text);
        let Some((ticket, page)) = page.and_then(|it| Some((Ticket::open(app, &it.ticket)?, it)))
        else {
            tracing::error!(%node, "a page of a gateway's journal is damaged");
            continue;
        };
        for excerpt in page.excerpts() {
            let mut detail = ticket.detail.clone();
            (detail["tool"], detail["count"]) = (json!(excerpt.tool), json!(excerpt.count()));
            let entry = Entry::new("tool.call_more", ticket.sandbox).detail(detail);
            entries.push((ticket.tenant.into(), entry.excerpt(&ticket.key, &excerpt)?));
        }
    }
    let mut db = app.db.connection().await?;
    audit::record_all(app, &mut db, &Actor::System, entries).await
}

impl Ticket {
    fn seal(&self, app: &App) -> Result<String> {
        let (secrets, json) = (app.appliance_key.secrets(), json!(self).to_string());
        Ok(BASE64_STANDARD.encode(secrets.seal(TICKET_CONTEXT, json.as_bytes())?))
    }

    fn open(app: &App, text: &str) -> Option<Self> {
        let (secrets, sealed) = (app.appliance_key.secrets(), BASE64_STANDARD.decode(text));
        serde_json::from_slice(&secrets.open(TICKET_CONTEXT, &sealed.ok()?).ok()?).ok()
    }
}
