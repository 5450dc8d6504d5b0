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
//! Output, InputTaken, File...  <->   Input, OutputTaken, FileReply, Signal, Terminate, Kill...
//! NotStarted                   ->            (only if exec has failed)
//! Ended                        ->
//! Synced                       ->
//! Exited or Failed             ->
//!                              <-    PowerOff  (so all output has arrived)
//! ```

mod descriptors;
mod mounts;
mod wire;

use std::os::fd::RawFd;
use std::time::Duration;

use borsh::{BorshDeserialize, BorshSerialize};

pub use descriptors::*;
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

/// The most bytes in one `Input` or `Output`. A datagram of the largest usual size fits.
pub const CHUNK: usize = 256 * 1024;

/// How long the guest's processes get between SIGTERM and SIGKILL.
pub const GRACE: Duration = Duration::from_secs(5);

/// How long a token of make's jobserver waits in the guest for a taker.
pub const TOKEN_OFFER: Duration = Duration::from_millis(10);

/// The command and its surroundings.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Job {
    /// The program and its arguments.
    pub command: Vec<Text>,
    /// Whether that is the user's shell, which ignores SIGTERM.
    pub is_shell: bool,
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
    /// The resource limits.
    pub limits: Vec<Limit>,
    /// What stdin is.
    pub stdin: Source,
    /// What stdout is.
    pub stdout: Sink,
    /// What stderr is.
    pub stderr: Sink,
    /// The terminal, if any stream is one.
    pub terminal: Option<Terminal>,
    /// The descriptors from 3 on, in order.
    pub descriptors: Vec<Descriptor>,
    /// The FIFO of make's jobserver, if that has a name.
    pub jobserver_fifo: Option<Text>,
}

/// The arguments of `setrlimit`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Limit {
    /// An `RLIMIT_` constant.
    pub resource: u32,
    /// The limit in force.
    pub soft: u64,
    /// How far that may be raised.
    pub hard: u64,
}

/// How the command has ended.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Exit {
    /// As `wait` gives it.
    pub wait_status: i32,
    /// The name of the last process that the OOM killer has ended, if any.
    pub oom_victim: Option<String>,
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
    /// An inherited pipe or socket. Each `Output` awaits its `OutputTaken`.
    Descriptor(RawFd),
}

/// A message from ptvmm.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum ToGuest {
    /// Set up the guest for the command.
    Run(Box<Job>),
    /// Start it.
    Start,
    /// A copy of the bytes that are next on this descriptor. No more come before `InputTaken`.
    Input(RawFd, Vec<u8>),
    /// End of file on this descriptor.
    InputEnded(RawFd),
    /// The last `Output` for this descriptor has been written.
    OutputTaken(RawFd),
    /// The answer to `File`, or an errno.
    FileReply(Result<FileReply, i32>),
    /// A token of make's jobserver, on loan.
    Token(u8),
    /// Nobody reads this stream any more.
    OutputClosed(Stream),
    /// The terminal has a new size.
    Resize(WindowSize),
    /// Send SIGINT to the command's process group.
    Interrupt,
    /// Send this signal to the command alone.
    Signal(i32),
    /// Send SIGTERM to every process.
    Terminate,
    /// Send SIGKILL to every process, and sync.
    Kill,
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
    /// The command cannot be executed, with this errno.
    NotStarted(i32),
    /// The command has ended. Its output and its status are yet to come.
    Ended,
    /// No process is left, and the files are synced.
    Synced,
    /// Bytes that the command wrote.
    Output(Stream, Vec<u8>),
    /// The command has closed this descriptor, or shut it down for writing.
    OutputEnded(RawFd),
    /// The command has read this much of the last `Input`: all of it, unless it has ended.
    InputTaken(RawFd, u32),
    /// Do this to an inherited file.
    File(RawFd, FileRequest),
    /// Tokens of make's jobserver that nobody in the guest wants.
    Tokens(Vec<u8>),
    /// The last message. It has no content after `NotStarted`.
    Exited(Option<Exit>),
    /// The guest could not be set up, for this reason.
    Failed(String),
}
