//! One vCPU's translations, by physical page.
//!
//! Code is only ever appended. Dropping a page's blocks makes them unreachable, since a block jumps
//! directly only within its page. When code space or tables run out, a random part is evicted: evicting
//! the oldest would make a loop over slightly too much code translate all of it on every round. A part
//! whose code has nearly all been dropped is used again first, so a JIT's rewrites do not fill the cache.

use std::collections::HashMap;

use iced_x86::Instruction;
use x86::PAGE_SIZE;

use crate::host::frame::{BLOCK_TABLES, BlockTable};
use crate::host::{Arena, CODE_CAPACITY};
use crate::tlb::Privilege;
use crate::translate::site::{Site, Sites};
use crate::translate::{Setting, Translator, Variant, stub_key};

/// More than the code of any block.
const BLOCK_RESERVE: u32 = 32 << 10;

/// Stubs are small, so without this their index could outgrow the code.
const MAX_STUBS: usize = 1 << 16;

/// The parts in which code space and tables are evicted.
const PARTS: usize = u16::BITS as usize;
const SEGMENT_SIZE: u32 = (CODE_CAPACITY / PARTS) as u32;

/// A segment is used again if that drops no more blocks than this. It holds some fifty thousand.
const FEW_BLOCKS: usize = 2048;

const CODE_ALIGNMENT: u32 = 16;

/// The index of a [`BlockTable`] in the frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TableId(pub usize);

struct Page {
    physical: u64,
    privilege: Privilege,
    /// A bit for each segment that holds some of its code.
    segments: u16,
    /// The entries of its table that are filled.
    entries: Vec<u16>,
    /// The offsets of the instructions that must be stepped.
    stepped: Vec<u16>,
    /// A bit for each line from which an instruction has been announced and stepped.
    announced_lines: u64,
}

pub struct CodeCache {
    pub translator: Translator,
    /// One for each segment in use.
    segments: Vec<Sites>,
    /// User code is entered with the vector registers loaded, and so never asks for them.
    pub preloads_user_vectors: bool,
    /// While this is above 0, blocks log the target of every taken branch.
    pub targets_patience: u32,
    /// Whether the bus wants to hear of code, and the linear pages that it has yet to hear of.
    pub announces: bool,
    pub unannounced: Vec<u64>,
    /// One for each table in use.
    pages: Vec<Page>,
    /// The evicted ones among them.
    free_tables: Vec<usize>,
    /// By physical page and privilege: one more than the index of the table, or 0.
    tables: Vec<[u16; 2]>,
    stubs: HashMap<Instruction, u32>,
    code_end: u32,
    generation: u32,
    victims: fastrand::Rng,
}

impl CodeCache {
    pub fn new(arena: &mut Arena, physical_pages: usize) -> Self {
        let mut cache = Self {
            translator: Translator::new(),
            segments: Vec::new(),
            preloads_user_vectors: true,
            targets_patience: 0,
            announces: false,
            unannounced: Vec::new(),
            pages: Vec::new(),
            free_tables: Vec::new(),
            tables: vec![[0; 2]; physical_pages],
            stubs: HashMap::new(),
            code_end: 0,
            generation: 0,
            victims: fastrand::Rng::with_seed(0),
        };
        cache.drop_everything(arena);
        cache
    }

    /// The table of a page of RAM. Making one may evict others.
    pub fn table(&mut self, arena: &mut Arena, physical: u64, privilege: Privilege) -> TableId {
        let number = (physical / PAGE_SIZE) as usize;
        if let Some(index) = self.tables[number][privilege as usize].checked_sub(1) {
            return TableId(index.into());
        }
        if self.pages.len() == BLOCK_TABLES && self.free_tables.is_empty() {
            self.evict_tables(arena);
        }
        let (segments, entries, stepped, announced_lines) = Default::default();
        let page = Page { physical, privilege, segments, entries, stepped, announced_lines };
        let index = self.free_tables.pop().unwrap_or(self.pages.len());
        match self.pages.get_mut(index) {
            Some(evicted) => *evicted = page,
            None => self.pages.push(page),
        }
        self.tables[number][privilege as usize] = index as u16 + 1;
        self.drop_table(arena, TableId(index));
        TableId(index)
    }

    #[cold]
    fn evict_tables(&mut self, arena: &mut Arena) {
        let first = self.victims.usize(..PARTS) * (BLOCK_TABLES / PARTS);
        for index in first..first + BLOCK_TABLES / PARTS {
            self.drop_table(arena, TableId(index));
            let Page { physical, privilege, .. } = self.pages[index];
            self.tables[(physical / PAGE_SIZE) as usize][privilege as usize] = 0;
            self.free_tables.push(index);
        }
        arena.tlbs.iter_mut().for_each(|tlb| tlb.flush_all());
    }

    /// Those of the segment with this code offset.
    #[inline]
    pub fn sites(&self, offset: u32) -> &Sites {
        &self.segments[(offset / SEGMENT_SIZE) as usize]
    }

    #[inline]
    pub fn site(&self, number: u32) -> Site {
        self.sites(number).exits[(number % SEGMENT_SIZE) as usize]
    }

    /// The table that a TLB found at a host address.
    #[inline]
    pub fn table_at(arena: &Arena, address: u64) -> TableId {
        TableId((address - arena.tables.as_ptr() as u64) as usize / size_of::<BlockTable>())
    }

    pub fn physical(&self, table: TableId) -> u64 {
        self.pages[table.0].physical
    }

    pub fn note_code(&mut self, address: u64) {
        let page = address & !(PAGE_SIZE - 1);
        if self.announces && !self.unannounced.contains(&page) {
            self.unannounced.push(page);
        }
    }

    /// Says whether the bus has yet to hear that code in any of these `lines` of a page is stepped.
    pub fn add_stepped_lines(&mut self, table: TableId, lines: u64) -> bool {
        let known = &mut self.pages[table.0].announced_lines;
        std::mem::replace(known, *known | lines) & lines != lines
    }

    pub fn logs_targets(&self) -> bool {
        self.targets_patience != 0
    }

    /// Has the instruction at `offset` in a page stepped, for as long as the page has its table.
    pub fn step_at(&mut self, arena: &mut Arena, table: TableId, offset: u16) {
        let stepped = &mut self.pages[table.0].stepped;
        if let Err(index) = stepped.binary_search(&offset) {
            stepped.insert(index, offset);
            self.drop_table(arena, table);
        }
    }

    /// Decodes a block of the page from the start of `bytes`, as [`Translator::decode`] does.
    pub fn decode(&mut self, table: TableId, bytes: &[u8], setting: &Setting) -> usize {
        self.translator.decode(bytes, setting, &self.pages[table.0].stepped)
    }

    /// Makes space for another block, and says whether all others still stand.
    pub fn reserve(&mut self, arena: &mut Arena) -> bool {
        if self.code_end % SEGMENT_SIZE + BLOCK_RESERVE <= SEGMENT_SIZE {
            return true;
        }
        let is_full = self.segments.len() == PARTS;
        let victim =
            self.emptied_segment().or_else(|| is_full.then(|| self.victims.usize(..PARTS)));
        if let Some(segment) = victim {
            for index in 0..self.pages.len() {
                if self.pages[index].segments >> segment & 1 != 0 {
                    self.drop_table(arena, TableId(index));
                }
            }
            self.stubs.clear();
        }
        self.open_segment(arena, victim.unwrap_or(self.segments.len()));
        victim.is_none()
    }

    fn emptied_segment(&self) -> Option<usize> {
        let blocks = |segment: usize| {
            let pages = self.pages.iter().filter(|page| page.segments >> segment & 1 != 0);
            pages.map(|page| page.entries.len()).sum::<usize>()
        };
        (0..self.segments.len()).find(|&segment| blocks(segment) <= FEW_BLOCKS)
    }

    #[cfg(test)]
    pub fn bytes_in_use(&self) -> usize {
        self.segments.len() * SEGMENT_SIZE as usize
    }

    fn open_segment(&mut self, arena: &mut Arena, segment: usize) {
        self.code_end = segment as u32 * SEGMENT_SIZE;
        let sites = Sites { base: self.code_end, ..Sites::default() };
        match self.segments.get_mut(segment) {
            Some(evicted) => *evicted = sites,
            None => self.segments.push(sites),
        }
        if segment == 0 {
            self.translator.untranslated();
            self.commit(arena);
        }
    }

    /// Generates the block that the translator decoded last, and returns its entry.
    pub fn install(&mut self, arena: &mut Arena, table: TableId, setting: &Setting) -> u32 {
        let (blocks, segment) = (&arena.tables[table.0], self.code_end / SEGMENT_SIZE);
        let sites = &mut self.segments[segment as usize];
        let entry = self.translator.block(self.code_end, setting, blocks, sites);
        self.pages[table.0].segments |= 1 << segment;
        self.commit(arena);
        if setting.variant != Variant::Careful {
            arena.tables[table.0].blocks[usize::from(setting.start.offset)] = entry;
            self.pages[table.0].entries.push(setting.start.offset);
        }
        entry
    }

    /// The entry of the stub that runs `instruction`. Making one may drop any blocks.
    pub fn stub(&mut self, arena: &mut Arena, instruction: &Instruction) -> u32 {
        let key = stub_key(instruction);
        if let Some(&entry) = self.stubs.get(&key) {
            return entry;
        }
        if self.stubs.len() == MAX_STUBS {
            self.drop_everything(arena);
        }
        self.reserve(arena);
        let entry = self.code_end;
        self.translator.stub(entry, &key);
        self.commit(arena);
        self.stubs.insert(key, entry);
        entry
    }

    pub fn drop_page(&mut self, arena: &mut Arena, physical: u64) {
        for table in self.tables[(physical / PAGE_SIZE) as usize] {
            if let Some(index) = table.checked_sub(1) {
                self.drop_table(arena, TableId(index.into()));
            }
        }
    }

    pub fn drop_table(&mut self, arena: &mut Arena, id: TableId) {
        let table = &mut arena.tables[id.0];
        for entry in self.pages[id.0].entries.drain(..) {
            table.blocks[usize::from(entry)] = 0;
        }
        (self.pages[id.0].segments, self.pages[id.0].announced_lines) = (0, 0);
        self.generation = self.generation.wrapping_add(1);
        table.generation = self.generation;
    }

    /// Flushes the TLBs too, which point at the tables.
    pub fn drop_everything(&mut self, arena: &mut Arena) {
        for index in 0..self.pages.len() {
            self.drop_table(arena, TableId(index));
            self.tables[(self.pages[index].physical / PAGE_SIZE) as usize] = [0; 2];
        }
        arena.tlbs.iter_mut().for_each(|tlb| tlb.flush_all());
        self.pages.clear();
        self.stubs.clear();
        self.free_tables.clear();
        self.segments.clear();
        self.open_segment(arena, 0);
    }

    fn commit(&mut self, arena: &mut Arena) {
        let code = self.translator.code();
        arena.write_code(self.code_end, code);
        self.code_end = (self.code_end + code.len() as u32).next_multiple_of(CODE_ALIGNMENT);
    }
}
