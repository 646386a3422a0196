//! What is read to decide a sandbox's calls. Calls that arrive together share one reading.

use std::sync::Arc;

use bulkhead_kms::Secrets;
use bulkhead_protocol::{NodeId, SandboxId};

use super::{access::usable, record::Connector};
use crate::{App, Result, keys, manage::quarantine, network::policy::hosted, sandboxes::Sandbox};

#[derive(Debug)]
pub struct Facts {
    pub sandbox: Sandbox,
    /// Or why all its calls are refused.
    pub means: Result<Means>,
}

#[derive(Debug)]
pub struct Means {
    pub connectors: Vec<Connector>,
    pub key: Arc<Secrets>,
}

impl Facts {
    /// As they are now, or later. It fails if the sandbox is not the node's.
    pub async fn read(app: &App, node: NodeId, id: SandboxId) -> Result<Arc<Self>> {
        let own = app.clone();
        let read = move |_| {
            let app = own.clone();
            async move {
                let sandbox = hosted(&app, node, id).await?;
                let means = Means::of(&app, &sandbox).await;
                Ok(Arc::new(Self { sandbox, means }))
            }
        };
        app.connectors.readings.join((node, id), (), read).await
    }
}

impl Means {
    async fn of(app: &App, sandbox: &Sandbox) -> Result<Self> {
        let tenant = sandbox.tenant_id;
        let mut db = app.db.lookup().await?;
        quarantine::check(&mut db, tenant, sandbox.app_id, Some(sandbox.id)).await?;
        let connectors = usable(app, &mut db, tenant, Some(sandbox)).await?;
        drop(db);
        let key = keys::secrets(app, tenant).await?;
        Ok(Self { connectors, key })
    }
}
