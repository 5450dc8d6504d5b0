//! The kernel's code and symbols, in the files that `perf record --kcore` would leave.
//!
//! The core file is sparse, and has each page as it first ran. TEXT_POKE records carry later
//! changes.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use introspect::kallsyms;
use object::elf;
use x86::PAGE_SIZE;

use super::builder::ByteBuilder;
use crate::destination::OpenRecording;
use crate::format::{KALLSYMS, KCORE, MODULES};

/// Modules start at a random address, not far above a boundary of this alignment.
const MODULES_ALIGNMENT: u64 = 16 << 20;
const MAX_MODULES_SIZE: u64 = 256 << 20;

pub struct Kcore {
    core: File,
    kallsyms: File,
    pub image: Range<u64>,
    modules: Range<u64>,
    pages: HashSet<u64>,
    /// Symbols that are written only once their page runs, sorted by address.
    deferred_symbols: Vec<(u64, String)>,
}

impl Kcore {
    pub fn create(directory: &OpenRecording, image: Range<u64>) -> io::Result<Self> {
        directory.open(MODULES)?;
        let (core, kallsyms) = (directory.open(KCORE)?, directory.open(KALLSYMS)?);
        let (pages, deferred_symbols) = Default::default();
        let mut new = Self { core, kallsyms, image, modules: 0..0, pages, deferred_symbols };
        // perf finds the kernel's start by this name, and takes the first that has it.
        new.add_symbols(&format!("{:016x} T _text\n", new.image.start))?;
        new.write_header().map(|()| new)
    }

    pub fn add_symbols(&mut self, listing: &str) -> io::Result<()> {
        self.kallsyms.write_all(listing.as_bytes())
    }

    /// Holds symbols back until their pages are added.
    pub fn defer_symbols(&mut self, symbols: &str) {
        let with_address = |line| Some((kallsyms::parse(line).next()?.address, line.into()));
        self.deferred_symbols.extend(symbols.split_inclusive('\n').filter_map(with_address));
        self.deferred_symbols.sort_by_key(|it| it.0);
    }

    pub fn has_page(&self, address: u64) -> bool {
        self.pages.contains(&address)
    }

    /// Saves the first version of a page.
    pub fn add_page(&mut self, address: u64, bytes: &[u8]) -> io::Result<()> {
        let Some(offset) = self.allocate(address)? else { return Ok(()) };
        self.pages.insert(address);
        self.core.write_all_at(bytes, offset)?;
        // The function in which the page starts may have several names.
        let before = |end| self.deferred_symbols.partition_point(|it| it.0 < end);
        let first =
            self.deferred_symbols[..before(address + 1)].last().map_or(0, |it| before(it.0));
        let symbols = first..before(address.saturating_add(PAGE_SIZE));
        let listing: String =
            self.deferred_symbols[symbols].iter_mut().map(|it| std::mem::take(&mut it.1)).collect();
        self.add_symbols(&listing)
    }

    /// Returns a page's offset in the file, and grows the modules' segment if need be. `None`
    /// outside the image and the module area.
    fn allocate(&mut self, address: u64) -> io::Result<Option<u64>> {
        if self.image.contains(&address) {
            return Ok(Some(PAGE_SIZE + address - self.image.start));
        }
        let start = if self.modules.is_empty() {
            address & !(MODULES_ALIGNMENT - 1)
        } else {
            self.modules.start
        };
        let (Some(offset @ ..MAX_MODULES_SIZE), Some(end)) =
            (address.checked_sub(start), address.checked_add(PAGE_SIZE))
        else {
            return Ok(None);
        };
        if start < self.image.end {
            return Ok(None);
        }
        if end > self.modules.end {
            self.modules = start..end;
            self.write_header()?;
        }
        Ok(Some(PAGE_SIZE + (self.image.end - self.image.start) + offset))
    }

    fn write_header(&self) -> io::Result<()> {
        const HEADER_SIZE: u32 = 64;
        const SEGMENT_SIZE: u32 = 56;
        let segments: Vec<_> =
            [&self.image, &self.modules].into_iter().filter(|it| !it.is_empty()).collect();
        let mut header = ByteBuilder::default()
            .padded(b"\x7FELF\x02\x01\x01")
            .u64s([0])
            .u32s([u32::from(elf::EM_X86_64.0) << 16 | u32::from(elf::ET_CORE.0), 1])
            .u64s([0, HEADER_SIZE.into(), 0])
            .u32s([0, SEGMENT_SIZE << 16 | HEADER_SIZE, segments.len() as u32, 0]);
        let mut offset = PAGE_SIZE;
        for Range { start, end } in segments {
            header = header.u32s([elf::PT_LOAD.0, (elf::PF_R | elf::PF_X).0]);
            header = header.u64s([offset, *start, 0, end - start, end - start, PAGE_SIZE]);
            offset += end - start;
        }
        self.core.set_len(offset)?;
        self.core.write_all_at(&header.0, 0)
    }
}
