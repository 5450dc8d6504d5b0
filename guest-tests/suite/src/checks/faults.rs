//! How the driver handles faults that hardware seldom has. The host injects them.

use std::path::Path;

use perf_host::Aux;

use super::aux::numbers_to_fill;
use crate::decode::Decoded;
use crate::intel_pt;
use crate::result::{TestError, TestResult, case, needs, require};
use crate::system::{self, PAGE};
use crate::tracer::EventSpec;
use crate::workload::{count, count_address};

/// The most trace from a start to the end of its first number.
const UP_TO_FIRST_NUMBER: u64 = 160;

/// Whatever is lost is reported, and the rest is in order.
pub fn loss_is_reported() -> TestResult {
    super::aux::prevent_switches()?;
    for pages in [2, 4, 32] {
        case(format_args!("{pages} pages"), || {
            let (mut tracer, step) = (
                EventSpec::page_aligned_tail(pages).open()?,
                numbers_to_fill(pages) * 2 / 3 + 1000,
            );
            (0..8).try_for_each(|round| {
                tracer.stream(round * step..(round + 1) * step, 100).map(drop)
            })?;
            let numbers = tracer.expect_numbers_or_loss(0..8 * step)?.numbers();
            let is_shown = |round| numbers.iter().any(|span| span.contains(&(round * step)));
            // A kernel may report a whole ring as lost; `full_from_the_middle` fails it for that.
            // And a start just before a STOP ends before its first number does.
            let is_empty = |aux: &Aux| aux.size < UP_TO_FIRST_NUMBER && aux.flags != 0;
            let lost_rings = tracer.aux_records().filter(is_empty).count();
            let missing = (0..8).filter(|&round| !is_shown(round)).count();
            require!(
                missing <= lost_rings,
                "{missing} starts of the event are missing from the trace"
            );
            Ok(())
        })?;
    }
    Ok(())
}

/// For a PMI that comes only at the STOP. The ring fills from the start of a region that is not its first.
pub fn full_from_the_middle() -> TestResult {
    // A switch of tasks would deliver a part, and even a real-time task has one now and then.
    system::become_realtime()?;
    for _ in 0..100 {
        if fills_in_one_piece()? {
            return Ok(());
        }
    }
    Err(TestError::Skip("the ring never filled in one piece".into()))
}

fn fills_in_one_piece() -> TestResult<bool> {
    const PAGES: usize = 4;
    // With room left at the STOP, the driver would start again, and write a PSB+ before the
    // event is disabled. So the tail is put at the start of a region.
    let mut tracer = EventSpec::page_aligned_tail(PAGES).open()?;
    tracer.count(0..numbers_to_fill(1))?;
    tracer.count(0..numbers_to_fill(2 * PAGES))?;
    let (offset, has_one_entry) =
        (tracer.position as usize % (PAGES * PAGE), !intel_pt::has("topa_multiple_entries"));
    // A unit with one entry to a table stops at every region, and so always has room left.
    require!(
        offset.is_multiple_of(PAGE) || has_one_entry,
        "a full ring ends at offset {offset}, within a region"
    );
    let earlier = tracer.aux_records().count();
    tracer.count(0..numbers_to_fill(2 * PAGES))?;
    let first = tracer.aux_records().nth(earlier).filter(|it| it.size > 0);
    require!(first.is_some(), "a ring that is full from offset {offset} is reported as 0 bytes");
    Ok(has_one_entry || offset != 0 && first.is_some_and(|it| it.is_truncated()))
}

/// The smallest ring that the host source serves.
const STREAM_PAGES: usize = 32;

pub fn spurious_pmis() -> TestResult {
    let mut tracer = EventSpec { pages: STREAM_PAGES, ..EventSpec::USER }.open()?;
    tracer.stream(0..numbers_to_fill(STREAM_PAGES * 5 / 2), 100)?;
    tracer.expect_numbers(0..numbers_to_fill(STREAM_PAGES * 5 / 2)).map(drop)
}

pub fn overflows() -> TestResult {
    let mut tracer = EventSpec { pages: STREAM_PAGES, ..EventSpec::USER }.open()?;
    tracer.stream(0..numbers_to_fill(STREAM_PAGES * 5 / 2), 100)?;
    require!(
        tracer.expect_numbers_or_loss(0..numbers_to_fill(STREAM_PAGES * 5 / 2))?.packets("ovf") > 0,
        "no OVF reached the reader"
    );
    require!(tracer.truncations == 0, "an overflow is reported as a full ring");
    Ok(())
}

/// The unit stays off after an error until the driver clears that.
pub fn topa_errors() -> TestResult {
    let (mut tracer, step) = (EventSpec::USER.open()?, numbers_to_fill(12));
    for round in 0..6 {
        let earlier = tracer.aux_records().count();
        tracer.count(round * step..(round + 1) * step)?;
        let has_started = tracer.aux_records().nth(earlier).is_some_and(|aux| aux.size > 0);
        require!(has_started, "tracing did not recover: round {round} has no trace");
    }
    // Nothing marks an error, and any start of the unit may follow one. Each begins an AUX record, so
    // those are decoded apart. Else the parts of two numbers could join into a third.
    let trace = tracer.pieces.concat();
    let pieces: Vec<_> =
        tracer.aux_records().map(|aux| &trace[aux.offset as usize..aux.end() as usize]).collect();
    let decoded = Decoded::new(&pieces, 0, count_address()).expect_no_errors()?;
    // A start within a number costs that number, error or not.
    let is_cut = decoded.holes(0..6 * step)?.iter().any(|hole| hole.numbers.len() > 1);
    require!(is_cut, "no error cut the trace short");
    let is_shown =
        |round: &u32| decoded.numbers().iter().any(|span| span.contains(&(round * step)));
    let resumed = (0..6).filter(is_shown).count();
    // An error can also come before the first number.
    require!(resumed >= 5, "tracing did not recover: the trace shows {}", decoded.summary());
    Ok(())
}

/// The host sends a PMI at one instruction of the driver after another.
pub fn pmi_races() -> TestResult {
    needs(Path::new("/proc/kallsyms").exists(), "CONFIG_KALLSYMS")?;
    let mut tracer = EventSpec { pages: 8, ..EventSpec::USER }.open()?;
    (0..400).try_for_each(|round| tracer.count(round * 7..(round + 1) * 7))?;
    tracer.expect_numbers(0..400 * 7).map(drop)
}

/// The unit belongs to whoever started it, unless the driver takes it over properly.
pub fn enabled_at_boot() -> TestResult {
    intel_pt::needs_pt()?;
    needs(
        Path::new("/sys/bus/event_source/devices/cpu").exists(),
        "CONFIG_PERF_EVENTS and CONFIG_CPU_SUP_INTEL",
    )?;
    if Path::new(intel_pt::SYSFS).exists() {
        EventSpec::USER.trace(|| count(0..100))?.expect_numbers(0..100)?;
    }
    Ok(())
}
