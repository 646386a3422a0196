//! Issuing [permits](bulkhead_connector::permit), and auditing the calls that passed under them.

use std::{collections::BTreeMap, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use bulkhead_connector::{
    journal::{Noted, Page},
    permit::{Answer, Permit, Wish, fingerprint},
};
use bulkhead_kms::Secrets;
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
    audit::{self, Entry},
    keys,
};

const LIFETIME_MS: u32 = 200;
const KEY_CONTEXT: &str = "permit-key/1";
/// So that an entry usually fits in one syslog message.
const CALLS_PER_ENTRY: usize = 100;

/// All that the server needs to audit a permit's page, when the sandbox may be long gone.
#[derive(Serialize, Deserialize)]
struct Ticket {
    tenant: TenantId,
    sandbox: SandboxId,
    detail: Value,
    /// The page's, under the tenant's.
    #[serde(with = "hex")]
    sealed_key: Vec<u8>,
}

/// Whoever has committed a change that may forbid a call waits for this before they answer.
pub(crate) async fn outlast() {
    sleep(Duration::from_millis(LIFETIME_MS.into())).await;
}

pub(crate) async fn answer(app: &App, node: NodeId, wish: Wish) -> Result<Answer> {
    let (verdict, grounds) = call::judge(app, node, &wish.call).await?;
    let permit = match grounds {
        Some(grounds) => issue(app, node, &wish, &grounds)?,
        None => None,
    };
    Ok(Answer { verdict, permit })
}

/// For the tools that would get the same pass as the wish's call, with nobody's approval.
fn issue(app: &App, node: NodeId, wish: &Wish, grounds: &Grounds) -> Result<Option<Permit>> {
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
        sealed_key: key.seal(KEY_CONTEXT, page_key.expose())?,
    };
    let is_known = wish.known == Some(fingerprint(connector.text()));
    Ok(Some(Permit {
        lifetime_ms: LIFETIME_MS,
        definition: (!is_known).then(|| connector.text().to_owned()),
        addresses: connector.addresses.clone(),
        tools: tools.map(|tool| tool.name.clone()).collect(),
        ticket: ticket.seal(app, node)?,
        key: page_key,
    }))
}

/// All of the pages or none. While a tenant's key is away, its calls go without their paths.
pub(crate) async fn record(app: &App, node: NodeId, texts: &[String]) -> Result<()> {
    let open = |text| {
        let page = Page::parse(text)?;
        Some((Ticket::open(app, node, &page.ticket)?, page))
    };
    let pages = Vec::from_iter(texts.iter().map(String::as_str).filter_map(open));
    if pages.len() < texts.len() {
        let count = texts.len() - pages.len();
        tracing::error!(%node, count, "cannot read pages of a gateway's journal");
    }
    let keys = keys::secrets_at_hand(app, pages.iter().map(|(it, _)| it.tenant).collect()).await;
    let mut all = Vec::new();
    for (ticket, page) in &pages {
        let entries = ticket.entries(page, keys.get(&ticket.tenant).map(AsRef::as_ref))?;
        all.extend((entries.into_iter()).map(|entry| (ticket.tenant.into(), entry)));
    }
    audit::record_all(app, &mut *app.db.connection().await?, &Actor::System, all).await
}

impl Ticket {
    fn context(node: NodeId) -> String {
        format!("permit/1/{node}")
    }

    fn seal(&self, app: &App, node: NodeId) -> Result<String> {
        let (secrets, json) = (app.appliance_key.secrets(), json!(self).to_string());
        Ok(BASE64_STANDARD.encode(secrets.seal(&Self::context(node), json.as_bytes())?))
    }

    fn open(app: &App, node: NodeId, text: &str) -> Option<Self> {
        let (secrets, sealed) = (app.appliance_key.secrets(), BASE64_STANDARD.decode(text));
        serde_json::from_slice(&secrets.open(&Self::context(node), &sealed.ok()?).ok()?).ok()
    }

    fn entries(&self, page: &Page, key: Option<&Secrets>) -> Result<Vec<Entry>> {
        let page_key = key.and_then(|key| {
            let bytes = key.open(KEY_CONTEXT, &self.sealed_key).ok()?;
            bytes.as_slice().try_into().ok().map(Key::from_bytes)
        });
        let mut by_tool = BTreeMap::<_, Vec<_>>::new();
        for Noted { tool, request } in page.calls(page_key.as_ref()) {
            by_tool.entry(tool).or_default().push(request);
        }
        let mut entries = Vec::new();
        for (tool, requests) in &by_tool {
            for requests in requests.chunks(CALLS_PER_ENTRY) {
                let mut detail = self.detail.clone();
                (detail["tool"], detail["count"]) = (json!(tool), json!(requests.len()));
                let entry = Entry::new("tool.call_more", self.sandbox).detail(detail);
                entries.push(match key {
                    Some(key) => entry.sealed(key, &json!({ "requests": requests }))?,
                    None => entry,
                });
            }
        }
        Ok(entries)
    }
}
