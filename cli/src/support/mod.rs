//! `bulkhead support-bundle`: what someone who cannot see the appliance needs to help with it.
//!
//! Everything in it is chosen by name. Nothing is copied whole and then searched for secrets.

mod log;
mod system;

use std::{fs::File, io::BufReader, path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail};
use bulkhead_server::admin::NodeInfo;
use serde_json::{Value, json};
use time::{OffsetDateTime, format_description::well_known::Rfc3339};

use crate::{
    admin,
    config::{ConfigFile, read_small_file},
    data_dir::DataDir,
    developer::output::Format,
    doctor::Doctor,
    host::require_root,
    images::GuestOptions,
};

const FORMAT: u32 = 1;
const FOLDER: &str = "bulkhead-support";
const APPLIANCE_TIMEOUT: Duration = Duration::from_secs(10);
const HIDDEN: &str = "…";
/// These checks of `doctor` can quote the configuration.
const QUOTING_CHECKS: [&str; 3] = ["configuration", "appliance_key", "store"];

#[derive(Debug, clap::Args)]
pub struct SupportBundle {
    /// The tar file to write, which must not exist
    #[arg(
        long,
        short,
        value_name = "FILE",
        default_value = "bulkhead-support.tar"
    )]
    output: PathBuf,
    /// A file with the appliance's log, as JSON lines [default: systemd's journal]
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    #[command(flatten)]
    guests: GuestOptions,
    #[command(flatten)]
    config: ConfigFile,
    #[command(flatten)]
    format: Format,
}

impl SupportBundle {
    /// It works with the appliance stopped or broken, and says what it had to leave out.
    pub async fn run(self, dir: &DataDir) -> Result<()> {
        require_root()?;
        let (admin, config) = (admin::Client::new(dir.path()), self.config.or_in_use(dir));
        let doctor = Doctor::of(self.guests.clone(), config.clone());
        let parts = [
            ("host.json", Ok(pretty(&system::describe(dir)))),
            ("doctor.json", Ok(pretty(&checks(&doctor, dir).await))),
            ("configuration.json", configuration(&config, dir)),
            ("nodes.json", in_time(nodes(&admin)).await),
            ("metrics.txt", in_time(admin.metrics()).await),
            ("log.jsonl", self.log()),
        ];

        let (mut files, mut missing) = (Vec::new(), Vec::new());
        for (name, part) in parts {
            match part {
                Ok(content) => files.push((name, content)),
                Err(error) => {
                    eprintln!("warning: there is no {name}: {error:#}");
                    missing.push(name);
                }
            }
        }
        let now = OffsetDateTime::now_utc();
        let about = json!({
            "format": FORMAT,
            "version": env!("CARGO_PKG_VERSION"),
            "created_at": now.format(&Rfc3339)?,
            "missing": missing,
        });
        files.insert(0, ("about.json", pretty(&about)));
        let output = self.output.display();
        self.write(&files, now)
            .with_context(|| format!("cannot write {output}"))?;
        let text = format!("Wrote {output}. It is plain text: read it before you send it.");
        self.format.either(&about, &text)
    }

    fn log(&self) -> Result<String> {
        let Some(path) = &self.log else {
            return log::from_journal();
        };
        let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
        log::excerpt(BufReader::new(file))
    }

    fn write(&self, files: &[(&str, String)], now: OffsetDateTime) -> Result<()> {
        let output = std::path::absolute(&self.output)?;
        let partial = tempfile::NamedTempFile::new_in(output.parent().unwrap_or(&output))?;
        let mut tar = tar::Builder::new(partial);
        for (name, content) in files {
            let mut header = tar::Header::new_ustar();
            header.set_size(content.len() as u64);
            header.set_mode(0o600);
            header.set_mtime(now.unix_timestamp().unsigned_abs());
            tar.append_data(&mut header, format!("{FOLDER}/{name}"), content.as_bytes())?;
        }
        let persisted = tar.into_inner()?.persist_noclobber(output);
        Ok(persisted.map_err(|failed| failed.error)?.sync_all()?)
    }
}

async fn in_time(answer: impl Future<Output = Result<String>>) -> Result<String> {
    let answer = tokio::time::timeout(APPLIANCE_TIMEOUT, answer).await;
    answer.context("the server does not answer")?
}

async fn nodes(admin: &admin::Client) -> Result<String> {
    let nodes = admin.nodes().await?.into_iter().map(without_tenant);
    Ok(pretty(&json!(Vec::from_iter(nodes))))
}

fn without_tenant(node: NodeInfo) -> NodeInfo {
    let reserved_for = node.reserved_for.map(|_| HIDDEN.into());
    NodeInfo {
        reserved_for,
        ..node
    }
}

async fn checks(doctor: &Doctor, dir: &DataDir) -> Value {
    let mut checks = doctor.checks(dir).await;
    for check in &mut checks {
        if QUOTING_CHECKS.contains(&check.name) {
            check.detail = HIDDEN.into();
        }
    }
    json!(checks)
}

/// Which settings there are, with their numbers and without their texts.
fn configuration(file: &ConfigFile, dir: &DataDir) -> Result<String> {
    let Some(path) = file.find(dir) else {
        return Ok(pretty(&Value::Null));
    };
    // In a file that does not load, a secret could be anywhere.
    if file.load(dir).is_err() {
        bail!("the file has a mistake, which `bulkhead doctor` shows");
    }
    let settings: toml::Value = toml::from_slice(&read_small_file(&path)?)?;
    Ok(pretty(&without_texts(settings)))
}

fn without_texts(value: toml::Value) -> Value {
    match value {
        toml::Value::Integer(number) => number.into(),
        toml::Value::Boolean(switch) => switch.into(),
        toml::Value::Array(items) => items.into_iter().map(without_texts).collect(),
        toml::Value::Table(table) => (table.into_iter())
            .map(|(name, value)| (name, without_texts(value)))
            .collect(),
        _ => HIDDEN.into(),
    }
}

fn pretty(value: &Value) -> String {
    format!("{value:#}\n")
}

#[cfg(test)]
mod tests {
    use bulkhead_protocol::NodeId;

    use super::*;

    #[test]
    fn a_node_shows_that_it_is_reserved_but_not_for_whom() {
        let node = json!({
            "id": NodeId::random(),
            "name": "worker",
            "state": "ready",
            "heartbeat_at": null,
            "reserved_for": "finance",
        });
        let shown = without_tenant(serde_json::from_value(node).unwrap());
        assert_eq!(shown.reserved_for.as_deref(), Some(HIDDEN));
        assert!(!json!(shown).to_string().contains("finance"));
    }
}
