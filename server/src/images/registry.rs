//! Pulling, as the OCI distribution specification has it.

use std::{sync::Mutex, time::Duration};

use async_trait::async_trait;
use bulkhead_net::{HttpClient, HttpError, Response};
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
use crate::{Error, Result, app::locked};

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
    pub fn new(
        client: HttpClient,
        mirror: Option<&str>,
        reference: &Reference,
        credentials: Option<Credentials>,
    ) -> Result<Self> {
        let (origin, repository) = locate(reference, mirror, credentials.is_some())?;
        Ok(Self {
            client,
            origin,
            repository,
            credentials,
            authorization: Mutex::default(),
        })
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
            300..=399 => format!("{host} redirects more than {MAX_REDIRECTS} times"),
            _ => format!("{host} answered {status}"),
        })
    }
}

/// The registry, and the image's name there. A mirror's path goes before that name, as in Harbor's
/// and Artifactory's caches.
fn locate(reference: &Reference, mirror: Option<&str>, has_login: bool) -> Result<(Url, String)> {
    // A login for Docker Hub is not the mirror's to see.
    let stand_in = mirror.filter(|_| !has_login).unwrap_or(DOCKER_HUB);
    let base: Url = match &reference.registry {
        Some(named) => named.clone(),
        None => stand_in.parse().map_err(Error::internal)?,
    };
    let prefix = base.path().trim_start_matches('/');
    let prefix = prefix.strip_prefix("v2/").unwrap_or(prefix);
    let repository = format!("{prefix}{}", reference.repository);
    Ok((base, repository))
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

#[cfg(test)]
mod tests {
    use super::*;

    fn located(name: &str, mirror: Option<&str>, has_login: bool) -> String {
        let reference: Reference = name.parse().unwrap();
        let (url, repository) = locate(&reference, mirror, has_login).unwrap();
        let origin = url.origin().ascii_serialization();
        format!("{origin} {repository} {}", reference.version())
    }

    #[test]
    fn names_are_read_as_docker_reads_them() {
        let digest = format!("sha256:{}", "0a".repeat(32));
        for (name, expected) in [
            (
                "ubuntu",
                "https://registry-1.docker.io library/ubuntu latest",
            ),
            (
                " ubuntu:22.04\n",
                "https://registry-1.docker.io library/ubuntu 22.04",
            ),
            (
                "docker.io/ubuntu",
                "https://registry-1.docker.io library/ubuntu latest",
            ),
            (
                "team/a__b:V1_x",
                "https://registry-1.docker.io team/a__b V1_x",
            ),
            ("Reg.test:5000/a/b/c:1", "https://reg.test:5000 a/b/c 1"),
            ("docker://localhost/a", "https://localhost a latest"),
            ("http://[fd00::1]:5000/a", "http://[fd00::1]:5000 a latest"),
            (
                &format!("reg.test/a:1@{digest}"),
                &format!("https://reg.test a {digest}"),
            ),
        ] {
            assert_eq!(located(name, None, false), expected);
        }
    }

    #[test]
    fn a_mirror_stands_in_for_docker_hub_alone_and_sees_no_login() {
        for mirror in [Some("https://m.test/hub/"), Some("https://m.test/v2/hub/")] {
            assert_eq!(
                located("alpine:3", mirror, false),
                "https://m.test hub/library/alpine 3"
            );
            assert_eq!(
                located("reg.test/a", mirror, false),
                "https://reg.test a latest"
            );
            assert_eq!(
                located("me/a", mirror, true),
                "https://registry-1.docker.io me/a latest"
            );
        }
    }

    #[test]
    fn no_name_changes_the_request_or_is_quoted() {
        for name in [
            "",
            "Ubuntu",
            "a b",
            "reg.test/",
            "reg.test/../a",
            "reg.test/a?x",
            "reg.test/a:",
            "reg.test/a:b/c",
            "reg.test/a:..",
            "reg.test#/a",
            "reg.test:99999/a",
            "a@sha256:12",
            "ftp://reg.test/a",
            "me:hunter2@reg.test/a",
            &"a".repeat(513),
        ] {
            let error = name.parse::<Reference>().expect_err(name);
            assert!(!error.detail.contains("hunter2"));
        }
    }
}
