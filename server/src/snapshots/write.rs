//! Getting a VM's state into the store: a pending row, a capture, an upload.
//!
//! The parents that the upload builds on stay in the store because the rows of the sandbox and
//! its volumes name them, and only the holder of the sandbox's claim changes those.

use bulkhead_protocol::{
    Part, PartRef, SnapshotId,
    node::{Capture, Captured, RefusalKind, Saved, TenantKeys, Upload, UploadPart, Uploaded},
};
use sqlx::PgConnection;

use super::{SnapshotKind, collection};
use crate::{
    Actor, App, Code, Error, Result, keys,
    node_client::NodeClient,
    sandboxes::{Claim, Operation, Sandbox},
    store,
    tenants::{self, Quota},
    volumes::{self, Mounted},
};

/// Files that are in the store, under a row that is still pending.
#[derive(Debug)]
pub struct Written {
    pub id: SnapshotId,
    pub captured: Captured,
    pub uploaded: Uploaded,
}

#[derive(Debug, Clone, Copy)]
pub struct Contents<'a> {
    pub kind: SnapshotKind,
    /// Which of the device state, memory and disk.
    pub machine: &'a [Part],
    pub volumes: &'a [Mounted],
}

/// Saves the volumes of a sandbox that is being deleted, and leaves it frozen.
pub async fn write_volumes(claim: &mut Claim) -> Result<Written> {
    let mounts = claim.sandbox.mounts.clone();
    let contents = Contents {
        kind: SnapshotKind::Volume,
        machine: &[],
        volumes: &mounts,
    };
    write(claim, contents, None).await
}

pub async fn write(
    claim: &mut Claim,
    contents: Contents<'_>,
    saved: Option<Saved>,
) -> Result<Written> {
    let (app, sandbox) = (claim.app.clone(), claim.sandbox.clone());
    let keys = keys::for_saving(&app, sandbox.tenant_id, sandbox.node_id).await?;
    let writing = store::for_writing(&app).await?;
    let id = saved
        .as_ref()
        .map_or_else(SnapshotId::random, |saved| saved.snapshot);

    let mut tx = claim.begin().await?;
    claim.save(&mut tx, &sandbox).await?;
    let base = insert_pending(&mut tx, &sandbox, id, contents.kind).await?;
    let mut parts = Vec::new();
    for mount in contents.volumes {
        let (part, parent) = (
            Part::Volume(mount.slot),
            volumes::content(&mut tx, mount.volume).await?,
        );
        parts.push(UploadPart { part, parent });
    }
    if saved.is_none() {
        check_quota(claim, &mut tx).await?;
    }
    tx.commit().await?;
    claim.step("pending");

    // Before the capture, since this can take long and a suspend leaves the VM frozen.
    let parent = match base {
        None if !contents.machine.is_empty() => {
            upload_boot(&app, &claim.node().await?, &sandbox, keys.clone()).await?
        }
        base => base,
    };
    parts.extend(building_on(parent, contents.machine));

    // Such a snapshot's cost must follow what has changed, not the size of the VM.
    let is_routine = contents.kind == SnapshotKind::Rolling && claim.operation != Operation::Backup;
    let capture = Capture {
        snapshot: id,
        // A sync lets the guest run.
        sync: !is_routine && !sandbox.quarantined,
        // If this VM is about to end, nothing may happen in it that the snapshot lacks.
        pause: contents.machine.is_empty()
            || matches!(
                contents.kind,
                SnapshotKind::Suspend | SnapshotKind::Rollback
            ),
    };
    let captured = match saved {
        None => claim.vm().await?.capture(&capture).await?,
        // An earlier attempt had the same id, and a collection may be deleting what it wrote.
        Some(saved) if collection::outwait(&app, sandbox.tenant_id).await? => saved.captured,
        Some(_) => {
            return Err(Error::new(
                Code::StoreUnavailable,
                "the snapshot store is busy; try again later",
            ));
        }
    };
    claim.step("captured");

    let node = claim.node().await?;
    let last = parts.last().map(|last| last.part.of(id));
    let uploaded = node
        .upload(
            id,
            &Upload {
                keys,
                parts,
                verify: !is_routine,
            },
        )
        .await?;
    if let Some(last) = last {
        writing.confirm(sandbox.tenant_id, last).await?;
    }
    app.lifecycle.metrics.snapshot(&captured, uploaded);
    claim.step("uploaded");
    Ok(Written {
        id,
        captured,
        uploaded,
    })
}

/// Returns the id of the files of the sandbox's base.
pub async fn insert_pending(
    db: &mut PgConnection,
    sandbox: &Sandbox,
    id: SnapshotId,
    kind: SnapshotKind,
) -> Result<Option<SnapshotId>> {
    let inserted = sqlx::query_scalar(
        "INSERT INTO snapshots (id, files_id, kind, status, tenant_id, app_id, sandbox_id, parent_id, template,
             vcpus, memory_mib, disk_mib, sealed_env, network, software, node_id)
         SELECT $2, $2, $3, 'pending', tenant_id, app_id, id, base, template,
             vcpus, memory_mib, disk_mib, sealed_env, network, software, node_id
         FROM sandboxes WHERE id = $1
         RETURNING (SELECT files_id FROM snapshots base WHERE base.id = snapshots.parent_id)",
    );
    Ok(inserted
        .bind(sandbox.id)
        .bind(id)
        .bind(kind)
        .fetch_one(db)
        .await?)
}

/// Letting go of things, and saving them for a shutdown, a move or a rekey, work past the quota too.
async fn check_quota(claim: &Claim, db: &mut PgConnection) -> Result<()> {
    let tenant = claim.sandbox.tenant_id;
    let used_bytes = collection::charge(db, tenant, 0).await?;
    if matches!(
        claim.operation,
        Operation::Delete | Operation::Detach | Operation::Rekey | Operation::Move
    ) || matches!(claim.actor, Actor::Operator)
        || claim.sandbox.quarantined
    {
        return Ok(());
    }
    // The size of a snapshot is not known beforehand, but it is not nothing.
    let total_mib = (used_bytes + 1).div_ceil(1 << 20);
    tenants::get(db, tenant)
        .await?
        .quotas
        .check(Quota::SnapshotMib, total_mib)
}

/// Puts the template's boot snapshot into the tenant's store, unless it is there, so that a
/// first snapshot stores only what its sandbox has changed. Returns it if it can be built on.
async fn upload_boot(
    app: &App,
    node: &NodeClient,
    sandbox: &Sandbox,
    keys: TenantKeys,
) -> Result<Option<SnapshotId>> {
    let Some(boot) = sandbox.boot else {
        return Ok(None);
    };
    // Boot snapshots alone are written twice under one id. A collection that began before any
    // row named this one may be deleting it; every later one keeps it.
    if !collection::outwait(app, sandbox.tenant_id).await? {
        return Ok(None);
    }
    let upload = Upload {
        keys,
        parts: building_on(None, &Part::MACHINE).collect(),
        verify: false,
    };
    match node.upload(boot, &upload).await {
        Ok(_) => Ok(Some(boot)),
        Err(error)
            if error
                .refusal()
                .is_some_and(|kind| kind != RefusalKind::StoreUnavailable) =>
        {
            tracing::warn!(%boot, ?error, "the node cannot upload its boot snapshot");
            Ok(None)
        }
        Err(error) => Err(error.into()),
    }
}

pub fn machine_parts(with_memory: bool) -> &'static [Part] {
    match with_memory {
        true => &Part::MACHINE,
        false => &[Part::Disk],
    }
}

fn building_on(parent: Option<SnapshotId>, parts: &[Part]) -> impl Iterator<Item = UploadPart> {
    parts.iter().map(move |&part| UploadPart {
        part,
        parent: parent.map(|snapshot| PartRef { snapshot, part }),
    })
}
