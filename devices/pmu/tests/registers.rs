//! The PMU as Linux's driver uses it.

use flow::{Batch, Branch, Event, Kind, Outcomes, TraceContext};
use ptvmm_pmu::{Pmu, cpuid, owns_msr};
use x86::GeneralProtection;

const TRACE_PMI: u64 = 1 << 55;

#[test]
fn cpuid_offers_events_and_fixed_counters_only_if_they_count() {
    let words = |counts| [cpuid(counts)].map(|leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx])[0];
    assert_eq!(words(true), [0x0730_0405, 0, 7, 0x8603]);
    assert_eq!(words(false), [0x0730_0405, 0x7F, 0, 0x8000]);
    assert_eq!(Pmu::without_events().read_counter(1 << 30), Err(GeneralProtection));
}

#[test]
fn it_owns_exactly_the_registers_it_can_read() {
    for index in 0..0x1000 {
        assert_eq!(Pmu::new(80).read_msr(index).is_ok(), owns_msr(index), "{index:#x}");
    }
}

#[test]
fn counters_take_a_signed_lower_half() {
    let mut pmu = Pmu::new(80);
    pmu.write_msr(0xC4, 0x1234_8000_0001, 0).unwrap();
    assert_eq!([pmu.read_msr(0xC4), pmu.read_counter(3)], [Ok(0xFFFF_8000_0001); 2]);
    assert_eq!([pmu.read_counter(4), pmu.read_counter(1 << 30 | 3)], [Err(GeneralProtection); 2]);
}

#[test]
fn one_interrupt_is_sent_for_each_acknowledgement() {
    let mut pmu = Pmu::new(80);
    assert_eq!([pmu.raise_trace_pmi(), pmu.raise_trace_pmi()], [true, false]);
    pmu.write_msr(0x390, 1, 0).unwrap();
    assert_eq!(pmu.read_msr(0x38E), Ok(TRACE_PMI));
    pmu.write_msr(0x390, TRACE_PMI, 0).unwrap();
    assert_eq!(pmu.read_msr(0x38E), Ok(0));
    assert!(pmu.raise_trace_pmi());
}

#[test]
fn selected_counters_are_in_use() {
    let mut pmu = Pmu::new(80);
    pmu.write_msr(0x187, 0x10_003C, 0).unwrap();
    assert_eq!(pmu.read_msr(0x392), Ok(1 << 63 | 0b10));
}

const USER: u64 = 1 << 16;
const KERNEL: u64 = 1 << 17;
const INTERRUPT: u64 = 1 << 20;
const ENABLE: u64 = 1 << 22;

fn enter_user(pmu: &mut Pmu, tsc: u64) {
    let branches = [Branch::new(Outcomes::NONE, Kind::Conditional, 0).with_instructions(2)];
    assert!(!pmu.flow(&Batch {
        branches: &branches,
        end: Event::FarJump(TraceContext::flat(1, 0)),
        tsc
    }));
}

#[test]
fn each_event_counts_at_the_levels_of_its_masks() {
    let not_taken = Outcomes::NONE.then(false);
    let branches = [
        Branch::new(not_taken.then(true), Kind::Conditional, 8).with_instructions(5),
        Branch::new(not_taken, Kind::Conditional, 8).with_instructions(2),
        Branch::new(Outcomes::NONE, Kind::Call, 8).with_instructions(1),
        Branch::new(Outcomes::NONE, Kind::Jump, 8),
        Branch::new(Outcomes::NONE, Kind::Call, 8).with_instructions(1),
        Branch::new(Outcomes::NONE, Kind::Conditional, 8),
    ];
    for (event, kernel, user) in
        [(0x3C, 160, 800), (0x13C, 2, 10), (0xC0, 2, 9), (0xC4, 1, 6), (0xC5, 0, 1), (0x412E, 0, 0)]
    {
        let mut pmu = Pmu::new(80);
        pmu.write_msr(0x186, event | ENABLE | KERNEL, 0).unwrap();
        pmu.write_msr(0x187, event | ENABLE | USER, 0).unwrap();
        enter_user(&mut pmu, 160);
        pmu.wake(8000);
        assert!(!pmu.flow(&Batch { branches: &branches, end: Event::At(8), tsc: 8800 }));
        assert_eq!([0, 1].map(|n| pmu.read_counter(n).unwrap()), [kernel, user], "{event:#x}");
    }
}

#[test]
fn batches_end_where_a_counter_overflows() {
    let fixed = [(0x309, (1 << 48) - 40), (0x38D, 0b1010), (0x38F, 1 << 32)];
    let general = [(0xC1, -40i64 as u64), (0x186, 0xC0 | ENABLE | USER | INTERRUPT), (0x38F, 1)];
    for writes in [fixed, general] {
        let mut pmu = Pmu::new(80);
        writes.into_iter().for_each(|(index, value)| pmu.write_msr(index, value, 0).unwrap());
        assert_eq!(pmu.demand().instructions, u64::MAX);
        enter_user(&mut pmu, 0);
        for (left, instructions, overflows) in [(40, 39, false), (1, 1, true)] {
            assert_eq!(pmu.demand().instructions, left);
            let record = Branch::new(Outcomes::NONE, Kind::Call, 8).with_instructions(instructions);
            assert_eq!(
                pmu.flow(&Batch { branches: &[record], end: Event::At(8), tsc: 0 }),
                overflows
            );
        }
        assert_eq!([pmu.read_msr(writes[0].0), pmu.read_msr(0x38E)], [Ok(0), Ok(writes[2].1)]);
    }
}

#[test]
fn user_cycles_overflow_in_user_code() {
    let mut pmu = Pmu::new(80);
    pmu.write_msr(0xC1, -100i64 as u64, 0).unwrap();
    pmu.write_msr(0x186, 0x3C | ENABLE | USER | INTERRUPT, 0).unwrap();
    enter_user(&mut pmu, 0);
    assert!(!pmu.flow(&Batch {
        branches: &[],
        end: Event::FarJump(TraceContext::flat(!0, 0)),
        tsc: 130
    }));
    enter_user(&mut pmu, 1000);
    assert!(pmu.flow(&Batch { branches: &[], end: Event::At(1), tsc: 1005 }));
    assert_eq!(pmu.read_counter(0), Ok(35));
}
