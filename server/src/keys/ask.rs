//! Asking a tenant's provider to unwrap its key, and recording what it said.

use std::time::Instant;

use bulkhead_kms::{Credential, KeyError, Provider, Secrets, Settings, SettingsError, TenantKey};
use bulkhead_protocol::TenantId;
use futures::future::BoxFuture;
use futures::future::join_all;
use serde_json::json;
use sqlx::Connection;
use time::OffsetDateTime;

use super::record::{KeyState, Record, Standing, Version};
use crate::{
    Actor, App, Result,
    audit::{self, Entry},
    manage::trust,
    network::outbound::{self, Reach},
};

/// An answer is of no use if the key changed while it was on its way.
const ATTEMPTS: usize = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// The watcher's. It alone is not audited.
    Watch,
    Start,
    Snapshot,
    Secrets,
    Rekey,
    Admin,
}

impl Purpose {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Watch => "watch",
            Self::Start => "start",
            Self::Snapshot => "snapshot",
            Self::Secrets => "secrets",
            Self::Rekey => "rekey",
            Self::Admin => "admin",
        }
    }
}

/// Every version of the key, oldest first, or why the provider does not give them all.
pub(super) type Answer = Result<Vec<TenantKey>, KeyError>;

/// On success the key is recorded as active, and its use is in the audit log.
pub(super) async fn ask(app: &App, tenant: TenantId, purpose: Purpose) -> Result<Vec<TenantKey>> {
    Ok(answer(app, tenant, purpose).await??)
}

/// As [`ask`], with the provider's failures apart from the server's.
pub(super) fn answer(
    app: &App,
    tenant: TenantId,
    purpose: Purpose,
) -> BoxFuture<'_, Result<Answer>> {
    Box::pin(async move {
        for _ in 0..ATTEMPTS {
            let asked = Instant::now();
            let record = Record::load(app, tenant).await?;
            if record.standing.halted {
                return Ok(Err(record.standing.refusal()));
            }
            let answer = unwrap_all(app, &record, purpose).await;
            if state_of(answer.as_ref().err()) == KeyState::Revoked {
                app.keys.forget_secrets(tenant);
            }
            let Some(standing) = store(app, &record, purpose, answer.as_ref().err()).await? else {
                continue;
            };
            return Ok(match answer {
                Ok(keys) => {
                    app.keys.remember(&record, Secrets::of(&keys), asked);
                    Ok(keys)
                }
                Err(_) if standing.state == KeyState::Revoked => Err(standing.refusal()),
                Err(error) => Err(error),
            });
        }
        Ok(Err(KeyError::Unavailable(
            "its answers keep changing".into(),
        )))
    })
}

pub(super) fn provider(
    app: &App,
    settings: &Settings,
    credential: Option<Credential>,
    bound: bool,
) -> Result<Provider, SettingsError> {
    let appliance = Some(app.appliance_key.provider());
    let guard = outbound::guard(app, if bound { Reach::Bound } else { Reach::Anywhere });
    trust::filled_in(app, settings).provider(credential, appliance, &app.keys.modules, guard)
}

/// The record's providers, in the order of its versions.
pub(super) fn providers(app: &App, record: &Record) -> Result<Vec<Provider>, KeyError> {
    let make = |version: &Version| {
        let unreadable = |_| KeyError::Unavailable("the stored credential is damaged".into());
        let credential = version
            .open_credential(app, record.tenant())
            .map_err(unreadable)?;
        let provider = provider(app, &version.provider, credential, version.bound);
        provider.map_err(|error| KeyError::Unavailable(error.to_string()))
    };
    app.keys
        .providers(record, || record.versions().map(make).collect())
}

async fn unwrap_all(app: &App, record: &Record, purpose: Purpose) -> Answer {
    let providers = providers(app, record)?;
    let mut calls = Vec::new();
    for (version, provider) in record.versions().zip(providers) {
        calls.push(async move {
            let started = Instant::now();
            let key = TenantKey::unwrap(
                &provider,
                record.tenant(),
                version.version,
                &version.wrapped,
            )
            .await;
            let (kind, found) = (version.provider.kind(), state_of(key.as_ref().err()));
            app.keys
                .metrics
                .count(kind, purpose, found, started.elapsed());
            key
        });
    }
    let mut keys = join_all(calls).await;
    // During a rekey, one provider's outage must not hide the other's refusal.
    keys.sort_by_key(|key| matches!(key, Err(KeyError::Unavailable(_))));
    keys.into_iter().collect()
}

/// Returns the key's standing afterwards, or `None` if the provider must be asked again.
async fn store(
    app: &App,
    asked: &Record,
    purpose: Purpose,
    failure: Option<&KeyError>,
) -> Result<Option<Standing>> {
    let tenant = asked.tenant();
    // Callers may hold a transaction. Whoever has this lock waits for no connection.
    let mut connection = app.db.lookup().await?;
    let mut tx = connection.begin().await?;
    let before = Standing::lock(&mut tx, tenant).await?;
    let after = before.after(asked.standing.now, failure);
    if before.revision != asked.standing.revision
        || (failure.is_none() && after.state != KeyState::Active)
    {
        return Ok(None);
    }
    after.store(&mut tx).await?;

    if after.state != before.state {
        let (from, to, reason) = (before.state.name(), after.state.name(), &after.reason);
        tracing::warn!(%tenant, from, to, reason, "a tenant's key has changed state");
        let entry = Entry::new("key.state", tenant)
            .detail(json!({ "from": from, "to": to, "reason": reason }));
        audit::record(app, &mut tx, tenant, &Actor::System, entry).await?;
        crate::network::changed(&mut tx, Some(tenant)).await?;
    }
    if failure.is_none() && purpose != Purpose::Watch {
        let detail = json!({ "purpose": purpose.name(), "version": asked.newest.version });
        let entry = Entry::new("key.use", tenant).detail(detail);
        audit::record(app, &mut tx, tenant, &Actor::System, entry).await?;
    }
    tx.commit().await?;
    Ok(Some(after))
}

fn state_of(failure: Option<&KeyError>) -> KeyState {
    match failure {
        None => KeyState::Active,
        Some(KeyError::Revoked(_) | KeyError::LoginRefused(_)) => KeyState::Revoked,
        Some(KeyError::Unavailable(_)) => KeyState::Unreachable,
    }
}

impl Standing {
    /// The state machine. Answers count in the order in which they were asked for.
    fn after(&self, asked_at: OffsetDateTime, failure: Option<&KeyError>) -> Self {
        let halts = matches!(failure, Some(KeyError::LoginRefused(_)));
        // A check that seems to lie in the future was made before the clock was set back.
        let overtaken = asked_at < self.checked_at && self.checked_at <= self.now;
        if self.halted || (overtaken && !halts) {
            return self.clone();
        }
        let checked = Self {
            checked_at: asked_at,
            ..self.clone()
        };
        match (self.state, state_of(failure)) {
            (KeyState::Revoked, KeyState::Unreachable) => checked,
            (_, state) => Self {
                state,
                reason: failure.map(|error| error.reason().to_owned()),
                halted: halts,
                succeeded_at: failure.map_or(asked_at, |_| self.succeeded_at),
                ..checked
            },
        }
    }

    fn refusal(&self) -> KeyError {
        KeyError::Revoked(self.reason.clone().unwrap_or_default())
    }
}

#[cfg(test)]
pub(super) mod tests {
    use std::time::Duration;

    use KeyState::{Active, Revoked, Unreachable};

    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    /// Last checked, with success, just now.
    pub fn standing(state: KeyState) -> Standing {
        let now = OffsetDateTime::UNIX_EPOCH;
        Standing {
            tenant_id: TenantId::random(),
            state,
            reason: None,
            halted: false,
            revision: 1,
            grace_s: 600,
            checked_at: now,
            succeeded_at: now,
            now,
        }
    }

    fn minutes_later(standing: &Standing, minutes: u32, failure: Option<KeyError>) -> Standing {
        let now = standing.now + MINUTE * minutes;
        Standing {
            now,
            ..standing.clone()
        }
        .after(now, failure.as_ref())
    }

    #[test]
    fn an_outage_uses_up_the_grace_period_and_a_refusal_ends_it() {
        let outage = || Some(KeyError::Unavailable("sealed".into()));
        let mut key = standing(Active);
        for (minutes, failure, state, minutes_left) in [
            (4, outage(), Unreachable, 6),
            (7, outage(), Unreachable, 0),
            (1, None, Active, 10),
            (1, Some(KeyError::Revoked("no".into())), Revoked, 0),
            (1, outage(), Revoked, 0),
            (1, None, Active, 10),
            (1, Some(KeyError::LoginRefused("PIN".into())), Revoked, 0),
            (1, None, Revoked, 0),
        ] {
            key = minutes_later(&key, minutes, failure);
            assert_eq!((key.state, key.remaining()), (state, MINUTE * minutes_left));
        }
    }

    #[test]
    fn a_slow_success_does_not_undo_a_later_refusal() {
        let revoked = standing(Revoked);
        assert_eq!(revoked.after(revoked.now - MINUTE, None).state, Revoked);
    }

    #[test]
    fn setting_the_clock_back_does_not_hide_a_refusal() {
        let mut key = standing(Active);
        key.now -= MINUTE;
        let refusal = KeyError::Revoked("no".into());
        assert_eq!(key.after(key.now, Some(&refusal)).state, Revoked);
    }
}
