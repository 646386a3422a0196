//! The code interpreter.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    Context, DEFAULT_TIMEOUT_S, Effect, Id, MAX_PICTURE_BYTES, MAX_TIMEOUT_S, Picture, Tool,
    excerpt::Excerpt,
};
use crate::{
    Result,
    ports::interpreter::{self, Cell},
    sandboxes::within,
};

const MAX_PICTURES: usize = 8;

/// Run Python in a sandbox's IPython kernel, as a notebook cell: variables and imports last from
/// call to call. pandas and matplotlib are installed, and charts come back as images. The sandbox
/// must be created with the template `code-interpreter-v1`.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Run {
    #[schema(inline)]
    sandbox_id: Id,
    /// The cell. The value of its last expression is returned.
    code: String,
    /// Seconds until it is interrupted: 60 by default, and at most 3600.
    timeout_s: Option<u32>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Outcome {
    stdout: String,
    stderr: String,
    /// What it displayed and the value of its last expression, as text.
    result: String,
    /// The exception that it raised, with its traceback.
    error: Option<String>,
    timed_out: bool,
    /// Some text or pictures are left out.
    truncated: bool,
    #[serde(skip)]
    pictures: Vec<Picture>,
}

impl Tool for Run {
    const NAME: &str = "run_code";
    const TITLE: &str = "Run Python code";
    const EFFECT: Effect = Effect::Anything;
    type Output = Outcome;

    async fn call(self, cx: Context) -> Result<Outcome> {
        let timeout = self.timeout_s.unwrap_or(DEFAULT_TIMEOUT_S);
        let cell = Cell {
            code: self.code,
            language: None,
            context_id: None,
            timeout: Duration::from_secs(within("timeout_s", timeout, 1..=MAX_TIMEOUT_S)?.into()),
        };
        let ran = interpreter::run(&cx.app, &cx.caller, self.sandbox_id.get()?, cell).await?;
        let (mut texts, mut pictures, mut truncated) = (Vec::new(), Vec::new(), ran.truncated);
        let mut room = MAX_PICTURE_BYTES / 3 * 4;
        for shown in ran.results {
            texts.extend(shown.markdown.or(shown.text));
            let png = shown.png.map(|data| ("image/png", data));
            let Some((mime_type, data)) = png.or(shown.jpeg.map(|data| ("image/jpeg", data)))
            else {
                continue;
            };
            match room.checked_sub(data.len() as u64) {
                Some(left) if pictures.len() < MAX_PICTURES => {
                    room = left;
                    pictures.push(Picture {
                        mime_type,
                        data: data.trim_end().into(),
                    });
                }
                _ => truncated = true,
            }
        }
        let mut cut = |text: &str| {
            let mut excerpt = Excerpt::default();
            excerpt.push(text.as_bytes());
            truncated |= excerpt.is_cut();
            excerpt.text()
        };
        Ok(Outcome {
            stdout: cut(&ran.stdout),
            stderr: cut(&ran.stderr),
            result: cut(&texts.join("\n")),
            error: ran
                .error
                .map(|it| cut(&format!("{}: {}\n{}", it.name, it.value, it.traceback))),
            timed_out: ran.timed_out,
            truncated,
            pictures,
        })
    }

    fn pictures(outcome: &mut Outcome) -> Vec<Picture> {
        std::mem::take(&mut outcome.pictures)
    }
}
