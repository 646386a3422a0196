//! The control plane: one module for each subject, with its rules and its SQL.
//!
//! The subject modules authorise and audit, once, whichever adapter called. The adapters are the
//! HTTP API, which apps and nodes call, and [`admin`], which root on the host calls. A server keeps
//! its state in PostgreSQL, so several can run.
//!
//! The few large futures that most operations await are boxed. The compiler would otherwise prove
//! each of them `Send` anew for every handler, which takes minutes.

mod actor;
pub mod admin;
mod api;
mod api_keys;
mod app;
mod audit;
pub mod backup;
mod batches;
mod certificates;
mod commands;
pub mod connectors;
mod custody;
mod db;
mod e2b;
mod error;
mod events;
mod files;
mod guest;
mod idempotency;
mod images;
mod keys;
mod lifecycle;
pub mod manage;
mod mcp;
mod names;
pub mod network;
mod node_client;
mod nodes;
mod observe;
mod paging;
pub mod people;
mod ports;
mod rate_limits;
mod reconciler;
mod role;
mod run;
mod sandboxes;
mod scheduling;
pub mod site_check;
mod snapshots;
mod store;
pub mod templates;
mod tenants;
#[cfg(test)]
mod tests;
mod trial;
mod usage;
mod volumes;

pub use sqlx::postgres::PgConnectOptions;

pub use self::{
    actor::Actor,
    app::App,
    error::{Code, Error, Result},
    people::Person,
    ports::{Domain as SandboxDomain, DomainError, PublicPorts},
    role::{Right, Role},
    run::{Config, SiteCertificate, StartError, run},
    trial::TRIAL_FILE,
};
use self::{
    actor::{Caller, Scope},
    error::Problem,
};
