//! Admitting, starting and committing new sandboxes: all of them or none.

use std::sync::atomic::{AtomicBool, Ordering};

use bulkhead_protocol::{Env, NodeId, SandboxId, egress::Narrowing};
use futures::{FutureExt, StreamExt, future::join_all, stream};
use serde_json::json;
use sqlx::{PgConnection, types::Json};

use super::{
    Cause, Claim, Metadata, Operation, Policy, Sandbox, Shape, State,
    create::Owner,
    record::seal_env,
    start::{Origin, launch},
    term::Term,
};
use crate::{
    App, Result,
    connectors::access::Access,
    events::EventType,
    idempotency::Idempotency,
    manage::quarantine,
    ports::Exposure,
    scheduling::placement::{self, Boot, Need, Place},
    snapshots::{self, Snapshot},
    tenants,
    usage::Usage,
    volumes::{self, Attachment, Mounted},
};

const STARTS_AT_ONCE: usize = 4;

/// What the new sandboxes have in common.
pub(super) struct Blueprint {
    pub owner: Owner,
    pub operation: Operation,
    pub shape: Shape,
    pub snapshot: Option<Snapshot>,
    /// The snapshot is a template's, and so no parent.
    pub is_template: bool,
    pub prefer: Option<NodeId>,
    pub env: Env,
    pub metadata: Metadata,
    pub policy: Policy,
    pub network: Narrowing,
    pub access: Access,
    pub ports: Exposure,
    pub term: Term,
    pub attachments: Vec<Attachment>,
    pub idempotency: Idempotency,
}

/// A sandbox that has its row, and the volumes that it has yet to mount.
struct Admitted {
    claim: Claim,
    reserved: Vec<Mounted>,
}

impl Blueprint {
    pub async fn build_one(self, app: &App) -> Result<Sandbox> {
        let own = app.clone();
        let task = async move { self.build(&own, 1).await }.boxed();
        let created = Operation::Create.detached(app, task).await?.pop();
        created.ok_or_else(super::not_found)
    }

    pub async fn build(self, app: &App, count: u32) -> Result<Vec<Sandbox>> {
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
    pub async fn find_room(&self, db: &mut PgConnection, count: u32) -> Result<Vec<Place>> {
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
