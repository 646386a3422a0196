//! What a build's row starts with, and the limits on making one.

use bulkhead_protocol::{BuildId, TemplateId, TenantId};
use serde_json::json;
use sqlx::PgConnection;

use super::{DEFAULT_TAG, NewBuild, Reference, Row, builds::Record, resolve::BASE, tags};
use crate::{
    Actor, App, Code, Error, Result,
    audit::{self, Chain, Entry},
    sandboxes::{NewSandbox, within},
    tenants,
};

const MAX_TEMPLATES: i64 = 10_000;
/// Of one tenant, waiting or building. Its quotas limit how many can run.
const MAX_OPEN: i64 = 200;
/// Of one template, beside those that have a tag.
const MAX_REMEMBERED: i64 = 100;
const MAX_SPARE_MIB: u32 = 512 * 1024;

pub(super) struct Order {
    name: String,
    tags: Vec<String>,
    size: NewSandbox,
    spare_mib: u32,
}

impl Order {
    pub async fn of(app: &App, owner: Chain, new: &NewBuild, spare_mib: u32) -> Result<Self> {
        let Reference { name, tag } = Reference::parse(&new.name)?;
        // A route has this name.
        let is_taken = name == "uploads"
            || match owner {
                Chain::Tenant(_) => name == BASE,
                Chain::Operator => {
                    name == BASE || super::names_on_nodes(app).await?.contains(&name)
                }
            };
        if is_taken {
            let detail = format!("{name} is built in, imported or reserved; choose another name");
            return Err(Error::new(Code::Conflict, detail).in_field("name"));
        }
        let mut tags: Vec<_> = new.tags.iter().cloned().chain(tag).collect();
        if tags.is_empty() {
            tags.push(DEFAULT_TAG.into());
        }
        let size = NewSandbox {
            vcpus: new.vcpus,
            memory_mib: new.memory_mib,
            disk_mib: new.disk_mib,
            ..NewSandbox::default()
        };
        size.shape(None)?;
        Ok(Self {
            name,
            tags: tags::checked(&tags)?,
            size,
            spare_mib: within("minFreeDiskMb", spare_mib, 0..=MAX_SPARE_MIB)?,
        })
    }

    pub async fn insert(
        self,
        app: &App,
        actor: &Actor,
        owner: Chain,
        tenant: TenantId,
    ) -> Result<(Row, Record)> {
        let mut tx = owner.begin(app).await?;
        tenants::lock(&mut tx, tenant).await?;
        let template = self.template(app, &mut tx, actor, owner, tenant).await?;
        let record = sqlx::query_as(
            "WITH forgotten AS (
                 DELETE FROM builds WHERE id IN (
                     SELECT id FROM builds b WHERE template_id = $3 AND status IN ('ready', 'failed')
                         AND NOT EXISTS (SELECT FROM template_tags WHERE build_id = b.id)
                     ORDER BY created_at DESC OFFSET $9))
             INSERT INTO builds (id, tenant_id, template_id, status, tags, vcpus, memory_mib, disk_mib, spare_mib)
             VALUES ($1, $2, $3, 'waiting', $4, $5, $6, $7, $8) RETURNING *",
        )
        .bind(BuildId::random())
        .bind(tenant)
        .bind(template.id)
        .bind(self.tags)
        .bind(self.size.vcpus.map(i64::from))
        .bind(self.size.memory_mib.map(i64::from))
        .bind(self.size.disk_mib.map(i64::from))
        .bind(i64::from(self.spare_mib))
        .bind(MAX_REMEMBERED - 1)
        .fetch_one(&mut *tx)
        .await?;
        let counts = sqlx::query_as(
            "SELECT (SELECT count(*) FROM templates WHERE tenant_id = $1),
                    (SELECT count(*) FROM builds WHERE tenant_id = $1 AND status IN ('waiting', 'building'))",
        );
        let (templates, open): (i64, i64) = counts.bind(tenant).fetch_one(&mut *tx).await?;
        if templates > MAX_TEMPLATES || open > MAX_OPEN {
            let detail = format!(
                "a tenant can have {MAX_TEMPLATES} templates, and {MAX_OPEN} builds that are not over"
            );
            return Err(Error::new(Code::QuotaExceeded, detail));
        }
        tx.commit().await?;
        Ok((template, record))
    }

    async fn template(
        &self,
        app: &App,
        db: &mut PgConnection,
        actor: &Actor,
        owner: Chain,
        tenant: TenantId,
    ) -> Result<Row> {
        let created = sqlx::query_scalar(
            "INSERT INTO templates (id, tenant_id, system, name) VALUES ($1, $2, $3, $4)
             ON CONFLICT DO NOTHING RETURNING id",
        );
        let created = created.bind(TemplateId::random()).bind(tenant);
        let created = created.bind(owner == Chain::Operator).bind(&self.name);
        if let Some::<TemplateId>(id) = created.fetch_optional(&mut *db).await? {
            let entry = Entry::new("template.create", id).detail(json!({ "name": self.name }));
            audit::record(app, db, owner, actor, entry).await?;
        }
        let template = super::find(db, owner, &self.name).await?;
        template.lock(db).await?;
        let detail = if template.name != self.name {
            "this name is another template's id; choose another"
        } else if template.tenant_id != tenant {
            "this template is built in another tenant; name that one, or delete the template first"
        } else {
            return Ok(template);
        };
        Err(Error::new(Code::Conflict, detail))
    }
}
