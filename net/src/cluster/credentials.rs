//! An identity whose certificate can be replaced while it is in use.

use std::sync::{Arc, PoisonError, RwLock};

use rustls::{
    ClientConfig, ServerConfig, SignatureScheme,
    client::ResolvesClientCert,
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};

use crate::{Error, Identity, client_config};

/// Its clones share the certificate. Connections that are open stay so when it is replaced.
#[derive(Debug, Clone)]
pub struct Credentials {
    client: ClientConfig,
    server: ServerConfig,
    current: Arc<Current>,
}

#[derive(Debug)]
struct Current(RwLock<Arc<CertifiedKey>>);

impl Credentials {
    pub fn new(identity: &Identity) -> Result<Self, Error> {
        let current = Arc::new(Current(RwLock::new(identity.certified_key()?.into())));
        let mut client = client_config(&identity.ca, None)?;
        client.client_auth_cert_resolver = current.clone();
        // A resumed session would go on under the certificate that it began with.
        client.resumption = rustls::client::Resumption::disabled();
        let mut server = identity.server_config(true)?;
        server.cert_resolver = current.clone();
        Ok(Self {
            client,
            server,
            current,
        })
    }

    /// The authority stays as it was.
    pub fn replace(&self, identity: &Identity) -> Result<(), Error> {
        let key = identity.certified_key()?.into();
        *(self.current.0.write()).unwrap_or_else(PoisonError::into_inner) = key;
        Ok(())
    }

    pub(super) fn client_config(&self) -> ClientConfig {
        self.client.clone()
    }

    pub(super) fn server_config(&self) -> ServerConfig {
        self.server.clone()
    }
}

impl Current {
    fn get(&self) -> Arc<CertifiedKey> {
        (self.0.read().unwrap_or_else(PoisonError::into_inner)).clone()
    }
}

impl ResolvesClientCert for Current {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        Some(self.get())
    }

    fn has_certs(&self) -> bool {
        true
    }
}

impl ResolvesServerCert for Current {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.get())
    }
}
