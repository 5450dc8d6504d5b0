//! Names for the addresses of a running guest's code.

use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use object::{Object, ObjectSymbol, ReadCache, SymbolKind};
use x86::VcpuState;

use crate::SymbolError;
use crate::bytes::plain_name;
use crate::{Linux, Ram, listing};

/// A search takes a tenth of a second, and a guest can make its kernel seem new at will.
const MAX_SEARCHES: u8 = 16;

/// The size taken for a function that no other follows.
const LAST_SIZE: u64 = 4096;

/// The functions of whichever kernel runs: from its memory, or else from the file that was booted.
pub struct Symbols {
    ram: Arc<dyn Ram>,
    file: Option<File>,
    linux: Option<Linux>,
    /// By address.
    functions: Vec<(u64, String)>,
    searches: u8,
}

impl Symbols {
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
        Ok(start..next.unwrap_or(start.saturating_add(LAST_SIZE)))
    }

    /// Where such a vCPU is, and its callers up to `depth` in all, as `f+0x4 < g+0x1c`.
    pub fn describe(&mut self, state: &VcpuState, depth: usize) -> String {
        let chain = self.call_chain(state);
        chain.iter().take(depth).map(|&ip| self.name(ip)).collect::<Vec<_>>().join(" < ")
    }

    /// The address at which such a vCPU is, and those of its callers.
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
        let of_modules =
            outside_image.map(|it| parse(&it.module_symbols(|_, _| true).unwrap_or_default()));
        let functions = of_modules.as_ref().unwrap_or(&self.functions);
        match functions[..functions.partition_point(|it| it.0 <= ip)].last() {
            Some((start, name)) if ip - start < 1 << 20 => format!("{name}+{:#x}", ip - start),
            _ => format!("{ip:#x}"),
        }
    }

    fn refresh(&mut self, state: &VcpuState) {
        let is_current = self.linux.as_ref().is_some_and(|linux| linux.is_running(state));
        if is_current || self.searches == MAX_SEARCHES {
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
    by_address(listing::parse(text).map(|it| match it.module {
        Some(module) => (it.address, format!("{} {module}", it.name)),
        None => (it.address, it.name.into()),
    }))
}

fn read_elf(file: &File) -> Option<Vec<(u64, String)>> {
    let file = ReadCache::new(file);
    let elf = object::File::parse(&file).ok()?;
    let functions = elf.symbols().filter(|it| it.kind() == SymbolKind::Text);
    Some(by_address(
        functions.filter_map(|it| Some((it.address(), plain_name(it.name_bytes().ok()?)))),
    ))
}

fn by_address(functions: impl Iterator<Item = (u64, String)>) -> Vec<(u64, String)> {
    let mut functions: Vec<_> = functions.collect();
    functions.sort_by_key(|it| it.0);
    functions
}
