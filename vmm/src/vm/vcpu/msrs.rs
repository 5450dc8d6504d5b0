//! The MSRs that describe the platform or only hold a value (SDM vol. 4, "Architectural MSRs").

use std::collections::BTreeMap;

use x86::GeneralProtection;
use x86::msr::*;

use crate::vm::shared::Cpus;

const FEATURES_LOCKED: u64 = 1;
const VMX_ENABLED: u64 = 1 << 2;
const FAST_STRINGS: u64 = 1;
const NO_BTS_OR_PEBS: u64 = 0b11 << 11;
const LAST_BRANCH_AND_BRANCH_STEP: u64 = 0b11;
const TSC_AT_P0_RATE: u64 = 1 << 24;
const VARIABLE_MTRRS: u32 = 8;
const WRITE_COMBINING: u64 = 1 << 10;
const MTRRS_ENABLED: u64 = 1 << 11;
const WRITE_BACK: u64 = 6;
const MEMORY_TYPE: u64 = 0b111;
const PHYSICAL_PAGE: u64 = (1 << x86::PHYSICAL_ADDRESS_BITS) - x86::PAGE_SIZE;

/// What a write does.
#[derive(Clone, Copy)]
enum Write {
    Faults,
    Ignored,
    /// Changing any bit but these is a fault.
    Changes(u64),
    /// The same, for a control of speculation. It acts only under KVM, which holds the value then.
    Controls(u64),
    /// Only bit 0 may be set, and a read is a fault. It too acts only under KVM.
    Commands,
}

pub struct PlainMsrs(BTreeMap<u32, (u64, Write)>);

impl PlainMsrs {
    pub fn new(cpus: &Cpus) -> Self {
        use Write::{Changes, Commands, Controls, Faults, Ignored};

        let (clock, speculation) = (cpus.clock, cpus.model.speculation);
        let features = FEATURES_LOCKED | cpus.model.vmx.map_or(0, |_| VMX_ENABLED);
        let mut msrs = BTreeMap::from([
            (PLATFORM_ID, (0, Faults)),
            (FEATURE_CONTROL, (features, Faults)),
            (MICROCODE_REVISION, (1 << 32, Ignored)),
            (PLATFORM_INFO, (u64::from(clock.bus_ratio()) << 8, Faults)),
            (ARCH_CAPABILITIES, (speculation.arch_capabilities(), Faults)),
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
        if cpus.model.amd_signature.is_some() {
            msrs.insert(HARDWARE_CONFIGURATION, (TSC_AT_P0_RATE, Ignored));
            let zeros = [SYSTEM_CONFIGURATION, NORTHBRIDGE_CONFIGURATION, INTERRUPT_PENDING];
            msrs.extend(zeros.map(|index| (index, (0, Ignored))));
        }
        msrs.extend(speculation.controls().map(|(index, bits)| (index, (0, Controls(bits)))));
        msrs.extend(speculation.commands().map(|index| (index, (0, Commands))));
        Self(msrs)
    }

    /// Those whose values a hand-over must carry.
    pub fn shared_with_kvm(&mut self) -> Vec<(u32, &mut u64)> {
        let controls = self.0.iter_mut().filter(|(_, msr)| matches!(msr.1, Write::Controls(_)));
        controls.map(|(&index, (value, _))| (index, value)).collect()
    }

    pub fn read(&self, index: u32) -> Result<u64, GeneralProtection> {
        match self.0.get(&index) {
            None | Some((_, Write::Commands)) => Err(GeneralProtection),
            Some(&(value, _)) => Ok(value),
        }
    }

    pub fn write(&mut self, index: u32, new: u64) -> Result<(), GeneralProtection> {
        match self.0.get_mut(&index) {
            Some((_, Write::Ignored)) => {}
            Some((_, Write::Commands)) if new <= 1 => {}
            Some((value, Write::Changes(bits) | Write::Controls(bits)))
                if (*value ^ new) & !*bits == 0 =>
            {
                *value = new
            }
            _ => return Err(GeneralProtection),
        }
        Ok(())
    }
}
