//! The [permits](bulkhead_connector::permit) of one sandbox: at most one for each host.

use std::{
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use bulkhead_connector::{
    Addresses, Definition,
    journal::Writer,
    permit::{Permit, fingerprint},
};
use bulkhead_protocol::{egress::Host, gateway::Call};
use tokio::time::{Instant, sleep_until};

use crate::{
    credential::Credential,
    journal::{Journal, Page},
    lock,
};

/// Short of a permit's lifetime, so that the next is there before it ends.
const WISH_INTERVAL: Duration = Duration::from_millis(160);

#[derive(Default)]
pub struct Permits(Mutex<Vec<Standing>>);

struct Standing {
    host: Host,
    port: u16,
    next_wish: Instant,
    /// A task holds it until it expires, so that its credential is not kept longer.
    permit: Weak<InForce>,
    /// The last permit's, so that no guest can have it parsed over and over.
    definition: Option<Arc<Parsed>>,
}

struct InForce {
    expiry: Instant,
    definition: Arc<Parsed>,
    addresses: Addresses,
    tools: Vec<String>,
    credential: Arc<Credential>,
    page: Mutex<Page>,
}

struct Parsed {
    fingerprint: String,
    definition: Definition,
}

/// What to do about a read in a burst.
pub enum Course {
    /// It is in the journal.
    Pass(Arc<Credential>),
    /// Have it decided, and ask for the next permit.
    Wish(Wishing),
    Ask,
}

pub struct Wishing {
    since: Instant,
    known: Option<Arc<Parsed>>,
}

impl Wishing {
    pub fn known(&self) -> Option<String> {
        self.known.as_ref().map(|known| known.fingerprint.clone())
    }
}

impl Permits {
    pub fn course(&self, call: &Call) -> Course {
        let now = Instant::now();
        let permit = self.with(call, |standing| {
            if now < standing.next_wish {
                return Ok(standing.permit.upgrade());
            }
            standing.next_wish = now + WISH_INTERVAL;
            Err(standing.definition.clone())
        });
        match permit {
            Ok(permit) => (permit.and_then(|it| it.pass(call))).map_or(Course::Ask, Course::Pass),
            Err(known) => Course::Wish(Wishing { since: now, known }),
        }
    }

    /// `None` if the permit makes no sense to this gateway, which then goes on asking.
    pub fn accept(
        &self,
        (call, wishing): (&Call, Wishing),
        permit: Permit,
        credential: Arc<Credential>,
        journal: &Arc<Journal>,
    ) -> Option<()> {
        let definition = match permit.definition {
            None => wishing.known?,
            Some(text) => Arc::new(Parsed {
                definition: Definition::parse(&text).ok()?,
                fingerprint: fingerprint(&text),
            }),
        };
        let page = journal.page(Writer::new(permit.ticket, &permit.key)?);
        let permit = Arc::new(InForce {
            expiry: wishing.since + Duration::from_millis(permit.lifetime_ms.into()),
            definition,
            addresses: permit.addresses,
            tools: permit.tools,
            credential,
            page: page.into(),
        });
        self.with(call, |standing| {
            // Answers may overtake each other.
            if (standing.permit.upgrade()).is_none_or(|held| held.expiry < permit.expiry) {
                standing.permit = Arc::downgrade(&permit);
                standing.definition = Some(permit.definition.clone());
            }
        });
        tokio::spawn(async move {
            sleep_until(permit.expiry).await;
            drop(permit);
        });
        Some(())
    }

    fn with<T>(&self, call: &Call, act: impl FnOnce(&mut Standing) -> T) -> T {
        let mut all = lock(&self.0);
        let is_it = |each: &&mut Standing| each.host == call.host && each.port == call.port;
        if let Some(standing) = all.iter_mut().find(is_it) {
            return act(standing);
        }
        act(all.push_mut(Standing {
            host: call.host.clone(),
            port: call.port,
            next_wish: Instant::now() - WISH_INTERVAL,
            permit: Weak::new(),
            definition: None,
        }))
    }
}

impl InForce {
    fn pass(&self, call: &Call) -> Option<Arc<Credential>> {
        let Parsed { definition, .. } = &*self.definition;
        let tool = definition.tool_read_by(&self.addresses, call)?;
        if Instant::now() >= self.expiry || !self.tools.contains(&tool.name) {
            return None;
        }
        lock(&self.page).note(&tool.name, call)?;
        Some(self.credential.clone())
    }
}
