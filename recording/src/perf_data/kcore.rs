//! The kernel's code and symbols, in the files that `perf record --kcore` would leave.
//!
//! The core file is sparse, and has each page as it first ran. Later versions are changes to that.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use object::elf;
use x86::PAGE_SIZE;

use super::record::Fields;
use super::{KALLSYMS, KCORE, MODULES};
use crate::note::{PAGE, Page};

/// Modules lie upwards of a random place not far above such a boundary.
const MODULES_ALIGNMENT: u64 = 16 << 20;
const MAX_MODULES_SIZE: u64 = 256 << 20;

pub struct Kcore {
    core: File,
    kallsyms: File,
    pub image: Range<u64>,
    modules: Range<u64>,
    pages: HashMap<u64, Arc<Page>>,
}

impl Kcore {
    pub fn create(directory: &Path, image: Range<u64>, kallsyms: &str) -> io::Result<Self> {
        let core = directory.join(KCORE);
        core.parent().map_or(Ok(()), fs::create_dir)?;
        fs::write(directory.join(MODULES), "")?;
        let (core, listing) = (File::create(core)?, File::create(directory.join(KALLSYMS))?);
        let mut new = Self { core, kallsyms: listing, image, modules: 0..0, pages: HashMap::new() };
        // perf finds the kernel's start by this name, and takes the first that has it.
        new.add_symbols(&format!("{:016x} T _text\n{kallsyms}", new.image.start))?;
        new.write_header().map(|()| new)
    }

    pub fn add_symbols(&mut self, listing: &str) -> io::Result<()> {
        self.kallsyms.write_all(listing.as_bytes())
    }

    /// Saves a page. If it had an earlier version, gives the part that has changed instead.
    pub fn add_page(&mut self, address: u64, page: &Arc<Page>) -> io::Result<Option<Range<usize>>> {
        let Some(offset) = self.make_room(address)? else { return Ok(None) };
        let Some(old) = self.pages.insert(address, page.clone()) else {
            return self.core.write_all_at(&page.bytes[..PAGE], offset).map(|()| None);
        };
        let differs = |&at: &usize| old.bytes[at] != page.bytes[at];
        Ok((0..PAGE)
            .find(differs)
            .zip((0..PAGE).rfind(differs))
            .map(|(first, last)| first..last + 1))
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
