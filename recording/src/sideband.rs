//! What a decoder must know besides the trace: which code was where and when, and which task ran.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Weak};

use introspect::{
    Inode, KERNEL_MAP, KnownKernel, Linux, Memory, Ram, Space, Task, is_kernel_address, unknown,
};
use x86::{PAGE_SIZE, VcpuState};

use crate::VmInfo;
use crate::code::{CodeFile, CodeFiles, Contents, HostFiles, Version};
use crate::format::TAIL;
use crate::history::History;
use crate::note::{Fact, Note, PAGE, Page};
use crate::output::{Item, Output};
use crate::recorder::Recording;

/// Beyond this many mapped pages, those of the processes that are not running are forgotten.
const MAX_PAGES: usize = 1 << 16;

const MAX_MODULE_LISTINGS: usize = 64 << 20;

/// A page of a file that differs from it in more bytes than hot patches take is other code altogether.
const MAX_PATCHED_BYTES: usize = 256;

/// Whose code runs.
#[derive(Clone, Copy)]
pub struct Process {
    pub pid: u32,
    /// The address of one of its tasks, or 0.
    pub task: u64,
}

/// A page, as it was last seen.
struct Seen {
    version: Version,
    since: u64,
    /// Its place in the guest's page cache.
    cached: Option<(Inode, u64)>,
    has_tail: bool,
}

pub struct Sideband {
    ram: Arc<dyn Ram>,
    known: KnownKernel,
    /// Used once, since a guest can reboot at will.
    warn: Option<fn(&str)>,
    /// Absent until it has been looked for.
    linux: Option<Option<Arc<Linux>>>,
    lasting: Vec<Note>,
    modules: HashSet<(String, u64)>,
    module_listings: usize,
    /// By process and address. The kernel's pages have no process.
    pages: HashMap<Option<u32>, HashMap<u64, Seen>>,
    page_count: usize,
    /// Pages that a vCPU may still be running have been forgotten.
    has_forgotten_running: bool,
    /// The process whose page was last saved at each address.
    last_owners: HashMap<u64, u32>,
    by_hash: HashMap<u64, Weak<Page>>,
    hasher: RandomState,
    next_id: u64,
    files: CodeFiles,
    /// The process on each vCPU.
    running: HashMap<u8, u32>,
    history: Option<History>,
    /// Its size counts the notes too.
    recording: Option<Arc<Recording>>,
    outputs: Vec<Output>,
}

impl Sideband {
    pub fn new(
        vm: &VmInfo,
        host_files: Option<HostFiles>,
        history: Option<History>,
        recording: Option<Arc<Recording>>,
        samples: Option<Output>,
    ) -> Self {
        let (lasting, modules, pages, last_owners, by_hash, hasher, running) = Default::default();
        Self {
            ram: vm.ram.clone(),
            known: vm.kernel.clone(),
            warn: Some(vm.warn),
            linux: None,
            lasting,
            modules,
            module_listings: 0,
            pages,
            page_count: 0,
            has_forgotten_running: false,
            last_owners,
            by_hash,
            hasher,
            next_id: 0,
            files: CodeFiles::new(host_files, history.is_some()),
            running,
            history,
            outputs: recording.iter().map(|it| it.output.clone()).chain(samples).collect(),
            recording,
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
            let lacks = unknown::describe(linux.as_deref(), &*self.ram, state);
            if !lacks.is_empty() {
                self.warn.take().inspect(|warn| lacks.iter().for_each(|lack| warn(lack)));
                self.publish_lasting(Fact::Unknown((lacks.join("\n") + "\n").into()));
            }
            self.linux = Some(linux);
        }
        self.linux.as_ref()
    }

    /// Starts afresh if a vCPU in `state` runs another kernel than before, and says whether it does.
    pub fn check_kernel(&mut self, state: &VcpuState, tsc: u64) -> bool {
        let Some(Some(old)) = &self.linux else { return false };
        if self.known.find(&self.ram, state).is_some_and(|new| Arc::ptr_eq(old, &new)) {
            return false;
        }
        (self.linux, self.lasting, self.modules, self.pages, self.page_count) = Default::default();
        self.history.iter_mut().for_each(|history| history.restart(tsc));
        true
    }

    pub fn note_task(&mut self, cpu: u8, task: Task, tsc: u64) {
        self.running.insert(cpu, task.pid);
        self.publish(tsc, Fact::Runs { cpu, task });
    }

    /// Notes a task's new name, unless no code of its process has been traced, and it need not be.
    pub fn note_comm(&mut self, task: Task, is_exec: bool, is_needed: bool, tsc: u64) {
        let pid = Some(task.pid);
        if is_needed || self.pages.contains_key(&pid) {
            self.publish(tsc, Fact::Comm { task, is_exec });
        }
        if is_exec {
            self.forget(pid, tsc);
        }
    }

    pub fn forget(&mut self, pid: Option<u32>, tsc: u64) {
        if let Some(pages) = self.pages.remove(&pid) {
            self.page_count -= pages.len();
            self.history
                .iter_mut()
                .for_each(|it| it.push(Note { tsc, fact: Fact::Forget { pid } }));
        }
    }

    /// Whether, since the last call, every vCPU has had to announce its code again.
    pub fn take_forgotten(&mut self) -> bool {
        std::mem::take(&mut self.has_forgotten_running)
    }

    /// Saves the page at `address` if it is news. Returns the time since which it has been known,
    /// unless it is not mapped.
    pub fn note_code(
        &mut self,
        state: &VcpuState,
        process: Process,
        address: u64,
        tsc: u64,
    ) -> Option<u64> {
        let process = Some(process).filter(|_| !is_kernel_address(address));
        let before = address.wrapping_sub(PAGE_SIZE);
        let is_tail = process
            .and_then(|it| self.seen(Some(it.pid), before))
            .is_some_and(|it| !it.version.is_in_file());
        let since = self.note_page(state, process, address, tsc)?;
        Some(since).max(is_tail.then(|| self.note_page(state, process, before, tsc)).flatten())
    }

    fn seen(&self, pid: Option<u32>, address: u64) -> Option<&Seen> {
        self.pages.get(&pid)?.get(&address)
    }

    /// Takes a process whose page at `address` is gone for a fork of the last that had one there, and
    /// gives it those of that one's pages that it lacks.
    pub fn inherit(&mut self, pid: u32, address: u64, tsc: u64) {
        let lacks = |address| self.seen(Some(pid), address).is_none();
        let parent = self.last_owners.get(&address).filter(|_| lacks(address));
        let own = parent.and_then(|&it| self.pages.get(&Some(it))).into_iter().flatten();
        let inherited: Vec<_> =
            own.filter(|it| lacks(*it.0)).map(|(&at, it)| (at, it.version.clone())).collect();
        for (address, version) in inherited {
            let seen = Seen { version, since: tsc, cached: None, has_tail: false };
            self.add_page(Some(pid), address, seen);
        }
    }

    /// Whether it has, and can review it later.
    pub fn has_page_of_image(&self, address: u64) -> bool {
        self.linux
            .iter()
            .flatten()
            .any(|linux| linux.image.contains(&address) && linux.lasting_state().is_some())
            && self.seen(None, address).is_some()
    }

    /// Saves each known page of the kernel's that has changed. Says whether any had.
    pub fn review_kernel(&mut self, tsc: u64) -> bool {
        let pages: Vec<_> =
            self.pages.get(&None).iter().flat_map(|it| it.keys()).copied().collect();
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
        process: Option<Process>,
        address: u64,
        tsc: u64,
    ) -> Option<u64> {
        let (space, pid) = (Space { ram: &*self.ram, state }, process.map(|it| it.pid));
        let (physical, mut bytes) = (space.translate(address)?, [0; PAGE + TAIL]);
        self.ram.read(physical, &mut bytes[..PAGE])?;
        let linux = self.linux.as_ref().and_then(Option::as_ref);
        let cached = linux
            .filter(|_| pid.is_some())
            .and_then(|it| it.file_behind(address, physical, &mut bytes[..PAGE]));
        let seen = self.seen(pid, address);
        let unchanged =
            seen.filter(|it| it.cached == cached && it.version.bytes()[..PAGE] == bytes[..PAGE]);
        // A file has its own tail.
        if let Some(seen) = unchanged.filter(|it| pid.is_none() || it.version.is_in_file()) {
            return Some(seen.since);
        }
        let next = address.wrapping_add(PAGE_SIZE);
        let has_tail = pid.is_some()
            && space.is_executable(next)
            && space.read(next, &mut bytes[PAGE..]).is_some();
        if let Some(seen) = seen.filter(|_| !has_tail) {
            bytes[PAGE..].copy_from_slice(&seen.version.bytes()[PAGE..]);
        }
        if let Some(seen) = unchanged.filter(|it| it.version.bytes()[PAGE..] == bytes[PAGE..]) {
            return Some(seen.since);
        }

        let linux = linux.cloned();
        if let Some(linux) = linux.as_ref().filter(|it| pid.is_none() && address >= it.image.end) {
            self.list_modules(linux);
        }
        let mut is_new_file = false;
        let file = linux.zip(process).zip(cached).and_then(|((linux, process), cached)| {
            let room = self.recording.as_ref().map_or(u64::MAX, |it| it.room() / 2);
            let (file, is_new) =
                self.files.identify(&linux, process.task, cached, bytes.first_chunk()?, room)?;
            is_new_file = is_new;
            Some((file, cached.1))
        });
        if file.is_none()
            && let Some(since) = self.patch(pid, address, &bytes, has_tail, cached, tsc)
        {
            return Some(since);
        }
        let new_file = file.clone().filter(|it| is_new_file && it.0.is_copied).map(|it| it.0);
        let version = Version::new(self.intern(&bytes, file, pid.is_none()));
        self.add_page(pid, address, Seen { version, since: tsc, cached, has_tail });
        new_file.inspect(|file| self.await_copy(file));
        Some(tsc)
    }

    /// Notes only what has changed in a page that is no file's, unless it is better noted whole.
    fn patch(
        &mut self,
        pid: Option<u32>,
        address: u64,
        bytes: &[u8],
        has_tail: bool,
        cached: Option<(Inode, u64)>,
        tsc: u64,
    ) -> Option<u64> {
        let seen = self.pages.get_mut(&pid)?.get_mut(&address)?;
        let mut bytes = bytes.to_vec();
        if seen.version.is_in_file() {
            bytes[PAGE..].copy_from_slice(&seen.version.bytes()[PAGE..]);
            let differing = seen.version.bytes().iter().zip(&bytes).filter(|it| it.0 != it.1);
            (differing.count() <= MAX_PATCHED_BYTES).then_some(())?;
        } else if has_tail && !seen.has_tail {
            // The vDSO is known by its whole pages.
            return None;
        }
        let version = &mut seen.version;
        let patches = if pid.is_some() { version.remap(&bytes) } else { version.poke(&bytes) };
        seen.cached = cached;
        seen.since = if patches.is_empty() { seen.since } else { tsc };
        let since = seen.since;
        patches
            .into_iter()
            .for_each(|patch| self.publish(tsc, Fact::Patch { pid, address, patch }));
        Some(since)
    }

    /// Counts a file's copy, and keeps the guest from writing over the file before that is made.
    fn await_copy(&self, file: &CodeFile) {
        self.recording.iter().for_each(|it| it.grow(file.size));
        if !matches!(file.contents, Contents::Bytes(_)) {
            self.outputs.iter().for_each(Output::await_written);
        }
    }

    fn add_page(&mut self, pid: Option<u32>, address: u64, seen: Seen) {
        let tsc = seen.since;
        if self.page_count >= MAX_PAGES {
            self.forget_idle_processes(tsc);
        }
        self.publish(tsc, Fact::Code { pid, address, page: seen.version.page.clone() });
        for patch in seen.version.mappings() {
            self.publish(tsc, Fact::Patch { pid, address, patch });
        }
        if self.last_owners.len() >= MAX_PAGES {
            self.last_owners.clear();
        }
        self.last_owners.extend(pid.map(|pid| (address, pid)));
        let old = self.pages.entry(pid).or_default().insert(address, seen);
        self.page_count += usize::from(old.is_none());
    }

    /// Equal pages of two files stay apart, since their code has other names.
    fn intern(
        &mut self,
        bytes: &[u8],
        file: Option<(Arc<CodeFile>, u64)>,
        is_kernel: bool,
    ) -> Arc<Page> {
        if self.by_hash.len() >= 2 * MAX_PAGES {
            self.by_hash.clear();
        }
        let place = |file: &Option<(Arc<CodeFile>, u64)>| file.as_ref().map(|it| (it.0.key, it.1));
        let slot = self.by_hash.entry(self.hasher.hash_one((bytes, place(&file)))).or_default();
        let known =
            slot.upgrade().filter(|it| *it.bytes == *bytes && place(&it.file) == place(&file));
        known.unwrap_or_else(|| {
            if !is_kernel && file.as_ref().is_none_or(|it| !it.0.is_copied) {
                self.recording.iter().for_each(|it| it.grow(bytes.len() as u64));
            }
            self.next_id += 1;
            let page = Arc::new(Page { id: self.next_id, bytes: bytes.into(), file });
            *slot = Arc::downgrade(&page);
            page
        })
    }

    /// Their pages are noted again when they next run.
    fn forget_idle_processes(&mut self, tsc: u64) {
        let running: HashSet<_> = self.running.values().copied().collect();
        let mut pids: Vec<_> = self.pages.keys().copied().collect();
        pids.sort_by_key(|pid| {
            (pid.is_none(), pid.is_some_and(|pid| running.contains(&pid)), *pid)
        });
        for pid in pids {
            if self.page_count <= MAX_PAGES / 2 {
                break;
            }
            self.has_forgotten_running |= pid.is_none_or(|pid| running.contains(&pid));
            self.forget(pid, tsc);
        }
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
        self.send(&note);
        self.lasting.push(note);
    }

    fn publish(&mut self, tsc: u64, fact: Fact) {
        let note = Note { tsc, fact };
        self.send(&note);
        if let Some(history) = &mut self.history {
            history.push(note);
        }
    }

    fn send(&self, note: &Note) {
        self.recording.iter().for_each(|it| it.grow_by_note(note));
        self.outputs.iter().for_each(|output| _ = output.push(Item::Note(note.clone())));
    }

    /// For a flight recorder: the notes that always hold, and the others.
    pub fn history(&self) -> Option<(Vec<Note>, History)> {
        Some((self.lasting.clone(), self.history.clone()?))
    }
}
