//! `bulkhead key`.

use std::path::PathBuf;

use anyhow::Result;
use bulkhead_kms::{Credential, Settings, pkcs11, vault};
use bulkhead_net::Identity;
use bulkhead_server::admin::{KeyAction, KeyDetails, KeyRequest, NewCredential, NewProvider};
use serde_json::json;

use super::{Client, seconds, values};
use crate::{
    config::{read_small_file, read_small_file_or_stdin},
    developer::output::{Column, Format},
};

const COLUMNS: &[Column] = &[
    ("TENANT", "/tenant"),
    ("STATE", "/state"),
    ("PROVIDER", "/provider"),
    ("VERSION", "/version"),
    ("LAST SUCCESS", "/last_success"),
    ("REASON", "/reason"),
];

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Show who holds each tenant's key, and its state
    Status {
        /// Show this tenant alone, in full
        #[arg(long, value_name = "NAME")]
        tenant: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Have another provider hold the key. Leaving the appliance rekeys the tenant's data
    #[command(subcommand)]
    Set(Provider),
    /// Ask the provider now, and fail with its reason
    Test(Target),
    /// Wrap the key again, after a rotation at the provider
    Rewrap(Target),
    /// Begin moving all data to a new tenant key; `status` shows the progress. Sandboxes are
    /// suspended meanwhile
    Rekey(Target),
    /// Revoke a key that the appliance holds: the tenant's sandboxes are saved and locked
    Revoke(Target),
    /// Undo `revoke`, or try a refused PIN or secret ID once more
    Restore(Target),
    /// Replace the token, secret ID or PIN, also while the key is revoked
    Credentials {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        credential: CredentialFile,
        #[command(flatten)]
        approle: AppRole,
        /// During a rekey: it is for the provider that is being left
        #[arg(long)]
        retiring: bool,
    },
    /// Set how long running sandboxes outlast an outage of the provider
    Grace {
        #[command(flatten)]
        target: Target,
        /// From 5s to 24h
        #[arg(value_name = "TIME", value_parser = seconds)]
        period: u32,
    },
}

#[derive(Debug, clap::Subcommand)]
pub enum Provider {
    /// A Transit key in HashiCorp Vault or OpenBao
    Vault {
        #[command(flatten)]
        target: Target,
        /// Such as https://vault.example.com:8200
        #[arg(long, value_name = "URL")]
        address: String,
        /// The Transit key's name
        #[arg(long, value_name = "NAME")]
        key: String,
        #[command(flatten)]
        credential: CredentialFile,
        /// Where the Transit engine is mounted
        #[arg(long, value_name = "PATH", default_value = "transit")]
        mount: String,
        /// The namespace of the engine and of the login
        #[arg(long, value_name = "PATH")]
        namespace: Option<String>,
        /// The authority that vouches for the server, in PEM form [default: the system's and the operator's]
        #[arg(long, value_name = "FILE")]
        ca_file: Option<PathBuf>,
        #[command(flatten)]
        approle: AppRole,
    },
    /// An AES key in an HSM
    Pkcs11 {
        #[command(flatten)]
        target: Target,
        /// The module's name in the appliance's configuration
        #[arg(long, value_name = "NAME")]
        module: String,
        /// The token's label
        #[arg(long, value_name = "LABEL")]
        token_label: String,
        /// The key's label
        #[arg(long, value_name = "LABEL")]
        key: String,
        #[command(flatten)]
        credential: CredentialFile,
    },
    /// The appliance's own key. This is weaker: the tenant cannot take it away
    Appliance(Target),
}

#[derive(Debug, clap::Args)]
pub struct Target {
    /// Whose key
    #[arg(long, value_name = "NAME")]
    tenant: String,
    #[command(flatten)]
    format: Format,
}

#[derive(Debug, clap::Args)]
pub struct CredentialFile {
    /// Holds the token, secret ID or PIN; `-` is standard input
    #[arg(long, value_name = "FILE")]
    credential_file: PathBuf,
}

#[derive(Debug, clap::Args)]
pub struct AppRole {
    /// Log in to Vault as this AppRole, with the credential as its secret ID
    #[arg(long, value_name = "ID")]
    role_id: Option<String>,
    /// Where AppRole is mounted
    #[arg(
        long,
        value_name = "PATH",
        default_value = "approle",
        requires = "role_id"
    )]
    approle_mount: String,
}

impl Command {
    pub async fn run(self, client: &Client) -> Result<()> {
        let (Target { tenant, format }, action) = match self {
            Self::Status { tenant, format } => return status(client, tenant, format).await,
            Self::Set(provider) => {
                let (target, new) = provider.read()?;
                (target, KeyAction::Set(new.into()))
            }
            Self::Test(target) => (target, KeyAction::Test),
            Self::Rewrap(target) => (target, KeyAction::Rewrap),
            Self::Rekey(target) => (target, KeyAction::Rekey),
            Self::Revoke(target) => (target, KeyAction::Revoke),
            Self::Restore(target) => (target, KeyAction::Restore),
            Self::Credentials {
                target,
                credential,
                approle,
                retiring,
            } => {
                let new = NewCredential {
                    credential: credential.read()?,
                    approle: approle.settings(),
                    retiring,
                };
                (target, KeyAction::ReplaceCredential(new))
            }
            Self::Grace { target, period } => (target, KeyAction::SetGrace(period)),
        };
        show(
            &client.change_key(&KeyRequest { tenant, action }).await?,
            format,
        )
    }
}

async fn status(client: &Client, tenant: Option<String>, format: Format) -> Result<()> {
    let is_named = tenant.is_some();
    let keys = client.keys(tenant).await?;
    if let Some(key) = keys.first().filter(|_| is_named) {
        return show(key, format);
    }
    let mut rows = values(&keys);
    for row in rows
        .iter_mut()
        .filter(|row| !format.json && row["provider"] == "appliance")
    {
        row["provider"] = "appliance (weaker)".into();
    }
    format.list(rows, COLUMNS)
}

fn show(key: &KeyDetails, format: Format) -> Result<()> {
    let mut details = json!(key);
    if !format.json {
        details["settings"] = key.settings.to_string().into();
    }
    format.details(&details)
}

impl Provider {
    fn read(self) -> Result<(Target, NewProvider)> {
        let (target, settings, credential) = match self {
            Self::Vault {
                target,
                address,
                key,
                credential,
                mount,
                namespace,
                ca_file,
                approle,
            } => {
                let ca = ca_file.as_deref().map(read_small_file).transpose()?;
                let ca = ca.as_deref().map(Identity::decode_pem);
                let approle = approle.settings();
                let settings = vault::Settings {
                    address,
                    ca,
                    namespace,
                    mount,
                    key,
                    approle,
                };
                (target, Settings::Vault(settings), Some(credential))
            }
            Self::Pkcs11 {
                target,
                module,
                token_label: token,
                key,
                credential,
            } => {
                let settings = pkcs11::Settings { module, token, key };
                (target, Settings::Pkcs11(settings), Some(credential))
            }
            Self::Appliance(target) => (target, Settings::Appliance, None),
        };
        let credential = credential.map(CredentialFile::read).transpose()?;
        Ok((
            target,
            NewProvider {
                settings,
                credential,
            },
        ))
    }
}

impl CredentialFile {
    fn read(self) -> Result<Credential> {
        let content = read_small_file_or_stdin(&self.credential_file)?;
        Ok(Credential::from_file(&content)?)
    }
}

impl AppRole {
    fn settings(self) -> Option<vault::AppRole> {
        Some(vault::AppRole {
            mount: self.approle_mount,
            role_id: self.role_id?,
        })
    }
}
