//! The JIT: one vCPU's TLBs, its translated code, and the way into that code and back.
//!
//! All of the crate's `unsafe` is in here, and [`Jit`] is the only way in. No sequence of its calls,
//! with any arguments, lets guest code reach beyond guest RAM. That rests on four invariants:
//!
//! 1. A data TLB entry leads to a page of the JIT's own [`Ram`], and a code entry to a block table.
//!    An addend of a [`window`] leads only to such pages, or to addresses that fault.
//! 2. All code comes from the translator, which makes every access through one of those, and runs only
//!    what [`allowlist`] allows.
//! 3. Block tables and jumps lead only to live code. The jump and return caches may lead to a dropped
//!    block's entry, which then jumps to the lookup routine, but never to evicted code.
//! 4. A block resumes only with the registers that it left with, and with what its exit asked for.

#![allow(unsafe_code, reason = "generates code and runs it")]

pub mod allowlist;
mod arena;
mod code_cache;
mod frame;
mod log;
mod run;
mod switch;
#[cfg(test)]
mod tests;
mod tlb;
mod translate;
mod traps;
mod window;

use flow::MappedCode;
use iced_x86::{Instruction, OpAccess};
use memory::{Ram, RamSlice};
use x86::PAGE_SIZE;
use x86::paging::Mapping;

use self::arena::Arena;
pub use self::code_cache::TableId;
use self::code_cache::{CodeCache, TableKind};
pub use self::frame::LOG_RECORDS;
use self::run::LastExit;
pub use self::run::{BlockExit, MAX_OPERAND, Resume, StubOperand};
pub use self::tlb::Privilege;
use self::tlb::{Tlb, WriteSlots};
use self::translate::BlockOptions;
pub use self::translate::site::{Check, ExitReason, Position, Site};
pub use self::translate::{Variant, is_high_byte, writes};
use self::window::Windows;
pub use self::window::{REGION_PAGES, REGION_SIZE, WINDOWS, WindowPage, check_window_support};
#[cfg(test)]
pub use self::{arena::CODE_CAPACITY, frame::BLOCK_TABLES};
use crate::Error;
use crate::fpu::Xfeatures;

/// The first feature that translated code needs and the host's CPU lacks, if there is one.
pub fn missing_feature() -> Option<&'static str> {
    macro_rules! first_missing {
        ($($feature:tt),*) => {
            [$(($feature, is_x86_feature_detected!($feature))),*].into_iter().find(|f| !f.1)
        };
    }
    first_missing!("avx2", "bmi1", "bmi2", "fma", "f16c", "movbe", "lzcnt", "cmpxchg16b")
        .map(|(name, _)| name)
}

/// Owns what a [`Jit`] works on.
pub struct JitState {
    arena: Arena,
    cache: CodeCache,
    /// One for each physical page.
    write_slots: Box<[WriteSlots]>,
    windows: Windows,
    ram: Ram,
}

impl JitState {
    pub fn new(ram: &Ram) -> Result<Self, Error> {
        crate::check_host()?;
        let (mut arena, pages) = (Arena::new()?, ram.code_watch().page_count());
        let cache = CodeCache::new(&mut arena, pages);
        let arena_rsp = arena.rsp();
        let write_slots = vec![WriteSlots::default(); pages].into();
        Ok(Self {
            arena,
            cache,
            write_slots,
            windows: Windows::new(pages, arena_rsp),
            ram: ram.clone(),
        })
    }

    #[inline]
    pub fn jit(&mut self) -> Jit<'_> {
        let Self { arena, cache, write_slots, windows, ram } = self;
        Jit { arena, cache, write_slots, windows, ram, last_exit: None, exit_gpr: [0; 16] }
    }
}

/// A borrowed [`JitState`]. The RAM that its TLBs lead to stays mapped for `'a`.
pub struct Jit<'a> {
    arena: &'a mut Arena,
    cache: &'a mut CodeCache,
    write_slots: &'a mut [WriteSlots],
    windows: &'a mut Windows,
    ram: &'a Ram,
    last_exit: Option<LastExit>,
    /// The general registers at that exit, if its block can resume.
    exit_gpr: [u64; 16],
}

/// The TLBs.
impl<'a> Jit<'a> {
    #[inline]
    pub fn ram(&self) -> &'a Ram {
        self.ram
    }

    /// The `len` bytes at `address`, or as many as its page has, if the TLB allows the access.
    #[inline]
    pub fn lookup_data(
        &self,
        privilege: Privilege,
        address: u64,
        len: usize,
        write: bool,
    ) -> Option<RamSlice<'a>> {
        let host = self.arena.tlbs[privilege as usize].data(address, write)?;
        // SAFETY: the entry leads to a page of `self.ram`, and the slice ends within that page.
        Some(unsafe { RamSlice::from_raw(host, len.min(x86::rest_of_page(address))) })
    }

    /// Caches the mapping of the page at `address`, if that page is RAM, and returns what
    /// [`lookup_data`](Self::lookup_data) would for a read of `len` bytes.
    #[inline]
    pub fn insert_data(
        &mut self,
        privilege: Privilege,
        address: u64,
        len: usize,
        mapping: &Mapping,
        writable: bool,
    ) -> Option<RamSlice<'a>> {
        let page = self.ram.slice(mapping.frame, PAGE_SIZE as usize)?;
        let tlb = &mut self.arena.tlbs[privilege as usize];
        if writable {
            let slots = &mut self.write_slots[(mapping.frame / PAGE_SIZE) as usize];
            slots.add(tlb, privilege, address, page.host_address());
        }
        // SAFETY: the page is of the RAM that `JitState` keeps for as long as the TLB.
        unsafe { tlb.insert_data(address, mapping, page, writable) };
        self.lookup_data(privilege, address, len, false)
    }

    /// The table of the code at `address`, if the TLB has it.
    #[inline]
    pub fn lookup_code(&self, privilege: Privilege, address: u64) -> Option<TableId> {
        self.arena.tlbs[privilege as usize].code(address)
    }

    /// Caches the mapping of the code at `address`, which must lie in RAM, and returns its table.
    /// That may evict other tables.
    pub fn insert_code(
        &mut self,
        privilege: Privilege,
        address: u64,
        mapping: &Mapping,
    ) -> TableId {
        let kind = match privilege {
            Privilege::Kernel => TableKind::Kernel,
            Privilege::User if self.windows.selected().is_some() => TableKind::Window,
            Privilege::User => TableKind::User,
        };
        let table = self.cache.table(self.arena, mapping.frame, kind, address);
        let frame = &mut **self.arena;
        let blocks = &frame.tables[table.index()];
        // SAFETY: the table and the TLB are parts of one frame.
        unsafe { frame.tlbs[privilege as usize].insert_code(address, mapping, table, blocks) };
        table
    }

    /// Removes the write entries for a physical page, from the windows too.
    pub fn revoke_writes(&mut self, page: u64) {
        if let Some(ram) = self.ram.slice(page, PAGE_SIZE as usize) {
            let slots = &mut self.write_slots[(page / PAGE_SIZE) as usize];
            slots.revoke(&mut self.arena.tlbs, ram.host_address());
            self.windows.revoke_writes(self.ram, page);
        }
    }

    pub fn flush_tlb_page(&mut self, address: u64) {
        self.arena.tlbs.iter_mut().for_each(|tlb| tlb.flush_page(address));
    }

    /// Flushes no more than the 4 KiB at `address`, and whatever shares its slot.
    pub fn flush_tlb_slot(&mut self, address: u64) {
        self.arena.tlbs.iter_mut().for_each(|tlb| tlb.flush_slot(address));
    }

    /// Flushes all but the global pages.
    pub fn flush_tlb_local(&mut self) {
        self.arena.tlbs.iter_mut().for_each(Tlb::flush_local);
    }

    pub fn flush_tlb_all(&mut self) {
        self.arena.tlbs.iter_mut().for_each(Tlb::flush_all);
    }
}

/// The translations.
impl Jit<'_> {
    /// The physical address of a table's page.
    pub fn physical(&self, table: TableId) -> u64 {
        self.cache.physical(table)
    }

    /// A table's page, as it is mapped at `address`.
    pub fn mapped_code(&self, table: TableId, address: u64) -> MappedCode {
        let (frame, version) = (self.physical(table), self.cache.version(table));
        MappedCode { address: address & !(PAGE_SIZE - 1), frame, version }
    }

    pub fn renew_version(&mut self, table: TableId) {
        self.cache.renew_version(table);
    }

    /// Changes whenever the table's blocks are dropped.
    pub fn generation(&self, table: TableId) -> u32 {
        self.arena.tables[table.index()].generation
    }

    #[inline]
    pub fn has_block(&self, table: TableId, offset: u16) -> bool {
        self.arena.tables[table.index()].entry(offset).is_some()
    }

    /// Makes space for another block, and says whether that evicted nothing.
    pub fn reserve(&mut self) -> bool {
        self.cache.reserve(self.arena)
    }

    /// Decodes the block at `start` from the start of `bytes`, and returns how many of them it
    /// depends on: none, if they do not hold a whole instruction.
    pub fn decode(
        &mut self,
        table: TableId,
        bytes: &[u8],
        start: Position,
        variant: Variant,
    ) -> usize {
        let kind = self.cache.kind(table);
        let (loaded_xfeatures, logs_targets) =
            (self.preloaded_xfeatures(kind.privilege()), self.cache.logs_targets);
        let is_near_hole = self.cache.is_near_hole(table);
        let options = BlockOptions {
            table,
            start,
            variant,
            kind,
            loaded_xfeatures,
            logs_targets,
            is_near_hole,
        };
        self.cache.decode(bytes, options)
    }

    /// Generates the block that was decoded last, in space that has been [reserved](Self::reserve).
    /// A [`Variant::Unshared`] one takes the place of the last exit.
    pub fn install(&mut self) {
        let (options, entry) = self.cache.install(self.arena);
        if options.variant == Variant::Unshared {
            let site = self.last_site().filter(|site| site.is_shared_check(options.table));
            let site = site.expect("the last exit was of a shared check in this page");
            // SAFETY: the site is live, its block has checked the log's position, and the new
            // block belongs to the same table.
            unsafe { self.cache.redirect(self.arena, &site, entry) };
        }
    }

    /// If the last exit was an [`ExitReason::Link`] whose target is translated, has its branch lead there.
    pub fn link(&mut self) {
        if let Some(site) = self.last_site()
            && let ExitReason::Link = site.reason
            && let Some(entry) = self.arena.tables[site.table.index()].entry(site.position.offset)
        {
            // SAFETY: the site is live, and the target is a block of the same table.
            unsafe { self.cache.redirect(self.arena, &site, entry + translate::PAGE_CHECK_SIZE) };
        }
    }

    /// Has the instruction at `offset` in a page stepped, for as long as the page has its table.
    pub fn step_at(&mut self, table: TableId, offset: u16) {
        self.cache.step_at(self.arena, table, offset);
    }

    /// Notes that code in these `lines` of a page has been stepped, and says whether any is new
    /// since the page's code last changed.
    pub fn add_stepped_lines(&mut self, table: TableId, lines: u64) -> bool {
        self.cache.add_stepped_lines(table, lines)
    }

    pub fn drop_table(&mut self, table: TableId) {
        self.cache.drop_table(self.arena, table);
    }

    pub fn drop_page(&mut self, physical: u64) {
        self.cache.drop_page(self.arena, physical);
    }

    /// Counts a fault of the instruction at `address` that no mapping in the window cures. After a few,
    /// it is translated again to use the TLB.
    pub fn count_useless_fault(&mut self, address: u64) {
        if let Some(table) = self.lookup_code(Privilege::User, address) {
            self.cache.count_useless_fault(self.arena, table, (address % PAGE_SIZE) as u16);
        }
    }

    /// Notes that user code has been interrupted at `address`. Now and then, that lets the
    /// instructions in its page try the window again.
    pub fn count_sample(&mut self, address: u64) {
        if let Some(table) = self.lookup_code(Privilege::User, address) {
            self.cache.count_sample(self.arena, table);
        }
    }

    /// Flushes the TLBs and empties the windows too.
    pub fn drop_everything(&mut self) {
        self.clear_windows();
        self.cache.drop_everything(self.arena);
    }

    /// Has blocks log the target of every taken branch, or not. A change drops all translations.
    #[inline]
    pub fn set_logs_targets(&mut self, logs_targets: bool) {
        if std::mem::replace(&mut self.cache.logs_targets, logs_targets) != logs_targets {
            self.drop_everything();
        }
    }

    /// What blocks of this privilege find in the host's registers without asking.
    #[inline]
    pub fn preloaded_xfeatures(&self, privilege: Privilege) -> Xfeatures {
        Xfeatures::VECTORS.only_if(self.cache.preloads_user_vectors && privilege == Privilege::User)
    }

    /// From now on, user code asks for the vector registers as the kernel's does.
    pub fn stop_preloading(&mut self) {
        self.cache.preloads_user_vectors = false;
        self.drop_everything();
    }

    /// How `instruction` accesses its `operand`.
    pub fn operand_access(&mut self, instruction: &Instruction, operand: u32) -> OpAccess {
        self.cache.translator.access(instruction, operand)
    }

    /// Changes to the other kind of guard, so that one host can test both.
    #[cfg(test)]
    pub fn switch_guards(&mut self) {
        self.cache.translator.switch_guards();
    }

    /// Evicts a segment and goes on in it, as if the code cache were full.
    #[cfg(test)]
    pub fn reopen_segment(&mut self, segment: usize) {
        self.cache.open_segment(self.arena, segment);
    }

    #[cfg(test)]
    pub fn code_bytes_in_use(&self) -> usize {
        self.cache.bytes_in_use()
    }
}
