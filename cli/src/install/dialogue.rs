//! Questions to the operator, which take their defaults when nobody is there to answer.

use std::io::{self, IsTerminal, Write};

use anyhow::{Context, Result, ensure};

use super::say;

#[derive(Debug, Clone, Copy, clap::Args)]
pub struct Dialogue {
    /// Ask nothing, and take the defaults, as when the input is no terminal
    #[arg(long)]
    pub unattended: bool,
}

impl Dialogue {
    pub fn is_attended(self) -> bool {
        !self.unattended && io::stdin().is_terminal()
    }

    pub fn confirm(self, question: &str) -> Result<()> {
        let is_yes = |answer: &str| Ok(["y", "yes"].contains(&answer.to_lowercase().as_str()));
        let agreed =
            !self.is_attended() || self.ask(&format!("{question} (yes or no)"), "no", is_yes)?;
        ensure!(agreed, "stopped, with nothing changed");
        Ok(())
    }

    pub fn ask<T>(
        self,
        question: &str,
        default: &str,
        parse: impl Fn(&str) -> Result<T>,
    ) -> Result<T> {
        if !self.is_attended() {
            return parse(default).context(question.to_owned());
        }
        loop {
            write!(io::stderr(), "{question} [{default}]: ")?;
            let answer = io::stdin()
                .lines()
                .next()
                .context("the input has ended")??;
            match parse(
                Some(answer.trim())
                    .filter(|answer| !answer.is_empty())
                    .unwrap_or(default),
            ) {
                Ok(value) => return Ok(value),
                Err(error) => say(&format!("{error:#}")),
            }
        }
    }
}
