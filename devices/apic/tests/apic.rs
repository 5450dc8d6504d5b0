//! The APICs as a guest sees them. The numbers are the SDM's, not the crate's.

use std::thread;

use ptvmm_apic::{ApicBus, IoApic, LocalApic, MpState, Msi};
use x86::GeneralProtection;

const BASE: u32 = 0x1B;
const DEADLINE: u32 = 0x6E0;
const TPR: u32 = 0x808;
const PPR: u32 = 0x80A;
const EOI: u32 = 0x80B;
const SPURIOUS: u32 = 0x80F;
const ESR: u32 = 0x828;
const ICR: u32 = 0x830;
const LVT_TIMER: u32 = 0x832;
const LVT_PMI: u32 = 0x834;
const INITIAL_COUNT: u32 = 0x838;
const CURRENT_COUNT: u32 = 0x839;
const DIVIDE: u32 = 0x83E;
const SELF_IPI: u32 = 0x83F;

const MASKED: u64 = 1 << 16;
const CRYSTAL_RATIO: u32 = 100;

fn xapic(bus: &ApicBus, id: u8) -> LocalApic {
    let mut apic = LocalApic::new(bus, id, CRYSTAL_RATIO, thread::current());
    apic.write_mmio(0xFEE0_00F0, 0x1FF, 0);
    apic
}

fn x2apic(bus: &ApicBus, id: u8) -> LocalApic {
    let mut apic = xapic(bus, id);
    write(&mut apic, &[(BASE, 0xFEE0_0C00)]);
    apic
}

fn single_x2apic(writes: &[(u32, u64)]) -> LocalApic {
    let mut apic = x2apic(&ApicBus::new(1), 0);
    write(&mut apic, writes);
    apic
}

fn write(apic: &mut LocalApic, writes: &[(u32, u64)]) {
    for &(index, value) in writes {
        assert_eq!(apic.write_msr(index, value, 0), Ok(()), "{index:#x} = {value:#x}");
    }
}

/// Takes an interrupt at time `now`, and ends it.
fn serve(apic: &mut LocalApic, now: u64) -> Option<u8> {
    let vector = apic.take_interrupt(|| now)?;
    apic.write_mmio(0xFEE0_00B0, 0, now);
    Some(vector)
}

#[test]
fn only_a_higher_class_interrupts_a_handler() {
    let mut apic = single_x2apic(&[(SELF_IPI, 0x31), (SELF_IPI, 0x42)]);
    assert_eq!(apic.take_interrupt(|| 0), Some(0x42));
    assert_eq!(apic.read_msr(PPR, 0), Ok(0x40));
    assert_eq!([0x812, 0x821].map(|index| apic.read_msr(index, 0)), [Ok(1 << 2), Ok(1 << 0x11)]);

    write(&mut apic, &[(SELF_IPI, 0x4F)]);
    assert_eq!(apic.take_interrupt(|| 0), None);
    write(&mut apic, &[(SELF_IPI, 0x50)]);
    assert_eq!([serve(&mut apic, 0), serve(&mut apic, 0)], [Some(0x50), None]);
    write(&mut apic, &[(EOI, 0)]);
    assert_eq!([0; 3].map(|now| serve(&mut apic, now)), [Some(0x4F), Some(0x31), None]);
}

#[test]
fn the_task_priority_is_cr8_and_holds_interrupts_back() {
    let mut apic = single_x2apic(&[(TPR, 0x45), (SELF_IPI, 0x4F)]);
    assert_eq!((apic.cr8(), apic.has_interrupt(0)), (4, false));
    apic.set_cr8(3);
    assert_eq!((apic.read_msr(TPR, 0), serve(&mut apic, 0)), (Ok(0x30), Some(0x4F)));
}

#[test]
fn a_one_shot_timer_counts_down_at_every_divisor() {
    for (divide, divisor) in [(0, 2), (1, 4), (2, 8), (3, 16), (8, 32), (9, 64), (10, 128), (11, 1)]
    {
        let mut apic = single_x2apic(&[(LVT_TIMER, 0x20), (DIVIDE, divide), (INITIAL_COUNT, 10)]);
        let tick = divisor * u64::from(CRYSTAL_RATIO);
        assert_eq!(apic.read_msr(CURRENT_COUNT, 3 * tick), Ok(7));
        let taken = [10 * tick - 1, 10 * tick, 99 * tick].map(|now| serve(&mut apic, now));
        assert_eq!(taken, [None, Some(0x20), None]);
        assert_eq!(apic.read_msr(CURRENT_COUNT, 99 * tick), Ok(0));
    }
}

#[test]
fn a_periodic_timer_keeps_its_phase_when_served_late() {
    let mut apic = single_x2apic(&[(LVT_TIMER, 0x2_0020), (DIVIDE, 11), (INITIAL_COUNT, 10)]);
    assert_eq!([serve(&mut apic, 3500), serve(&mut apic, 3500)], [Some(0x20), None]);
    assert_eq!(apic.next_timer(), Some(4000));
}

#[test]
fn a_deadline_fires_once_and_only_in_its_mode() {
    let mut apic = single_x2apic(&[(LVT_TIMER, 0x20), (DEADLINE, 500)]);
    assert_eq!(apic.next_timer(), None);

    write(&mut apic, &[(LVT_TIMER, 0x4_0020), (DEADLINE, 500), (INITIAL_COUNT, 1)]);
    assert_eq!((apic.read_msr(DEADLINE, 499), serve(&mut apic, 499)), (Ok(500), None));
    assert_eq!((apic.read_msr(DEADLINE, 500), serve(&mut apic, 500)), (Ok(0), Some(0x20)));

    write(&mut apic, &[(DEADLINE, 900), (LVT_TIMER, 0x20)]);
    assert_eq!(serve(&mut apic, 1000), None);
}

#[test]
fn a_pmi_masks_its_own_entry() {
    let mut apic = single_x2apic(&[(LVT_PMI, 0x400)]);
    apic.raise_pmi();
    assert_eq!((apic.take_nmi(), apic.read_msr(LVT_PMI, 0)), (true, Ok(MASKED | 0x400)));
    apic.raise_pmi();
    assert!(!apic.take_nmi());
    write(&mut apic, &[(LVT_PMI, 0x33)]);
    apic.raise_pmi();
    assert_eq!((apic.take_nmi(), serve(&mut apic, 0)), (false, Some(0x33)));
}

#[test]
fn a_software_disabled_apic_masks_its_entries_and_takes_only_nmis() {
    let mut apic = single_x2apic(&[(LVT_TIMER, 0x20), (SPURIOUS, 0xFF), (LVT_PMI, 0x400)]);
    assert_eq!(apic.read_msr(LVT_TIMER, 0), Ok(MASKED | 0x20));
    assert_eq!(apic.read_msr(LVT_PMI, 0), Ok(MASKED | 0x400));
    write(&mut apic, &[(SELF_IPI, 0x40), (ICR, 0x400)]);
    assert_eq!((serve(&mut apic, 0), apic.take_nmi()), (None, true));
}

#[test]
fn an_illegal_vector_is_an_error() {
    let mut apic = single_x2apic(&[(0x837, 0xFE), (ICR, 0x4_0005)]);
    assert_eq!((apic.read_msr(ESR, 0), serve(&mut apic, 0)), (Ok(0), Some(0xFE)));
    write(&mut apic, &[(ESR, 0)]);
    assert_eq!(apic.read_msr(ESR, 0), Ok(0x60));
}

#[test]
fn x2apic_accesses_that_fault() {
    assert_eq!(xapic(&ApicBus::new(1), 0).read_msr(TPR, 0), Err(GeneralProtection));
    let mut apic = single_x2apic(&[]);
    assert!(!apic.has_address(0xFEE0_0000));
    for index in [0x800, EOI, 0x80E, 0x831, SELF_IPI, 0x8FF] {
        assert_eq!(apic.read_msr(index, 0), Err(GeneralProtection), "{index:#x}");
    }
    let read_only = [0x802, 0x803, PPR, 0x80D, 0x810, CURRENT_COUNT].map(|index| (index, 0));
    let reserved = [(EOI, 1), (ESR, 1), (TPR, 0x100), (INITIAL_COUNT, 1 << 32), (DIVIDE, 4)];
    let bases = [0xFEE0_0800, 0xFEE0_0400, 0xFEE0_0C01, 1 << 40 | 0xC00].map(|it| (BASE, it));
    for (index, value) in read_only.into_iter().chain(reserved).chain(bases) {
        assert_eq!(
            apic.write_msr(index, value, 0),
            Err(GeneralProtection),
            "{index:#x} {value:#x}"
        );
    }
}

#[test]
fn x2apic_ipis_reach_their_destinations() {
    let bus = ApicBus::new(18);
    let mut apics: Vec<_> = (0..18).map(|id| x2apic(&bus, id)).collect();
    for (command, expected) in [
        (2 << 32, vec![2]),
        (99 << 32, vec![]),
        (0x0000_0005 << 32 | 0x800, vec![0, 2]),
        (0x0001_0002 << 32 | 0x800, vec![17]),
        (0xFFFF_FFFF << 32, (0..18).collect()),
        (0x4_0000, vec![0]),
        (0x8_0000, (0..18).collect()),
        (0xC_0000, (1..18).collect()),
    ] {
        write(&mut apics[0], &[(ICR, command | 0x40)]);
        let reached: Vec<_> = (0..18).filter(|&id| serve(&mut apics[id], 0).is_some()).collect();
        assert_eq!(reached, expected, "{command:#x}");
    }
}

#[test]
fn msis_follow_the_flat_and_the_cluster_model() {
    let bus = ApicBus::new(2);
    let mut apics = [0, 1].map(|id| xapic(&bus, id));
    for (format, address, data, expected) in [
        (0xF, 0xFEE0_1000, 0x40, [false, true]),
        (0xF, 0xFEEF_F000, 0x40, [true, true]),
        (0xF, 0xFEE0_3004, 0x40, [true, true]),
        (0xF, 0xFEE0_3004, 0x140, [true, false]),
        (0x0, 0xFEE2_3004, 0x40, [false, true]),
        (0xF, 0xFED0_0000, 0x40, [false, false]),
    ] {
        for (apic, logical_id) in apics.iter_mut().zip([0x11, 0x22]) {
            apic.write_mmio(0xFEE0_00D0, logical_id << 24, 0);
            apic.write_mmio(0xFEE0_00E0, format << 28, 0);
        }
        bus.send_msi(Msi { address, data });
        assert_eq!(apics.each_mut().map(|apic| serve(apic, 0).is_some()), expected, "{address:#x}");
    }
}

#[test]
fn an_msi_from_another_thread_wakes_the_owner() {
    let bus = ApicBus::new(1);
    let mut apic = x2apic(&bus, 0);
    for vector in 16..=255 {
        thread::scope(|scope| {
            scope.spawn(|| bus.send_msi(Msi { address: 0xFEE0_0000, data: vector.into() }));
            while !apic.has_interrupt(0) {
                thread::park();
            }
        });
        assert_eq!(serve(&mut apic, 0), Some(vector));
    }
}

#[test]
fn the_io_apic_turns_an_unmasked_pin_into_a_message() {
    let mut io_apic = IoApic::default();
    assert_eq!(io_apic.message(4), None);
    for (register, value, read_back) in
        [(0x01, 0, 0x17_0011), (0x19, u32::MAX >> 6, 3 << 24), (0x18, 0x5930, 0x930), (0x40, 1, 0)]
    {
        io_apic.write(0, register);
        io_apic.write(0x10, value);
        assert_eq!(io_apic.read(0x10), read_back, "{register:#x}");
    }
    assert_eq!(io_apic.message(4), Some(Msi { address: 0xFEE0_3004, data: 0x130 }));
    assert_eq!(io_apic.message(24), None);
}

#[test]
fn no_sequence_of_accesses_panics_or_delivers_an_exception_vector() {
    let mut seed = 1u64;
    let mut random = || {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (seed ^ seed >> 32) >> (seed >> 58)
    };
    let mut apic = xapic(&ApicBus::new(1), 0);
    for _ in 0..500_000 {
        let (register, value, now) = (random() % 0x48, random(), random());
        match random() % 64 {
            1 => _ = apic.write_msr(BASE, 0xFEE0_0000 | value & 0xC00, now),
            2..6 => _ = apic.write_msr(DEADLINE, value, now),
            6..8 => apic.raise_pmi(),
            8..16 => _ = apic.read_msr(0x800 + register as u32, now),
            16..24 => _ = apic.read_mmio(register * 16, now),
            24..44 => _ = apic.write_msr(0x800 + register as u32, value, now),
            _ => apic.write_mmio(register * 16, value as u32, now),
        }
        assert!(apic.take_interrupt(|| now).is_none_or(|vector| vector >= 16));
    }
}

#[test]
fn a_second_processor_runs_from_the_first_startup_after_each_init() {
    const TO_SECOND: u64 = 1 << 32;
    const INIT: u64 = TO_SECOND | 0xC500;
    const END_OF_INIT: u64 = TO_SECOND | 0x8500;
    const STARTUP: u64 = TO_SECOND | 0x600;
    let bus = ApicBus::new(2);
    let (mut first, mut second) = (x2apic(&bus, 0), x2apic(&bus, 1));
    assert_eq!((first.mp_state(), second.mp_state()), (MpState::Running, MpState::Waiting));
    for page in [0x98, 0x9A] {
        write(&mut second, &[(TPR, 0x20)]);
        write(&mut first, &[(ICR, STARTUP | 1), (ICR, INIT)]);
        assert_eq!(second.mp_state(), MpState::Waiting);
        assert_eq!(second.read_msr(TPR, 0), Ok(0));
        write(&mut first, &[(ICR, STARTUP | page), (ICR, STARTUP | 2), (ICR, END_OF_INIT)]);
        assert!(bus.has_posted());
        assert_eq!(second.mp_state(), MpState::StartingAt(page as u8));
        second.started();
        write(&mut first, &[(ICR, STARTUP | 3)]);
        assert_eq!(second.mp_state(), MpState::Running);
    }
}

#[test]
fn a_snapshot_keeps_interrupts_and_timers_under_way() {
    for (timer, fires_at) in [
        ([(LVT_TIMER, 0x4_0040), (DEADLINE, 9000)], 9000),
        ([(LVT_TIMER, 0x40), (INITIAL_COUNT, 10)], 2000),
    ] {
        let mut old = single_x2apic(
            &[&timer[..], &[(TPR, 0x20), (SELF_IPI, 0xE0), (SELF_IPI, 0x30)]].concat(),
        );
        assert_eq!(old.take_interrupt(|| 0), Some(0xE0));
        let snapshot = old.save(1000);
        let mut new = LocalApic::new(&ApicBus::new(1), 0, CRYSTAL_RATIO, thread::current());
        new.restore(&snapshot, 1000);
        assert_eq!((new.save(1000), new.next_timer()), (snapshot, Some(fires_at)));
        assert_eq!(new.take_interrupt(|| 1000), None);
        write(&mut new, &[(EOI, 0)]);
        assert_eq!([serve(&mut new, 1000), serve(&mut new, fires_at)], [Some(0x30), Some(0x40)]);
    }
}
