//! What the driver makes of things that hardware seldom does. The host injects them.

use std::path::Path;

use perf_host::Aux;

use super::aux::filling;
use crate::decode::Decoded;
use crate::outcome::{Outcome, case, needs, require};
use crate::system::{self, PAGE};
use crate::tracer::Shape;
use crate::unit;
use crate::workload::{count, counting};

/// The most trace from a start to the end of its first number.
const UP_TO_FIRST_NUMBER: u64 = 160;

/// Whatever is lost is reported, and the rest is in order.
pub fn loss_is_reported() -> Outcome {
    for pages in [2, 4, 32] {
        case(format_args!("{pages} pages"), || {
            let (mut tracer, step) =
                (Shape::page_aligned_tail(pages).open()?, filling(pages) * 2 / 3 + 1000);
            (0..8).try_for_each(|round| {
                tracer.stream(round * step..(round + 1) * step, 100).map(drop)
            })?;
            let numbers = tracer.accounts_for(0..8 * step)?.numbers();
            let is_shown = |round| numbers.iter().any(|span| span.contains(&(round * step)));
            // A kernel may report a whole ring as lost; `full_from_the_middle` holds that against it.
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
pub fn full_from_the_middle() -> Outcome {
    const PAGES: usize = 4;
    // A switch of tasks would deliver a part.
    system::hog_the_cpu()?;
    // With room left at the STOP, the driver would start again, and write a PSB+ before the
    // event is disabled. So the tail is put at the start of a region.
    let mut tracer = Shape::page_aligned_tail(PAGES).open()?;
    tracer.count(0..filling(1))?;
    tracer.count(0..filling(2 * PAGES))?;
    let offset = tracer.position as usize % (PAGES * PAGE);
    // A unit with one entry to a table stops at every region, and so always has room left.
    require!(
        offset.is_multiple_of(PAGE) || !unit::has("topa_multiple_entries"),
        "a full ring ends at offset {offset}, within a region"
    );
    let earlier = tracer.aux_records().count();
    tracer.count(0..filling(2 * PAGES))?;
    let first = tracer.aux_records().nth(earlier).map_or(0, |it| it.size);
    require!(first > 0, "a ring that is full from offset {offset} is reported as 0 bytes");
    Ok(())
}

pub fn spurious_pmis() -> Outcome {
    let mut tracer = Shape { pages: 16, ..Shape::USER }.open()?;
    tracer.stream(0..filling(40), 100)?;
    tracer.holds(0..filling(40)).map(drop)
}

pub fn overflows() -> Outcome {
    let mut tracer = Shape { pages: 16, ..Shape::USER }.open()?;
    tracer.stream(0..filling(40), 100)?;
    require!(tracer.accounts_for(0..filling(40))?.packets("ovf") > 0, "no OVF reached the reader");
    require!(tracer.truncations == 0, "an overflow is reported as a full ring");
    Ok(())
}

/// The unit stays off after an error until the driver clears that.
pub fn topa_errors() -> Outcome {
    let (mut tracer, step) = (Shape::USER.open()?, filling(12));
    for round in 0..6 {
        let earlier = tracer.aux_records().count();
        tracer.count(round * step..(round + 1) * step)?;
        let has_started = tracer.aux_records().nth(earlier).is_some_and(|aux| aux.size > 0);
        require!(has_started, "tracing did not recover: round {round} has no trace");
    }
    // Nothing marks an error, and any start of the unit may follow one. Each begins an AUX record, so
    // those are decoded apart. Else the parts of two numbers could spell a third.
    let trace = tracer.pieces.concat();
    let pieces: Vec<_> =
        tracer.aux_records().map(|aux| &trace[aux.offset as usize..aux.end() as usize]).collect();
    let decoded = Decoded::new(&pieces, 0, counting()).without_faults()?;
    // A start within a number costs that number, error or not.
    let is_cut = decoded.holes(0..6 * step)?.iter().any(|hole| hole.numbers.len() > 1);
    require!(is_cut, "no error cut the trace short");
    let is_shown =
        |round: &u32| decoded.numbers().iter().any(|span| span.contains(&(round * step)));
    let resumed = (0..6).filter(is_shown).count();
    // An error can also come before the first number.
    require!(resumed >= 5, "tracing did not recover: the trace shows {}", decoded.outline());
    Ok(())
}

/// The host sends a PMI at one instruction of the driver after another.
pub fn pmi_races() -> Outcome {
    needs(Path::new("/proc/kallsyms").exists(), "CONFIG_KALLSYMS")?;
    let mut tracer = Shape { pages: 8, ..Shape::USER }.open()?;
    (0..400).try_for_each(|round| tracer.count(round * 7..(round + 1) * 7))?;
    tracer.holds(0..400 * 7).map(drop)
}

/// The unit belongs to whoever started it, unless the driver takes it over properly.
pub fn enabled_at_boot() -> Outcome {
    unit::needs_pt()?;
    needs(
        Path::new("/sys/bus/event_source/devices/cpu").exists(),
        "CONFIG_PERF_EVENTS and CONFIG_CPU_SUP_INTEL",
    )?;
    if Path::new(unit::SYSFS).exists() {
        Shape::USER.trace(|| count(0..100))?.holds(0..100)?;
    }
    Ok(())
}
