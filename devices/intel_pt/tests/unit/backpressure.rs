//! The pauses and early PMIs of a ring that is nearly full.

use std::time::Duration;

use super::*;

const RING: u64 = 4 << 20;
const USER: u64 = 1 << 3;
const QUARTER: u64 = RING / 4;

/// Traces to a ring of `size` bytes in regions of `region`, whose last entry has `flags`.
fn ring(size: u64, region: u64, flags: u64) -> Rig {
    let order = u64::from((region / PAGE).ilog2()) * ORDER_1;
    let mut table: Vec<_> = (0..size / region).map(|n| (QUARTER + n * region) | order).collect();
    *table.last_mut().unwrap() |= flags;
    table.push(END);
    let mut rig = Rig::with_ram(Features::ALL, QUARTER + RING);
    rig.unit.use_backpressure();
    let mut rig = rig.trace_to(&[&table]);
    rig.write(CTL, 0);
    rig.write(MASK, 0);
    let user = TraceContext { cpl: 3, ..HERE };
    rig.unit.write_msr(CTL, TRACE | OS_BRANCHES | USER | TOPA, user, 0).unwrap();
    rig
}

fn position(rig: &Rig, region: u64) -> u64 {
    (rig.read(MASK) as u32 >> 7) as u64 * region + rig.offset()
}

/// Runs as the software CPU does, for `bytes` or up to a STOP. Gives the place and length of each
/// pause, and whether a PMI followed it.
fn run(rig: &mut Rig, region: u64, bytes: u64) -> Vec<(u64, Duration, bool)> {
    let (mut pauses, end) = (Vec::new(), rig.jumps + bytes / 3);
    while rig.jumps < end && !rig.unit.demand().is_off() {
        rig.jump((rig.room() / 8).clamp(8, 2048));
        if let Some(pause) = rig.unit.pause() {
            rig.unit.resume(pause);
            pauses.push((position(rig, region), pause, rig.unit.take_pmi()));
        }
    }
    pauses
}

#[test]
fn without_a_reader_the_last_quarter_takes_four_seconds_and_then_output_stops() {
    let mut rig = ring(RING, QUARTER, INT | STOP);
    let pauses = run(&mut rig, QUARTER, 2 * RING);
    let (place, pause, asks_driver) = pauses[0];
    assert!((3 * QUARTER..3 * QUARTER + 64).contains(&place), "{place}");
    assert!(pause < Duration::from_micros(1) && asks_driver);
    assert!(pauses.is_sorted_by_key(|it| it.1));
    assert_eq!(pauses.iter().filter(|it| it.2).count(), 32);
    let total: Duration = pauses.iter().map(|it| it.1).sum();
    assert!((3900..=4100).contains(&total.as_millis()), "{total:?}");
    assert_eq!(u128::from(rig.account.statement().balance.stalled_ns), total.as_nanos());
    assert_eq!((rig.read(STATUS) & STOPPED, rig.unit.pause()), (STOPPED, None));
}

#[test]
fn pauses_end_when_the_driver_has_moved_the_stop() {
    let mut rig = ring(RING, QUARTER, INT | STOP);
    assert!(!run(&mut rig, QUARTER, 3 * QUARTER + QUARTER / 2).is_empty());
    rig.write(CTL, 0);
    let entry = |n: u64| ((n + 1) * QUARTER) | (8 * ORDER_1);
    let mut rig = rig.trace_to(&[&[entry(0), entry(1), entry(2) | INT | STOP, entry(3), END]]);
    assert_eq!(run(&mut rig, QUARTER, 2 * QUARTER), []);
}

#[test]
fn a_system_call_pauses_briefly_and_its_caller_in_full() {
    let mut rig = ring(RING, QUARTER, INT | STOP);
    run(&mut rig, QUARTER, 3 * QUARTER + QUARTER / 2);
    let go_to = |rig: &mut Rig, cpl| {
        rig.unit.flow(Batch {
            branches: &[],
            end: Event::FarJump(TraceContext { cpl, ..HERE }),
            tsc: 0,
        })
    };
    go_to(&mut rig, 0);
    let (_, in_kernel, _) = run(&mut rig, QUARTER, 3000).pop().unwrap();
    go_to(&mut rig, 3);
    assert_eq!(rig.unit.pause().unwrap().div_duration_f64(in_kernel).round(), 8.0);
}

#[test]
fn a_stop_is_found_beyond_hundreds_of_small_regions() {
    let mut rig = ring(RING, PAGE, INT | STOP);
    let pauses = run(&mut rig, PAGE, 2 * RING);
    assert!((RING - QUARTER..=RING - QUARTER / 5).contains(&pauses[0].0), "{:?}", pauses[0]);
}

#[test]
fn snapshots_small_rings_and_stops_without_a_pmi_are_left_as_on_hardware() {
    for (size, flags) in [(RING, 0), (RING, STOP), (64 << 10, INT | STOP)] {
        let mut rig = ring(size, size / 4, flags);
        rig.write(CTL, 0);
        assert!(rig.offset() < 100, "it is padded");
        rig.write(CTL, TRACE | OS_BRANCHES | TOPA);
        assert_eq!(run(&mut rig, size / 4, 2 * size), []);
    }
}

#[test]
fn no_trace_ends_within_the_first_page_of_a_region() {
    let mut rig = ring(RING, QUARTER, INT | STOP);
    rig.memory.write_slice(&[0xFF; PAGE as usize / 2], GuestAddress(QUARTER + PAGE / 2)).unwrap();
    rig.jump(10);
    rig.write(CTL, 0);
    assert_eq!((rig.offset(), rig.jumps_in(&[QUARTER / PAGE])), (PAGE, 10));
    rig.write(CTL, TRACE | OS_BRANCHES | TOPA);
    rig.write(CTL, 0);
    assert!(rig.offset() < PAGE + 100);
}
