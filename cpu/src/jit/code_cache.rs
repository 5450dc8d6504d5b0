//! One vCPU's translations, by physical page.
//!
//! Code is only ever appended. Dropping a page's blocks undoes the links to them from other pages,
//! and has their entries jump to the lookup routine.
//!
//! When code space or tables run out, a random part is evicted: evicting the oldest would make a loop
//! over slightly too much code translate all of it on every round. A part whose code has nearly all
//! been dropped is used again first, so a JIT's rewrites do not fill the cache.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;
use iced_x86::Instruction;
use x86::PAGE_SIZE;

use super::allowlist::{memory_operand, native_xfeatures};
use super::arena::{Arena, CODE_CAPACITY};
use super::frame::BLOCK_TABLES;
use super::tlb::Privilege;
use super::translate::site::{ExitReason, Site, Sites};
use super::translate::{
    BlockOptions, Exceptions, Translator, Variant, exit, jump, lookup_routine, stub_key,
};
use crate::fpu::Xfeatures;

/// More than the code of any block.
const BLOCK_RESERVE: u32 = 32 << 10;

/// Stubs are small, so without this their index could outgrow the code.
const MAX_STUBS: usize = 1 << 16;

/// The parts in which code space and tables are evicted.
const PARTS: usize = u16::BITS as usize;
const SEGMENT_SIZE: u32 = (CODE_CAPACITY / PARTS) as u32;

/// A segment is used again if that drops no more blocks than this. It holds some fifty thousand.
const FEW_BLOCKS: usize = 2048;

/// No translated direct branch leads further from any address in its page.
const DIRECT_REACH: i64 = (1 << 31) + PAGE_SIZE as i64;

const CODE_ALIGNMENT: u32 = 16;

/// The index of a [`BlockTable`] in the frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TableId(pub(super) u16);

impl TableId {
    #[inline]
    pub(super) fn index(self) -> usize {
        self.0.into()
    }
}

/// What a table's blocks are translated for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TableKind {
    Kernel,
    User,
    /// User code that accesses memory through the selected [window](super::window).
    Window,
}

impl TableKind {
    pub fn privilege(self) -> Privilege {
        if self == Self::Kernel { Privilege::Kernel } else { Privilege::User }
    }
}

/// The blocks of one kind that start in one physical page.
#[repr(C)]
pub struct BlockTable {
    /// The code offset of the block at each byte, or 0.
    blocks: [u32; PAGE_SIZE as usize],
    /// Changes whenever the blocks are dropped.
    pub generation: u32,
}

impl BlockTable {
    /// The code offset of the block at `offset` in the page, if there is one.
    #[inline]
    pub fn entry(&self, offset: u16) -> Option<u32> {
        Some(self.blocks[usize::from(offset)]).filter(|&entry| entry != 0)
    }
}

/// Code that runs one instruction, on the memory operand that R15 points to.
#[derive(Clone, Copy)]
pub struct Stub {
    pub entry: u32,
    pub xfeatures: Xfeatures,
    pub operand_size: u16,
}

struct Page {
    physical: u64,
    kind: TableKind,
    /// It has been mapped within a direct branch's reach of a non-canonical address.
    is_near_hole: bool,
    /// A bit for each segment that holds some of its code.
    segments: u16,
    /// The entries of its table that are filled.
    entries: Vec<u16>,
    /// For each call whose return address has no block yet: that offset, and the code offset of its jump.
    waiting_calls: Vec<(u16, u32)>,
    /// The sites of the branches that are linked to its entries.
    links: Vec<u32>,
    exceptions: Exceptions,
    /// A bit for each line from which an instruction has been stepped.
    stepped_lines: u64,
    /// As [`flow::MappedCode::version`].
    version: u64,
}

fn new_version() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed)
}

pub struct CodeCache {
    pub translator: Translator,
    /// One for each segment in use.
    segments: Vec<Sites>,
    /// User code is entered with the vector registers loaded, and so never asks for them.
    pub preloads_user_vectors: bool,
    /// Blocks log the target of every taken branch.
    pub logs_targets: bool,
    /// The options of the block that the translator has decoded, and not generated yet.
    decoded: Option<BlockOptions>,
    evictions: u64,
    /// One for each table in use.
    pages: Vec<Page>,
    /// The evicted ones among them.
    free_tables: Vec<usize>,
    /// By physical page and kind: one more than the index of the table, or 0.
    tables: Vec<[u16; 3]>,
    stubs: HashMap<Instruction, Stub>,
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
            logs_targets: false,
            decoded: None,
            evictions: 0,
            pages: Vec::new(),
            free_tables: Vec::new(),
            tables: vec![[0; 3]; physical_pages],
            stubs: HashMap::default(),
            code_end: 0,
            generation: 0,
            victims: fastrand::Rng::with_seed(0),
        };
        cache.drop_everything(arena);
        cache
    }

    /// The table of a page of RAM that is about to enter the TLB at `address`. Making one may evict others.
    pub fn table(
        &mut self,
        arena: &mut Arena,
        physical: u64,
        kind: TableKind,
        address: u64,
    ) -> TableId {
        let known = self.tables[(physical / PAGE_SIZE) as usize][kind as usize].checked_sub(1);
        let table = known.map_or_else(|| self.new_table(arena, physical, kind), TableId);
        let page = &mut self.pages[table.index()];
        let reach = [-1, 1].map(|sign| address.wrapping_add_signed(sign * DIRECT_REACH));
        if !reach.into_iter().all(x86::is_canonical)
            && !std::mem::replace(&mut page.is_near_hole, true)
        {
            self.drop_table(arena, table);
        }
        table
    }

    fn new_table(&mut self, arena: &mut Arena, physical: u64, kind: TableKind) -> TableId {
        if self.pages.len() == BLOCK_TABLES && self.free_tables.is_empty() {
            self.evict_tables(arena);
        }
        let page = Page {
            physical,
            kind,
            is_near_hole: false,
            segments: 0,
            entries: Vec::new(),
            waiting_calls: Vec::new(),
            links: Vec::new(),
            exceptions: Exceptions::default(),
            stepped_lines: 0,
            version: new_version(),
        };
        let index = self.free_tables.pop().unwrap_or(self.pages.len());
        match self.pages.get_mut(index) {
            Some(evicted) => *evicted = page,
            None => self.pages.push(page),
        }
        self.tables[(physical / PAGE_SIZE) as usize][kind as usize] = index as u16 + 1;
        self.drop_table(arena, TableId(index as u16));
        TableId(index as u16)
    }

    #[cold]
    fn evict_tables(&mut self, arena: &mut Arena) {
        let first = self.victims.usize(..PARTS) * (BLOCK_TABLES / PARTS);
        for index in first..first + BLOCK_TABLES / PARTS {
            self.drop_table(arena, TableId(index as u16));
            let Page { physical, kind, .. } = self.pages[index];
            self.tables[(physical / PAGE_SIZE) as usize][kind as usize] = 0;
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

    pub fn physical(&self, table: TableId) -> u64 {
        self.pages[table.index()].physical
    }

    #[inline]
    pub fn kind(&self, table: TableId) -> TableKind {
        self.pages[table.index()].kind
    }

    pub fn version(&self, table: TableId) -> u64 {
        self.pages[table.index()].version
    }

    pub fn renew_version(&mut self, table: TableId) {
        self.pages[table.index()].version = new_version();
    }

    pub fn is_near_hole(&self, table: TableId) -> bool {
        self.pages[table.index()].is_near_hole
    }

    /// Changes whenever code that has been generated may be overwritten.
    #[inline]
    pub fn evictions(&self) -> u64 {
        self.evictions
    }

    pub fn add_stepped_lines(&mut self, table: TableId, lines: u64) -> bool {
        let known = &mut self.pages[table.index()].stepped_lines;
        std::mem::replace(known, *known | lines) & lines != lines
    }

    pub fn step_at(&mut self, arena: &mut Arena, table: TableId, offset: u16) {
        if self.pages[table.index()].exceptions.step_at(offset) {
            self.drop_table(arena, table);
        }
    }

    pub fn count_useless_fault(&mut self, arena: &mut Arena, table: TableId, offset: u16) {
        if self.pages[table.index()].exceptions.count_useless_fault(offset) {
            self.drop_table(arena, table);
        }
    }

    pub fn count_sample(&mut self, arena: &mut Arena, table: TableId) {
        if self.pages[table.index()].exceptions.count_sample() {
            self.drop_table(arena, table);
        }
    }

    /// Decodes a block from the start of `bytes`, as [`Translator::decode`] does.
    pub fn decode(&mut self, bytes: &[u8], options: BlockOptions) -> usize {
        self.decoded = None;
        let used =
            self.translator.decode(bytes, &options, &self.pages[options.table.index()].exceptions);
        self.decoded = (used > 0).then_some(options);
        used
    }

    /// Makes space for another block, and says whether that evicted nothing.
    pub fn reserve(&mut self, arena: &mut Arena) -> bool {
        if self.code_end % SEGMENT_SIZE + BLOCK_RESERVE <= SEGMENT_SIZE {
            return true;
        }
        let is_full = self.segments.len() == PARTS;
        let victim =
            self.emptied_segment().or_else(|| is_full.then(|| self.victims.usize(..PARTS)));
        self.open_segment(arena, victim.unwrap_or(self.segments.len()));
        victim.is_none()
    }

    fn evict_segment(&mut self, arena: &mut Arena, segment: usize) {
        for index in 0..self.pages.len() {
            if self.pages[index].segments >> segment & 1 != 0 {
                self.drop_table(arena, TableId(index as u16));
            }
            let links = &mut self.pages[index].links;
            links.retain(|site| site / SEGMENT_SIZE != segment as u32);
            links.shrink_to_fit();
        }
        self.note_eviction(arena);
    }

    /// Forgets all that may lead into code which is about to be overwritten.
    fn note_eviction(&mut self, arena: &mut Arena) {
        for privilege in [Privilege::Kernel, Privilege::User] {
            let routine = arena.code_address() + u64::from(lookup_routine(privilege));
            let tlb = &mut arena.tlbs[privilege as usize];
            tlb.jump_cache.fill(routine);
            tlb.return_cache.fill(routine);
        }
        self.stubs.clear();
        self.evictions += 1;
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

    /// Has new code go to the start of `segment`, which is evicted if it is in use, or else to a new one.
    pub fn open_segment(&mut self, arena: &mut Arena, segment: usize) {
        let segment = segment.min(self.segments.len());
        self.code_end = segment as u32 * SEGMENT_SIZE;
        let sites = Sites { base: self.code_end, ..Sites::default() };
        if segment < self.segments.len() {
            self.evict_segment(arena, segment);
            self.segments[segment] = sites;
        } else {
            self.segments.push(sites);
        }
        if segment == 0 {
            self.translator.lookup_routines();
            self.commit(arena);
        }
    }

    /// Generates the block that was decoded last, and returns its options and its entry.
    pub fn install(&mut self, arena: &mut Arena) -> (BlockOptions, u32) {
        let options = self.decoded.take().expect("a block has been decoded");
        let (table, offset) = (options.table, options.start.offset);
        let (blocks, segment) = (&arena.tables[table.index()], self.code_end / SEGMENT_SIZE);
        let sites = &mut self.segments[segment as usize];
        let entry = self.translator.block(self.code_end, &options, blocks, sites);
        self.commit(arena);
        let page = &mut self.pages[table.index()];
        page.segments |= 1 << segment;
        page.waiting_calls.append(&mut self.translator.waiting_calls);
        if options.variant != Variant::Unshared {
            page.entries.push(offset);
            arena.tables[table.index()].blocks[usize::from(offset)] = entry;
            for (_, call) in page.waiting_calls.extract_if(.., |call| call.0 == offset) {
                // SAFETY: both blocks are live and of one table, and the entry checks R14.
                unsafe { arena.write_code(call, &jump(call, entry)) };
            }
        }
        (options, entry)
    }

    /// Has what leads to the exit at `site` lead to the code offset `target`.
    ///
    /// # Safety
    ///
    /// Nothing must have been evicted since the site's block ran. `target` must expect only what holds
    /// at the exit, and be in a block of the same table or of one whose `links` have the site.
    pub unsafe fn redirect(&mut self, arena: &mut Arena, site: &Site, target: u32) {
        // SAFETY: the caller's promise. An exit is longer than a jump, and a branch ends with its distance.
        unsafe {
            match (site.reason, site.resume) {
                (ExitReason::Link | ExitReason::LinkEntry, end @ 1..) => {
                    arena.write_code(end - 4, &target.wrapping_sub(end).to_le_bytes())
                }
                _ => arena.write_code(site.exit, &jump(site.exit, target)),
            }
        }
    }

    /// Links the [`ExitReason::LinkEntry`] at `site` to the block at `offset` in `table`, if there is one.
    ///
    /// # Safety
    ///
    /// Nothing must have been evicted since the site's block ran.
    pub unsafe fn link_entry(&mut self, arena: &mut Arena, site: u32, table: TableId, offset: u16) {
        if let Some(entry) = arena.tables[table.index()].entry(offset) {
            self.pages[table.index()].links.push(site);
            // SAFETY: the caller's promise. An entry checks R14 and the log's position.
            unsafe { self.redirect(arena, &self.site(site), entry) };
        }
    }

    /// The stub that runs `instruction`, which must be on the allowlist. Making one may drop any blocks.
    pub fn stub(&mut self, arena: &mut Arena, instruction: &Instruction) -> Stub {
        let key = stub_key(instruction);
        if let Some(&stub) = self.stubs.get(&key) {
            return stub;
        }
        let xfeatures = native_xfeatures(&key).expect("the instruction is not on the allowlist");
        let operand_size = memory_operand(&key).map_or(0, |_| key.memory_size().size() as u16);
        if self.stubs.len() == MAX_STUBS {
            self.drop_everything(arena);
        }
        self.reserve(arena);
        let stub = Stub { entry: self.code_end, xfeatures, operand_size };
        self.translator.stub(stub.entry, &key);
        self.commit(arena);
        self.stubs.insert(key, stub);
        stub
    }

    pub fn drop_page(&mut self, arena: &mut Arena, physical: u64) {
        for table in self.tables[(physical / PAGE_SIZE) as usize] {
            if let Some(index) = table.checked_sub(1) {
                self.drop_table(arena, TableId(index));
                self.pages[usize::from(index)].exceptions.forget_faults();
            }
        }
    }

    pub fn drop_table(&mut self, arena: &mut Arena, id: TableId) {
        for number in std::mem::take(&mut self.pages[id.index()].links) {
            let site = self.site(number);
            // SAFETY: `links` has no evicted site, and this restores the code that the translator made.
            unsafe {
                match site.resume {
                    0 => arena.write_code(site.exit, &exit(number)),
                    _ => self.redirect(arena, &site, site.exit),
                }
            }
        }
        let page = &mut self.pages[id.index()];
        let routine = lookup_routine(page.kind.privilege());
        for offset in page.entries.drain(..) {
            let entry = std::mem::take(&mut arena.tables[id.index()].blocks[usize::from(offset)]);
            // SAFETY: the block was live until now. Its entry would go there too for another R14.
            unsafe { arena.write_code(entry, &jump(entry, routine)) };
        }
        page.waiting_calls.clear();
        (page.segments, page.stepped_lines) = (0, 0);
        self.generation = self.generation.wrapping_add(1);
        arena.tables[id.index()].generation = self.generation;
    }

    /// Flushes the TLBs too, which point at the tables.
    pub fn drop_everything(&mut self, arena: &mut Arena) {
        for index in 0..self.pages.len() {
            self.drop_table(arena, TableId(index as u16));
            self.tables[(self.pages[index].physical / PAGE_SIZE) as usize] = [0; 3];
        }
        arena.tlbs.iter_mut().for_each(|tlb| tlb.flush_all());
        self.pages.clear();
        self.free_tables.clear();
        self.segments.clear();
        self.decoded = None;
        self.note_eviction(arena);
        self.open_segment(arena, 0);
    }

    /// Appends the code that the translator has just generated for `code_end`.
    fn commit(&mut self, arena: &mut Arena) {
        let code = self.translator.code();
        let end = (self.code_end + code.len() as u32).next_multiple_of(CODE_ALIGNMENT);
        assert_eq!(end / SEGMENT_SIZE, self.code_end / SEGMENT_SIZE, "no space was reserved");
        // SAFETY: this is the translator's code, and nothing leads into the rest of the open segment.
        unsafe { arena.write_code(self.code_end, code) };
        self.code_end = end;
    }
}
