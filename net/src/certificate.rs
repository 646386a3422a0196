//! Reading the certificate files that people upload.

use std::net::IpAddr;

use rustls::pki_types::{CertificateDer, pem::PemObject};
use time::OffsetDateTime;
use x509_parser::{extensions::GeneralName, parse_x509_certificate};

use crate::{Error, Identity};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Certificate {
    pub der: Vec<u8>,
    pub subject: String,
    pub issuer: String,
    /// The host names and addresses that it is for.
    pub names: Vec<String>,
    pub not_before: OffsetDateTime,
    pub not_after: OffsetDateTime,
}

impl Certificate {
    /// All that a PEM file has, or the one in a DER file, which is what Windows exports by default.
    pub fn read_all(file: &[u8]) -> Result<Vec<Self>, Error> {
        if let Some(certificate) = Self::parse(file) {
            return Ok(vec![certificate]);
        }
        CertificateDer::pem_slice_iter(Identity::decode_pem(file).as_bytes())
            .map(|der| Self::parse(&der.ok()?))
            .collect::<Option<Vec<_>>>()
            .filter(|all| !all.is_empty())
            .ok_or(Error::Pem("certificate"))
    }

    pub fn first(pem: &str) -> Result<Self, Error> {
        let first = Self::read_all(pem.as_bytes())?.into_iter().next();
        first.ok_or(Error::Pem("certificate"))
    }

    pub fn pem(&self) -> String {
        let lines = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
        pem::encode_config(&pem::Pem::new("CERTIFICATE", &*self.der), lines)
    }

    /// This one, then its issuer among `others`, and so on. The rest are left out.
    pub fn chain<'a>(&'a self, others: &'a [Self]) -> Vec<&'a Self> {
        let (mut chain, mut last) = (vec![self], self);
        while let Some(issuer) =
            (others.iter()).find(|other| other.subject == last.issuer && !chain.contains(other))
        {
            chain.push(issuer);
            last = issuer;
        }
        chain
    }

    pub(crate) fn parse(der: &[u8]) -> Option<Self> {
        let (rest, parsed) = parse_x509_certificate(der).ok()?;
        let alternatives = parsed.subject_alternative_name().ok()?;
        let names = alternatives.iter().flat_map(|all| &all.value.general_names);
        rest.is_empty().then(|| Self {
            der: der.to_vec(),
            subject: parsed.subject().to_string(),
            issuer: parsed.issuer().to_string(),
            names: names.filter_map(host).collect(),
            not_before: parsed.validity().not_before.to_datetime(),
            not_after: parsed.validity().not_after.to_datetime(),
        })
    }
}

fn host(name: &GeneralName<'_>) -> Option<String> {
    match *name {
        GeneralName::DNSName(name) => Some(name.to_owned()),
        GeneralName::IPAddress(bytes) => {
            let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
            let address = v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from));
            address.ok().map(|address| address.to_string())
        }
        _ => None,
    }
}
