//! Builds, from the request to the record that stays.
//!
//! ```text
//! waiting ─ its steps arrive ─► building ─► ready
//!    └─────────────────────────────┴──────► failed: a step, a cancellation, a server that has gone
//! ```

use bulkhead_protocol::{BuildId, TemplateId, TenantId};
use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::{FromRow, PgConnection};
use time::OffsetDateTime;
use utoipa::ToSchema;

use super::{
    NewBuild, Row,
    engine::Job,
    logs::Log,
    order::Order,
    recipe::{Recipe, Source},
    uploads,
};
use crate::{
    Actor, App, Code, Error, Result,
    audit::{self, Chain, Entry},
    keys,
    paging::{Created, Page, PageQuery},
    sandboxes::{self, NewSandbox},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema, sqlx::Type)]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
pub enum BuildStatus {
    /// For its steps, which the E2B SDKs send in a later call.
    Waiting,
    Building,
    Ready,
    Failed,
}

impl BuildStatus {
    pub fn is_over(self) -> bool {
        matches!(self, Self::Ready | Self::Failed)
    }
}

#[derive(Debug, Clone, Serialize, ToSchema)]
pub struct Build {
    pub id: BuildId,
    pub template_id: TemplateId,
    /// The template's name.
    pub template: String,
    pub status: BuildStatus,
    /// The tags that it was to take.
    pub tags: Vec<String>,
    /// What it starts from, such as `image alpine:3`.
    pub source: Option<String>,
    /// What was not asked for is null until the build has a sandbox.
    pub vcpus: Option<u32>,
    pub memory_mib: Option<u32>,
    pub disk_mib: Option<u32>,
    pub failure: Option<BuildFailure>,
    #[serde(with = "time::serde::rfc3339")]
    pub created_at: OffsetDateTime,
    #[serde(with = "time::serde::rfc3339::option")]
    pub finished_at: Option<OffsetDateTime>,
}

#[derive(Debug, Clone, Serialize, ToSchema)]
pub struct BuildFailure {
    /// `base`, a step's number from 1, or `start`. Empty if it was stopped from outside.
    pub step: String,
    pub message: String,
}

#[derive(Debug, Clone, FromRow)]
pub(super) struct Record {
    pub id: BuildId,
    pub status: BuildStatus,
    pub tags: Vec<String>,
    source: Option<String>,
    vcpus: Option<i32>,
    memory_mib: Option<i32>,
    disk_mib: Option<i32>,
    #[sqlx(try_from = "i32")]
    pub spare_mib: u32,
    failed_step: Option<String>,
    failure: Option<String>,
    sealed_failure: Option<Vec<u8>>,
    created_at: OffsetDateTime,
    finished_at: Option<OffsetDateTime>,
}

/// Answers as soon as the build has begun. It makes the template if that is new.
pub async fn build(app: &App, actor: &Actor, owner: Chain, new: NewBuild) -> Result<Build> {
    super::may_change(app, actor, owner).await?;
    let tenant = super::workplace(app, owner, new.tenant.as_deref()).await?;
    let order = Order::of(app, owner, &new, 0).await?;
    let recipe = new.recipe()?;
    check(app, actor, owner, tenant, &recipe).await?;
    let (template, record) = order.insert(app, actor, owner, tenant).await?;
    launch(app, actor, template, record.id, recipe).await
}

/// A build that waits for [`begin`]. Of `new` it takes the name, tags and size. `spare_mib` is
/// added to the disk that it would otherwise get.
pub(crate) async fn reserve(
    app: &App,
    actor: &Actor,
    tenant: TenantId,
    new: &NewBuild,
    spare_mib: u32,
) -> Result<Build> {
    super::may_change(app, actor, tenant.into()).await?;
    let order = Order::of(app, tenant.into(), new, spare_mib).await?;
    let (template, record) = order.insert(app, actor, tenant.into(), tenant).await?;
    record.describe(app, &template).await
}

/// Of `new` it takes the source and the steps, which then work as E2B's do.
pub(crate) async fn begin(
    app: &App,
    actor: &Actor,
    tenant: TenantId,
    template: &str,
    id: BuildId,
    new: NewBuild,
) -> Result<Build> {
    super::may_change(app, actor, tenant.into()).await?;
    let (template, _) = find(app, tenant.into(), template, id).await?;
    let recipe = Recipe {
        as_on_e2b: true,
        ..new.recipe()?
    };
    check(app, actor, tenant.into(), tenant, &recipe).await?;
    launch(app, actor, template, id, recipe).await
}

/// Newest first.
pub async fn list(
    app: &App,
    actor: &Actor,
    owner: Chain,
    template: &str,
    page: &PageQuery,
) -> Result<Page<Build>> {
    super::may_see(actor, owner)?;
    let (limit, (time, id)) = (page.limit()?, Created::before(page)?);
    let mut tx = owner.begin(app).await?;
    let template = super::find(&mut tx, owner, template).await?;
    let query = sqlx::query_as(
        "SELECT * FROM builds WHERE template_id = $1 AND (created_at, id) < ($2, $3)
         ORDER BY created_at DESC, id DESC LIMIT $4 + 1",
    );
    let query = query.bind(template.id).bind(time).bind(id);
    let records: Vec<Record> = query.bind(i64::from(limit)).fetch_all(&mut *tx).await?;
    drop(tx);
    let mut builds = Vec::new();
    for record in records {
        builds.push(record.describe(app, &template).await?);
    }
    Ok(Page::new(builds, limit, |last| {
        Created::key(last.created_at, last.id)
    }))
}

pub async fn get(
    app: &App,
    actor: &Actor,
    owner: Chain,
    template: &str,
    id: BuildId,
) -> Result<Build> {
    super::may_see(actor, owner)?;
    let (template, record) = find(app, owner, template, id).await?;
    record.describe(app, &template).await
}

pub async fn cancel(
    app: &App,
    actor: &Actor,
    owner: Chain,
    template: &str,
    id: BuildId,
) -> Result<Build> {
    let (mut tx, template) = super::lock(app, actor, owner, template).await?;
    find_in(&mut tx, &template, id).await?;
    let cancelled = sqlx::query_as(
        "UPDATE builds SET status = 'failed', failure = 'the build was cancelled', finished_at = now()
         WHERE id = $1 AND status IN ('waiting', 'building') AND snapshot_id IS NULL RETURNING *",
    );
    let cancelled: Option<Record> = cancelled.bind(id).fetch_optional(&mut *tx).await?;
    let cancelled = cancelled.ok_or_else(|| Error::new(Code::InvalidState, "the build is over"))?;
    let entry = Entry::new("template.cancel_build", template.id).detail(json!({ "build": id }));
    audit::record(app, &mut tx, owner, actor, entry).await?;
    tx.commit().await?;
    cancelled.describe(app, &template).await
}

/// The right is for the caller of this to check.
pub(super) async fn find(
    app: &App,
    owner: Chain,
    template: &str,
    id: BuildId,
) -> Result<(Row, Record)> {
    let mut tx = owner.begin(app).await?;
    let template = super::find(&mut tx, owner, template).await?;
    let record = find_in(&mut tx, &template, id).await?;
    Ok((template, record))
}

async fn find_in(db: &mut PgConnection, template: &Row, id: BuildId) -> Result<Record> {
    let query = sqlx::query_as("SELECT * FROM builds WHERE id = $1 AND template_id = $2");
    let found = query.bind(id).bind(template.id).fetch_optional(db).await?;
    found.ok_or_else(|| Error::not_found("build"))
}

pub(super) fn failure_context(build: impl std::fmt::Display) -> String {
    format!("build/{build}/failure")
}

impl Record {
    /// As a request for the builder.
    pub fn size(&self) -> NewSandbox {
        NewSandbox {
            vcpus: self.vcpus.map(i32::unsigned_abs),
            memory_mib: self.memory_mib.map(i32::unsigned_abs),
            disk_mib: self.disk_mib.map(i32::unsigned_abs),
            ..NewSandbox::default()
        }
    }

    async fn describe(self, app: &App, template: &Row) -> Result<Build> {
        let size = self.size();
        let message = match &self.sealed_failure {
            Some(sealed) => {
                let key = keys::secrets(app, template.tenant_id).await?;
                let text = key.open(&failure_context(self.id), sealed)?;
                Some(String::from_utf8_lossy(&text).into_owned())
            }
            None => self.failure,
        };
        let step = self.failed_step.unwrap_or_default();
        Ok(Build {
            id: self.id,
            template_id: template.id,
            template: template.name.clone(),
            status: self.status,
            tags: self.tags,
            source: self.source,
            vcpus: size.vcpus,
            memory_mib: size.memory_mib,
            disk_mib: size.disk_mib,
            failure: message.map(|message| BuildFailure { step, message }),
            created_at: self.created_at,
            finished_at: self.finished_at,
        })
    }
}

/// Refuses at once what names something that the actor does not have.
async fn check(
    app: &App,
    actor: &Actor,
    owner: Chain,
    tenant: TenantId,
    recipe: &Recipe,
) -> Result<()> {
    keys::secrets(app, tenant).await?;
    uploads::keep(app, owner, tenant, &recipe.uploads()).await?;
    let Source::Sandbox(id) = recipe.source else {
        return Ok(());
    };
    match (actor, owner) {
        (Actor::App(caller), _) => sandboxes::find(app, caller, id).await.map(drop),
        (_, Chain::Tenant(_)) => {
            let found = sqlx::query("SELECT FROM sandboxes WHERE id = $1").bind(id);
            let mut tx = app.db.tenant(tenant).await?;
            let found = found.fetch_optional(&mut *tx).await?;
            found.map(drop).ok_or_else(sandboxes::not_found)
        }
        (_, Chain::Operator) => Err(Error::new(
            Code::Forbidden,
            "a system-wide template cannot come from a tenant's sandbox",
        )),
    }
}

async fn launch(
    app: &App,
    actor: &Actor,
    template: Row,
    id: BuildId,
    recipe: Recipe,
) -> Result<Build> {
    let (own, actor) = (app.clone(), actor.clone());
    // Or a caller that hangs up could leave a build that is marked as this server's, with no task.
    let launching = app.tasks.spawn(async move {
        let mut tx = own.db.system().await?;
        let record: Option<Record> = sqlx::query_as(
            "UPDATE builds SET status = 'building', source = $2, worker = $3
             WHERE id = $1 AND status = 'waiting' RETURNING *",
        )
        .bind(id)
        .bind(recipe.source.to_string())
        .bind(own.lifecycle.presence)
        .fetch_optional(&mut *tx)
        .await?;
        let record = record.ok_or_else(|| {
            Error::new(
                Code::InvalidState,
                "the build has begun already, or is over",
            )
        })?;
        let detail = json!({
            "name": template.name, "build": id, "tags": record.tags, "source": record.source,
            "system": template.system,
        });
        let entry = Entry::new("template.build", template.id).detail(detail);
        if template.system {
            audit::record(&own, &mut tx, Chain::Operator, &actor, entry.clone()).await?;
        }
        audit::record(&own, &mut tx, template.tenant_id, &actor, entry).await?;
        tx.commit().await?;
        let job = Job {
            log: Log::new(template.tenant_id, id),
            app: own.clone(),
            actor,
            template: template.clone(),
            build: record.clone(),
        };
        own.tasks.spawn(job.run(recipe));
        record.describe(&own, &template).await
    });
    launching.await.map_err(Error::internal)?
}
