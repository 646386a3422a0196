//! The appliance's certificate authorities, and the certificates that the server shows.

use std::{
    fs,
    net::{IpAddr, SocketAddr},
};

use bulkhead_kms::{ApplianceKey, KeyFile};
use bulkhead_net::{Authority, Identity, cluster::Address};
use secrecy::ExposeSecret;
use time::{Duration, OffsetDateTime};

use crate::{SiteCertificate, StartError, db::Db};

/// A server makes a new key at each start, and keeps it in memory.
const CLUSTER_LIFETIME: Duration = Duration::days(10 * 365);
const PUBLIC_LIFETIME: Duration = Duration::days(90);
pub(crate) const REISSUE_INTERVAL: std::time::Duration = std::time::Duration::from_hours(24);

#[derive(Debug)]
pub struct Authorities {
    /// Vouches for the API.
    pub public: Authority,
    /// Vouches for servers and nodes to each other.
    pub cluster: Authority,
    /// Vouches for gateways to guests, under any name.
    pub interception: Authority,
}

/// Makes a key only for a new database: for any other, a new key would open nothing.
pub(crate) async fn appliance_key(db: &Db, file: &KeyFile) -> Result<ApplianceKey, StartError> {
    if let Some(key) = file.load().await? {
        return Ok(key);
    }
    let in_use = sqlx::query_scalar("SELECT EXISTS (SELECT FROM authorities)");
    if in_use.fetch_one(db.pool()).await? {
        return Err(StartError::MissingKey(file.path()));
    }
    Ok(file.create().await?)
}

impl Authorities {
    pub(crate) async fn open(db: &Db, key: &ApplianceKey) -> Result<Self, StartError> {
        Ok(Self {
            public: authority(db, key, "public", Authority::generate).await?,
            cluster: authority(db, key, "cluster", Authority::generate).await?,
            interception: authority(db, key, "interception", Authority::generate_parent).await?,
        })
    }

    pub(crate) fn cluster_identity(
        &self,
        name: &str,
        now: OffsetDateTime,
    ) -> Result<Identity, StartError> {
        Ok(self.cluster.issue(&[name.into()], now, CLUSTER_LIFETIME)?)
    }

    /// A new certificate for every name that the server goes by.
    pub(crate) fn public_identity(
        &self,
        more_names: &[String],
        listening: IpAddr,
        now: OffsetDateTime,
    ) -> Result<Identity, bulkhead_net::Error> {
        let mut names = Vec::from(["localhost", "127.0.0.1", "::1"].map(String::from));
        names.extend(host_name());
        names.extend((!listening.is_unspecified()).then(|| listening.to_string()));
        names.extend(more_names.iter().cloned());
        names.sort();
        names.dedup();
        self.public.issue(&names, now, PUBLIC_LIFETIME)
    }
}

impl SiteCertificate {
    pub fn identity(&self) -> Identity {
        Identity {
            certificate: Identity::decode_pem(&self.chain),
            key: Identity::decode_pem(self.key.expose_secret()).into(),
            ca: String::new(),
        }
    }
}

/// Where another host finds a server that listens on `listening` and goes by `names`.
pub(crate) fn address_for_nodes(listening: SocketAddr, names: &[String]) -> Option<Address> {
    let own = (!listening.ip().is_unspecified()).then(|| Address::from(listening));
    let named = |name: &String| {
        let (host, port) = (name.parse().ok()?, listening.port());
        Some(Address { host, port })
    };
    match listening.ip().is_loopback() {
        true => own,
        false => (names.iter().find_map(named).or(own)).or_else(|| named(&host_name()?)),
    }
}

pub(crate) fn host_name() -> Option<String> {
    let name = fs::read_to_string("/proc/sys/kernel/hostname").ok()?;
    Some(name.trim().to_lowercase()).filter(|name| Authority::can_certify(name))
}

pub(crate) fn sealing_context(authority: &str) -> String {
    format!("authority/{authority}")
}

async fn authority(
    db: &Db,
    key: &ApplianceKey,
    name: &str,
    generate: fn(&str, OffsetDateTime) -> Result<Authority, bulkhead_net::Error>,
) -> Result<Authority, StartError> {
    let (secrets, context) = (key.secrets(), sealing_context(name));
    // Browsers refuse two authorities of one name, and a person may trust several appliances.
    let tag = hex::encode(bulkhead_protocol::random_bytes::<4>());
    let subject = format!("Bulkhead {name} CA {tag}");
    let candidate = generate(&subject, OffsetDateTime::now_utc())?;
    let sealed = secrets.seal(&context, candidate.key().expose_secret().as_bytes())?;
    // The first server to get here decides; every later one reads back what it stored.
    let (certificate, sealed): (String, Vec<u8>) = sqlx::query_as(
        "INSERT INTO authorities (name, certificate, sealed_key) VALUES ($1, $2, $3)
         ON CONFLICT (name) DO UPDATE SET name = $1 RETURNING certificate, sealed_key",
    )
    .bind(name)
    .bind(candidate.certificate())
    .bind(sealed)
    .fetch_one(db.pool())
    .await?;
    let key = Identity::decode_pem(&secrets.open(&context, &sealed)?);
    Ok(Authority::load(&certificate, &key.into())?)
}
