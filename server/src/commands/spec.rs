//! What a caller may ask of a command.

use std::num::NonZeroU16;

use bulkhead_protocol::{
    CommandId, Env,
    guest::{CommandSpec, TerminalSize},
};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    Error, Result,
    guest::{MAX_PATH_BYTES, MAX_USER_BYTES, check_text},
};

const DEFAULT_TIMEOUT_S: f64 = 3600.0;
const MAX_TIMEOUT_S: f64 = 366.0 * 24.0 * 3600.0;

#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewCommand {
    /// A shell line. A terminal without one gets a login shell.
    pub command: Option<String>,
    /// The shell reads the profiles first.
    #[serde(skip)]
    pub login: bool,
    /// Goes over the sandbox's environment.
    pub env: Option<Env>,
    /// The default is the user's home.
    pub cwd: Option<String>,
    /// The default is `user`.
    pub user: Option<String>,
    /// Then all of the command's processes are killed. 0 means never, which is the default for
    /// background commands and terminals; for others it is 3600.
    pub timeout_s: Option<f64>,
    /// Answers as soon as the command has started.
    #[serde(default)]
    pub background: bool,
    pub stdin: Option<Stdin>,
    pub terminal: Option<Size>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "it must be a string or a boolean")]
pub enum Stdin {
    /// Fed to the command, and followed by end of file.
    Text(String),
    /// Whether standard input stays open for the `stdin` route.
    Open(bool),
}

/// A terminal's size in characters.
#[derive(Debug, Clone, Copy, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = TerminalSize)]
pub struct Size {
    #[schema(value_type = u16, minimum = 1)]
    cols: NonZeroU16,
    #[schema(value_type = u16, minimum = 1)]
    rows: NonZeroU16,
}

impl From<Size> for TerminalSize {
    fn from(size: Size) -> Self {
        let (cols, rows) = (size.cols.get(), size.rows.get());
        Self { cols, rows }
    }
}

impl NewCommand {
    /// The request for the guest, and the input to feed to the command once it runs.
    pub(super) fn into_spec(self) -> Result<(CommandSpec, Option<Bytes>)> {
        if self.command.is_none() && self.terminal.is_none() {
            return Err(Error::invalid("missing field `command`"));
        }
        check_text(
            "command",
            self.command.as_deref(),
            CommandSpec::MAX_LINE_BYTES,
        )?;
        check_text("cwd", self.cwd.as_deref(), MAX_PATH_BYTES)?;
        check_text("user", self.user.as_deref(), MAX_USER_BYTES)?;
        let is_open_ended = self.background || self.terminal.is_some();
        let default_timeout = if is_open_ended {
            0.0
        } else {
            DEFAULT_TIMEOUT_S
        };
        let (stdin, input) = match self.stdin {
            Some(Stdin::Text(text)) => (true, Some(text.into())),
            Some(Stdin::Open(open)) => (open, None),
            None => (false, None),
        };
        let spec = CommandSpec {
            id: CommandId::random(),
            line: self.command,
            login: self.login,
            env: self.env.unwrap_or_default(),
            cwd: self.cwd,
            user: self.user,
            timeout_ms: timeout_ms(self.timeout_s.unwrap_or(default_timeout))?,
            stdin: stdin || self.terminal.is_some(),
            terminal: self.terminal.map(Into::into),
        };
        Ok((spec, input))
    }
}

#[expect(
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "the range is checked"
)]
fn timeout_ms(seconds: f64) -> Result<Option<u64>> {
    if !(0.0..=MAX_TIMEOUT_S).contains(&seconds) {
        let detail = format!("`timeout_s` must be from 0 (none) to {MAX_TIMEOUT_S}");
        return Err(Error::invalid(detail));
    }
    Ok(Some((seconds * 1000.0).ceil() as u64).filter(|&ms| ms > 0))
}

/// In the order of their numbers on Linux, which start at 1.
const SIGNALS: [&str; 31] = [
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2",
    "PIPE", "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG",
    "XCPU", "XFSZ", "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS",
];

/// A name such as `SIGTERM`. Requests may leave out the `SIG`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(try_from = "String", into = "String")]
#[schema(value_type = String)]
pub struct Signal(pub(super) u8);

impl Signal {
    pub const KILL: Self = Self(9);
    pub const TERM: Self = Self(15);

    pub fn number(self) -> u8 {
        self.0
    }
}

impl TryFrom<String> for Signal {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        let name = name.to_ascii_uppercase();
        let name = name.strip_prefix("SIG").unwrap_or(&name);
        let known = (1..).zip(SIGNALS).find(|&(_, known)| known == name);
        let number = known
            .ok_or("it must be a signal's name, such as TERM or SIGINT")?
            .0;
        Ok(Self(number))
    }
}

impl From<Signal> for String {
    fn from(Signal(number): Signal) -> Self {
        match SIGNALS.get(usize::from(number).wrapping_sub(1)) {
            Some(name) => format!("SIG{name}"),
            None => format!("SIG{number}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signals_have_their_linux_numbers() {
        let number = |name: &str| Signal::try_from(name.to_owned()).map(Signal::number).ok();
        let names = ["HUP", "SIGKILL", "term", "WINCH", "SYS", "SIG", "9"];
        let numbers = [Some(1), Some(9), Some(15), Some(28), Some(31), None, None];
        assert_eq!(names.map(number), numbers);
        assert_eq!(
            [0, 9, 40].map(|n| String::from(Signal(n))),
            ["SIG0", "SIGKILL", "SIG40"]
        );
    }

    #[test]
    fn a_tiny_time_out_is_still_one() {
        assert_eq!(timeout_ms(0.0).unwrap(), None);
        assert_eq!(timeout_ms(0.0001).unwrap(), Some(1));
        assert_eq!(timeout_ms(1.5).unwrap(), Some(1500));
        assert!(timeout_ms(-1.0).is_err() && timeout_ms(1e300).is_err());
    }
}
