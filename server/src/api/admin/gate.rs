//! The gate before `/v1/admin`, and what its handlers learn from it.

use std::num::NonZeroU32;

use axum::{extract::FromRequestParts, http::request::Parts};
use bulkhead_protocol::TenantId;
use time::OffsetDateTime;

use crate::{
    Actor, App, Code, Error, Result, Right,
    api::auth,
    api_keys,
    manage::{Chain, admin_keys},
    rate_limits::Limited,
};

/// Apart from the tenant's quota, so that a runaway app cannot keep its admin from stopping it.
const REQUESTS_PER_S: NonZeroU32 = NonZeroU32::new(200).unwrap();

/// An admin key of a tenant.
#[derive(Debug)]
pub struct Admin(pub Actor, pub TenantId);

/// An operator's admin key.
#[derive(Debug)]
pub struct Operator(pub Actor);

/// Any admin key, and whose it is.
#[derive(Debug, Clone)]
pub struct Owner(pub Actor, pub Chain);

/// Sets `actor` as soon as the key is recognised, so that a refusal is audited under its owner.
pub(in crate::api) async fn admit(app: &App, secret: &str, actor: &mut Actor) -> Result<Owner> {
    let now = OffsetDateTime::now_utc();
    let Some(key) = admin_keys::identify(app, secret).await? else {
        let known = api_keys::identify(app, secret, now).await?;
        let (caller, lapse) = known.ok_or_else(auth::unknown_key)?;
        *actor = caller.actor();
        auth::check_lapse(lapse)?;
        let detail = "this call needs an admin key, and this key is an app's";
        return Err(Error::new(Code::MissingScope, detail));
    };
    *actor = Actor::AdminKey {
        id: key.id,
        tenant: key.tenant,
        role: key.role,
    };
    auth::check_lapse(key.lapse(now))?;
    (app.rate_limits).check(Limited::AdminKey(key.id), REQUESTS_PER_S)?;
    let owner = key.tenant.map_or(Chain::Operator, Chain::Tenant);
    Ok(Owner(actor.clone(), owner))
}

impl<S: Sync> FromRequestParts<S> for Owner {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let owner = parts.extensions.get().cloned();
        owner.ok_or_else(|| Error::internal("a route that needs an admin is outside the gate"))
    }
}

impl<S: Sync> FromRequestParts<S> for Operator {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let Owner(actor, _) = Owner::from_request_parts(parts, state).await?;
        actor.require(Right::Operate).map(|()| Self(actor))
    }
}

impl<S: Sync> FromRequestParts<S> for Admin {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        match Owner::from_request_parts(parts, state).await? {
            Owner(actor, Chain::Tenant(tenant)) => Ok(Self(actor, tenant)),
            Owner(_, Chain::Operator) => Err(Error::new(
                Code::Forbidden,
                "this call needs a tenant's admin key; an operator does not see into tenants",
            )),
        }
    }
}
