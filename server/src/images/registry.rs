//! Pulling, as the OCI distribution specification has it.

use std::{sync::Mutex, time::Duration};

use async_trait::async_trait;
use bulkhead_net::{HttpClient, HttpError, Response};
use bulkhead_protocol::TenantId;
use futures::{StreamExt, stream};
use reqwest::{
    StatusCode, Url,
    header::{ACCEPT, AUTHORIZATION, LOCATION},
};
use secrecy::{ExposeSecret, SecretString};
use tokio::time::timeout;

use super::{
    Chunks, Credentials, Digest, Layer, MAX_DOCUMENT_BYTES, Reference, Source, login::Challenge,
    manifest::MEDIA_TYPES,
};
use crate::{
    App, Error, Result,
    app::locked,
    network::{pulls, site},
};

const DOCKER_HUB: &str = "https://registry-1.docker.io/";
const MAX_REDIRECTS: usize = 5;
/// A mirror may fetch all of a blob before it answers.
const SILENCE: Duration = Duration::from_secs(300);
const LAYER_TIMEOUT: Duration = Duration::from_secs(6 * 3600);

pub(super) struct Registry {
    client: HttpClient,
    origin: Url,
    repository: String,
    credentials: Option<Credentials>,
    authorization: Mutex<Option<SecretString>>,
}

impl Registry {
    pub async fn open(
        app: &App,
        tenant: Option<TenantId>,
        reference: &Reference,
        credentials: Option<Credentials>,
    ) -> Result<Self> {
        // A login for Docker Hub is not the mirror's to see.
        let mirror = site::load(app).await?.image_mirror;
        let mirror = mirror.filter(|_| credentials.is_none());
        let stand_in = mirror.as_ref().map_or(DOCKER_HUB, |mirror| &mirror.url);
        let base = match &reference.registry {
            Some(named) => named.clone(),
            None => stand_in.parse().map_err(Error::internal)?,
        };
        let client = pulls::client(app, tenant).await?;
        Ok(Self::new(client, base, reference, credentials))
    }

    /// The path of `base` goes before the image's name, as in Harbor's and Artifactory's caches.
    pub fn new(
        client: HttpClient,
        base: Url,
        reference: &Reference,
        credentials: Option<Credentials>,
    ) -> Self {
        let prefix = base.path().trim_start_matches('/');
        let prefix = prefix.strip_prefix("v2/").unwrap_or(prefix);
        Self {
            client,
            repository: format!("{prefix}{}", reference.repository),
            origin: base,
            credentials,
            authorization: Mutex::default(),
        }
    }

    /// The manifest of a tag or a digest.
    pub async fn named(&self, version: &str) -> Result<Vec<u8>> {
        self.document("manifests", version).await
    }

    async fn document(&self, kind: &str, name: &str) -> Result<Vec<u8>> {
        let mut response = self.get(kind, name, SILENCE).await?;
        response
            .bytes(MAX_DOCUMENT_BYTES)
            .await
            .map_err(unreachable)
    }

    /// Any request may be challenged, since a token can expire between two layers.
    async fn get(&self, kind: &str, name: &str, patience: Duration) -> Result<Response> {
        let mut url = self.origin.clone();
        url.set_path(&format!("/v2/{}/{kind}/{name}", self.repository));
        let (mut redirects, mut has_logged_in) = (0, false);
        loop {
            let is_home = url.origin() == self.origin.origin();
            let mut request = self.client.get(&url).timeout(patience);
            if kind == "manifests" {
                request = request.header(ACCEPT, MEDIA_TYPES);
            }
            if let Some(header) = locked(&self.authorization).as_ref().filter(|_| is_home) {
                request = request.header(AUTHORIZATION, header.expose_secret());
            }
            let response = in_time(request.send()).await?;
            match response.status() {
                StatusCode::OK => return Ok(response),
                StatusCode::UNAUTHORIZED if is_home && !has_logged_in => {
                    has_logged_in = true;
                    self.log_in(&response).await?;
                }
                status if status.is_redirection() && redirects < MAX_REDIRECTS => {
                    redirects += 1;
                    url = redirect(&url, &response)?;
                }
                status if is_home => return Err(self.refusal(status, kind, name)),
                status => {
                    let host = url.host_str().unwrap_or_default();
                    let detail = format!("the registry's storage at {host} answered {status}");
                    return Err(Error::invalid(detail));
                }
            }
        }
    }

    async fn log_in(&self, refused: &Response) -> Result<()> {
        let challenge = Challenge::in_headers(refused.headers()).ok_or_else(|| {
            Error::invalid("the registry asks for a login, but offers neither Basic nor Bearer")
        })?;
        let credentials = self.credentials.as_ref();
        let answer = challenge.answer(&self.client, &self.origin, &self.repository, credentials);
        let header = answer.await?.ok_or_else(|| self.turned_away())?;
        *locked(&self.authorization) = Some(header);
        Ok(())
    }

    fn turned_away(&self) -> Error {
        Error::invalid(match self.credentials {
            Some(_) => "the registry refused the user name and password for this image",
            // Docker Hub says the same of a private image and of none.
            None => "the registry wants a user name and password, or has no such image",
        })
    }

    fn refusal(&self, status: StatusCode, kind: &str, name: &str) -> Error {
        let host = self.origin.host_str().unwrap_or_default();
        Error::invalid(match status.as_u16() {
            401 | 403 => return self.turned_away(),
            404 if kind == "manifests" => format!("{host} has no such image or tag"),
            404 => format!("{host} lacks the image's part {name}"),
            429 => format!("{host} limits pulls, and the limit is reached; try again later"),
            300..400 => format!("{host} redirects more than {MAX_REDIRECTS} times"),
            _ => format!("{host} answered {status}"),
        })
    }
}

fn redirect(from: &Url, response: &Response) -> Result<Url> {
    let location = response.headers().get(LOCATION);
    let to = location.and_then(|value| from.join(value.to_str().ok()?).ok());
    match to {
        None => Err(Error::invalid("the registry redirects to no address")),
        Some(to) if to.scheme() == "https" || to.scheme() == from.scheme() => Ok(to),
        Some(_) => Err(Error::invalid("the registry redirects away from HTTPS")),
    }
}

async fn in_time<T>(work: impl Future<Output = Result<T, HttpError>>) -> Result<T> {
    let late = |_| {
        Error::invalid(format!(
            "the registry was silent for {} s",
            SILENCE.as_secs()
        ))
    };
    timeout(SILENCE, work)
        .await
        .map_err(late)?
        .map_err(unreachable)
}

pub(super) fn unreachable(error: HttpError) -> Error {
    let advice = match error.cause.contains("UnknownIssuer") {
        true => "; ask the operator to trust its certificate authority, under Certificates",
        false => "",
    };
    Error::invalid(format!("{error}{advice}"))
}

#[async_trait]
impl Source for Registry {
    async fn manifest(&self, digest: &Digest) -> Result<Vec<u8>> {
        self.named(&digest.to_string()).await
    }

    async fn config(&self, digest: &Digest) -> Result<Vec<u8>> {
        self.document("blobs", &digest.to_string()).await
    }

    async fn layer(&self, layer: &Layer) -> Result<Chunks> {
        let response = self
            .get("blobs", &layer.digest.to_string(), LAYER_TIMEOUT)
            .await?;
        let chunks = stream::try_unfold(response, |mut response| async {
            let chunk = in_time(response.chunk()).await?;
            Ok(chunk.map(|chunk| (chunk, response)))
        });
        Ok(chunks.boxed())
    }
}
