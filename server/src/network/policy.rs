//! Putting a policy together from its parts.

use bulkhead_protocol::{NodeId, SandboxId, TenantId, egress::Policy, gateway::Briefing};

use super::{remembered, rules, site};
use crate::{
    App, Result, connectors,
    keys::KeyState,
    sandboxes::{self, Sandbox},
};

/// A sandbox that the node runs or is starting. Any other answers like an unknown one.
pub(crate) async fn hosted(app: &App, node: NodeId, id: SandboxId) -> Result<Sandbox> {
    // A call that waits for an approval may outlast its node's enrolment.
    let query = sqlx::query_as(
        "SELECT * FROM sandboxes WHERE id = $1 AND holds_memory
         AND node_id = (SELECT id FROM nodes WHERE id = $2 AND revoked_at IS NULL)",
    );
    let query = query.bind(id).bind(node);
    let found = query.fetch_optional(&mut *app.db.lookup().await?).await?;
    found.ok_or_else(sandboxes::not_found)
}

pub(crate) async fn brief(app: &App, node: NodeId, id: SandboxId) -> Result<Briefing> {
    let sandbox = hosted(app, node, id).await?;
    let Ok(policy) = assemble(app, sandbox.tenant_id, Some(&sandbox)).await? else {
        return Ok(Briefing::default());
    };
    let remembered = remembered::list(app, sandbox.tenant_id).await?;
    Ok(Briefing { policy, remembered })
}

/// Why nothing at all is allowed.
#[derive(Debug, Clone, Copy, thiserror::Error)]
pub(super) enum CutOff {
    #[error("the sandbox is in quarantine")]
    Quarantined,
    #[error("the tenant's key is revoked")]
    KeyRevoked,
}

/// Without a sandbox, the policy of one that narrows nothing and was granted every connector.
pub(super) async fn assemble(
    app: &App,
    tenant: TenantId,
    sandbox: Option<&Sandbox>,
) -> Result<Result<Policy, CutOff>> {
    if sandbox.is_some_and(|sandbox| sandbox.quarantined) {
        return Ok(Err(CutOff::Quarantined));
    }
    let site = site::load(app).await?;
    let mut tx = app.db.tenant(tenant).await?;
    let key = sqlx::query_scalar::<_, KeyState>("SELECT state FROM key_states");
    if key.fetch_one(&mut *tx).await? == KeyState::Revoked {
        return Ok(Err(CutOff::KeyRevoked));
    }
    Ok(Ok(Policy {
        bounds: site.bounds,
        mirrors: site.mirrors,
        rules: rules::load(&mut tx).await?,
        narrowing: sandbox.map(|it| it.network.clone()).unwrap_or_default(),
        connectors: connectors::endpoints(app, &mut tx, tenant, sandbox).await?,
    }))
}
