//! Which thread each CPU ran at any time, and under which name.

use std::collections::HashMap;
use std::ops::Range;

use crate::input::perf_data::SampleId;

/// A pid and a tid.
pub type PidTid = (u32, u32);

/// A thread's state between two COMM or FORK records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CommState {
    /// An index for [`Threads::name`].
    pub name: u32,
    /// Tells apart threads that have had the same tid.
    pub generation: u32,
    pub execs: u32,
}

pub enum Change {
    Rename(String),
    Exec(String),
    /// A new thread, and the tid from which it inherits its name.
    Fork(Option<u32>),
}

/// A value that changes over time.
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

    /// The index of the value at `time`, or 0 if `time` is before all of them.
    fn index(&self, time: u64, valid_during: &mut Range<u64>) -> usize {
        count_until(&self.times, time, valid_during).saturating_sub(1)
    }
}

/// Counts the sorted `times` that are no later than `time`. Narrows `valid_during` to the interval
/// with the same count.
pub fn count_until(times: &[u64], time: u64, valid_during: &mut Range<u64>) -> usize {
    let count = times.partition_point(|&it| it <= time);
    valid_during.start = valid_during.start.max(times[..count].last().copied().unwrap_or(0));
    valid_during.end = valid_during.end.min(times.get(count).copied().unwrap_or(u64::MAX));
    count
}

#[derive(Default)]
pub struct Threads {
    /// With their times, and their tids or their CPUs.
    changes: Vec<(u64, u32, Change)>,
    switches: Vec<(u64, u32, PidTid)>,
    pids: HashMap<u32, u32>,
    /// The name with number 0 is not known.
    names: Vec<String>,
    comm_states: HashMap<u32, History<CommState>>,
    running: HashMap<u32, History<PidTid>>,
}

impl Threads {
    pub fn add(&mut self, SampleId { pid, tid, time, .. }: SampleId, change: Change) {
        self.pids.insert(tid, pid);
        self.changes.push((time, tid, change));
    }

    pub fn add_switch(&mut self, SampleId { pid, tid, time, cpu }: SampleId) {
        self.pids.insert(tid, pid);
        self.switches.extend(cpu.map(|cpu| (time, cpu, (pid, tid))));
    }

    /// Builds the histories. Call it after the last record.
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
        for (generation, (time, tid, change)) in (1..).zip(std::mem::take(&mut self.changes)) {
            let latest = |tid| self.comm_states.get(&tid)?.values.last().copied();
            let old = latest(tid).unwrap_or_default();
            let new = match change {
                Change::Rename(name) => CommState { name: number(name), ..old },
                Change::Exec(name) => CommState { name: number(name), execs: old.execs + 1, ..old },
                Change::Fork(parent) => {
                    CommState { generation, ..parent.and_then(latest).unwrap_or_default() }
                }
            };
            self.comm_states.entry(tid).or_default().push(time, new);
        }
    }

    /// The thread that a stream runs at `time`. Narrows `valid_during` to the interval in which it
    /// does.
    pub fn running(&self, origin: SampleId, time: u64, valid_during: &mut Range<u64>) -> PidTid {
        match origin.cpu.and_then(|cpu| self.running.get(&cpu)) {
            Some(history) => history.values[history.index(time, valid_during)],
            None => (self.pids.get(&origin.tid).copied().unwrap_or(origin.pid), origin.tid),
        }
    }

    /// How many switches `cpu` has made by `time`.
    pub fn switches(&self, cpu: u32, time: u64) -> usize {
        self.running.get(&cpu).map_or(0, |history| history.index(time, &mut (0..0)))
    }

    /// The task that `cpu` runs after so many switches, and when the last was recorded.
    pub fn after_switches(&self, cpu: u32, switches: usize) -> Option<(PidTid, u64)> {
        let history = self.running.get(&cpu)?;
        Some((*history.values.get(switches)?, history.times[switches]))
    }

    /// A thread's state at `time`. One without a name takes its process's. Narrows `valid_during`
    /// likewise.
    pub fn comm_state(
        &self,
        (pid, tid): PidTid,
        time: u64,
        valid_during: &mut Range<u64>,
    ) -> CommState {
        let mut of =
            |id| self.comm_states.get(&id).map(|it| it.values[it.index(time, valid_during)]);
        match of(tid).unwrap_or_default() {
            own @ CommState { name: 0, .. } => {
                CommState { name: of(pid).unwrap_or(own).name, ..own }
            }
            own => own,
        }
    }

    pub fn name_at(&self, ids: PidTid, time: u64) -> &str {
        self.name(self.comm_state(ids, time, &mut (0..0)).name)
    }

    pub fn name(&self, number: u32) -> &str {
        self.names.get((number as usize).wrapping_sub(1)).map_or("[unknown]", |name| name)
    }
}
