//! Which task each CPU ran at each time, and what that was called.

use std::collections::HashMap;
use std::ops::Range;

use crate::perf_data::Origin;

/// A pid and a tid.
pub type Ids = (u32, u32);

/// A thread, between two changes of its name or its program.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Identity {
    /// For [`Tasks::name`].
    pub name: u32,
    /// Differs between threads that have had one tid.
    pub birth: u32,
    pub execs: u32,
}

pub enum Change {
    Rename(String),
    Exec(String),
    /// With the tid whose name it takes.
    Fork(Option<u32>),
}

/// Values, each from its time on.
struct History<T> {
    times: Vec<u64>,
    values: Vec<T>,
}

impl<T> Default for History<T> {
    fn default() -> Self {
        Self { times: Vec::new(), values: Vec::new() }
    }
}

impl<T: Copy + PartialEq> History<T> {
    fn push(&mut self, time: u64, value: T) {
        if self.values.last() != Some(&value) {
            self.times.push(time);
            self.values.push(value);
        }
    }

    /// The place of the value at `time`; before the first, that of the first.
    fn index(&self, time: u64, steady: &mut Range<u64>) -> usize {
        count_until(&self.times, time, steady).saturating_sub(1)
    }
}

/// How many of some sorted `times` have come by `time`. Narrows `steady` to where that is so.
pub fn count_until(times: &[u64], time: u64, steady: &mut Range<u64>) -> usize {
    let count = times.partition_point(|&it| it <= time);
    steady.start = steady.start.max(times[..count].last().copied().unwrap_or(0));
    steady.end = steady.end.min(times.get(count).copied().unwrap_or(u64::MAX));
    count
}

#[derive(Default)]
pub struct Tasks {
    /// With their times, and their tids or their CPUs.
    changes: Vec<(u64, u32, Change)>,
    switches: Vec<(u64, u32, Ids)>,
    pids: HashMap<u32, u32>,
    /// The name with number 0 is not known.
    names: Vec<String>,
    identities: HashMap<u32, History<Identity>>,
    running: HashMap<u32, History<Ids>>,
}

impl Tasks {
    pub fn add(&mut self, Origin { pid, tid, time, .. }: Origin, change: Change) {
        self.pids.insert(tid, pid);
        self.changes.push((time, tid, change));
    }

    pub fn add_switch(&mut self, Origin { pid, tid, time, cpu }: Origin) {
        self.pids.insert(tid, pid);
        self.switches.extend(cpu.map(|cpu| (time, cpu, (pid, tid))));
    }

    /// Must follow the last addition.
    pub fn complete(&mut self) {
        self.switches.sort_by_key(|switch| switch.0);
        for (time, cpu, ids) in std::mem::take(&mut self.switches) {
            self.running.entry(cpu).or_default().push(time, ids);
        }
        self.changes.sort_by_key(|change| change.0);
        let mut numbers = HashMap::new();
        let mut number = |name| {
            *numbers.entry(name).or_insert_with_key(|name: &String| {
                self.names.push(name.clone());
                self.names.len() as u32
            })
        };
        for (birth, (time, tid, change)) in (1..).zip(std::mem::take(&mut self.changes)) {
            let latest = |tid| self.identities.get(&tid)?.values.last().copied();
            let old = latest(tid).unwrap_or_default();
            let new = match change {
                Change::Rename(name) => Identity { name: number(name), ..old },
                Change::Exec(name) => Identity { name: number(name), execs: old.execs + 1, ..old },
                Change::Fork(parent) => {
                    Identity { birth, ..parent.and_then(latest).unwrap_or_default() }
                }
            };
            self.identities.entry(tid).or_default().push(time, new);
        }
    }

    /// The task that a stream from `origin` is of at `time`. Narrows `steady` to where that is so.
    pub fn running(&self, origin: Origin, time: u64, steady: &mut Range<u64>) -> Ids {
        match origin.cpu.and_then(|cpu| self.running.get(&cpu)) {
            Some(history) => history.values[history.index(time, steady)],
            None => (self.pids.get(&origin.tid).copied().unwrap_or(origin.pid), origin.tid),
        }
    }

    /// How many switches `cpu` has made by `time`.
    pub fn switches(&self, cpu: u32, time: u64) -> usize {
        self.running.get(&cpu).map_or(0, |history| history.index(time, &mut (0..0)))
    }

    /// The task that `cpu` runs after so many switches, and when the last was recorded.
    pub fn after_switches(&self, cpu: u32, switches: usize) -> Option<(Ids, u64)> {
        let history = self.running.get(&cpu)?;
        Some((*history.values.get(switches)?, history.times[switches]))
    }

    /// A thread with no name of its own has its process's. Narrows `steady` likewise.
    pub fn identity(&self, (pid, tid): Ids, time: u64, steady: &mut Range<u64>) -> Identity {
        let mut of = |id| self.identities.get(&id).map(|it| it.values[it.index(time, steady)]);
        match of(tid).unwrap_or_default() {
            own @ Identity { name: 0, .. } => Identity { name: of(pid).unwrap_or(own).name, ..own },
            own => own,
        }
    }

    pub fn name(&self, number: u32) -> &str {
        self.names.get((number as usize).wrapping_sub(1)).map_or("[unknown]", |name| name)
    }
}
