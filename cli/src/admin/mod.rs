//! The operator's commands. They need no sign-in, only root on the appliance's host.

mod admin_key;
mod api_key;
mod audit;
mod client;
mod key;
mod login_link;
mod network;
mod node;
pub mod store;
mod tenant;

use std::path::Path;

use anyhow::Result;
pub use client::Client;
pub use login_link::LoginLink;
pub use node::Command as NodeCommand;
use serde::{Deserialize, Serialize, de::IntoDeserializer};
use serde_json::{Value, json};

use crate::developer::output::Format;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Manage tenants, their quotas and their settings
    #[command(subcommand)]
    Tenant(tenant::Command),
    /// Manage the keys that apps call the API with
    #[command(subcommand)]
    ApiKey(api_key::Command),
    /// Make a key for the admin API, which does all that the portal does
    #[command(subcommand)]
    AdminKey(admin_key::Command),
    /// Manage tenants' encryption keys
    #[command(subcommand)]
    Key(Box<key::Command>),
    /// Manage what a tenant's sandboxes may reach
    #[command(subcommand)]
    Network(network::Command),
    /// See where snapshots are stored, and move them to S3
    #[command(subcommand)]
    Store(Box<store::Command>),
    /// Read and verify the audit log
    #[command(subcommand)]
    Audit(audit::Command),
}

#[derive(Debug, clap::Args)]
pub struct Common {
    /// The tenant's name
    #[arg(long, value_name = "NAME")]
    tenant: String,
    #[command(flatten)]
    format: Format,
}

impl Command {
    pub async fn run(self, data_dir: &Path) -> Result<()> {
        let client = Client::new(data_dir);
        match self {
            Self::Tenant(command) => command.run(&client).await,
            Self::ApiKey(command) => command.run(&client).await,
            Self::AdminKey(command) => command.run(&client).await,
            Self::Key(command) => command.run(&client).await,
            Self::Network(command) => command.run(&client).await,
            Self::Store(command) => command.run(&client).await,
            Self::Audit(command) => command.run(&client).await,
        }
    }
}

fn values(items: &[impl Serialize]) -> Vec<Value> {
    items.iter().map(|item| json!(item)).collect()
}

/// Parses an enum's variant by its name in the API.
fn variant<T: for<'de> Deserialize<'de>>(text: &str) -> Result<T, serde::de::value::Error> {
    T::deserialize(text.into_deserializer())
}

/// Parses a duration such as `90`, `90s`, `15m`, `12h` or `30d` into seconds.
fn seconds(text: &str) -> Result<u32, &'static str> {
    let units = [('s', 1), ('m', 60), ('h', 60 * 60), ('d', 24 * 60 * 60)];
    let (number, unit) = units
        .into_iter()
        .find_map(|(suffix, unit)| Some((text.strip_suffix(suffix)?, unit)))
        .unwrap_or((text, 1));
    let number: u32 = number
        .parse()
        .or(Err("write it like 90s, 15m, 12h or 30d"))?;
    number.checked_mul(unit).ok_or("that is too long")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_have_one_unit() {
        assert_eq!(
            ["90", "90s", "2h", "7d"].map(seconds),
            [90, 90, 7200, 604_800].map(Ok)
        );
        for text in ["", "d", "-1s", "1.5h", "1h30m", "99999999d"] {
            assert!(seconds(text).is_err(), "{text}");
        }
    }
}
