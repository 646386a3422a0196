//! Finding the snapshots that an app asked for, also after their sandbox has gone.

use bulkhead_protocol::SnapshotId;

use super::Snapshot;
use crate::{
    App, Caller, Result, Scope,
    paging::{Created, Page, PageQuery},
};

/// The caller's snapshot with this id, or else its newest with this name.
pub async fn resolve(app: &App, caller: &Caller, text: &str) -> Result<Option<SnapshotId>> {
    let found = sqlx::query_scalar(
        "SELECT id FROM snapshots WHERE app_id = $1 AND status = 'kept' AND kind = 'named'
             AND (id = $2 OR name = $2)
         ORDER BY id = $2 DESC, created_at DESC LIMIT 1",
    );
    let mut tx = app.db.tenant(caller.tenant).await?;
    let found = found.bind(caller.app).bind(text).fetch_optional(&mut *tx);
    Ok(found.await?)
}

/// Newest first.
pub async fn list(
    app: &App,
    caller: &Caller,
    sandbox: Option<&str>,
    name: Option<&str>,
    page: &PageQuery,
) -> Result<Page<Snapshot>> {
    caller.require(Scope::Read)?;
    let (limit, (time, id)) = (page.limit()?, Created::before(page)?);
    let snapshots = sqlx::query_as(
        "SELECT * FROM snapshots
         WHERE app_id = $1 AND status = 'kept' AND kind = 'named' AND (created_at, id) < ($4, $5)
             AND ($2::text IS NULL OR sandbox_id = $2) AND ($3::text IS NULL OR $3 IN (id, name))
         ORDER BY created_at DESC, id DESC LIMIT $6 + 1",
    )
    .bind(caller.app)
    .bind(sandbox)
    .bind(name)
    .bind(time)
    .bind(id)
    .bind(i64::from(limit))
    .fetch_all(&mut *app.db.tenant(caller.tenant).await?)
    .await?;
    Ok(Page::new(snapshots, limit, |last: &Snapshot| {
        Created::key(last.created_at, last.id)
    }))
}
