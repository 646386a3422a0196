//! Sending each chain to its owner's SIEM, in order and at least once.
//!
//! The log itself is the queue: a forwarder is a destination and the number of the last entry
//! that got there. So it goes on where it left off, after an outage of either end.

use std::{net::Ipv6Addr, time::Duration};

use bulkhead_net::{Authority, Certificate, Dialer, Identity};
use secrecy::SecretString;
use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::FromRow;
use time::OffsetDateTime;
use utoipa::ToSchema;

use super::{Chain, Entry, chain::Sealed, record, syslog};
use crate::{Actor, App, Error, Result, certificates::host_name, manage::trust, network::outbound};

const DEFAULT_PORT: u16 = 6514;
const BATCH: i64 = 1000;
const RETRY_AFTER: Duration = Duration::from_secs(5);
/// After this, a server that took a forwarder up is taken to have died.
const TURN: Duration = syslog::TIMEOUT.saturating_mul(2);
const VERSION: u32 = 1;

#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewForwarder {
    /// `HOST` or `HOST:PORT`. The port is 6514 by default.
    pub address: String,
    /// PEM. If given, the only authorities that may vouch for the receiver.
    pub ca: Option<String>,
    /// PEM, for a receiver that asks who is sending.
    pub client_certificate: Option<String>,
    #[schema(value_type = Option<String>)]
    pub client_key: Option<SecretString>,
    /// Also send command lines and paths, which are otherwise left out.
    #[serde(default)]
    pub include_secrets: bool,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct Forwarder {
    pub address: String,
    pub ca: Option<String>,
    pub has_client_certificate: bool,
    pub include_secrets: bool,
    /// The receiver has every entry up to this one.
    pub sent_seq: i64,
    /// How many entries wait.
    pub backlog: i64,
    #[serde(with = "time::serde::rfc3339::option")]
    pub sent_at: Option<OffsetDateTime>,
    /// Why the last attempt failed, if it did.
    pub error: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Destination {
    host: String,
    port: u16,
    ca: Option<String>,
    client: Option<Identity>,
    include_secrets: bool,
}

#[derive(Debug, FromRow)]
struct Row {
    tenant_id: String,
    destination: Vec<u8>,
    sent_seq: i64,
    sent_at: Option<OffsetDateTime>,
    error: Option<String>,
}

impl TryFrom<NewForwarder> for Destination {
    type Error = Error;

    fn try_from(new: NewForwarder) -> Result<Self> {
        let (host, port) = host_and_port(new.address.trim()).ok_or_else(|| {
            Error::invalid("`address` must be a host name or an IP address, with an optional port")
                .in_field("address")
        })?;
        let pem = |field, text: String| {
            let all = trust::read(field, text.as_bytes())?;
            Ok::<String, Error>(all.iter().map(Certificate::pem).collect())
        };
        let client = match (new.client_certificate, new.client_key) {
            (None, None) => None,
            (Some(certificate), Some(key)) => Some(Identity {
                certificate: pem("client_certificate", certificate)?,
                key,
                ca: String::new(),
            }),
            _ => {
                let detail = "give both `client_certificate` and `client_key`, or neither";
                return Err(Error::invalid(detail).in_field("client_key"));
            }
        };
        Ok(Self {
            host: host.to_owned(),
            port,
            ca: new.ca.map(|ca| pem("ca", ca)).transpose()?,
            client,
            include_secrets: new.include_secrets,
        })
    }
}

fn host_and_port(address: &str) -> Option<(&str, u16)> {
    let (host, port) = match address.rsplit_once(':') {
        Some((host, port)) if !address.ends_with(']') && address.parse::<Ipv6Addr>().is_err() => {
            (host, port.parse().ok().filter(|&port| port != 0)?)
        }
        _ => (address, DEFAULT_PORT),
    };
    let host = host.trim_matches(['[', ']']);
    (Authority::can_certify(host) && !host.starts_with('*')).then_some((host, port))
}

impl Destination {
    fn context(chain: Chain) -> String {
        format!("audit-forwarder/{VERSION}/{chain}")
    }

    fn open(app: &App, row: &Row) -> Result<Self> {
        let context = Self::context(Chain::named(&row.tenant_id));
        let json = app.appliance_key.secrets().open(&context, &row.destination);
        serde_json::from_slice(&json?).map_err(Error::internal)
    }

    fn address(&self) -> String {
        match (&self.host, self.port) {
            (host, port) if host.contains(':') => format!("[{host}]:{port}"),
            (host, port) => format!("{host}:{port}"),
        }
    }

    async fn deliver(&self, app: &App, chain: Chain, frames: &str) -> Result<()> {
        let ca = match &self.ca {
            Some(ca) => ca.clone(),
            None => trust::bundle(app).await?,
        };
        let guard = outbound::guard(app, chain.into());
        let dialer = Dialer::new(&ca, self.client.as_ref(), guard)
            .map_err(|error| Error::invalid(error.to_string()).in_field("client_key"))?;
        let delivered = syslog::deliver(&dialer, &self.host, self.port, frames).await;
        delivered.map_err(|error| {
            let (address, cause) = (self.address(), error.to_string());
            if cause.contains("UnknownIssuer") {
                let detail = format!(
                    "the certificate of {address} is from an unknown authority; give that \
                     authority's certificate"
                );
                return Error::invalid(detail).in_field("ca");
            }
            Error::invalid(format!("cannot send to {address}: {cause}")).in_field("address")
        })
    }
}

pub(crate) async fn get(app: &App, chain: Chain) -> Result<Option<Forwarder>> {
    let mut tx = chain.begin(app).await?;
    let row = sqlx::query_as("SELECT * FROM audit_forwarders WHERE tenant_id = $1");
    let Some(row): Option<Row> = row.bind(chain.to_string()).fetch_optional(&mut *tx).await? else {
        return Ok(None);
    };
    let backlog = sqlx::query_scalar(
        "SELECT count(*) FROM audit_entries WHERE tenant_id = $1 AND (seq IS NULL OR seq > $2)",
    );
    let backlog = backlog.bind(&row.tenant_id).bind(row.sent_seq);
    let destination = Destination::open(app, &row)?;
    Ok(Some(Forwarder {
        address: destination.address(),
        ca: destination.ca,
        has_client_certificate: destination.client.is_some(),
        include_secrets: destination.include_secrets,
        sent_seq: row.sent_seq,
        backlog: backlog.fetch_one(&mut *tx).await?,
        sent_at: row.sent_at,
        error: row.error,
    }))
}

/// Saves a destination only if it takes a connection. The first gets the log from its start; one
/// that replaces another goes on from there.
pub(crate) async fn set(app: &App, actor: &Actor, chain: Chain, new: NewForwarder) -> Result<()> {
    let destination = Destination::try_from(new)?;
    destination.deliver(app, chain, "").await?;
    let json = serde_json::to_vec(&destination).map_err(Error::internal)?;
    let secrets = app.appliance_key.secrets();
    let mut tx = chain.begin(app).await?;
    sqlx::query(
        "INSERT INTO audit_forwarders (tenant_id, destination) VALUES ($1, $2)
         ON CONFLICT (tenant_id) DO UPDATE SET destination = $2, error = NULL",
    )
    .bind(chain.to_string())
    .bind(secrets.seal(&Destination::context(chain), &json)?)
    .execute(&mut *tx)
    .await?;
    let entry = Entry::new("audit.set_forwarding", chain).detail(json!({
        "address": destination.address(),
        "include_secrets": destination.include_secrets,
    }));
    record(app, &mut tx, chain, actor, entry).await?;
    Ok(tx.commit().await?)
}

pub(crate) async fn remove(app: &App, actor: &Actor, chain: Chain) -> Result<()> {
    let mut tx = chain.begin(app).await?;
    sqlx::query("DELETE FROM audit_forwarders WHERE tenant_id = $1 RETURNING tenant_id")
        .bind(chain.to_string())
        .fetch_optional(&mut *tx)
        .await?
        .ok_or_else(|| Error::not_found("forwarder"))?;
    let entry = Entry::new("audit.stop_forwarding", chain);
    record(app, &mut tx, chain, actor, entry).await?;
    Ok(tx.commit().await?)
}

/// Takes up the forwarders that have something to send. Each has a task of its own, so that a
/// receiver that hangs holds up no other.
pub(crate) async fn dispatch(app: &App) -> Result<()> {
    let due: Vec<Row> = sqlx::query_as(
        "UPDATE audit_forwarders f SET due_at = now() + $1
         WHERE due_at <= now()
             AND EXISTS (SELECT FROM audit_entries WHERE tenant_id = f.tenant_id AND seq > f.sent_seq)
         RETURNING *",
    )
    .bind(TURN)
    .fetch_all(&mut *app.db.chore().await?)
    .await?;
    for row in due {
        let own = app.clone();
        app.tasks.spawn(async move {
            if let Err(error) = take_turn(&own, row).await {
                tracing::error!(%error, "cannot note how far the audit log is forwarded");
            }
        });
    }
    Ok(())
}

async fn take_turn(app: &App, row: Row) -> Result<()> {
    let sent = app
        .shutdown
        .run_until_cancelled(send_batch(app, &row))
        .await;
    let (sent_seq, error, rest) = match sent {
        None => (None, row.error, Duration::ZERO),
        Some(Ok(seq)) => (seq, None, Duration::ZERO),
        Some(Err(error)) => {
            if row.error.is_none() {
                let (chain, reason) = (&row.tenant_id, &error.detail);
                tracing::warn!(chain, %reason, "cannot forward the audit log");
            }
            (None, Some(error.detail.into_owned()), RETRY_AFTER)
        }
    };
    sqlx::query(
        "UPDATE audit_forwarders SET sent_seq = coalesce($3, sent_seq), error = $4, due_at = now() + $5,
             sent_at = CASE WHEN $3 IS NULL THEN sent_at ELSE now() END
         WHERE tenant_id = $1 AND sent_seq = $2",
    )
    .bind(row.tenant_id)
    .bind(row.sent_seq)
    .bind(sent_seq)
    .bind(error)
    .bind(rest)
    .execute(&mut *app.db.connection().await?)
    .await?;
    Ok(())
}

/// Returns the number of the last entry that it sent.
async fn send_batch(app: &App, row: &Row) -> Result<Option<i64>> {
    let (chain, destination) = (Chain::named(&row.tenant_id), Destination::open(app, row)?);
    let key = match destination.include_secrets {
        true => chain.key(app).await,
        false => None,
    };
    let entries: Vec<Sealed> = sqlx::query_as(
        "SELECT * FROM audit_entries WHERE tenant_id = $1 AND seq > $2 ORDER BY seq LIMIT $3",
    )
    .bind(&row.tenant_id)
    .bind(row.sent_seq)
    .bind(BATCH)
    .fetch_all(&mut *app.db.lookup().await?)
    .await?;
    let last = entries.last().map(|entry| entry.head.seq);
    let host = host_name().unwrap_or("-".into());
    let frame = |entry: Sealed| syslog::frame(&host, chain, &entry.open(key.as_deref()));
    let frames: String = entries.into_iter().map(frame).collect();
    destination
        .deliver(app, chain, &frames)
        .await
        .map(|()| last)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_a_host_with_an_optional_port() {
        assert_eq!(host_and_port("siem.test"), Some(("siem.test", 6514)));
        assert_eq!(host_and_port("10.0.0.1:514"), Some(("10.0.0.1", 514)));
        assert_eq!(host_and_port("[fd00::1]:1"), Some(("fd00::1", 1)));
        assert_eq!(host_and_port("[fd00::1]"), Some(("fd00::1", 6514)));
        assert_eq!(host_and_port("fd00::1"), Some(("fd00::1", 6514)));
        for bad in ["", "a:0", "a:65536", "tls://a", "a b", "*.test", "a:"] {
            assert_eq!(host_and_port(bad), None, "{bad}");
        }
    }
}
