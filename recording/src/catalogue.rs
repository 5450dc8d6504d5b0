//! What a decoder must know besides the trace: which code was where and when, and which task ran.

use std::collections::{HashMap, HashSet, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use x86::{PAGE_SIZE, VcpuState};

use crate::Machine;
use crate::guest::{KERNEL_MAP, KnownKernel, Linux, Memory, Ram, Space, Task, is_kernel_address};
use crate::note::{Fact, Note, PAGE, Page, TAIL};
use crate::output::{Item, Output};

/// Beyond this many mapped pages, those of the processes that are not running are forgotten.
const MAX_PAGES: usize = 1 << 16;

/// How many outdated notes a flight recorder can still use.
const MAX_HISTORY: usize = 1 << 15;

const MAX_MODULE_LISTINGS: usize = 64 << 20;

pub struct Catalogue {
    ram: Arc<dyn Ram>,
    known: KnownKernel,
    /// Absent until it has been looked for.
    linux: Option<Option<Arc<Linux>>>,
    lasting: Vec<Note>,
    modules: HashSet<(String, u64)>,
    module_listings: usize,
    pages: HashMap<(Option<u32>, u64), (u64, Arc<Page>)>,
    /// The process whose page was last saved at each address.
    last_owners: HashMap<u64, u32>,
    by_hash: HashMap<u64, Weak<Page>>,
    hasher: RandomState,
    next_id: u64,
    running: HashMap<u8, (u64, Task)>,
    history: Option<VecDeque<Note>>,
    outputs: Vec<Output>,
}

impl Catalogue {
    pub fn new(machine: &Machine, keeps_history: bool, outputs: Vec<Output>) -> Self {
        let (lasting, modules, pages, last_owners, by_hash, hasher, running) = Default::default();
        let history = keeps_history.then(VecDeque::new);
        Self {
            ram: machine.ram.clone(),
            known: machine.kernel.clone(),
            linux: None,
            lasting,
            modules,
            module_listings: 0,
            pages,
            last_owners,
            by_hash,
            hasher,
            next_id: 0,
            running,
            history,
            outputs,
        }
    }

    /// Looks for Linux, once, as soon as a vCPU's `state` shows that a kernel is up.
    pub fn linux(&mut self, state: &VcpuState) -> Option<&Option<Arc<Linux>>> {
        if self.linux.is_none() && (state.rip >= KERNEL_MAP || state.cpl() == 3) {
            let linux = self.known.find(&self.ram, state);
            if let Some(linux) = &linux {
                let (image, kallsyms) = (linux.image.clone(), linux.kallsyms.clone());
                self.publish_lasting(Fact::Kernel {
                    image,
                    kallsyms,
                    vdso: linux.vdso().map(Arc::from),
                });
            }
            self.linux = Some(linux);
        }
        self.linux.as_ref()
    }

    pub fn note_task(&mut self, cpu: u8, task: Task, tsc: u64) {
        self.publish(&Note { tsc, fact: Fact::Runs { cpu, task: task.clone() } });
        if let Some((tsc, task)) = self.running.insert(cpu, (tsc, task)) {
            self.remember(Note { tsc, fact: Fact::Runs { cpu, task } });
        }
    }

    /// Saves the page at `address` if it is news. Returns the time since which it has been known,
    /// unless it is not mapped.
    pub fn note_code(
        &mut self,
        state: &VcpuState,
        pid: u32,
        address: u64,
        tsc: u64,
    ) -> Option<u64> {
        let pid = (!is_kernel_address(address)).then_some(pid);
        let before = address.wrapping_sub(PAGE_SIZE);
        let has_tail = pid.is_some() && self.pages.contains_key(&(pid, before));
        let since = self.note_page(state, pid, address, tsc)?;
        Some(since).max(has_tail.then(|| self.note_page(state, pid, before, tsc)).flatten())
    }

    /// Takes a process whose page at `address` is gone for a fork of the last that had one there, and
    /// gives it those of that one's pages that it lacks.
    pub fn inherit(&mut self, pid: u32, address: u64, tsc: u64) {
        let lacks = |address| !self.pages.contains_key(&(Some(pid), address));
        let Some(&parent) = self.last_owners.get(&address).filter(|_| lacks(address)) else {
            return;
        };
        let own = self.pages.iter().filter(|(key, _)| key.0 == Some(parent) && lacks(key.1));
        let inherited: Vec<_> = own.map(|(key, (_, page))| (key.1, page.clone())).collect();
        inherited
            .into_iter()
            .for_each(|(address, page)| self.add_page(Some(pid), address, page, tsc));
    }

    /// Whether it has, and can review it later.
    pub fn has_page_of_image(&self, address: u64) -> bool {
        self.linux
            .iter()
            .flatten()
            .any(|linux| linux.image.contains(&address) && linux.lasting_state().is_some())
            && self.pages.contains_key(&(None, address))
    }

    /// Saves each known page of the kernel's that has changed. Says whether any had.
    pub fn review_kernel(&mut self, tsc: u64) -> bool {
        let pages: Vec<_> = self.pages.keys().filter(|it| it.0.is_none()).map(|it| it.1).collect();
        self.review_kernel_pages(pages.into_iter(), tsc)
    }

    /// Likewise, for these.
    pub fn review_kernel_pages(&mut self, pages: impl Iterator<Item = u64>, tsc: u64) -> bool {
        let Some(linux) = self.linux.clone().flatten() else { return false };
        let Some(state) = linux.lasting_state() else { return false };
        pages.filter(|&page| self.note_page(state, None, page, tsc) == Some(tsc)).count() > 0
    }

    fn note_page(
        &mut self,
        state: &VcpuState,
        pid: Option<u32>,
        address: u64,
        tsc: u64,
    ) -> Option<u64> {
        let space = Space { ram: &*self.ram, state };
        let (physical, mut bytes) = (space.translate(address)?, [0; PAGE + TAIL]);
        self.ram.read(physical, &mut bytes[..PAGE])?;
        let tail =
            pid.and_then(|_| space.read(address.wrapping_add(PAGE_SIZE), &mut bytes[PAGE..]));
        let compared = if tail.is_some() { PAGE + TAIL } else { PAGE };
        let known = self.pages.get(&(pid, address));
        if let Some((since, _)) =
            known.filter(|(_, page)| page.bytes[..compared] == bytes[..compared])
        {
            return Some(*since);
        }
        let linux = self.linux.clone().flatten();
        if let Some(linux) = linux.as_ref().filter(|it| pid.is_none() && address >= it.image.end) {
            self.list_modules(linux);
        }
        let page = self.intern(&bytes, || linux.filter(|_| pid.is_some())?.file_behind(physical));
        self.add_page(pid, address, page, tsc);
        Some(tsc)
    }

    fn add_page(&mut self, pid: Option<u32>, address: u64, page: Arc<Page>, tsc: u64) {
        self.publish(&Note { tsc, fact: Fact::Code { pid, address, page: page.clone() } });
        if self.pages.len() >= MAX_PAGES {
            self.forget_idle_processes();
        }
        self.last_owners.extend(pid.map(|pid| (address, pid)));
        if let Some((tsc, page)) = self.pages.insert((pid, address), (tsc, page)) {
            self.remember(Note { tsc, fact: Fact::Code { pid, address, page } });
        }
    }

    fn intern(&mut self, bytes: &[u8], file: impl FnOnce() -> Option<(PathBuf, u64)>) -> Arc<Page> {
        if self.by_hash.len() >= 2 * MAX_PAGES {
            self.by_hash.clear();
        }
        let slot = self.by_hash.entry(self.hasher.hash_one(bytes)).or_default();
        slot.upgrade().filter(|page| *page.bytes == *bytes).unwrap_or_else(|| {
            self.next_id += 1;
            let page = Arc::new(Page { id: self.next_id, bytes: bytes.into(), file: file() });
            *slot = Arc::downgrade(&page);
            page
        })
    }

    /// Their pages are noted again when they next run.
    fn forget_idle_processes(&mut self) {
        let running: HashSet<_> = self.running.values().map(|(_, task)| task.pid).collect();
        self.pages.retain(|(pid, _), _| pid.is_none_or(|pid| running.contains(&pid)));
        if self.pages.len() > MAX_PAGES / 2 {
            self.pages.clear();
        }
        self.last_owners.clear();
    }

    fn list_modules(&mut self, linux: &Linux) {
        if self.module_listings + self.modules.len() * 256 < MAX_MODULE_LISTINGS {
            let listing =
                linux.module_symbols(|name, table| self.modules.insert((name.into(), table)));
            if let Some(listing) = listing.filter(|it| !it.is_empty()) {
                self.module_listings += listing.len();
                self.publish_lasting(Fact::ModuleSymbols(listing.into()));
            }
        }
    }

    fn publish_lasting(&mut self, fact: Fact) {
        let note = Note { tsc: 0, fact };
        self.publish(&note);
        self.lasting.push(note);
    }

    fn publish(&self, note: &Note) {
        self.outputs.iter().for_each(|output| _ = output.push(Item::Note(note.clone())));
    }

    fn remember(&mut self, note: Note) {
        if let Some(history) = &mut self.history {
            history.truncate(MAX_HISTORY - 1);
            history.push_front(note);
        }
    }

    /// All that holds now, and what is remembered of the past, oldest first.
    pub fn notes(&self) -> Vec<Note> {
        let code = self.pages.iter().map(|(&(pid, address), (tsc, page))| Note {
            tsc: *tsc,
            fact: Fact::Code { pid, address, page: page.clone() },
        });
        let tasks = self.running.iter().map(|(&cpu, (tsc, task))| Note {
            tsc: *tsc,
            fact: Fact::Runs { cpu, task: task.clone() },
        });
        let past = self.lasting.iter().chain(self.history.iter().flatten().rev()).cloned();
        let mut notes: Vec<_> = past.chain(code).chain(tasks).collect();
        notes.sort_by_key(|note| note.tsc);
        notes
    }
}
