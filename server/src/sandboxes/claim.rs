//! The right to change one sandbox, which one operation has at a time across all servers.
//!
//! A claim is a mark in the sandbox's row, and lasts until it is dropped or its server dies.
//! Each claim has the next number, and every write under it checks that number: once another
//! server has taken over, and so before any newer generation exists, the old holder commits nothing.

use std::time::Duration;

use bulkhead_protocol::{NodeId, SandboxId, TenantId};
use serde_json::Value;
use sqlx::{PgConnection, types::Json};
use tokio::time::{Instant, sleep, timeout_at};

use super::{Displaced, Operation, Sandbox};
use crate::{
    Actor, App, Code, Error, Result, audit,
    db::Tx,
    events::{self, EventType},
    lifecycle::Turn,
    node_client::{NodeClient, Vm},
    scheduling::loss,
};

/// How long an operation waits for the ones before it.
const TURN_TIMEOUT: Duration = Duration::from_secs(300);
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const RELEASE_RETRY: Duration = Duration::from_secs(1);

/// A sandbox that someone has been found to have a right to.
#[derive(Debug, Clone, Copy, sqlx::FromRow)]
pub struct Target {
    pub tenant_id: TenantId,
    pub id: SandboxId,
}

#[derive(Debug)]
pub struct Claim {
    pub app: App,
    pub actor: Actor,
    pub operation: Operation,
    /// The row as this claim last read or wrote it.
    pub sandbox: Sandbox,
    /// The node or the database may hold something half done.
    pub unsettled: bool,
    /// A node that this claim has found to be given up.
    lost_node: Option<NodeId>,
    /// Orders this server's operations on the sandbox without polling.
    turn: Option<Turn>,
}

impl Claim {
    /// For a row that this server has marked as its own.
    pub(super) fn new(
        app: &App,
        actor: Actor,
        operation: Operation,
        sandbox: Sandbox,
        turn: Turn,
    ) -> Self {
        Self {
            app: app.clone(),
            actor,
            operation,
            unsettled: sandbox.unsettled,
            sandbox,
            lost_node: None,
            turn: Some(turn),
        }
    }

    pub async fn wait(
        app: &App,
        actor: Actor,
        operation: Operation,
        target: Target,
    ) -> Result<Self> {
        let deadline = Instant::now() + TURN_TIMEOUT;
        let turn = timeout_at(deadline, app.lifecycle.turns.wait(target.id)).await;
        let turn = turn.map_err(|_| busy())?;
        while Instant::now() < deadline {
            if let Some(sandbox) = mark(app, target).await? {
                return Ok(Self::new(app, actor, operation, sandbox, turn));
            }
            sleep(POLL_INTERVAL).await;
        }
        Err(busy())
    }

    pub async fn take_if_free(
        app: &App,
        operation: Operation,
        target: Target,
    ) -> Result<Option<Self>> {
        let Some(turn) = app.lifecycle.turns.take_if_free(target.id) else {
            return Ok(None);
        };
        let sandbox = mark(app, target).await?;
        Ok(sandbox.map(|sandbox| Self::new(app, Actor::System, operation, sandbox, turn)))
    }

    /// Marks a point at which tests stop a process.
    pub fn step(&self, name: &str) {
        let step = format!("{}.{name}", self.operation);
        tracing::debug!(step = step.as_str(), sandbox = %self.sandbox.id);
    }

    pub async fn node(&mut self) -> Result<NodeClient> {
        self.unsettled = true;
        NodeClient::of(&self.app, self.sandbox.node_id).await
    }

    /// The VM of the committed generation.
    pub async fn vm(&mut self) -> Result<Vm> {
        Ok(self
            .node()
            .await?
            .vm(self.sandbox.id, self.sandbox.generation))
    }

    /// Whether the sandbox's node is given up, so that there is nothing to ask of it. If so, no
    /// transaction of this claim's commits after that node has come back.
    pub async fn check_for_loss(&mut self) -> Result<bool> {
        let node = self.sandbox.node_id;
        let is_lost = loss::is_given_up(&mut *self.app.db.lookup().await?, node).await?;
        self.lost_node = is_lost.then_some(node);
        Ok(is_lost)
    }

    /// What [`Self::check_for_loss`] found, while the sandbox is still on that node.
    pub fn has_lost_node(&self) -> bool {
        self.lost_node == Some(self.sandbox.node_id)
    }

    /// For the row of a sandbox that is losing what its node had.
    pub fn displaced(&self) -> Option<Displaced> {
        let lost = self.has_lost_node().then_some(Displaced::NodeLost);
        lost.or(self.sandbox.displaced)
    }

    /// Opens a transaction, in which [`Self::save`] or [`Self::reload`] must check the claim.
    pub async fn begin(&mut self) -> Result<Tx> {
        self.unsettled = true;
        let mut tx = self.app.db.tenant(self.sandbox.tenant_id).await?;
        if self.has_lost_node() {
            loss::fence(&mut tx, self.sandbox.node_id).await?;
        }
        Ok(tx)
    }

    /// Reads the row again and locks it. It is gone if a deletion's commit got through.
    pub async fn reload(&self, db: &mut PgConnection) -> Result<Option<Sandbox>> {
        let row: Option<Sandbox> =
            sqlx::query_as("SELECT * FROM sandboxes WHERE id = $1 FOR UPDATE")
                .bind(self.sandbox.id)
                .fetch_optional(db)
                .await?;
        match row {
            Some(row) if row.claim != self.sandbox.claim => Err(taken_over()),
            row => Ok(row),
        }
    }

    /// Writes the columns that belong to the claim's holder.
    pub async fn save(&self, db: &mut PgConnection, next: &Sandbox) -> Result<()> {
        let saved = sqlx::query(
            "UPDATE sandboxes SET state = $3, reason = $4, node_id = $5, vmm = $6, generation = $7,
                 issued = $8, starting = $9, starting_from = $10, base = $11, boot = $12, mounts = $13,
                 last_start = $14, crashes = $15, saved_on_node = $16, software = $17, displaced = $18,
                 active_at = CASE WHEN state <> 'running' AND $3 = 'running' THEN now() ELSE active_at END,
                 rolled_at = CASE WHEN generation <> $7 THEN now() ELSE rolled_at END,
                 ends_at = CASE WHEN state <> 'running' AND $3 = 'running' AND ends_at IS NULL
                     THEN next_end(term_s, state = 'creating') ELSE ends_at END,
                 aside_since = CASE WHEN $3 <> 'running' THEN aside_since END
             WHERE id = $1 AND claim = $2",
        )
        .bind(self.sandbox.id)
        .bind(self.sandbox.claim)
        .bind(next.state)
        .bind(&next.reason)
        .bind(next.node_id)
        .bind(Json(next.vmm))
        .bind(next.generation)
        .bind(next.issued)
        .bind(next.starting)
        .bind(next.starting_from)
        .bind(next.base)
        .bind(next.boot)
        .bind(Json(&next.mounts))
        .bind(next.last_start.as_ref().map(Json))
        .bind(next.crashes)
        .bind(next.saved_on_node)
        .bind(Json(&next.software))
        .bind(next.displaced)
        .execute(db)
        .await?;
        match saved.rows_affected() {
            0 => Err(taken_over()),
            _ => Ok(()),
        }
    }

    /// Tells the app and the audit log. It comes last in a transaction, since the app's other
    /// events wait for the commit.
    pub async fn announce(&self, tx: &mut Tx, event: EventType, data: Value) -> Result<()> {
        let entry = audit::Entry::new(event.action(), self.sandbox.id).detail(data.clone());
        audit::record(&self.app, tx, self.sandbox.tenant_id, &self.actor, entry).await?;
        events::record(tx, &self.sandbox, event, data).await
    }

    pub async fn commit(&mut self, tx: Tx, next: Sandbox) -> Result<()> {
        tx.commit().await?;
        self.sandbox = next;
        Ok(())
    }

    /// A change to the row alone.
    pub async fn transition(&mut self, next: Sandbox, event: EventType, data: Value) -> Result<()> {
        let mut tx = self.begin().await?;
        self.save(&mut tx, &next).await?;
        self.announce(&mut tx, event, data).await?;
        self.commit(tx, next).await?;
        self.step("committed");
        Ok(())
    }
}

impl Drop for Claim {
    /// Releases in the background, which keeps a commit out of the caller's wait.
    fn drop(&mut self) {
        let (app, mut turn) = (self.app.clone(), self.turn.take());
        let (id, number, unsettled) = (self.sandbox.id, self.sandbox.claim, self.unsettled);
        self.app.tasks.spawn(async move {
            loop {
                let released = sqlx::query(
                    "UPDATE sandboxes SET claimed_by = NULL, unsettled = $3 WHERE id = $1 AND claim = $2",
                );
                let released = released.bind(id).bind(number).bind(unsettled);
                if released.execute(app.db.pool()).await.is_ok() || app.shutdown.is_cancelled() {
                    return;
                }
                drop(turn.take());
                sleep(RELEASE_RETRY).await;
            }
        });
    }
}

/// Nothing while another live server has the claim. The caller has this server's turn, so a mark
/// of this server's is one that it failed to release.
async fn mark(app: &App, target: Target) -> Result<Option<Sandbox>> {
    let mut tx = app.db.tenant(target.tenant_id).await?;
    let marked = sqlx::query_as(
        "UPDATE sandboxes SET claimed_by = $2, claim = claim + 1,
             unsettled = unsettled OR claimed_by IS NOT NULL
         WHERE id = $1 AND (claimed_by = $2 OR NOT is_present(claimed_by))
         RETURNING *",
    )
    .bind(target.id)
    .bind(app.lifecycle.presence)
    .fetch_optional(&mut *tx)
    .await?;
    if marked.is_none() {
        let exists = sqlx::query("SELECT FROM sandboxes WHERE id = $1").bind(target.id);
        exists
            .fetch_optional(&mut *tx)
            .await?
            .ok_or_else(super::not_found)?;
    }
    tx.commit().await?;
    Ok(marked)
}

fn busy() -> Error {
    Error::new(
        Code::SandboxBusy,
        "another operation on the sandbox is still in progress; try again later",
    )
}

fn taken_over() -> Error {
    Error::new(
        Code::SandboxBusy,
        "the operation was interrupted, and another has taken over the sandbox; try again",
    )
}
