//! The notes that a flight recorder's rings still need, in bounded memory.

use std::collections::{BTreeMap, VecDeque};

use introspect::Task;

use crate::code::Version;
use crate::note::{Fact, Note, Page};

#[derive(Clone)]
pub struct History {
    /// What held before the first note.
    pages: BTreeMap<Option<u32>, BTreeMap<u64, Version>>,
    running: BTreeMap<u8, Task>,
    /// Trace from before this time cannot be decoded with them.
    pub horizon: u64,
    notes: VecDeque<Note>,
    weight: usize,
    capacity: usize,
}

impl History {
    pub fn new(capacity: usize) -> Self {
        let (pages, running, notes) = Default::default();
        Self { pages, running, horizon: 0, notes, weight: 0, capacity }
    }

    /// Forgets all from before `tsc`.
    pub fn restart(&mut self, tsc: u64) {
        *self = Self { horizon: tsc, ..Self::new(self.capacity) };
    }

    pub fn push(&mut self, note: Note) {
        self.weight += weight(&note);
        // A queue comes to use all of its capacity, so that must not double.
        if self.notes.len() == self.notes.capacity() {
            self.notes.reserve_exact(self.notes.len() / 8 + 1);
        }
        self.notes.push_back(note);
        while self.weight > self.capacity {
            self.drop_oldest();
        }
    }

    fn drop_oldest(&mut self) {
        let Some(note) = self.notes.pop_front() else { return };
        self.weight -= weight(&note);
        let outdates = match note.fact {
            Fact::Code { pid, address, page } => {
                self.pages.entry(pid).or_default().insert(address, Version::new(page)).is_some()
            }
            Fact::Patch { pid, address, patch } => {
                let version = self.pages.get_mut(&pid).and_then(|it| it.get_mut(&address));
                version.map(|it| it.apply(&patch)).is_some()
            }
            Fact::Forget { pid } => self.pages.remove(&pid).is_some(),
            Fact::Runs { cpu, task } => self.running.insert(cpu, task).is_some(),
            Fact::Comm { task, .. } => {
                let running = self.running.values_mut().find(|it| it.tid == task.tid);
                running.map(|it| *it = task).is_some()
            }
            Fact::Kernel { .. } | Fact::ModuleSymbols(_) | Fact::Unknown(_) => false,
        };
        if outdates {
            self.horizon = self.horizon.max(note.tsc);
        }
    }

    /// All that trace from the time `since` on needs, oldest first.
    pub fn into_notes(mut self, since: u64) -> impl Iterator<Item = Note> {
        while self.notes.front().is_some_and(|note| note.tsc < since) {
            self.drop_oldest();
        }
        let mut facts: Vec<_> =
            self.running.into_iter().map(|(cpu, task)| Fact::Runs { cpu, task }).collect();
        for (pid, pages) in self.pages {
            for (address, version) in pages {
                if pid.is_some() {
                    facts.push(Fact::Code { pid, address, page: version.page.clone() });
                    facts.extend(version.mappings().map(|patch| Fact::Patch {
                        pid,
                        address,
                        patch,
                    }));
                } else {
                    let page = Page { id: 0, bytes: version.bytes().into(), file: None }.into();
                    facts.push(Fact::Code { pid, address, page });
                }
            }
        }
        facts.into_iter().map(|fact| Note { tsc: 0, fact }).chain(self.notes)
    }
}

/// The pages of files are shared by the processes that run them, and the kernel's stay when their notes go.
fn weight(note: &Note) -> usize {
    match &note.fact {
        Fact::Code { pid, page, .. } if pid.is_none() || page.file.is_some() => {
            4 * size_of::<Note>()
        }
        _ => note.weight(),
    }
}
