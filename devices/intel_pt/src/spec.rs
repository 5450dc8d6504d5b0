//! The unit's registers and tables (SDM vol. 3, "Intel Processor Trace").

use bitfield_struct::bitfield;

/// MSR indices.
pub mod msr {
    pub const OUTPUT_BASE: u32 = 0x560;
    pub const OUTPUT_MASK_PTRS: u32 = 0x561;
    pub const CTL: u32 = 0x570;
    pub const STATUS: u32 = 0x571;
    pub const CR3_MATCH: u32 = 0x572;
    pub const ADDR0_A: u32 = 0x580;
    pub const ADDR3_B: u32 = 0x587;
}

/// The unit's MSRs, by their names in the SDM less "IA32_".
pub const REGISTERS: [(&str, u32); 13] = [
    ("RTIT_CTL", msr::CTL),
    ("RTIT_STATUS", msr::STATUS),
    ("RTIT_OUTPUT_BASE", msr::OUTPUT_BASE),
    ("RTIT_OUTPUT_MASK_PTRS", msr::OUTPUT_MASK_PTRS),
    ("RTIT_CR3_MATCH", msr::CR3_MATCH),
    ("RTIT_ADDR0_A", msr::ADDR0_A),
    ("RTIT_ADDR0_B", msr::ADDR0_A + 1),
    ("RTIT_ADDR1_A", msr::ADDR0_A + 2),
    ("RTIT_ADDR1_B", msr::ADDR0_A + 3),
    ("RTIT_ADDR2_A", msr::ADDR0_A + 4),
    ("RTIT_ADDR2_B", msr::ADDR0_A + 5),
    ("RTIT_ADDR3_A", msr::ADDR0_A + 6),
    ("RTIT_ADDR3_B", msr::ADDR3_B),
];

/// The name of one of the unit's MSRs.
pub fn register_name(index: u32) -> &'static str {
    REGISTERS.iter().find(|it| it.1 == index).map_or("an unknown MSR", |it| it.0)
}

/// IA32_RTIT_CTL.
#[bitfield(u64)]
#[derive(PartialEq, Eq)]
pub struct Control {
    pub trace: bool,
    pub cyc: bool,
    pub os: bool,
    pub user: bool,
    pub power_events: bool,
    pub fup_on_ptwrite: bool,
    pub fabric: bool,
    pub cr3_filter: bool,
    pub topa: bool,
    pub mtc: bool,
    pub tsc: bool,
    pub disable_return_compression: bool,
    pub ptwrite: bool,
    pub branches: bool,
    #[bits(4)]
    pub mtc_frequency: u8,
    __: bool,
    #[bits(4)]
    pub cyc_threshold: u8,
    __: bool,
    #[bits(4)]
    pub psb_frequency: u8,
    #[bits(3)]
    __: u8,
    pub event_trace: bool,
    pub address_ranges: u16,
    #[bits(7)]
    __: u8,
    pub disable_tnt: bool,
    __: u8,
}

impl Control {
    pub fn range_use(self, range: usize) -> RangeUse {
        match self.address_ranges() >> (4 * range) & 0xF {
            0 => RangeUse::None,
            1 => RangeUse::Filter,
            2 => RangeUse::Stop,
            _ => RangeUse::Reserved,
        }
    }

    /// The fewest cycles that a CYC packet reports.
    pub fn least_cycles(self) -> u16 {
        (1 << self.cyc_threshold()) >> 1
    }

    /// The bytes between two PSBs.
    pub fn psb_period(self) -> usize {
        2048 << self.psb_frequency()
    }
}

/// ADDRn_CFG.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RangeUse {
    None,
    Filter,
    Stop,
    Reserved,
}

/// IA32_RTIT_STATUS.
#[bitfield(u64)]
pub struct Status {
    pub filter: bool,
    pub context: bool,
    pub trigger: bool,
    __: bool,
    pub error: bool,
    pub stopped: bool,
    #[bits(26)]
    __: u32,
    #[bits(17)]
    pub packet_byte_count: u32,
    #[bits(15)]
    __: u16,
}

impl Status {
    pub const MAX_PACKET_BYTE_COUNT: u32 = (1 << Self::PACKET_BYTE_COUNT_BITS) - 1;
}

/// The bits of IA32_RTIT_OUTPUT_BASE that are not reserved.
pub const OUTPUT_BASE_BITS: u64 = (1 << x86::PHYSICAL_ADDRESS_BITS) - (1 << 7);

/// The bits of IA32_RTIT_CR3_MATCH that are not reserved.
pub const CR3_MATCH_BITS: u64 = !0x1F;

/// IA32_RTIT_OUTPUT_MASK_PTRS.
#[bitfield(u64)]
pub struct MaskPointers {
    /// Always all ones.
    #[bits(7, default = 0x7F)]
    pub lower_mask: u8,
    /// The index of the ToPA entry, or the rest of the single range's mask.
    #[bits(25)]
    pub mask_or_index: u32,
    /// Where in the region the next byte goes.
    pub offset: u32,
}

impl MaskPointers {
    /// The start of the next ToPA entry. The index wraps.
    pub fn next_entry(self) -> Self {
        Self::new().with_mask_or_index((self.mask_or_index() + 1) % (1 << Self::MASK_OR_INDEX_BITS))
    }
}

/// An entry of a table of physical addresses (ToPA).
#[bitfield(u64)]
pub struct TopaEntry {
    /// The entry names the next table instead of a region.
    pub end: bool,
    __: bool,
    /// Filling the region raises a PMI.
    pub interrupt: bool,
    __: bool,
    /// Filling the region stops the trace.
    pub stop: bool,
    __: bool,
    /// The region is 4 KiB shifted left by this much.
    #[bits(4)]
    pub order: u8,
    #[bits(2)]
    __: u8,
    #[bits(40)]
    pub page: u64,
    #[bits(12)]
    __: u16,
}

impl TopaEntry {
    pub fn has_reserved_bits(self) -> bool {
        let defined = Self::new()
            .with_end(self.end())
            .with_interrupt(self.interrupt())
            .with_stop(self.stop())
            .with_order(self.order())
            .with_page(self.page());
        defined.0 != self.0 || self.address() >> x86::PHYSICAL_ADDRESS_BITS != 0
    }

    pub fn address(self) -> u64 {
        self.page() * x86::PAGE_SIZE
    }

    pub fn size(self) -> u64 {
        x86::PAGE_SIZE << self.order()
    }
}

/// EBX of CPUID leaf 0x14, subleaf 0.
#[bitfield(u32)]
pub struct PacketFeatures {
    pub cr3_filter: bool,
    pub psb_and_cyc: bool,
    pub address_filters: bool,
    pub mtc: bool,
    pub ptwrite: bool,
    pub power_events: bool,
    pub pmi_preservation: bool,
    pub event_trace: bool,
    pub disable_tnt: bool,
    #[bits(23)]
    __: u32,
}

/// ECX of CPUID leaf 0x14, subleaf 0.
#[bitfield(u32)]
pub struct OutputFeatures {
    pub topa: bool,
    pub topa_multiple_entries: bool,
    pub single_range: bool,
    pub fabric: bool,
    #[bits(27)]
    __: u32,
    /// Addresses in packets include the base of CS.
    pub linear_addresses: bool,
}

/// EAX of CPUID leaf 0x14, subleaf 1.
#[bitfield(u32)]
pub struct RangesAndPeriods {
    #[bits(3)]
    pub address_ranges: u8,
    #[bits(13)]
    __: u16,
    /// Bit n is set if MTCFreq may be n.
    pub mtc_frequencies: u16,
}

/// EBX of CPUID leaf 0x14, subleaf 1.
#[bitfield(u32)]
pub struct Periods {
    /// Bit n is set if CycThresh may be n.
    pub cyc_thresholds: u16,
    /// Bit n is set if PSBFreq may be n.
    pub psb_frequencies: u16,
}
