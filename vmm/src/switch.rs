//! How a run ends.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};

use crate::error::Error;

/// What ended a run.
#[derive(Debug)]
pub enum Outcome {
    PowerOff,
    Reset,
    /// ptvmm is to exit with this status.
    Exit(u8),
    Crash(Crash),
    /// The guest has said this, and `--fail-on` names it.
    Complaint(String),
    Timeout,
    /// It was switched off for the [`Stopper`](crate::shutdown::Stopper), who knows why.
    Stopped {
        /// Whether the host has all that it wrote.
        is_synced: bool,
    },
    /// The guest has not obeyed its power button in time.
    ForcedOff,
    Failed(Error),
}

#[derive(Debug, thiserror::Error)]
pub enum Crash {
    #[error("its kernel panicked")]
    Panic,
    #[error("a triple fault at {0:#x} shut its processor down")]
    TripleFault(u64),
    #[error("its processor halted with interrupts off at {0:#x}")]
    Halted(u64),
    #[error("each of its processors is halted with interrupts off, or waits to be started")]
    NoneRunning,
    #[error("it powered off before the command ended")]
    EarlyPowerOff,
    #[error("it rebooted before the command ended")]
    EarlyReset,
}

/// Ends the run from any thread. The first outcome counts, unless ptvmm fails in winding up.
#[derive(Clone)]
pub struct Switch {
    off: Arc<AtomicBool>,
    is_ending: Arc<AtomicBool>,
    has_complained: Arc<AtomicBool>,
    outcomes: Sender<Outcome>,
}

impl Switch {
    pub fn new() -> (Self, Receiver<Outcome>) {
        let (outcomes, receiver) = mpsc::channel();
        let (off, is_ending, has_complained) = Default::default();
        (Self { off, is_ending, has_complained, outcomes }, receiver)
    }

    pub fn end(&self, outcome: Outcome) {
        if !self.off.swap(true, Ordering::SeqCst) || matches!(outcome, Outcome::Failed(_)) {
            _ = self.outcomes.send(outcome);
        }
    }

    /// Decides the outcome, but lets the guest go on for a moment to finish what it is saying.
    pub fn complain(&self, complaint: String) {
        if !self.has_complained.swap(true, Ordering::SeqCst) {
            _ = self.outcomes.send(Outcome::Complaint(complaint));
        }
    }

    /// Says that the guest has been asked to stop.
    pub fn announce_end(&self) {
        self.is_ending.store(true, Ordering::SeqCst);
    }

    pub fn is_ending(&self) -> bool {
        self.is_ending.load(Ordering::SeqCst)
    }

    #[inline]
    pub fn is_off(&self) -> bool {
        self.off.load(Ordering::Relaxed)
    }
}
