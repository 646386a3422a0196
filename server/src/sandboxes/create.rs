//! What new sandboxes are to be: one from a template or snapshot, or many by forking.

use bulkhead_protocol::{AppId, Env, SandboxId, TenantId, egress::Narrowing};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};

use super::{
    Claim, Metadata, NewSandbox, Operation, Policy, Sandbox, Shape, State,
    blueprint::Blueprint,
    record::open_env,
    spec::{DEFAULT_TEMPLATE, within},
    term::Term,
};
use crate::{
    Actor, App, Caller, Error, Result, Scope,
    connectors::access::Access,
    idempotency::Idempotency,
    network,
    ports::Exposure,
    snapshots::{self, Snapshot, SnapshotKind},
    templates,
};

const MAX_FORKS: u32 = 100;

/// Whose the new sandboxes are, and who asks for them.
pub struct Owner {
    pub actor: Actor,
    pub tenant: TenantId,
    pub app: AppId,
    pub warm_pool: Option<u8>,
}

impl From<&Caller> for Owner {
    fn from(caller: &Caller) -> Self {
        Self {
            actor: caller.actor(),
            tenant: caller.tenant,
            app: caller.app,
            warm_pool: Some(caller.settings.warm_pool),
        }
    }
}

pub async fn create(
    app: &App,
    caller: &Caller,
    request: NewSandbox,
    mut idempotency: Idempotency,
) -> Result<Sandbox> {
    caller.require(Scope::Lifecycle)?;
    if let Some([id]) = idempotency.earlier::<[SandboxId; 1]>(app).await? {
        return super::find(app, caller, id).await;
    }
    let (metadata, policy) = request.settings()?;
    let ports = request.ports.clone().unwrap_or_default();
    ports.check(&caller.settings)?;
    let (mut snapshot, mut env) = (None, Env::default());
    if let Some(id) = request.snapshot {
        let found = snapshots::find(app, caller, id).await?;
        env = open_env(
            app,
            caller.tenant,
            found.sandbox_id,
            found.sealed_env.as_deref(),
        )
        .await?;
        snapshot = Some(found);
    }
    let inherited = snapshot.as_ref().map(|snapshot| snapshot.network.clone());
    let network = request.network.clone().or(inherited).unwrap_or_default();
    network::narrowing::check(&network)?;
    let connectors = request.connectors.clone().unwrap_or_default();
    let access = Access::checked(app, caller, request.user.as_deref(), connectors).await?;
    let (shape, snapshot) = match snapshot {
        Some(snapshot) => (request.shape(Some(&snapshot.shape))?, Some(snapshot)),
        None => {
            let name = request.template.as_deref().unwrap_or(DEFAULT_TEMPLATE);
            let template = templates::resolve(app, Some(caller.tenant), name).await?;
            (template.sized(&request)?, template.snapshot)
        }
    };
    // A template's sandboxes spread out, and each node fetches it once.
    let origin = snapshot.as_ref().filter(|_| request.snapshot.is_some());
    let blueprint = Blueprint {
        prefer: origin.and_then(|snapshot| snapshot.node_id),
        owner: caller.into(),
        operation: Operation::Create,
        shape,
        snapshot,
        is_template: request.snapshot.is_none(),
        env: (env.merged(request.env.unwrap_or_default()))
            .map_err(|error| Error::invalid(format!("with the snapshot's `env`, {error}")))?,
        metadata,
        policy,
        network,
        access,
        ports,
        term: request.term,
        attachments: request.volumes.unwrap_or_default(),
        idempotency,
    };
    blueprint.build_one(app).await
}

/// A sandbox for a template's build, which nothing but the build ends. The right is for the caller
/// of this to check.
pub async fn create_builder(
    app: &App,
    owner: Owner,
    shape: Shape,
    snapshot: Option<Snapshot>,
    metadata: Metadata,
) -> Result<Sandbox> {
    let blueprint = Blueprint {
        owner,
        operation: Operation::Create,
        shape,
        snapshot,
        is_template: true,
        prefer: None,
        env: Env::default(),
        metadata,
        policy: Policy {
            idle_timeout_s: 0,
            rolling_snapshots: false,
            ..Policy::default()
        },
        network: Narrowing::default(),
        access: Access::default(),
        ports: Exposure::default(),
        term: Term::default(),
        attachments: Vec::new(),
        idempotency: Idempotency::default(),
    };
    blueprint.build_one(app).await
}

pub async fn fork(
    app: &App,
    caller: &Caller,
    id: SandboxId,
    count: u32,
    idempotency: Idempotency,
) -> Result<Vec<Sandbox>> {
    fork_for(app, caller, id, count, None, idempotency).await
}

/// The forks get a term of `term_s`, or else one as long as their parent's first.
pub async fn fork_for(
    app: &App,
    caller: &Caller,
    id: SandboxId,
    count: u32,
    term_s: Option<u32>,
    mut idempotency: Idempotency,
) -> Result<Vec<Sandbox>> {
    caller.require(Scope::Lifecycle)?;
    let term_s = term_s.map(super::term::checked).transpose()?;
    within("count", count, 1..=MAX_FORKS)?;
    if let Some(ids) = idempotency.earlier::<Vec<SandboxId>>(app).await? {
        return stream::iter(ids)
            .then(|id| super::find(app, caller, id))
            .try_collect()
            .await;
    }
    let own = caller.clone();
    Operation::Fork
        .request(app, caller, id, move |claim| {
            fork_claimed(claim, own, count, term_s, idempotency).boxed()
        })
        .await
}

async fn fork_claimed(
    claim: &mut Claim,
    caller: Caller,
    count: u32,
    term_s: Option<i32>,
    idempotency: Idempotency,
) -> Result<Vec<Sandbox>> {
    let (app, parent) = (claim.app.clone(), claim.sandbox.clone());
    let mut blueprint = Blueprint {
        owner: (&caller).into(),
        is_template: false,
        operation: Operation::Fork,
        env: parent.env(&app).await?,
        shape: parent.shape.clone(),
        snapshot: None,
        prefer: Some(parent.node_id),
        metadata: parent.metadata.clone(),
        policy: parent.policy,
        network: parent.network.clone(),
        access: parent.access.clone(),
        ports: parent.ports.clone(),
        term: Term {
            term_s: term_s.or(parent.term.term_s),
            ..parent.term
        },
        attachments: Vec::new(),
        idempotency,
    };
    blueprint.snapshot = match parent.state {
        State::Running | State::Paused => {
            // A fork that cannot fit should not cost a snapshot first.
            let mut tx = app.db.tenant(parent.tenant_id).await?;
            blueprint.find_room(&mut tx, count).await?;
            tx.commit().await?;
            Some(snapshots::take(claim, SnapshotKind::Fork.order()).await?)
        }
        State::Suspended => snapshots::base_of(&app, &parent).await?,
        State::Creating | State::Failed => return Err(parent.cannot("fork")),
    };
    // The parent is whole, whatever becomes of its forks.
    claim.unsettled = false;
    blueprint.build(&app, count).await
}
