//! Resolves addresses in a running guest's kernel to function names.

use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use object::{Object, ObjectSymbol, ReadCache, SymbolKind};
use x86::VcpuState;

use crate::bytes::sanitize_name;
use crate::{Linux, Ram, SymbolError, kallsyms};

/// A search takes a tenth of a second, and a guest could force any number of them.
const MAX_KERNEL_SEARCHES: u8 = 16;

/// The size assumed for the last function.
const LAST_FUNCTION_SIZE: u64 = 4096;

/// Symbolizes with the running kernel's kallsyms, or else with the ELF file that was booted.
pub struct Symbolizer {
    ram: Arc<dyn Ram>,
    file: Option<File>,
    linux: Option<Linux>,
    /// Sorted by address.
    functions: Vec<(u64, String)>,
    searches: u8,
}

impl Symbolizer {
    /// The file is opened now, and nothing is read until it is needed.
    pub fn new(ram: Arc<dyn Ram>, file: &Path) -> Self {
        Self { ram, file: File::open(file).ok(), linux: None, functions: Vec::new(), searches: 0 }
    }

    /// The addresses of a function, in the kernel that a vCPU in `state` runs.
    pub fn function(&mut self, name: &str, state: &VcpuState) -> Result<Range<u64>, SymbolError> {
        self.refresh(state);
        let found = self.functions.iter().find(|it| it.1 == name);
        let start = found.ok_or_else(|| SymbolError::new(name, !self.functions.is_empty()))?.0;
        let next = self.functions.iter().map(|it| it.0).find(|&it| it > start);
        Ok(start..next.unwrap_or(start.saturating_add(LAST_FUNCTION_SIZE)))
    }

    /// Formats up to `depth` frames of a vCPU's call chain, as `f+0x4 < g+0x1c`.
    pub fn describe(&mut self, state: &VcpuState, depth: usize) -> String {
        let chain = self.call_chain(state);
        chain.iter().take(depth).map(|&ip| self.name(ip)).collect::<Vec<_>>().join(" < ")
    }

    /// The vCPU's RIP, followed by the return addresses on its stack.
    pub fn call_chain(&mut self, state: &VcpuState) -> Vec<u64> {
        self.refresh(state);
        let mut chain = self.linux.as_ref().map(|it| it.call_chain(state)).unwrap_or_default();
        if chain.is_empty() {
            chain.push(state.rip);
        }
        chain
    }

    fn name(&self, ip: u64) -> String {
        let outside_image = self.linux.as_ref().filter(|linux| !linux.image.contains(&ip));
        let module_functions =
            outside_image.map(|it| parse(&it.module_symbols(|_, _| true).unwrap_or_default()));
        let functions = module_functions.as_ref().unwrap_or(&self.functions);
        match functions[..functions.partition_point(|it| it.0 <= ip)].last() {
            Some((start, name)) if ip - start < 1 << 20 => format!("{name}+{:#x}", ip - start),
            _ => format!("{ip:#x}"),
        }
    }

    fn refresh(&mut self, state: &VcpuState) {
        let is_current = self.linux.as_ref().is_some_and(|linux| linux.is_running(state));
        if is_current || self.searches == MAX_KERNEL_SEARCHES {
            return;
        }
        self.searches += 1;
        self.linux = Linux::find(&self.ram, state);
        self.functions = match &self.linux {
            Some(linux) => parse(&linux.kallsyms),
            None => self.file.as_ref().and_then(read_elf).unwrap_or_default(),
        };
    }
}

fn parse(text: &str) -> Vec<(u64, String)> {
    sorted_by_address(kallsyms::parse(text).map(|it| match it.module {
        Some(module) => (it.address, format!("{} {module}", it.name)),
        None => (it.address, it.name.into()),
    }))
}

fn read_elf(file: &File) -> Option<Vec<(u64, String)>> {
    let file = ReadCache::new(file);
    let elf = object::File::parse(&file).ok()?;
    let functions = elf.symbols().filter(|it| it.kind() == SymbolKind::Text);
    Some(sorted_by_address(
        functions.filter_map(|it| Some((it.address(), sanitize_name(it.name_bytes().ok()?)))),
    ))
}

fn sorted_by_address(functions: impl Iterator<Item = (u64, String)>) -> Vec<(u64, String)> {
    let mut functions: Vec<_> = functions.collect();
    functions.sort_by_key(|it| it.0);
    functions
}
