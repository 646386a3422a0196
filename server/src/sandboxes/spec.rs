//! What an app can choose about a sandbox, and within which limits.

use std::{collections::BTreeMap, ops::RangeInclusive};

use bulkhead_protocol::{Env, SnapshotId, egress::Narrowing, node::Size};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::term::Term;
use crate::{Error, Result, ports::Exposure, volumes::Attachment};

pub(super) const DEFAULT_TEMPLATE: &str = "base";
const VCPUS: RangeInclusive<u32> = 1..=32;
const MEMORY_MIB: RangeInclusive<u32> = 128..=64 * 1024;
const DISK_MIB: RangeInclusive<u32> = 1024..=1024 * 1024;
pub(super) const TIMEOUT_S: RangeInclusive<u32> = 0..=10 * 365 * 24 * 60 * 60;
const MAX_METADATA_ENTRIES: usize = 256;
const MAX_METADATA_BYTES: usize = 64 * 1024;

pub type Metadata = BTreeMap<String, String>;

#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewSandbox {
    /// `base` unless there is a `snapshot`.
    pub template: Option<String>,
    /// Starts as a copy of this snapshot, with its size, its `env` and copies of its volumes.
    pub snapshot: Option<SnapshotId>,
    /// Stored encrypted, and never shown again.
    pub env: Option<Env>,
    /// Stored in clear.
    pub metadata: Option<BTreeMap<String, String>>,
    pub vcpus: Option<u32>,
    pub memory_mib: Option<u32>,
    pub disk_mib: Option<u32>,
    pub volumes: Option<Vec<Attachment>>,
    /// Narrows the tenant's network rules. By default, as its snapshot's did.
    pub network: Option<Narrowing>,
    /// The member of the tenant for whom it works: their id, their subject at the identity
    /// provider, or their email address.
    pub user: Option<String>,
    /// The names of the connectors that it may use. None by default, also from a snapshot.
    pub connectors: Option<Vec<String>>,
    pub ports: Option<Exposure>,
    #[serde(skip)]
    pub term: Term,
    /// 900 by default; 0 for none.
    pub idle_timeout_s: Option<u32>,
    pub on_idle: Option<OnIdle>,
    /// Seconds from its creation to its deletion; 0 for none.
    pub max_lifetime_s: Option<u32>,
    pub wake_on_access: Option<bool>,
    pub rolling_snapshots: Option<bool>,
}

/// Fields that are left out stay as they are.
#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SandboxChanges {
    /// Replaces all of it.
    pub metadata: Option<BTreeMap<String, String>>,
    pub idle_timeout_s: Option<u32>,
    pub on_idle: Option<OnIdle>,
    pub max_lifetime_s: Option<u32>,
    pub wake_on_access: Option<bool>,
    pub rolling_snapshots: Option<bool>,
}

/// What is fixed for a sandbox's life, and for every snapshot of it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, ToSchema, sqlx::FromRow)]
pub struct Shape {
    pub template: String,
    #[sqlx(try_from = "i32")]
    pub vcpus: u8,
    #[sqlx(try_from = "i32")]
    pub memory_mib: u32,
    #[sqlx(try_from = "i32")]
    pub disk_mib: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema, sqlx::Type)]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
pub enum OnIdle {
    Suspend,
    Pause,
    Delete,
}

/// What happens to a sandbox without being asked for.
#[derive(Debug, Clone, Copy, Serialize, ToSchema, sqlx::FromRow)]
pub struct Policy {
    #[sqlx(try_from = "i32")]
    pub idle_timeout_s: u32,
    pub on_idle: OnIdle,
    #[sqlx(try_from = "i32")]
    pub max_lifetime_s: u32,
    pub wake_on_access: bool,
    pub rolling_snapshots: bool,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            idle_timeout_s: 900,
            on_idle: OnIdle::Suspend,
            max_lifetime_s: 0,
            wake_on_access: true,
            rolling_snapshots: true,
        }
    }
}

impl Shape {
    pub fn size(&self) -> Size {
        Size {
            vcpus: self.vcpus,
            memory_mib: self.memory_mib,
            disk_mib: self.disk_mib,
        }
    }
}

impl NewSandbox {
    /// `inherited` is the shape of the snapshot, if there is one.
    pub fn shape(&self, inherited: Option<&Shape>) -> Result<Shape> {
        let size = inherited.map_or_else(Size::default, Shape::size);
        let template = inherited.map_or(DEFAULT_TEMPLATE, |shape| &shape.template);
        let shape = self.sized(self.template.as_deref().unwrap_or(template), size)?;
        if inherited.is_some_and(|inherited| self.template.is_some() || *inherited != shape) {
            return Err(Error::invalid(
                "a sandbox from a `snapshot` has that snapshot's template and size; \
                 leave out `template`, `vcpus`, `memory_mib` and `disk_mib`",
            ));
        }
        Ok(shape)
    }

    /// The size that it asks for, and otherwise `size`.
    pub fn sized(&self, template: &str, size: Size) -> Result<Shape> {
        let vcpus = within("vcpus", self.vcpus.unwrap_or(size.vcpus.into()), VCPUS)?;
        if vcpus > 1 && vcpus % 2 == 1 {
            return Err(Error::invalid("`vcpus` must be 1 or an even number"));
        }
        Ok(Shape {
            template: template.into(),
            vcpus: vcpus.try_into().map_err(Error::internal)?,
            memory_mib: within(
                "memory_mib",
                self.memory_mib.unwrap_or(size.memory_mib),
                MEMORY_MIB,
            )?,
            disk_mib: within("disk_mib", self.disk_mib.unwrap_or(size.disk_mib), DISK_MIB)?,
        })
    }

    pub fn settings(&self) -> Result<(Metadata, Policy)> {
        let changes = SandboxChanges {
            metadata: self.metadata.clone(),
            idle_timeout_s: self.idle_timeout_s,
            on_idle: self.on_idle,
            max_lifetime_s: self.max_lifetime_s,
            wake_on_access: self.wake_on_access,
            rolling_snapshots: self.rolling_snapshots,
        };
        changes.apply(Metadata::new(), Policy::default())
    }
}

impl SandboxChanges {
    pub fn apply(self, metadata: Metadata, policy: Policy) -> Result<(Metadata, Policy)> {
        let metadata = self.metadata.unwrap_or(metadata);
        check_metadata(&metadata)?;
        let timeout = |name, new: Option<u32>, old| within(name, new.unwrap_or(old), TIMEOUT_S);
        let policy = Policy {
            idle_timeout_s: timeout("idle_timeout_s", self.idle_timeout_s, policy.idle_timeout_s)?,
            on_idle: self.on_idle.unwrap_or(policy.on_idle),
            max_lifetime_s: timeout("max_lifetime_s", self.max_lifetime_s, policy.max_lifetime_s)?,
            wake_on_access: self.wake_on_access.unwrap_or(policy.wake_on_access),
            rolling_snapshots: self.rolling_snapshots.unwrap_or(policy.rolling_snapshots),
        };
        Ok((metadata, policy))
    }
}

fn check_metadata(metadata: &Metadata) -> Result<()> {
    let texts = || metadata.keys().chain(metadata.values());
    if metadata.len() > MAX_METADATA_ENTRIES
        || texts().map(String::len).sum::<usize>() > MAX_METADATA_BYTES
    {
        return Err(Error::invalid(format!(
            "`metadata` can have at most {MAX_METADATA_ENTRIES} entries and {MAX_METADATA_BYTES} bytes"
        )));
    }
    if texts().any(|text| text.contains('\0')) {
        return Err(Error::invalid("`metadata` cannot contain a NUL character"));
    }
    Ok(())
}

pub fn within(field: &str, value: u32, range: RangeInclusive<u32>) -> Result<u32> {
    if range.contains(&value) {
        return Ok(value);
    }
    let (least, most) = range.into_inner();
    Err(Error::invalid(format!(
        "`{field}` must be from {least} to {most}"
    )))
}
