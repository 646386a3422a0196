//! The forms that begin a build.

use axum::{
    extract::Request,
    response::{IntoResponse, Redirect, Response},
};
use bulkhead_server::{
    Error, Result,
    manage::{Chain, tenants},
    templates::{self, Credentials, NewBuild, Step, uploads},
};

use super::{LIST, builds};
use crate::{
    context::Context,
    ui::{Field, Form, Input},
};

pub async fn from_image(cx: Context, input: Input) -> Result<Response> {
    let owner = cx.change()?;
    let form = begin(&cx, "Build from an image", &input)
        .await?
        .field(
            Field::text("image", "Image")
                .placeholder("registry.example.com/team/tools:v3")
                .hint("The network rules must allow its registry. Without an image, the build starts from “base”.")
                .optional(),
        )
        .field(Field::text("username", "User name at the registry").optional())
        .field(Field::password("password", "Password or token").hint("It is not stored.").optional())
        .fields(options());
    let act = async {
        let credentials = match (input.optional("username"), input.secret("password")) {
            (Some(username), Some(password)) => Some(Credentials { username, password }),
            (Some(_), None) => return Err(Error::invalid("fill this in").in_field("password")),
            (None, Some(_)) => return Err(Error::invalid("fill this in").in_field("username")),
            (None, None) => None,
        };
        let new = NewBuild {
            image: input.optional("image"),
            credentials,
            ..read(&input)?
        };
        launch(&cx, owner, new).await
    };
    form.handle(&input, act).await
}

pub async fn from_archive(cx: Context, request: Request) -> Result<Response> {
    let owner = cx.change()?;
    let (input, mut file) = Input::before_upload("archive", request).await?;
    let form = begin(&cx, "Build from an archive", &input)
        .await?
        .fields(options())
        .field(Field::upload("archive", "Archive").hint(
            "What “docker save” writes, or an OCI archive. It may be compressed with gzip or zstd.",
        ));
    let act = async {
        let new = read(&input)?;
        let file = file
            .as_mut()
            .ok_or_else(|| Error::invalid("choose a file").in_field("archive"))?;
        let upload = uploads::put(&cx.app, cx.actor(), owner, new.tenant.as_deref(), file).await?;
        launch(
            &cx,
            owner,
            NewBuild {
                archive: Some(upload.id),
                ..new
            },
        )
        .await
    };
    form.handle(&input, act).await
}

async fn begin(cx: &Context, title: &str, input: &Input) -> Result<Form> {
    let name = Field::text("name", "Name")
        .value(input.text("name"))
        .hint("What sandboxes will ask for. Add a tag as in “tools:v3”. Building a name again replaces it once the build succeeds.");
    let form = Form::new(title, "Build", LIST).field(name);
    if cx.visitor.chain() != Chain::Operator {
        return Ok(form.intro("Every app of this tenant can create sandboxes from the template."));
    }
    let field = Field::select("tenant", "Build in the tenant")
        .hint("The build runs under its network rules and quotas, and is stored under its key.");
    let all = tenants::list(&cx.app, cx.actor()).await?;
    let field = all
        .iter()
        .fold(field, |field, it| field.option(it.id, &it.name, ""));
    Ok(form
        .intro("Every tenant can create sandboxes from the template.")
        .field(field))
}

fn options() -> [Field; 6] {
    [
        Field::lines("run", "Commands").hint(
            "A shell script that runs as root during the build, and stops at its first error.",
        ),
        Field::text("start", "Start command").hint("It is running in every new sandbox."),
        Field::text("ready", "Ready command").hint("It succeeds once the start command is ready."),
        Field::number("vcpus", "vCPUs", ""),
        Field::number("memory_mib", "Memory", "MiB"),
        Field::number("disk_mib", "Disk", "MiB"),
    ]
    .map(Field::optional)
}

fn read(input: &Input) -> Result<NewBuild> {
    let run = input.optional("run").map(|script| Step::Run {
        // Browsers end lines with CR LF.
        command: format!("set -e\n{}", script.replace("\r\n", "\n")),
        user: Some("root".into()),
    });
    Ok(NewBuild {
        name: input.required("name")?,
        tenant: input.optional("tenant"),
        steps: Vec::from_iter(run),
        start: input.optional("start"),
        ready: input.optional("ready"),
        vcpus: input.parse("vcpus", "a whole number")?,
        memory_mib: input.parse("memory_mib", "a whole number")?,
        disk_mib: input.parse("disk_mib", "a whole number")?,
        ..NewBuild::default()
    })
}

async fn launch(cx: &Context, owner: Chain, new: NewBuild) -> Result<Response> {
    let build = templates::build(&cx.app, cx.actor(), owner, new).await?;
    Ok(Redirect::to(&builds::path(build.template_id, build.id)).into_response())
}
