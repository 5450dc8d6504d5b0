//! The host's side of running a command in the guest as if it ran here.
//!
//! A [`Session`] says which directories the machine must share and gives it the socket behind one
//! console port. The other end of that port is the init in `images/init`.

mod channel;
mod control;
mod descriptors;
mod escape;
mod exit;
mod file;
mod input;
mod job;
mod jobserver;
mod mounts;
mod output;
mod peek;
mod signals;
mod terminal;
mod writer;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;
use std::{io, thread};

use images::Cache;
use protocol::Job;
pub use protocol::PORT;

use self::channel::Channel;
pub use self::control::Control;
pub use self::descriptors::Inherited;
pub use self::exit::CommandExit;
use self::jobserver::Jobserver;
pub use self::mounts::{Mounts, Share};
pub use self::signals::{BlockedSignals, die_of, termination_signals};
use self::terminal::RawMode;
pub use self::terminal::restore as restore_terminal;
use crate::error::Error;
use crate::shutdown::PowerdownRequest;

/// How long output that a stopped guest left behind may wait for its reader.
const DRAIN_LIMIT: Duration = Duration::from_secs(1);

/// How far the command has come.
#[derive(Clone, Copy)]
pub enum Progress {
    /// It starts as soon as the callback returns.
    Starting,
    /// It could not be started.
    NotStarted,
    /// It is over, one way or the other.
    Ended,
}

/// A command that is ready for a guest.
pub struct Session {
    job: Job,
    /// The files that the command sees.
    pub mounts: Mounts,
    inherited: Inherited,
}

/// A session that relays stdio. Dropping it restores the terminal.
pub struct Running {
    /// Lets other threads signal the command.
    pub control: Control,
    /// Disconnects when all output is written.
    output_done: Receiver<()>,
    jobserver: Option<Arc<Jobserver>>,
    _raw_mode: Option<RawMode>,
}

impl Session {
    /// Prepares to run `command`, or the user's shell if that is empty, with this process's
    /// environment. Fetches perf if none is named and the host has none.
    pub fn new(
        command: &[OsString],
        mounts: Mounts,
        inherited: Inherited,
        perf: Option<&Path>,
        cache: &Cache,
    ) -> Result<Self, Error> {
        Ok(Self { job: job::describe(command, &inherited, perf, cache)?, mounts, inherited })
    }

    /// Tells the guest to configure its interface for `--net user`.
    pub fn enable_user_network(&mut self) {
        self.job.has_user_network = true;
    }

    /// What the command is called.
    pub fn program(&self) -> OsString {
        OsStr::from_bytes(&self.job.command[0]).into()
    }

    /// Takes over stdio, and returns the socket for the console port named [`PORT`].
    ///
    /// The guest powers off after the command. If the session ends in any other way, it tells `powerdown`.
    pub fn start(
        mut self,
        powerdown: &PowerdownRequest,
        on_progress: impl Fn(Progress) + Send + 'static,
    ) -> Result<(Running, UnixStream), Error> {
        self.job.mounts = self.mounts.for_guest();
        self.mounts
            .programs
            .iter()
            .for_each(|directory| job::append_to_path(&mut self.job, directory));
        let (ours, theirs) = UnixStream::pair().map_err(Error::host("create a socket"))?;
        let channel = Arc::new(Channel::new(ours, powerdown.clone()));
        let is_raw = self.job.terminal.as_ref().is_some_and(|terminal| terminal.raw);
        if is_raw && self.job.is_shell {
            util::text::report("this shell runs in the guest; leave with `exit` or Ctrl-A x");
        }
        let raw_mode = raw_mode_if(is_raw)?;
        let relays = self
            .inherited
            .serve(&channel, is_raw)
            .map_err(Error::host("relay the command's descriptors"))?;
        let jobserver = relays.jobserver.clone();
        let control =
            Control::start(channel.clone(), is_raw).map_err(Error::host("relay signals"))?;

        let (done, output_done) = mpsc::channel();
        spawn("stdout", move || {
            output::serve(&channel, self.job, relays, on_progress);
            drop(done);
        })
        .map_err(Error::host("relay stdout"))?;
        Ok((Running { control, output_done, jobserver, _raw_mode: raw_mode }, theirs))
    }
}

impl Running {
    /// Call this once the machine has stopped. Returns `None` if that was before the command did.
    pub fn finish(self) -> Result<Option<CommandExit>, Error> {
        self.jobserver.iter().for_each(|it| it.close());
        self.control.channel.shutdown();
        _ = self.output_done.recv_timeout(DRAIN_LIMIT);
        self.control.channel.take_result().transpose()
    }
}

/// Relays stdin to `to_guest`, which may block, for a guest without ptvmm's init. A terminal stays
/// raw for as long as the result lives, and Ctrl-A x goes to `powerdown`.
pub fn relay_stdin(
    mut to_guest: impl FnMut(&[u8]) + Send + 'static,
    powerdown: &PowerdownRequest,
) -> Result<Option<RawMode>, Error> {
    let is_raw = terminal::describe().is_some_and(|terminal| terminal.raw);
    let raw_mode = raw_mode_if(is_raw)?;
    let chunks = if is_raw { input::keys(|| false, powerdown.clone()) } else { Ok(input::bytes()) };
    chunks
        .and_then(|chunks| spawn("stdin", move || chunks.for_each(|chunk| to_guest(&chunk))))
        .map_err(Error::host("relay stdin"))?;
    Ok(raw_mode)
}

fn raw_mode_if(is_raw: bool) -> Result<Option<RawMode>, Error> {
    is_raw.then(RawMode::enter).transpose().map_err(Error::host("set up the terminal"))
}

/// The session's threads block on stdio, which nothing can interrupt, so they are never joined.
fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().name(name.into()).spawn(work).map(drop)
}
