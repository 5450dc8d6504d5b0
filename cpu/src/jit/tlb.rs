//! The software TLB, laid out so that translated code can probe it without touching the flags.
//!
//! A tag is minus its page's linear address, so `tag + address < 4096` means a hit, and probing
//! with the address of an access's last byte catches page crossings too. An addend turns a linear
//! address into a host address. All zeroes are a valid value, which [`Tlb::initialise`] empties.

use std::mem::offset_of;

use memory::RamSlice;
use x86::paging::Mapping;
use x86::{PAGE_SIZE, VcpuState};

use super::code_cache::{BlockTable, TableId};
use super::frame::{BLOCK_TABLES, Frame};

const SLOTS: usize = 1 << u16::BITS;

/// The bits of an address that choose its slot.
pub const SLOT_BITS: u64 = (SLOTS as u64 - 1) * PAGE_SIZE;

/// INVLPG drops all of a large page. The largest has 4 MiB, and so covers this many slots.
const SLOTS_PER_REGION: u64 = 1024;

/// One cache line longer than needed, so that a slot's words fall into different cache sets.
type Column = [u64; SLOTS + 8];

/// Which of the two TLBs, and which kind of translation, serves a privilege level.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Privilege {
    Kernel,
    User,
}

impl Privilege {
    #[inline]
    pub fn of(state: &VcpuState) -> Self {
        if state.cpl() == 3 { Self::User } else { Self::Kernel }
    }
}

/// Where the page of one block table is mapped. Its blocks know only their offsets.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct CodePage {
    /// The linear address at which it last entered the TLB.
    pub address: u64,
    /// Its tag while it is there, and else [`Self::NOT_IN_TLB`].
    pub tag: u64,
}

impl CodePage {
    /// No page's address adds up to zero with this.
    const NOT_IN_TLB: u64 = 1;
}

/// The cached mappings of one privilege.
#[repr(C)]
pub struct Tlb {
    read_tags: Column,
    write_tags: Column,
    data_addends: Column,
    code_tags: Column,
    /// These lead from four times a linear address to its entry in a block table.
    code_addends: Column,
    /// By the low 16 bits of a linear address: the entry of a block at that offset in its page, or
    /// else the lookup routine. The entry checks that its page is the right one, so no flush touches this.
    pub jump_cache: [u64; 1 << u16::BITS],
    /// By the low 16 bits of the guest's RSP: where the host's last call with that RSP returns to.
    /// The few slots that are in use stay in the host's cache, as those of the jump cache do not.
    pub return_cache: [u64; 1 << u16::BITS],
    /// By table. A table is in at most one slot.
    pub code_pages: [CodePage; BLOCK_TABLES],
    /// One more than the index of each slot's table, or 0.
    code_tables: [u16; SLOTS],
    local: SlotSet,
    global: SlotSet,
    /// Indexed by a hash of the address, which only ever makes INVLPG drop too much.
    has_large_page: [bool; SLOTS],
}

/// The slots in use, so that a flush costs no more than the fills did.
#[repr(C)]
struct SlotSet {
    len: usize,
    members: [u16; SLOTS],
    contains: [bool; SLOTS],
}

impl SlotSet {
    fn insert(&mut self, slot: usize) {
        if !std::mem::replace(&mut self.contains[slot], true) {
            self.members[self.len] = slot as u16;
            self.len += 1;
        }
    }

    fn pop(&mut self) -> Option<usize> {
        self.len = self.len.checked_sub(1)?;
        let slot = usize::from(self.members[self.len]);
        self.contains[slot] = false;
        Some(slot)
    }
}

fn slot_of(address: u64) -> usize {
    (address / PAGE_SIZE) as usize % SLOTS
}

fn region_of(address: u64) -> usize {
    (address / PAGE_SIZE / SLOTS_PER_REGION) as usize % SLOTS
}

fn tag_of(address: u64) -> u64 {
    (address & !(PAGE_SIZE - 1)).wrapping_neg()
}

/// The tag of a page in which no access that starts in `slot` can end.
fn empty_tag(slot: usize) -> u64 {
    tag_of((slot as u64 + 2) * PAGE_SIZE)
}

impl Tlb {
    /// The offsets of the tags and of the addends for each kind of access.
    pub const READ: [usize; 2] = [offset_of!(Tlb, read_tags), offset_of!(Tlb, data_addends)];
    pub const WRITE: [usize; 2] = [offset_of!(Tlb, write_tags), offset_of!(Tlb, data_addends)];
    pub const CODE: [usize; 2] = [offset_of!(Tlb, code_tags), offset_of!(Tlb, code_addends)];

    /// The offset in the frame of the TLB for `privilege`.
    pub const fn offset(privilege: Privilege) -> usize {
        offset_of!(Frame, tlbs) + privilege as usize * size_of::<Self>()
    }

    /// Zero is the tag of page 0, which only accesses from these two slots can reach.
    pub fn initialise(&mut self) {
        self.clear(0);
        self.clear(SLOTS - 1);
    }

    /// The host address for a read or a write at `address`.
    #[inline]
    pub fn data(&self, address: u64, write: bool) -> Option<u64> {
        let slot = slot_of(address);
        let tags = if write { &self.write_tags } else { &self.read_tags };
        (tags[slot] == tag_of(address)).then(|| address.wrapping_add(self.data_addends[slot]))
    }

    /// The block table for the page of `address`.
    #[inline]
    pub fn code(&self, address: u64) -> Option<TableId> {
        let slot = slot_of(address);
        self.table_in(slot).filter(|_| self.code_tags[slot] == tag_of(address))
    }

    #[inline]
    fn table_in(&self, slot: usize) -> Option<TableId> {
        self.code_tables[slot].checked_sub(1).map(TableId)
    }

    /// # Safety
    ///
    /// `page` must be a whole page, and stay mapped for as long as the TLB is used.
    pub unsafe fn insert_data(
        &mut self,
        address: u64,
        mapping: &Mapping,
        page: RamSlice<'_>,
        write: bool,
    ) {
        let (slot, tag) = (self.claim(address, mapping), tag_of(address));
        self.read_tags[slot] = tag;
        self.write_tags[slot] = if write { tag } else { empty_tag(slot) };
        self.data_addends[slot] = page.host_address().wrapping_add(tag);
    }

    /// # Safety
    ///
    /// `table` must be the one with this `id` in the same frame as the TLB.
    pub unsafe fn insert_code(
        &mut self,
        address: u64,
        mapping: &Mapping,
        id: TableId,
        table: &BlockTable,
    ) {
        let (slot, tag) = (self.claim(address, mapping), tag_of(address));
        let old_slot = slot_of(self.code_pages[id.index()].address);
        if self.table_in(old_slot) == Some(id) {
            self.clear_code(old_slot);
        }
        self.clear_code(slot);
        (self.code_tags[slot], self.code_tables[slot]) = (tag, id.0 + 1);
        self.code_addends[slot] =
            (std::ptr::from_ref(table) as u64).wrapping_add(tag.wrapping_mul(4));
        self.code_pages[id.index()] = CodePage { address: tag.wrapping_neg(), tag };
    }

    /// Whether `slot` lets writes through to `host_page`.
    fn writes_to(&self, slot: usize, host_page: u64) -> bool {
        let tag = self.write_tags[slot];
        tag != empty_tag(slot) && self.data_addends[slot].wrapping_sub(tag) == host_page
    }

    fn revoke_write(&mut self, slot: usize, host_page: u64) {
        if self.writes_to(slot, host_page) {
            self.write_tags[slot] = empty_tag(slot);
        }
    }

    /// Searches every slot in use.
    fn revoke_writes(&mut self, host_page: u64) {
        for index in 0..self.local.len {
            self.revoke_write(self.local.members[index].into(), host_page);
        }
        for index in 0..self.global.len {
            self.revoke_write(self.global.members[index].into(), host_page);
        }
    }

    pub fn flush_page(&mut self, address: u64) {
        if std::mem::take(&mut self.has_large_page[region_of(address)]) {
            let first = slot_of(address & !(SLOTS_PER_REGION * PAGE_SIZE - 1));
            (first..first + SLOTS_PER_REGION as usize).for_each(|slot| self.clear(slot));
        }
        self.flush_slot(address);
    }

    pub fn flush_slot(&mut self, address: u64) {
        self.clear(slot_of(address));
    }

    pub fn flush_local(&mut self) {
        while let Some(slot) = self.local.pop() {
            self.clear(slot);
        }
    }

    pub fn flush_all(&mut self) {
        self.flush_local();
        while let Some(slot) = self.global.pop() {
            self.clear(slot);
        }
    }

    fn claim(&mut self, address: u64, mapping: &Mapping) -> usize {
        let slot = slot_of(address);
        if mapping.global { &mut self.global } else { &mut self.local }.insert(slot);
        if mapping.large {
            self.has_large_page[region_of(address)] = true;
        }
        slot
    }

    fn clear(&mut self, slot: usize) {
        let empty = empty_tag(slot);
        self.read_tags[slot] = empty;
        self.write_tags[slot] = empty;
        self.clear_code(slot);
    }

    fn clear_code(&mut self, slot: usize) {
        self.code_tags[slot] = empty_tag(slot);
        if let Some(table) = self.table_in(slot) {
            self.code_pages[table.index()].tag = CodePage::NOT_IN_TLB;
            self.code_tables[slot] = 0;
        }
    }
}

/// Remembers which slots can write to one physical page, which spares most revocations a search.
#[derive(Clone, Copy, Debug, Default)]
pub struct WriteSlots {
    /// The last slot in the TLB of each privilege.
    slots: [u16; 2],
    /// Some other slot may write to the page too.
    untracked: bool,
}

impl WriteSlots {
    /// Call before the slot for `address` is filled.
    pub fn add(&mut self, tlb: &Tlb, privilege: Privilege, address: u64, host_page: u64) {
        let slot = slot_of(address) as u16;
        let previous = std::mem::replace(&mut self.slots[privilege as usize], slot);
        self.untracked |= previous != slot && tlb.writes_to(previous.into(), host_page);
    }

    pub fn revoke(&mut self, tlbs: &mut [Tlb; 2], host_page: u64) {
        let Self { slots, untracked } = std::mem::take(self);
        for (tlb, slot) in tlbs.iter_mut().zip(slots) {
            if untracked {
                tlb.revoke_writes(host_page);
            } else {
                tlb.revoke_write(slot.into(), host_page);
            }
        }
    }
}
