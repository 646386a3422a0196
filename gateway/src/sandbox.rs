//! What the gateway keeps for one sandbox.

use std::{
    net::Ipv4Addr,
    sync::{Arc, Mutex, Weak},
};

use bulkhead_protocol::{
    SandboxId, TenantId,
    egress::{Denial, Host, HostName, Reason},
    gateway::{Briefing, Remember},
};
use hashlink::LruCache;
use rustls::ServerConfig;
use tokio::{sync::watch, time::Instant};

use crate::{
    cache::Cache, failure::Failure, gateway::Gateway, ledger::Kind, limits::Limits, lock, names,
    permits::Permits, relay::Relay, site::Site,
};

const KEPT_LOOKUPS: usize = 4096;
const KEPT_CERTIFICATES: usize = 64;

pub struct Sandbox {
    pub id: SandboxId,
    pub tenant: TenantId,
    pub gateway: Arc<Gateway>,
    /// Its own, so that its held calls use up no other sandbox's streams.
    pub relay: Relay,
    pub limits: Limits,
    pub permits: Permits,
    briefing: Cache<Briefing>,
    lookups: Mutex<LruCache<Ipv4Addr, HostName>>,
    certificates: Mutex<LruCache<Host, Minted>>,
}

#[derive(Clone)]
struct Minted {
    by: Weak<Site>,
    config: Arc<ServerConfig>,
}

impl Sandbox {
    pub fn new(gateway: Arc<Gateway>, id: SandboxId, tenant: TenantId) -> Self {
        Self {
            id,
            tenant,
            relay: gateway.relay.another(),
            limits: Limits::new(gateway.shared_slots.clone()),
            gateway,
            permits: Permits::default(),
            briefing: Cache::new(),
            lookups: LruCache::new(KEPT_LOOKUPS).into(),
            certificates: LruCache::new(KEPT_CERTIFICATES).into(),
        }
    }

    pub fn invalidate(&self) {
        self.briefing.invalidate();
    }

    pub fn changes(&self) -> watch::Receiver<Instant> {
        self.briefing.changes()
    }

    pub async fn briefing(&self) -> Result<Arc<Briefing>, Failure> {
        let briefing = self.briefing.get(|| self.fetch()).await;
        briefing.ok_or_else(Failure::unavailable)
    }

    pub async fn briefing_since(&self, since: Instant) -> Option<Arc<Briefing>> {
        self.briefing.get_since(since, || self.fetch()).await
    }

    /// Looks for a newer policy before it denies, so that a rule works as soon as it is added.
    pub async fn decide<T>(
        &self,
        decide: impl Fn(&Briefing) -> Result<T, Denial>,
    ) -> Result<T, Failure> {
        let asked = Instant::now();
        let denial = match decide(&*self.briefing().await?) {
            Ok(granted) => return Ok(granted),
            Err(denial) => denial,
        };
        let newer = self.briefing_since(asked).await.ok_or(denial)?;
        Ok(decide(&newer)?)
    }

    async fn fetch(&self) -> Option<Briefing> {
        let sandbox = self.id;
        let mut briefing: Briefing = (self.relay.ask("/policy", &sandbox).await)
            .inspect_err(|error| tracing::warn!(%sandbox, %error, "cannot fetch a policy"))
            .ok()?;
        let own = bulkhead_net::own_addresses()
            .inspect_err(|error| tracing::error!(%error, "cannot list this host's addresses"));
        briefing.policy.bounds.own.extend(own.ok()?);
        Some(briefing)
    }

    pub fn record(&self, host: Option<Host>, port: Option<u16>, outcome: Result<Reason, Denial>) {
        let kind = Kind {
            host,
            port,
            outcome,
        };
        lock(&self.gateway.ledger).record(self.id, kind);
    }

    /// Gives `name` its address.
    pub async fn look_up(&self, name: &HostName) -> Result<Ipv4Addr, Failure> {
        let must_remember = self.decide(|briefing| {
            briefing.policy.resolves(name)?;
            Ok(names::must_remember(briefing, name))
        });
        let must_remember = must_remember.await?;
        let address = names::address_of(name);
        let is_new = lock(&self.lookups).insert(address, name.clone()).is_none();
        if is_new && must_remember && self.limits.remembered_names.try_turn() {
            let (sandbox, name) = (self.id, name.clone());
            let remember = Remember { sandbox, name };
            if let Err(error) = self.relay.ask::<()>("/remember", &remember).await {
                tracing::warn!(%sandbox, %error, "cannot have a name remembered");
            }
        }
        Ok(address)
    }

    /// What the guest means by `address`, as far as is known before it says anything.
    pub fn host_at(&self, address: Ipv4Addr, briefing: &Briefing) -> Host {
        let looked_up = lock(&self.lookups).get(&address).cloned();
        let name = looked_up.or_else(|| names::name_at(briefing, address).cloned());
        name.map_or(Host::Address(address.into()), Host::Name)
    }

    pub async fn certificate(&self, host: &Host) -> Option<Arc<ServerConfig>> {
        let site = self.gateway.site().await.ok()?;
        let by = Arc::downgrade(&site);
        let kept = lock(&self.certificates).get(host).cloned();
        if let Some(minted) = kept.filter(|minted| minted.by.ptr_eq(&by)) {
            return Some(minted.config);
        }
        self.limits.certificates.turn().await;
        let config = Arc::new(site.mint(host).ok()?);
        let minted = Minted { by, config };
        lock(&self.certificates).insert(host.clone(), minted.clone());
        Some(minted.config)
    }
}
