//! `bulkhead store`: where the site's snapshots are.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use bulkhead_server::admin::{BucketAddress, BucketCredentials, BucketSettings, StoreStatus};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use secrecy::{ExposeSecret, SecretSlice};
use serde_json::json;
use tokio::time::sleep;

use super::Client;
use crate::{
    config::{read_small_file, read_small_file_or_stdin},
    developer::output::Format,
};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Say where the store is, and whether it answers
    Status(Format),
    /// Move the store of a running site to S3, or change the way to the bucket that it is in
    Move(Move),
}

#[derive(Debug, clap::Args)]
pub struct Move {
    /// The service, as https://HOST[:PORT]
    #[arg(long, value_name = "URL")]
    endpoint: String,
    /// It must exist
    #[arg(long)]
    bucket: String,
    /// Goes before every object's name, for a bucket that holds other things too
    #[arg(long, value_name = "PATH")]
    prefix: Option<String>,
    #[arg(long, default_value = "us-east-1")]
    region: String,
    /// Name the bucket in the host, as BUCKET.HOST, and not in the path
    #[arg(long)]
    virtual_hosted: bool,
    /// The authority that vouches for the service, in PEM [default: the system's]
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// Holds `aws_access_key_id = …` and `aws_secret_access_key = …`; `-` is standard input
    #[arg(long, value_name = "FILE")]
    credentials_file: PathBuf,
    #[command(flatten)]
    format: Format,
}

impl Command {
    pub async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Move(command) => command.run(client).await,
            Self::Status(format) => {
                let status = client.store().await?;
                let health = status.fault.as_deref().unwrap_or("it answers");
                let text = format!("The store is {}: {health}.", describe(&status));
                format.either(&json!(status), &text)
            }
        }
    }
}

impl Move {
    async fn run(self, client: &Client) -> Result<()> {
        let ca = self.ca_file.as_deref().map(read_small_file).transpose()?;
        let settings = BucketSettings {
            address: BucketAddress {
                endpoint: self.endpoint,
                region: self.region,
                bucket: self.bucket,
                prefix: self.prefix.unwrap_or_default(),
                virtual_hosted: self.virtual_hosted,
            },
            ca: ca.as_deref().map(bulkhead_net::Identity::decode_pem),
            credentials: credentials(&self.credentials_file)
                .context("cannot use --credentials-file")?,
        };
        let before = client.store().await?;
        let moved = tokio::select! {
            moved = client.move_store(&settings) => moved?,
            Err(error) = show_progress(client) => return Err(error),
        };
        let after = client.store().await?;
        let mut text = format!("The store is {}.", describe(&after));
        if after.id != before.id {
            let (objects, bytes) = (moved.objects, HumanBytes(moved.bytes));
            let old = describe(&before);
            text += &format!(
                "\nAll {objects} objects ({bytes}) were read back from it and compared.\n\
                 What is {old} is no longer used: delete it when you like."
            );
        }
        let report = json!({ "store": after, "moved": moved });
        self.format.either(&report, &text)
    }
}

fn credentials(path: &Path) -> Result<BucketCredentials> {
    let file = SecretSlice::from(read_small_file_or_stdin(path)?);
    let text = str::from_utf8(file.expose_secret()).context("save it as UTF-8")?;
    Ok(BucketCredentials::parse(text)?)
}

async fn show_progress(client: &Client) -> Result<()> {
    let style = ProgressStyle::with_template("Moving {wide_bar} {bytes}/{total_bytes}, {eta}")?;
    let bar = ProgressBar::no_length().with_style(style);
    loop {
        sleep(PROGRESS_INTERVAL).await;
        if let Some(progress) = client.store().await.ok().and_then(|status| status.moving) {
            bar.set_length(progress.bytes);
            bar.set_position(progress.verified_bytes);
        }
    }
}

/// Completes "the store is …".
pub fn describe(status: &StoreStatus) -> String {
    let Some(address) = &status.bucket else {
        return "in the data directory's `store`".into();
    };
    let place = format!("{}/{}", address.bucket, address.prefix);
    let place = place.trim_end_matches('/');
    format!("in the bucket {place} at {}", address.endpoint)
}
