//! The whole-product tests: the real binary and real VMs, one module per subject.

#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod admin_api;
mod administration;
mod backup;
mod browser;
mod builds;
mod bundle;
mod certificates;
mod cluster;
mod commands;
mod connectors;
mod crashes;
mod developer_cli;
mod doctor;
mod e2b_sdk;
mod events;
mod files;
mod guest;
mod images;
mod interpreter;
mod isolation;
mod keys;
mod lifecycle;
mod lifecycle_model;
mod mcp;
mod network;
mod outdated;
mod ports;
mod previous;
mod quarantine;
mod readme;
mod recovery;
mod rekey;
mod sign_in;
mod snapshots;
mod soak;
mod storage;
mod support;
mod templates;
mod tenancy;
mod up;
mod volumes;
