//! The operator's settings for everything that leaves the appliance.

mod mirrors;
mod settings;

use std::net::IpAddr;

use bulkhead_protocol::{
    egress::{Bounds, Mirror, Target},
    gateway::{Route, Secret},
};
use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::PgConnection;

pub use self::{
    mirrors::Mirrors,
    settings::{ProxySettings, Settings},
};
use super::changed;
use crate::{
    Actor, App, Error, Result, Right,
    audit::{self, Chain, Entry},
    nodes,
};

const CONTEXT: &str = "site-settings/1";

/// The settings in the form in which they are enforced.
#[derive(Debug, Clone)]
pub(crate) struct Site {
    pub bounds: Bounds,
    /// What the server may call although it is outside the bounds.
    pub services: Vec<Target>,
    pub mirrors: Vec<Mirror>,
    pub image_mirror: Option<Mirror>,
    pub route: Route,
}

#[derive(Debug, Default, Serialize, Deserialize)]
struct Stored {
    settings: Settings,
    proxy_password: Option<Secret>,
}

impl Stored {
    async fn load(app: &App, db: &mut PgConnection) -> Result<Self> {
        let query = sqlx::query_scalar("SELECT sealed FROM site_settings");
        let Some(sealed): Option<Vec<u8>> = query.fetch_optional(db).await? else {
            return Ok(Self::default());
        };
        let json = app.appliance_key.secrets().open(CONTEXT, &sealed)?;
        serde_json::from_slice(&json).map_err(Error::internal)
    }

    fn site(&self, own: Vec<IpAddr>) -> Result<Site> {
        let settings = &self.settings;
        let route = settings.route(self.proxy_password.as_ref())?;
        // A guest that spoke to the proxy itself could ask it for any host.
        let proxy = route.proxy.iter().map(|proxy| Target {
            pattern: proxy.host.clone().into(),
            ports: Some(proxy.port.into()),
        });
        let bounds = Bounds {
            allow: settings.allow.clone(),
            deny: settings.deny.iter().cloned().chain(proxy).collect(),
            own,
        };
        Ok(Site {
            route,
            mirrors: settings.mirrors.redirects()?,
            image_mirror: settings.mirrors.of_docker_hub()?,
            services: settings.services.clone(),
            bounds,
        })
    }
}

/// It uses a connection of its own, so the caller may hold a transaction.
pub(crate) async fn load(app: &App) -> Result<Site> {
    let mut db = app.db.lookup().await?;
    let stored = Stored::load(app, &mut db).await?;
    stored.site(own_addresses(&mut db).await?)
}

/// This server's, and those at which it reaches its nodes. A gateway adds its own host's.
async fn own_addresses(db: &mut PgConnection) -> Result<Vec<IpAddr>> {
    let mut own = bulkhead_net::own_addresses().map_err(Error::internal)?;
    let nodes = nodes::list(db).await?.into_iter();
    own.extend(nodes.filter_map(|node| Some(node.report?.address.ip().to_canonical())));
    own.sort_unstable();
    own.dedup();
    Ok(own)
}

pub async fn get(app: &App, actor: &Actor) -> Result<Settings> {
    actor.require(Right::Operate)?;
    let stored = Stored::load(app, &mut *app.db.lookup().await?).await?;
    Ok(stored.settings)
}

/// If the result is refused, the old settings stay.
pub async fn update(
    app: &App,
    actor: &Actor,
    change: impl FnOnce(&mut Settings) -> Result<()>,
) -> Result<Settings> {
    actor.require(Right::Operate)?;
    let mut tx = app.db.system().await?;
    // This also locks the site's counter, so changes take turns.
    changed(&mut tx, None).await?;
    let old = Stored::load(app, &mut tx).await?;
    let mut settings = old.settings.clone();
    change(&mut settings)?;
    settings.tidy()?;
    let kept = old.settings.proxy.as_ref().zip(old.proxy_password);
    let proxy = settings.proxy.as_mut();
    let proxy_password = proxy.map(|proxy| proxy.take_password(kept)).transpose()?;
    let new = Stored {
        settings,
        proxy_password: proxy_password.flatten(),
    };
    let site = new.site(own_addresses(&mut tx).await?)?;
    new.settings.mirrors.check_within(&site.bounds)?;

    let json = serde_json::to_vec(&new).map_err(Error::internal)?;
    sqlx::query(
        "INSERT INTO site_settings (sealed) VALUES ($1)
         ON CONFLICT (single) DO UPDATE SET sealed = $1",
    )
    .bind(app.appliance_key.secrets().seal(CONTEXT, &json)?)
    .execute(&mut *tx)
    .await?;
    let entry = Entry::new("site.set", "network").detail(json!(new.settings));
    audit::record(app, &mut tx, Chain::Operator, actor, entry).await?;
    tx.commit().await?;
    Ok(new.settings)
}
