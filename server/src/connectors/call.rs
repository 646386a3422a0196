//! Deciding one request to a connector's host.
//!
//! It passes only if the sandbox runs on the node that asks and is not in quarantine, the tenant's
//! key is at hand, the sandbox was granted the connector, its app may use it, the tool is on or
//! this request was approved, and consent exists. All of that is read for each request, and read
//! again after any wait.

use std::sync::Arc;

use base64::{Engine, prelude::BASE64_STANDARD};
use bulkhead_connector::journal;
use bulkhead_protocol::{
    ApprovalId, NodeId, TenantId,
    gateway::{Call, MAX_HELD_BODY_BYTES, Pass, Secret, Verdict},
};
use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::{
    access::{active_user, standing_grant, usable},
    choice::{Choice, Found, choose},
    consent::{self, Link},
    definition::Method,
    facts::{Facts, Means},
    hold::{Hold, MAX_HOLDS_PER_SANDBOX, Outcome},
    record::Switch,
    tokens::Grant,
};
use crate::{
    Actor, App, Code, Error, Result,
    audit::{self, Chain, Entry},
    people,
    sandboxes::Sandbox,
};

/// Each wait costs one: for the identity provider, for an approval, or for a new token.
const MAX_ROUNDS: usize = 8;

/// What the audit log is told of a call.
#[derive(Debug, Default, Serialize)]
struct Trace {
    connector: Option<String>,
    tool: Option<String>,
    approval: Option<ApprovalId>,
    /// The era of the connector and the tool that the approval was for.
    #[serde(skip)]
    approved: Option<(String, Option<String>)>,
    #[serde(skip)]
    consent_url: Option<String>,
}

/// What a pass rests on.
#[derive(Debug)]
pub(super) struct Grounds {
    pub facts: Arc<Facts>,
    /// The end user's, if the connector needs it.
    pub consent: Option<Grant>,
}

/// It fails, rather than refuses, only if the sandbox is not the node's or the server is at fault.
pub async fn decide(app: &App, node: NodeId, call: Call) -> Result<Verdict> {
    Ok(judge(app, node, &call).await?.0)
}

pub(super) async fn judge(
    app: &App,
    node: NodeId,
    call: &Call,
) -> Result<(Verdict, Option<Grounds>)> {
    let facts = Facts::read(app, node, call.sandbox).await?;
    let (sandbox, mut trace) = (&facts.sandbox, Trace::default());
    match trace.follow(app, node, facts.clone(), call).await {
        Ok(None) => Ok((Verdict::NeedsBody, None)),
        Ok(Some((pass, grounds))) => Ok((Verdict::Pass(pass), Some(grounds))),
        Err(error) if matches!(error.code, Code::Internal | Code::DatabaseUnavailable) => {
            Err(error)
        }
        Err(Error { code, detail, .. }) => {
            let kind = format!("{} {code}", sandbox.id);
            if audit::is_worth_an_entry(app, sandbox.tenant_id.into(), "tool.deny_more", kind) {
                trace.audit_refusal(app, sandbox, call, code).await?;
                if let (Some(connector), Some(url)) = (&trace.connector, &trace.consent_url) {
                    consent::announce_need(app, sandbox, connector, url).await?;
                }
            }
            let refusal = Verdict::Refuse {
                status: code.status().as_u16(),
                code: code.to_string(),
                detail: detail.into(),
            };
            Ok((refusal, None))
        }
    }
}

impl Trace {
    /// `None` if it needs the body. A pass is in the audit log when this returns.
    async fn follow(
        &mut self,
        app: &App,
        node: NodeId,
        mut facts: Arc<Facts>,
        call: &Call,
    ) -> Result<Option<(Pass, Grounds)>> {
        let body = body(call)?;
        let (mut vouched, mut renewed) = (None, None);
        for round in 0..MAX_ROUNDS {
            if round > 0 {
                facts = Facts::read(app, node, call.sandbox).await?;
            }
            let sandbox = &facts.sandbox;
            let Means { connectors, key } = facts.means.as_ref().map_err(Error::clone)?;
            let Some(choice) = self.note(choose(connectors, call, body.as_deref())?)? else {
                return Ok(None);
            };
            if choice.connector.needs_consent() && vouched.is_none() {
                vouched = Some(is_vouched_for(app, sandbox).await?);
                continue;
            }
            let is_vouched = vouched == Some(true);
            let consent = self.consent(app, sandbox, &choice, is_vouched).await?;

            let subject = (choice.connector.era.clone(), choice.tool.clone());
            if choice.switch == Switch::Ask && self.approved.as_ref() != Some(&subject) {
                if body.is_none() {
                    return Ok(None);
                }
                self.hold(app, sandbox, &choice, call).await?;
                (self.approved, vouched, renewed) = (Some(subject), None, None);
                continue;
            }

            let connector = choice.connector;
            let own = match connector.auth()?.method {
                Method::ClientCredentials(_) => Some(Grant::of_client(app, connector).await?),
                _ => None,
            };
            let secret = match own.as_ref().or(consent.as_ref()) {
                None => connector.secret(key)?,
                Some(grant) if grant.is_fresh || renewed == Some(grant.id) => grant.token(key)?,
                Some(grant) => {
                    renewed = Some(grant.id);
                    grant.renew(app, connector).await?;
                    continue;
                }
            };
            let pass = pass(&choice, secret)?;
            let entry = Entry::new("tool.call", sandbox.id).detail(self.detail(sandbox, call));
            let entry = entry.sealed(key, &request_line(call))?;
            audit::record_batched(app, sandbox.tenant_id.into(), &Actor::System, entry).await?;
            return Ok(Some((pass, Grounds { facts, consent })));
        }
        let detail = "the connector keeps changing; try again";
        Err(Error::new(Code::ConnectorUnavailable, detail))
    }

    fn note<'a>(&mut self, found: Found<'a>) -> Result<Option<Choice<'a>>> {
        match found {
            Found::NeedsBody => Ok(None),
            Found::Nothing(connector, refusal) => {
                self.connector = connector.map(|connector| connector.name.clone());
                Err(refusal)
            }
            Found::Tool(choice) => {
                self.connector = Some(choice.connector.name.clone());
                self.tool = choice.known_tool();
                choice.check().map(|()| Some(choice))
            }
        }
    }

    /// The end user's grant, if the connector needs one.
    async fn consent(
        &mut self,
        app: &App,
        sandbox: &Sandbox,
        choice: &Choice<'_>,
        is_vouched: bool,
    ) -> Result<Option<Grant>> {
        let (connector, name) = (choice.connector, &choice.connector.name);
        if !connector.needs_consent() {
            return Ok(None);
        }
        let mut db = app.db.lookup().await?;
        let Some(user) = active_user(&mut db, &sandbox.access).await? else {
            let detail = format!("`{name}` acts for a person, and this sandbox has no active user");
            return Err(Error::new(Code::ConnectorUnavailable, detail));
        };
        let grant = standing_grant(&mut db, connector, sandbox.app_id, user).await?;
        if let Some(grant) = grant.filter(|grant| grant.covers(&choice.scopes)) {
            if !is_vouched {
                let detail = format!(
                    "`{name}` acts for a person, and the identity provider does not answer"
                );
                return Err(Error::new(Code::ConnectorUnavailable, detail));
            }
            return Ok(Some(grant));
        }
        let portal = people::portal_url(app, &mut db, sandbox.tenant_id).await?;
        let url = Link::new(sandbox.app_id, connector, user).url(&portal.unwrap_or_default());
        let detail = format!("the sandbox's user must first consent to `{name}`, at {url}");
        self.consent_url = Some(url);
        Err(Error::new(Code::ConsentRequired, detail))
    }

    /// Returns once the call is approved.
    async fn hold(
        &mut self,
        app: &App,
        sandbox: &Sandbox,
        choice: &Choice<'_>,
        call: &Call,
    ) -> Result<()> {
        let hold = Hold {
            sandbox: sandbox.clone(),
            connector: choice.connector.name.clone(),
            tool: choice.tool.clone().unwrap_or_default(),
            timeout_s: choice.connector.approval_timeout_s,
            call: call.clone(),
        };
        let Some((id, outcome)) = hold.wait(app).await? else {
            let detail = format!("{MAX_HOLDS_PER_SANDBOX} calls of this sandbox await approval");
            return Err(Error::new(Code::RateLimited, detail));
        };
        self.approval = Some(id);
        match outcome {
            Outcome::Approved => Ok(()),
            Outcome::Denied => Err(Error::new(
                Code::ApprovalDenied,
                "a person refused this call",
            )),
            Outcome::Expired | Outcome::Abandoned => Err(Error::new(
                Code::ApprovalExpired,
                "this call needs a person's approval, and got none in time",
            )),
        }
    }

    async fn audit_refusal(
        &self,
        app: &App,
        sandbox: &Sandbox,
        call: &Call,
        code: Code,
    ) -> Result<()> {
        let mut detail = self.detail(sandbox, call);
        detail["code"] = json!(code);
        let mut entry = Entry::new("tool.deny", sandbox.id).detail(detail);
        if !matches!(code, Code::KeyRevoked | Code::KeyUnavailable) {
            entry = (entry.secret(app, sandbox.tenant_id, &request_line(call))).await?;
        }
        audit::record_alone(app, sandbox.tenant_id, &Actor::System, entry).await
    }

    fn detail(&self, sandbox: &Sandbox, call: &Call) -> Value {
        let mut detail = json!(self);
        detail["app"] = json!(sandbox.app_id);
        detail["user"] = json!(sandbox.access.person_id);
        detail["host"] = json!(format!("{}:{}", call.host, call.port));
        detail
    }
}

/// What the audit log keeps under the tenant's key.
fn request_line(call: &Call) -> Value {
    json!({ "request": journal::request_line(call) })
}

async fn is_vouched_for(app: &App, sandbox: &Sandbox) -> Result<bool> {
    match sandbox.access.person_id {
        Some(user) => people::is_vouched_for(app, Chain::Tenant(sandbox.tenant_id), user).await,
        None => Ok(false),
    }
}

fn body(call: &Call) -> Result<Option<Vec<u8>>> {
    let decode = |text| BASE64_STANDARD.decode(text).map_err(Error::internal);
    let body = call.body.as_ref().map(decode).transpose()?;
    if body
        .as_ref()
        .is_some_and(|body| body.len() > MAX_HELD_BODY_BYTES)
    {
        let detail = format!("this request's body may have at most {MAX_HELD_BODY_BYTES} bytes");
        return Err(Error::new(Code::TooLarge, detail));
    }
    Ok(body)
}

fn pass(choice: &Choice, secret: Option<Secret>) -> Result<Pass> {
    let connector = choice.connector;
    let secret = secret.as_ref().map_or("", Secret::expose);
    let visible = || connector.switches.keys().cloned().collect();
    Ok(Pass {
        visible_tools: connector.definition.is_mcp.then(visible),
        ..connector.auth()?.present(choice.host, secret)
    })
}

/// What would become of a request to a connector's host.
#[derive(Debug, Clone, Serialize, ToSchema)]
#[schema(as = ConnectorExplanation)]
pub struct Explanation {
    pub connector: Option<String>,
    pub tool: Option<String>,
    /// True also if it would first wait for approval.
    pub passes: bool,
    pub needs_approval: bool,
    /// It is for an MCP server, and the tool that its body names decides.
    pub depends_on_body: bool,
    pub reason: String,
}

/// The caller has checked the right to ask. Without a sandbox, only the tenant's settings count.
/// `call.sandbox` is ignored, and nothing is sent, held or audited.
pub async fn explain(
    app: &App,
    tenant: TenantId,
    sandbox: Option<&Sandbox>,
    call: &Call,
) -> Result<Explanation> {
    let connectors = usable(app, &mut *app.db.lookup().await?, tenant, sandbox).await?;
    let mut trace = Trace::default();
    let judged = async {
        let mut found = choose(&connectors, call, body(call)?.as_deref())?;
        // Only an MCP server's tool depends on the body. Elsewhere it is merely checked.
        if let (Found::NeedsBody, tool @ Found::Tool(_)) =
            (&found, choose(&connectors, call, Some(b""))?)
        {
            found = tool;
        }
        let Some(choice) = trace.note(found)? else {
            return Ok(None);
        };
        if let Some(sandbox) = sandbox {
            sandbox.check_not_quarantined()?;
            let is_vouched =
                choice.connector.needs_consent() && is_vouched_for(app, sandbox).await?;
            trace.consent(app, sandbox, &choice, is_vouched).await?;
        }
        Ok::<_, Error>(Some(choice.switch))
    };
    let judged = judged.await;
    let depends_on_body = matches!(judged, Ok(None));
    let (passes, needs_approval, reason) = match judged {
        Ok(None) => (true, false, "the tool that its body names decides".into()),
        Ok(Some(Switch::Ask)) => (true, true, "it waits for a person's approval".into()),
        Ok(Some(_)) => (true, false, "its tool is on".into()),
        Err(error) if error.code.status().is_server_error() => return Err(error),
        Err(refusal) => (false, false, refusal.detail.into()),
    };
    Ok(Explanation {
        connector: trace.connector,
        tool: trace.tool,
        passes,
        needs_approval,
        depends_on_body,
        reason,
    })
}
