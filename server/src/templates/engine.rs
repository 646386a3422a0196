//! One build, from its source to the commit that moves its tags.
//!
//! ```text
//! base: a builder, with the source's files ─► 1, 2, …: the steps ─► start: a fresh boot, and a snapshot
//! ```

use std::time::Duration;

use bulkhead_protocol::{
    Env, SandboxId,
    guest::{CommandSpec, ImageOperation, ImageSettings},
};
use futures::FutureExt;
use serde_json::json;
use sqlx::PgConnection;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{
    Row,
    builder::Builder,
    builds::{Record, failure_context},
    logs::Log,
    recipe::{Recipe, Source},
    resolve::{BASE, Resolved, resolve},
    spread,
    steps::advise,
    tags,
    uploads::Stored,
};
use crate::{
    Actor, App, Code, Error, Result,
    audit::{self, Entry},
    images::Image,
    keys,
    manage::quarantine,
    network,
    sandboxes::{Operation, Target},
    snapshots::{self, Snapshot, SnapshotKind},
};

const MAX_DURATION: Duration = Duration::from_secs(4 * 60 * 60);
const SAVE_INTERVAL: Duration = Duration::from_millis(400);
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// Nodes boot `base` once for each size, so disks come in few sizes.
const DISK_STEP_MIB: u64 = 4096;

pub(super) struct Job {
    pub app: App,
    pub actor: Actor,
    pub template: Row,
    pub build: Record,
    pub log: Log,
}

impl Job {
    /// What a shutdown cuts short, the next server's sweep records.
    pub async fn run(self, recipe: Recipe) {
        let work = Box::pin(async {
            let outcome = self.supervise(recipe).await;
            if let Err(error) = &outcome {
                self.log.say(&format!("The build failed: {}", error.detail));
                if error.code.status().is_server_error() {
                    tracing::warn!(build = %self.build.id, %error, "a build failed");
                }
            }
            self.log.close();
            while let Err(error) = self.conclude(outcome.as_ref().err()).await {
                tracing::warn!(build = %self.build.id, %error, "cannot record the end of a build");
                sleep(RETRY_AFTER).await;
            }
            // Its quota should be free for the next build. What fails here, the chore repeats.
            let _ = super::sweep(&self.app).await;
        });
        self.app.shutdown.run_until_cancelled(work).await;
    }

    /// Saves the log as the work goes on. It stops the work if the build is cancelled or deleted, or
    /// its app is put in quarantine.
    async fn supervise(&self, recipe: Recipe) -> Result<()> {
        let over = CancellationToken::new();
        let work = async {
            let _over = over.drop_guard_ref();
            let work = timeout(MAX_DURATION, self.make(recipe).boxed());
            let hours = MAX_DURATION.as_secs() / 3600;
            match over.run_until_cancelled(work).await {
                Some(Ok(outcome)) => outcome,
                Some(Err(_)) => Err(Error::invalid(format!("a build can take {hours} hours"))),
                None => Err(stopped()),
            }
        };
        let watch = async {
            while timeout(SAVE_INTERVAL, over.cancelled()).await.is_err() {
                // An outage only delays these two.
                let _ = self.log.save(&self.app).await;
                if self.is_wanted().await.is_ok_and(|wanted| !wanted) {
                    over.cancel();
                }
            }
        };
        tokio::join!(work, watch).0
    }

    async fn is_wanted(&self) -> Result<bool> {
        let row = sqlx::query("SELECT FROM builds WHERE id = $1 AND status = 'building'");
        let mut db = self.app.db.lookup().await?;
        let row = row.bind(self.build.id).fetch_optional(&mut *db).await?;
        match self.check_not_quarantined(&mut db).await {
            Err(error) if error.code == Code::Quarantined => Ok(false),
            checked => checked.map(|()| row.is_some()),
        }
    }

    async fn check_not_quarantined(&self, db: &mut PgConnection) -> Result<()> {
        match &self.actor {
            Actor::App(caller) => quarantine::check(db, caller.tenant, caller.app, None).await,
            _ => Ok(()),
        }
    }

    async fn make(&self, recipe: Recipe) -> Result<()> {
        self.log.enter("base");
        self.log.say(&format!("Starting from {}", recipe.source));
        let mut builder = self
            .prepare(recipe.source, recipe.as_on_e2b)
            .boxed()
            .await?;
        // The source's own must not run beside the steps.
        let ImageSettings { start, ready, .. } = builder.settings().await?;
        if start.is_some() || ready.is_some() {
            builder
                .configure(|it| (it.start, it.ready) = (None, None))
                .await?;
            builder.reboot().boxed().await?;
        }

        for (number, step) in (1..).zip(&recipe.steps) {
            self.log.enter(number);
            let (count, title) = (recipe.steps.len(), step.title());
            self.log.say(&format!("[{number}/{count}] {title}"));
            self.audit(json!({ "step": title })).await?;
            self.perform(&builder, step, recipe.as_on_e2b)
                .boxed()
                .await?;
        }

        self.log.enter("start");
        let (start, ready) = match recipe.start {
            Some(own) => (Some(own), recipe.ready),
            None => (start, recipe.ready.or(ready)),
        };
        self.audit(json!({ "start": start, "ready": ready }))
            .await?;
        self.log.say(match start.is_some() || ready.is_some() {
            true => "Booting the template, and waiting until it is ready",
            false => "Booting the template",
        });
        builder
            .configure(|it| (it.start, it.ready) = (start, ready))
            .await?;
        let mut result = builder.reboot().boxed().await?;
        builder.ready().await?;
        if !self.template.system {
            self.log.say("Taking its snapshot");
            result = builder.snapshot(true).boxed().await?;
        }
        self.publish(&result).await?;
        if self.template.system {
            self.log.say("Handing it to the nodes");
            if let Err(error) = spread::wait(&self.app, self.build.id).boxed().await {
                let why = error.detail;
                self.log.say(&format!(
                    "Some nodes lack it for now, and go on trying: {why}"
                ));
            }
        }
        self.log.say("The template is ready");
        Ok(())
    }

    /// A builder whose root disk is the source's.
    async fn prepare(&self, source: Source, as_on_e2b: bool) -> Result<Builder<'_>> {
        let (app, tenant) = (&self.app, self.template.tenant_id);
        let image = match source {
            Source::Image(reference, credentials) => {
                Image::pull(app, tenant, &reference, credentials).await?
            }
            Source::Archive(id) => {
                Image::from_archive(Stored::open(app, tenant, id).await?).await?
            }
            Source::Template(reference) => {
                let own = self.template.owner().tenant();
                let from = resolve(app, own, &reference.to_string()).await?;
                return self.builder(from).await;
            }
            Source::Sandbox(id) => return self.builder(self.disk_of(id).await?).await,
        };
        let mut from = resolve(app, None, BASE).await?;
        from.shape.disk_mib = disk_mib_for(image.layers().iter().map(|it| it.size).sum());
        let builder = self.builder(from).await?;
        self.unpack(&builder, &image, as_on_e2b).await?;
        Ok(builder)
    }

    async fn builder(&self, from: Resolved) -> Result<Builder<'_>> {
        let mut size = self.build.size();
        size.disk_mib = (size.disk_mib).or(Some(from.shape.disk_mib + self.build.spare_mib));
        let shape = from.sized(&size)?;
        sqlx::query("UPDATE builds SET vcpus = $2, memory_mib = $3, disk_mib = $4 WHERE id = $1")
            .bind(self.build.id)
            .bind(i64::from(shape.vcpus))
            .bind(i64::from(shape.memory_mib))
            .bind(i64::from(shape.disk_mib))
            .execute(&mut *self.app.db.connection().await?)
            .await?;
        Builder::create(self, shape, from.snapshot).boxed().await
    }

    /// Its memory would hold its environment, and its volumes are its app's.
    async fn disk_of(&self, id: SandboxId) -> Result<Resolved> {
        let tenant_id = self.template.tenant_id;
        let (target, actor) = (Target { tenant_id, id }, self.actor.clone());
        let take = Operation::Snapshot.perform(&self.app, actor, target, |claim| {
            async move {
                if claim.sandbox.state.has_vm() {
                    return snapshots::take(claim, SnapshotKind::Fork.order()).await;
                }
                let base = snapshots::base_of(&claim.app, &claim.sandbox).await?;
                base.ok_or_else(|| claim.sandbox.cannot("make a template of"))
            }
            .boxed()
        });
        let snapshot = Snapshot {
            has_memory: false,
            mounts: Vec::new(),
            ..take.await?
        };
        Ok(Resolved {
            shape: snapshot.shape.clone(),
            snapshot: Some(snapshot),
            is_built: true,
        })
    }

    async fn unpack(&self, builder: &Builder<'_>, image: &Image, adds_user: bool) -> Result<()> {
        let config = image.config();
        let env = Env::try_from(config.env.clone());
        let settings = ImageSettings {
            env: env.map_err(|error| Error::invalid(format!("in the image, {error}")))?,
            user: config.user.clone(),
            workdir: config.workdir.clone(),
            ..ImageSettings::default()
        };
        self.log.say(&format!("The image is {}", image.id()));
        builder.call(ImageOperation::Empty).await?;
        for (number, layer) in (1..).zip(image.layers()) {
            let (count, mib) = (image.layers().len(), layer.size.div_ceil(1 << 20));
            let digest = &layer.digest;
            self.log
                .say(&format!("Layer {number} of {count}: {digest}, {mib} MiB"));
            let sent = builder.send(ImageOperation::Layer, image.unpack(layer).await?);
            sent.await.map_err(advise)?;
        }
        let authorities = network::authority::for_guests(&self.app);
        builder.call(ImageOperation::Settle { authorities }).await?;
        if adds_user {
            let name = "user".into();
            builder.call(ImageOperation::AddUser { name }).await?;
        }
        builder.call(ImageOperation::Configure(settings)).await?;
        let unusable = |why| Error::invalid(format!("the image's shell does not run: {why}"));
        match builder.run(CommandSpec::shell(":"), &self.log).await {
            Ok(exit) if exit.code == 0 => Ok(()),
            Ok(exit) => Err(unusable(format!("exit status {}", exit.code))),
            Err(error) => Err(unusable(error.detail.into_owned())),
        }
    }

    async fn audit(&self, secret: serde_json::Value) -> Result<()> {
        let (app, tenant) = (&self.app, self.template.tenant_id);
        let detail = json!({ "build": self.build.id, "step": self.log.step() });
        let entry = Entry::new("template.step", self.template.id).detail(detail);
        let entry = entry.secret(app, tenant, &secret).await?;
        audit::record_alone(app, tenant, &self.actor, entry).await
    }

    /// From this commit on, new sandboxes get the build.
    async fn publish(&self, snapshot: &Snapshot) -> Result<()> {
        let mut tx = self.template.owner().begin(&self.app).await?;
        self.template.lock(&mut tx).await?;
        self.check_not_quarantined(&mut tx).await?;
        let kept = sqlx::query(
            "WITH kept AS (UPDATE builds SET snapshot_id = $2 WHERE id = $1 AND status = 'building' RETURNING id)
             UPDATE snapshots SET software = software || jsonb_build_object('template', kept.id)
             FROM kept WHERE snapshots.id = $2 AND status = 'kept'",
        );
        let kept = kept.bind(self.build.id).bind(snapshot.id);
        if kept.execute(&mut *tx).await?.rows_affected() == 0 {
            return Err(stopped());
        }
        let Record { id, tags, .. } = &self.build;
        tags::point(&self.app, &mut tx, &self.actor, &self.template, *id, tags).await?;
        Ok(tx.commit().await?)
    }

    /// A build that has been published is ready, whatever happened after that.
    async fn conclude(&self, error: Option<&Error>) -> Result<()> {
        let (mut clear, mut sealed) = (None, None);
        match keys::secrets(&self.app, self.template.tenant_id).await {
            Ok(key) => {
                self.log.save(&self.app).await?;
                let seal =
                    |it: &Error| key.seal(&failure_context(self.build.id), it.detail.as_bytes());
                sealed = error.map(seal).transpose()?;
            }
            Err(error) if error.code == Code::DatabaseUnavailable => return Err(error),
            Err(no_key) => clear = Some(no_key.detail.into_owned()),
        }
        sqlx::query(
            "UPDATE builds SET finished_at = now(), status = CASE WHEN snapshot_id IS NULL THEN 'failed' ELSE 'ready' END,
                 (failed_step, failure, sealed_failure) = (SELECT $2, $3, $4 WHERE snapshot_id IS NULL)
             WHERE id = $1 AND status = 'building'",
        )
        .bind(self.build.id)
        .bind(self.log.step())
        .bind(clear)
        .bind(sealed)
        .execute(&mut *self.app.db.connection().await?)
        .await?;
        Ok(())
    }
}

fn stopped() -> Error {
    Error::new(Code::InvalidState, "it was stopped")
}

/// Layers unpack to about three times their compressed size.
fn disk_mib_for(stored_bytes: u64) -> u32 {
    let mib = (stored_bytes >> 20) * 4 + DISK_STEP_MIB / 2;
    let mib = mib.next_multiple_of(DISK_STEP_MIB).min(256 * 1024);
    mib.try_into().unwrap_or(u32::MAX)
}
