//! The numbers of the MSRs (SDM vol. 4, "Architectural MSRs"). The trace unit, the PMU and VMX declare their own.

#![expect(missing_docs, reason = "the names are the SDM's")]

pub const TSC: u32 = 0x10;
pub const PLATFORM_ID: u32 = 0x17;
pub const APIC_BASE: u32 = 0x1B;
pub const FEATURE_CONTROL: u32 = 0x3A;
pub const TSC_ADJUST: u32 = 0x3B;
pub const SPEC_CTRL: u32 = 0x48;
pub const PRED_CMD: u32 = 0x49;
pub const MICROCODE_REVISION: u32 = 0x8B;
pub const PLATFORM_INFO: u32 = 0xCE;
pub const MTRR_CAPABILITIES: u32 = 0xFE;
pub const ARCH_CAPABILITIES: u32 = 0x10A;
pub const FLUSH_CMD: u32 = 0x10B;
pub const SYSENTER_CS: u32 = 0x174;
pub const SYSENTER_ESP: u32 = 0x175;
pub const SYSENTER_EIP: u32 = 0x176;
pub const MCG_CAPABILITIES: u32 = 0x179;
pub const MCG_STATUS: u32 = 0x17A;
pub const MISC_ENABLE: u32 = 0x1A0;
pub const DEBUG_CONTROL: u32 = 0x1D9;
pub const MTRR_FIRST_VARIABLE: u32 = 0x200;
pub const PAT: u32 = 0x277;
pub const MTRR_DEFAULT_TYPE: u32 = 0x2FF;
pub const TSC_DEADLINE: u32 = 0x6E0;
pub const FIRST_X2APIC_MSR: u32 = 0x800;
pub const LAST_X2APIC_MSR: u32 = 0x8FF;
pub const EFER: u32 = 0xC000_0080;
pub const STAR: u32 = 0xC000_0081;
pub const LSTAR: u32 = 0xC000_0082;
pub const CSTAR: u32 = 0xC000_0083;
pub const SYSCALL_MASK: u32 = 0xC000_0084;
pub const FS_BASE: u32 = 0xC000_0100;
pub const GS_BASE: u32 = 0xC000_0101;
pub const KERNEL_GS_BASE: u32 = 0xC000_0102;
pub const TSC_AUX: u32 = 0xC000_0103;
/// AMD's.
pub const VIRT_SPEC_CTRL: u32 = 0xC001_011F;
/// AMD's SYSCFG.
pub const SYSTEM_CONFIGURATION: u32 = 0xC001_0010;
/// AMD's HWCR.
pub const HARDWARE_CONFIGURATION: u32 = 0xC001_0015;
/// AMD's NB_CFG.
pub const NORTHBRIDGE_CONFIGURATION: u32 = 0xC001_001F;
/// AMD's, which Linux reads on families 0xF and 0x10.
pub const INTERRUPT_PENDING: u32 = 0xC001_0055;
