//! Calls to the public API.

use std::{env, fmt, fs, path::Path};

use anyhow::{Context, Result, ensure};
use bulkhead_net::Identity;
use bulkhead_protocol::SandboxId;
use reqwest::{Body, Method, RequestBuilder, Response, StatusCode, Upgraded, Url};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio_util::io::ReaderStream;

use super::{event_stream::EventStream, output::printable, terminal::stdin_body};

const READ_BYTES: usize = 256 << 10;

#[derive(Debug)]
pub struct Client {
    http: reqwest::Client,
    url: Url,
    key: SecretString,
    ca: String,
    /// For root: the directory of the admin socket.
    socket_dir: Option<fs::File>,
}

impl Client {
    /// `ca` is the PEM of the authority that signed the server's certificate.
    pub fn new(url: &str, key: SecretString, ca: &str) -> Result<Self> {
        let url = Url::parse(url)
            .ok()
            .filter(|url| url.scheme() == "https" && url.path() == "/");
        let is_one_word = key.expose_secret().chars().all(|c| c.is_ascii_graphic());
        ensure!(
            is_one_word,
            "BULKHEAD_API_KEY holds a character that no key has: copy it again"
        );
        Ok(Self {
            url: url.context("BULKHEAD_URL must look like https://HOST:PORT, with no path")?,
            http: bulkhead_net::client(ca)
                .context("BULKHEAD_CA is unusable")?
                .build()?,
            key,
            ca: ca.to_owned(),
            socket_dir: None,
        })
    }

    /// For the routes of `/v1/admin` that the admin socket has too.
    pub(super) fn as_root(data_dir: &Path) -> Result<Self> {
        let (http, dir) = crate::admin::Client::new(data_dir).socket()?;
        Ok(Self {
            http,
            url: "http://admin/".parse()?,
            key: SecretString::default(),
            ca: String::new(),
            socket_dir: Some(dir),
        })
    }

    /// The same, for [`Call::upgrade`].
    pub(super) fn for_upgrades(&self) -> Result<Self> {
        Ok(Self {
            http: bulkhead_net::http1_client(&self.ca)?.build()?,
            url: self.url.clone(),
            key: self.key.clone(),
            ca: self.ca.clone(),
            socket_dir: None,
        })
    }

    pub fn from_env() -> Result<Self> {
        let setting = |name| {
            env::var(name)
                .ok()
                .map(|value| value.trim().to_owned())
                .filter(|value| !value.is_empty())
                .with_context(|| {
                    format!(
                        "{name} is not set: source the appliance's client.env, or ask its admin"
                    )
                })
        };
        let (url, key) = (setting("BULKHEAD_URL")?, setting("BULKHEAD_API_KEY")?);
        let path = setting("BULKHEAD_CA")?;
        let ca = fs::read(&path).with_context(|| format!("cannot read BULKHEAD_CA, {path}"))?;
        Self::new(&url, key.into(), &Identity::decode_pem(&ca))
    }

    /// Proves that a real sandbox runs a command.
    pub async fn smoke_test(&self) -> Result<()> {
        // The lifetime ends one that an interrupted start leaves behind.
        let settings = json!({ "rolling_snapshots": false, "max_lifetime_s": 900 });
        let sandbox = self.create(&settings).await?;
        let command = json!({ "command": "echo $((6 * 7))" });
        let ran = self
            .sandbox(Method::POST, sandbox, "commands")
            .json(&command)
            .value()
            .await;
        let deleted = self.delete(sandbox).await;
        let result = ran?;
        ensure!(
            result["stdout"] == "42\n",
            "a sandbox's first command went wrong: {result}"
        );
        deleted
    }

    pub(super) async fn create(&self, body: &Value) -> Result<SandboxId> {
        let sandbox = self
            .call(Method::POST, &["sandboxes"])
            .json(body)
            .value()
            .await?;
        Ok(SandboxId::deserialize(&sandbox["id"])?)
    }

    pub(super) async fn delete(&self, sandbox: SandboxId) -> Result<()> {
        let deleted = self.sandbox(Method::DELETE, sandbox, "").send().await;
        deleted
            .map(drop)
            .with_context(|| format!("cannot delete sandbox {sandbox}"))
    }

    /// A call under `/v1`. Each segment is escaped, so a name stays a name.
    pub(super) fn call(&self, method: Method, segments: &[&str]) -> Call {
        let mut url = self.url.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            let admin = self.socket_dir.as_ref().map(|_| "admin");
            path.clear().push("v1").extend(admin).extend(segments);
        }
        Call(
            self.http
                .request(method, url)
                .bearer_auth(self.key.expose_secret()),
        )
    }

    /// A call to one of a sandbox's routes.
    pub(super) fn sandbox(&self, method: Method, id: SandboxId, route: &str) -> Call {
        let mut segments = vec!["sandboxes", id.as_str()];
        segments.extend(route.split_terminator('/'));
        self.call(method, &segments)
    }
}

#[derive(Debug)]
pub struct Call(RequestBuilder);

impl Call {
    /// Adds a query parameter, unless it is `None`.
    pub fn query(self, name: &str, value: impl Serialize) -> Self {
        Self(self.0.query(&[(name, value)]))
    }

    pub fn json(self, body: &Value) -> Self {
        Self(self.0.json(body))
    }

    pub fn stdin(self) -> Self {
        Self(self.0.body(stdin_body()))
    }

    /// `bytes` is its size. Pipes and files in /proc claim to be empty, and are sent without one.
    pub fn file(self, file: tokio::fs::File, bytes: u64) -> Self {
        let body = Body::wrap_stream(ReaderStream::with_capacity(file, READ_BYTES));
        Self(match bytes {
            0 => self.0.body(body),
            _ => self.0.body(body).header("content-length", bytes),
        })
    }

    /// Fails with a [`Problem`] if the server refuses.
    pub async fn send(self) -> Result<Response> {
        let response = self.0.send().await;
        let url = response.as_ref().err().and_then(reqwest::Error::url);
        let unreachable = match url.is_some_and(|url| url.scheme() == "http") {
            true => "cannot reach the appliance on this host",
            false => "cannot reach the appliance at BULKHEAD_URL",
        };
        let response = response.map_err(reqwest::Error::without_url);
        let response = response.context(unreachable)?;
        let status = response.status();
        if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
            return Ok(response);
        }
        let problem = response.json::<Problem>().await.ok();
        Err(problem
            .with_context(|| format!("the server answered {status}"))?
            .into())
    }

    pub async fn value(self) -> Result<Value> {
        self.send()
            .await?
            .json()
            .await
            .context("cannot read the server's answer")
    }

    /// The items of every page of a list.
    pub async fn items(self) -> Result<Vec<Value>> {
        #[derive(Deserialize)]
        struct Page {
            items: Vec<Value>,
            next: Option<String>,
        }

        let (mut items, mut cursor) = (Vec::new(), None);
        loop {
            let call = Self(self.0.try_clone().context("cannot repeat the call")?);
            let page = Page::deserialize(call.query("cursor", cursor).value().await?)?;
            items.extend(page.items);
            cursor = page.next;
            if cursor.is_none() {
                return Ok(items);
            }
        }
    }

    pub async fn upgrade(self, protocol: &str) -> Result<Upgraded> {
        let request = self.0.header("connection", "upgrade");
        let response = Self(request.header("upgrade", protocol)).send().await?;
        let upgraded = response.upgrade().await;
        upgraded.context("the connection was not upgraded; is a proxy in the way?")
    }

    pub async fn events(self) -> Result<EventStream> {
        let call = Self(self.0.header("accept", "text/event-stream"));
        call.send().await.map(EventStream::new)
    }
}

/// The server's reason for refusing a call.
#[derive(Debug, Deserialize)]
pub struct Problem {
    code: String,
    detail: String,
}

impl Problem {
    pub fn is(error: &anyhow::Error, code: &str) -> bool {
        error
            .downcast_ref::<Self>()
            .is_some_and(|problem| problem.code == code)
    }
}

/// The detail may quote a guest.
impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", printable(&self.detail), printable(&self.code))
    }
}

impl std::error::Error for Problem {}
