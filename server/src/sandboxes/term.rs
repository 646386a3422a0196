//! A term: a sandbox runs until a set time, in use or not, and its app can move that time.
//!
//! ```text
//! current ─ its time is up ─► lapsed ─► deleted, or set aside ─ resume ─► current
//!    └─ the app sets it aside ──────────────────────────┘ └─ kept for long enough ─► deleted
//! ```
//!
//! A sandbox that is suspended for another reason, such as a shutdown, keeps its term and wakes at
//! the next call. One that is set aside wakes only if it has `wake_on_access`.

use bulkhead_protocol::SandboxId;
use futures::FutureExt;
use serde::Serialize;
use serde_json::{Value, json};
use time::{Duration, OffsetDateTime};

use super::{Cause, Claim, Operation, Sandbox, State, spec::TIMEOUT_S, start::restart, within};
use crate::{App, Caller, Error, Result, audit, snapshots};

const MAX_KEEP_ASIDE_S: i64 = 100 * 366 * 24 * 60 * 60;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, sqlx::Type)]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
pub enum AtEnd {
    #[default]
    Delete,
    SetAside,
    /// Without its memory.
    SetAsideDisk,
}

#[derive(Debug, Clone, Copy, Default, sqlx::FromRow)]
pub struct Term {
    /// The first term, which begins once the sandbox runs. `None` for a sandbox without any.
    pub term_s: Option<i32>,
    pub at_end: AtEnd,
    pub ends_at: Option<OffsetDateTime>,
    pub aside_since: Option<OffsetDateTime>,
    /// How long it may be set aside before it is deleted.
    pub keep_aside_s: Option<i64>,
}

impl Term {
    pub fn new(seconds: u32, at_end: AtEnd, keep_aside_s: Option<i64>) -> Result<Self> {
        Ok(Self {
            term_s: Some(checked(seconds)?),
            at_end,
            keep_aside_s: check_keep_aside(keep_aside_s)?,
            ..Self::default()
        })
    }

    pub fn is_current(&self, now: OffsetDateTime) -> bool {
        self.ends_at.is_some_and(|end| end > now)
    }

    /// Its time is up, and no server has seen to it yet.
    pub fn has_lapsed(&self, now: OffsetDateTime) -> bool {
        self.ends_at.is_some_and(|end| end <= now)
    }

    pub fn is_as_good_as_deleted(&self, now: OffsetDateTime) -> bool {
        self.has_lapsed(now) && self.at_end == AtEnd::Delete
    }

    pub fn kept_until(&self) -> Option<OffsetDateTime> {
        Some(self.aside_since? + Duration::seconds(self.keep_aside_s?))
    }
}

pub(super) fn checked(seconds: u32) -> Result<i32> {
    within("timeout", seconds, TIMEOUT_S).map(u32::cast_signed)
}

fn check_keep_aside(seconds: Option<i64>) -> Result<Option<i64>> {
    if seconds.is_some_and(|seconds| !(1..=MAX_KEEP_ASIDE_S).contains(&seconds)) {
        let detail = format!("a paused sandbox can be kept for 1 to {MAX_KEEP_ASIDE_S} s");
        return Err(Error::invalid(detail));
    }
    Ok(seconds)
}

/// Has the term end in `seconds`, which may be sooner than before.
pub async fn set(app: &App, caller: &Caller, id: SandboxId, seconds: u32) -> Result<()> {
    let seconds = checked(seconds)?;
    under_term(app, caller, id, move |claim| {
        async move {
            if claim.sandbox.term.aside_since.is_some() {
                return Err(claim.sandbox.cannot("set the time-out of"));
            }
            claim.end_in(seconds).await
        }
        .boxed()
    })
    .await
}

/// Makes the sandbox run for at least `seconds`. Without `memory`, one that has no VM boots its disk.
pub async fn resume(
    app: &App,
    caller: &Caller,
    id: SandboxId,
    seconds: u32,
    memory: bool,
) -> Result<Sandbox> {
    let seconds = checked(seconds)?;
    under_term(app, caller, id, move |claim| {
        async move {
            let before = claim.sandbox.term;
            if !memory && !claim.sandbox.state.has_vm() {
                claim.boot_from_disk().await?;
            }
            claim.resume().await?;
            let wanted = OffsetDateTime::now_utc() + Duration::seconds(seconds.into());
            if before.term_s.is_some() && !before.is_current(wanted) {
                claim.end_in(seconds).await?;
            }
            Ok(claim.sandbox.clone())
        }
        .boxed()
    })
    .await
}

/// Suspends the sandbox and stops its term. False if it was set aside already.
pub async fn set_aside(app: &App, caller: &Caller, id: SandboxId, memory: bool) -> Result<bool> {
    under_term(app, caller, id, move |claim| {
        async move {
            let was_aside = claim.sandbox.term.aside_since.is_some();
            if !was_aside {
                claim.set_aside(None, memory).await?;
            }
            Ok(!was_aside)
        }
        .boxed()
    })
    .await
}

pub async fn keep_aside_for(
    app: &App,
    caller: &Caller,
    id: SandboxId,
    seconds: Option<i64>,
) -> Result<()> {
    let keep_aside_s = check_keep_aside(seconds)?;
    under_term(app, caller, id, move |claim| {
        let term = Term {
            keep_aside_s,
            ..claim.sandbox.term
        };
        let change = json!({ "keep_aside_s": keep_aside_s });
        claim.save_term(term, Some(change)).boxed()
    })
    .await
}

/// A term that has lapsed ends first, so that no call depends on how soon a server got to it.
async fn under_term<T: Send + 'static>(
    app: &App,
    caller: &Caller,
    id: SandboxId,
    work: impl super::Work<T>,
) -> Result<T> {
    Operation::Term
        .request(app, caller, id, move |claim| {
            async move {
                let (term, now) = (claim.sandbox.term, OffsetDateTime::now_utc());
                if term.is_as_good_as_deleted(now) {
                    return Err(super::not_found());
                }
                if term.has_lapsed(now) {
                    claim.end_term().await?;
                }
                work(claim).await
            }
            .boxed()
        })
        .await
}

impl Claim {
    pub(super) async fn end_term(&mut self) -> Result<()> {
        let reason = Some("its time-out was up".to_owned());
        match self.sandbox.term.at_end {
            AtEnd::Delete => self.delete(reason).await,
            at_end => self.set_aside(reason, at_end == AtEnd::SetAside).await,
        }
    }

    async fn set_aside(&mut self, reason: Option<String>, memory: bool) -> Result<()> {
        if self.sandbox.state != State::Failed {
            self.suspend_with(reason, memory).await?;
        }
        let term = Term {
            ends_at: None,
            aside_since: Some(OffsetDateTime::now_utc()),
            ..self.sandbox.term
        };
        self.save_term(term, None).await
    }

    async fn boot_from_disk(&mut self) -> Result<()> {
        let mut base = snapshots::base_of(&self.app, &self.sandbox).await?;
        base.iter_mut().for_each(|base| base.has_memory = false);
        let mounts = self.sandbox.mounts.clone();
        restart(self, base.as_ref(), mounts, Cause::Resume).await
    }

    async fn end_in(&mut self, seconds: i32) -> Result<()> {
        let term = Term {
            term_s: self.sandbox.term.term_s.or(Some(seconds)),
            ends_at: Some(OffsetDateTime::now_utc() + Duration::seconds(seconds.into())),
            aside_since: None,
            ..self.sandbox.term
        };
        self.save_term(term, Some(json!({ "ends_in_s": seconds })))
            .await
    }

    async fn save_term(&mut self, term: Term, audited: Option<Value>) -> Result<()> {
        let tenant = self.sandbox.tenant_id;
        let mut tx = self.app.db.tenant(tenant).await?;
        self.reload(&mut tx).await?.ok_or_else(super::not_found)?;
        sqlx::query(
            "UPDATE sandboxes SET term_s = $2, ends_at = $3, aside_since = $4, keep_aside_s = $5
             WHERE id = $1",
        )
        .bind(self.sandbox.id)
        .bind(term.term_s)
        .bind(term.ends_at)
        .bind(term.aside_since)
        .bind(term.keep_aside_s)
        .execute(&mut *tx)
        .await?;
        if let Some(change) = audited {
            let entry = audit::Entry::new("sandbox.change", self.sandbox.id).detail(change);
            audit::record(&self.app, &mut tx, tenant, &self.actor, entry).await?;
        }
        tx.commit().await?;
        self.sandbox.term = term;
        Ok(())
    }
}
