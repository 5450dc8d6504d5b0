//! What the unit offers: CPUID leaf 0x14, and the controls that follow from it.

use x86::cpuid::Leaf;

use crate::spec::{Control, OutputFeatures, PacketFeatures, RangesAndPeriods};

const PACKETS: PacketFeatures = PacketFeatures::new().with_cr3_filter(true).with_mtc(true);

const OUTPUT: OutputFeatures = OutputFeatures::new()
    .with_topa(true)
    .with_topa_multiple_entries(true)
    .with_single_range(true)
    .with_linear_addresses(true);

/// The MTC frequencies are those of Intel's own parts.
const PERIODS: RangesAndPeriods =
    RangesAndPeriods::new().with_mtc_frequencies(1 | 1 << 3 | 1 << 6 | 1 << 9);

/// Every other control is reserved, or belongs to a feature that is not offered.
const CONTROLS: Control = Control::new()
    .with_trace(true)
    .with_os(true)
    .with_user(true)
    .with_cr3_filter(PACKETS.cr3_filter())
    .with_topa(OUTPUT.topa())
    .with_mtc(PACKETS.mtc())
    .with_mtc_frequency(0xF)
    .with_tsc(true)
    .with_disable_return_compression(true)
    .with_branches(true);

/// The period that PSBFreq 0 stands for.
pub(crate) const PSB_PERIOD: usize = 2048;

/// A subleaf of CPUID leaf 0x14. Bit 25 of EBX in leaf 7 announces the leaf.
pub fn cpuid(subleaf: u32) -> Leaf {
    match subleaf {
        0 => Leaf { eax: 1, ebx: PACKETS.into_bits(), ecx: OUTPUT.into_bits(), edx: 0 },
        1 => Leaf { eax: PERIODS.into_bits(), ..Leaf::default() },
        _ => Leaf::default(),
    }
}

/// Whether `control` asks only for what is offered.
pub(crate) fn offers(control: Control) -> bool {
    control.into_bits() & !CONTROLS.into_bits() == 0
        && PERIODS.mtc_frequencies() >> control.mtc_frequency() & 1 != 0
}
