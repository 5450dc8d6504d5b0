//! The sideband events that a flight recorder's rings still need, in bounded memory.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use introspect::Task;

use super::event::{CodePage, EventKind, SidebandEvent};
use super::page_version::PageVersion;

/// The history is dropped in this many steps.
const CHUNKS: usize = 64;

/// Consecutive events. The copy of a history that a dump takes shares them.
#[derive(Clone, Default)]
struct Chunk {
    events: Vec<SidebandEvent>,
    memory_size: usize,
}

#[derive(Clone)]
pub struct History {
    /// The state before the oldest event: the code pages, and each vCPU's task.
    pages: BTreeMap<Option<u32>, BTreeMap<u64, PageVersion>>,
    running: BTreeMap<u8, Task>,
    /// Trace older than this TSC can no longer be decoded.
    pub horizon: u64,
    chunks: VecDeque<Arc<Chunk>>,
    capacity: usize,
}

impl History {
    pub fn new(capacity: usize) -> Self {
        let (pages, running, chunks) = Default::default();
        Self { pages, running, horizon: 0, chunks, capacity }
    }

    /// Forgets all from before `tsc`.
    pub fn restart(&mut self, tsc: u64) {
        *self = Self { horizon: tsc, ..Self::new(self.capacity) };
    }

    pub fn push(&mut self, event: SidebandEvent) {
        if self.chunks.is_empty() {
            self.chunks.push_back(Arc::default());
        }
        let newest = self.chunks.len() - 1;
        let chunk = Arc::make_mut(&mut self.chunks[newest]);
        chunk.memory_size += history_size(&event);
        chunk.events.push(event);
        if chunk.memory_size >= self.capacity / CHUNKS {
            chunk.events.shrink_to_fit();
            self.chunks.push_back(Arc::default());
        }
        if self.chunks.len() > CHUNKS {
            self.chunks.pop_front().into_iter().flat_map(events_of).for_each(|it| self.fold(it));
        }
    }

    /// Makes the oldest event a part of the initial state.
    fn fold(&mut self, event: SidebandEvent) {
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
            EventKind::Kernel { .. }
            | EventKind::ModuleSymbols(_)
            | EventKind::Warnings(_)
            | EventKind::Crash { .. } => false,
        };
        if invalidates_older_trace {
            self.horizon = self.horizon.max(event.tsc);
        }
    }

    /// The events needed to decode trace from `since` on, oldest first.
    pub fn into_events(mut self, since: u64) -> impl Iterator<Item = SidebandEvent> {
        let mut events =
            std::mem::take(&mut self.chunks).into_iter().flat_map(events_of).peekable();
        while let Some(event) = events.next_if(|event| event.tsc < since) {
            self.fold(event);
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
        kinds.into_iter().map(|kind| SidebandEvent { tsc: 0, kind }).chain(events)
    }
}

fn events_of(chunk: Arc<Chunk>) -> Vec<SidebandEvent> {
    Arc::unwrap_or_clone(chunk).events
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_the_newest_events_within_its_capacity_and_the_state_before_them() {
        const KEPT: u64 = 100 * CHUNKS as u64;
        let switch = |tsc: u64| {
            let task = Task { tid: tsc as u32, ..Task::default() };
            SidebandEvent { tsc, kind: EventKind::Switch { cpu: 0, task } }
        };
        let mut history = History::new(KEPT as usize * history_size(&switch(0)));
        (1..10 * KEPT).for_each(|tsc| history.push(switch(tsc)));
        assert_eq!(history.horizon, 9 * KEPT);

        let copy = history.clone();
        assert!(copy.chunks.iter().zip(&history.chunks).all(|(a, b)| Arc::ptr_eq(a, b)));
        history.push(switch(10 * KEPT));
        let tids = copy.into_events(0).map(|event| match event.kind {
            EventKind::Switch { task, .. } => u64::from(task.tid),
            _ => unreachable!(),
        });
        assert!(tids.eq(9 * KEPT..10 * KEPT));
    }
}
