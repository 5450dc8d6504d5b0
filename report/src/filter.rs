//! Selects the part of a trace that is reported on.

use std::ops::Range;

use introspect::bytes::sanitize_name;

/// Linux cuts a task's name to this many bytes.
const COMM_LEN: usize = 15;

/// An instruction is selected if it passes every field. An empty list passes all.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// The names of tasks. One that Linux has cut short still matches.
    pub comms: Vec<Vec<u8>>,
    /// Processes.
    pub pids: Vec<u32>,
    /// In nanoseconds, on the clock of the perf.data.
    pub time: Option<Range<u64>>,
    /// Selects ptvmm's init, which otherwise only its name or its pid does.
    pub with_init: bool,
}

impl Filter {
    pub(crate) fn selects_task(&self, pid: u32, comm: &str) -> bool {
        let is_asked_for = self.with_init || !self.comms.is_empty() || !self.pids.is_empty();
        self.matches_task(pid, comm)
            && (is_asked_for || comm.as_bytes() != protocol::INIT_NAME.to_bytes())
    }

    /// Like [`Self::selects_task`], with no exception for the init.
    pub(crate) fn matches_task(&self, pid: u32, comm: &str) -> bool {
        let is_named = |name: &Vec<u8>| sanitize_name(&name[..name.len().min(COMM_LEN)]) == comm;
        (self.comms.is_empty() || self.comms.iter().any(is_named))
            && (self.pids.is_empty() || self.pids.contains(&pid))
    }

    pub(crate) fn selects_time(&self, time: u64) -> bool {
        self.time.as_ref().is_none_or(|it| it.contains(&time))
    }
}
