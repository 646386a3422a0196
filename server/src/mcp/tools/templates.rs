//! Templates.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Context, Effect, PAGE_SIZE, Tool};
use crate::{
    Result,
    paging::PageQuery,
    templates::{self, DEFAULT_TAG, Template, TemplateKind},
};

/// List what a sandbox can be created from: `base`, and the templates with other software that
/// this organisation has added.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct List {
    /// The `next_cursor` of the call before.
    cursor: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Offered {
    /// Each is a `template` for create_sandbox.
    templates: Vec<String>,
    /// The `cursor` for more, if there are more.
    next_cursor: Option<String>,
}

impl Tool for List {
    const NAME: &str = "list_templates";
    const TITLE: &str = "List templates";
    const EFFECT: Effect = Effect::Reads;
    type Output = Offered;

    async fn call(self, cx: Context) -> Result<Offered> {
        let page = PageQuery {
            cursor: self.cursor,
            limit: Some(PAGE_SIZE),
        };
        let page =
            templates::list(&cx.app, &cx.caller.actor(), cx.caller.tenant.into(), &page).await?;
        Ok(Offered {
            templates: page.items.into_iter().flat_map(names).collect(),
            next_cursor: page.next,
        })
    }
}

/// A built template without tags cannot be started.
fn names(
    Template {
        name, kind, tags, ..
    }: Template,
) -> Vec<String> {
    if kind == TemplateKind::Node {
        return vec![name];
    }
    let tagged = tags.into_iter().map(|it| match &*it.tag {
        DEFAULT_TAG => name.clone(),
        tag => format!("{name}:{tag}"),
    });
    tagged.collect()
}
