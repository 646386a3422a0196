//! Finding an app's sandboxes by what they are, for callers to whom one either runs or is set aside.

use sqlx::types::Json;
use time::OffsetDateTime;

use super::{Metadata, Sandbox, State};
use crate::{
    App, Caller, Result, Scope,
    paging::{Created, Page, PageQuery},
    volumes::access,
};

#[derive(Debug, Default)]
pub struct Search {
    /// Entries that it must all have.
    pub metadata: Metadata,
    pub set_aside: Option<bool>,
    pub template: Option<String>,
    pub since: Option<OffsetDateTime>,
    pub oldest_first: bool,
}

impl Sandbox {
    /// Whether its app has to resume it. [`search`] has the same rule in SQL.
    pub fn is_set_aside(&self, now: OffsetDateTime) -> bool {
        match self.term.term_s {
            _ if self.state == State::Failed => true,
            Some(_) => !self.term.is_current(now),
            None => self.state != State::Running,
        }
    }
}

pub async fn search(
    app: &App,
    caller: &Caller,
    search: Search,
    page: &PageQuery,
) -> Result<Page<Sandbox>> {
    macro_rules! ordered {
        ($after:literal, $order:literal) => {
            concat!(
                "SELECT * FROM sandboxes
                 WHERE app_id = $1 AND state <> 'creating' AND metadata @> $2 AND NOT metadata ? $3
                     AND (ends_at <= now() AND at_end = 'delete') IS NOT TRUE
                     AND ($4::boolean IS NULL OR $4 = (state = 'failed' OR CASE
                         WHEN term_s IS NULL THEN state <> 'running' ELSE (ends_at > now()) IS NOT TRUE END))
                     AND ($5::text IS NULL OR $5 IN (template, parent_snapshot))
                     AND ($6::timestamptz IS NULL OR created_at >= $6)
                     AND ($7::timestamptz IS NULL OR (created_at, id) ", $after, " ($7, $8))
                 ORDER BY created_at ", $order, ", id ", $order, " LIMIT $9 + 1"
            )
        };
    }
    caller.require(Scope::Read)?;
    let (limit, after) = (page.limit()?, Created::of(page)?);
    let (time, id) = after.unzip();
    let query = match search.oldest_first {
        true => ordered!(">", "ASC"),
        false => ordered!("<", "DESC"),
    };
    let sandboxes = sqlx::query_as(query)
        .bind(caller.app)
        .bind(Json(search.metadata))
        .bind(access::MARK)
        .bind(search.set_aside)
        .bind(search.template)
        .bind(search.since)
        .bind(time)
        .bind(id)
        .bind(i64::from(limit))
        .fetch_all(&mut *app.db.tenant(caller.tenant).await?)
        .await?;
    Ok(Page::new(sandboxes, limit, |last: &Sandbox| {
        Created::key(last.created_at, last.id)
    }))
}
