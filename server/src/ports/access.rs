//! Who may reach a port. A refusal never tells whether someone else's sandbox exists.

use std::time::Duration;

use axum::http::{HeaderMap, Method};
use bulkhead_protocol::TenantId;
use secrecy::{ExposeSecret, SecretString};
use sqlx::FromRow;
use time::OffsetDateTime;

use super::{Address, address::Naming, links};
use crate::{
    Actor, App, Code, Error, Result, Scope,
    api::auth,
    api_keys,
    rate_limits::Limited,
    sandboxes::{
        self, Guest, Sandbox,
        tokens::{self, Purpose},
    },
    tenants::{Quotas, Settings},
};

pub(super) const TRAFFIC_TOKEN: &str = "bulkhead-traffic-token";
/// These headers are the appliance's, whatever is in them.
pub(super) const TOKENS: [(&str, Purpose); 3] = [
    (TRAFFIC_TOKEN, Purpose::Traffic),
    ("e2b-traffic-access-token", Purpose::Traffic),
    ("x-access-token", Purpose::Agent),
];
/// These are the workload's, unless they hold one of the appliance's keys.
pub(super) const KEYS: [&str; 2] = ["authorization", "x-api-key"];
const RECHECK_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Debug, Clone)]
pub(super) enum Credential {
    Token(Purpose, SecretString),
    Key(SecretString),
    Cookie(SecretString),
    None,
}

#[derive(Debug, FromRow)]
struct Owned {
    #[sqlx(flatten)]
    sandbox: Sandbox,
    #[sqlx(json)]
    tenant_quotas: Quotas,
    #[sqlx(json)]
    tenant_settings: Settings,
}

/// Leave to reach a port.
#[derive(Debug, Clone)]
pub(super) struct Pass {
    pub address: Address,
    pub tenant: TenantId,
    pub actor: Actor,
    credential: Credential,
    quotas: Quotas,
    sandbox: Sandbox,
}

impl Credential {
    pub fn of(method: &Method, headers: &HeaderMap, naming: &Naming) -> Self {
        let text = |name| headers.get(name)?.to_str().ok();
        let token = |(name, purpose)| Some(Self::Token(purpose, text(name)?.into()));
        let key = |name| {
            let key = text(name)?.split(' ').next_back()?;
            api_keys::is_one(key).then(|| Self::Key(key.into()))
        };
        (TOKENS.into_iter().find_map(token))
            .or_else(|| KEYS.into_iter().find_map(key))
            .or_else(|| links::cookie(method, headers, naming).map(Self::Cookie))
            .unwrap_or(Self::None)
    }
}

/// Sets `actor` as soon as it is known, so that a refusal is audited under it.
pub(super) async fn admit(
    app: &App,
    address: Address,
    credential: Credential,
    actor: &mut Actor,
) -> Result<Pass> {
    let pass = decide(app, address, credential, actor).await?;
    // Strangers at a public port must not use up the app's own requests.
    let who = match pass.is_strangers() {
        true => Limited::PublicPorts(pass.tenant),
        false => Limited::Ports(pass.tenant),
    };
    app.rate_limits.check(who, pass.quotas.requests_per_s)?;
    Ok(pass)
}

async fn decide(
    app: &App,
    address: Address,
    credential: Credential,
    actor: &mut Actor,
) -> Result<Pass> {
    let found: Option<Owned> = sqlx::query_as(
        "SELECT s.*, t.quotas AS tenant_quotas, t.settings AS tenant_settings
         FROM sandboxes s JOIN tenants t ON t.id = s.tenant_id WHERE s.id = $1",
    )
    .bind(address.sandbox)
    .fetch_optional(&mut *app.db.lookup().await?)
    .await?;
    let is_public = found.as_ref().is_some_and(|found| {
        let policy = found.tenant_settings.public_ports;
        found.sandbox.ports.is_public(address.port, policy)
    });
    let authorised = async {
        let caller = identify(app, address, &credential).await?;
        *actor = caller.actor();
        caller.require(Scope::Exec)?;
        let own = found.as_ref().filter(|f| f.sandbox.app_id == caller.app);
        own.map(drop).ok_or_else(sandboxes::not_found)
    };
    match authorised.await {
        Err(_) if is_public => *actor = Actor::Anonymous,
        outcome => outcome?,
    }
    let found = found.ok_or_else(sandboxes::not_found)?;
    found.sandbox.check_not_quarantined()?;
    Ok(Pass {
        address,
        tenant: found.sandbox.tenant_id,
        actor: actor.clone(),
        credential,
        quotas: found.tenant_quotas,
        sandbox: found.sandbox,
    })
}

async fn identify(app: &App, address: Address, credential: &Credential) -> Result<crate::Caller> {
    let id = address.sandbox;
    match credential {
        Credential::Token(purpose, token) => {
            tokens::identify(app, id, *purpose, token.expose_secret()).await
        }
        Credential::Cookie(cookie) => {
            let token = links::token_in(app, address, cookie, OffsetDateTime::now_utc())?;
            tokens::identify(app, id, Purpose::Traffic, &token).await
        }
        Credential::Key(key) => {
            let found = api_keys::identify(app, key.expose_secret(), OffsetDateTime::now_utc());
            let (caller, lapse) = found.await?.ok_or_else(auth::unknown_key)?;
            auth::check_lapse(lapse).map(|()| caller)
        }
        Credential::None => Err(Error::new(
            Code::Unauthenticated,
            "this port is not public, or its sandbox was not found; send the sandbox's traffic \
             token as `E2B-Traffic-Access-Token`, or open a new link",
        )),
    }
}

impl Pass {
    pub async fn guest(&self, app: &App) -> Result<Guest> {
        sandboxes::connect_as(app, self.actor.clone(), self.sandbox.clone()).await
    }

    pub fn exposure(&self) -> &super::Exposure {
        &self.sandbox.ports
    }

    fn is_strangers(&self) -> bool {
        matches!(self.actor, Actor::Anonymous)
    }

    /// Ends once a new request with the same credential would be refused, or the server stops.
    pub async fn withdrawn(&self, app: &App) {
        let refused = async {
            loop {
                tokio::time::sleep(RECHECK_INTERVAL).await;
                let mut actor = Actor::Anonymous;
                let again = decide(app, self.address, self.credential.clone(), &mut actor);
                match again.await {
                    Err(error) if error.code.status().is_client_error() => return,
                    // Its owner may have been let further than the public is.
                    Ok(pass) if pass.is_strangers() && !self.is_strangers() => return,
                    _ => {}
                }
            }
        };
        app.shutdown.run_until_cancelled(refused).await;
    }
}
