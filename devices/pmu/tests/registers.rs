//! The PMU as Linux's driver uses it.

use ptvmm_pmu::{Pmu, cpuid, owns_msr};
use x86::GeneralProtection;

const TRACE_PMI: u64 = 1 << 55;

#[test]
fn cpuid_offers_four_counters_and_no_event() {
    let leaf = cpuid();
    assert_eq!([leaf.eax, leaf.ebx, leaf.ecx, leaf.edx], [0x0730_0405, 0x7F, 0, 0x8000]);
}

#[test]
fn it_owns_exactly_the_registers_it_can_read() {
    for index in 0..0x1000 {
        assert_eq!(Pmu::default().read_msr(index).is_ok(), owns_msr(index), "{index:#x}");
    }
}

#[test]
fn counters_take_a_signed_lower_half() {
    let mut pmu = Pmu::default();
    pmu.write_msr(0xC4, 0x1234_8000_0001).unwrap();
    assert_eq!([pmu.read_msr(0xC4), pmu.read_counter(3)], [Ok(0xFFFF_8000_0001); 2]);
    assert_eq!([pmu.read_counter(4), pmu.read_counter(1 << 30)], [Err(GeneralProtection); 2]);
}

#[test]
fn one_interrupt_is_sent_for_each_acknowledgement() {
    let mut pmu = Pmu::default();
    assert_eq!([pmu.raise_trace_pmi(), pmu.raise_trace_pmi()], [true, false]);
    pmu.write_msr(0x390, 1).unwrap();
    assert_eq!(pmu.read_msr(0x38E), Ok(TRACE_PMI));
    pmu.write_msr(0x390, TRACE_PMI).unwrap();
    assert_eq!(pmu.read_msr(0x38E), Ok(0));
    assert!(pmu.raise_trace_pmi());
}

#[test]
fn selected_counters_are_in_use() {
    let mut pmu = Pmu::default();
    pmu.write_msr(0x187, 0x10_003C).unwrap();
    assert_eq!(pmu.read_msr(0x392), Ok(1 << 63 | 0b10));
}
