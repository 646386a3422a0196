use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{CommandId, Env};

#[derive(Clone, Serialize, Deserialize)]
pub struct CommandSpec {
    pub id: CommandId,
    /// A shell line. Without one, the user's login shell starts.
    pub line: Option<String>,
    /// The shell reads the profiles before the line.
    #[serde(default)]
    pub login: bool,
    /// Goes over the sandbox's environment, which goes over the image's.
    pub env: Env,
    pub cwd: Option<String>,
    pub user: Option<String>,
    /// Counts the time for which the guest runs. At its end every process of the command is killed.
    pub timeout_ms: Option<u64>,
    /// Keeps standard input open for [`Request::Input`](super::Request::Input).
    pub stdin: bool,
    /// Runs the command on a terminal, whose output counts as standard output.
    pub terminal: Option<TerminalSize>,
}

impl CommandSpec {
    /// Linux takes 128 KiB for one argument.
    pub const MAX_LINE_BYTES: usize = 127 * 1024;

    /// Runs `line` with every default.
    pub fn shell(line: impl Into<String>) -> Self {
        Self {
            id: CommandId::random(),
            line: Some(line.into()),
            login: false,
            env: Env::default(),
            cwd: None,
            user: None,
            timeout_ms: None,
            stdin: false,
            terminal: None,
        }
    }
}

/// Leaves out the line, which is the tenant's secret.
impl fmt::Debug for CommandSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CommandSpec")
            .field("id", &self.id)
            .finish_non_exhaustive()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct TerminalSize {
    pub cols: u16,
    pub rows: u16,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CommandInfo {
    pub id: CommandId,
    pub pid: u32,
    /// The start of the shell line: at most [`CommandInfo::LINE_BYTES`].
    pub line: String,
    pub user: String,
    /// Where it started, if that was asked for.
    #[serde(default)]
    pub cwd: Option<String>,
    pub terminal: bool,
    pub started_unix_micros: u64,
    /// The offset that the next output will have.
    pub output_bytes: u64,
    pub exit: Option<Exit>,
}

impl CommandInfo {
    pub const LINE_BYTES: usize = 4096;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OutputStream {
    Stdout,
    Stderr,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    /// As a shell reports it: 128 plus the signal's number, if one ended the process.
    pub code: i32,
    pub signal: Option<u8>,
    pub timed_out: bool,
}
