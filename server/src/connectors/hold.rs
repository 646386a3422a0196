//! Holding a call until a person decides.
//!
//! ```text
//!            ┌─ someone decides ───────────────────► approved or denied
//! waiting ───┼─ its time is up ────────────────────► expired
//!            └─ the guest hangs up, or the server ─► abandoned
//!               that holds it stops
//! ```
//!
//! The decision may be made on any server. The one that holds the call hears of it as it hears
//! of any event, and keeps no database connection meanwhile.

use std::time::Duration;

use bulkhead_protocol::{ApprovalId, SandboxId, gateway::Call};
use serde::Serialize;
use serde_json::json;
use sqlx::{FromRow, PgConnection};
use time::{OffsetDateTime, format_description::well_known::Rfc3339};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::sealed::{self, Kind};
use crate::{
    Actor, App, Error, Result,
    audit::{self, Entry},
    events::{self, EventType},
    keys, people,
    sandboxes::Sandbox,
};

pub const MAX_HOLDS_PER_SANDBOX: i64 = 8;
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A hold that its server has not looked at for this long is abandoned.
const AWAITED: Duration = Duration::from_secs(15);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Approved,
    Denied,
    Expired,
    Abandoned,
}

impl Outcome {
    pub fn decided(approved: bool) -> Self {
        if approved {
            Self::Approved
        } else {
            Self::Denied
        }
    }

    fn action(self) -> &'static str {
        match self {
            Self::Approved => "approval.approve",
            Self::Denied => "approval.deny",
            Self::Expired => "approval.expire",
            Self::Abandoned => "approval.abandon",
        }
    }
}

#[derive(Debug, FromRow)]
pub struct Held {
    id: ApprovalId,
    sandbox_id: SandboxId,
    connector: String,
    tool: String,
    approved: Option<bool>,
}

#[derive(Debug)]
pub struct Hold {
    pub sandbox: Sandbox,
    pub connector: String,
    pub tool: String,
    pub timeout_s: u32,
    pub call: Call,
}

impl Hold {
    /// `None` if the sandbox has too many. Dropping the future abandons the hold.
    pub async fn wait(self, app: &App) -> Result<Option<(ApprovalId, Outcome)>> {
        let (own, abandoned) = (app.clone(), app.shutdown.child_token());
        let _unless_dropped = abandoned.clone().drop_guard();
        let waiting = app
            .tasks
            .spawn(async move { self.run(&own, abandoned).await });
        waiting.await.map_err(Error::internal)?
    }

    async fn run(
        self,
        app: &App,
        abandoned: CancellationToken,
    ) -> Result<Option<(ApprovalId, Outcome)>> {
        let (id, app_id) = (ApprovalId::random(), self.sandbox.app_id);
        let mut bell = app.lifecycle.bell.listen(app_id);
        if !self.open(app, id).await? {
            return Ok(None);
        }
        let unless_decided = loop {
            let next = timeout(CHECK_INTERVAL, bell.rung());
            if abandoned.run_until_cancelled(next).await.is_none() {
                break Outcome::Abandoned;
            }
            if !is_waiting(app, id).await? {
                break Outcome::Expired;
            }
        };
        Ok(Some((id, close(app, id, unless_decided).await?)))
    }

    async fn open(self, app: &App, id: ApprovalId) -> Result<bool> {
        let (sandbox, tenant) = (&self.sandbox, self.sandbox.tenant_id);
        let key = keys::secrets(app, tenant).await?;
        let request = sealed::seal(&key, Kind::Request, id, &self.call)?;
        let mut tx = app.db.tenant(tenant).await?;
        let lock = "SELECT pg_advisory_xact_lock(hashtextextended('approvals/' || $1, 0))";
        sqlx::query(lock).bind(sandbox.id).execute(&mut *tx).await?;
        let expires_at: Option<OffsetDateTime> = sqlx::query_scalar(
            "INSERT INTO approvals
                 (id, tenant_id, sandbox_id, connector, tool, sealed_request, expires_at, awaited_until)
             SELECT $1, $2, $3, $4, $5, $6, now() + $7 * interval '1 s', now() + $8 * interval '1 s'
             WHERE (SELECT count(*) FROM approvals WHERE sandbox_id = $3) < $9
             RETURNING expires_at",
        )
        .bind(id)
        .bind(tenant)
        .bind(sandbox.id)
        .bind(&self.connector)
        .bind(&self.tool)
        .bind(request)
        .bind(f64::from(self.timeout_s))
        .bind(AWAITED.as_secs_f64())
        .bind(MAX_HOLDS_PER_SANDBOX)
        .fetch_optional(&mut *tx)
        .await?;
        let Some(expires_at) = expires_at else {
            return Ok(false);
        };
        let portal = people::portal_url(app, &mut tx, tenant).await?;
        let data = json!({
            "approval": id,
            "connector": self.connector,
            "tool": self.tool,
            "user": sandbox.access.person_id,
            "url": portal.map(|portal| format!("{portal}/approvals/{id}")),
            "expires_at": expires_at.format(&Rfc3339).map_err(Error::internal)?,
        });
        let event = EventType::ApprovalRequested;
        let entry = Entry::new(event.action(), sandbox.id).detail(data.clone());
        audit::record(app, &mut tx, tenant, &Actor::System, entry).await?;
        events::record(&mut tx, sandbox, event, data).await?;
        tx.commit().await?;
        Ok(true)
    }
}

async fn is_waiting(app: &App, id: ApprovalId) -> Result<bool> {
    let renew = sqlx::query(
        "UPDATE approvals SET awaited_until = now() + $2 * interval '1 s'
         WHERE id = $1 AND approved IS NULL AND expires_at > now()",
    );
    let renew = renew.bind(id).bind(AWAITED.as_secs_f64());
    let renewed = renew.execute(&mut *app.db.connection().await?).await?;
    Ok(renewed.rows_affected() > 0)
}

/// Whoever deletes the row has the outcome, so an approval is used once at most.
async fn close(app: &App, id: ApprovalId, unless_decided: Outcome) -> Result<Outcome> {
    let mut tx = app.db.system().await?;
    let held = sqlx::query_as(
        "DELETE FROM approvals WHERE id = $1 RETURNING id, sandbox_id, connector, tool, approved",
    );
    let Some(held): Option<Held> = held.bind(id).fetch_optional(&mut *tx).await? else {
        return Ok(Outcome::Abandoned);
    };
    if held.approved.is_none() {
        announce(app, &mut tx, &Actor::System, &held, unless_decided).await?;
    }
    tx.commit().await?;
    Ok(held.approved.map_or(unless_decided, Outcome::decided))
}

/// Tells the audit log and the app.
pub async fn announce(
    app: &App,
    db: &mut PgConnection,
    actor: &Actor,
    held: &Held,
    outcome: Outcome,
) -> Result<()> {
    let sandbox = sqlx::query_as("SELECT * FROM sandboxes WHERE id = $1").bind(held.sandbox_id);
    let sandbox: Sandbox = sandbox.fetch_one(&mut *db).await?;
    let data = json!({
        "approval": held.id,
        "connector": held.connector,
        "tool": held.tool,
        "user": sandbox.access.person_id,
        "outcome": outcome,
    });
    let entry = Entry::new(outcome.action(), sandbox.id).detail(data.clone());
    audit::record(app, db, sandbox.tenant_id, actor, entry).await?;
    events::record(db, &sandbox, EventType::ApprovalResolved, data).await
}

/// Closes the holds of servers that have died.
pub async fn sweep(app: &App) -> Result<()> {
    let lapsed = sqlx::query_scalar("SELECT id FROM approvals WHERE awaited_until <= now()");
    let lapsed = lapsed.fetch_all(&mut *app.db.chore().await?).await?;
    for id in lapsed {
        close(app, id, Outcome::Abandoned).await?;
    }
    Ok(())
}
