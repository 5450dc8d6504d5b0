//! The controls, and the MSRs that say which of them exist (SDM vol. 3, "VMX Capability Reporting Facility").

use bitfield_struct::bitfield;
use x86::{Cr0, Cr4};

use super::VmxConfig;
use crate::step::CR4_SUPPORTED;

pub const REVISION: u32 = 1;

const CR0_FIXED: Cr0 =
    Cr0::from_bits(0).with_protection(true).with_numeric_error(true).with_paging(true);
pub const CR4_FIXED: Cr4 = Cr4::new().with_vmx(true);

/// An `unrestricted` guest may do without protection and paging.
pub fn has_fixed_bits(cr0: Cr0, unrestricted: bool) -> bool {
    !cr0.into_bits()
        & CR0_FIXED.with_protection(!unrestricted).with_paging(!unrestricted).into_bits()
        == 0
}

#[bitfield(u32)]
pub struct PinControls {
    pub interrupts_exit: bool,
    #[bits(2)]
    __: u8,
    pub nmis_exit: bool,
    __: bool,
    pub virtual_nmis: bool,
    #[bits(26)]
    __: u32,
}

/// A flag that names an instruction or a window makes that exit.
#[bitfield(u32)]
pub struct PrimaryControls {
    #[bits(2)]
    __: u8,
    pub interrupt_window: bool,
    pub offsets_tsc: bool,
    #[bits(3)]
    __: u8,
    pub hlt: bool,
    __: bool,
    pub invlpg: bool,
    pub mwait: bool,
    pub rdpmc: bool,
    pub rdtsc: bool,
    #[bits(2)]
    __: u8,
    pub cr3_load: bool,
    pub cr3_store: bool,
    #[bits(2)]
    __: u8,
    pub cr8_load: bool,
    pub cr8_store: bool,
    __: bool,
    pub nmi_window: bool,
    pub mov_dr: bool,
    pub io: bool,
    #[bits(3)]
    __: u8,
    pub has_msr_bitmaps: bool,
    pub monitor: bool,
    __: bool,
    pub has_secondary: bool,
}

#[bitfield(u32)]
pub struct SecondaryControls {
    __: bool,
    pub has_ept: bool,
    __: bool,
    pub has_rdtscp: bool,
    #[bits(3)]
    __: u8,
    pub unrestricted: bool,
    #[bits(24)]
    __: u32,
}

#[bitfield(u32)]
pub struct ExitControls {
    #[bits(2)]
    __: u8,
    pub saves_debug: bool,
    #[bits(6)]
    __: u8,
    pub long_mode: bool,
    #[bits(5)]
    __: u8,
    pub acknowledges_interrupt: bool,
    #[bits(2)]
    __: u8,
    pub saves_pat: bool,
    pub loads_pat: bool,
    pub saves_efer: bool,
    pub loads_efer: bool,
    #[bits(10)]
    __: u16,
}

#[bitfield(u32)]
pub struct EntryControls {
    #[bits(2)]
    __: u8,
    pub loads_debug: bool,
    #[bits(6)]
    __: u8,
    pub long_mode: bool,
    #[bits(4)]
    __: u8,
    pub loads_pat: bool,
    pub loads_efer: bool,
    __: u16,
}

/// The values that one word of controls may have.
#[derive(Clone, Copy)]
pub struct Allowed {
    required: u32,
    /// Optional, but shown as required to software that does not know the "true" MSRs.
    default1: u32,
    optional: u32,
}

impl Allowed {
    pub fn allows(self, value: u32) -> bool {
        value & !(self.default1 | self.optional) == self.required
    }

    fn msr(self, is_true: bool) -> u64 {
        let ones = self.required | if is_true { 0 } else { self.default1 };
        u64::from(self.required | self.default1 | self.optional) << 32 | u64::from(ones)
    }
}

// The numbers are the reserved bits that must be 1.
pub const ALLOWED_PIN: Allowed = Allowed {
    required: 0x16,
    default1: 0,
    optional: PinControls::new()
        .with_interrupts_exit(true)
        .with_nmis_exit(true)
        .with_virtual_nmis(true)
        .0,
};
#[rustfmt::skip]
pub const ALLOWED_PRIMARY: Allowed = Allowed {
    required: 0x0400_6172,
    default1: PrimaryControls::new().with_cr3_load(true).with_cr3_store(true).0,
    optional: PrimaryControls::new()
        .with_interrupt_window(true).with_nmi_window(true).with_offsets_tsc(true)
        .with_hlt(true).with_invlpg(true).with_mwait(true).with_monitor(true).with_rdpmc(true).with_rdtsc(true)
        .with_cr8_load(true).with_cr8_store(true).with_mov_dr(true).with_io(true)
        .with_has_msr_bitmaps(true).with_has_secondary(true).0,
};
pub const ALLOWED_SECONDARY: Allowed = Allowed {
    required: 0,
    default1: 0,
    optional: SecondaryControls::new()
        .with_has_ept(true)
        .with_has_rdtscp(true)
        .with_unrestricted(true)
        .0,
};
pub const ALLOWED_EXIT: Allowed = Allowed {
    required: 0x3_6DFB
        | ExitControls::new().with_long_mode(true).with_acknowledges_interrupt(true).0,
    default1: ExitControls::new().with_saves_debug(true).0,
    optional: ExitControls::new()
        .with_saves_pat(true)
        .with_loads_pat(true)
        .with_saves_efer(true)
        .with_loads_efer(true)
        .0,
};
pub const ALLOWED_ENTRY: Allowed = Allowed {
    required: 0x11FB,
    default1: EntryControls::new().with_loads_debug(true).0,
    optional: EntryControls::new()
        .with_long_mode(true)
        .with_loads_pat(true)
        .with_loads_efer(true)
        .0,
};

impl VmxConfig {
    pub(crate) fn read_msr(self, index: u32) -> Option<u64> {
        const PAGE_WRITE_BACK_AND_TRUE_MSRS: u64 = 4096 << 32 | 6 << 50 | 1 << 55;
        const STORES_LONG_MODE_AND_HALTS: u64 = 1 << 5 | 1 << 6;
        const HIGHEST_FIELD: u64 = 0x2A;
        // Four levels, write-back, pages of 2 MiB, and INVEPT of both kinds.
        const EPT: u64 = 1 << 6 | 1 << 14 | 1 << 16 | 1 << 20 | 1 << 25 | 1 << 26;
        const WORDS: [Allowed; 4] = [ALLOWED_PIN, ALLOWED_PRIMARY, ALLOWED_EXIT, ALLOWED_ENTRY];
        Some(match index {
            0x480 => PAGE_WRITE_BACK_AND_TRUE_MSRS | u64::from(REVISION),
            0x481..=0x484 => WORDS[index as usize - 0x481].msr(false),
            0x485 => STORES_LONG_MODE_AND_HALTS | u64::from(self.pt_in_vmx) << 14,
            0x486 => CR0_FIXED.into(),
            0x487 => u32::MAX.into(),
            0x488 => CR4_FIXED.into(),
            0x489 => CR4_SUPPORTED.with_vmx(true).into(),
            0x48A => HIGHEST_FIELD,
            0x48B => ALLOWED_SECONDARY.msr(false),
            0x48C => EPT,
            0x48D..=0x490 => WORDS[index as usize - 0x48D].msr(true),
            _ => return None,
        })
    }
}
