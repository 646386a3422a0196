//! What this server counts: open connections, and whose use of a port it has audited lately.

use std::{
    collections::HashMap,
    hash::Hash,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use bulkhead_protocol::{SandboxId, TenantId};
use serde_json::json;

use super::Address;
use crate::{
    Actor, App, Code, Error, Result,
    app::locked,
    audit::{self, Chain, Entry},
};

const MAX_PER_SANDBOX: usize = 512;
const MAX_PER_TENANT: usize = 4096;
const AUDIT_INTERVAL: Duration = Duration::from_secs(600);

#[derive(Debug, Default)]
pub(super) struct Ledger {
    of_sandboxes: Counts<(SandboxId, bool)>,
    of_tenants: Counts<(TenantId, bool)>,
    audited: Mutex<HashMap<(Address, String, &'static str), Instant>>,
}

/// Each open connection holds a clone of its entries.
#[derive(Debug)]
struct Counts<K>(Mutex<HashMap<K, Arc<()>>>);

impl<K> Default for Counts<K> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

/// One connection's place within the limits.
pub(super) type Slot = [Arc<()>; 2];

impl<K: Eq + Hash> Counts<K> {
    fn take(&self, key: K, most: usize) -> Option<Arc<()>> {
        let mut all = locked(&self.0);
        if all.len() == all.capacity() {
            all.retain(|_, held| Arc::strong_count(held) > 1);
        }
        let held = all.entry(key).or_default();
        (Arc::strong_count(held) <= most).then(|| held.clone())
    }
}

impl Ledger {
    /// Strangers are counted apart, so that they cannot lock the owner out.
    pub fn slot(&self, tenant: TenantId, sandbox: SandboxId, is_stranger: bool) -> Result<Slot> {
        let full = |whose, most| {
            let detail = format!("{most} connections to this {whose}'s ports are open; close some");
            Error::new(Code::RateLimited, detail)
        };
        let own = (self.of_sandboxes).take((sandbox, is_stranger), MAX_PER_SANDBOX);
        let shared = self.of_tenants.take((tenant, is_stranger), MAX_PER_TENANT);
        Ok([
            own.ok_or_else(|| full("sandbox", MAX_PER_SANDBOX))?,
            shared.ok_or_else(|| full("tenant", MAX_PER_TENANT))?,
        ])
    }
}

/// One entry stands for all that an actor sends to a port in the next ten minutes.
pub(super) async fn audit(
    app: &App,
    tenant: TenantId,
    actor: &Actor,
    address: Address,
    via: &'static str,
) -> Result<()> {
    let (audited, now) = (&app.ports.ledger.audited, Instant::now());
    let is_recent = |at: &Instant| now.duration_since(*at) < AUDIT_INTERVAL;
    let key = (address, actor.to_string(), via);
    if locked(audited).get(&key).is_some_and(is_recent) {
        return Ok(());
    }
    let detail = json!({ "port": address.port, "via": via });
    let entry = Entry::new("port.connect", address.sandbox).detail(detail);
    audit::record_alone(app, Chain::Tenant(tenant), actor, entry).await?;
    let mut audited = locked(audited);
    if audited.len() == audited.capacity() {
        audited.retain(|_, at| is_recent(at));
    }
    audited.insert(key, now);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_sandbox_blocks_neither_its_owner_nor_its_neighbour() {
        let (ledger, tenant, id) = (Ledger::default(), TenantId::random(), SandboxId::random());
        let mut held: Vec<_> = std::iter::from_fn(|| ledger.slot(tenant, id, true).ok()).collect();
        assert_eq!(held.len(), MAX_PER_SANDBOX);
        assert!(ledger.slot(tenant, id, false).is_ok());
        assert!(ledger.slot(tenant, SandboxId::random(), true).is_ok());
        held.pop();
        assert!(ledger.slot(tenant, id, true).is_ok());

        let others = std::iter::from_fn(|| ledger.slot(tenant, SandboxId::random(), true).ok());
        held.extend(others);
        assert_eq!(held.len(), MAX_PER_TENANT);
    }
}
