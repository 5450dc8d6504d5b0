//! Stops a guest before its time, so that it loses as little as a short wait allows.

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use libc::c_int;
use protocol::GRACE;

use crate::error::Error;
use crate::machine::{self, Remote};
use crate::session::{self, Control};
use crate::status;
use crate::switch::{Outcome, Switch};

/// How long a guest gets to answer SIGKILL, and to sync once it has.
const KILL_LIMIT: Duration = Duration::from_secs(5);
const SYNC_LIMIT: Duration = Duration::from_secs(20);
/// The most that a guest gets to obey its power button, unless it is a service that is shut down.
const SHORT_SHUTDOWN: Duration = Duration::from_secs(10);
/// A guest that is still booting misses its button, so that is pressed again.
const PRESS_PERIOD: Duration = Duration::from_secs(2);
/// Requests this close are one: timeout(1) signals both its child and its process group.
const SAME_REQUEST: Duration = Duration::from_millis(500);
/// How long the last messages may wait for stderr's reader after a signal.
const MESSAGE_LIMIT: Duration = Duration::from_secs(2);
const TICK: Duration = Duration::from_millis(50);

/// Why a guest is stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Timeout,
    Signal(c_int),
    /// Ctrl-A x.
    Keys,
    /// `ptvmm ctl shutdown`.
    Request,
    /// The command's output cannot be written.
    Failure,
}

/// Asks for the stop, from any thread. The first cause counts.
#[derive(Clone)]
pub struct Stopper {
    switch: Switch,
    requests: Sender<Cause>,
    cause: Arc<OnceLock<Cause>>,
    outputs_complete: Arc<OnceLock<()>>,
}

impl Stopper {
    pub fn new(switch: Switch) -> (Self, Receiver<Cause>) {
        let ((requests, receiver), (cause, outputs_complete)) =
            (mpsc::channel(), Default::default());
        (Self { switch, requests, cause, outputs_complete }, receiver)
    }

    /// Returns at once. A further signal or Ctrl-A x cuts the present wait short.
    pub fn request(&self, cause: Cause) {
        if !self.switch.is_off() && self.cause.set(cause).is_ok() {
            self.switch.announce_end();
        }
        _ = self.requests.send(cause);
    }

    /// For a guest that cannot be asked anything. Whoever calls this reports why.
    pub fn switch_off(&self) {
        self.switch.end(Outcome::Exit(status::FAILURE));
    }

    pub fn cause(&self) -> Option<Cause> {
        self.cause.get().copied()
    }

    /// From now on, a signal may end ptvmm.
    pub fn set_outputs_complete(&self) {
        _ = self.outputs_complete.set(());
    }
}

/// What there is to be stopped.
pub enum Guest {
    Command(Control),
    /// One with a power button.
    System {
        /// `--shutdown-timeout`.
        limit: Duration,
        is_service: bool,
        /// Whether it can write to a disk or a share.
        has_storage: bool,
    },
}

/// Sees the stop through, in a thread of its own.
pub struct Shutdown {
    stopper: Stopper,
    requests: Receiver<Cause>,
    remote: Remote,
    /// When `--timeout` runs out.
    deadline: Option<Instant>,
    last_request: Instant,
    signal: Option<c_int>,
}

/// A wait has been cut short.
struct Hurried;

impl Shutdown {
    pub fn start(
        (stopper, requests): (Stopper, Receiver<Cause>),
        remote: Remote,
        guest: Guest,
        timeout: Option<Duration>,
    ) -> Result<(), Error> {
        let (now, switch) = (Instant::now(), stopper.switch.clone());
        let deadline = timeout.and_then(|it| now.checked_add(it));
        let mut own = Self { stopper, requests, remote, deadline, last_request: now, signal: None };
        machine::spawn("shutdown", &switch, move || {
            own.stop(&guest);
            own.obey_signal();
            Ok(())
        })
    }

    fn stop(&mut self, guest: &Guest) {
        let left = self.deadline.map(|it| it.saturating_duration_since(Instant::now()));
        let Ok(cause) = self.requests.recv_timeout(left.unwrap_or(Duration::MAX)) else {
            self.stopper.request(Cause::Timeout);
            self.deadline = None;
            return self.stop(guest);
        };
        self.note(cause);
        if self.remote.switch().is_off() {
            return;
        }
        let outcome = match *guest {
            Guest::Command(ref command) => self.stop_command(command, cause),
            Guest::System { limit, is_service: true, .. }
                if matches!(cause, Cause::Signal(_) | Cause::Request) =>
            {
                self.shut_service_down(limit)
            }
            Guest::System { limit, has_storage: true, .. } => {
                let is_off = matches!(self.press_button(limit.min(SHORT_SHUTDOWN)), Ok(true));
                Outcome::Stopped { is_synced: is_off }
            }
            Guest::System { .. } => Outcome::Stopped { is_synced: true },
        };
        self.remote.switch().end(outcome);
    }

    fn stop_command(&mut self, command: &Control, cause: Cause) -> Outcome {
        if cause == Cause::Request {
            // Whoever has asked is still to get their answer.
            thread::sleep(2 * TICK);
        }
        if !command.has_started() {
            return Outcome::Stopped { is_synced: true };
        }
        self.remote.resume();
        command.terminate();
        _ = self.wait(GRACE);
        command.kill();
        let began = Instant::now();
        let is_syncing = || command.has_ended() && !command.has_synced();
        while began.elapsed() < if is_syncing() { SYNC_LIMIT } else { KILL_LIMIT }
            && matches!(self.wait(TICK), Ok(false))
        {}
        Outcome::Stopped { is_synced: command.has_synced() }
    }

    fn shut_service_down(&mut self, limit: Duration) -> Outcome {
        tracing::info!("shutting down");
        let left = self.deadline.map(|it| it.saturating_duration_since(Instant::now()));
        let shorter = left.map(|it| it.saturating_add(SHORT_SHUTDOWN)).filter(|&it| it < limit);
        match self.press_button(shorter.unwrap_or(limit)) {
            Err(Hurried) => Outcome::Exit(status::killed_by(self.signal.unwrap_or(libc::SIGINT))),
            Ok(_) if shorter.is_some() => Outcome::Timeout,
            Ok(_) => Outcome::ForcedOff,
        }
    }

    /// Says whether the guest is off in time.
    fn press_button(&mut self, limit: Duration) -> Result<bool, Hurried> {
        let began = Instant::now();
        while let Some(left) = limit.checked_sub(began.elapsed()) {
            self.remote.resume();
            self.remote.devices().press_power_button();
            if self.wait(left.min(PRESS_PERIOD))? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Says whether the guest is off in time.
    fn wait(&mut self, limit: Duration) -> Result<bool, Hurried> {
        let began = Instant::now();
        while !self.remote.switch().is_off() {
            let Some(left) = limit.checked_sub(began.elapsed()) else { return Ok(false) };
            if let Ok(cause @ (Cause::Signal(_) | Cause::Keys)) =
                self.requests.recv_timeout(left.min(TICK))
                && self.last_request.elapsed() > SAME_REQUEST
            {
                self.note(cause);
                return Err(Hurried);
            }
        }
        Ok(true)
    }

    fn note(&mut self, cause: Cause) {
        self.last_request = Instant::now();
        if let Cause::Signal(signal) = cause {
            self.signal = Some(signal);
        }
    }

    /// Ends ptvmm after a signal even if its last messages find no reader.
    fn obey_signal(&mut self) {
        self.stopper.outputs_complete.wait();
        while self.signal.is_none()
            && let Ok(cause) = self.requests.recv()
        {
            self.note(cause);
        }
        thread::sleep(MESSAGE_LIMIT);
        if let Some(signal) = self.signal {
            session::die_of(signal);
        }
    }
}
