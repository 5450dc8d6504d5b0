//! Extended page tables (SDM vol. 3, "The Extended Page Table Mechanism"), without accessed and dirty bits.

use std::cell::Cell;

use bitfield_struct::bitfield;
use memory::Ram;
use x86::paging::{self, AccessMode, AccessType, Mapping, PageTables};
use x86::{PAGE_SIZE, PHYSICAL_ADDRESS_BITS};

use super::exit::{Reason, VmExit};
use crate::vcpu::{Core, Fallible};

const READ: u8 = 1;
const WRITE: u8 = 2;
const EXECUTE: u8 = 4;

#[bitfield(u64)]
struct Entry {
    #[bits(3)]
    rights: u8,
    #[bits(3)]
    memory_type: u8,
    __: bool,
    large: bool,
    #[bits(4)]
    __: u8,
    #[bits(40)]
    frame_number: u64,
    #[bits(12)]
    __: u16,
}

#[bitfield(u64)]
struct Violation {
    #[bits(3)]
    wanted: u8,
    #[bits(3)]
    rights: u8,
    __: bool,
    has_linear_address: bool,
    /// The access was not to one of the nested guest's page tables.
    is_final: bool,
    #[bits(55)]
    __: u64,
}

/// The top table of a valid EPT pointer.
pub fn root(pointer: u64) -> Option<u64> {
    const FOUR_LEVELS_WRITE_BACK: u64 = 3 << 3 | 6;
    (pointer % PAGE_SIZE == FOUR_LEVELS_WRITE_BACK && pointer >> PHYSICAL_ADDRESS_BITS == 0)
        .then_some(pointer & !(PAGE_SIZE - 1))
}

/// Translates the nested guest's physical addresses, and notes the first access that must exit.
struct EptWalker<'a> {
    ram: &'a Ram,
    root: u64,
    failure: Cell<Option<(Reason, Violation, u64)>>,
}

impl EptWalker<'_> {
    /// Where `address` lies in RAM, and all the rights to it.
    fn translate(&self, address: u64, wanted: u8, is_final: bool) -> Option<(u64, u8)> {
        let fail = |reason, rights| {
            let violation = Violation::new()
                .with_wanted(wanted)
                .with_rights(rights)
                .with_has_linear_address(true)
                .with_is_final(is_final);
            self.failure.set(self.failure.get().or(Some((reason, violation, address))));
            None
        };
        let (mut table, mut rights) = (self.root, READ | WRITE | EXECUTE);
        for level in (0..4).rev() {
            let span = PAGE_SIZE << (9 * level);
            let entry = Entry(self.ram.load(table + address / span % 512 * 8));
            (table, rights) = (entry.frame_number() * PAGE_SIZE, rights & entry.rights());
            let is_leaf = level == 0 || entry.large();
            let is_malformed = entry.rights() & READ == 0
                || table >> PHYSICAL_ADDRESS_BITS != 0
                || is_leaf
                    && (level > 1 || table % span != 0 || matches!(entry.memory_type(), 2 | 3 | 7));
            if entry.rights() == 0 || !is_malformed && is_leaf && rights & wanted == 0 {
                break;
            } else if is_malformed {
                return fail(Reason::EptMisconfiguration, 0);
            } else if is_leaf {
                return Some((table + address % span, rights));
            }
        }
        fail(Reason::EptViolation, rights)
    }
}

impl PageTables for EptWalker<'_> {
    fn load(&self, address: u64) -> u64 {
        self.translate(address, READ, false).map_or(0, |(address, _)| self.ram.load(address))
    }

    fn replace(&self, address: u64, old: u64, new: u64) -> bool {
        self.translate(address, WRITE, false)
            .is_none_or(|(address, _)| self.ram.replace(address, old, new))
    }
}

impl<'a> Core<'a> {
    fn ept_walker(&self) -> Option<EptWalker<'a>> {
        Some(EptWalker { ram: self.ram, root: self.vmx.nested?.ept?, failure: Cell::default() })
    }

    /// Walks both sets of tables.
    #[inline(never)]
    pub fn walk_nested(
        &mut self,
        linear: u64,
        intent: AccessType,
        accessor: AccessMode,
    ) -> Fallible<Mapping> {
        let Some(memory) = self.ept_walker() else {
            return paging::walk(self.ram, self.state, linear, intent, accessor);
        };
        let mut walked = paging::walk(&memory, self.state, linear, intent, accessor);
        if let Ok(mapping) = &mut walked
            && let Some((address, rights)) = memory.translate(
                mapping.frame + linear % PAGE_SIZE,
                [READ, WRITE, EXECUTE][intent as usize],
                true,
            )
        {
            mapping.frame = address & !(PAGE_SIZE - 1);
            // A TLB gets no write entry for a clean page.
            mapping.dirty &= rights & WRITE != 0;
        }
        let Some((reason, violation, physical)) = memory.failure.get() else { return walked };
        let qualification = if reason == Reason::EptViolation { violation.into() } else { 0 };
        Err(self.request_exit(VmExit {
            qualification,
            linear,
            physical,
            is_fault: true,
            ..reason.into()
        }))
    }

    /// The four PDPTEs that hardware would hold for PAE paging, and save at an exit.
    pub(super) fn page_directory_pointers(&self) -> Option<[u64; 4]> {
        let state = &self.state;
        let uses_them = state.cr0.paging() && state.cr4.pae() && !state.efer.long_mode_active();
        let memory = self.ept_walker().filter(|_| uses_them)?;
        let entries = [0, 8, 16, 24].map(|offset| memory.load((state.cr3 & 0xFFFF_FFE0) + offset));
        memory.failure.get().is_none().then_some(entries)
    }
}
