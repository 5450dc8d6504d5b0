//! Looks after a running machine for the API, and ends the observations that are over.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use crate::error::Error;
use crate::machine::{self, Remote};
use crate::shutdown::{Cause, Stopper};

const TICK: Duration = Duration::from_millis(100);

pub struct Steward {
    pub remote: Remote,
    pub started: Instant,
    /// The layers of the sandbox.
    pub sandbox: Vec<&'static str>,
    stopper: Stopper,
}

impl Steward {
    pub fn start(
        remote: Remote,
        stopper: Stopper,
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
        Ok(Arc::new(Self { remote, started: Instant::now(), sandbox, stopper }))
    }

    pub fn is_shutting_down(&self) -> bool {
        self.stopper.cause().is_some()
    }

    /// Returns at once.
    pub fn shut_down(&self) -> Result<(), Error> {
        self.stopper.request(Cause::Request);
        Ok(())
    }
}
