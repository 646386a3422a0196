//! A volume's files, whether or not a sandbox has it.
//!
//! The host never mounts a guest's filesystem, so a free volume is opened in a small sandbox of the
//! app's, without a network. That is deleted, and so saves the volume, once it has been idle.

use std::time::Duration;

use bulkhead_protocol::{SandboxId, VolumeId, egress::Narrowing};
use tokio::time::{Instant, sleep};

use super::Attachment;
use crate::{
    App, Caller, Code, Error, Result, Scope,
    files::{Location, Target},
    idempotency::Idempotency,
    sandboxes::{self, NewSandbox, OnIdle},
};

/// The key in the metadata of such a sandbox.
pub const MARK: &str = "bulkhead.opens-volume";
const MOUNT_POINT: &str = "/volume";
const IDLE_TIMEOUT_S: u32 = 30;
/// For a volume that is being attached or let go of.
const PATIENCE: Duration = Duration::from_secs(120);
const RETRY_AFTER: Duration = Duration::from_millis(200);

/// The volume's top directory, for root.
pub async fn open(app: &App, caller: &Caller, id: VolumeId) -> Result<Target> {
    caller.require(Scope::Exec)?;
    let deadline = Instant::now() + PATIENCE;
    let (sandbox, path) = loop {
        match mount_of(app, caller, id).await? {
            Some(mount) => break mount,
            None if Instant::now() < deadline => sleep(RETRY_AFTER).await,
            None => {
                let detail = "the volume is being attached or detached; try again";
                return Err(Error::new(Code::VolumeInUse, detail));
            }
        }
    };
    Ok(Target {
        app: app.clone(),
        caller: caller.clone(),
        sandbox,
        location: Location {
            path,
            user: Some("0".into()),
            unchecked: false,
        },
    })
}

/// Frees a volume, by its id or name, that only [`open`] holds.
pub async fn close(app: &App, caller: &Caller, volume: &str) -> Result<()> {
    let opener: Option<SandboxId> = sqlx::query_scalar(
        "SELECT s.id FROM volumes v JOIN sandboxes s ON s.id = v.sandbox_id
         WHERE v.app_id = $1 AND $2 IN (v.id, v.name) AND s.metadata ? $3",
    )
    .bind(caller.app)
    .bind(volume)
    .bind(MARK)
    .fetch_optional(&mut *app.db.tenant(caller.tenant).await?)
    .await?;
    let Some(opener) = opener else {
        return Ok(());
    };
    match sandboxes::delete(app, caller, opener).await {
        Err(error) if error.code == Code::NotFound => Ok(()),
        deleted => deleted,
    }
}

/// `None` while the volume is changing hands.
async fn mount_of(app: &App, caller: &Caller, id: VolumeId) -> Result<Option<(SandboxId, String)>> {
    let volume = super::find(&mut *app.db.tenant(caller.tenant).await?, caller, id).await?;
    let holder = match volume.sandbox {
        Some(holder) => sandboxes::find(app, caller, holder).await,
        None => sandboxes::create(app, caller, opener(id), Idempotency::default()).await,
    };
    // Connecting counts as use, so it is not deleted for being idle before the caller's next call.
    let connected = async {
        let holder = holder?;
        sandboxes::connect(app, caller, holder.id).await?;
        Ok::<_, Error>(holder)
    };
    match connected.await {
        Ok(holder) => {
            let mount = holder.mounts.into_iter().find(|mount| mount.volume == id);
            Ok(mount.map(|mount| (holder.id, mount.path)))
        }
        Err(error) if error.code == Code::VolumeInUse || error.is_missing("sandbox") => Ok(None),
        Err(error) if error.code == Code::InvalidState => {
            let detail =
                "the volume is attached to a sandbox that is not running; resume that first";
            Err(Error::new(Code::VolumeInUse, detail))
        }
        Err(error) => Err(error),
    }
}

fn opener(volume: VolumeId) -> NewSandbox {
    NewSandbox {
        metadata: Some([(MARK.to_owned(), volume.to_string())].into()),
        volumes: Some(vec![Attachment {
            volume: volume.to_string(),
            path: MOUNT_POINT.into(),
        }]),
        network: Some(Narrowing {
            allow: Some(Vec::new()),
            deny: Vec::new(),
        }),
        idle_timeout_s: Some(IDLE_TIMEOUT_S),
        on_idle: Some(OnIdle::Delete),
        ..NewSandbox::default()
    }
}
