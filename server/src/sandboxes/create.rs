//! Making sandboxes, one from a template or snapshot or many by forking: all of them or none.

use std::sync::atomic::{AtomicBool, Ordering};

use bulkhead_protocol::{AppId, Env, NodeId, SandboxId, TenantId, egress::Narrowing};
use futures::{FutureExt, StreamExt, TryStreamExt, future::join_all, stream};
use serde_json::json;
use sqlx::{PgConnection, types::Json};

use super::{
    Cause, Claim, Metadata, NewSandbox, Operation, Policy, Sandbox, Shape, State,
    record::{open_env, seal_env},
    spec::{DEFAULT_TEMPLATE, within},
    start::{Origin, launch},
    term::Term,
};
use crate::{
    Actor, App, Caller, Error, Result, Scope,
    connectors::access::Access,
    events::EventType,
    idempotency::Idempotency,
    manage::quarantine,
    network,
    ports::Exposure,
    scheduling::placement::{self, Boot, Need, Place},
    snapshots::{self, Snapshot, SnapshotKind},
    templates, tenants,
    usage::Usage,
    volumes::{self, Attachment, Mounted},
};

const MAX_FORKS: u32 = 100;
const STARTS_AT_ONCE: usize = 4;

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

/// What the new sandboxes have in common.
struct Blueprint {
    owner: Owner,
    operation: Operation,
    shape: Shape,
    snapshot: Option<Snapshot>,
    /// The snapshot is a template's, and so no parent.
    is_template: bool,
    prefer: Option<NodeId>,
    env: Env,
    metadata: Metadata,
    policy: Policy,
    network: Narrowing,
    access: Access,
    ports: Exposure,
    term: Term,
    attachments: Vec<Attachment>,
    idempotency: Idempotency,
}

/// A sandbox that has its row, and the volumes that it has yet to mount.
struct Admitted {
    claim: Claim,
    reserved: Vec<Mounted>,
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

impl Blueprint {
    async fn build_one(self, app: &App) -> Result<Sandbox> {
        let own = app.clone();
        let task = async move { self.build(&own, 1).await }.boxed();
        let created = Operation::Create.detached(app, task).await?.pop();
        created.ok_or_else(super::not_found)
    }

    async fn build(self, app: &App, count: u32) -> Result<Vec<Sandbox>> {
        let mut admitted = self.admit(app, count).await?;
        let result = match self.start_all(&mut admitted).await {
            Ok(()) => open_all(&mut admitted, &self.idempotency).await,
            Err(error) => Err(error),
        };
        let succeeded = result.is_ok();
        join_all(
            admitted
                .iter_mut()
                .map(|each| each.claim.conclude(succeeded)),
        )
        .await;
        result
    }

    /// Checks the quotas and chooses the nodes. Both hold until the transaction ends.
    async fn find_room(&self, db: &mut PgConnection, count: u32) -> Result<Vec<Place>> {
        let quotas = tenants::lock(db, self.owner.tenant).await?.quotas;
        let origin = self.snapshot.as_ref().map(|snapshot| snapshot.sandbox_id);
        quarantine::check(db, self.owner.tenant, self.owner.app, origin).await?;
        let usage = Usage::of(db, self.owner.tenant).await?;
        let copies_mib = self.snapshot.as_ref().map_or(0, Snapshot::volumes_mib);
        usage.check_vms(&quotas, &self.shape, count)?;
        usage.check_disk(
            &quotas,
            (u64::from(self.shape.disk_mib) + copies_mib) * u64::from(count),
        )?;

        let boot = match self.is_template {
            true => Boot::IfNoRoom,
            false => Boot::IfNoneLoads,
        };
        let snapshot = self.snapshot.as_ref();
        let need = Need {
            tenant: self.owner.tenant,
            memory_mib: self.shape.memory_mib,
            template: snapshot.is_none().then_some(&self.shape.template),
            image: snapshot.and_then(|snapshot| snapshot.image(&self.shape, boot)),
            prefer: self.prefer,
            is_build: self.owner.warm_pool.is_none(),
        };
        placement::place(db, need, count).await
    }

    async fn admit(&self, app: &App, count: u32) -> Result<Vec<Admitted>> {
        let ids: Vec<_> = (0..count).map(|_| SandboxId::random()).collect();
        let envs = seal_env(app, self.owner.tenant, &ids, &self.env).await?;
        let mut tx = app.db.tenant(self.owner.tenant).await?;
        let places = self.find_room(&mut tx, count).await?;
        if let Some(snapshot) = &self.snapshot {
            snapshots::pin(&mut tx, snapshot.id).await?;
        }
        let mut admitted = Vec::new();
        for ((id, env), place) in ids.into_iter().zip(envs).zip(places) {
            let turn = app.lifecycle.turns.wait(id).await;
            let mut sandbox = self.insert(app, &mut tx, id, env, place).await?;
            if let Some(snapshot) = &self.snapshot {
                sandbox.mounts = volumes::copy(&mut tx, &sandbox, snapshot).await?;
                volumes::advance(&mut tx, id, &sandbox.mounts, snapshot.files_id).await?;
            }
            let reserved = volumes::reserve(&mut tx, &sandbox, &self.attachments).await?;
            let actor = self.owner.actor.clone();
            let claim = Claim::new(app, actor, self.operation, sandbox, turn);
            admitted.push(Admitted { claim, reserved });
        }
        tx.commit().await?;
        admitted.iter().for_each(|each| each.claim.step("admitted"));
        Ok(admitted)
    }

    /// The commit need not wait for the disk: should a crash lose the row, its VM is a stranger
    /// and the create fails. The commit that opens the sandbox makes both durable.
    async fn insert(
        &self,
        app: &App,
        db: &mut PgConnection,
        id: SandboxId,
        sealed_env: Option<Vec<u8>>,
        Place { node, vmm }: Place,
    ) -> Result<Sandbox> {
        let parent = self.snapshot.as_ref().filter(|_| !self.is_template);
        let inserted = sqlx::query_as(
            "INSERT INTO sandboxes (id, tenant_id, app_id, template, vcpus, memory_mib, disk_mib, sealed_env,
                 parent_sandbox, parent_snapshot, starting_from, metadata,
                 idle_timeout_s, on_idle, max_lifetime_s,
                 wake_on_access, rolling_snapshots, claimed_by, node_id, vmm, network,
                 person_id, connectors, ports, term_s, at_end, keep_aside_s, state, unsettled)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $27, $11, $12, $13, $14, $15, $16, $17, $18, $19, $20,
                 $21, $22, $23, $24, $25, $26, 'creating', true)
             RETURNING *, set_config('synchronous_commit', 'off', true)",
        )
        .bind(id)
        .bind(self.owner.tenant)
        .bind(self.owner.app)
        .bind(&self.shape.template)
        .bind(i64::from(self.shape.vcpus))
        .bind(i64::from(self.shape.memory_mib))
        .bind(i64::from(self.shape.disk_mib))
        .bind(sealed_env)
        .bind(parent.map(|snapshot| snapshot.sandbox_id))
        .bind(parent.map(|snapshot| snapshot.id))
        .bind(Json(&self.metadata))
        .bind(i64::from(self.policy.idle_timeout_s))
        .bind(self.policy.on_idle)
        .bind(i64::from(self.policy.max_lifetime_s))
        .bind(self.policy.wake_on_access)
        .bind(self.policy.rolling_snapshots)
        .bind(app.lifecycle.presence)
        .bind(node)
        .bind(Json(vmm))
        .bind(Json(&self.network))
        .bind(self.access.person_id)
        .bind(&self.access.connectors)
        .bind(Json(&self.ports))
        .bind(self.term.term_s)
        .bind(self.term.at_end)
        .bind(self.term.keep_aside_s)
        .bind(self.snapshot.as_ref().map(|snapshot| snapshot.id));
        Ok(inserted.fetch_one(db).await?)
    }

    /// After a failure no further start begins, but those under way finish, so that they can be undone.
    async fn start_all(&self, admitted: &mut [Admitted]) -> Result<()> {
        let failed = &AtomicBool::new(false);
        let starts: Vec<_> = (admitted.iter_mut())
            .map(|each| async move {
                if failed.load(Ordering::Relaxed) {
                    return Ok(());
                }
                let started = self.start(each).await;
                started.inspect_err(|_| failed.store(true, Ordering::Relaxed))
            })
            .collect();
        let results: Vec<_> = stream::iter(starts)
            .buffer_unordered(STARTS_AT_ONCE)
            .collect()
            .await;
        results.into_iter().collect()
    }

    async fn start(&self, Admitted { claim, reserved }: &mut Admitted) -> Result<()> {
        let warm_pool = self.owner.warm_pool;
        let origin = match &self.snapshot {
            Some(snapshot) if self.is_template => Origin::Built {
                snapshot,
                warm_pool,
            },
            Some(snapshot) => Origin::Snapshot(snapshot),
            None => Origin::Template { warm_pool },
        };
        claim.sandbox = launch(claim, origin, self.env.clone(), Cause::Create).await?;
        if !reserved.is_empty() {
            volumes::mount(claim, reserved).await?;
        }
        Ok(())
    }
}

/// Commits them all as running, in one transaction.
async fn open_all(admitted: &mut [Admitted], idempotency: &Idempotency) -> Result<Vec<Sandbox>> {
    let Some(first) = admitted.first_mut() else {
        return Ok(Vec::new());
    };
    let mut tx = first.claim.begin().await?;
    let mut opened = Vec::new();
    for Admitted { claim, .. } in admitted.iter() {
        let running = claim.sandbox.with_state(State::Running, None);
        claim.save(&mut tx, &running).await?;
        opened.push(running);
    }
    let ids: Vec<_> = opened.iter().map(|sandbox| sandbox.id).collect();
    idempotency.record(&mut tx, &ids).await?;
    for Admitted { claim, .. } in admitted.iter() {
        let sandbox = &claim.sandbox;
        let data = json!({
            "template": sandbox.shape.template,
            "parent": sandbox.parent(),
            "volumes": sandbox.volumes(),
            "network": sandbox.network,
            "user": sandbox.access.person_id,
            "connectors": sandbox.access.connectors,
        });
        claim.announce(&mut tx, EventType::Created, data).await?;
    }
    tx.commit().await?;
    admitted
        .iter()
        .for_each(|each| each.claim.step("committed"));
    Ok(opened)
}
