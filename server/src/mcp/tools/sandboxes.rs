//! A sandbox's life.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::json;
use time::OffsetDateTime;
use utoipa::ToSchema;

use super::{Context, DONE, Done, Effect, Id, PAGE_SIZE, Tool};
use crate::{
    Result,
    api::extract::deserialize,
    idempotency::Idempotency,
    paging::PageQuery,
    sandboxes::{self, Sandbox, State},
};

#[derive(Serialize, ToSchema)]
pub(super) struct Described {
    sandbox_id: String,
    #[schema(inline)]
    state: State,
    /// Why it is in that state, if nobody asked for it.
    reason: Option<String>,
    template: String,
    vcpus: u8,
    memory_mib: u32,
    metadata: BTreeMap<String, String>,
    #[serde(with = "time::serde::rfc3339")]
    created_at: OffsetDateTime,
}

impl From<Sandbox> for Described {
    fn from(sandbox: Sandbox) -> Self {
        Self {
            sandbox_id: sandbox.id.to_string(),
            state: sandbox.state,
            reason: sandbox.reason,
            template: sandbox.shape.template,
            vcpus: sandbox.shape.vcpus,
            memory_mib: sandbox.shape.memory_mib,
            metadata: sandbox.metadata,
            created_at: sandbox.created_at,
        }
    }
}

#[derive(Serialize, ToSchema)]
pub(super) struct Several {
    #[schema(inline)]
    sandboxes: Vec<Described>,
    /// The `cursor` for more, if there are more.
    next_cursor: Option<String>,
}

/// Start a new sandbox: an isolated Linux virtual machine for running commands and keeping files.
/// Use the returned sandbox_id with the other tools, and reuse one sandbox for a whole task. When
/// idle it is suspended, and the next command or file access wakes it.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Create {
    /// A name from list_templates. The default, `base`, is Debian with Python and sudo.
    template: Option<String>,
    /// Environment variables for every command.
    env: Option<BTreeMap<String, String>>,
    /// Labels by which to recognise it later.
    metadata: Option<BTreeMap<String, String>>,
    /// 1 or an even number.
    vcpus: Option<u32>,
    /// Memory, in MiB.
    memory_mib: Option<u32>,
    /// Seconds after which it is deleted. By default it stays until delete_sandbox.
    max_lifetime_s: Option<u32>,
}

impl Tool for Create {
    const NAME: &str = "create_sandbox";
    const TITLE: &str = "Create a sandbox";
    const EFFECT: Effect = Effect::Adds;
    type Output = Described;

    async fn call(self, cx: Context) -> Result<Described> {
        let new = deserialize(json!(self))?;
        let sandbox = sandboxes::create(&cx.app, &cx.caller, new, Idempotency::default());
        Ok(sandbox.await?.into())
    }
}

/// List the existing sandboxes, newest first, with their ids, states and labels.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct List {
    /// The `next_cursor` of the call before.
    cursor: Option<String>,
}

impl Tool for List {
    const NAME: &str = "list_sandboxes";
    const TITLE: &str = "List sandboxes";
    const EFFECT: Effect = Effect::Reads;
    type Output = Several;

    async fn call(self, cx: Context) -> Result<Several> {
        let page = PageQuery {
            cursor: self.cursor,
            limit: Some(PAGE_SIZE),
        };
        let page = sandboxes::list(&cx.app, &cx.caller, deserialize(json!({}))?, &page).await?;
        let page = page.map(Described::from);
        Ok(Several {
            sandboxes: page.items,
            next_cursor: page.next,
        })
    }
}

/// Save a sandbox with its files, memory and running processes, and free its machine. Nothing is
/// lost. Use it to put work aside.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Suspend {
    #[schema(inline)]
    sandbox_id: Id,
}

impl Tool for Suspend {
    const NAME: &str = "suspend_sandbox";
    const TITLE: &str = "Suspend a sandbox";
    const EFFECT: Effect = Effect::Switches;
    type Output = Described;

    async fn call(self, cx: Context) -> Result<Described> {
        Ok(
            sandboxes::suspend(&cx.app, &cx.caller, self.sandbox_id.get()?)
                .await?
                .into(),
        )
    }
}

/// Bring a suspended, paused or failed sandbox back to running, from where it was last saved.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Resume {
    #[schema(inline)]
    sandbox_id: Id,
}

impl Tool for Resume {
    const NAME: &str = "resume_sandbox";
    const TITLE: &str = "Resume a sandbox";
    const EFFECT: Effect = Effect::Switches;
    type Output = Described;

    async fn call(self, cx: Context) -> Result<Described> {
        Ok(
            sandboxes::resume(&cx.app, &cx.caller, self.sandbox_id.get()?, None)
                .await?
                .into(),
        )
    }
}

/// Copy a sandbox with its files, memory and running processes into a new one. The original is
/// unchanged. Use it to try something risky, or several approaches from one state.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Fork {
    #[schema(inline)]
    sandbox_id: Id,
}

impl Tool for Fork {
    const NAME: &str = "fork_sandbox";
    const TITLE: &str = "Fork a sandbox";
    const EFFECT: Effect = Effect::Adds;
    type Output = Described;

    async fn call(self, cx: Context) -> Result<Described> {
        let id = self.sandbox_id.get()?;
        let mut forks = sandboxes::fork(&cx.app, &cx.caller, id, 1, Idempotency::default()).await?;
        Ok(forks.pop().ok_or_else(sandboxes::not_found)?.into())
    }
}

/// Delete a sandbox with all of its files and processes. This cannot be undone, so read out what is
/// still needed first.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Delete {
    #[schema(inline)]
    sandbox_id: Id,
}

impl Tool for Delete {
    const NAME: &str = "delete_sandbox";
    const TITLE: &str = "Delete a sandbox";
    const EFFECT: Effect = Effect::Destroys;
    type Output = Done;

    async fn call(self, cx: Context) -> Result<Done> {
        sandboxes::delete(&cx.app, &cx.caller, self.sandbox_id.get()?).await?;
        Ok(DONE)
    }
}
