//! The certificate that browsers and apps are shown.
//!
//! One that the operator uploads comes before the configuration's, which comes before the one
//! that the appliance issues to itself. An upload holds from the next connection on.

use std::sync::Mutex;

use aws_lc_rs::digest::{SHA256, digest};
use bulkhead_net::{Authority, Certificate, Identity, SigningRequest, SiteKey};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::{FromRow, PgConnection};
use time::{Duration, OffsetDateTime, serde::rfc3339};
use utoipa::ToSchema;

use super::trust;
use crate::{
    Actor, App, Config, Error, Result, Right,
    app::locked,
    audit::{self, Chain, Entry},
};

const WARN_BEFORE: Duration = Duration::days(30);
const MAX_NAMES: usize = 100;
const KEY_CONTEXT: &str = "site-certificate";
const INSTALLED: &str = "installed";
const REQUESTED: &str = "requested";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = CertificateSource)]
pub enum Source {
    /// By the appliance's own authority, which renews it.
    SelfIssued,
    Configured,
    Uploaded,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Validity {
    NotYetValid,
    Valid,
    /// Within 30 days.
    Expiring,
    Expired,
}

#[derive(Debug, Clone, Serialize, ToSchema)]
#[schema(as = Certificate)]
pub struct CertificateInfo {
    pub subject: String,
    pub issuer: String,
    pub names: Vec<String>,
    #[serde(with = "rfc3339")]
    pub not_before: OffsetDateTime,
    #[serde(with = "rfc3339")]
    pub not_after: OffsetDateTime,
    pub sha256: String,
    pub validity: Validity,
}

#[derive(Debug, Serialize, ToSchema)]
#[schema(as = CertificateStatus)]
pub struct Status {
    pub source: Source,
    /// Null while it is self-issued.
    pub certificate: Option<CertificateInfo>,
    /// The signing request that waits for its certificate.
    pub request: Option<Request>,
    /// The appliance's own authority, in PEM form.
    pub appliance_ca: String,
    /// About this certificate and the trusted authorities.
    pub warnings: Vec<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum KeyType {
    /// 3072 bits. Every authority signs these.
    #[default]
    Rsa,
    /// P-256.
    Ecdsa,
}

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = NewSigningRequest)]
pub struct NewRequest {
    /// Host names and IP addresses.
    pub names: Vec<String>,
    #[serde(default)]
    pub key_type: KeyType,
}

#[derive(Debug, Serialize, ToSchema, FromRow)]
#[schema(as = SigningRequest)]
pub struct Request {
    pub names: Vec<String>,
    pub pem: String,
    #[serde(with = "rfc3339")]
    pub created_at: OffsetDateTime,
}

#[derive(Debug, FromRow)]
struct Stored {
    #[sqlx(flatten)]
    public: Request,
    sealed_key: Vec<u8>,
}

/// What this server has loaded.
#[derive(Debug)]
pub struct Loaded {
    configured: Option<String>,
    /// Locked while it is read from the database, so that an older one never replaces a newer.
    loading: tokio::sync::Mutex<Option<String>>,
    uploaded: Mutex<Option<SiteKey>>,
    pub(crate) trusted: Mutex<Vec<String>>,
}

impl Loaded {
    pub(crate) fn new(config: &Config) -> Self {
        let configured = config.certificate.as_ref();
        Self {
            configured: configured.map(|given| Identity::decode_pem(&given.chain)),
            loading: tokio::sync::Mutex::default(),
            uploaded: Mutex::default(),
            trusted: Mutex::default(),
        }
    }

    pub(crate) fn uploaded(&self) -> Option<SiteKey> {
        locked(&self.uploaded).clone()
    }
}

impl CertificateInfo {
    pub(super) fn new(certificate: &Certificate, now: OffsetDateTime) -> Self {
        let (not_before, not_after) = (certificate.not_before, certificate.not_after);
        Self {
            subject: certificate.subject.clone(),
            issuer: certificate.issuer.clone(),
            names: certificate.names.clone(),
            not_before,
            not_after,
            sha256: hex::encode(digest(&SHA256, &certificate.der)),
            validity: match not_after - now {
                _ if now < not_before => Validity::NotYetValid,
                left if left.is_negative() => Validity::Expired,
                left if left < WARN_BEFORE => Validity::Expiring,
                _ => Validity::Valid,
            },
        }
    }

    pub(super) fn first_in(pem: &str, now: OffsetDateTime) -> Result<Self> {
        let all = Certificate::read_all(pem.as_bytes()).map_err(Error::internal)?;
        let first = all.first().map(|first| Self::new(first, now));
        first.ok_or_else(|| Error::internal("a stored chain is empty"))
    }

    /// Completes a sentence about it, unless all is well.
    fn concern(&self) -> Option<String> {
        let (start, end) = (self.not_before.date(), self.not_after.date());
        match self.validity {
            Validity::Valid => None,
            Validity::NotYetValid => Some(format!("is not valid until {start}")),
            Validity::Expiring => Some(format!("expires on {end}")),
            Validity::Expired => Some(format!("expired on {end}")),
        }
    }
}

pub async fn status(app: &App, actor: &Actor) -> Result<Status> {
    let authorities = trust::list(app, actor).await?;
    let (source, chain) = match (stored(app, INSTALLED).await?, &app.certificate.configured) {
        (Some(uploaded), _) => (Source::Uploaded, Some(uploaded.public.pem)),
        (None, Some(configured)) => (Source::Configured, Some(configured.clone())),
        (None, None) => (Source::SelfIssued, None),
    };
    let now = OffsetDateTime::now_utc();
    let certificate = chain.map(|chain| CertificateInfo::first_in(&chain, now));
    let certificate = certificate.transpose()?;

    let own = certificate.iter().map(|c| ("HTTPS certificate".into(), c));
    let trusted = (authorities.iter()).map(|c| (format!("trusted authority {}", c.subject), c));
    let warn =
        |(what, info): (String, &CertificateInfo)| Some(format!("The {what} {}.", info.concern()?));
    let lacks = |name: &String| certificate.iter().any(|c| !c.names.contains(name));
    let uncovered = crate::ports::wildcard(app).filter(lacks).map(|name| {
        format!("The HTTPS certificate does not cover {name}, so sandboxes' hosts are not trusted.")
    });
    Ok(Status {
        warnings: own
            .chain(trusted)
            .filter_map(warn)
            .chain(uncovered)
            .collect(),
        source,
        certificate,
        request: stored(app, REQUESTED).await?.map(|stored| stored.public),
        appliance_ca: app.authorities.public.certificate().to_owned(),
    })
}

/// Makes a key that never leaves the appliance. It replaces that of an earlier request.
pub async fn request(app: &App, actor: &Actor, new: NewRequest) -> Result<Request> {
    actor.require(Right::Operate)?;
    let names: Vec<_> = new.names.iter().map(|n| n.trim().to_lowercase()).collect();
    let refuse = |detail: String| Err(Error::invalid(detail).in_field("names"));
    if !(1..=MAX_NAMES).contains(&names.len()) {
        return refuse(format!("give from 1 to {MAX_NAMES} `names`"));
    }
    if let Some(name) = names.iter().find(|name| !Authority::can_certify(name)) {
        return refuse(format!("{name:?} is neither a host name nor an IP address"));
    }
    let (subjects, rsa) = (names.clone(), new.key_type == KeyType::Rsa);
    let made = tokio::task::spawn_blocking(move || SigningRequest::for_site(subjects, rsa)).await;
    let made = made.map_err(Error::internal)?.map_err(Error::internal)?;

    let mut tx = app.db.system().await?;
    let request = store(app, &mut tx, REQUESTED, &made.request, &names, &made.key).await?;
    let entry = Entry::new("certificate.request", "https").detail(json!({ "names": names }));
    audit::record(app, &mut tx, Chain::Operator, actor, entry).await?;
    tx.commit().await?;
    Ok(request)
}

/// `chain` has the certificate and its intermediates, in any order. Without a `key`, it must be
/// for the key of the waiting request or, as a renewal, for that of the last upload.
pub async fn install(app: &App, actor: &Actor, chain: &[u8], key: Option<&[u8]>) -> Result<Status> {
    actor.require(Right::Operate)?;
    let certificates = trust::read("chain", chain)?;
    let mut keys = Vec::from_iter(key.map(|key| (None, Identity::decode_pem(key).into())));
    for kind in [REQUESTED, INSTALLED].into_iter().filter(|_| key.is_none()) {
        if let Some(stored) = stored(app, kind).await? {
            keys.push((Some(kind), stored.key(app)?));
        }
    }
    let mut matches = keys.into_iter().map(|(kind, key)| {
        Ok::<_, Error>(match_key(&certificates, &key)?.map(|(leaf, pem)| (kind, key, leaf, pem)))
    });
    let (kind, key, leaf, pem) = matches.find_map(Result::transpose).ok_or_else(|| {
        let detail = match key {
            Some(_) => "the private key belongs to none of these certificates",
            None => "this certificate is not for the waiting signing request; give its private key",
        };
        Error::invalid(detail).in_field("key")
    })??;
    let info = CertificateInfo::new(leaf, OffsetDateTime::now_utc());
    check_usable(&info).map_err(|error| error.in_field("chain"))?;

    let mut tx = app.db.system().await?;
    if kind == Some(REQUESTED) {
        discard(&mut tx, REQUESTED).await?;
    }
    store(app, &mut tx, INSTALLED, &pem, &info.names, &key).await?;
    let entry = Entry::new("certificate.install", "https").detail(json!(info));
    audit::record(app, &mut tx, Chain::Operator, actor, entry).await?;
    tx.commit().await?;
    reload(app).await?;
    status(app, actor).await
}

/// Goes back to the configuration's certificate, or to a self-issued one.
pub async fn remove(app: &App, actor: &Actor) -> Result<()> {
    actor.require(Right::Operate)?;
    let mut tx = app.db.system().await?;
    if !discard(&mut tx, INSTALLED).await? {
        return Err(Error::not_found("uploaded certificate"));
    }
    let entry = Entry::new("certificate.remove", "https");
    audit::record(app, &mut tx, Chain::Operator, actor, entry).await?;
    tx.commit().await?;
    reload(app).await
}

/// Picks up an upload or a trusted authority, whichever server took it.
pub(crate) async fn reload(app: &App) -> Result<()> {
    let mut loaded = app.certificate.loading.lock().await;
    let stored = stored(app, INSTALLED).await?;
    let chain = stored.as_ref().map(|stored| stored.public.pem.clone());
    if chain != *loaded {
        let load = |stored: Stored| {
            SiteKey::new(&stored.public.pem, &stored.key(app)?).map_err(Error::internal)
        };
        *locked(&app.certificate.uploaded) = stored.map(load).transpose()?;
        *loaded = chain;
    }
    trust::reload(app).await
}

/// The certificate that `key` belongs to, and the chain from it in PEM form.
fn match_key<'a>(
    certificates: &'a [Certificate],
    key: &SecretString,
) -> Result<Option<(&'a Certificate, String)>> {
    for leaf in certificates {
        let chain = leaf.chain(certificates).into_iter();
        let pem: String = chain.map(Certificate::pem).collect();
        match SiteKey::new(&pem, key) {
            Ok(_) => return Ok(Some((leaf, pem))),
            Err(bulkhead_net::Error::KeyMismatch) => {}
            Err(bulkhead_net::Error::Tls(cause)) => {
                let detail = format!("this certificate or its key cannot be used: {cause}");
                return Err(Error::invalid(detail).in_field("chain"));
            }
            Err(error) => return Err(Error::invalid(error.to_string()).in_field("key")),
        }
    }
    Ok(None)
}

/// Refuses what every browser would.
fn check_usable(info: &CertificateInfo) -> Result<()> {
    match info.concern() {
        Some(concern) if info.validity != Validity::Expiring => {
            Err(Error::invalid(format!("this certificate {concern}")))
        }
        _ if info.names.is_empty() => Err(Error::invalid(
            "this certificate has no subject alternative name, so it is valid for no host",
        )),
        _ => Ok(()),
    }
}

impl Stored {
    fn key(&self, app: &App) -> Result<SecretString> {
        let secrets = app.appliance_key.secrets();
        Ok(Identity::decode_pem(&secrets.open(KEY_CONTEXT, &self.sealed_key)?).into())
    }
}

async fn stored(app: &App, kind: &str) -> Result<Option<Stored>> {
    let query = sqlx::query_as("SELECT * FROM site_certificates WHERE kind = $1").bind(kind);
    Ok(query.fetch_optional(&mut *app.db.lookup().await?).await?)
}

async fn store(
    app: &App,
    db: &mut PgConnection,
    kind: &str,
    pem: &str,
    names: &[String],
    key: &SecretString,
) -> Result<Request> {
    let secrets = app.appliance_key.secrets();
    let sealed = secrets.seal(KEY_CONTEXT, key.expose_secret().as_bytes())?;
    let query = sqlx::query_as(
        "INSERT INTO site_certificates VALUES ($1, $2, $3, $4)
         ON CONFLICT (kind) DO UPDATE SET pem = $2, names = $3, sealed_key = $4, created_at = now()
         RETURNING *",
    );
    let query = query.bind(kind).bind(pem).bind(names).bind(sealed);
    Ok(query.fetch_one(db).await?)
}

async fn discard(db: &mut PgConnection, kind: &str) -> Result<bool> {
    let query = sqlx::query("DELETE FROM site_certificates WHERE kind = $1").bind(kind);
    Ok(query.execute(db).await?.rows_affected() > 0)
}
