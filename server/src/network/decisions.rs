//! What gateways allowed and denied: into the audit log, and out of it again for admins.
//!
//! A guest can spell any of its data as a host name, so hosts are sealed like command lines.

use bulkhead_protocol::{
    NodeId, PersonId, SandboxId, TenantId,
    egress::{Denial, Host, Policy, Protocol, Reason, Target},
    gateway::Decision,
};
use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::{FromRow, PgConnection};
use time::OffsetDateTime;
use utoipa::ToSchema;

use super::policy;
use crate::{
    Actor, App, Result, Right,
    audit::{self, AuditEntry, Entry, Filter},
    keys,
    paging::PageQuery,
};

const ALLOW: &str = "network.allow";
const DENY: &str = "network.deny";
/// How far back in the log recent denials go, and how many are shown.
const RECENT_ENTRIES: u32 = 500;
const RECENT_DENIALS: usize = 50;

#[derive(Debug, Serialize, ToSchema)]
pub struct RecentDenial {
    /// What a rule for it would name.
    pub target: Target,
    pub reason: String,
    /// The last one that asked.
    pub sandbox: SandboxId,
    pub count: u64,
    #[serde(with = "time::serde::rfc3339")]
    pub last_at: OffsetDateTime,
    /// Null if no further rule would help.
    pub remedy: Option<Remedy>,
    /// As the rules treat its traffic today, which a new rule should keep. Null if none allows it.
    pub protocol: Option<Protocol>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Remedy {
    Allow,
    /// Allow it with `private`.
    AllowPrivate,
    /// The rules allow it by now.
    Done,
}

#[derive(FromRow)]
struct Owner {
    id: SandboxId,
    tenant_id: TenantId,
    person_id: Option<PersonId>,
}

/// Leaves out what is about a sandbox that did not last run on this node.
pub(crate) async fn record(app: &App, node: NodeId, decisions: &[Decision]) -> Result<()> {
    let owners = sqlx::query_as(
        "SELECT id, tenant_id, person_id FROM sandboxes WHERE id = ANY($1) AND node_id = $2
         UNION SELECT id, tenant_id, person_id FROM departed_sandboxes WHERE id = ANY($1) AND node_id = $2",
    )
    .bind(Vec::from_iter(decisions.iter().map(|each| each.sandbox)))
    .bind(node);
    let owners: Vec<Owner> = owners.fetch_all(&mut *app.db.lookup().await?).await?;
    let keys = keys::secrets_at_hand(app, owners.iter().map(|it| it.tenant_id).collect()).await;
    let mut tx = app.db.system().await?;
    for decision in decisions {
        let Some(owner) = owners.iter().find(|owner| owner.id == decision.sandbox) else {
            continue;
        };
        let mut entry = entry(decision, owner.person_id);
        if let Some((host, key)) = decision.host.as_ref().zip(keys.get(&owner.tenant_id)) {
            entry = entry.sealed(key, &json!({ "host": host }))?;
        }
        audit::record(app, &mut tx, owner.tenant_id, &Actor::System, entry).await?;
    }
    Ok(tx.commit().await?)
}

fn entry(decision: &Decision, user: Option<PersonId>) -> Entry {
    let mut detail = json!({ "user": user, "port": decision.port, "count": decision.count });
    detail["rule"] = json!(rule(decision.outcome.as_ref()));
    let Err(denial) = &decision.outcome else {
        return Entry::new(ALLOW, decision.sandbox).detail(detail);
    };
    (detail["denial"], detail["reason"]) = (json!(denial), json!(denial.to_string()));
    Entry::new(DENY, decision.sandbox).detail(detail)
}

/// What decided, unless it was that nothing allows it.
pub(super) fn rule(outcome: Result<&Reason, &Denial>) -> Option<String> {
    match outcome {
        Ok(reason) => Some(reason.to_string()),
        Err(Denial::Rule(target)) => Some(format!("deny {target}")),
        Err(_) => None,
    }
}

/// Gateways report in batches, and a sandbox's last decisions may come after its row has gone.
pub(crate) async fn before_deletion(db: &mut PgConnection, sandbox: SandboxId) -> Result<()> {
    let departed = sqlx::query(
        "INSERT INTO departed_sandboxes SELECT id, tenant_id, node_id, person_id FROM sandboxes WHERE id = $1",
    );
    departed.bind(sandbox).execute(db).await?;
    Ok(())
}

pub(crate) async fn expire_departed(app: &App) -> Result<()> {
    sqlx::query("DELETE FROM departed_sandboxes WHERE deleted_at < now() - interval '1 hour'")
        .execute(&mut *app.db.connection().await?)
        .await?;
    Ok(())
}

/// Newest first, with one for each target and reason.
pub async fn recent_denials(
    app: &App,
    actor: &Actor,
    tenant: TenantId,
) -> Result<Vec<RecentDenial>> {
    actor.require(Right::Inspect(tenant))?;
    let filter = Filter {
        exact_action: Some(DENY),
        ..Filter::default()
    };
    let page = PageQuery {
        limit: Some(RECENT_ENTRIES),
        cursor: None,
    };
    let entries = audit::search(app, tenant.into(), &filter, &page).await?;
    let mut policy = (policy::assemble(app, tenant, None).await?).unwrap_or_default();
    // The sandbox that asked may not have been granted them.
    policy.connectors.clear();
    let mut recent: Vec<RecentDenial> = Vec::new();
    for (entry, denied) in entries
        .items
        .iter()
        .filter_map(|e| Some((e, Denied::of(e)?)))
    {
        let port = denied.port.unwrap_or(443);
        let target = Target {
            pattern: denied.host.clone().into(),
            ports: (!matches!(port, 80 | 443)).then(|| port.into()),
        };
        let reason = denied.denial.to_string();
        let is_same = |known: &&mut RecentDenial| known.target == target && known.reason == reason;
        if let Some(known) = recent.iter_mut().find(is_same) {
            known.count = known.count.saturating_add(denied.count);
        } else if recent.len() < RECENT_DENIALS {
            let grant = policy.decide(&denied.host, port).ok();
            recent.push(RecentDenial {
                protocol: grant.map(|grant| grant.protocol),
                remedy: denied.remedy(&policy, port),
                sandbox: denied.sandbox,
                count: denied.count,
                last_at: entry.at,
                target,
                reason,
            });
        }
    }
    Ok(recent)
}

/// An entry of [`DENY`], read back.
#[derive(Deserialize)]
struct Denied {
    sandbox: SandboxId,
    host: Host,
    port: Option<u16>,
    denial: Denial,
    count: u64,
}

impl Denied {
    fn of(entry: &AuditEntry) -> Option<Self> {
        let mut fields = entry.detail.as_object()?.clone();
        fields.extend(entry.secret.as_ref()?.as_object()?.clone());
        fields.insert("sandbox".into(), json!(entry.object));
        serde_json::from_value(fields.into()).ok()
    }

    fn remedy(&self, policy: &Policy, port: u16) -> Option<Remedy> {
        policy.bounds.check(&self.host, None, port).ok()?;
        let now = match (&self.host, self.port) {
            (Host::Name(name), None) => policy.resolves(name).map(|()| false),
            _ => policy.decide(&self.host, port).map(|grant| grant.private),
        };
        match (&self.denial, now) {
            (Denial::NoRule, Ok(_)) | (Denial::PrivateAddress, Ok(true)) => Some(Remedy::Done),
            (Denial::NoRule, Err(Denial::NoRule)) => Some(Remedy::Allow),
            (Denial::PrivateAddress, Ok(false) | Err(Denial::NoRule)) => Some(Remedy::AllowPrivate),
            _ => None,
        }
    }
}
