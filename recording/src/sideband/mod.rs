//! Sideband: what a decoder needs besides the trace, namely which code was mapped where and when,
//! and which task ran.
//!
//! `pages` tracks the code, with `dso`, `host_files` and `partial_elf` to find its files. Each change becomes an
//! `event`, which goes to the outputs, or into a flight recorder's `history`.

pub mod dso;
pub mod event;
pub mod history;
pub mod host_files;
mod page_version;
mod pages;
pub mod partial_elf;

use std::collections::HashSet;
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use foldhash::quality::RandomState;
use introspect::{KERNEL_MAP, KernelCache, Linux, Ram, Task, kernel_warnings};
use x86::VcpuState;

use self::dso::DsoCache;
use self::event::{CodePage, EventKind, SidebandEvent};
use self::history::History;
use self::host_files::HostFiles;
use self::pages::TrackedPage;
use crate::VmInfo;
use crate::consumers::recorder::Recording;
use crate::format::{Crash, CrashKind};
use crate::output::{Item, Output};

const MAX_MODULE_LISTINGS: usize = 64 << 20;

/// The process whose code is being recorded.
#[derive(Clone, Copy)]
pub struct Process {
    pub pid: u32,
    /// The address of one of its tasks, or 0.
    pub task: u64,
}

/// Whether a vCPU in `state` has come so far that the kernel's tables are in place.
pub fn is_kernel_up(state: &VcpuState) -> bool {
    state.rip >= KERNEL_MAP || state.cpl() == 3
}

pub struct Sideband {
    ram: Arc<dyn Ram>,
    kernel_cache: KernelCache,
    /// Taken on first use, so that a guest cannot flood the log by rebooting.
    warn: Option<fn(&str)>,
    /// `None` before the search, and `Some(None)` if it found no kernel.
    linux: Option<Option<Arc<Linux>>>,
    /// The events that hold for as long as this kernel runs.
    permanent: Vec<SidebandEvent>,
    modules: HashSet<(String, u64)>,
    module_listings: usize,
    /// By process and address. The kernel's pages have no process.
    pages: HashMap<Option<u32>, HashMap<u64, TrackedPage>>,
    page_count: usize,
    /// Pages that a vCPU may still be running have been evicted.
    has_evicted_running: bool,
    /// The process whose page was last saved at each address.
    last_owners: HashMap<u64, u32>,
    by_hash: HashMap<u64, Weak<CodePage>>,
    hasher: RandomState,
    next_id: u64,
    dsos: DsoCache,
    /// The process on each vCPU.
    running: HashMap<u8, u32>,
    /// The dying processes whose crash is recorded, and whether that was the kernel's.
    crashed: HashMap<u32, bool>,
    history: Option<History>,
    /// Sideband counts towards this recording's `max-size`.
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
        let (permanent, modules, pages, last_owners, by_hash, hasher, running) = Default::default();
        Self {
            ram: vm.ram.clone(),
            kernel_cache: vm.kernel.clone(),
            warn: Some(vm.warn),
            linux: None,
            permanent,
            modules,
            module_listings: 0,
            pages,
            page_count: 0,
            has_evicted_running: false,
            last_owners,
            by_hash,
            hasher,
            next_id: 0,
            dsos: DsoCache::new(host_files, history.is_some()),
            running,
            crashed: HashMap::default(),
            history,
            outputs: recording.iter().map(|it| it.output.clone()).chain(samples).collect(),
            recording,
        }
    }

    /// Looks for Linux, once, as soon as a vCPU's `state` shows that a kernel is up.
    pub fn linux(&mut self, state: &VcpuState) -> Option<&Option<Arc<Linux>>> {
        if self.linux.is_none() && is_kernel_up(state) {
            let linux = self.kernel_cache.find(&self.ram, state);
            if let Some(linux) = &linux {
                let (image, kallsyms) = (linux.image.clone(), linux.kallsyms.clone());
                self.publish_permanent(EventKind::Kernel {
                    image,
                    kallsyms,
                    vdso: linux.vdso().map(Arc::from),
                });
            }
            let warnings = kernel_warnings(linux.as_deref(), &*self.ram, state);
            if !warnings.is_empty() {
                self.warn.take().inspect(|warn| warnings.iter().for_each(|warning| warn(warning)));
                self.publish_permanent(EventKind::Warnings((warnings.join("\n") + "\n").into()));
            }
            self.linux = Some(linux);
        }
        self.linux.as_ref()
    }

    /// Clears all state if the vCPU runs a different kernel than before, and says whether it does.
    pub fn reset_if_rebooted(&mut self, state: &VcpuState, tsc: u64) -> bool {
        let Some(Some(old)) = &self.linux else { return false };
        if self.kernel_cache.find(&self.ram, state).is_some_and(|new| Arc::ptr_eq(old, &new)) {
            return false;
        }
        (self.linux, self.permanent, self.modules, self.pages, self.page_count) =
            Default::default();
        self.crashed.clear();
        self.history.iter_mut().for_each(|history| history.restart(tsc));
        true
    }

    pub fn record_task(&mut self, cpu: u8, task: Task, tsc: u64) {
        self.running.insert(cpu, task.pid);
        self.publish(tsc, EventKind::Switch { cpu, task });
    }

    /// Records a task's new name, if `is_needed` or if any code of its process has been recorded.
    pub fn record_comm(&mut self, task: Task, is_exec: bool, is_needed: bool, tsc: u64) {
        let pid = Some(task.pid);
        if is_needed || self.pages.contains_key(&pid) {
            self.publish(tsc, EventKind::Comm { task, is_exec });
        }
        if is_exec {
            self.evict(pid, tsc);
        }
    }

    /// Records a crash, and says whether it is new. Each thread of a process dies of its signal, and
    /// an oops is followed by a signal or a panic.
    pub fn record_crash(
        &mut self,
        &Task { pid, tid, .. }: &Task,
        kind: CrashKind,
        tsc: u64,
    ) -> bool {
        if self.crashed.len() == Crash::MAX_COUNT {
            self.crashed.clear();
        }
        let is_new =
            self.crashed.get(&pid).is_none_or(|&was_kernel| kind.is_kernel() && !was_kernel);
        if is_new {
            self.crashed.insert(pid, kind.is_kernel());
            self.publish(tsc, EventKind::Crash { pid, tid, kind });
        }
        is_new
    }

    /// The last thread of a process is exiting.
    pub fn record_exit(&mut self, pid: u32, tsc: u64) {
        self.crashed.remove(&pid);
        self.evict(Some(pid), tsc);
    }

    fn record_modules(&mut self, linux: &Linux) {
        if self.module_listings + self.modules.len() * 256 < MAX_MODULE_LISTINGS {
            let mut is_new = |name: &str, address| self.modules.insert((name.into(), address));
            let listing = linux.module_symbols(&mut is_new).unwrap_or_default()
                + &linux.bpf_symbols(is_new).unwrap_or_default();
            if !listing.is_empty() {
                self.module_listings += listing.len();
                self.publish_permanent(EventKind::ModuleSymbols(listing.into()));
            }
        }
    }

    fn publish_permanent(&mut self, kind: EventKind) {
        let event = SidebandEvent { tsc: 0, kind };
        self.send(&event);
        self.permanent.push(event);
    }

    fn publish(&mut self, tsc: u64, kind: EventKind) {
        let event = SidebandEvent { tsc, kind };
        self.send(&event);
        if let Some(history) = &mut self.history {
            history.push(event);
        }
    }

    fn send(&self, event: &SidebandEvent) {
        self.recording.iter().for_each(|it| it.charge_event(event));
        self.outputs.iter().for_each(|output| _ = output.push(Item::Sideband(event.clone())));
    }

    /// For a flight recorder: the permanent events, and the history of the others.
    pub fn history(&self) -> Option<(Vec<SidebandEvent>, History)> {
        Some((self.permanent.clone(), self.history.clone()?))
    }
}
