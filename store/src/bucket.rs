//! Reaching an S3-compatible service.
//!
//! The client calls the endpoint and nothing else. Its credentials are always given, so it asks no
//! metadata service for any, and it follows no redirect and no proxy setting of the environment.

use std::{error::Error as StdError, fs, iter, sync::Arc, time::Duration};

use object_store::{
    BackoffConfig, ClientOptions, ObjectStore, RetryConfig,
    aws::AmazonS3Builder,
    client::{HttpClient, HttpConnector},
    path::Path,
    prefix::PrefixStore,
};
use reqwest::Url;
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize, Serializer};

const SYSTEM_CA: &str = "/etc/ssl/certs/ca-certificates.crt";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
/// For one request that hangs. An outage ends them all much sooner.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(120);
/// Rides out a dropped connection or a `SlowDown`, within a second or two.
const RETRIES: RetryConfig = RetryConfig {
    backoff: BackoffConfig {
        init_backoff: Duration::from_millis(50),
        max_backoff: Duration::from_millis(500),
        base: 3.0,
    },
    max_retries: 4,
    retry_timeout: Duration::from_secs(10),
};
const MAX_TEXT_BYTES: usize = 255;
const MAX_CAUSE_CHARS: usize = 400;

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    pub address: Address,
    /// The authorities that vouch for the endpoint, in PEM. Without any, the system's.
    pub ca: Option<String>,
    pub credentials: Credentials,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Address {
    pub endpoint: String,
    pub region: String,
    pub bucket: String,
    /// Goes before every object's name. It may be empty.
    pub prefix: String,
    /// Names the bucket in the host, and not in the path.
    pub virtual_hosted: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Credentials {
    #[serde(serialize_with = "expose")]
    pub key_id: SecretString,
    #[serde(serialize_with = "expose")]
    pub secret: SecretString,
}

/// It never quotes what it was given.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InvalidSettings(&'static str);

fn require(holds: bool, rule: &'static str) -> Result<(), InvalidSettings> {
    holds.then_some(()).ok_or(InvalidSettings(rule))
}

fn consists_of(text: &str, is_allowed: impl Fn(char) -> bool) -> bool {
    (1..=MAX_TEXT_BYTES).contains(&text.len()) && text.chars().all(is_allowed)
}

fn is_word(text: &str) -> bool {
    let is_allowed = |it: char| it.is_ascii_alphanumeric() || "-_.".contains(it);
    consists_of(text, is_allowed) && text.starts_with(char::is_alphanumeric)
}

impl Address {
    /// What requests are sent to, with the bucket in it if that goes in the host.
    fn url(&self) -> Result<Url, InvalidSettings> {
        let word = "a bucket and a region each have up to 255 letters, digits, `-`, `_` and `.`";
        require(is_word(&self.bucket) && is_word(&self.region), word)?;
        let is_path = self.prefix.len() <= MAX_TEXT_BYTES && self.prefix.split('/').all(is_word);
        let path =
            "a prefix has up to 255 letters, digits, `-`, `_` and `.`, with `/` between names";
        require(self.prefix.is_empty() || is_path, path)?;

        let is_bare = |url: &Url| {
            matches!(url.scheme(), "https" | "http")
                && url.as_str() == format!("{}/", url.origin().ascii_serialization())
        };
        let url = Url::parse(&self.endpoint).ok().filter(is_bare);
        let mut url = url.ok_or(InvalidSettings(
            "the endpoint is `https://HOST[:PORT]`, with no path, user or password",
        ))?;
        if self.virtual_hosted {
            let host = url.domain().map(|name| format!("{}.{name}", self.bucket));
            let is_set = host.is_some_and(|host| url.set_host(Some(&host)).is_ok());
            require(
                is_set,
                "a virtual-hosted bucket needs an endpoint with a name",
            )?;
        }
        Ok(url)
    }
}

impl Credentials {
    /// Reads one profile of an AWS credentials file, or the same two names as shell variables.
    pub fn parse(file: &str) -> Result<Self, InvalidSettings> {
        let values = |wanted: &str| -> Vec<&str> {
            let pairs = file.lines().filter_map(|line| line.split_once('='));
            let is_wanted = |name: &str| {
                let name = name.trim_start_matches('\u{feff}').trim();
                (name.trim_start_matches("export ")).eq_ignore_ascii_case(wanted)
            };
            let values = pairs.filter(|(name, _)| is_wanted(name));
            (values.map(|(_, value)| value.trim().trim_matches(['"', '\'']))).collect()
        };
        let lasting = "credentials with a session token expire; give a key that does not";
        require(values("aws_session_token").is_empty(), lasting)?;
        match (
            &*values("aws_access_key_id"),
            &*values("aws_secret_access_key"),
        ) {
            (&[key_id], &[secret]) => Ok(Self {
                key_id: key_id.into(),
                secret: secret.into(),
            }),
            _ => Err(InvalidSettings(
                "it needs one line `aws_access_key_id = …` and one line `aws_secret_access_key = …`",
            )),
        }
    }

    fn exposed(&self) -> [&str; 2] {
        [self.key_id.expose_secret(), self.secret.expose_secret()]
    }
}

fn expose<S: Serializer>(secret: &SecretString, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(secret.expose_secret())
}

#[derive(Debug)]
struct Connector(reqwest::Client);

impl HttpConnector for Connector {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.0.clone()))
    }
}

pub(crate) fn open(settings: &Settings) -> Result<Arc<dyn ObjectStore>, InvalidSettings> {
    let (address, url) = (&settings.address, settings.address.url()?);
    let [key_id, secret] = settings.credentials.exposed();
    let is_printable = |text| consists_of(text, |it| it.is_ascii_graphic());
    let printable = "an access key's id and secret each have 1 to 255 printable characters";
    require(is_printable(key_id) && is_printable(secret), printable)?;

    let ca = (settings.ca.clone()).or_else(|| fs::read_to_string(SYSTEM_CA).ok());
    let http = ca.and_then(|ca| {
        // Transfers do not hold each other up when each has a connection.
        let http = bulkhead_net::http1_client(&ca).ok()?;
        let http = http.https_only(url.scheme() == "https");
        let http = http.connect_timeout(CONNECT_TIMEOUT);
        http.timeout(REQUEST_TIMEOUT).build().ok()
    });
    let http = http.ok_or(InvalidSettings(
        "found no certificate authority in PEM form to trust",
    ))?;
    let bucket = AmazonS3Builder::new()
        .with_endpoint(url.origin().ascii_serialization())
        .with_virtual_hosted_style_request(address.virtual_hosted)
        .with_region(&address.region)
        .with_bucket_name(&address.bucket)
        .with_access_key_id(key_id)
        .with_secret_access_key(secret)
        .with_http_connector(Connector(http))
        .with_retry(RETRIES)
        // Not every service has it.
        .with_disable_bulk_delete(true)
        .build()
        .or(Err(InvalidSettings("these settings name no bucket")))?;
    let prefix = Path::from(&*address.prefix);
    Ok(Arc::new(PrefixStore::new(bucket, prefix)))
}

/// Why a call failed. A service's error document quotes the request, so only its code is kept.
pub(crate) fn describe(error: &(dyn StdError + 'static), credentials: &Credentials) -> String {
    let chain = iter::successors(Some(error), |&error| error.source());
    let mut text = chain.last().unwrap_or(error).to_string();
    if let Some((status, document)) = text.split_once('<') {
        let code = document.split_once("Code>").map_or("", |(_, rest)| rest);
        let code = code.split('<').next().unwrap_or_default();
        text = format!("{status}{code}");
    }
    for secret in credentials.exposed() {
        text = text.replace(secret, "***");
    }
    let text = text.chars().filter(|it| !it.is_control());
    text.take(MAX_CAUSE_CHARS).collect()
}

#[cfg(test)]
mod tests {
    use std::io;

    use super::*;

    fn address(endpoint: &str, virtual_hosted: bool) -> Address {
        Address {
            endpoint: endpoint.into(),
            region: "here".into(),
            bucket: "snapshots".into(),
            prefix: "sites/one".into(),
            virtual_hosted,
        }
    }

    #[test]
    fn an_endpoint_is_an_origin_and_nothing_more() {
        let url = |endpoint, in_host| address(endpoint, in_host).url().map(String::from);
        let plain = url("https://S3.test:9000/", false);
        assert_eq!(plain.unwrap(), "https://s3.test:9000/");
        let hosted = url("https://s3.test", true);
        assert_eq!(hosted.unwrap(), "https://snapshots.s3.test/");
        assert!(url("https://192.0.2.1", true).is_err());
        for endpoint in [
            "s3.test",
            "s3://snapshots",
            "https://s3.test/snapshots",
            "https://s3.test?x",
            "https://me:hunter2@s3.test",
        ] {
            assert!(url(endpoint, false).is_err(), "{endpoint}");
        }
        for prefix in ["/a", "a/", "a//b", "..", "a b"] {
            let (prefix, address) = (prefix.to_owned(), address("https://s3.test", false));
            assert!(Address { prefix, ..address }.url().is_err());
        }
    }

    #[test]
    fn credentials_are_read_in_both_usual_forms_and_never_guessed() {
        let profile = "[default]\r\naws_access_key_id = id\r\naws_secret_access_key = a=b\r\n";
        let shell = "\u{feff}export AWS_ACCESS_KEY_ID=id\nAWS_SECRET_ACCESS_KEY='a=b'";
        for file in [profile, shell] {
            assert_eq!(Credentials::parse(file).unwrap().exposed(), ["id", "a=b"]);
        }
        for file in [
            "",
            "aws_access_key_id = id",
            &profile.repeat(2),
            &format!("{profile}aws_session_token = t"),
        ] {
            assert!(Credentials::parse(file).is_err(), "{file}");
        }
    }

    #[test]
    fn a_refusal_shows_its_code_and_no_credential() {
        let credentials = Credentials {
            key_id: "AKIAEXAMPLE".into(),
            secret: "hunter2".into(),
        };
        let describe = |text| describe(&io::Error::other(text), &credentials);
        let document = "403: <?xml version=\"1.0\"?><Error><Code>SignatureDoesNotMatch</Code>\
                        <AWSAccessKeyId>AKIAEXAMPLE</AWSAccessKeyId></Error>";
        assert_eq!(describe(document), "403: SignatureDoesNotMatch");
        assert_eq!(describe("403: no key AKIAEXAMPLE"), "403: no key ***");
    }
}
