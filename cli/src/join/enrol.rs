//! Trading a token for a node's identity.

use std::{fs, io, path::Path};

use anyhow::{Context, Result, ensure};
use bulkhead_net::{
    SigningRequest,
    cluster::{Pin, Token},
};
use bulkhead_node::{NodeIdentity, Server};
use bulkhead_protocol::NodeId;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use serde_json::json;
use time::OffsetDateTime;

use crate::{
    config::{read_small, read_small_file},
    data_dir::{DataDir, replace_file},
    roles::node::identity_path,
};

/// Holds the new key from before the token is spent, in case the answer is lost.
const ATTEMPT_FILE: &str = "joining.v1.json";

#[derive(Deserialize)]
struct Attempt {
    request: String,
    key: SecretString,
}

/// An argument that is a token, or `-` for standard input.
pub fn read_token(argument: &SecretString) -> Result<Token> {
    let text = match argument.expose_secret() {
        "-" => read_small(io::stdin()).context("cannot read the token")?,
        text => text.into(),
    };
    Ok(String::from_utf8_lossy(&text).parse()?)
}

/// Makes `dir` a node's, unless it is one with a valid certificate. `dir.node()` must exist.
pub async fn enrol(dir: &DataDir, token: Option<&Token>, name: Option<&str>) -> Result<()> {
    let path = identity_path(dir);
    let own = path
        .exists()
        .then(|| NodeIdentity::read(&path))
        .transpose()?;
    if let Some((own, token)) = own.as_ref().zip(token) {
        ensure!(
            Pin::of(&own.identity.ca)? == token.pin,
            "{} belongs to a node of another site: choose another --data-dir",
            dir.path().display()
        );
    }
    let (token, former) = match own {
        None => (token.context(NOT_ENROLLED)?, None),
        Some(own) if !own.has_expired(OffsetDateTime::now_utc()) => return Ok(()),
        Some(own) => (token.context(EXPIRED)?, own.node()),
    };
    let name = name.map_or_else(host_name, str::to_owned);
    spend(token, name, former, &path).await
}

const NOT_ENROLLED: &str = "this host is not a node yet: give a token from `bulkhead node token`";
pub const EXPIRED: &str = "the node's certificate has expired, unless this host's clock is wrong: \
    join again, with a token from `bulkhead node token --name NAME`";

async fn spend(token: &Token, name: String, former: Option<NodeId>, path: &Path) -> Result<()> {
    let attempt_path = path.with_file_name(ATTEMPT_FILE);
    let Attempt { request, key } = attempt(&attempt_path)?;
    let enrolment = Server::join(token, name, request, former).await;
    let enrolment = enrolment.context("cannot join")?;
    NodeIdentity::new(enrolment, key, Some(token.server.clone())).write(path)?;
    fs::remove_file(&attempt_path)
        .with_context(|| format!("cannot remove {}", attempt_path.display()))
}

fn attempt(path: &Path) -> Result<Attempt> {
    let earlier = read_small_file(path).ok();
    if let Some(earlier) = earlier.and_then(|file| serde_json::from_slice(&file).ok()) {
        return Ok(earlier);
    }
    let SigningRequest { request, key } = SigningRequest::generate()?;
    let file = json!({ "request": request, "key": key.expose_secret() });
    replace_file(path, file.to_string().as_bytes(), 0o600)?;
    Ok(Attempt { request, key })
}

fn host_name() -> String {
    let name = nix::unistd::gethostname().unwrap_or_default();
    let name = name.to_string_lossy().into_owned();
    match name.starts_with(char::is_alphanumeric) {
        true => name,
        false => "node".into(),
    }
}
