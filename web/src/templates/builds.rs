//! One build, and its log.

use askama::Template;
use axum::{
    http::{HeaderValue, header},
    response::Response,
};
use bulkhead_protocol::{BuildId, TemplateId};
use bulkhead_server::{
    Result,
    templates::{
        Build, Logs, builds,
        logs::{self, MAX_READ},
    },
};

use crate::{
    context::{Context, Id},
    ui::{
        Form, Input, done, page,
        show::{Amount, Moment, Status, sentence, unmasked},
    },
};

const REFRESH_S: HeaderValue = HeaderValue::from_static("3");

#[derive(Template)]
#[template(path = "templates/build.html")]
struct Show {
    build: Build,
    logs: Logs,
    offset: u32,
    has_more: bool,
    follows: bool,
    may_change: bool,
}

pub fn path(template: TemplateId, build: BuildId) -> String {
    format!("{}/builds/{build}", super::path(template))
}

pub async fn show(
    cx: Context,
    Id(id): Id<TemplateId>,
    Id(build): Id<BuildId, 1>,
    input: Input,
) -> Result<Response> {
    let (app, actor, owner) = (&cx.app, cx.actor(), cx.visitor.chain());
    let offset = input.parse("offset", "a number")?.unwrap_or(0);
    let build = builds::get(app, actor, owner, id.as_str(), build).await?;
    let read = |offset, limit| logs::read(app, actor, owner, id.as_str(), build.id, offset, limit);
    let logs = read(offset, MAX_READ).await?;
    let has_more = !logs.done && !read(logs.next_offset, 1).await?.items.is_empty();
    // A page that reloads itself can be stopped, for those who read slowly or by ear.
    let follows = !build.status.is_over() && !input.has("still");
    let show = Show {
        build,
        logs,
        offset,
        has_more,
        follows,
        may_change: cx.may_change(),
    };
    let mut response = page(format!("A build of {}", show.build.template), &show)?;
    if follows {
        response.headers_mut().insert(header::REFRESH, REFRESH_S);
    }
    Ok(response)
}

pub async fn cancel(
    cx: Context,
    Id(id): Id<TemplateId>,
    Id(build): Id<BuildId, 1>,
    input: Input,
) -> Result<Response> {
    let (owner, back) = (cx.change()?, path(id, build));
    let name = builds::get(&cx.app, cx.actor(), owner, id.as_str(), build)
        .await?
        .template;
    let form = Form::new(format!("Stop this build of {name}?"), "Stop build", &back)
        .loses("What it has done so far is lost. The template's tags stay where they are.");
    let act = async {
        builds::cancel(&cx.app, cx.actor(), owner, id.as_str(), build).await?;
        done(&back, "The build is stopped.")
    };
    form.handle(&input, act).await
}
