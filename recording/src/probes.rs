//! The functions of the guest's kernel at whose entry a tracer acts.

use introspect::{Linux, SymbolError};

use crate::flight_recorder::CRASH_FUNCTIONS;
use crate::sampler::Sampler;
use crate::{Error, TraceSession};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Probe {
    Crash,
    /// The second argument is the next task. perf, too, takes this call for the switch.
    Switch,
    /// The first argument is a task with a new name, and the second says whether that is from an exec.
    Comm,
    /// The first argument is a task that may be exiting.
    Exit,
    /// With the entries until its next sample.
    Sample {
        sampler: usize,
        left: u64,
    },
}

const TASK_FUNCTIONS: [(&str, Probe); 3] = [
    ("__switch_to", Probe::Switch),
    ("perf_event_comm", Probe::Comm),
    ("perf_event_exit_task", Probe::Exit),
];

/// Each probe, with its address. The `old` ones go on counting.
pub fn place(
    session: &TraceSession,
    linux: Option<&Linux>,
    follows_tasks: bool,
    running: &[bool],
    old: &[(u64, Probe)],
) -> Result<Vec<(u64, Probe)>, Error> {
    let symbol = |name: &str| linux?.symbol(name);
    let crashes =
        session.sinks.flight.iter().flat_map(|_| CRASH_FUNCTIONS.map(|it| (it, Probe::Crash)));
    let named = crashes.chain(TASK_FUNCTIONS.into_iter().filter(|_| follows_tasks));
    let mut probes: Vec<_> =
        named.filter_map(|(name, probe)| Some((symbol(name)?, probe))).collect();
    for (index, Sampler { options, .. }) in
        session.sinks.samplers.list.iter().enumerate().filter(|it| running[it.0])
    {
        if let Some(name) = &options.function {
            let address = symbol(name).ok_or_else(|| SymbolError::new(name, linux.is_some()))?;
            let is_own =
                |it: &Probe| matches!(*it, Probe::Sample { sampler, .. } if sampler == index);
            let new = Probe::Sample { sampler: index, left: options.period };
            probes.push((address, old.iter().map(|it| it.1).find(is_own).unwrap_or(new)));
        }
    }
    Ok(probes)
}
