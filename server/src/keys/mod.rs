//! Tenants' encryption keys, which the database holds only wrapped.
//!
//! ```text
//!                   no answer
//!        active ───────────────► unreachable     Starts are refused at once. The rest goes on
//!         │  ▲ ◄───────────────    │             until the grace period, counted from the last
//! refused │  │     it unwraps      │ refused     success, is over.
//!         ▼  │ it unwraps          │
//!        revoked ◄─────────────────┘             Everything is refused, and an outage does not
//!                                                change that.
//! ```
//!
//! The state is what the provider said when it was last [`ask`]ed, by a start or by the
//! [`watcher`]. Asking stops, and the key stays revoked until an admin acts, when the operator
//! revokes it or when the provider refuses a login that it would count towards a lock-out.
//!
//! A provider may take seconds to answer, so call these functions outside transactions.

mod ask;
mod change;
mod control;
mod memory;
mod metrics;
mod record;
mod status;
mod watcher;

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use bulkhead_kms::{Secrets, Settings, TenantKey};
use bulkhead_protocol::{NodeId, TenantId, node::TenantKeys};
use futures::future::join_all;
use sqlx::PgConnection;
use tokio::time::timeout;

use self::{
    ask::{Purpose, ask},
    record::{Record, Version},
};
pub use self::{
    change::{
        NewCredential, NewProvider, begin_rekey, finish_rekey, replace_credential, rewrap, set,
    },
    control::{restore, revoke, set_grace, test},
    memory::Keys,
    record::{KeyLease, KeyState, leases},
    status::{KeyDetails, KeyStatus, details, status},
    watcher::watch,
};
use crate::{App, Code, Error, Result};

const AT_HAND_WITHIN: Duration = Duration::from_secs(3);

/// What a node needs to start one of the tenant's sandboxes. The provider is asked every time.
pub async fn for_node(app: &App, tenant: TenantId, node: NodeId) -> Result<TenantKeys> {
    match &ask(app, tenant, Purpose::Start).await?[..] {
        [key] => Ok(key.for_node(node)),
        _ => Err(Error::new(
            Code::KeyUnavailable,
            "the tenant's key is being replaced; try again when that is done",
        )),
    }
}

/// As [`for_node`], for a sandbox that is running already: during a rekey it gives the old version.
pub async fn for_saving(app: &App, tenant: TenantId, node: NodeId) -> Result<TenantKeys> {
    let keys = ask(app, tenant, Purpose::Snapshot).await?;
    let oldest = keys.first().ok_or_else(|| Error::not_found("key"))?;
    Ok(oldest.for_node(node))
}

/// One version of the key, for a rekey. The provider is asked every time.
pub async fn unwrap(app: &App, tenant: TenantId, version: u32) -> Result<TenantKey> {
    let mut keys = ask(app, tenant, Purpose::Rekey).await?.into_iter();
    let key = keys.find(|key| key.version() == version);
    key.ok_or_else(|| Error::not_found("key"))
}

/// The key for what the database keeps secret: environments, command lines, paths. It is
/// remembered for as long as the tenant's lease lasts.
pub async fn secrets(app: &App, tenant: TenantId) -> Result<Arc<Secrets>> {
    match app.keys.secrets(&Record::load(app, tenant).await?) {
        Some(secrets) => Ok(secrets),
        None => Ok(Secrets::of(&ask(app, tenant, Purpose::Secrets).await?).into()),
    }
}

/// Leaves out those that are refused or slow, so that one tenant's key service holds up no other.
pub(crate) async fn secrets_at_hand(
    app: &App,
    tenants: BTreeSet<TenantId>,
) -> HashMap<TenantId, Arc<Secrets>> {
    let keys = join_all(tenants.into_iter().map(|tenant| async move {
        let key = timeout(AT_HAND_WITHIN, secrets(app, tenant)).await;
        Some((tenant, key.ok()?.ok()?))
    }));
    keys.await.into_iter().flatten().collect()
}

/// Gives a new tenant a key that the appliance holds.
pub(crate) async fn create(app: &App, tx: &mut PgConnection, tenant: TenantId) -> Result<()> {
    let key = TenantKey::generate(tenant, 1);
    let version = Version {
        version: key.version(),
        provider: Settings::Appliance,
        credential: None,
        wrapped: key.wrap(&app.appliance_key.provider()).await?,
        bound: false,
    };
    let insert = sqlx::query("INSERT INTO key_states (tenant_id) VALUES ($1)");
    insert.bind(tenant).execute(&mut *tx).await?;
    version.store(tx, tenant).await
}
