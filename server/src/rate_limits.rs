//! Requests a second. Each server counts those that it answers itself.

use std::{collections::HashMap, num::NonZeroU32, sync::Mutex};

use bulkhead_protocol::{ApiKeyId, TenantId};
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};

use crate::{Code, Error, Result, app::locked};

#[derive(Debug, Default)]
pub struct RateLimits(Mutex<HashMap<Limited, (NonZeroU32, DefaultDirectRateLimiter)>>);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Limited {
    Tenant(TenantId),
    Ports(TenantId),
    PublicPorts(TenantId),
    AdminKey(ApiKeyId),
}

impl RateLimits {
    pub(crate) fn check(&self, who: Limited, rate: NonZeroU32) -> Result<()> {
        let fresh = || (rate, RateLimiter::direct(Quota::per_second(rate)));
        let mut limits = locked(&self.0);
        let limit = limits.entry(who).or_insert_with(fresh);
        if limit.0 != rate {
            *limit = fresh();
        }
        limit.1.check().map_err(|_| {
            let limit = match who {
                Limited::Tenant(_) | Limited::Ports(_) | Limited::PublicPorts(_) => {
                    "the tenant's quota `requests_per_s`"
                }
                Limited::AdminKey(_) => "an admin key's limit of requests a second",
            };
            Error::new(Code::RateLimited, format!("{limit} is {rate}; slow down"))
        })
    }
}
