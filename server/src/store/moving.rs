//! Moving a running site's store into a bucket.
//!
//! ```text
//! hold the store ─► label the bucket ─► copy ─► keep writers waiting ─► copy the rest ─► commit
//! ```
//!
//! Until the commit the site uses the old store alone, so the move can end anywhere and be made
//! again. The old store's objects are never changed.

use std::time::Duration;

use bulkhead_protocol::{StoreId, TenantId, node::RELAYING_VERSION};
use bulkhead_store::{Label, Mirror, Progress, Settings, Store};
use serde_json::json;
use sqlx::{Connection, PgConnection};
use tokio::time::timeout;

use super::{SiteStore, location, with_cause};
use crate::{
    Actor, App, Code, Error, Result,
    app::locked,
    audit::{self, Chain, Entry},
    backup::hold,
    nodes,
    snapshots::collection,
};

/// Writers wait once a round of copying has found less than this to do...
const LAST_ROUND_BYTES: u64 = 64 << 20;
/// ...or after this many, on a site that writes as fast as it can be copied.
const MAX_ROUNDS: usize = 5;
/// For the snapshots in progress to finish, while new ones wait.
const WRITERS_PATIENCE: Duration = Duration::from_secs(120);

/// What a bucket is to a site.
#[derive(Debug, PartialEq, Eq)]
enum Target {
    Unused,
    /// An earlier attempt at this move has labelled it.
    Begun(StoreId),
    /// The site is there already, so only the way to it changes.
    Current,
    Taken,
}

impl Target {
    fn of(label: Option<Label>, has_tenants: bool, current: StoreId) -> Self {
        match label {
            Some(label) if label.id == current => Self::Current,
            Some(label) if label.from == Some(current) => Self::Begun(label.id),
            None if !has_tenants => Self::Unused,
            _ => Self::Taken,
        }
    }
}

pub(crate) async fn move_to(app: &App, actor: &Actor, settings: &Settings) -> Result<Progress> {
    let target = Store::bucket(settings).map_err(|error| Error::invalid(error.to_string()))?;
    let mut held = hold::take(app).await?;
    location::follow(app).await?;
    let source = app.store.location()?;
    let has_tenants = target.has_tenants().await.map_err(failed)?;
    let label = target.label().await.map_err(failed)?;
    let id = match Target::of(label, has_tenants, source.id) {
        Target::Taken => {
            return Err(conflict(
                "the bucket holds another store; name an empty bucket, or another --prefix",
            ));
        }
        Target::Current => {
            target.rehearse().await.map_err(failed)?;
            commit(app, actor, &mut held, "store.change", source.id, settings).await?;
            return Ok(Progress::default());
        }
        Target::Begun(id) => check_site(app).await.map(|()| id)?,
        Target::Unused => {
            check_site(app).await?;
            let label = Label::new(Some(source.id));
            target.set_label(label).await.map_err(failed)?;
            label.id
        }
    };

    let shown = Shown(&app.store);
    let report = |progress| shown.report(progress);
    let mirror = Mirror::new(source.store, target.expecting(id)).await;
    let (mut mirror, mut verified_bytes) = (mirror.map_err(failed)?, 0);
    for _ in 0..MAX_ROUNDS {
        let round = mirror.catch_up(report).await.map_err(failed)?;
        if round.bytes < verified_bytes + LAST_ROUND_BYTES {
            break;
        }
        verified_bytes = round.bytes;
    }
    tracing::debug!(step = "store.copied");

    let alone = timeout(WRITERS_PATIENCE, app.store.writers.write()).await;
    let _alone = alone.map_err(|_| conflict("a snapshot is taking long to save; try again"))?;
    let moved = mirror.catch_up(report).await.map_err(failed)?;
    check_site(app).await?;
    commit(app, actor, &mut held, "store.move", id, settings).await?;
    Ok(moved)
}

/// On the connection that holds the store, so that it takes effect only if the hold has lasted.
async fn commit(
    app: &App,
    actor: &Actor,
    held: &mut PgConnection,
    action: &'static str,
    id: StoreId,
    settings: &Settings,
) -> Result<()> {
    let mut tx = held.begin().await?;
    location::save(app, &mut tx, id, settings).await?;
    let entry = Entry::new(action, id).detail(json!(settings.address));
    audit::record(app, &mut tx, Chain::Operator, actor, entry).await?;
    tx.commit().await?;
    tracing::debug!(step = "store.committed");
    location::follow(app).await
}

/// Nothing may change the store but what this server can keep waiting.
async fn check_site(app: &App) -> Result<()> {
    let mut db = app.db.connection().await?;
    let (is_rekeying, other_servers, collecting): (bool, i64, Vec<TenantId>) = sqlx::query_as(
        "SELECT EXISTS (SELECT FROM rekeys), other_servers($1),
                ARRAY(SELECT tenant_id FROM store_usage WHERE is_present(collector))",
    )
    .bind(app.lifecycle.presence)
    .fetch_one(&mut *db)
    .await?;
    if is_rekeying {
        return Err(conflict("a tenant is being rekeyed; wait for that to end"));
    }
    if other_servers > 0 {
        return Err(conflict("stop the site's other servers for the move"));
    }
    let is_old = |node: &nodes::Node| {
        !node.lost && (node.report.as_ref()).is_some_and(|it| it.version < RELAYING_VERSION)
    };
    if let Some(node) = nodes::list(&mut db).await?.into_iter().find(is_old) {
        let name = node.name;
        return Err(conflict(format!("first upgrade the node {name}")));
    }
    drop(db);
    for tenant in collecting {
        if !collection::outwait(app, tenant).await? {
            return Err(conflict("the store is being collected; try again"));
        }
    }
    Ok(())
}

fn conflict(detail: impl Into<String>) -> Error {
    Error::new(Code::Conflict, detail.into())
}

fn failed(error: bulkhead_store::Error) -> Error {
    let detail = format!("{}; the site's store is as it was", with_cause(&error));
    Error::new(Code::StoreUnavailable, detail)
}

/// Shows a move's progress in the store's status until the move ends, however it does.
struct Shown<'a>(&'a SiteStore);

impl Shown<'_> {
    fn report(&self, progress: Progress) {
        *locked(&self.0.progress) = Some(progress);
    }
}

impl Drop for Shown<'_> {
    fn drop(&mut self) {
        *locked(&self.0.progress) = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_site_moves_only_into_a_bucket_that_is_empty_or_its_own() {
        let earlier = Label::new(None);
        let current = Label::new(Some(earlier.id));
        let (begun, abandoned) = (Label::new(Some(current.id)), Label::new(Some(earlier.id)));
        for (label, has_tenants, expected) in [
            (None, false, Target::Unused),
            (None, true, Target::Taken),
            (Some(current), true, Target::Current),
            (Some(begun), true, Target::Begun(begun.id)),
            (Some(earlier), true, Target::Taken),
            (Some(abandoned), true, Target::Taken),
            (Some(Label::new(None)), false, Target::Taken),
        ] {
            assert_eq!(Target::of(label, has_tenants, current.id), expected);
        }
    }
}
