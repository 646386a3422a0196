//! The authority under which gateways end guests' TLS. Only guests trust it.
//!
//! Its key stays with the server. A gateway gets an authority below it that soon expires.

use bulkhead_protocol::{NodeId, gateway::Site};
use secrecy::ExposeSecret;
use time::{Duration, OffsetDateTime};

use super::site;
use crate::{App, Error, Result, app::locked, manage::trust};

const ISSUER_LIFETIME: Duration = Duration::days(7);

/// What a guest must trust, in PEM: this authority, and for TLS that is passed through, those that
/// the operator added.
pub(crate) fn for_guests(app: &App) -> String {
    let root = app.authorities.interception.certificate();
    let added = locked(&app.certificate.trusted);
    let all = [root].into_iter().chain(added.iter().map(String::as_str));
    all.flat_map(|pem| [pem.trim_end(), "\n"]).collect()
}

/// What a node's gateway needs for all of its sandboxes. It gets a new authority every time.
pub(crate) async fn equip(app: &App, node: NodeId) -> Result<Site> {
    let (name, now) = (
        format!("Bulkhead gateway {node}"),
        OffsetDateTime::now_utc(),
    );
    let issuer = (app.authorities.interception).delegate(&name, now, ISSUER_LIFETIME);
    let issuer = issuer.map_err(Error::internal)?;
    Ok(Site {
        route: site::load(app).await?.route,
        trusted: trust::bundle(app).await?,
        issuer_certificate: issuer.certificate().to_owned(),
        issuer_key: issuer.key().expose_secret().to_owned().into(),
    })
}
