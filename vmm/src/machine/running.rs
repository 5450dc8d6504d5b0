//! A machine whose guest runs, as other threads see it.

use std::sync::mpsc::Receiver;
use std::time::Duration;

use recording::{Observatory, Phase};

use super::Outcome;
use super::board::Board;
use crate::devices::Devices;
use crate::stats::Stats;

/// How long a vCPU may take to stop. It takes longer only when it is stuck in a write to the host.
const GRACE: Duration = Duration::from_secs(1);

/// The same for one that may have to wait until a disk has taken its trace.
const RECORDING_GRACE: Duration = Duration::from_secs(30);

/// Clones act on the same machine.
#[derive(Clone)]
pub struct Remote {
    pub(super) board: Board,
}

impl Remote {
    pub fn devices(&self) -> &Devices {
        &self.board.devices
    }

    pub fn observatory(&self) -> Option<&Observatory> {
        self.board.observation.as_ref().map(|observation| &*observation.observatory)
    }

    /// What the user should know of the injected NMIs.
    pub fn ambush_summary(&self) -> Vec<String> {
        self.board.trial.ambushes.iter().flat_map(|it| it.summary()).collect()
    }

    pub fn set_phase(&self, phase: Phase) {
        if let Some(observatory) = self.observatory() {
            observatory.set_phase(phase);
            self.board.placement.kick();
        }
    }
}

pub struct Running {
    pub remote: Remote,
    pub(super) outcome: Receiver<Outcome>,
    pub(super) vcpus_stopped: Receiver<()>,
}

impl Running {
    /// Waits for the end of the run, stops the vCPUs, and completes the recordings.
    pub fn wait(self, timeout: Option<Duration>) -> (Outcome, Stats) {
        let (Board { switch, placement, .. }, observatory) =
            (&self.remote.board, self.remote.observatory());
        let outcome = self.outcome.recv_timeout(timeout.unwrap_or(Duration::MAX));
        let last_words = matches!(outcome, Ok(Outcome::Complaint(_)));
        let later = last_words.then(|| self.outcome.recv_timeout(GRACE).ok()).flatten();
        switch.end(Outcome::Timeout);
        observatory.inspect(|it| it.hurry());
        placement.kick();
        let has_failed = matches!(outcome, Ok(Outcome::Failed(_)));
        _ = self.vcpus_stopped.recv_timeout(if observatory.is_none() || has_failed {
            GRACE
        } else {
            RECORDING_GRACE
        });
        let unwritten =
            observatory.and_then(|it| it.finish().err()).map(|it| Outcome::Failed(it.into()));
        let outcomes =
            outcome.into_iter().chain(later).chain(self.outcome.try_iter()).chain(unwritten);
        let (failures, others): (Vec<_>, _) =
            outcomes.partition(|it| matches!(it, Outcome::Failed(_)));
        (
            failures.into_iter().chain(others).next().unwrap_or(Outcome::Timeout),
            self.remote.board.stats(),
        )
    }
}
