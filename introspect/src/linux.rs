//! A running Linux: its symbols, and with BTF also its tasks and its modules.

use std::collections::HashMap;
use std::fmt::Write;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use x86::{PAGE_SIZE, VcpuState};

use crate::btf::Btf;
use crate::bytes::{c_string, number, plain_name};
use crate::orc::Orc;
use crate::symbol_table::SymbolTable;
use crate::{KERNEL_MAP, Memory, Ram, Space, kallsyms};

/// The image begins on such a boundary, within the first GiB of the kernel's map.
const ALIGNMENT: u64 = 2 << 20;
const MAX_IMAGE: usize = 128 << 20;

const ROOT_TABLE: &str = "init_top_pgt";

const MAX_MODULES: usize = 1024;
const MAX_MODULE_SYMBOLS: usize = 1 << 18;
const MAX_VDSO: u64 = 64 << 10;
const ELF_SYMBOL_SIZE: u64 = 24;

/// The members that are read. Names with a `|` between them are those of one in different kernels.
const MEMBERS: &[(&str, &[&str])] = &[
    ("task_struct", &["pid", "tgid", "comm", "mm", "fs", "signal"]),
    ("signal_struct", &["live"]),
    ("page", &["compound_head|compound_info"]),
    ("folio", &["mapping", "index"]),
    ("address_space", &["host", "i_pages", "i_mmap", "i_mmap_writable"]),
    ("xarray", &["xa_head"]),
    ("xa_node", &["shift", "slots"]),
    ("inode", &["i_dentry", "i_ino", "i_size", "i_sb"]),
    ("inode", &["i_mtime_sec|i_mtime|__i_mtime"]),
    ("super_block", &["s_magic"]),
    ("dentry", &["d_alias", "d_parent", "d_name"]),
    ("qstr", &["name"]),
    ("rb_node", &["rb_left", "rb_right"]),
    ("vm_area_struct", &["shared", "vm_mm", "vm_file", "vm_start", "vm_pgoff"]),
    ("anon_vma", &["rb_root"]),
    ("anon_vma_chain", &["rb", "vma"]),
    ("file", &["f_path", "f_mapping"]),
    ("fs_struct", &["root"]),
    ("path", &["mnt", "dentry"]),
    ("vfsmount", &["mnt_root"]),
    ("mount", &["mnt", "mnt_parent", "mnt_mountpoint"]),
];

/// Those that a kernel may rightly lack.
const OPTIONAL_MEMBERS: &[(&str, &[&str])] = &[
    ("inode", &["i_mtime_nsec"]),
    ("backing_file", &["user_path"]),
    ("module", &["list", "name", "kallsyms"]),
    ("mod_kallsyms", &["symtab", "num_symtab", "strtab"]),
];

fn members(list: &'static [(&str, &[&str])]) -> impl Iterator<Item = (&'static str, &'static str)> {
    list.iter().flat_map(|&(structure, members)| members.iter().map(move |&it| (structure, it)))
}

/// That by which the code knows a member.
fn first_name(names: &str) -> &str {
    names.split_once('|').map_or(names, |it| it.0)
}

/// A thread of the guest.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Task {
    /// That of its process.
    pub pid: u32,
    /// Its own number.
    pub tid: u32,
    /// Its `comm`.
    pub name: Arc<str>,
}

/// A kernel that has been found in guest memory.
pub struct Linux {
    ram: Arc<dyn Ram>,
    /// The linear addresses of the image, and the physical one of its start.
    pub image: Range<u64>,
    physical: u64,
    /// A processor's control registers, with the kernel's own page tables.
    state: VcpuState,
    symbols: SymbolTable,
    /// The functions, as /proc/kallsyms lists them.
    pub kallsyms: Arc<str>,
    offsets: HashMap<(&'static str, &'static str), u64>,
    /// That of `struct page`.
    pub(crate) page_size: Option<u64>,
    /// The table of the per-CPU areas, and the offset of the running task in each.
    current: Option<(u64, u64)>,
    pub(crate) orc: Option<Orc>,
    banner: Option<Vec<u8>>,
}

/// The kernel that was last found in a machine, which spares the next observer the search. Clones share it.
#[derive(Clone, Default)]
pub struct KnownKernel(Arc<Mutex<Option<Arc<Linux>>>>);

impl KnownKernel {
    /// The kernel that a vCPU in `state` runs, if any can be found.
    pub fn find(&self, ram: &Arc<dyn Ram>, state: &VcpuState) -> Option<Arc<Linux>> {
        let mut known = self.0.lock();
        if !known.as_ref().is_some_and(|it| it.is_running(state) && it.banner == it.read_banner()) {
            *known = Linux::find(ram, state).map(Arc::new);
        }
        known.clone()
    }
}

/// Its linear and its physical address.
pub(crate) fn start_of_image(ram: &dyn Ram, state: &VcpuState) -> Option<(u64, u64)> {
    let mut starts = (KERNEL_MAP..KERNEL_MAP + (1 << 30)).step_by(ALIGNMENT as usize);
    starts.find_map(|start| Some((start, Space { ram, state }.translate(start)?)))
}

impl Memory for Linux {
    fn ram(&self) -> &dyn Ram {
        &*self.ram
    }

    fn translate(&self, address: u64) -> Option<u64> {
        if self.image.contains(&address) {
            return Some(self.physical + (address - self.image.start));
        }
        Space { ram: &*self.ram, state: &self.state }.translate(address)
    }
}

impl Linux {
    /// Looks for the kernel through the page tables of a vCPU in `state`.
    pub fn find(ram: &Arc<dyn Ram>, state: &VcpuState) -> Option<Self> {
        // With page-table isolation, the kernel's root is the page before the user's.
        [state.cr3 & !PAGE_SIZE, state.cr3]
            .into_iter()
            .find_map(|cr3| Self::find_in(ram, VcpuState { cr3, ..state.clone() }))
    }

    fn find_in(ram: &Arc<dyn Ram>, mut state: VcpuState) -> Option<Self> {
        let (start, physical) = start_of_image(&**ram, &state)?;
        // The image is one piece of RAM, though freed parts of it are no longer mapped.
        let mut bytes = Vec::new();
        let symbols = [MAX_IMAGE / 4, MAX_IMAGE].into_iter().find_map(|size| {
            for known in (bytes.len()..size).step_by(ALIGNMENT as usize) {
                bytes.resize(known + ALIGNMENT as usize, 0);
                if ram.read(physical + known as u64, &mut bytes[known..]).is_none() {
                    bytes.truncate(known);
                    break;
                }
            }
            kallsyms::find(&bytes, start)
        })?;
        drop(bytes);

        let kallsyms = symbols.list_functions(start);
        let last = symbols.last_address()?.clamp(start, start + MAX_IMAGE as u64);
        let symbols = symbols.index();
        let image = start..last.next_multiple_of(ALIGNMENT);
        let root = symbols.address(ROOT_TABLE).filter(|root| image.contains(root));
        // Early in the boot, the kernel has yet to enable the bit that its tables will use.
        state.efer.set_no_execute(true);
        state.cr3 = root.map_or(state.cr3, |root| physical + (root - start));
        let running =
            ["current_task", "pcpu_hot"].into_iter().find_map(|name| symbols.address(name));
        let current = symbols.address("__per_cpu_offset").zip(running);
        let (ram, kallsyms, offsets) = (ram.clone(), kallsyms.into(), HashMap::new());
        let mut linux = Self {
            ram,
            image,
            physical,
            state,
            symbols,
            kallsyms,
            offsets,
            page_size: None,
            current,
            orc: None,
            banner: None,
        };
        linux.banner = linux.read_banner();
        linux.learn_layout();
        linux.orc = Orc::find(&linux);
        Some(linux)
    }

    /// Whether a vCPU in `state` runs this kernel, and not one that kexec has put elsewhere.
    pub fn is_running(&self, state: &VcpuState) -> bool {
        start_of_image(&*self.ram, state) == Some((self.image.start, self.physical))
    }

    /// What tells this build from another at the same place: its version, or else some of its code.
    fn read_banner(&self) -> Option<Vec<u8>> {
        self.text(self.symbol("linux_banner").or_else(|| self.symbol("schedule"))?)
    }

    fn learn_layout(&mut self) -> Option<()> {
        let bytes = self.section("__start_BTF", "__stop_BTF")?;
        let btf = Btf::parse(&bytes)?;
        for (structure, names) in members(MEMBERS).chain(members(OPTIONAL_MEMBERS)) {
            let offset = names.split('|').find_map(|name| btf.offset(structure, name));
            self.offsets.extend(offset.map(|it| ((structure, first_name(names)), it)));
        }
        self.page_size = btf.size("page");
        Some(())
    }

    /// As `structure.member`.
    pub(crate) fn missing_members(&self) -> Vec<String> {
        let all = members(MEMBERS).map(|(structure, names)| (structure, first_name(names)));
        all.filter(|it| !self.offsets.contains_key(it))
            .map(|it| format!("{}.{}", it.0, it.1))
            .collect()
    }

    /// The address that has this name.
    pub fn symbol(&self, name: &str) -> Option<u64> {
        self.symbols.address(name)
    }

    /// Control registers with page tables that outlive every process, if its symbols name those.
    pub fn lasting_state(&self) -> Option<&VcpuState> {
        self.symbol(ROOT_TABLE).map(|_| &self.state)
    }

    /// The addresses from a function's symbol up to the next.
    pub fn function(&self, name: &str) -> Option<Range<u64>> {
        let start = self.symbol(name)?;
        Some(start..self.symbols.next_after(start)?)
    }

    /// The bytes of the image between two symbols.
    pub fn section(&self, start: &str, end: &str) -> Option<Vec<u8>> {
        let (start, end) = (self.symbol(start)?, self.symbol(end)?);
        let mut bytes =
            vec![0; end.checked_sub(start).filter(|&len| len <= MAX_IMAGE as u64)? as usize];
        self.read(start, &mut bytes).map(|()| bytes)
    }

    pub(crate) fn member(
        &self,
        object: u64,
        structure: &'static str,
        member: &'static str,
    ) -> Option<u64> {
        Some(object.wrapping_add(*self.offsets.get(&(structure, member))?))
    }

    pub(crate) fn pointer(
        &self,
        object: u64,
        structure: &'static str,
        member: &'static str,
    ) -> Option<u64> {
        self.word(self.member(object, structure, member)?)
    }

    /// Up to 256 bytes of text, which may end just before a page that is not mapped.
    pub(crate) fn text(&self, address: u64) -> Option<Vec<u8>> {
        let mut bytes = [0; 256];
        let in_page = bytes.len().min((PAGE_SIZE - address % PAGE_SIZE) as usize);
        self.read(address, &mut bytes).or_else(|| self.read(address, &mut bytes[..in_page]))?;
        Some(c_string(&bytes).into())
    }

    /// The physical address at which a CPU keeps the address of its running task.
    pub fn current_task_slot(&self, cpu: u8) -> Option<u64> {
        let (table, task) = self.current.filter(|_| self.page_size.is_some())?;
        self.translate(self.word(table.wrapping_add(8 * u64::from(cpu)))?.wrapping_add(task))
    }

    /// Reads the `task_struct` at this address.
    pub fn task(&self, task: u64) -> Option<Task> {
        let id = |member| Some(self.pointer(task, "task_struct", member)? as u32 & i32::MAX as u32);
        let name = self.task_name(task)?;
        let (pid, tid) = (id("tgid")?, id("pid")?);
        // Every CPU's idle task has the number 0, so perf gives them one name.
        let name = String::from_utf8_lossy(if tid == 0 { b"swapper" } else { c_string(&name) });
        Some(Task { pid, tid, name: name.replace(char::is_control, "_").into() })
    }

    pub(crate) fn task_name(&self, task: u64) -> Option<[u8; 16]> {
        self.bytes(self.member(task, "task_struct", "comm")?)
    }

    /// Whether every thread of a task's process has begun to exit.
    pub fn has_exited(&self, task: u64) -> bool {
        let signal = self.pointer(task, "task_struct", "signal");
        signal
            .and_then(|it| self.pointer(it, "signal_struct", "live"))
            .is_some_and(|it| it as u32 == 0)
    }

    /// The shared library that the kernel maps into every 64-bit process.
    pub fn vdso(&self) -> Option<Vec<u8>> {
        let image = self.symbol("vdso64_image").or_else(|| self.symbol("vdso_image_64"))?;
        let mut bytes =
            vec![0; self.word(image.wrapping_add(8)).filter(|&size| size <= MAX_VDSO)? as usize];
        self.read(self.word(image)?, &mut bytes)?;
        Some(bytes).filter(|it| it.starts_with(&object::elf::ELFMAG))
    }

    /// The symbols, as /proc/kallsyms lists them, of each module that `is_new` by its name and the
    /// address of its symbols.
    pub fn module_symbols(&self, mut is_new: impl FnMut(&str, u64) -> bool) -> Option<String> {
        let (list, link_offset) = (self.symbol("modules")?, self.member(0, "module", "list")?);
        let links = std::iter::successors(self.word(list), |&link| self.word(link))
            .take_while(|&it| it != list);
        let (mut listing, mut budget) = (String::new(), MAX_MODULE_SYMBOLS);
        for module in links.take(MAX_MODULES).map(|link| link.wrapping_sub(link_offset)) {
            let name = plain_name(&self.text(self.member(module, "module", "name")?)?);
            let table = self.pointer(module, "module", "kallsyms")?;
            let field = |member| self.pointer(table, "mod_kallsyms", member);
            let Some(symbols) = field("symtab").filter(|&symbols| is_new(&name, symbols)) else {
                continue;
            };
            let (count, strings) =
                ((field("num_symtab")? as u32 as usize).min(budget), field("strtab")?);
            budget -= count;
            for index in 0..count as u64 {
                const FUNCTION: u8 = 2;
                let symbol = self.bytes::<24>(symbols.wrapping_add(index * ELF_SYMBOL_SIZE))?;
                let address = number::<8>(&symbol, 8)?;
                if symbol[4] & 0xF == FUNCTION && address >= self.image.end {
                    let function =
                        plain_name(&self.text(strings.wrapping_add(number::<4>(&symbol, 0)?))?);
                    _ = writeln!(listing, "{address:016x} t {function}\t[{name}]");
                }
            }
        }
        Some(listing)
    }
}
