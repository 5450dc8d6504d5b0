//! The MSRs that describe the platform or only hold a value (SDM vol. 4, "Architectural MSRs").

use std::collections::BTreeMap;

use x86::GeneralProtection;
use x86::msr::*;

use super::board::Board;

const FEATURES_LOCKED: u64 = 1;
const VMX_ENABLED: u64 = 1 << 2;
const FAST_STRINGS: u64 = 1;
const NO_BTS_OR_PEBS: u64 = 0b11 << 11;
const LAST_BRANCH_AND_BRANCH_STEP: u64 = 0b11;
const VARIABLE_MTRRS: u32 = 8;
const WRITE_COMBINING: u64 = 1 << 10;
const MTRRS_ENABLED: u64 = 1 << 11;
const WRITE_BACK: u64 = 6;
const MEMORY_TYPE: u64 = 0b111;
const PHYSICAL_PAGE: u64 = (1 << x86::PHYSICAL_ADDRESS_BITS) - x86::PAGE_SIZE;

/// The flaws that the software CPU does not have, because it gives the guest none of the host's
/// page tables, buffers or TSX: RDCL, L1TF on VM entry, MDS, page-size changes, TAA, the three of
/// stale MMIO data, GDS and RFDS.
const NOT_VULNERABLE: u64 = 1 | 1 << 3 | 1 << 5 | 1 << 6 | 1 << 8 | 0b111 << 13 | 1 << 26 | 1 << 27;

/// What a write does.
#[derive(Clone, Copy)]
enum Write {
    Faults,
    Ignored,
    /// Changing any bit but these is a fault.
    Changes(u64),
}

pub struct PlainMsrs(BTreeMap<u32, (u64, Write)>);

impl PlainMsrs {
    /// Under KVM the guest meets the host's own flaws, so it is promised the absence of none.
    pub fn new(board: &Board) -> Self {
        use Write::{Changes, Faults, Ignored};

        let (clock, uses_kvm) = (board.clock, board.kvm.is_some());
        let features = FEATURES_LOCKED | board.processor.vmx.map_or(0, |_| VMX_ENABLED);
        let mut msrs = BTreeMap::from([
            (PLATFORM_ID, (0, Faults)),
            (FEATURE_CONTROL, (features, Faults)),
            (MICROCODE_REVISION, (1 << 32, Ignored)),
            (PLATFORM_INFO, (u64::from(clock.bus_ratio()) << 8, Faults)),
            (ARCH_CAPABILITIES, (if uses_kvm { 0 } else { NOT_VULNERABLE }, Faults)),
            (MCG_CAPABILITIES, (0, Faults)),
            (MCG_STATUS, (0, Changes(0))),
            (MISC_ENABLE, (FAST_STRINGS | NO_BTS_OR_PEBS, Changes(FAST_STRINGS))),
            // Linux sets these bits without asking whether they exist. They have no effect.
            (DEBUG_CONTROL, (0, Changes(LAST_BRANCH_AND_BRANCH_STEP))),
            (MTRR_CAPABILITIES, (WRITE_COMBINING | u64::from(VARIABLE_MTRRS), Faults)),
            (MTRR_DEFAULT_TYPE, (MTRRS_ENABLED | WRITE_BACK, Changes(MTRRS_ENABLED | MEMORY_TYPE))),
        ]);
        for base in (MTRR_FIRST_VARIABLE..).step_by(2).take(VARIABLE_MTRRS as usize) {
            msrs.insert(base, (0, Changes(PHYSICAL_PAGE | MEMORY_TYPE)));
            msrs.insert(base + 1, (0, Changes(PHYSICAL_PAGE | MTRRS_ENABLED)));
        }
        Self(msrs)
    }

    pub fn read(&self, index: u32) -> Result<u64, GeneralProtection> {
        self.0.get(&index).map(|&(value, _)| value).ok_or(GeneralProtection)
    }

    pub fn write(&mut self, index: u32, new: u64) -> Result<(), GeneralProtection> {
        match self.0.get_mut(&index) {
            Some((_, Write::Ignored)) => {}
            Some((value, Write::Changes(bits))) if (*value ^ new) & !*bits == 0 => *value = new,
            _ => return Err(GeneralProtection),
        }
        Ok(())
    }
}
