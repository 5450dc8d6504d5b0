//! Looks after a running machine: sees a shutdown through, and ends the observations that are over.

use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use libc::{SIGTERM, SIGUSR1, c_int};

use crate::error::Error;
use crate::machine::{self, Remote};
use crate::switch::Outcome;
use crate::text;

const TICK: Duration = Duration::from_millis(100);
/// A guest that is still booting misses its button, so that is pressed again.
const PRESS_PERIOD: Duration = Duration::from_secs(2);

pub struct Steward {
    pub remote: Remote,
    pub started: Instant,
    /// The layers of the sandbox.
    pub sandbox: Vec<&'static str>,
    /// How long the guest gets to obey its power button, if it has one.
    grace: Option<Duration>,
    is_shutting_down: OnceLock<()>,
}

impl Steward {
    pub fn start(
        remote: Remote,
        grace: Option<Duration>,
        sandbox: Vec<&'static str>,
    ) -> Result<Arc<Self>, Error> {
        let own = remote.clone();
        machine::spawn("steward", remote.switch(), move || {
            while !own.switch().is_off() {
                own.observations().tend();
                thread::sleep(TICK);
            }
            Ok(())
        })?;
        Ok(Arc::new(Self {
            remote,
            started: Instant::now(),
            sandbox,
            grace,
            is_shutting_down: OnceLock::new(),
        }))
    }

    pub fn is_shutting_down(&self) -> bool {
        self.is_shutting_down.get().is_some()
    }

    /// Returns at once.
    pub fn shut_down(&self) -> Result<(), Error> {
        if self.is_shutting_down.set(()).is_err() {
            return Ok(());
        }
        tracing::info!("shutting down");
        let (remote, grace, began) = (self.remote.clone(), self.grace, Instant::now());
        machine::spawn("shutdown", self.remote.switch(), move || {
            let Some(grace) = grace else {
                // Whoever has asked is still to get their answer.
                thread::sleep(TICK);
                remote.switch().end(killed_by(SIGTERM));
                return Ok(());
            };
            while let Some(left) = grace.checked_sub(began.elapsed()) {
                remote.resume();
                remote.devices().press_power_button();
                thread::sleep(left.min(PRESS_PERIOD));
            }
            remote.switch().end(Outcome::ForcedOff);
            Ok(())
        })
    }

    /// SIGUSR1 writes the flight recorder out. The others shut the guest down, or if repeated, switch it off.
    pub fn on_signal(&self, signal: c_int) {
        let result = if signal == SIGUSR1 {
            self.remote.observations().dump().map(drop)
        } else if self.is_shutting_down() {
            return self.remote.switch().end(killed_by(signal));
        } else {
            self.shut_down()
        };
        result.unwrap_or_else(|error| text::report(&error.with_causes()));
    }
}

/// With the status that a shell would give.
fn killed_by(signal: c_int) -> Outcome {
    Outcome::Exit(128 + signal as u8)
}
