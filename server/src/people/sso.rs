//! Setting up a realm's identity provider.
//!
//! ```text
//! test ──► a draft, kept with the session ──► a test sign-in ──► its result ──► save
//! ```
//!
//! Saving a draft lets the person who tested it in as an admin, so the settings are known to work
//! for someone who can mend them. [`set`], for automation, has to do with fewer checks.

use bulkhead_protocol::SessionId;
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use sqlx::PgConnection;

pub use super::settings::{Settings, redirect_uri};
use super::{
    Person, lock,
    oidc::{Answer, Challenge, Provider},
    random_token,
    roster::{self, LockoutGuard},
    seal,
    settings::{Registration, Secret, text},
    sign_in::{self, Browser, Purpose},
    top_role, unseal,
};
use crate::{
    Actor, App, Code, Error, Result, Role,
    audit::{self, Chain, Entry},
    connectors::permits,
    db::Tx,
    manage::trust,
};

/// Settings that are being tried out.
#[derive(Debug)]
pub struct Draft {
    pub settings: Settings,
    /// Once the browser is back: what the provider said, or why it said nothing.
    pub result: Option<Result<TestResult, String>>,
}

#[derive(Debug)]
pub struct TestResult {
    /// For [`save`], so that what is saved is what was shown.
    pub id: String,
    pub name: String,
    pub claims: Map<String, Value>,
    pub groups: Vec<String>,
    pub has_too_many_groups: bool,
    /// The role that the groups give, and the group that gives it.
    pub mapped: Option<(Role, String)>,
    pub can_refresh: bool,
}

#[derive(Debug, Serialize, Deserialize)]
struct StoredDraft {
    id: String,
    registration: Registration,
    answer: Option<Result<Answer, String>>,
}

pub async fn get(app: &App, actor: &Actor, realm: Chain) -> Result<Option<Settings>> {
    realm.may_see(actor)?;
    let registration = Registration::find(app, realm).await?;
    Ok(registration.map(|found| found.settings))
}

/// Begins a test sign-in, and returns where to send the browser. No setting changes.
pub async fn test(
    app: &App,
    person: &Person,
    settings: Settings,
    client_secret: Option<SecretString>,
    browser: Browser<'_>,
) -> Result<String> {
    let (realm, session) = (person.realm(), person.session);
    let drafted = StoredDraft::load(app, person).await?;
    let saved = Registration::find(app, realm).await?;
    let earlier = drafted.map(|draft| draft.registration).into_iter();
    let registration = register(realm, settings, client_secret, earlier.chain(saved))?;
    StoredDraft::store(app, session, registration.clone(), None).await?;
    let entry = Entry::new("sso.test", realm).detail(summary(&registration.settings));
    audit::record_alone(app, realm, &Actor::Person(person.clone()), entry).await?;
    sign_in::begin(app, realm, registration, browser, Purpose::Test(session)).await
}

pub(super) async fn conclude_test(
    app: &App,
    session: SessionId,
    registration: Registration,
    answer: Result<Answer>,
) -> Result<()> {
    let answer = answer.map_err(|error| error.detail.into_owned());
    StoredDraft::store(app, session, registration, Some(answer)).await
}

pub async fn draft(app: &App, person: &Person) -> Result<Option<Draft>> {
    let Some(draft) = StoredDraft::load(app, person).await? else {
        return Ok(None);
    };
    let settings = draft.registration.settings;
    let describe = |answer: Answer| TestResult {
        id: draft.id,
        mapped: (settings.mapped(person.realm(), &answer.identity.groups))
            .map(|(role, group)| (role, group.to_owned())),
        can_refresh: answer.tokens.can_refresh(),
        name: answer.identity.name,
        groups: answer.identity.groups,
        has_too_many_groups: answer.identity.has_too_many_groups,
        claims: answer.claims,
    };
    let result = draft.answer.map(|answer| answer.map(describe));
    Ok(Some(Draft { settings, result }))
}

/// Saves the settings of a test that worked. If the tester's groups do not give them the role that
/// runs the realm, they are granted it.
pub async fn save(app: &App, person: &Person, test: &str) -> Result<()> {
    let (realm, actor) = (person.realm(), Actor::Person(person.clone()));
    let draft = StoredDraft::load(app, person).await?;
    let Some(StoredDraft {
        registration,
        answer: Some(Ok(answer)),
        ..
    }) = draft.filter(|draft| draft.id == test)
    else {
        let detail = "these settings have not passed a test sign-in; test them again";
        return Err(Error::new(Code::Conflict, detail));
    };
    let (settings, top) = (&registration.settings, top_role(realm));
    let role = settings.role(realm, &answer.identity.groups, None);
    let granted = (role != Some(top)).then_some(top);

    let mut tx = lock(app, realm).await?;
    let tester = roster::admit(app, &mut tx, realm, settings, &answer, granted).await?;
    if let Some(role) = granted {
        let detail = json!({ "role": role, "name": answer.identity.name });
        let entry = Entry::new("member.grant", tester).detail(detail);
        audit::record(app, &mut tx, realm, &actor, entry).await?;
    }
    let done = sqlx::query("UPDATE sessions SET sealed_draft = NULL WHERE id = $1");
    done.bind(person.session).execute(&mut *tx).await?;
    install(app, &mut tx, &actor, realm, &registration).await?;
    commit(tx).await
}

/// Saves settings without a test sign-in, if the provider answers and accepts the client.
pub async fn set(
    app: &App,
    actor: &Actor,
    realm: Chain,
    settings: Settings,
    client_secret: Option<SecretString>,
) -> Result<Settings> {
    realm.may_change(actor)?;
    let saved = Registration::find(app, realm).await?;
    let mut registration = register(realm, settings, client_secret, saved.clone())?;
    if let (Chain::Operator, Some(saved)) = (realm, saved)
        && !signs_in_alike(&saved.settings, &registration.settings)
    {
        let detail = "a mistake in this could lock every operator out, and only a test sign-in \
                      would show it; change it in the portal";
        return Err(Error::new(Code::Conflict, detail));
    }
    let provider = Provider::discover(app, realm, &registration).await?;
    let back = redirect_uri(&registration.settings.portal_url, realm);
    provider.check_client(&Challenge::new(back)).await?;
    registration.settings.issuer = provider.issuer().to_owned();

    let mut tx = lock(app, realm).await?;
    let guard = LockoutGuard::before(&mut tx, realm).await?;
    install(app, &mut tx, actor, realm, &registration).await?;
    guard.check(&mut tx).await?;
    commit(tx).await?;
    Ok(registration.settings)
}

/// Whether two settings differ only in what can be checked without a person.
fn signs_in_alike(old: &Settings, new: &Settings) -> bool {
    (&old.client_id, &old.portal_url) == (&new.client_id, &new.portal_url)
        && (&old.scopes, &old.groups_claim) == (&new.scopes, &new.groups_claim)
}

/// Everyone who signed in with the tenant's provider loses access. The operators' provider can
/// only be replaced.
pub async fn remove(app: &App, actor: &Actor, realm: Chain) -> Result<()> {
    realm.may_change(actor)?;
    let Chain::Tenant(tenant) = realm else {
        let detail = "without a provider no operator could sign in; replace it instead";
        return Err(Error::new(Code::Conflict, detail));
    };
    let mut tx = lock(app, realm).await?;
    let removed = sqlx::query(
        "WITH withdrawn AS (DELETE FROM invitations WHERE tenant_id = $1)
         DELETE FROM identity_providers WHERE tenant_id = $1 RETURNING tenant_id",
    );
    let removed = removed.bind(tenant).fetch_optional(&mut *tx).await?;
    removed.ok_or_else(|| Error::not_found("identity provider"))?;
    roster::settle(&mut tx, realm, None).await?;
    audit::record(app, &mut tx, realm, actor, Entry::new("sso.remove", realm)).await?;
    commit(tx).await
}

/// New settings may have cost someone their role, and their sandboxes a connector.
async fn commit(tx: Tx) -> Result<()> {
    tx.commit().await?;
    permits::outlast().await;
    Ok(())
}

/// Refuses to stop trusting `authority` (PEM) if the operators' provider depends on it.
pub(crate) async fn check_dispensable(app: &App, authority: &str) -> Result<()> {
    let registration = Registration::find(app, Chain::Operator).await?;
    let Some(registration) = registration.filter(|found| found.settings.ca.is_none()) else {
        return Ok(());
    };
    let rest = trust::bundle(app).await?.replacen(authority, "", 1);
    let Err(error) = Provider::discover_trusting(app, Chain::Operator, &rest, &registration).await
    else {
        return Ok(());
    };
    let cause = error.detail;
    let detail = format!("without this authority, operators might be locked out: {cause}");
    Err(Error::new(Code::Conflict, detail))
}

/// An earlier secret is kept only for the same client at the same issuer. Otherwise whoever may
/// change the settings could have it sent to a server of their own.
fn register(
    realm: Chain,
    settings: Settings,
    client_secret: Option<SecretString>,
    earlier: impl IntoIterator<Item = Registration>,
) -> Result<Registration> {
    let settings = settings.checked(realm)?;
    let kept = earlier.into_iter().find(|known| known.is_for(&settings));
    let client_secret = match (client_secret, kept) {
        (Some(given), _) => Secret(text("client_secret", given.expose_secret())?),
        (None, Some(kept)) => kept.client_secret,
        (None, None) => {
            let detail = "give the client secret; a new issuer or client ID needs it again";
            return Err(Error::invalid(detail).in_field("client_secret"));
        }
    };
    Ok(Registration {
        settings,
        client_secret,
    })
}

async fn install(
    app: &App,
    db: &mut PgConnection,
    actor: &Actor,
    realm: Chain,
    registration: &Registration,
) -> Result<()> {
    registration.store(app, db, realm).await?;
    roster::settle(db, realm, Some(&registration.settings)).await?;
    let entry = Entry::new("sso.set", realm).detail(summary(&registration.settings));
    audit::record(app, db, realm, actor, entry).await
}

/// For the audit log, where a certificate would be too long.
fn summary(settings: &Settings) -> Value {
    let mut summary = json!(settings);
    summary["ca"] = json!(settings.ca.is_some());
    summary
}

impl StoredDraft {
    fn context(session: SessionId) -> String {
        format!("sso-draft/1/{session}")
    }

    /// Only someone who may change the settings has a draft.
    async fn load(app: &App, person: &Person) -> Result<Option<Self>> {
        person.realm().may_change(&Actor::Person(person.clone()))?;
        let query = sqlx::query_scalar(
            "SELECT sealed_draft FROM sessions WHERE id = $1 AND sealed_draft IS NOT NULL",
        );
        let mut db = app.db.lookup().await?;
        let sealed = query.bind(person.session).fetch_optional(&mut *db).await?;
        let open = |sealed: Vec<u8>| unseal(app, &Self::context(person.session), &sealed);
        sealed.map(open).transpose()
    }

    async fn store(
        app: &App,
        session: SessionId,
        registration: Registration,
        answer: Option<Result<Answer, String>>,
    ) -> Result<()> {
        let draft = Self {
            id: random_token(),
            registration,
            answer,
        };
        sqlx::query("UPDATE sessions SET sealed_draft = $2 WHERE id = $1")
            .bind(session)
            .bind(seal(app, &Self::context(session), &draft)?)
            .execute(&mut *app.db.connection().await?)
            .await?;
        Ok(())
    }
}
