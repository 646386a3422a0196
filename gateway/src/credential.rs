//! A pass from the server, made ready for as many requests as it serves.

use bulkhead_protocol::gateway::{Pass, Secret};
use hyper::header::{HeaderName, HeaderValue};

use crate::{failure::Failure, http::Redactor};

pub struct Credential {
    pub headers: Vec<(HeaderName, HeaderValue)>,
    /// Each response gets a clone.
    pub redactor: Redactor,
    pub visible_tools: Option<Vec<String>>,
}

impl Credential {
    pub fn of(pass: Pass) -> Result<Self, Failure> {
        let header = |(name, value): &(String, Secret)| {
            let mut value = HeaderValue::try_from(value.expose()).ok()?;
            value.set_sensitive(true);
            Some((HeaderName::try_from(name).ok()?, value))
        };
        let headers: Option<_> = pass.headers.iter().map(header).collect();
        let unfit = || Failure::upstream("the connector's credential does not fit in a header");
        Ok(Self {
            headers: headers.ok_or_else(unfit)?,
            redactor: Redactor::new(&pass.redact),
            visible_tools: pass.visible_tools,
        })
    }
}
