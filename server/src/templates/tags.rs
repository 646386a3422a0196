//! Tags, each of which names one build of its template. A build that has none left is let go.

use bulkhead_protocol::BuildId;
use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::PgConnection;
use time::OffsetDateTime;
use utoipa::ToSchema;

use super::{Row, Template, names};
use crate::{
    Actor, App, Code, Error, Result,
    audit::{self, Chain, Entry},
};

const MAX_TAGS: usize = 1000;

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[schema(as = TemplateTag)]
pub struct Tag {
    pub tag: String,
    pub build: BuildId,
    /// The size that its sandboxes have, unless they ask for another.
    pub vcpus: u32,
    pub memory_mib: u32,
    pub disk_mib: u32,
    #[serde(with = "time::serde::rfc3339")]
    pub created_at: OffsetDateTime,
}

/// Points `tags` at the build that has the tag `from`.
pub async fn assign(
    app: &App,
    actor: &Actor,
    owner: Chain,
    template: &str,
    from: &str,
    tags: &[String],
) -> Result<Template> {
    let (mut tx, row) = super::lock(app, actor, owner, template).await?;
    let (from, tags) = (names::tag(from)?, checked(tags)?);
    let query = "SELECT build_id FROM template_tags WHERE template_id = $1 AND tag = $2";
    let build = sqlx::query_scalar(query).bind(row.id).bind(from);
    let build = build.fetch_optional(&mut *tx).await?;
    let build = build.ok_or_else(|| Error::not_found("tag"))?;
    point(app, &mut tx, actor, &row, build, &tags).await?;
    tx.commit().await?;
    let described = super::describe(app, owner, Some(row.id.as_str()), None, Some(1)).await?;
    described.into_iter().next().ok_or_else(super::not_found)
}

/// Fails only if the template has none of them.
pub async fn remove(
    app: &App,
    actor: &Actor,
    owner: Chain,
    template: &str,
    tags: &[String],
) -> Result<()> {
    let (mut tx, row) = super::lock(app, actor, owner, template).await?;
    let query = "DELETE FROM template_tags WHERE template_id = $1 AND tag = ANY($2) RETURNING tag";
    let removed = sqlx::query_scalar(query).bind(row.id).bind(checked(tags)?);
    let removed: Vec<String> = removed.fetch_all(&mut *tx).await?;
    if removed.is_empty() {
        return Err(Error::not_found("tag"));
    }
    let detail = json!({ "name": row.name, "tags": removed });
    let entry = Entry::new("template.untag", row.id).detail(detail);
    audit::record(app, &mut tx, owner, actor, entry).await?;
    Ok(tx.commit().await?)
}

/// Sorted, and each once.
pub(super) fn checked(tags: &[String]) -> Result<Vec<String>> {
    if tags.is_empty() || tags.len() > MAX_TAGS {
        return Err(Error::invalid(format!("give 1 to {MAX_TAGS} tags")).in_field("tags"));
    }
    let tags: Result<Vec<_>> = tags.iter().map(|tag| names::tag(tag)).collect();
    let mut tags = tags?;
    tags.sort();
    tags.dedup();
    Ok(tags)
}

/// The template must be locked.
pub(super) async fn point(
    app: &App,
    db: &mut PgConnection,
    actor: &Actor,
    template: &Row,
    build: BuildId,
    tags: &[String],
) -> Result<()> {
    sqlx::query(
        "INSERT INTO template_tags (tenant_id, template_id, build_id, tag) SELECT $1, $2, $3, unnest($4::text[])
         ON CONFLICT (tenant_id, template_id, tag) DO UPDATE SET build_id = $3, created_at = clock_timestamp()",
    )
    .bind(template.tenant_id)
    .bind(template.id)
    .bind(build)
    .bind(tags)
    .execute(&mut *db)
    .await?;
    let count = sqlx::query_scalar("SELECT count(*) FROM template_tags WHERE template_id = $1");
    let count: i64 = count.bind(template.id).fetch_one(&mut *db).await?;
    if count.unsigned_abs() > MAX_TAGS as u64 {
        let detail = format!("a template can have {MAX_TAGS} tags; remove some");
        return Err(Error::new(Code::QuotaExceeded, detail));
    }
    let detail = json!({ "name": template.name, "build": build, "tags": tags });
    let entry = Entry::new("template.tag", template.id).detail(detail);
    audit::record(app, db, template.owner(), actor, entry).await
}
