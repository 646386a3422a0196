//! Finding entries, and walking a chain from its start.

use std::sync::Arc;

use bulkhead_kms::Secrets;
use serde::{Deserialize, Serialize};
use sqlx::{FromRow, Postgres, QueryBuilder};
use time::{OffsetDateTime, serde::rfc3339};
use utoipa::IntoParams;

use super::{
    AuditEntry, Chain,
    chain::{Fault, Head, Sealed, Verifier},
    retention,
    seal::seal,
    secret,
};
use crate::{
    App, Error, Result,
    db::Tx,
    keys,
    paging::{Page, PageQuery},
};

const BATCH: i64 = 500;

/// An entry must match all that are given.
#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Filter {
    /// At or after this time.
    #[serde(default, with = "rfc3339::option")]
    pub from: Option<OffsetDateTime>,
    /// Before this time.
    #[serde(default, with = "rfc3339::option")]
    pub to: Option<OffsetDateTime>,
    /// Any part of the actor, such as the id of an app or a key.
    pub actor: Option<String>,
    /// How the action starts, such as `sandbox.`. Commas separate alternatives.
    pub action: Option<String>,
    /// The id of what it was done to.
    pub object: Option<String>,
    /// Goes into the query as it is, so that an index of that action alone can serve.
    #[serde(skip)]
    pub exact_action: Option<&'static str>,
}

impl Filter {
    pub(super) fn check(&self) -> Result<()> {
        match self.from.zip(self.to) {
            Some((from, to)) if to < from => {
                Err(Error::invalid("`to` cannot be before `from`").in_field("to"))
            }
            _ => Ok(()),
        }
    }

    /// Appends a condition on `audit_entries`.
    fn push_to(&self, query: &mut QueryBuilder<Postgres>) {
        query.push("true");
        if let Some(from) = self.from {
            query.push(" AND at >= ").push_bind(from);
        }
        if let Some(to) = self.to {
            query.push(" AND at < ").push_bind(to);
        }
        if let Some(actor) = given(&self.actor) {
            query.push(" AND strpos(lower(actor), lower(");
            query.push_bind(actor).push(")) > 0");
        }
        if let Some(actions) = given(&self.action) {
            let starts = actions.split(',').map(str::trim).filter(|s| !s.is_empty());
            query.push(" AND action ^@ ANY(");
            query.push_bind(Vec::from_iter(starts)).push(")");
        }
        if let Some(action) = self.exact_action {
            query.push(format_args!(" AND action = '{action}'"));
        }
        if let Some(object) = given(&self.object) {
            query.push(" AND object = ").push_bind(object);
        }
    }
}

fn given(text: &Option<String>) -> Option<&str> {
    text.as_deref().map(str::trim).filter(|t| !t.is_empty())
}

/// The chain's actors that contain `text`. It hops through the index from each actor to the next,
/// so its cost does not grow with their entries.
async fn actors_with(tx: &mut Tx, chain: Chain, text: &str) -> Result<Vec<String>> {
    let actors = sqlx::query_scalar(
        "WITH RECURSIVE known (actor) AS (
             SELECT ''
             UNION ALL
             SELECT (SELECT e.actor FROM audit_entries e
                     WHERE tenant_id = $1 AND seq IS NOT NULL AND e.actor > known.actor ORDER BY 1 LIMIT 1)
             FROM known WHERE actor IS NOT NULL)
         SELECT actor FROM known WHERE strpos(lower(actor), lower($2)) > 0",
    );
    let actors = actors.bind(chain.to_string()).bind(text);
    Ok(actors.persistent(false).fetch_all(&mut **tx).await?)
}

impl Chain {
    /// A transaction that sees no other tenant's chain.
    pub(crate) async fn begin(self, app: &App) -> Result<Tx> {
        match self {
            Self::Operator => app.db.system().await,
            Self::Tenant(tenant) => app.db.tenant(tenant).await,
        }
    }

    /// What opens its entries' encrypted parts, unless the tenant's key is revoked or unreachable.
    pub(super) async fn key(self, app: &App) -> Option<Arc<Secrets>> {
        match self {
            Self::Operator => None,
            Self::Tenant(tenant) => keys::secrets(app, tenant).await.ok(),
        }
    }
}

impl Sealed {
    pub(super) fn open(self, key: Option<&Secrets>) -> AuditEntry {
        let content = self.content;
        let secret = (content.secret.as_ref()).and_then(|stored| secret::open(key?, stored));
        AuditEntry {
            seq: self.head.seq,
            at: content.at,
            actor: content.actor,
            action: content.action,
            object: content.object,
            request_id: content.request_id,
            detail: serde_json::from_str(&content.detail).unwrap_or(content.detail.into()),
            locked: content.secret.is_some() && secret.is_none(),
            secret,
        }
    }
}

/// Newest first.
pub(crate) async fn search(
    app: &App,
    chain: Chain,
    filter: &Filter,
    page: &PageQuery,
) -> Result<Page<AuditEntry>> {
    filter.check()?;
    let (limit, before) = (page.limit()?, page.cursor()?.unwrap_or(i64::MAX));
    seal(app).await?;
    let mut query = QueryBuilder::new("SELECT * FROM audit_entries WHERE ");
    filter.push_to(&mut query);
    let mut tx = chain.begin(app).await?;
    if let Some(text) = given(&filter.actor) {
        let actors = actors_with(&mut tx, chain, text).await?;
        query.push(" AND actor = ANY(").push_bind(actors).push(")");
    }
    query.push(" AND tenant_id = ").push_bind(chain.to_string());
    query.push(" AND seq < ").push_bind(before);
    query.push(" ORDER BY seq DESC LIMIT ");
    query.push_bind(i64::from(limit) + 1);
    // Which index serves depends on the values.
    let query = query.build_query_as().persistent(false);
    let entries: Vec<Sealed> = query.fetch_all(&mut *tx).await?;
    drop(tx);
    // Asking for the key is itself audited, and slow while its provider is away.
    let key = match entries.iter().any(|entry| entry.content.secret.is_some()) {
        true => chain.key(app).await,
        false => None,
    };
    let page = Page::new(entries, limit, |entry| entry.head.seq);
    Ok(page.map(|entry| entry.open(key.as_deref())))
}

/// Reads a chain oldest first and checks it on the way. Between batches it holds no connection.
#[derive(Debug)]
pub(super) struct Walk {
    chain: Chain,
    filter: Filter,
    anchor: Head,
    end: Head,
    reached: Head,
}

#[derive(Debug, FromRow)]
pub(super) struct Step {
    #[sqlx(flatten)]
    pub entry: Sealed,
    pub matches: bool,
    #[sqlx(skip)]
    pub faults: Vec<Fault>,
}

impl Walk {
    pub async fn start(app: &App, chain: Chain, filter: Filter) -> Result<Self> {
        seal(app).await?;
        let name = chain.to_string();
        let anchor = app.audit.heads.lock().await.of(&name);
        // Another server may have sealed more.
        let end = super::anchors::furthest(&mut *app.db.lookup().await?, &name, &anchor).await?;
        Ok(Self {
            chain,
            filter,
            anchor,
            end,
            reached: Head::default(),
        })
    }

    /// Empty once it has come to where the chain ended at the start.
    pub async fn next_batch(&mut self, app: &App) -> Result<Vec<Step>> {
        let (chain, mut connection) = (self.chain.to_string(), app.db.connection().await?);
        let (mut tx, checkpoint) = retention::still_view(app, &mut connection, &chain).await?;
        if checkpoint.seq > self.reached.seq {
            self.reached = checkpoint;
        }
        let mut query = QueryBuilder::new("SELECT *, ");
        self.filter.push_to(&mut query);
        query.push(" AS matches FROM audit_entries WHERE tenant_id = ");
        query.push_bind(&chain);
        query.push(" AND seq > ").push_bind(self.reached.seq);
        query.push(" AND seq <= ").push_bind(self.end.seq);
        query.push(" ORDER BY seq LIMIT ").push_bind(BATCH);
        let mut steps: Vec<Step> = query.build_query_as().fetch_all(&mut *tx).await?;

        let mut verifier = self.verifier(app);
        for step in &mut steps {
            step.faults = verifier.check(&step.entry);
            self.reached = step.entry.head.clone();
        }
        Ok(steps)
    }

    /// The number of the last entry that it covers.
    pub fn end(&self) -> i64 {
        self.end.seq
    }

    pub fn finish(&self, app: &App) -> Option<Fault> {
        self.verifier(app).finish()
    }

    fn verifier<'a>(&self, app: &'a App) -> Verifier<'a> {
        let anchors = vec![self.anchor.clone(), self.end.clone()];
        Verifier::new(&app.audit.key, anchors).after(self.reached.clone())
    }
}
