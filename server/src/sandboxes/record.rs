//! A sandbox's row.

use std::fmt;

use bulkhead_protocol::{
    AppId, Env, NodeId, SandboxId, SnapshotId, TenantId, VolumeId,
    egress::Narrowing,
    node::{Generation, VmStatus, VmmKind},
    software::Software,
};
use serde::{Deserialize, Serialize};
use time::OffsetDateTime;
use utoipa::ToSchema;

use super::{Metadata, Policy, Shape, term::Term};
use crate::{
    App, Code, Error, Result, connectors::access::Access, keys, ports::Exposure, volumes::Mounted,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema, sqlx::Type)]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
#[schema(as = SandboxState)]
pub enum State {
    Creating,
    Running,
    Paused,
    Suspended,
    Failed,
}

impl State {
    pub fn has_vm(self) -> bool {
        matches!(self, Self::Running | Self::Paused)
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Create,
    Resume,
    Rollback,
    Recovery,
    /// It went to another node, and lost nothing.
    Move,
}

/// Why a sandbox has left its node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, sqlx::Type)]
#[sqlx(type_name = "text", rename_all = "snake_case")]
pub enum Displaced {
    Moved,
    NodeLost,
}

/// How the sandbox's latest VM came to be.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct LastStart {
    pub cause: Cause,
    #[serde(with = "time::serde::rfc3339")]
    pub at: OffsetDateTime,
    /// What it was restored from, unless that was its template.
    pub snapshot: Option<SnapshotId>,
    /// How old the snapshot was. After a recovery from the template, how old the sandbox was.
    pub snapshot_age_s: Option<f64>,
    /// False if the memory image could not be loaded, so that the guest booted from its disk.
    pub memory_restored: bool,
    /// Its node was lost, and with it whatever had happened since the snapshot.
    #[serde(default)]
    pub node_lost: bool,
}

#[derive(Debug, Clone, sqlx::FromRow)]
pub struct Sandbox {
    pub id: SandboxId,
    pub tenant_id: TenantId,
    pub app_id: AppId,
    #[sqlx(flatten)]
    pub shape: Shape,
    pub sealed_env: Option<Vec<u8>>,
    pub parent_sandbox: Option<SandboxId>,
    pub parent_snapshot: Option<SnapshotId>,
    pub created_at: OffsetDateTime,
    #[sqlx(json)]
    pub metadata: Metadata,
    #[sqlx(flatten)]
    pub policy: Policy,
    #[sqlx(json)]
    pub network: Narrowing,
    #[sqlx(flatten)]
    pub access: Access,
    #[sqlx(json)]
    pub ports: Exposure,
    #[sqlx(flatten)]
    pub term: Term,

    pub claim: i64,
    pub unsettled: bool,
    pub quarantined: bool,

    pub state: State,
    pub reason: Option<String>,
    /// Where it runs, or ran last.
    pub node_id: NodeId,
    #[sqlx(json)]
    pub vmm: VmmKind,
    /// That of the last start that was committed.
    pub generation: Generation,
    /// The highest generation that a node may have been asked to start. None is used twice.
    pub issued: Generation,
    /// A start is under way. It holds its memory, and keeps its snapshot in the store.
    pub starting: bool,
    pub starting_from: Option<SnapshotId>,
    /// The snapshot that it last took or was restored from. The next one builds on it, and a
    /// recovery starts from it.
    pub base: Option<SnapshotId>,
    /// The node's boot snapshot of the template, on which the first snapshot builds.
    pub boot: Option<SnapshotId>,
    /// They change only together with `base`, which therefore has the same slots and paths.
    #[sqlx(json)]
    pub mounts: Vec<Mounted>,
    #[sqlx(json(nullable))]
    pub last_start: Option<LastStart>,
    #[sqlx(json)]
    pub software: Software,
    /// How many recoveries in a row did not last.
    pub crashes: i32,
    /// Its newest state is in its node's container alone, which was locked.
    pub saved_on_node: bool,
    /// For its next start to tell.
    pub displaced: Option<Displaced>,
}

impl Sandbox {
    pub fn with_state(&self, state: State, reason: Option<String>) -> Self {
        Self {
            state,
            reason,
            ..self.clone()
        }
    }

    pub fn volumes(&self) -> Vec<VolumeId> {
        self.mounts.iter().map(|mount| mount.volume).collect()
    }

    /// What its node should report.
    pub fn expected_vm(&self) -> Option<VmStatus> {
        self.state.has_vm().then(|| VmStatus {
            sandbox: self.id,
            tenant: self.tenant_id,
            generation: self.generation,
            paused: self.state == State::Paused || self.quarantined,
            slots: self.mounts.iter().map(|mount| mount.slot).collect(),
        })
    }

    /// Whether a VM of this generation is the committed one, or may yet be committed.
    pub fn stands_for(&self, generation: Generation) -> bool {
        let is_starting = self.starting || self.state == State::Creating;
        (self.state.has_vm() && generation == self.generation)
            || (is_starting && generation == self.issued)
    }

    pub fn check_not_quarantined(&self) -> Result<()> {
        match self.quarantined {
            true => Err(crate::manage::quarantine::refusal()),
            false => Ok(()),
        }
    }

    /// The error for something that its state does not allow.
    pub fn cannot(&self, action: &str) -> Error {
        let state = self.state;
        let advice = match state {
            State::Creating => "; wait until it is running",
            State::Running => "",
            State::Paused | State::Suspended | State::Failed => "; resume it first",
        };
        let detail = format!("cannot {action} a sandbox whose state is {state}{advice}");
        Error::new(Code::InvalidState, detail)
    }

    pub async fn env(&self, app: &App) -> Result<Env> {
        open_env(app, self.tenant_id, self.id, self.sealed_env.as_deref()).await
    }
}

pub fn env_context(sandbox: SandboxId) -> String {
    format!("sandbox/{sandbox}/env")
}

/// One copy of `env` for each sandbox, which opens for no other.
pub async fn seal_env(
    app: &App,
    tenant: TenantId,
    sandboxes: &[SandboxId],
    env: &Env,
) -> Result<Vec<Option<Vec<u8>>>> {
    if env.is_empty() {
        return Ok(vec![None; sandboxes.len()]);
    }
    let key = keys::secrets(app, tenant).await?;
    let json = serde_json::to_vec(env).map_err(Error::internal)?;
    let seal = |&sandbox| key.seal(&env_context(sandbox), &json).map(Some);
    let sealed: Result<_, _> = sandboxes.iter().map(seal).collect();
    sealed.map_err(Error::internal)
}

pub async fn open_env(
    app: &App,
    tenant: TenantId,
    sandbox: SandboxId,
    sealed: Option<&[u8]>,
) -> Result<Env> {
    let Some(sealed) = sealed else {
        return Ok(Env::default());
    };
    let key = keys::secrets(app, tenant).await?;
    let json = key.open(&env_context(sandbox), sealed);
    serde_json::from_slice(&json.map_err(Error::internal)?).map_err(Error::internal)
}
