//! `bulkhead api-key`.

use anyhow::Result;
use bulkhead_protocol::ApiKeyId;
use bulkhead_server::admin::{NewApiKey, Revocation, Scope};
use serde_json::json;

use super::{Client, Common, seconds, values, variant};
use crate::developer::output::Column;

const COLUMNS: &[Column] = &[
    ("ID", "/id"),
    ("APP", "/app"),
    ("BEGINS", "/prefix"),
    ("SCOPES", "/scopes"),
    ("CREATED", "/created_at"),
    ("EXPIRES", "/expires_at"),
    ("REVOKED", "/revoked_at"),
];

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Create a key and print it; it is never shown again
    Create {
        #[command(flatten)]
        common: Common,
        /// The app that the key belongs to, made if it is new [default: default]
        #[arg(long, value_name = "NAME")]
        app: Option<String>,
        /// What the key may do: read, lifecycle, exec [default: all]
        #[arg(long = "scope", alias = "scopes", value_name = "SCOPE,...")]
        #[arg(value_delimiter = ',', value_parser = variant::<Scope>)]
        scopes: Vec<Scope>,
        /// How long the key lasts, such as 90d [default: until revoked]
        #[arg(long, value_name = "TIME", value_parser = seconds)]
        expires_in: Option<u32>,
    },
    /// List a tenant's keys
    #[command(visible_alias = "list")]
    Ls(Common),
    /// Refuse a key from the next request on
    Revoke {
        /// As `api-key ls` shows it
        id: ApiKeyId,
        #[command(flatten)]
        common: Common,
    },
}

impl Command {
    pub async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Create {
                common: Common { tenant, format },
                app,
                scopes,
                expires_in,
            } => {
                let new = NewApiKey {
                    tenant,
                    app,
                    scopes,
                    expires_in_s: expires_in,
                };
                format.field(&json!(client.create_api_key(&new).await?), "key")
            }
            Self::Ls(Common { tenant, format }) => {
                format.list(values(&client.api_keys(&tenant).await?), COLUMNS)
            }
            Self::Revoke {
                id,
                common: Common { tenant, format },
            } => {
                let key = client.revoke_api_key(&Revocation { tenant, id }).await?;
                format.details(&json!(key))
            }
        }
    }
}
