//! What admins do with connectors.

use std::{collections::BTreeMap, ops::RangeInclusive};

use bulkhead_protocol::{AppId, TenantId};
use serde::Deserialize;
use serde_json::{Value, json};
use sqlx::PgConnection;
use tokio::task::spawn_blocking;
use utoipa::ToSchema;

use super::{
    ConnectorInfo, Switch,
    definition::{self, Addresses, BaseUrl, Invalid},
    permits,
    record::{Connector, Row, builtin_text, not_found},
};
pub use super::{
    credential::{ConnectorCredential, remove_credential, set_credential},
    discovery::discover,
};
use crate::{
    Actor, App, Code, Error, Result, Right,
    audit::{self, Entry},
    db::Tx,
    network, people,
    sandboxes::within,
};

const MAX_CONNECTORS: usize = 100;
const APPROVAL_TIMEOUT_S: RangeInclusive<u32> = 1..=3600;
const DEFAULT_APPROVAL_TIMEOUT_S: u32 = 300;

/// It takes exactly one of `builtin`, `definition`, `openapi` and `mcp_url`.
#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewConnector {
    /// By default that of `builtin` or `definition`.
    pub name: Option<String>,
    pub builtin: Option<String>,
    /// A connector file, in TOML.
    pub definition: Option<String>,
    /// An OpenAPI document, in JSON or YAML.
    pub openapi: Option<String>,
    pub mcp_url: Option<String>,
    pub base_url: Option<String>,
    pub login_url: Option<String>,
    pub private: Option<bool>,
}

/// Fields that are left out stay as they are. A change of where credentials go removes the stored
/// secret and every consent.
#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ConnectorChanges {
    pub enabled: Option<bool>,
    /// Only the tools that it names change.
    pub tools: Option<BTreeMap<String, Switch>>,
    pub all_apps: Option<bool>,
    pub apps: Option<Vec<AppId>>,
    /// Empty for the definition's own.
    pub base_url: Option<String>,
    pub login_url: Option<String>,
    pub private: Option<bool>,
    pub approval_timeout_s: Option<u32>,
    /// A connector file. A built-in connector becomes one of the tenant's own.
    pub definition: Option<String>,
}

/// By name.
pub async fn list(app: &App, actor: &Actor, tenant: TenantId) -> Result<Vec<ConnectorInfo>> {
    actor.require(Right::Inspect(tenant))?;
    let mut tx = app.db.tenant(tenant).await?;
    let portal = people::portal_url(app, &mut tx, tenant).await?;
    let all = Connector::list(app, &mut tx, tenant, None).await?;
    all.iter()
        .map(|each| each.info(portal.as_deref()))
        .collect()
}

pub async fn get(app: &App, actor: &Actor, tenant: TenantId, name: &str) -> Result<ConnectorInfo> {
    actor.require(Right::Inspect(tenant))?;
    let mut tx = app.db.tenant(tenant).await?;
    let portal = people::portal_url(app, &mut tx, tenant).await?;
    let connector = Connector::find(app, &mut tx, tenant, name).await?;
    connector.info(portal.as_deref())
}

/// Its definition, in TOML.
pub async fn file(app: &App, actor: &Actor, tenant: TenantId, name: &str) -> Result<String> {
    actor.require(Right::Inspect(tenant))?;
    let connector = Connector::find(app, &mut *app.db.tenant(tenant).await?, tenant, name).await?;
    Ok(connector.text().to_owned())
}

/// It starts off, with every tool off and for no app.
pub async fn create(
    app: &App,
    actor: &Actor,
    tenant: TenantId,
    new: NewConnector,
) -> Result<ConnectorInfo> {
    actor.require(Right::Administer(tenant))?;
    if let Some(name) = &new.name {
        definition::check_connector_name(name).map_err(refused("name"))?;
    }
    let addresses = Addresses {
        base_url: url("base_url", new.base_url.as_deref().unwrap_or_default())?,
        login_url: url("login_url", new.login_url.as_deref().unwrap_or_default())?,
    };
    let (name, builtin, private) = (new.name.clone(), new.builtin.clone(), new.private);
    let text = spawn_blocking(|| new.into_text()).await;
    let text = text.map_err(Error::internal)??;
    let definition = app.connectors.definitions.get(&text);
    let definition = definition.map_err(invalid("definition"))?;
    definition.at(&addresses).map_err(invalid("base_url"))?;
    let row = Row {
        tenant_id: tenant,
        name: name.unwrap_or_else(|| definition.name.clone()),
        era: people::random_token(),
        source: builtin.is_none().then_some(text),
        builtin,
        addresses,
        private: private.unwrap_or(false),
        enabled: false,
        all_apps: false,
        apps: Vec::new(),
        switches: BTreeMap::new(),
        discovered: BTreeMap::new(),
        approval_timeout_s: DEFAULT_APPROVAL_TIMEOUT_S,
        auth: definition.auth[0].name.clone(),
        client_id: None,
        sealed_secret: None,
    };
    let connector = Connector { row, definition };

    let mut tx = lock(app, tenant).await?;
    let names = sqlx::query_scalar("SELECT name FROM connectors");
    let names: Vec<String> = names.fetch_all(&mut *tx).await?;
    if names.contains(&connector.name) {
        let detail = format!("there is a connector named `{}` already", connector.name);
        return Err(Error::new(Code::Conflict, detail).in_field("name"));
    }
    if names.len() >= MAX_CONNECTORS {
        let detail = format!("a tenant can have at most {MAX_CONNECTORS} connectors");
        return Err(Error::new(Code::QuotaExceeded, detail));
    }
    let detail = json!({
        "builtin": connector.builtin,
        "urls": connector.destinations()?,
        "private": connector.private,
    });
    save(app, tx, actor, &connector, "connector.create", detail).await
}

impl NewConnector {
    fn into_text(self) -> Result<String> {
        let name = self.name.as_deref();
        let name = name.ok_or_else(|| Error::invalid("`name` is missing").in_field("name"));
        match (self.builtin, self.definition, self.openapi, self.mcp_url) {
            (Some(builtin), None, None, None) => {
                let known = super::builtins().into_iter().map(|each| each.name);
                let detail = format!("`builtin` is one of {}", Vec::from_iter(known).join(", "));
                let text = builtin_text(&builtin).map(String::from);
                text.ok_or_else(|| Error::invalid(detail).in_field("builtin"))
            }
            (None, Some(text), None, None) => Ok(text),
            (None, None, Some(document), None) => {
                definition::import(name?, &document).map_err(invalid("openapi"))
            }
            (None, None, None, Some(address)) => {
                let address = address.parse().map_err(refused("mcp_url"))?;
                definition::mcp_file(name?, &address).map_err(invalid("mcp_url"))
            }
            _ => Err(Error::invalid(
                "give exactly one of `builtin`, `definition`, `openapi` and `mcp_url`",
            )),
        }
    }
}

/// It applies from the next request on.
pub async fn change(
    app: &App,
    actor: &Actor,
    tenant: TenantId,
    name: &str,
    changes: ConnectorChanges,
) -> Result<ConnectorInfo> {
    actor.require(Right::Administer(tenant))?;
    let mut tx = lock(app, tenant).await?;
    let mut connector = Connector::find(app, &mut tx, tenant, name).await?;
    let mut detail = json!({
        "enabled": changes.enabled,
        "tools": changes.tools,
        "all_apps": changes.all_apps,
        "apps": changes.apps,
        "private": changes.private,
        "approval_timeout_s": changes.approval_timeout_s,
        "definition": changes.definition.as_ref().map(|_| "replaced"),
    });
    let before = connector.destinations()?;
    connector.redefine(app, &changes)?;
    let after = connector.destinations()?;
    if after != before {
        connector.begin_era(&mut tx).await?;
        connector.discovered.clear();
        detail["urls"] = json!(after);
    }
    connector.set_switches(changes.tools.unwrap_or_default())?;
    if let Some(apps) = changes.apps {
        connector.apps = known_apps(&mut tx, &apps).await?;
    }
    if let Some(seconds) = changes.approval_timeout_s {
        connector.approval_timeout_s = within("approval_timeout_s", seconds, APPROVAL_TIMEOUT_S)
            .map_err(|error| error.in_field("approval_timeout_s"))?;
    }
    connector.enabled = changes.enabled.unwrap_or(connector.enabled);
    connector.all_apps = changes.all_apps.unwrap_or(connector.all_apps);
    connector.private = changes.private.unwrap_or(connector.private);
    if let Some(fields) = detail.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    save(app, tx, actor, &connector, "connector.change", detail).await
}

/// With its secret and every consent to it.
pub async fn delete(app: &App, actor: &Actor, tenant: TenantId, name: &str) -> Result<()> {
    actor.require(Right::Administer(tenant))?;
    let mut tx = lock(app, tenant).await?;
    let delete = sqlx::query("DELETE FROM connectors WHERE name = $1 RETURNING name").bind(name);
    delete
        .fetch_optional(&mut *tx)
        .await?
        .ok_or_else(not_found)?;
    audit::record(
        app,
        &mut tx,
        tenant,
        actor,
        Entry::new("connector.delete", name),
    )
    .await?;
    network::changed(&mut tx, Some(tenant)).await?;
    tx.commit().await?;
    permits::outlast().await;
    Ok(())
}

impl Connector {
    fn redefine(&mut self, app: &App, changes: &ConnectorChanges) -> Result<()> {
        if let Some(text) = &changes.definition {
            let definition = app.connectors.definitions.get(text);
            self.definition = definition.map_err(invalid("definition"))?;
            (self.builtin, self.source) = (None, Some(text.clone()));
        }
        if let Some(text) = &changes.base_url {
            self.addresses.base_url = url("base_url", text)?;
        }
        if let Some(text) = &changes.login_url {
            self.addresses.login_url = url("login_url", text)?;
        }
        if self.auth().is_err() {
            self.row.auth = self.definition.auth[0].name.clone();
        }
        let service = self.definition.at(&self.addresses);
        service.map(drop).map_err(invalid("base_url"))
    }

    /// Everywhere that a secret or a token goes, and as what.
    fn destinations(&self) -> Result<Value> {
        let (service, auth) = (self.service()?, self.auth()?);
        let mut urls = self.urls()?;
        urls.extend(auth.urls().map(|url| service.url(url)));
        urls.sort();
        urls.dedup();
        Ok(json!({ "auth": super::AuthInfo::from(auth).kind, "at": urls }))
    }

    /// A tool that is gone loses its switch, so that it is off should it come back.
    pub(super) fn set_switches(&mut self, changes: BTreeMap<String, Switch>) -> Result<()> {
        if let Some(unknown) = changes.keys().find(|tool| !self.has_tool(tool)) {
            let detail = format!("this connector has no tool `{unknown:.100}`");
            return Err(Error::invalid(detail).in_field("tools"));
        }
        let mut switches = std::mem::take(&mut self.switches);
        switches.extend(changes);
        switches.retain(|tool, switch| *switch != Switch::Off && self.has_tool(tool));
        self.switches = switches;
        Ok(())
    }

    /// Voids its credential and every consent, also those that are on their way.
    pub(super) async fn begin_era(&mut self, db: &mut PgConnection) -> Result<()> {
        let delete = sqlx::query("DELETE FROM connectors WHERE era = $1").bind(&self.era);
        delete.execute(db).await?;
        (self.era, self.client_id, self.sealed_secret) = (people::random_token(), None, None);
        Ok(())
    }
}

/// A transaction that has the tenant's connectors to itself.
pub(super) async fn lock(app: &App, tenant: TenantId) -> Result<Tx> {
    let mut tx = app.db.tenant(tenant).await?;
    // The second keeps a rekey from resealing a secret that is about to be written back.
    let statements = sqlx::raw_sql(
        "SELECT pg_advisory_xact_lock(hashtextextended('connectors/' || current_setting('bulkhead.tenant'), 0));
         SELECT FROM connectors ORDER BY era FOR NO KEY UPDATE",
    );
    statements.execute(&mut *tx).await?;
    Ok(tx)
}

pub(super) async fn save(
    app: &App,
    mut tx: Tx,
    actor: &Actor,
    connector: &Connector,
    action: &'static str,
    detail: Value,
) -> Result<ConnectorInfo> {
    let tenant = connector.tenant_id;
    connector.store(&mut tx).await?;
    // Its own token may have other scopes than its tools now need.
    let forget = sqlx::query("DELETE FROM connector_grants WHERE era = $1 AND app_id IS NULL");
    forget.bind(&connector.era).execute(&mut *tx).await?;
    let entry = Entry::new(action, &connector.name).detail(detail);
    audit::record(app, &mut tx, tenant, actor, entry).await?;
    network::changed(&mut tx, Some(tenant)).await?;
    let portal = people::portal_url(app, &mut tx, tenant).await?;
    tx.commit().await?;
    permits::outlast().await;
    connector.info(portal.as_deref())
}

async fn known_apps(db: &mut PgConnection, apps: &[AppId]) -> Result<Vec<AppId>> {
    let known = sqlx::query_scalar("SELECT id FROM apps WHERE id = ANY($1) ORDER BY name");
    let known: Vec<AppId> = known.bind(apps).fetch_all(db).await?;
    match apps.iter().find(|app| !known.contains(app)) {
        Some(app) => Err(Error::invalid(format!("there is no app `{app}`")).in_field("apps")),
        None => Ok(known),
    }
}

fn url(field: &'static str, text: &str) -> Result<Option<BaseUrl>> {
    let text = Some(text).filter(|text| !text.trim().is_empty());
    text.map(str::parse).transpose().map_err(refused(field))
}

fn refused(field: &'static str) -> impl Fn(String) -> Error {
    move |cause| Error::invalid(format!("`{field}`: {cause}")).in_field(field)
}

fn invalid(field: &'static str) -> impl Fn(Invalid) -> Error {
    move |invalid| Error::invalid(invalid.to_string()).in_field(field)
}
