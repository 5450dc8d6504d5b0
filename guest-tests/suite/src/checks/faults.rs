//! What the driver makes of things that hardware seldom does. The host injects them.

use std::path::Path;

use super::aux::filling;
use crate::outcome::{Outcome, case, needs, require};
use crate::tracer::Shape;
use crate::unit;
use crate::workload::count;

/// Whatever is lost is reported, and the rest is in order.
pub fn loss_is_reported() -> Outcome {
    for pages in [2, 4, 32] {
        case(format_args!("{pages} pages"), || {
            let (mut tracer, step) =
                (Shape { pages, ..Shape::USER }.open()?, filling(pages) * 2 / 3 + 1000);
            (0..8).try_for_each(|round| {
                tracer.stream(round * step..(round + 1) * step, 100).map(drop)
            })?;
            let numbers = tracer.accounts_for(0..8 * step)?.numbers();
            let is_shown = |round| numbers.iter().any(|span| span.contains(&(round * step)));
            require!((0..8).all(is_shown), "a start of the event is missing from the trace");
            Ok(())
        })?;
    }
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
    (0..6).try_for_each(|round| tracer.count(round * step..(round + 1) * step))?;
    let decoded = tracer.decode()?;
    require!(decoded.holes(0..6 * step)? > 0, "no error cut the trace short");
    let resumed = (0..6)
        .filter(|round| decoded.numbers().iter().any(|span| span.contains(&(round * step))))
        .count();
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
    needs(
        Path::new("/sys/bus/event_source/devices/cpu").exists(),
        "CONFIG_PERF_EVENTS and CONFIG_CPU_SUP_INTEL",
    )?;
    if Path::new(unit::SYSFS).exists() {
        Shape::USER.trace(|| count(0..100))?.holds(0..100)?;
    }
    Ok(())
}
