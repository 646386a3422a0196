//! The site's package mirrors, and which public registries each stands in for.

use bulkhead_net::destination;
use bulkhead_protocol::egress::{Bounds, Endpoint, Mirror};
use reqwest::Url;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Error, Result};

const MAX_URL_BYTES: usize = 1024;

/// Host names, and the path on each that the mirror's URL replaces.
type Registry = (&'static [&'static str], &'static str);

const PIP: Registry = (&["pypi.org", "pypi.python.org"], "/simple/");
const NPM: Registry = (&["registry.npmjs.org", "registry.yarnpkg.com"], "/");
const APT: Registry = (&["deb.debian.org"], "/debian/");
const APT_SECURITY: Registry = (
    &["deb.debian.org", "security.debian.org"],
    "/debian-security/",
);
const APT_UBUNTU: Registry = (&["archive.ubuntu.com", "security.ubuntu.com"], "/ubuntu/");
const DOCKER_HUB: &str = "docker.io";

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Mirrors {
    /// As for pip's `--index-url`.
    pub pip: Option<String>,
    /// As for npm's `--registry`.
    pub npm: Option<String>,
    /// Debian's archive: the folder that has `dists/`.
    pub apt: Option<String>,
    /// Debian's security archive.
    pub apt_security: Option<String>,
    /// Ubuntu's archive.
    pub apt_ubuntu: Option<String>,
    /// A registry with Docker Hub's images, for building templates. A path is put before each
    /// image's name.
    pub docker: Option<String>,
}

impl Mirrors {
    fn each(&self) -> impl Iterator<Item = (&'static str, &str, Registry)> {
        let all = [
            ("pip", &self.pip, PIP),
            ("npm", &self.npm, NPM),
            ("apt", &self.apt, APT),
            ("apt_security", &self.apt_security, APT_SECURITY),
            ("apt_ubuntu", &self.apt_ubuntu, APT_UBUNTU),
        ];
        (all.into_iter()).filter_map(|(field, url, public)| Some((field, url.as_deref()?, public)))
    }

    pub(super) fn redirects(&self) -> Result<Vec<Mirror>> {
        let mut redirects = Vec::new();
        for (field, url, (names, prefix)) in self.each() {
            let (url, endpoint) = parse(field, url)?;
            for name in names {
                redirects.push(Mirror {
                    public: name.parse().map_err(Error::internal)?,
                    prefix: prefix.into(),
                    url: url.clone(),
                    endpoint: endpoint.clone(),
                });
            }
        }
        Ok(redirects)
    }

    /// The server asks it, and no gateway redirects to it.
    pub(super) fn of_docker_hub(&self) -> Result<Option<Mirror>> {
        let Some(url) = &self.docker else {
            return Ok(None);
        };
        let (url, endpoint) = parse("docker", url)?;
        Ok(Some(Mirror {
            public: DOCKER_HUB.parse().map_err(Error::internal)?,
            prefix: "/".into(),
            url,
            endpoint,
        }))
    }

    pub(super) fn check_within(&self, bounds: &Bounds) -> Result<()> {
        let docker = self.docker.as_deref().map(|url| ("docker", url));
        for (field, url) in (self.each().map(|(field, url, _)| (field, url))).chain(docker) {
            let (_, Endpoint { host, port, .. }) = parse(field, url)?;
            bounds.check(&host, None, port).map_err(|denial| {
                let detail = format!("no sandbox could reach the mirror {host}:{port}: {denial}");
                Error::invalid(detail).in_field(field)
            })?;
        }
        Ok(())
    }
}

/// The URL with a final slash, and where it leads.
fn parse(field: &'static str, text: &str) -> Result<(String, Endpoint)> {
    let refuse = |rule| Error::invalid(format!("the {field} mirror {rule}")).in_field(field);
    let malformed = || refuse("must be a URL like https://mirror.example.com/path/");
    let url = Url::parse(text).map_err(|_| malformed())?;
    if !url.username().is_empty() || url.password().is_some() {
        return Err(refuse("cannot have a login, since sandboxes see its URL"));
    }
    let is_plain = matches!(url.scheme(), "http" | "https")
        && url.query().or(url.fragment()).is_none()
        && text.len() <= MAX_URL_BYTES;
    let found = destination(&url).filter(|_| is_plain);
    let (host, port) = found.ok_or_else(malformed)?;
    let hub: Registry = (&[DOCKER_HUB, "registry-1.docker.io"], "/");
    let mut public = [PIP, NPM, APT, APT_SECURITY, APT_UBUNTU, hub].into_iter();
    if public.any(|(names, _)| names.contains(&&*host.to_string())) {
        return Err(refuse("is a public registry, which needs only a rule"));
    }
    let endpoint = Endpoint {
        host,
        port,
        tls: url.scheme() == "https",
        private: true,
    };
    Ok((format!("{}/", url.as_str().trim_end_matches('/')), endpoint))
}
