//! The registers of architectural performance monitoring (SDM vol. 3, "Performance Monitoring").

use bitfield_struct::bitfield;

/// The number of general counters. Linux ignores a PMU with fewer than two.
pub const COUNTERS: usize = 4;

/// The number of fixed counters, where there are any.
pub const FIXED_COUNTERS: usize = 3;

/// The bit of ECX that makes RDPMC read a fixed counter.
pub const RDPMC_FIXED: u32 = 1 << 30;

/// The width of a counter.
pub const COUNTER_BITS: u8 = 48;

/// MSR indices.
pub mod msr {
    pub const PMC0: u32 = 0xC1;
    pub const LAST_PMC: u32 = PMC0 + super::COUNTERS as u32 - 1;
    pub const PERFEVTSEL0: u32 = 0x186;
    pub const LAST_PERFEVTSEL: u32 = PERFEVTSEL0 + super::COUNTERS as u32 - 1;
    pub const FIXED_CTR0: u32 = 0x309;
    pub const LAST_FIXED_CTR: u32 = FIXED_CTR0 + super::FIXED_COUNTERS as u32 - 1;
    pub const FIXED_CTR_CTRL: u32 = 0x38D;
    pub const GLOBAL_STATUS: u32 = 0x38E;
    pub const GLOBAL_CTRL: u32 = 0x38F;
    pub const GLOBAL_STATUS_RESET: u32 = 0x390;
    pub const GLOBAL_STATUS_SET: u32 = 0x391;
    pub const GLOBAL_INUSE: u32 = 0x392;
}

/// IA32_PERFEVTSELx. Its upper half is reserved.
#[bitfield(u32)]
pub struct EventSelect {
    pub event: u8,
    pub unit_mask: u8,
    pub user: bool,
    pub os: bool,
    pub edge: bool,
    pub pin_control: bool,
    pub interrupt: bool,
    pub any_thread: bool,
    pub enable: bool,
    pub invert: bool,
    pub counter_mask: u8,
}

/// One counter's four bits of IA32_FIXED_CTR_CTRL.
#[bitfield(u8)]
pub struct FixedControl {
    pub os: bool,
    pub user: bool,
    pub any_thread: bool,
    pub interrupt: bool,
    #[bits(4)]
    __: u8,
}

/// Where the fixed counters' bits begin in the global registers.
pub const FIRST_FIXED_BIT: usize = 32;

/// IA32_PERF_GLOBAL_STATUS, and the two registers that set and reset its bits.
#[bitfield(u64)]
pub struct GlobalStatus {
    /// A bit for each counter.
    #[bits(48)]
    pub overflows: u64,
    #[bits(7)]
    __: u8,
    /// A ToPA region with INT has filled.
    pub trace_pmi: bool,
    #[bits(2)]
    __: u8,
    pub lbr_frozen: bool,
    pub counters_frozen: bool,
    __: bool,
    pub uncore_overflow: bool,
    pub buffer_overflow: bool,
    pub condition_changed: bool,
}

/// IA32_PERF_GLOBAL_INUSE.
#[bitfield(u64)]
pub struct InUse {
    #[bits(63)]
    pub counters: u64,
    pub pmi: bool,
}

/// EAX of CPUID leaf 0xA.
#[bitfield(u32)]
pub struct Summary {
    pub version: u8,
    pub counters: u8,
    pub counter_bits: u8,
    /// How many bits of EBX say that an architectural event is unavailable.
    pub events: u8,
}

/// EDX of CPUID leaf 0xA.
#[bitfield(u32)]
pub struct FixedCounters {
    #[bits(5)]
    pub counters: u8,
    pub counter_bits: u8,
    #[bits(2)]
    __: u8,
    pub any_thread_deprecated: bool,
    __: u16,
}
