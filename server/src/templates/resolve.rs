//! What `template` means to a tenant: its own, or else a system-wide one, or else a node's.

use bulkhead_protocol::{SnapshotId, TenantId, node::Size};
use sqlx::FromRow;

use super::Reference;
use crate::{
    App, Code, Error, Result,
    sandboxes::{NewSandbox, Shape},
    snapshots::Snapshot,
};

/// What a sandbox gets that names no template. No app can change that for the others.
pub(super) const BASE: &str = "base";

#[derive(Debug)]
pub struct Resolved {
    /// The size is the template's own.
    pub shape: Shape,
    /// Without one, the name is for a node to know.
    pub snapshot: Option<Snapshot>,
    /// The disk has grown to its size, and cannot shrink.
    pub is_built: bool,
}

impl Resolved {
    /// The template at the size that `request` asks for.
    pub fn sized(&self, request: &NewSandbox) -> Result<Shape> {
        let shape = request.sized(&self.shape.template, self.shape.size())?;
        let least = self.shape.disk_mib;
        if self.is_built && shape.disk_mib < least {
            let detail = format!("`disk_mib` must be at least {least}, which the template has");
            return Err(Error::invalid(detail));
        }
        Ok(shape)
    }
}

#[derive(FromRow)]
struct Found {
    #[sqlx(flatten)]
    shape: Shape,
    system: bool,
    snapshot_id: SnapshotId,
}

/// A template that lacks the tag must not give way to another of its name.
async fn check_not_built(app: &App, tenant: Option<TenantId>, named: &Reference) -> Result<()> {
    let built = sqlx::query(
        "SELECT FROM templates t JOIN template_tags g ON (g.tenant_id, g.template_id) = (t.tenant_id, t.id)
         WHERE (t.tenant_id = $1 OR system) AND $2 IN (t.id, name) LIMIT 1",
    );
    let built = built.bind(tenant).bind(&named.name);
    if (built.fetch_optional(&mut *app.db.lookup().await?).await?).is_none() {
        return Ok(());
    }
    let detail = format!("that `template` has no tag {}", named.tag());
    Err(Error::new(Code::UnknownTemplate, detail))
}

pub async fn resolve(app: &App, tenant: Option<TenantId>, template: &str) -> Result<Resolved> {
    let of_node = |template: String| {
        let size = Size::default_for(&template);
        let shape = Shape {
            template,
            vcpus: size.vcpus,
            memory_mib: size.memory_mib,
            disk_mib: size.disk_mib,
        };
        Ok(Resolved {
            shape,
            snapshot: None,
            is_built: false,
        })
    };
    let Ok(mut reference) = Reference::parse(template) else {
        return of_node(template.to_owned());
    };
    if reference.name == BASE {
        return of_node(reference.to_string());
    }
    // A count that a crash loses is no reason for a create to wait for the disk.
    let found: Option<Found> = sqlx::query_as(
        "WITH found AS (
             SELECT t.id, name AS template, system, vcpus, memory_mib, disk_mib, snapshot_id, tag
             FROM templates t JOIN template_tags g ON (g.tenant_id, g.template_id) = (t.tenant_id, t.id)
                 JOIN builds b ON b.id = build_id
             WHERE (t.tenant_id = $1 OR system) AND $2 IN (t.id, name)
             ORDER BY t.id = $2 DESC, system, tag = $3 DESC LIMIT 1)
         UPDATE templates SET uses = uses + 1, used_at = now() FROM found
         WHERE templates.id = found.id AND tag = $3
         RETURNING found.*, set_config('synchronous_commit', 'off', true)",
    )
    .bind(tenant)
    .bind(&reference.name)
    .bind(reference.tag())
    .fetch_optional(&mut *app.db.connection().await?)
    .await?;
    let Some(mut found) = found else {
        check_not_built(app, tenant, &reference).await?;
        return of_node(reference.to_string());
    };
    reference.name = found.shape.template;
    found.shape.template = reference.to_string();
    let snapshot = match tenant.filter(|_| !found.system) {
        Some(tenant) => {
            let query = sqlx::query_as("SELECT * FROM snapshots WHERE id = $1");
            let mut tx = app.db.tenant(tenant).await?;
            let snapshot = query.bind(found.snapshot_id).fetch_optional(&mut *tx);
            Some(snapshot.await?.ok_or_else(super::not_found)?)
        }
        None => None,
    };
    Ok(Resolved {
        shape: found.shape,
        snapshot,
        is_built: true,
    })
}
