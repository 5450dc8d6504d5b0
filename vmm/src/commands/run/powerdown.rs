//! Stops a guest gracefully on a signal, a timeout or a request, with a time limit on each step.

use std::sync::mpsc::Receiver;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use libc::c_int;
use protocol::KILL_GRACE_PERIOD;
use util::status;

use crate::config::VmConfig;
use crate::error::Error;
use crate::session::{self, Control};
use crate::shutdown::{Cause, Outcome, PowerdownRequest};
use crate::vm::VmHandle;

/// How long a guest gets to act on SIGKILL, and then to sync its files.
const KILL_LIMIT: Duration = Duration::from_secs(5);
const SYNC_LIMIT: Duration = Duration::from_secs(20);
/// The longest wait after the power button, except in a service's requested shutdown.
const SHORT_SHUTDOWN: Duration = Duration::from_secs(10);
/// A guest that is still booting misses its button, so that is pressed again.
const PRESS_PERIOD: Duration = Duration::from_secs(2);
/// Requests this close count as one, since timeout(1) signals both its child and its process group.
const DEBOUNCE: Duration = Duration::from_millis(500);
/// How long the last messages may wait for stderr's reader after a signal.
const MESSAGE_LIMIT: Duration = Duration::from_secs(2);
const POLL_PERIOD: Duration = Duration::from_millis(50);

/// What is to be stopped: a command, or a whole system.
pub enum PowerdownTarget {
    Command(Control),
    /// A guest that is stopped by its ACPI power button.
    System {
        /// `--shutdown-timeout`.
        limit: Duration,
        is_service: bool,
        /// Whether it can write to a disk or a share.
        has_storage: bool,
    },
}

impl PowerdownTarget {
    pub fn system(config: &VmConfig) -> Self {
        let mut volumes = config.devices.disks.iter().chain(&config.devices.shares);
        let has_storage = volumes.any(|it| !it.is_read_only);
        Self::System {
            limit: config.service.shutdown_timeout,
            is_service: config.is_service(),
            has_storage,
        }
    }
}

/// The thread that performs a powerdown.
pub struct Powerdown {
    powerdown: PowerdownRequest,
    requests: Receiver<Cause>,
    vm: VmHandle,
    /// When `--timeout` runs out.
    deadline: Option<Instant>,
    last_request: Instant,
    signal: Option<c_int>,
}

/// A second signal or Ctrl-A x has ended a wait early.
struct Interrupted;

impl Powerdown {
    /// Starts the thread. The caller sets the returned cell once all outputs are written, after
    /// which a signal may kill ptvmm.
    pub fn start(
        powerdown: PowerdownRequest,
        requests: Receiver<Cause>,
        vm: VmHandle,
        guest: PowerdownTarget,
        timeout: Option<Duration>,
    ) -> Result<Arc<OnceLock<()>>, Error> {
        let (now, shutdown) = (Instant::now(), vm.shutdown_request().clone());
        let deadline = timeout.and_then(|it| now.checked_add(it));
        let mut this = Self { powerdown, requests, vm, deadline, last_request: now, signal: None };
        let outputs_complete = Arc::new(OnceLock::new());
        let awaited = outputs_complete.clone();
        shutdown.spawn("powerdown", move || {
            this.stop(&guest);
            awaited.wait();
            this.die_if_signalled();
            Ok(())
        })?;
        Ok(outputs_complete)
    }

    fn stop(&mut self, guest: &PowerdownTarget) {
        let left = self.deadline.map(|it| it.saturating_duration_since(Instant::now()));
        let Ok(cause) = self.requests.recv_timeout(left.unwrap_or(Duration::MAX)) else {
            self.powerdown.request(Cause::Timeout);
            self.deadline = None;
            return self.stop(guest);
        };
        self.record_request(cause);
        if self.vm.shutdown_request().is_requested() {
            return;
        }
        let outcome = match *guest {
            PowerdownTarget::Command(ref command) => self.stop_command(command, cause),
            PowerdownTarget::System { limit, is_service: true, .. }
                if matches!(cause, Cause::Signal(_) | Cause::Request) =>
            {
                self.shut_service_down(limit)
            }
            PowerdownTarget::System { limit, has_storage: true, .. } => {
                let is_off = matches!(self.press_button(limit.min(SHORT_SHUTDOWN)), Ok(true));
                Outcome::Stopped { is_synced: is_off }
            }
            PowerdownTarget::System { .. } => Outcome::Stopped { is_synced: true },
        };
        self.vm.shutdown_request().request(outcome);
    }

    fn stop_command(&mut self, command: &Control, cause: Cause) -> Outcome {
        if cause == Cause::Request {
            // Give the API time to send its response.
            thread::sleep(2 * POLL_PERIOD);
        }
        if !command.has_started() {
            return Outcome::Stopped { is_synced: true };
        }
        self.vm.resume();
        command.terminate();
        _ = self.wait(KILL_GRACE_PERIOD);
        command.kill();
        let began = Instant::now();
        let is_syncing = || command.has_ended() && !command.has_synced();
        while began.elapsed() < if is_syncing() { SYNC_LIMIT } else { KILL_LIMIT }
            && matches!(self.wait(POLL_PERIOD), Ok(false))
        {}
        Outcome::Stopped { is_synced: command.has_synced() }
    }

    fn shut_service_down(&mut self, limit: Duration) -> Outcome {
        tracing::info!("shutting down");
        let left = self.deadline.map(|it| it.saturating_duration_since(Instant::now()));
        let shorter = left.map(|it| it.saturating_add(SHORT_SHUTDOWN)).filter(|&it| it < limit);
        match self.press_button(shorter.unwrap_or(limit)) {
            Err(Interrupted) => {
                Outcome::Exit(status::killed_by(self.signal.unwrap_or(libc::SIGINT)))
            }
            Ok(_) if shorter.is_some() => Outcome::Timeout,
            Ok(_) => Outcome::ForcedOff,
        }
    }

    /// Returns whether the guest powered off within `limit`.
    fn press_button(&mut self, limit: Duration) -> Result<bool, Interrupted> {
        let began = Instant::now();
        while let Some(left) = limit.checked_sub(began.elapsed()) {
            self.vm.resume();
            self.vm.devices().press_power_button();
            if self.wait(left.min(PRESS_PERIOD))? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Returns whether the guest powered off within `limit`.
    fn wait(&mut self, limit: Duration) -> Result<bool, Interrupted> {
        let began = Instant::now();
        while !self.vm.shutdown_request().is_requested() {
            let Some(left) = limit.checked_sub(began.elapsed()) else { return Ok(false) };
            if let Ok(cause @ (Cause::Signal(_) | Cause::EscapeKey)) =
                self.requests.recv_timeout(left.min(POLL_PERIOD))
                && self.last_request.elapsed() > DEBOUNCE
            {
                self.record_request(cause);
                return Err(Interrupted);
            }
        }
        Ok(true)
    }

    fn record_request(&mut self, cause: Cause) {
        self.last_request = Instant::now();
        if let Cause::Signal(signal) = cause {
            self.signal = Some(signal);
        }
    }

    /// After a signal, kills ptvmm even if it is blocked writing its last messages.
    fn die_if_signalled(&mut self) {
        while self.signal.is_none()
            && let Ok(cause) = self.requests.recv()
        {
            self.record_request(cause);
        }
        thread::sleep(MESSAGE_LIMIT);
        if let Some(signal) = self.signal {
            session::die_of(signal);
        }
    }
}
