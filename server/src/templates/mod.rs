//! Templates that are built on the appliance: a tenant's own, and the operator's system-wide ones.
//!
//! ```text
//! template ─► tag ─► build ─► snapshot      a tenant's: with memory, restored like any snapshot
//!                                           system-wide: a disk, which each node fetches
//! ```
//!
//! A build runs in a sandbox, so quotas, network rules and the tenant's key apply to it, and no
//! image is ever unpacked on a host. Tags move in the commit that ends it.
//!
//! Every public function takes an `owner`: a tenant, or the operator for what is system-wide. The
//! owner's transaction does not tell these apart, so each query says which it means.

mod builder;
pub mod builds;
mod engine;
pub mod logs;
mod names;
mod order;
mod recipe;
mod resolve;
mod spread;
mod steps;
pub mod tags;
mod upkeep;
pub mod uploads;
mod variables;

use bulkhead_protocol::{BuildId, TemplateId, TenantId, node::BUILT_PREFIX};
use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::{FromRow, PgConnection};
use time::OffsetDateTime;
use utoipa::ToSchema;

pub(crate) use self::{
    builder::BUILDERS,
    names::Reference,
    resolve::resolve,
    spread::spread,
    upkeep::{check_unused, reseal, sweep},
};
pub use self::{
    builds::{Build, BuildFailure, BuildStatus, build},
    logs::{LogLine, Logs},
    names::DEFAULT_TAG,
    recipe::{Credentials, NewBuild, Step},
    tags::Tag,
    uploads::Upload,
};
use crate::{
    Actor, App, Code, Error, Result, Scope,
    audit::{self, Chain, Entry},
    db::Tx,
    manage::{fleet, quarantine},
    nodes,
    paging::{Page, PageQuery},
    tenants,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum TemplateKind {
    /// The tenant's.
    Own,
    /// The operator built it for every tenant.
    System,
    /// Built in, or imported from a pack.
    Node,
}

#[derive(Debug, Clone, Serialize, ToSchema)]
pub struct Template {
    /// A node's template has its name for an id.
    pub id: String,
    pub name: String,
    pub kind: TemplateKind,
    pub tags: Vec<Tag>,
    /// This and the counts are its owner's to see.
    pub last_build: Option<LastBuild>,
    pub builds: i64,
    /// How often a sandbox or a build has asked for it.
    pub uses: i64,
    #[serde(with = "time::serde::rfc3339::option")]
    pub used_at: Option<OffsetDateTime>,
    #[serde(with = "time::serde::rfc3339::option")]
    pub created_at: Option<OffsetDateTime>,
    /// In an operator's list: the names of the nodes that offer it, under its default tag.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nodes: Option<Vec<String>>,
    /// In an operator's list: how many sandboxes have it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sandboxes: Option<i64>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
pub struct LastBuild {
    pub id: BuildId,
    pub status: BuildStatus,
}

#[derive(Debug, Clone, FromRow)]
struct Row {
    id: TemplateId,
    tenant_id: TenantId,
    system: bool,
    name: String,
}

#[derive(FromRow)]
struct Described {
    #[sqlx(flatten)]
    row: Row,
    #[sqlx(json)]
    tags: Vec<Tag>,
    #[sqlx(json(nullable))]
    last_build: Option<LastBuild>,
    builds: i64,
    uses: i64,
    used_at: Option<OffsetDateTime>,
    created_at: OffsetDateTime,
}

/// The owner's by name. The last page goes on with the others that it can use.
pub async fn list(
    app: &App,
    actor: &Actor,
    owner: Chain,
    page: &PageQuery,
) -> Result<Page<Template>> {
    may_see(actor, owner)?;
    let (limit, after) = (page.limit()?, page.cursor::<String>()?);
    let own = describe(app, owner, None, after, Some(limit + 1)).await?;
    let mut page = Page::new(own, limit, |last| last.name.clone());
    if page.next.is_none() {
        page.items.extend(shared(app, owner).await?);
    }
    if owner == Chain::Operator {
        page.items.sort_by(|a, b| a.name.cmp(&b.name));
        let offers = fleet::templates(app, actor).await?;
        for template in &mut page.items {
            let offer = offers.iter().find(|offer| offer.name == template.name);
            template.nodes = Some(offer.map(|it| it.nodes.clone()).unwrap_or_default());
            template.sandboxes = Some(offer.map_or(0, |it| it.sandboxes));
        }
    }
    Ok(page)
}

/// `template` is a name or an id.
pub async fn get(app: &App, actor: &Actor, owner: Chain, template: &str) -> Result<Template> {
    may_see(actor, owner)?;
    let template = template.to_ascii_lowercase();
    let own = describe(app, owner, Some(&template), None, Some(1)).await?;
    if let Some(own) = own.into_iter().next() {
        return Ok(own);
    }
    let mut shared = shared(app, owner).await?.into_iter();
    (shared.find(|it| it.id == template || it.name == template)).ok_or_else(not_found)
}

/// Its builds stop. Sandboxes that came from it stay whole.
pub async fn delete(app: &App, actor: &Actor, owner: Chain, template: &str) -> Result<()> {
    let (mut tx, row) = lock(app, actor, owner, template).await?;
    let delete = sqlx::query("DELETE FROM templates WHERE id = $1").bind(row.id);
    delete.execute(&mut *tx).await?;
    let entry = Entry::new("template.delete", row.id).detail(json!({ "name": row.name }));
    audit::record(app, &mut tx, owner, actor, entry).await?;
    Ok(tx.commit().await?)
}

fn not_found() -> Error {
    Error::not_found("template")
}

fn may_see(actor: &Actor, owner: Chain) -> Result<()> {
    match actor {
        Actor::App(caller) if owner == caller.tenant.into() => caller.require(Scope::Read),
        _ => owner.may_see(actor),
    }
}

/// What a template holds runs in other sandboxes, so changing one counts as running commands.
async fn may_change(app: &App, actor: &Actor, owner: Chain) -> Result<()> {
    match actor {
        Actor::App(caller) if owner == caller.tenant.into() => {
            caller.require(Scope::Lifecycle)?;
            caller.require(Scope::Exec)?;
            let mut tx = app.db.tenant(caller.tenant).await?;
            quarantine::check(&mut tx, caller.tenant, caller.app, None).await
        }
        _ => owner.may_change(actor),
    }
}

/// The tenant in which the owner builds. `named` is a name or an id.
async fn workplace(app: &App, owner: Chain, named: Option<&str>) -> Result<TenantId> {
    let detail = match (owner, named) {
        (Chain::Tenant(tenant), None) => return Ok(tenant),
        (Chain::Operator, Some(named)) => {
            let all = tenants::list(&mut *app.db.lookup().await?).await?;
            let found = (all.iter()).find(|it| it.id.as_str() == named || it.name == named);
            match found {
                Some(tenant) => return Ok(tenant.id),
                None => "there is no such `tenant`",
            }
        }
        (Chain::Tenant(_), Some(_)) => "only an operator names a `tenant`",
        (Chain::Operator, None) => "name the `tenant` in which a system-wide template is built",
    };
    Err(Error::invalid(detail).in_field("tenant"))
}

/// One of the owner's. The right is for the caller of this to check.
async fn find(db: &mut PgConnection, owner: Chain, template: &str) -> Result<Row> {
    let found = sqlx::query_as(
        "SELECT * FROM templates WHERE system = $1 AND $2 IN (id, name) ORDER BY id = $2 DESC LIMIT 1",
    );
    let found = (found.bind(owner == Chain::Operator)).bind(template.to_ascii_lowercase());
    found.fetch_optional(db).await?.ok_or_else(not_found)
}

/// Makes other changes to the template wait for the transaction.
async fn lock(app: &App, actor: &Actor, owner: Chain, template: &str) -> Result<(Tx, Row)> {
    may_change(app, actor, owner).await?;
    let mut tx = owner.begin(app).await?;
    match find(&mut tx, owner, template).await {
        Ok(row) => row.lock(&mut tx).await.map(|()| (tx, row)),
        Err(error) if error.code == Code::NotFound => {
            // Requests that each held one connection and awaited a second could use up the pool.
            drop(tx);
            let shared = shared(app, owner).await?;
            let detail = "this template is shared by all tenants, and cannot be changed here";
            match (shared.iter()).any(|it| it.id == template || it.name == template) {
                true => Err(Error::new(Code::Forbidden, detail)),
                false => Err(error),
            }
        }
        Err(error) => Err(error),
    }
}

impl Row {
    async fn lock(&self, db: &mut PgConnection) -> Result<()> {
        let row = sqlx::query("SELECT FROM templates WHERE id = $1 FOR NO KEY UPDATE");
        let row = row.bind(self.id).fetch_optional(db).await?;
        row.map(drop).ok_or_else(not_found)
    }

    fn owner(&self) -> Chain {
        match self.system {
            true => Chain::Operator,
            false => self.tenant_id.into(),
        }
    }
}

async fn describe(
    app: &App,
    owner: Chain,
    only: Option<&str>,
    after: Option<String>,
    limit: Option<u32>,
) -> Result<Vec<Template>> {
    let query = sqlx::query_as(
        "SELECT *,
             (SELECT coalesce(jsonb_agg(jsonb_build_object(
                  'tag', tag, 'build', b.id, 'vcpus', vcpus, 'memory_mib', memory_mib, 'disk_mib', disk_mib,
                  'created_at', to_char(g.created_at AT TIME ZONE 'UTC', 'YYYY-MM-DD\"T\"HH24:MI:SS.US\"Z\"'))
                  ORDER BY tag), '[]')
              FROM template_tags g JOIN builds b ON b.id = build_id
              WHERE (g.tenant_id, g.template_id) = (t.tenant_id, t.id)) AS tags,
             (SELECT jsonb_build_object('id', id, 'status', status) FROM builds WHERE template_id = t.id
              ORDER BY created_at DESC LIMIT 1) AS last_build,
             (SELECT count(*) FROM builds WHERE template_id = t.id) AS builds
         FROM templates t
         WHERE system = $1 AND ($2::text IS NULL OR $2 IN (id, name)) AND name > coalesce($3, '')
         ORDER BY id = $2 DESC, name LIMIT $4",
    );
    let query = query.bind(owner == Chain::Operator).bind(only).bind(after);
    let mut tx = owner.begin(app).await?;
    let rows: Vec<Described> = query.bind(limit.map(i64::from)).fetch_all(&mut *tx).await?;
    let template = |it: Described| Template {
        id: it.row.id.to_string(),
        name: it.row.name,
        kind: match it.row.system {
            true => TemplateKind::System,
            false => TemplateKind::Own,
        },
        tags: it.tags,
        last_build: it.last_build,
        builds: it.builds,
        uses: it.uses,
        used_at: it.used_at,
        created_at: Some(it.created_at),
        nodes: None,
        sandboxes: None,
    };
    Ok(rows.into_iter().map(template).collect())
}

/// What the owner can use but not change.
async fn shared(app: &App, owner: Chain) -> Result<Vec<Template>> {
    let bare = |name: String| Template {
        id: name.clone(),
        name,
        kind: TemplateKind::Node,
        tags: Vec::new(),
        last_build: None,
        builds: 0,
        uses: 0,
        used_at: None,
        created_at: None,
        nodes: None,
        sandboxes: None,
    };
    let mut system = match owner {
        Chain::Tenant(_) => describe(app, Chain::Operator, None, None, None).await?,
        Chain::Operator => Vec::new(),
    };
    system.retain(|it| !it.tags.is_empty());
    // The counts would tell of other tenants.
    let system = system.into_iter().map(|it| Template {
        id: it.id,
        kind: it.kind,
        tags: it.tags,
        created_at: it.created_at,
        ..bare(it.name)
    });
    let of_nodes = names_on_nodes(app).await?.into_iter().map(bare);
    Ok(system.chain(of_nodes).collect())
}

/// The built-in and imported templates.
async fn names_on_nodes(app: &App) -> Result<Vec<String>> {
    let nodes = nodes::list(&mut *app.db.lookup().await?).await?;
    let reports = nodes.into_iter().filter_map(|node| node.report);
    let mut names = Vec::new();
    for mut report in reports {
        let versions = &report.versions.templates;
        let is_built =
            |name: &String| (versions.get(name)).is_some_and(|it| it.starts_with(BUILT_PREFIX));
        report.templates.retain(|name| !is_built(name));
        names.extend(report.templates);
    }
    names.sort();
    names.dedup();
    Ok(names)
}
