//! Built templates: a tenant's own, or for an operator the system-wide ones.

mod builds;
mod new;

use askama::Template as Page;
use axum::{Router, response::Response, routing::get};
use bulkhead_protocol::TemplateId;
use bulkhead_server::{
    App, Error, Result,
    manage::{Chain, fleet},
    templates::{self, Build, BuildStatus, Template, TemplateKind, tags},
};

use crate::{
    context::{Context, Id},
    ui::{
        Field, Form, Input, Pager, done, page,
        show::{Amount, Badge, Moment, Status, Tone},
    },
};

pub const LIST: &str = "/templates";

pub fn routes() -> Router<App> {
    Router::new()
        .route("/templates", get(list))
        .route("/templates/new", get(new::from_image).post(new::from_image))
        .route(
            "/templates/upload",
            get(new::from_archive).post(new::from_archive),
        )
        .route("/templates/{id}", get(show))
        .route("/templates/{id}/builds/{build}", get(builds::show))
        .route(
            "/templates/{id}/builds/{build}/cancel",
            get(builds::cancel).post(builds::cancel),
        )
        .route("/templates/{id}/tag", get(tag).post(tag))
        .route("/templates/{id}/untag", get(untag).post(untag))
        .route("/templates/{id}/delete", get(delete).post(delete))
}

#[derive(Page)]
#[template(path = "templates/list.html")]
struct List {
    pager: Pager,
    own: Vec<Template>,
    shared: Vec<Template>,
    may_change: bool,
    /// For an operator.
    fleet: Option<(Vec<fleet::Template>, Vec<fleet::Outdated>)>,
}

#[derive(Page)]
#[template(path = "templates/template.html")]
struct Show {
    template: Template,
    pager: Pager,
    builds: Vec<Build>,
    may_change: bool,
}

impl Status for BuildStatus {
    fn badge(&self) -> Badge {
        match self {
            Self::Waiting => Tone::Neutral.badge("Waiting"),
            Self::Building => Tone::Info.badge("Building"),
            Self::Ready => Tone::Good.badge("Ready"),
            Self::Failed => Tone::Bad.badge("Failed"),
        }
    }
}

fn path(template: impl std::fmt::Display) -> String {
    format!("{LIST}/{template}")
}

fn is_owned_by(owner: Chain, template: &Template) -> bool {
    match owner {
        Chain::Operator => template.kind == TemplateKind::System,
        Chain::Tenant(_) => template.kind == TemplateKind::Own,
    }
}

/// What is only shared with them has no page.
async fn own(cx: &Context, id: TemplateId) -> Result<Template> {
    let owner = cx.visitor.chain();
    let template = templates::get(&cx.app, cx.actor(), owner, id.as_str()).await?;
    let own = is_owned_by(owner, &template).then_some(template);
    own.ok_or_else(|| Error::not_found("template"))
}

async fn list(cx: Context, input: Input) -> Result<Response> {
    let (app, actor, owner) = (&cx.app, cx.actor(), cx.visitor.chain());
    let found = templates::list(app, actor, owner, &Pager::query(&input)).await?;
    let pager = Pager::new(&input, &found);
    let (own, shared) = (found.items.into_iter()).partition(|it| is_owned_by(owner, it));
    let fleet = match owner {
        Chain::Operator => Some((
            fleet::templates(app, actor).await?,
            fleet::outdated(app, actor).await?,
        )),
        Chain::Tenant(_) => None,
    };
    let list = List {
        pager,
        own,
        shared,
        may_change: cx.may_change(),
        fleet,
    };
    page("Templates", &list)
}

async fn show(cx: Context, Id(id): Id<TemplateId>, input: Input) -> Result<Response> {
    let (template, query) = (own(&cx, id).await?, Pager::query(&input));
    let builds =
        templates::builds::list(&cx.app, cx.actor(), cx.visitor.chain(), id.as_str(), &query)
            .await?;
    let show = Show {
        template,
        pager: Pager::new(&input, &builds),
        builds: builds.items,
        may_change: cx.may_change(),
    };
    page(&show.template.name, &show)
}

fn tag_field(template: &Template, name: &'static str, label: &str, input: &Input) -> Field {
    let field = Field::select(name, label).value(input.text(name));
    (template.tags.iter()).fold(field, |field, it| field.option(&it.tag, &it.tag, ""))
}

async fn tag(cx: Context, Id(id): Id<TemplateId>, input: Input) -> Result<Response> {
    let (owner, template) = (cx.change()?, own(&cx, id).await?);
    let form = Form::new(
        format!("Tag a build of {}", template.name),
        "Set tag",
        &path(id),
    )
    .field(tag_field(
        &template,
        "from",
        "The build that has the tag",
        &input,
    ))
    .field(
        Field::text("tag", "Also gets the tag")
            .hint("If another build has it, it moves. Sandboxes that name no tag get “default”."),
    );
    let act = async {
        let (from, tag) = (input.required("from")?, input.required("tag")?);
        tags::assign(&cx.app, cx.actor(), owner, id.as_str(), &from, &[tag]).await?;
        done(&path(id), "The tag is set.")
    };
    form.handle(&input, act).await
}

async fn untag(cx: Context, Id(id): Id<TemplateId>, input: Input) -> Result<Response> {
    let (owner, template) = (cx.change()?, own(&cx, id).await?);
    let form = Form::new(
        format!("Remove a tag of {}?", template.name),
        "Remove tag",
        &path(id),
    )
    .loses("No sandbox can be created by this tag, and a build that loses its last tag is erased.")
    .field(tag_field(&template, "tag", "Tag", &input));
    let act = async {
        tags::remove(
            &cx.app,
            cx.actor(),
            owner,
            id.as_str(),
            &[input.required("tag")?],
        )
        .await?;
        done(&path(id), "The tag is removed.")
    };
    form.handle(&input, act).await
}

async fn delete(cx: Context, Id(id): Id<TemplateId>, input: Input) -> Result<Response> {
    let (owner, Template { name, .. }) = (cx.change()?, own(&cx, id).await?);
    let form = Form::new(format!("Delete {name}?"), "Delete template", &path(id))
        .intro("Sandboxes that came from it stay whole.")
        .loses(
            "Its builds, tags and logs are erased for good, and no sandbox can be created from it.",
        )
        .confirmed_by(&name);
    let act = async {
        templates::delete(&cx.app, cx.actor(), owner, id.as_str()).await?;
        done(LIST, "The template is deleted.")
    };
    form.handle(&input, act).await
}
