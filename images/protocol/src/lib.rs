//! What ptvmm and its guest's init say to each other.
//!
//! One virtio console port carries everything, as framed messages. The init is built into ptvmm, so
//! both ends are always of one version. A run goes:
//!
//! ```text
//! init                               ptvmm
//! Ready                        ->            (Linux drops what arrives before the port is open)
//!                              <-    Run
//! Starting                     ->
//!                              <-    Start     (so the host is recording)
//! Output, InputTaken           <->   Input, InputEnded, OutputClosed, Resize, Interrupt
//! Ended                        ->
//! Exited or Failed             ->
//!                              <-    PowerOff  (so all output has arrived)
//! ```

mod mounts;
mod wire;

use borsh::{BorshDeserialize, BorshSerialize};

pub use mounts::*;
pub use wire::{receive, send};

/// An argument, a path or the like, which need not be UTF-8.
pub type Text = Vec<u8>;

/// The name of the virtio console port.
pub const PORT: &str = "ptvmm.session";
/// The initramfs directory whose files the init loads as modules, in the order of their names.
pub const MODULE_DIRECTORY: &str = "/modules";

/// If the initramfs has this file, the init starts the system on the first disk, and talks to nobody.
pub const BOOT_FROM_DISK: &str = "/boot-from-disk";

/// The addresses on the network of `--net user`, whose prefix has 24 bits.
#[allow(missing_docs, reason = "the names say it all")]
pub mod user_network {
    use std::net::Ipv4Addr;

    pub const GUEST: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);
    pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);
    pub const NAME_SERVER: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 3);
    pub const MASK: Ipv4Addr = Ipv4Addr::new(255, 255, 255, 0);
}

/// Holds only a link to [`Job::perf`].
pub const PERF_DIRECTORY: &str = "/run/ptvmm/bin";

/// The most bytes in one `Input`.
pub const CHUNK: usize = 32 * 1024;
/// How many `Input`s may await their `InputTaken`. The init can therefore always read on, and a
/// command that ignores its stdin does not hold up other messages.
pub const INPUT_WINDOW: usize = 4;

/// The command and its surroundings.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Job {
    /// The program and its arguments.
    pub command: Vec<Text>,
    /// The whole environment.
    pub environment: Vec<(Text, Text)>,
    /// The files that it sees.
    pub mounts: Mounts,
    /// The program that is to be `perf`, whatever its name.
    pub perf: Option<Text>,
    /// Whether to join the [`user_network`].
    pub has_user_network: bool,
    /// The host's name.
    pub hostname: Text,
    /// The host's time as this is sent, in nanoseconds since 1970.
    pub time_ns: u64,
    /// The file mode creation mask.
    pub umask: u32,
    /// What stdin is.
    pub stdin: Source,
    /// What stdout is.
    pub stdout: Sink,
    /// What stderr is.
    pub stderr: Sink,
    /// The terminal, if any stream is one.
    pub terminal: Option<Terminal>,
}

/// What the command gets as stdin. Programs tell these apart: perf reads a pipe as its data file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum Source {
    /// `/dev/null`.
    Null,
    /// The pseudo-terminal.
    Terminal,
    /// A socket.
    Socket,
    /// A pipe, which also stands for files.
    Pipe,
}

/// What the command gets as stdout or stderr.
#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum Sink {
    /// `/dev/null`.
    Null,
    /// The pseudo-terminal.
    Terminal,
    /// Something whose bytes the init sends as `Output`.
    Relayed,
}

/// The host's terminal, for which the command gets a pseudo-terminal.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Terminal {
    /// The host's terminal is raw, so echo, line editing and newlines are the guest's job.
    pub raw: bool,
    /// The key that erases a character.
    pub erase: u8,
    /// Its size at the start.
    pub size: WindowSize,
}

/// A terminal's size in characters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct WindowSize {
    /// Its height.
    pub rows: u16,
    /// Its width.
    pub columns: u16,
}

/// Where output goes on the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum Stream {
    /// Standard output.
    Stdout,
    /// Standard error.
    Stderr,
    /// The terminal.
    Terminal,
}

/// A message from ptvmm.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum ToGuest {
    /// Set up the guest for the command.
    Run(Job),
    /// Start it.
    Start,
    /// Bytes for the command's stdin.
    Input(Vec<u8>),
    /// End of file on stdin.
    InputEnded,
    /// Nobody reads this stream any more.
    OutputClosed(Stream),
    /// The terminal has a new size.
    Resize(WindowSize),
    /// Send SIGINT to the command's process group.
    Interrupt,
    /// The last message has arrived.
    PowerOff,
}

/// A message from the init.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum ToHost {
    /// The port is open.
    Ready,
    /// The guest is set up.
    Starting,
    /// The command has ended. Its output and its status are yet to come.
    Ended,
    /// Bytes that the command wrote.
    Output(Stream, Vec<u8>),
    /// One `Input` has been passed to the command.
    InputTaken,
    /// The command has ended with this status, as a shell gives it, and files are synced.
    Exited(u8),
    /// The guest could not be set up, for this reason.
    Failed(String),
}
