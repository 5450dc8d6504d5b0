//! The unit, driven through its MSRs. The rules that a guest can see for itself are checked by
//! the bare-metal guests.

mod backpressure;
mod perfmon;

use flow::ledger::{Cause, LossRecorder};
use flow::{Batch, Branch, Demand, Event, Kind, Outcomes, TraceContext};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use pt::packet::{Packet, Reader};
use ptvmm_intel_pt::{Clock, EncoderThreads, Features, IntelPt};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

const BASE: u32 = 0x560;
const MASK: u32 = 0x561;
const CTL: u32 = 0x570;
const STATUS: u32 = 0x571;

const TRACE: u64 = 1;
const OS_BRANCHES: u64 = 1 << 2 | 1 << 13;
const TOPA: u64 = 1 << 8;
const STOPPED: u64 = 1 << 5;

const END: u64 = 1;
const INT: u64 = 1 << 2;
const STOP: u64 = 1 << 4;
const ORDER_1: u64 = 1 << 6;

const PAGE: u64 = 4096;
const RAM_PAGES: u64 = 32;
const HERE: TraceContext = TraceContext { cpl: 0, ..TraceContext::flat(0x10_0000, 0) };

struct Fixture {
    memory: GuestMemoryMmap,
    unit: IntelPt<GuestMemoryMmap>,
    account: LossRecorder,
    jumps: u64,
}

impl Fixture {
    fn new() -> Self {
        Self::with(Features::ALL)
    }

    fn with(features: Features) -> Self {
        Self::with_ram(features, RAM_PAGES * PAGE)
    }

    fn with_ram(features: Features, size: u64) -> Self {
        let ranges = [(GuestAddress(0), size as usize)];
        let memory = GuestMemoryMmap::from_ranges(&ranges).unwrap();
        let clock = Clock { tsc_per_crystal_tick: 80, core_bus_ratio: 20 };
        let account = LossRecorder::default();
        let unit = IntelPt::new(memory.clone(), features, clock, account.clone());
        Self { unit, memory, account, jumps: 0 }
    }

    /// Traces to the tables in the first pages of RAM.
    fn tracing_to(tables: &[&[u64]]) -> Self {
        Self::new().trace_to(tables)
    }

    fn trace_to(mut self, tables: &[&[u64]]) -> Self {
        self.write_tables(tables);
        self.write(CTL, TRACE | OS_BRANCHES | TOPA);
        self
    }

    fn write_tables(&mut self, tables: &[&[u64]]) {
        for (page, table) in (0..).zip(tables) {
            for (index, entry) in (0..).zip(*table) {
                self.memory.write_obj(*entry, GuestAddress(page * PAGE + index * 8)).unwrap();
            }
        }
    }

    fn write(&mut self, index: u32, value: u64) {
        self.unit.write_msr(index, value, HERE, 0).unwrap();
    }

    fn read(&mut self, index: u32) -> u64 {
        self.unit.read_msr(index).unwrap()
    }

    /// Jumps to 0, 1, 2 and so on, which takes three bytes each.
    fn jump(&mut self, count: u64) {
        let targets = self.jumps..self.jumps + count;
        let branches: Vec<_> =
            targets.map(|n| Branch::new(Outcomes::NONE, Kind::Jump, n)).collect();
        self.jumps += count;
        let end = Event::At(self.jumps.saturating_sub(1));
        self.unit.flow(Batch { branches: &branches, end, tsc: 0 });
    }

    fn room(&self) -> u64 {
        if self.unit.demand().is_off() { 0 } else { self.unit.demand().room }
    }

    fn offset(&mut self) -> u64 {
        self.read(MASK) >> 32
    }

    /// How many jumps the pages hold, which must be whole packets and miss none.
    fn jumps_in(&self, pages: &[u64]) -> u64 {
        let mut bytes = vec![0; pages.len() * PAGE as usize];
        for (page, part) in pages.iter().zip(bytes.chunks_mut(PAGE as usize)) {
            self.memory.read_slice(part, GuestAddress(page * PAGE)).unwrap();
        }
        let mut reader = Reader::new(&bytes);
        let tips: Vec<_> = reader.by_ref().filter(|p| matches!(p, Packet::Tip(_))).collect();
        assert_eq!(reader.rest(), []);
        assert!(tips.iter().copied().eq((0..tips.len() as u64).map(Packet::Tip)));
        tips.len() as u64
    }
}

#[test]
fn the_stream_continues_across_regions_and_tables() {
    let mut fixture =
        Fixture::tracing_to(&[&[9 * PAGE, (4 * PAGE) | ORDER_1, PAGE | END], &[7 * PAGE, END]]);
    fixture.jump(4500);
    fixture.write(CTL, 0);
    assert_eq!(fixture.jumps_in(&[9, 4, 5, 7]), 4500);
    assert_eq!((fixture.read(BASE), fixture.read(MASK) as u32), (PAGE, 0x7F));
    assert!(!fixture.unit.take_pmi());
}

#[test]
fn room_runs_out_exactly_when_the_pmi_is_due() {
    let mut fixture =
        Fixture::tracing_to(&[&[4 * PAGE, 5 * PAGE, (6 * PAGE) | INT, 7 * PAGE, END]]);
    let index = |fixture: &mut Fixture| u64::from(fixture.read(MASK) as u32 >> 7);
    while index(&mut fixture) < 3 {
        assert_eq!(fixture.room(), (3 - index(&mut fixture)) * PAGE - fixture.offset());
        assert!(!fixture.unit.take_pmi());
        fixture.jump(1);
    }
    assert_eq!([fixture.unit.take_pmi(), fixture.unit.take_pmi()], [true, false]);
    assert_eq!(fixture.room(), 4 * PAGE - fixture.offset());
}

#[test]
fn a_stop_at_any_byte_leaves_whole_packets() {
    for start in PAGE - 80..PAGE {
        let mut fixture = Fixture::tracing_to(&[&[(4 * PAGE) | STOP, END]]);
        fixture.write(CTL, 0);
        fixture.memory.write_slice(&[0; PAGE as usize], GuestAddress(4 * PAGE)).unwrap();
        fixture.memory.write_slice(&[0xFF], GuestAddress(5 * PAGE - 1)).unwrap();
        fixture.write(MASK, start << 32);
        fixture.write(CTL, TRACE | OS_BRANCHES | TOPA);
        fixture.jump(100);
        assert_eq!(
            (fixture.read(STATUS) as u32 as u64, fixture.offset(), fixture.unit.demand()),
            (STOPPED, PAGE, Demand::OFF)
        );
        // The opening takes 39 bytes, and the first jump 5.
        assert_eq!(fixture.jumps_in(&[4]), (PAGE - start).saturating_sub(39 + 2) / 3);
    }
}

#[test]
fn the_ledger_has_each_stop_and_error_until_tracing_resumes() {
    let mut fixture = Fixture::tracing_to(&[&[(4 * PAGE) | STOP, END]]);
    fixture.jump(2000);
    for (tsc, pointers) in [(50, PAGE << 32), (80, 0)] {
        [(CTL, 0), (STATUS, 0), (MASK, pointers)]
            .into_iter()
            .for_each(|it| fixture.write(it.0, it.1));
        fixture.unit.write_msr(CTL, TRACE | OS_BRANCHES | TOPA, HERE, tsc).unwrap();
    }
    let gaps = fixture.account.stats().gaps;
    assert_eq!(
        gaps.iter().map(|gap| (gap.cause, gap.position, gap.began, gap.ended)).collect::<Vec<_>>(),
        [
            (Cause::GuestBufferFull, PAGE, 0, Some(50)),
            (Cause::GuestOutputError, PAGE, 50, Some(80))
        ]
    );
}

#[test]
fn a_single_entry_interrupts_once_and_before_it_stops() {
    let single_entry = || Fixture::with(Features::from_cpuid([1, 1, 0, 0]));
    let mut fixture = single_entry().trace_to(&[&[(4 * PAGE) | INT | STOP, END]]);
    let mut offsets = Vec::new();
    while fixture.room() > 0 {
        fixture.jump(1);
        offsets.extend(fixture.unit.take_pmi().then_some(fixture.offset()));
    }
    assert!(matches!(offsets[..], [3584..3600]), "{offsets:?}");
    for table in [&[4 * PAGE, 5 * PAGE, END][..], &[4 * PAGE, PAGE | END]] {
        assert_eq!(single_entry().trace_to(&[table]).read(STATUS), 1 << 4);
    }
    assert!(single_entry().unit.write_msr(CTL, TRACE, HERE, 0).is_err());
}

#[test]
fn only_a_short_ring_that_stops_needs_prompt_pmis() {
    let stop = (4 * PAGE) | STOP;
    for (table, needs) in [
        (&[stop, 5 * PAGE, END][..], true),
        (&[4 * PAGE, 5 * PAGE, END], false),
        (&[stop, (16 * PAGE) | 4 << 6, END], true),
        (&[stop, (32 * PAGE) | 5 << 6, END], false),
    ] {
        let fixture = Fixture::tracing_to(&[table]);
        assert_eq!(fixture.unit.request(CTL, TRACE | TOPA).unwrap().needs_prompt_pmis, needs);
    }
}

#[derive(Clone, Debug)]
enum Action {
    Write(u32, u64),
    Entry(u64, u64),
    Jump(u64),
}

/// Mostly plausible, so that tracing often gets under way.
fn action() -> impl Strategy<Value = Action> {
    let flags =
        prop::sample::select(&[0, 0, 0, END, INT, STOP, ORDER_1, 15 << 6, END | INT, 2][..]);
    let entry = (0..RAM_PAGES + 2, flags).prop_map(|(page, flags)| (page * PAGE) | flags);
    let control = prop::sample::select(&[0, TRACE, TRACE | TOPA][..]);
    prop_oneof![
        4 => (0..4u64, entry).prop_map(|(index, entry)| Action::Entry(index, entry)),
        4 => control.prop_map(|bits| Action::Write(CTL, bits | OS_BRANCHES)),
        4 => (0..3000u64).prop_map(Action::Jump),
        2 => Just(Action::Write(STATUS, 0)),
        2 => (0..4u64, 0..PAGE + 9).prop_map(|(index, at)| Action::Write(MASK, at << 32 | index << 7)),
        1 => (0..2u64).prop_map(|page| Action::Write(BASE, page * PAGE)),
        2 => (prop::sample::select(&[BASE, MASK, CTL, STATUS][..]), any::<i64>(), 0..64)
            .prop_map(|(index, value, shift)| Action::Write(index, (value >> shift) as u64)),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::with_cases(500)
    })]

    #[test]
    fn registers_stay_consistent_whatever_the_guest_does(
        actions in prop::collection::vec(action(), 0..60),
    ) {
        let mut fixture = Fixture::new();
        for action in actions {
            match action {
                Action::Write(index, value) => {
                    let registers = |fixture: &mut Fixture| [BASE, MASK, CTL, STATUS].map(|msr| fixture.read(msr));
                    let before = registers(&mut fixture);
                    if fixture.unit.write_msr(index, value, HERE, 0).is_err() {
                        prop_assert_eq!(registers(&mut fixture), before);
                    }
                }
                Action::Entry(index, entry) => {
                    fixture.memory.write_obj(entry, GuestAddress(index * 8)).unwrap();
                }
                Action::Jump(count) => fixture.jump(count),
            }
            let triggered = fixture.read(CTL) & TRACE != 0 && fixture.read(STATUS) >> 4 & 3 == 0;
            prop_assert_eq!(fixture.read(STATUS) & 4 != 0, triggered);
            prop_assert_eq!(fixture.room() > 0, triggered);
        }
    }
}

#[test]
fn threads_delay_trace_but_change_no_byte_register_or_pmi() {
    const REGION: u64 = 1 << 20;
    const ORDER_8: u64 = 8 << 6;
    let [without, with] = [false, true].map(|has_threads| {
        let mut fixture = Fixture::with_ram(Features::ALL, 3 * REGION);
        if has_threads {
            fixture.unit.use_threads(EncoderThreads::new().0);
        }
        let mut fixture =
            fixture.trace_to(&[&[REGION | ORDER_8 | INT, (2 * REGION) | ORDER_8 | STOP, END]]);
        let (mut seen, mut rooms) = (Vec::new(), Vec::new());
        for round in 0..1000 {
            fixture.jump(1000);
            rooms.push(fixture.room());
            let registers = (round % 97 == 0).then(|| [MASK, STATUS].map(|it| fixture.read(it)));
            seen.push((fixture.unit.take_pmi(), fixture.room() == 0, registers));
        }
        assert_eq!(fixture.read(STATUS) & STOPPED, STOPPED);
        let mut trace = vec![0; 2 * REGION as usize];
        fixture.memory.read_slice(&mut trace, GuestAddress(REGION)).unwrap();
        ((seen, trace), rooms)
    });
    assert!(with.0 == without.0 && with.1 != without.1);
}
