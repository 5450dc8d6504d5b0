//! A machine whose guest runs, as other threads see it.

use std::sync::mpsc::Receiver;
use std::time::Duration;

use super::board::Board;
use super::{Observations, Placement};
use crate::devices::Devices;
use crate::error::Error;
use crate::stats::Stats;
use crate::switch::{Outcome, Switch};
use crate::wait::wait_until;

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

    pub fn observations(&self) -> &Observations {
        &self.board.observations
    }

    pub fn placement(&self) -> &Placement {
        &self.board.placement
    }

    pub fn switch(&self) -> &Switch {
        &self.board.switch
    }

    pub fn stats(&self) -> Stats {
        self.board.stats()
    }

    pub fn uses_kvm(&self) -> bool {
        self.board.kvm.is_some()
    }

    pub fn is_paused(&self) -> bool {
        self.board.pause.is_wanted()
    }

    /// Returns once no vCPU is in the guest.
    pub fn pause(&self) -> Result<(), Error> {
        let Board { pause, placement, cpus, switch, .. } = &self.board;
        pause.set(true);
        placement.kick();
        let has_paused = wait_until(5 * GRACE, || {
            pause.resting() == *cpus || !pause.is_wanted() || switch.is_off()
        });
        let stuck =
            "a vCPU waits for a recording or for the console's reader, and will pause after that";
        has_paused.then_some(()).ok_or(Error::Conflict(stuck))
    }

    pub fn resume(&self) {
        self.board.pause.set(false);
        self.board.placement.kick();
    }

    /// What the user should know of the injected NMIs.
    pub fn ambush_summary(&self) -> Vec<String> {
        self.board.trial.ambushes.iter().flat_map(|it| it.summary()).collect()
    }
}

pub struct Running {
    pub remote: Remote,
    pub(super) outcome: Receiver<Outcome>,
    pub(super) vcpus_stopped: Receiver<()>,
}

impl Running {
    /// Waits for the end of the run, stops the vCPUs, and completes the recordings.
    pub fn wait(self) -> (Outcome, Stats) {
        let Board { switch, placement, observations, .. } = &self.remote.board;
        let outcome = self.outcome.recv();
        let last_words = matches!(outcome, Ok(Outcome::Complaint(_)));
        let later = last_words.then(|| self.outcome.recv_timeout(GRACE).ok()).flatten();
        switch.end(Outcome::Timeout);
        let running = observations.running();
        running.iter().for_each(|it| it.observatory.hurry());
        placement.kick();
        let is_urgent = running.is_empty() || matches!(outcome, Ok(Outcome::Failed(_)));
        _ = self.vcpus_stopped.recv_timeout(if is_urgent { GRACE } else { RECORDING_GRACE });
        observations.release_vcpus();
        let unwritten = observations.finish().map(Outcome::Failed);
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
