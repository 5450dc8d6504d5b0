//! The sideband events that a flight recorder's rings still need, in bounded memory.

use std::collections::{BTreeMap, VecDeque};

use introspect::Task;

use super::event::{CodePage, EventKind, SidebandEvent};
use super::page_version::PageVersion;

#[derive(Clone)]
pub struct History {
    /// The state before the oldest event: the code pages, and each vCPU's task.
    pages: BTreeMap<Option<u32>, BTreeMap<u64, PageVersion>>,
    running: BTreeMap<u8, Task>,
    /// Trace older than this TSC can no longer be decoded.
    pub horizon: u64,
    events: VecDeque<SidebandEvent>,
    memory_size: usize,
    capacity: usize,
}

impl History {
    pub fn new(capacity: usize) -> Self {
        let (pages, running, events) = Default::default();
        Self { pages, running, horizon: 0, events, memory_size: 0, capacity }
    }

    /// Forgets all from before `tsc`.
    pub fn restart(&mut self, tsc: u64) {
        *self = Self { horizon: tsc, ..Self::new(self.capacity) };
    }

    pub fn push(&mut self, event: SidebandEvent) {
        self.memory_size += history_size(&event);
        // Grow slowly: a ring buffer touches all of its capacity, so doubling would waste memory.
        if self.events.len() == self.events.capacity() {
            self.events.reserve_exact(self.events.len() / 8 + 1);
        }
        self.events.push_back(event);
        while self.memory_size > self.capacity {
            self.drop_oldest();
        }
    }

    /// Folds the oldest event into the initial state.
    fn drop_oldest(&mut self) {
        let Some(event) = self.events.pop_front() else { return };
        self.memory_size -= history_size(&event);
        let invalidates_older_trace = match event.kind {
            EventKind::Code { pid, address, page } => {
                self.pages.entry(pid).or_default().insert(address, PageVersion::new(page)).is_some()
            }
            EventKind::Patch { pid, address, patch } => {
                let version = self.pages.get_mut(&pid).and_then(|it| it.get_mut(&address));
                version.map(|it| it.apply(&patch)).is_some()
            }
            EventKind::Evict { pid } => self.pages.remove(&pid).is_some(),
            EventKind::Switch { cpu, task } => self.running.insert(cpu, task).is_some(),
            EventKind::Comm { task, .. } => {
                let running = self.running.values_mut().find(|it| it.tid == task.tid);
                running.map(|it| *it = task).is_some()
            }
            EventKind::Kernel { .. } | EventKind::ModuleSymbols(_) | EventKind::Warnings(_) => {
                false
            }
        };
        if invalidates_older_trace {
            self.horizon = self.horizon.max(event.tsc);
        }
    }

    /// The events needed to decode trace from `since` on, oldest first.
    pub fn into_events(mut self, since: u64) -> impl Iterator<Item = SidebandEvent> {
        while self.events.front().is_some_and(|event| event.tsc < since) {
            self.drop_oldest();
        }
        let mut kinds: Vec<_> =
            self.running.into_iter().map(|(cpu, task)| EventKind::Switch { cpu, task }).collect();
        for (pid, pages) in self.pages {
            for (address, version) in pages {
                if pid.is_some() {
                    kinds.push(EventKind::Code { pid, address, page: version.page.clone() });
                    kinds.extend(version.mappings().map(|patch| EventKind::Patch {
                        pid,
                        address,
                        patch,
                    }));
                } else {
                    let page = CodePage { id: 0, bytes: version.bytes().into(), file: None }.into();
                    kinds.push(EventKind::Code { pid, address, page });
                }
            }
        }
        kinds.into_iter().map(|kind| SidebandEvent { tsc: 0, kind }).chain(self.events)
    }
}

/// The memory that dropping an event frees. File pages are shared between processes, and kernel
/// pages move into the initial state, so their bytes do not count.
fn history_size(event: &SidebandEvent) -> usize {
    match &event.kind {
        EventKind::Code { pid, page, .. } if pid.is_none() || page.file.is_some() => {
            4 * size_of::<SidebandEvent>()
        }
        _ => event.memory_size(),
    }
}
