//! The kernel's code and symbols, in the files that `perf record --kcore` would leave.
//!
//! The core file is sparse, and has each page as it first ran. Later versions are changes to that.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use introspect::listing;
use object::elf;
use x86::PAGE_SIZE;

use super::record::Fields;
use crate::destination::Directory;
use crate::format::{KALLSYMS, KCORE, MODULES};

/// Modules lie upwards of a random place not far above such a boundary.
const MODULES_ALIGNMENT: u64 = 16 << 20;
const MAX_MODULES_SIZE: u64 = 256 << 20;

pub struct Kcore {
    core: File,
    kallsyms: File,
    pub image: Range<u64>,
    modules: Range<u64>,
    pages: HashSet<u64>,
    /// The symbols that are listed once their pages run, by address.
    unlisted: Vec<(u64, String)>,
}

impl Kcore {
    pub fn create(directory: &Directory, image: Range<u64>) -> io::Result<Self> {
        directory.open(MODULES)?;
        let (core, kallsyms) = (directory.open(KCORE)?, directory.open(KALLSYMS)?);
        let (pages, unlisted) = Default::default();
        let mut new = Self { core, kallsyms, image, modules: 0..0, pages, unlisted };
        // perf finds the kernel's start by this name, and takes the first that has it.
        new.add_symbols(&format!("{:016x} T _text\n", new.image.start))?;
        new.write_header().map(|()| new)
    }

    pub fn add_symbols(&mut self, listing: &str) -> io::Result<()> {
        self.kallsyms.write_all(listing.as_bytes())
    }

    /// Takes symbols to add with their pages.
    pub fn defer_symbols(&mut self, symbols: &str) {
        let with_address = |line| Some((listing::parse(line).next()?.address, line.into()));
        self.unlisted.extend(symbols.split_inclusive('\n').filter_map(with_address));
        self.unlisted.sort_by_key(|it| it.0);
    }

    pub fn has_page(&self, address: u64) -> bool {
        self.pages.contains(&address)
    }

    /// Saves the first version of a page.
    pub fn add_page(&mut self, address: u64, bytes: &[u8]) -> io::Result<()> {
        let Some(offset) = self.make_room(address)? else { return Ok(()) };
        self.pages.insert(address);
        self.core.write_all_at(bytes, offset)?;
        // The function in which the page starts may have several names.
        let before = |end| self.unlisted.partition_point(|it| it.0 < end);
        let first = self.unlisted[..before(address + 1)].last().map_or(0, |it| before(it.0));
        let symbols = first..before(address.saturating_add(PAGE_SIZE));
        let listing: String =
            self.unlisted[symbols].iter_mut().map(|it| std::mem::take(&mut it.1)).collect();
        self.add_symbols(&listing)
    }

    /// The page's offset in the file, if it lies where there can be code.
    fn make_room(&mut self, address: u64) -> io::Result<Option<u64>> {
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
        let mut header = Fields::default()
            .padded(b"\x7FELF\x02\x01\x01")
            .words([0])
            .halves([u32::from(elf::EM_X86_64.0) << 16 | u32::from(elf::ET_CORE.0), 1])
            .words([0, HEADER_SIZE.into(), 0])
            .halves([0, SEGMENT_SIZE << 16 | HEADER_SIZE, segments.len() as u32, 0]);
        let mut offset = PAGE_SIZE;
        for Range { start, end } in segments {
            header = header.halves([elf::PT_LOAD.0, (elf::PF_R | elf::PF_X).0]);
            header = header.words([offset, *start, 0, end - start, end - start, PAGE_SIZE]);
            offset += end - start;
        }
        self.core.set_len(offset)?;
        self.core.write_all_at(&header.0, 0)
    }
}
