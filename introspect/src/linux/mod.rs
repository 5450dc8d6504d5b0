//! A running Linux kernel: its symbols and, if it has BTF, its tasks and modules.

mod btf;
mod cgroup;
mod layout;
mod orc;
mod page_cache;
mod unwind;
mod warnings;

use std::fmt::Write;
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use x86::{PAGE_SIZE, VcpuState};

use self::orc::Orc;
pub use self::page_cache::{Ext4Volume, Inode};
pub use self::warnings::kernel_warnings;
use crate::bytes::{c_string, read_le, sanitize_name};
use crate::kallsyms::scan;
use crate::kallsyms::table::SymbolTable;
use crate::{AddressSpace, KERNEL_MAP, Memory, Ram};

/// The alignment of the image, which lies within the first GiB of the kernel's map.
const ALIGNMENT: u64 = 2 << 20;
const MAX_IMAGE: usize = 128 << 20;

const ROOT_TABLE: &str = "init_top_pgt";

const MAX_MODULES: usize = 1024;
const MAX_MODULE_SYMBOLS: usize = 1 << 18;
const MAX_BPF_SYMBOLS: usize = 4096;
const MAX_VDSO: u64 = 64 << 10;
const ELF_SYMBOL_SIZE: u64 = 24;

/// A thread of the guest.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Task {
    /// The process ID: the kernel's `tgid`.
    pub pid: u32,
    /// The thread ID: the kernel's `pid`.
    pub tid: u32,
    /// Its `comm`.
    pub name: Arc<str>,
}

/// A kernel that has been found in guest memory.
pub struct Linux {
    ram: Arc<dyn Ram>,
    /// The virtual addresses of the kernel image.
    pub image: Range<u64>,
    /// The physical address of the image's start.
    physical: u64,
    /// Control registers that select the kernel's own page tables.
    state: VcpuState,
    symbols: SymbolTable,
    /// The functions, as /proc/kallsyms lists them.
    pub kallsyms: Arc<str>,
    offsets: HashMap<(&'static str, &'static str), u64>,
    /// `sizeof(struct page)`, or `None` without BTF.
    struct_page_size: Option<u64>,
    /// The address of `vmemmap_base`, which a kernel with a fixed memory layout lacks.
    vmemmap_base: Option<u64>,
    /// The address of `__per_cpu_offset`, and the per-CPU offset of `current_task`.
    current: Option<(u64, u64)>,
    orc: Option<Orc>,
    banner: Option<Vec<u8>>,
}

/// Caches the kernel last found in a VM, so that later trace sessions skip the search. Clones share
/// the cache.
#[derive(Clone, Default)]
pub struct KernelCache(Arc<Mutex<Option<Arc<Linux>>>>);

impl KernelCache {
    /// The kernel that a vCPU in `state` runs, if any can be found.
    pub fn find(&self, ram: &Arc<dyn Ram>, state: &VcpuState) -> Option<Arc<Linux>> {
        let mut cached = self.0.lock();
        if !cached.as_ref().is_some_and(|it| it.is_running(state) && it.banner == it.read_banner())
        {
            *cached = Linux::find(ram, state).map(Arc::new);
        }
        cached.clone()
    }
}

/// The virtual and the physical address of the kernel image's start.
fn find_image_start(ram: &dyn Ram, state: &VcpuState) -> Option<(u64, u64)> {
    let mut starts = (KERNEL_MAP..KERNEL_MAP + (1 << 30)).step_by(ALIGNMENT as usize);
    starts.find_map(|start| Some((start, AddressSpace { ram, state }.translate(start)?)))
}

impl Memory for Linux {
    fn ram(&self) -> &dyn Ram {
        &*self.ram
    }

    fn translate(&self, address: u64) -> Option<u64> {
        if self.image.contains(&address) {
            return Some(self.physical + (address - self.image.start));
        }
        AddressSpace { ram: &*self.ram, state: &self.state }.translate(address)
    }
}

impl Linux {
    /// Looks for the kernel through the page tables of a vCPU in `state`.
    pub(crate) fn find(ram: &Arc<dyn Ram>, state: &VcpuState) -> Option<Self> {
        // With page-table isolation, the kernel's root is the page before the user's.
        [state.cr3 & !PAGE_SIZE, state.cr3]
            .into_iter()
            .find_map(|cr3| Self::find_in(ram, VcpuState { cr3, ..state.clone() }))
    }

    fn find_in(ram: &Arc<dyn Ram>, mut state: VcpuState) -> Option<Self> {
        let (start, physical) = find_image_start(&**ram, &state)?;
        // The image is physically contiguous, though its freed parts are no longer mapped.
        let mut bytes = Vec::new();
        let symbols = [MAX_IMAGE / 4, MAX_IMAGE].into_iter().find_map(|size| {
            for loaded in (bytes.len()..size).step_by(ALIGNMENT as usize) {
                bytes.resize(loaded + ALIGNMENT as usize, 0);
                if ram.read(physical + loaded as u64, &mut bytes[loaded..]).is_none() {
                    bytes.truncate(loaded);
                    break;
                }
            }
            scan::find(&bytes, start)
        })?;
        drop(bytes);

        let kallsyms = symbols.list_functions(start);
        let last = symbols.last_address()?.clamp(start, start + MAX_IMAGE as u64);
        let symbols = symbols.index();
        let image = start..last.next_multiple_of(ALIGNMENT);
        let root = symbols.address(ROOT_TABLE).filter(|root| image.contains(root));
        // Early in the boot EFER.NXE is still clear, but the final page tables use NX.
        state.efer.set_no_execute(true);
        state.cr3 = root.map_or(state.cr3, |root| physical + (root - start));
        let running =
            ["current_task", "pcpu_hot"].into_iter().find_map(|name| symbols.address(name));
        let current = symbols.address("__per_cpu_offset").zip(running);
        let (ram, kallsyms, offsets) = (ram.clone(), kallsyms.into(), HashMap::default());
        let mut linux = Self {
            ram,
            image,
            physical,
            state,
            vmemmap_base: symbols.address("vmemmap_base"),
            symbols,
            kallsyms,
            offsets,
            struct_page_size: None,
            current,
            orc: None,
            banner: None,
        };
        linux.banner = linux.read_banner();
        linux.load_btf_layout();
        linux.orc = Orc::find(&linux);
        Some(linux)
    }

    /// Whether a vCPU in `state` runs this kernel, and not one that kexec has put elsewhere.
    pub(crate) fn is_running(&self, state: &VcpuState) -> bool {
        find_image_start(&*self.ram, state) == Some((self.image.start, self.physical))
    }

    /// Tells this build from another at the same address: the version string, or else some code.
    fn read_banner(&self) -> Option<Vec<u8>> {
        self.read_string(self.symbol("linux_banner").or_else(|| self.symbol("schedule"))?)
    }

    /// Looks up a symbol's address.
    pub fn symbol(&self, name: &str) -> Option<u64> {
        self.symbols.address(name)
    }

    /// Control registers that select `init_top_pgt`, which outlives every process. `None` if that
    /// symbol is missing.
    pub fn kernel_page_tables(&self) -> Option<&VcpuState> {
        self.symbol(ROOT_TABLE).map(|_| &self.state)
    }

    /// The addresses from a function's symbol up to the next.
    pub fn function(&self, name: &str) -> Option<Range<u64>> {
        let start = self.symbol(name)?;
        Some(start..self.symbols.next_after(start)?)
    }

    /// The bytes of the image between two symbols.
    fn section(&self, start: &str, end: &str) -> Option<Vec<u8>> {
        let (start, end) = (self.symbol(start)?, self.symbol(end)?);
        let mut bytes =
            vec![0; end.checked_sub(start).filter(|&len| len <= MAX_IMAGE as u64)? as usize];
        self.read(start, &mut bytes).map(|()| bytes)
    }

    /// Reads a C string of up to 256 bytes, which may end just before an unmapped page.
    fn read_string(&self, address: u64) -> Option<Vec<u8>> {
        let mut bytes = [0; 256];
        let in_page = bytes.len().min((PAGE_SIZE - address % PAGE_SIZE) as usize);
        self.read(address, &mut bytes).or_else(|| self.read(address, &mut bytes[..in_page]))?;
        Some(c_string(&bytes).into())
    }

    /// The physical address of a CPU's `current_task` pointer.
    pub fn current_task_slot(&self, cpu: u8) -> Option<u64> {
        let (table, task) = self.current.filter(|_| self.struct_page_size.is_some())?;
        self.translate(self.word(table.wrapping_add(8 * u64::from(cpu)))?.wrapping_add(task))
    }

    /// Reads the `task_struct` at this address.
    pub fn task(&self, task: u64) -> Option<Task> {
        let id =
            |member| Some(self.read_member(task, "task_struct", member)? as u32 & i32::MAX as u32);
        let name = self.read_comm(task)?;
        let (pid, tid) = (id("tgid")?, id("pid")?);
        // Every CPU's idle task has the number 0, so perf gives them one name.
        let name = String::from_utf8_lossy(if tid == 0 { b"swapper" } else { c_string(&name) });
        Some(Task { pid, tid, name: name.replace(char::is_control, "_").into() })
    }

    fn read_comm(&self, task: u64) -> Option<[u8; 16]> {
        self.bytes(self.member_address(task, "task_struct", "comm")?)
    }

    /// Whether every thread of a task's process has begun to exit.
    pub fn has_exited(&self, task: u64) -> bool {
        let signal = self.read_member(task, "task_struct", "signal");
        signal
            .and_then(|it| self.read_member(it, "signal_struct", "live"))
            .is_some_and(|it| it as u32 == 0)
    }

    /// The 64-bit vDSO.
    pub fn vdso(&self) -> Option<Vec<u8>> {
        let image = self.symbol("vdso64_image").or_else(|| self.symbol("vdso_image_64"))?;
        let mut bytes =
            vec![0; self.word(image.wrapping_add(8)).filter(|&size| size <= MAX_VDSO)? as usize];
        self.read(self.word(image)?, &mut bytes)?;
        Some(bytes).filter(|it| it.starts_with(&object::elf::ELFMAG))
    }

    /// The structures in the list whose head is a symbol, and which `member` links.
    fn list_entries(
        &self,
        head: &str,
        structure: &'static str,
        member: &'static str,
    ) -> Option<impl Iterator<Item = u64>> {
        let (head, offset) = (self.symbol(head)?, self.member_address(0, structure, member)?);
        let links = std::iter::successors(self.word(head), |&link| self.word(link));
        Some(links.take_while(move |&it| it != head).map(move |link| link.wrapping_sub(offset)))
    }

    /// Lists eBPF programs and trampolines in the format of /proc/kallsyms. `is_new` selects them, by
    /// name and address.
    pub fn bpf_symbols(&self, mut is_new: impl FnMut(&str, u64) -> bool) -> Option<String> {
        let mut listing = String::new();
        for symbol in self.list_entries("bpf_kallsyms", "bpf_ksym", "lnode")?.take(MAX_BPF_SYMBOLS)
        {
            let name = self.read_string(self.member_address(symbol, "bpf_ksym", "name")?)?;
            let (name, address) =
                (sanitize_name(&name), self.read_member(symbol, "bpf_ksym", "start")?);
            if address >= self.image.end && is_new(&name, address) {
                _ = writeln!(listing, "{address:016x} t {name}\t[bpf]");
            }
        }
        Some(listing)
    }

    /// Lists modules' functions in the format of /proc/kallsyms. `is_new` selects the modules, by
    /// name and by the address of their symbol table.
    pub fn module_symbols(&self, mut is_new: impl FnMut(&str, u64) -> bool) -> Option<String> {
        let (mut listing, mut budget) = (String::new(), MAX_MODULE_SYMBOLS);
        for module in self.list_entries("modules", "module", "list")?.take(MAX_MODULES) {
            let name =
                sanitize_name(&self.read_string(self.member_address(module, "module", "name")?)?);
            let table = self.read_member(module, "module", "kallsyms")?;
            let field = |member| self.read_member(table, "mod_kallsyms", member);
            let Some(symbols) = field("symtab").filter(|&symbols| is_new(&name, symbols)) else {
                continue;
            };
            let (count, strings) =
                ((field("num_symtab")? as u32 as usize).min(budget), field("strtab")?);
            budget -= count;
            for index in 0..count as u64 {
                const FUNCTION: u8 = 2;
                let symbol = self.bytes::<24>(symbols.wrapping_add(index * ELF_SYMBOL_SIZE))?;
                let address = read_le::<8>(&symbol, 8)?;
                if symbol[4] & 0xF == FUNCTION && address >= self.image.end {
                    let function = sanitize_name(
                        &self.read_string(strings.wrapping_add(read_le::<4>(&symbol, 0)?))?,
                    );
                    _ = writeln!(listing, "{address:016x} t {function}\t[{name}]");
                }
            }
        }
        Some(listing)
    }
}
