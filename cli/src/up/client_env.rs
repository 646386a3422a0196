//! `client.env`: what an app needs to reach the appliance, as lines for a shell to source.

use std::{env, fs, os::unix::fs::chown, path::PathBuf};

use anyhow::{Context, Result};
use secrecy::{ExposeSecret, SecretString};

use crate::data_dir::{DataDir, replace_file};

const URL: &str = "BULKHEAD_URL";
const KEY: &str = "BULKHEAD_API_KEY";
const HOST_AUTHORITIES: &str = "/etc/ssl/certs/ca-certificates.crt";
/// The SDKs fall back to it where no URL is set. Without it they would call E2B's cloud.
const NO_DOMAIN: &str = "bulkhead.invalid";

/// The key that an earlier start wrote.
pub fn saved_key(dir: &DataDir) -> Option<SecretString> {
    value_of(KEY, &fs::read_to_string(dir.client_env()).ok()?).map(Into::into)
}

/// Where this host reaches the appliance.
pub fn saved_url(dir: &DataDir) -> Option<String> {
    value_of(URL, &fs::read_to_string(dir.client_env()).ok()?)
}

pub fn write(dir: &DataDir, url: &str, key: &SecretString) -> Result<()> {
    let (path, ca, trusted) = (dir.client_env(), dir.ca(), write_trusted(dir)?);
    let (ca, trusted) =
        (ca.to_str().zip(trusted.to_str())).context("the data directory's path is not UTF-8")?;
    let key = key.expose_secret();
    let text = render(&[
        (URL, url),
        (KEY, key),
        ("BULKHEAD_CA", ca),
        ("E2B_API_KEY", &key.replacen("bhk_", "e2b_", 1)),
        ("E2B_API_URL", url),
        ("E2B_SANDBOX_URL", url),
        ("E2B_VOLUME_API_URL", url),
        ("E2B_DOMAIN", NO_DOMAIN),
        ("SSL_CERT_FILE", trusted),
        ("NODE_EXTRA_CA_CERTS", trusted),
    ]);
    replace_file(&path, text.as_bytes(), 0o600)?;
    // Whoever ran `sudo bulkhead up` sources the file without sudo.
    let id = |name| env::var(name).ok()?.parse().ok();
    chown(&path, id("SUDO_UID"), id("SUDO_GID"))
        .with_context(|| format!("cannot hand over {}", path.display()))
}

/// `SSL_CERT_FILE` replaces what a program trusts, so its file has the host's authorities too.
fn write_trusted(dir: &DataDir) -> Result<PathBuf> {
    let path = dir.ca().with_file_name("trusted.pem");
    let own = env::var_os("SSL_CERT_FILE").filter(|own| *own != path);
    let hosts = fs::read(own.unwrap_or(HOST_AUTHORITIES.into())).unwrap_or_default();
    let all = [fs::read(dir.ca())?, hosts].join(&b'\n');
    replace_file(&path, &all, 0o644)?;
    Ok(path)
}

fn render(variables: &[(&str, &str)]) -> String {
    let line =
        |(name, value): &(&str, &str)| format!("export {name}={}\n", shell_words::quote(value));
    variables.iter().map(line).collect()
}

fn value_of(name: &str, text: &str) -> Option<String> {
    let words = shell_words::split(text).ok()?;
    words
        .iter()
        .find_map(|word| Some(word.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_only_text_to_a_shell() {
        let value = "/it's a $(dir)\n/ca.pem";
        let text = render(&[("A", "plain"), ("B", value)]);
        let script = format!("{text}printf %s \"$B\"");
        let output = std::process::Command::new("sh")
            .args(["-c", &script])
            .output()
            .unwrap();
        assert_eq!(output.stdout, value.as_bytes());
        assert_eq!(value_of("B", &text).unwrap(), value);
        assert!(text.starts_with("export A=plain\n"));
    }
}
