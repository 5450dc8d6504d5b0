//! The MSRs that entries and exits store and load.

use x86::PHYSICAL_ADDRESS_BITS;
use x86::paging::PageTables;

use super::vmcs::*;
use crate::vcpu::Core;

/// The most that IA32_VMX_MISC recommends. A longer list is refused.
const MAX_ENTRIES: u64 = 512;
const ENTRY_SIZE: u64 = 16;

#[derive(Clone, Copy)]
pub struct List {
    address: Field,
    count: Field,
}

pub const ENTRY_LOAD: List =
    List { address: VM_ENTRY_MSR_LOAD_ADDR, count: VM_ENTRY_MSR_LOAD_COUNT };
pub const EXIT_STORE: List =
    List { address: VM_EXIT_MSR_STORE_ADDR, count: VM_EXIT_MSR_STORE_COUNT };
pub const EXIT_LOAD: List = List { address: VM_EXIT_MSR_LOAD_ADDR, count: VM_EXIT_MSR_LOAD_COUNT };

impl List {
    pub fn is_valid(self, vmcs: &Vmcs) -> bool {
        let (address, count) = (vmcs[self.address], vmcs[self.count]);
        count == 0
            || count <= MAX_ENTRIES
                && address.is_multiple_of(ENTRY_SIZE)
                && address >> PHYSICAL_ADDRESS_BITS == 0
    }
}

impl Core<'_> {
    /// Gives `act` each MSR and the address of its value. An error is the entry's number, from 1.
    fn each_msr(
        &mut self,
        list: List,
        mut act: impl FnMut(&mut Self, u32, u64) -> Option<()>,
    ) -> Result<(), u64> {
        let first = self.vmx.vmcs[list.address];
        (0..self.vmx.vmcs[list.count]).try_for_each(|n| {
            let entry = first + n * ENTRY_SIZE;
            u32::try_from(self.ram.load(entry))
                .ok()
                .and_then(|index| act(self, index, entry + 8))
                .ok_or(n + 1)
        })
    }

    pub(super) fn load_msrs(&mut self, list: List) -> Result<(), u64> {
        self.each_msr(list, |core, index, value| {
            core.set_msr(index, core.ram.load(value), core.linear_ip()).ok()
        })
    }

    pub(super) fn store_msrs(&mut self) -> Result<(), u64> {
        self.each_msr(EXIT_STORE, |core, index, place| {
            let value = core.msr(index).ok()?;
            core.ram.write_page(place, &value.to_le_bytes()).then_some(())
        })
    }
}
