//! The guest daemon's protocol.
//!
//! Each operation is one TCP connection over the control tap. The caller sends a [`Request`], and
//! each variant says what follows. A [`Reply::Failed`] may take the place of any reply, and ends
//! the operation. One connection per operation leaves flow control to TCP: a stalled download
//! delays nothing else.
//!
//! Root in a guest can replace the daemon, so callers treat every reply as hostile.

mod channel;
mod command;
mod file;
mod frame;
mod image;
mod usage;

use std::net::Ipv4Addr;

pub use usage::Usage;

pub use channel::{Channel, ChannelError};
pub use command::{CommandInfo, CommandSpec, Exit, OutputStream, TerminalSize};
pub use file::{FileChange, FileDetails, FileEntry, FileEvent, FileKind, FileOperation};
pub use frame::{Codec, Frame, FrameError, MAX_DATA_BYTES, MAX_MESSAGE_BYTES, data_header};
pub use image::{DEFAULT_PATH, ImageOperation, ImageSettings, Placement};
use serde::{Deserialize, Serialize};

use crate::{CommandId, Env, Key, SandboxId, Slot, WatcherId};

/// Sent in every frame. A daemon refuses a version that it does not know.
pub const VERSION: u8 = 1;

/// The daemon listens here, on the guest's end of [`CONTROL`].
pub const PORT: u16 = 1024;

/// A /30 between a guest and its own namespace on the host. Every guest has the same addresses,
/// so that a snapshot restores anywhere.
#[derive(Debug, Clone, Copy)]
pub struct Link {
    /// The tap's name on the host.
    pub tap: &'static str,
    pub host_address: Ipv4Addr,
    pub host_mac: [u8; 6],
    pub guest_address: Ipv4Addr,
    pub guest_mac: [u8; 6],
}

impl Link {
    pub const PREFIX_LENGTH: u8 = 30;
}

/// Carries this protocol and nothing else.
pub const CONTROL: Link = Link {
    tap: "control",
    host_address: Ipv4Addr::new(169, 254, 20, 1),
    host_mac: [0x06, 0, 0xa9, 0xfe, 20, 1],
    guest_address: Ipv4Addr::new(169, 254, 20, 2),
    guest_mac: [0x06, 0, 0xa9, 0xfe, 20, 2],
};

/// The workload's default route and resolver.
pub const EGRESS: Link = Link {
    tap: "egress",
    host_address: Ipv4Addr::new(169, 254, 21, 1),
    host_mac: [0x06, 0, 0xa9, 0xfe, 21, 1],
    guest_address: Ipv4Addr::new(169, 254, 21, 2),
    guest_mac: [0x06, 0, 0xa9, 0xfe, 21, 2],
};

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Request {
    /// Answered by [`Reply::Done`] once the guest has booted.
    Ping,
    /// Answered by [`Reply::Done`] once the image's ready command has succeeded. A failure has
    /// its output, or the start command's. Both begin with this or the first [`Request::Wake`].
    Ready,
    /// The first request after a restore. Drops every other connection, since their peers are
    /// gone. Answered by [`Reply::Done`].
    Wake(Wake),
    /// Runs a trivial command that leaves no trace, so that the first real one finds its pages
    /// mapped and, under emulation, its code translated. Answered by [`Reply::Done`].
    Rehearse,
    /// Follows a pause. Answered by [`Reply::Done`].
    SetClock { unix_micros: u64 },
    /// Writes every dirty page to disk. Answered by [`Reply::Done`].
    Sync,
    /// Waits for the slot's drive to have `bytes`, and mounts it. Answered by [`Reply::Done`],
    /// also when it is mounted there already.
    Mount {
        slot: Slot,
        bytes: u64,
        path: String,
    },
    /// Answered by [`Reply::Done`], also when nothing is mounted.
    Unmount { slot: Slot },

    /// Answered by [`Reply::Command`]. With `attach`, goes on as [`Request::Attach`] from offset
    /// zero and misses no output.
    Start { spec: CommandSpec, attach: bool },
    /// Answered by [`Reply::Command`], any number of [`Reply::Output`], and [`Reply::Exited`].
    /// Offsets count the bytes of both streams together. Output that is no longer kept is
    /// skipped, which shows as a jump in the offset. Without `follow`, [`Reply::Done`] ends the
    /// output so far of a command that is still running.
    Attach {
        command: CommandId,
        offset: u64,
        follow: bool,
    },
    /// Followed by data frames and [`Frame::End`]. Answered by [`Reply::Done`].
    Input { command: CommandId, close: bool },
    /// Signals every process that the command started. Answered by [`Reply::Done`].
    Signal { command: CommandId, signal: u8 },
    /// Answered by [`Reply::Done`].
    Resize {
        command: CommandId,
        size: TerminalSize,
    },
    /// Answered by [`Reply::Command`].
    Describe { command: CommandId },
    /// As [`Request::Describe`], for the running command whose shell has this pid.
    FindCommand { pid: u32 },
    /// Answered by one [`Reply::Command`] each, oldest first, and [`Reply::Done`].
    ListCommands,

    /// Connects to a TCP port of the workload: on loopback, if that is allowed, or else at its own
    /// address. Answered by [`Reply::Done`]. Then data frames flow both ways, each way ends with
    /// [`Frame::End`], and a second [`Reply::Done`] says that all was delivered.
    Connect { port: u16, loopback: bool },
    /// Answered by [`Reply::Done`].
    Image(ImageOperation),

    /// Acts with `user`'s permissions. A relative `path` starts at that user's home.
    File {
        path: String,
        user: Option<String>,
        /// With root's power over files. What is made is still the user's.
        #[serde(default)]
        unchecked: bool,
        operation: FileOperation,
    },
    /// Answered by a [`Reply::Changed`] for each change since the last time, and [`Reply::Done`].
    ReadWatcher { watcher: WatcherId },
    /// Answered by [`Reply::Done`].
    RemoveWatcher { watcher: WatcherId },
    /// Answered by [`Reply::Usage`].
    Usage,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Wake {
    pub unix_micros: u64,
    /// Mixed into the kernel's generator before a forced reseed, so that clones diverge.
    pub entropy: Key,
    pub sandbox: SandboxId,
    pub env: Env,
    /// Certificate authorities in PEM, trusted in place of those of the last wake. None leaves those.
    #[serde(default)]
    pub authorities: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Reply {
    Done,
    Failed(Failure),
    Command(CommandInfo),
    /// The next frame is data: this stream's bytes from `offset` on.
    Output {
        stream: OutputStream,
        offset: u64,
    },
    Exited(Exit),
    Entry(FileEntry),
    Changed(FileEvent),
    Usage {
        samples: Vec<Usage>,
    },
}

/// Why the guest could not do something. The message may hold a tenant's paths: it goes to the
/// caller, never to a log.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub kind: FailureKind,
    pub message: String,
}

impl Failure {
    pub fn new(kind: FailureKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FailureKind {
    /// The request makes no sense here: an unknown user, a missing working directory, a
    /// directory where a file belongs.
    Invalid,
    CommandNotFound,
    FileNotFound,
    PermissionDenied,
    /// The object is in the wrong state: it exists already, is not empty, is busy or has exited.
    Conflict,
    DiskFull,
    /// The guest is out of processes or memory, or past one of the daemon's limits.
    Exhausted,
    /// Nothing listens there.
    PortClosed,
    /// The request is newer than this daemon.
    Unsupported,
    #[serde(other)]
    Internal,
}
