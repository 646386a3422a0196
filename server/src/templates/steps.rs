//! What each kind of step does in the builder.

use std::collections::BTreeMap;

use bulkhead_protocol::{
    Env,
    guest::{CommandSpec, DEFAULT_PATH, ImageOperation, Placement},
};

use super::{Step, builder::Builder, engine::Job, recipe::parse_mode, uploads::Stored, variables};
use crate::{
    Code, Error, Result,
    images::{self, Archive},
};

const MAX_QUOTED_CHARS: usize = 200;

impl Job {
    pub async fn perform(&self, builder: &Builder<'_>, step: &Step, as_on_e2b: bool) -> Result<()> {
        let known = builder.settings().await?.env;
        let expand = |text: &str| expand(text, &known);
        match step {
            Step::Run { command, user } => {
                let spec = CommandSpec {
                    user: user.as_deref().map(expand),
                    ..CommandSpec::shell(command.clone())
                };
                let mut error = match builder.run(spec, &self.log).await {
                    Ok(exit) if exit.code == 0 => return Ok(()),
                    Ok(exit) => Error::invalid(format!("exit status {}", exit.code)),
                    Err(error) => error,
                };
                let quoted: String = command.chars().take(MAX_QUOTED_CHARS).collect();
                error.detail = format!("failed to run command '{quoted}': {}", error.detail).into();
                Err(error)
            }
            Step::Copy {
                upload,
                source,
                destination,
                user,
                mode,
            } => {
                let placement = Placement {
                    source: source.clone().unwrap_or_default(),
                    is_selected: as_on_e2b,
                    destination: expand(destination),
                    owner: user.as_deref().map(expand),
                    mode: parse_mode(mode.as_deref())?,
                };
                let upload = Stored::open(&self.app, self.template.tenant_id, *upload).await?;
                let tar = images::uncompressed("the upload", upload.read(0, upload.size()).await?);
                (builder.send(ImageOperation::Copy(placement), tar).await).map_err(advise)
            }
            Step::Env { env } => {
                let new = env.iter().map(|(name, value)| (name.into(), expand(value)));
                let new = Env::try_from(new.collect::<BTreeMap<String, _>>());
                let env = new.and_then(|new| known.clone().merged(new));
                let env = env.map_err(|error| Error::invalid(error.to_string()))?;
                builder.configure(|it| it.env = env).await
            }
            Step::Workdir { path } => {
                let path = expand(path);
                builder.configure(|it| it.workdir = Some(path)).await
            }
            Step::User { user } => {
                let user = expand(user);
                if as_on_e2b {
                    let name = user.clone();
                    builder.call(ImageOperation::AddUser { name }).await?;
                }
                builder.configure(|it| it.user = Some(user)).await
            }
        }
    }
}

pub(super) fn advise(mut error: Error) -> Error {
    if error.code == Code::DiskFull {
        error.detail = format!("{}; build with a larger disk", error.detail).into();
    }
    error
}

fn expand(text: &str, known: &Env) -> String {
    let lookup = |name: &str| {
        let mut known = known.iter().chain([("PATH", DEFAULT_PATH)]);
        known.find_map(|(it, value)| (it == name).then_some(value))
    };
    variables::expand(text, &lookup, Env::MAX_VARIABLE_BYTES)
}
