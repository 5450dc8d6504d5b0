//! Probes on the entries of guest kernel functions, for crashes, task changes and function
//! samplers.

use introspect::{Linux, SymbolError};
use x86::{Gpr, VcpuState};

use super::VcpuTracer;
use super::current_task::CurrentTask;
use crate::consumers::flight_recorder::CRASH_FUNCTIONS;
use crate::consumers::sampler::Sampler;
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
    /// `left` counts the calls until the next sample.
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

/// Resolves every probe to its address. Samplers keep their counts from the `old` probes.
pub fn resolve(
    session: &TraceSession,
    linux: Option<&Linux>,
    follows_tasks: bool,
    running: &[bool],
    old: &[(u64, Probe)],
) -> Result<Vec<(u64, Probe)>, Error> {
    let symbol = |name: &str| linux?.symbol(name);
    let crashes =
        session.consumers.flight.iter().flat_map(|_| CRASH_FUNCTIONS.map(|it| (it, Probe::Crash)));
    let named = crashes.chain(TASK_FUNCTIONS.into_iter().filter(|_| follows_tasks));
    let mut probes: Vec<_> =
        named.filter_map(|(name, probe)| Some((symbol(name)?, probe))).collect();
    for (index, Sampler { options, .. }) in
        session.consumers.samplers.list.iter().enumerate().filter(|it| running[it.0])
    {
        if let Some(name) = &options.function {
            let address = symbol(name).ok_or_else(|| SymbolError::new(name, linux.is_some()))?;
            let is_same_sampler =
                |it: &Probe| matches!(*it, Probe::Sample { sampler, .. } if sampler == index);
            let new = Probe::Sample { sampler: index, left: options.period };
            probes.push((address, old.iter().map(|it| it.1).find(is_same_sampler).unwrap_or(new)));
        }
    }
    Ok(probes)
}

impl VcpuTracer {
    /// Handles the probes at the vCPU's RIP, before that instruction runs. All flow must have been
    /// delivered.
    pub fn probe(&mut self, state: &VcpuState, tsc: u64) {
        for index in 0..self.probes.len() {
            match &mut self.probes[index] {
                (address, _) if *address != state.rip => {}
                (_, Probe::Crash) => self.crash(),
                (_, Probe::Switch) => self.on_switch(state[Gpr::Rsi], tsc),
                (_, Probe::Comm) => self.on_comm(state[Gpr::Rdi], state[Gpr::Rsi] as u8 != 0, tsc),
                (_, Probe::Exit) => self.on_exit(state[Gpr::Rdi], tsc),
                (_, Probe::Sample { left: left @ 2.., .. }) => *left -= 1,
                (_, Probe::Sample { sampler, left }) => {
                    let sampler = *sampler;
                    *left = self.session.consumers.samplers.list[sampler].options.period;
                    self.sample(sampler, 1, state, tsc);
                }
            }
        }
    }

    fn on_switch(&mut self, task: u64, tsc: u64) {
        self.update_task(|current, linux| current.switch(linux, task));
        if self.is_traced && self.record_task(tsc) {
            self.write_psb(tsc);
        }
    }

    fn on_comm(&mut self, task: u64, is_exec: bool, tsc: u64) {
        let Some(task) = self.linux().and_then(|linux| linux.task(task)) else { return };
        self.session.sideband.lock().record_comm(task, is_exec, self.is_traced, tsc);
        // A thread that calls exec takes the number of its process.
        self.update_task(CurrentTask::read);
        if self.is_traced {
            self.record_task(tsc);
            self.write_psb(tsc);
        }
    }

    fn on_exit(&self, task: u64, tsc: u64) {
        if let Some(task) =
            self.linux().filter(|it| it.has_exited(task)).and_then(|it| it.task(task))
        {
            self.session.sideband.lock().evict(Some(task.pid), tsc);
        }
    }
}
