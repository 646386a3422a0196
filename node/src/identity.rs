//! The file that makes this host a node, and the renewal of the certificate in it.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use bulkhead_net::{
    Certificate, Identity, SigningRequest,
    cluster::{self, Address, Credentials},
};
use bulkhead_protocol::{NodeId, membership::Enrolment};
use secrecy::SecretString;
use serde::{Deserialize, Serialize};
use time::OffsetDateTime;
use tokio::time::sleep;

use crate::{
    Server,
    error::{Context, Result},
    system::files,
};

const VERSION: u32 = 1;
const MAX_FILE_BYTES: u64 = 64 * 1024;
/// A certificate lasts a year, so a host can be switched off for eleven months.
const RENEWAL_AGE: time::Duration = time::Duration::days(30);
const CHECK_INTERVAL: Duration = Duration::from_secs(3600);
const RETRY_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NodeIdentity {
    version: u32,
    pub identity: Identity,
    /// Where its token said that the server is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub server: Option<Address>,
}

impl NodeIdentity {
    pub fn new(enrolment: Enrolment, key: SecretString, server: Option<Address>) -> Self {
        let Enrolment {
            certificate, ca, ..
        } = enrolment;
        Self {
            version: VERSION,
            identity: Identity {
                certificate,
                key,
                ca,
            },
            server,
        }
    }

    /// Of the node in `dir`.
    pub fn path(dir: &Path) -> PathBuf {
        dir.join("identity.json")
    }

    pub fn read(path: &Path) -> Result<Self> {
        let text = io::read_to_string(io::Read::take(files::open(path)?, MAX_FILE_BYTES));
        // The parser's error could quote the key.
        let read = match serde_json::from_str::<Self>(&text.on("read", path)?) {
            Ok(file) if file.version == VERSION => Ok(file),
            Ok(_) => Err(io::Error::other("it is from another version of Bulkhead")),
            Err(_) => Err(io::Error::other("it is not a node's identity")),
        };
        read.on("read", path)
    }

    /// A crash leaves the old file or the new one.
    pub fn write(&self, path: &Path) -> Result<()> {
        let unfinished = path.with_added_extension("unfinished");
        files::remove_file(&unfinished)?;
        let json = serde_json::to_vec(self).on("write", path)?;
        (files::open_writable(&unfinished)?.write_all(&json)).on("write", &unfinished)?;
        files::publish(&unfinished, path)?;
        let dir = fs::canonicalize(path).on("find", path)?.with_file_name(".");
        files::sync(&dir)
    }

    pub fn certificate(&self) -> Result<Certificate> {
        Ok(Certificate::first(&self.identity.certificate)?)
    }

    pub fn node(&self) -> Option<NodeId> {
        cluster::node_named(self.certificate().ok()?.names.first()?)
    }

    pub fn has_expired(&self, now: OffsetDateTime) -> bool {
        (self.certificate()).is_ok_and(|certificate| certificate.not_after <= now)
    }

    fn is_due(&self, now: OffsetDateTime) -> bool {
        (self.certificate()).is_ok_and(|certificate| certificate.not_before + RENEWAL_AGE <= now)
    }

    /// Replaces the key and the certificate when they are due, in the file at `path` and in
    /// `credentials`. The old ones work until they expire, so a failure at any step loses nothing.
    pub(crate) async fn keep_renewed(
        mut self,
        path: &Path,
        credentials: &Credentials,
        server: &Server,
    ) -> ! {
        loop {
            if !self.is_due(OffsetDateTime::now_utc()) {
                sleep(CHECK_INTERVAL).await;
                continue;
            }
            match self.renew(path, credentials, server).await {
                Ok(()) => tracing::info!("renewed the node's certificate"),
                Err(error) => {
                    let error = error.for_log();
                    tracing::warn!(error, "cannot renew the node's certificate");
                }
            }
            sleep(RETRY_INTERVAL).await;
        }
    }

    async fn renew(
        &mut self,
        path: &Path,
        credentials: &Credentials,
        server: &Server,
    ) -> Result<()> {
        let SigningRequest { request, key } = SigningRequest::generate()?;
        let renewed = Self::new(server.renew(request).await?, key, self.server.clone());
        credentials.replace(&renewed.identity)?;
        renewed.write(path)?;
        *self = renewed;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use axum::{Json, Router, routing::post};
    use bulkhead_net::Authority;
    use bulkhead_protocol::membership::{RENEW_PATH, Renewal};
    use time::Duration;
    use tokio::net::TcpListener;
    use tokio_util::sync::CancellationToken;

    use super::*;

    #[tokio::test]
    async fn a_certificate_that_is_due_is_replaced_with_a_new_key() {
        let (now, node) = (OffsetDateTime::now_utc(), NodeId::random());
        let (then, year) = (now - Duration::days(31), Duration::days(365));
        let authority = std::sync::Arc::new(Authority::generate("test", then).unwrap());
        let issue = |name| authority.issue(&[name], then, year).unwrap();
        let (own, servers) = (
            issue(cluster::node_name(node)),
            issue(cluster::SERVER_NAME.into()),
        );
        let renew = async move |Json(Renewal { request }): Json<Renewal>| {
            let signed = authority.sign(&request, cluster::node_name(node), now, year);
            Json(Enrolment {
                node,
                certificate: signed.unwrap(),
                ca: authority.certificate().into(),
            })
        };
        let site = cluster::server_site(&servers, Router::new().route(RENEW_PATH, post(renew)));
        let (site, listener) = (
            site.unwrap(),
            TcpListener::bind("127.0.0.1:0").await.unwrap(),
        );
        let credentials = Credentials::new(&own).unwrap();
        let server = Server::new(&credentials, listener.local_addr().unwrap().into()).unwrap();

        let old = NodeIdentity {
            version: VERSION,
            identity: own,
            server: None,
        };
        let dir = tempfile::tempdir().unwrap();
        let path = NodeIdentity::path(dir.path());
        let written = async {
            while !path.exists() {
                sleep(std::time::Duration::from_millis(10)).await;
            }
        };
        tokio::select! {
            () = bulkhead_net::serve(listener, move |_| site.clone(), CancellationToken::new()) => {}
            never = old.clone().keep_renewed(&path, &credentials, &server) => never,
            () = written => {}
        }
        let new = NodeIdentity::read(&path).unwrap();
        assert!(old.is_due(now) && !new.is_due(now) && new.node() == Some(node));
        new.identity.check().unwrap();
    }

    #[test]
    fn a_released_file_opens_and_its_ten_year_certificate_is_due_after_a_month() {
        let (now, node) = (OffsetDateTime::now_utc(), NodeId::random());
        let authority = Authority::generate("test", now).unwrap();
        let identity = authority.issue(&[cluster::node_name(node)], now, Duration::days(3650));
        let released = serde_json::json!({ "version": 1, "identity": identity.unwrap() });
        let dir = tempfile::tempdir().unwrap();
        let path = NodeIdentity::path(dir.path());
        fs::write(&path, released.to_string()).unwrap();

        let file = NodeIdentity::read(&path).unwrap();
        assert_eq!(file.node(), Some(node));
        let due = [28, 30].map(|days| file.is_due(now + Duration::days(days)));
        assert_eq!(due, [false, true]);
        assert!(!file.has_expired(now) && file.has_expired(now + Duration::days(3651)));

        file.write(&path).unwrap();
        let written: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        assert_eq!(written, released);
    }
}
