//! The host's side of running a command in the guest as if it ran here.
//!
//! A [`Session`] says which directories the machine must share and gives it the socket behind one
//! console port. The other end of that port is the init in `images/init`.

mod control;
mod descriptors;
mod ending;
mod file;
mod input;
mod job;
mod jobserver;
mod keys;
mod link;
mod mounts;
mod output;
mod signals;
mod source;
mod terminal;
mod writer;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;
use std::{io, thread};

use images::Cache;
use protocol::Job;
pub use protocol::PORT;

pub use self::control::Control;
pub use self::descriptors::Inherited;
pub use self::ending::Ending;
use self::jobserver::Jobserver;
use self::link::Link;
pub use self::mounts::{Mounts, Share};
pub use self::signals::{Requests, die_of, ending_signals};
use self::terminal::RawMode;
pub use self::terminal::restore as restore_terminal;
use crate::shutdown::PowerdownRequest;

/// How long output that a stopped guest left behind may wait for its reader.
const DRAIN_LIMIT: Duration = Duration::from_secs(1);

/// Why a command could not be run, or its result is not whole.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The host refused something.
    #[error("cannot {action}")]
    Host {
        /// What was tried.
        action: &'static str,
        /// The host's answer.
        source: io::Error,
    },
    /// `--perf` names something that cannot be run.
    #[error("cannot use {0:?} as perf; give --perf the program, such as tools/perf/perf")]
    Perf(PathBuf),
    /// The init gave up, for this reason.
    #[error("the guest could not start the command: {}", crate::text::printable(.0.as_bytes()))]
    Guest(String),
    /// Something other than the init wrote to its port.
    #[error("the guest sent a message that makes no sense")]
    Protocol,
}

impl From<Error> for crate::error::Error {
    fn from(error: Error) -> Self {
        Self::Module(error.into())
    }
}

/// How far the command has come.
#[derive(Clone, Copy)]
pub enum Progress {
    /// It starts as soon as this has been heard.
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
    /// For other threads.
    pub control: Control,
    /// Disconnects when all output is written.
    output_done: Receiver<()>,
    jobserver: Option<Arc<Jobserver>>,
    _raw_mode: Option<RawMode>,
}

impl Session {
    /// Prepares to run `command`, or the user's shell if that is empty, in this process's
    /// surroundings. Fetches perf if none is named and the host has none.
    pub fn new(
        command: &[OsString],
        mounts: Mounts,
        inherited: Inherited,
        perf: Option<&Path>,
        cache: &Cache,
    ) -> Result<Self, Error> {
        Ok(Self { job: job::describe(command, &inherited, perf, cache)?, mounts, inherited })
    }

    /// Has the guest set up its side of `--net user`.
    pub fn join_user_network(&mut self) {
        self.job.has_user_network = true;
    }

    /// What the command is called.
    pub fn program(&self) -> OsString {
        OsStr::from_bytes(&self.job.command[0]).into()
    }

    /// Takes over stdio, and gives the socket for the console port named [`PORT`].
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
        let (ours, theirs) = UnixStream::pair().map_err(host("create a socket"))?;
        let link = Arc::new(Link::new(ours, powerdown.clone()));
        let is_raw = self.job.terminal.as_ref().is_some_and(|terminal| terminal.raw);
        if is_raw && self.job.is_shell {
            crate::text::report("this shell runs in the guest; leave with `exit` or Ctrl-A x");
        }
        let raw_mode = raw_mode_if(is_raw)?;
        let relays =
            self.inherited.serve(&link, is_raw).map_err(host("relay the command's descriptors"))?;
        let jobserver = relays.jobserver.clone();
        let control = Control::start(link.clone(), is_raw).map_err(host("relay signals"))?;

        let (done, output_done) = mpsc::channel();
        spawn("stdout", move || {
            output::serve(&link, self.job, relays, on_progress);
            drop(done);
        })
        .map_err(host("relay stdout"))?;
        Ok((Running { control, output_done, jobserver, _raw_mode: raw_mode }, theirs))
    }
}

impl Running {
    /// Call this once the machine has stopped. Gives `None` if that was before the command did.
    pub fn finish(self) -> Result<Option<Ending>, Error> {
        self.jobserver.iter().for_each(|it| it.close());
        self.control.link.hang_up();
        _ = self.output_done.recv_timeout(DRAIN_LIMIT);
        self.control.link.take_result().transpose()
    }
}

/// For a guest without our init: hands stdin to `to_guest`, which may block. A terminal is raw for as
/// long as the result lives, and Ctrl-A x goes to `powerdown`.
pub fn relay_stdin(
    mut to_guest: impl FnMut(&[u8]) + Send + 'static,
    powerdown: &PowerdownRequest,
) -> Result<Option<RawMode>, Error> {
    let is_raw = terminal::describe().is_some_and(|terminal| terminal.raw);
    let raw_mode = raw_mode_if(is_raw)?;
    let chunks = if is_raw { input::keys(|| false, powerdown.clone()) } else { Ok(input::bytes()) };
    chunks
        .and_then(|chunks| spawn("stdin", move || chunks.for_each(|chunk| to_guest(&chunk))))
        .map_err(host("relay stdin"))?;
    Ok(raw_mode)
}

fn raw_mode_if(is_raw: bool) -> Result<Option<RawMode>, Error> {
    is_raw.then(RawMode::enter).transpose().map_err(host("set up the terminal"))
}

fn host(action: &'static str) -> impl FnOnce(io::Error) -> Error {
    move |source| Error::Host { action, source }
}

/// The session's threads block on stdio, which nothing can interrupt, so they are never joined.
fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().name(name.into()).spawn(work).map(drop)
}
