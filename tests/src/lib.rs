//! The harness of the whole-product tests: real appliances, and a small client for them.
//!
//! ```no_run
//! # async fn example() {
//! let app = bulkhead_tests::shared::app().await;
//! let sandbox = app.create().await;
//! assert_eq!(sandbox.run("echo hello").await, "hello\n");
//! # }
//! ```
//!
//! A test that kills, restarts or counts things starts an [`Appliance`] of its own.

// A helper that fails, fails its test.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod app;
mod appliance;
mod chromium;
pub mod cluster;
mod footprint;
mod gitea;
pub mod idp;
mod isolation;
mod namespace;
mod outlet;
mod pki;
mod portal;
mod program;
mod reply;
mod s3;
mod sandbox;
mod scratch;
mod sdk;
mod search;
pub mod shared;
mod softhsm;
mod syslog;
pub mod upstream;
mod vault;
mod wait;

pub use app::App;
pub use appliance::{Appliance, Role};
pub use chromium::in_chromium;
pub use footprint::{Footprint, Process};
pub use gitea::Gitea;
pub use idp::Idp;
pub use namespace::Namespace;
pub use outlet::Outlet;
pub use pki::Pki;
pub use portal::{Browser, Page};
pub use program::{Finished, binary, bulkhead, vmm};
pub use reply::{Event, Events, Reply};
pub use s3::S3;
pub use sandbox::Sandbox;
pub use scratch::scratch_dir;
pub use sdk::Sdk;
pub use search::files_containing;
pub use softhsm::SoftHsm;
pub use syslog::Syslog;
pub use vault::Vault;
pub use wait::{PATIENCE, block_on, eventually, until};
