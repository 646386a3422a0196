//! Certificates and keys in PEM form, and the rustls configurations made from them.

use std::sync::Arc;

use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    crypto::{CryptoProvider, aws_lc_rs},
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{NoClientAuth, WebPkiClientVerifier},
    sign::CertifiedKey,
};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize, Serializer};

use crate::Error;

pub(crate) const H2: &[u8] = b"h2";
const PROTOCOLS: [&[u8]; 2] = [H2, b"http/1.1"];

/// Who one end of a connection is, and whom it trusts. Serialising it writes out the key.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Identity {
    /// The chain, starting with this end's own certificate.
    pub certificate: String,
    #[serde(serialize_with = "expose")]
    pub key: SecretString,
    /// The authority that peers' certificates must come from.
    pub ca: String,
}

fn expose<S: Serializer>(key: &SecretString, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(key.expose_secret())
}

impl Identity {
    /// The text of a PEM file, also as Windows saves it: with a byte order mark, or in UTF-16.
    pub fn decode_pem(file: &[u8]) -> String {
        // PEM is ASCII, and both only add bytes that are not.
        let ascii = file.iter().filter(|&&byte| byte != 0 && byte.is_ascii());
        ascii.copied().map(char::from).collect()
    }

    /// Whether a server could present this certificate with this key.
    pub fn check(&self) -> Result<(), Error> {
        self.server_config(false).map(drop)
    }

    pub fn server_config(&self, verify_clients: bool) -> Result<ServerConfig, Error> {
        let verifier = if verify_clients {
            WebPkiClientVerifier::builder_with_provider(roots(&self.ca)?, provider()).build()?
        } else {
            Arc::new(NoClientAuth)
        };
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_single_cert(certificates(&self.certificate)?, self.private_key()?)
            .map_err(|error| match error {
                rustls::Error::InconsistentKeys(_) => Error::KeyMismatch,
                error => error.into(),
            })?;
        config.alpn_protocols = PROTOCOLS.map(Vec::from).into();
        Ok(config)
    }

    pub(crate) fn certified_key(&self) -> Result<CertifiedKey, Error> {
        let (chain, key) = (certificates(&self.certificate)?, self.private_key()?);
        Ok(CertifiedKey::from_der(chain, key, &provider())?)
    }

    fn private_key(&self) -> Result<PrivateKeyDer<'static>, Error> {
        let pem = Self::decode_pem(self.key.expose_secret().as_bytes());
        PrivateKeyDer::from_pem_slice(pem.as_bytes()).or(Err(Error::Pem("unencrypted private key")))
    }
}

/// Trusts only the authorities in `ca` (PEM).
pub fn client_config(ca: &str, own: Option<&Identity>) -> Result<ClientConfig, Error> {
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots(ca)?);
    let mut config = match own {
        Some(own) => {
            builder.with_client_auth_cert(certificates(&own.certificate)?, own.private_key()?)?
        }
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = PROTOCOLS.map(Vec::from).into();
    Ok(config)
}

pub(crate) fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

fn certificates(pem: &str) -> Result<Vec<CertificateDer<'static>>, Error> {
    CertificateDer::pem_slice_iter(Identity::decode_pem(pem.as_bytes()).as_bytes())
        .collect::<Result<Vec<_>, _>>()
        .ok()
        .filter(|chain| !chain.is_empty())
        .ok_or(Error::Pem("certificate"))
}

fn roots(pem: &str) -> Result<Arc<RootCertStore>, Error> {
    let mut roots = RootCertStore::empty();
    // A system's bundle may hold a certificate too old to parse beside the one that matters.
    match roots.add_parsable_certificates(certificates(pem)?) {
        (0, _) => Err(Error::Pem("certificate")),
        _ => Ok(Arc::new(roots)),
    }
}
