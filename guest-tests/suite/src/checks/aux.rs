//! The AUX area: streams, snapshots and loss.

use std::hint::black_box;

use perf_event_open_sys::bindings as sys;
use perf_host::Event;

use crate::outcome::{Doing, Outcome, Stop, case, require};
use crate::records::attribute;
use crate::system::{PAGE, hog_the_cpu, switch_away, with_yielding_thread};
use crate::tracer::Shape;
use crate::unit::{self, NO_RETURN_COMPRESSION};
use crate::workload::{BYTES_PER_NUMBER, call_mark, count, mark};

/// More numbers than fill so many pages.
pub fn filling(pages: usize) -> u32 {
    (pages * PAGE / BYTES_PER_NUMBER) as u32
}

/// How many times the least trace a number takes. A unit need not compress returns, and the host source does not.
pub fn bulk() -> Outcome<u32> {
    const NUMBERS: u32 = 100;
    let is_compressed =
        Shape::USER.trace(|| count(0..NUMBERS))?.decode()?.packets("tip") < 10 * NUMBERS as usize;
    Ok(if is_compressed { 1 } else { 10 })
}

pub fn watermark() -> Outcome {
    const WATERMARK: u32 = 32 << 10;
    let bulk = bulk()?;
    let mut tracer = Shape { watermark: Some(WATERMARK), ..Shape::USER }.open()?;
    let wake_ups = tracer.stream(0..filling(100) / bulk, 300 / bulk)?;
    tracer.holds(0..filling(100) / bulk)?;
    let due = (tracer.position / u64::from(WATERMARK)) as usize;
    require!(
        (due - 1..=due + 1).contains(&wake_ups),
        "{due} watermarks passed, and the reader was woken {wake_ups} times"
    );
    Ok(())
}

pub fn sizes() -> Outcome {
    for pages in [4, 8, 32] {
        case(format_args!("{pages} pages"), || {
            let mut tracer = Shape { pages, ..Shape::USER }.open()?;
            tracer.stream(0..filling(3 * pages), 50)?;
            tracer.holds(0..filling(3 * pages))
        })?;
    }
    // These have no room for the kernel to carry on in.
    for pages in [1, 2] {
        case(format_args!("{pages} pages"), || {
            let mut tracer = Shape { pages, ..Shape::USER }.open()?;
            tracer.stream(0..filling(8), 50)?;
            let shown: usize =
                tracer.accounts_for(0..filling(8))?.numbers().iter().map(|it| it.len()).sum();
            require!(shown > filling(4) as usize, "only {shown} of {} numbers arrived", filling(8));
            Ok(())
        })?;
    }
    Ok(())
}

pub fn many_tables() -> Outcome {
    // A watermark of one page makes each page an entry, and a table holds some five hundred.
    let shape = Shape {
        pages: 1024,
        watermark: Some(PAGE as u32),
        ..Shape::with_config(NO_RETURN_COMPRESSION)
    };
    let mut tracer = shape.open()?;
    tracer.stream(0..56_000, 2000)?;
    require!(tracer.position > 1024 * PAGE as u64, "only {} bytes arrived", tracer.position);
    tracer.holds(0..56_000).map(drop)
}

pub fn on_and_off() -> Outcome {
    let mut tracer = Shape { pages: 8, ..Shape::USER }.open()?;
    for round in 0..200 {
        tracer.count(round * 23..(round + 1) * 23)?;
        count(900_000..900_005);
    }
    tracer.holds(0..200 * 23).map(drop)
}

pub fn snapshot() -> Outcome {
    let half = 50 / bulk()?;
    for pages in [1, 2, 16] {
        case(format_args!("{pages} pages"), || {
            let mut tracer = Shape::snapshot(pages).open()?;
            tracer.count(0..half)?;
            tracer.count(half..2 * half)?;
            tracer.holds(0..2 * half)
        })?;
    }
    Ok(())
}

pub fn wrapped_snapshot() -> Outcome {
    let bulk = bulk()?;
    for pages in [1, 2, 16] {
        case(format_args!("{pages} pages"), || {
            let (mut tracer, step) = (Shape::snapshot(pages).open()?, filling(pages) * 4 / 3);
            for end in [step, 2 * step, 3 * step] {
                tracer.count(end - step..end)?;
                tracer.decode()?.ending_at(end, (filling(pages) / 5 / bulk) as usize)?;
            }
            require!(tracer.truncations == 0, "a ring that is overwritten reports loss");
            Ok(())
        })?;
    }
    Ok(())
}

/// With nobody reading, the whole ring fills, and then the kernel says that it has stopped.
pub fn full_buffer() -> Outcome {
    for pages in [1, 2, 4, 16] {
        case(format_args!("{pages} pages"), || {
            let (mut tracer, size, step) = (
                Shape { pages, ..Shape::USER }.open()?,
                (pages * PAGE) as u64,
                filling(pages + 16),
            );
            for round in 0..3 {
                let (position, truncations) = (tracer.position, tracer.truncations);
                let earlier = tracer.aux_records().count();
                tracer.count(round * step..(round + 1) * step)?;
                // After a report of nothing, what comes is from a later lap.
                let first = tracer.aux_records().nth(earlier);
                let is_dropped = first.is_some_and(|aux| aux.size == 0);
                let delivered = if is_dropped { 0 } else { tracer.position - position };
                // If its PMI is late, a unit with one entry to a table stops at the end of a region,
                // which is as large as the watermark. That is loss, so the event may be disabled.
                let region = (size / 4).max(PAGE as u64);
                let least = if unit::has("topa_multiple_entries") {
                    size
                } else {
                    region - position % region
                };
                require!(
                    delivered >= least,
                    "a full ring of {size} bytes is reported as {delivered} bytes"
                );
                let is_reported =
                    tracer.truncations > truncations || !unit::has("topa_multiple_entries");
                require!(is_reported, "the ring filled, and no AUX record is marked TRUNCATED");
            }
            let decoded = tracer.accounts_for(0..3 * step)?;
            let starts: Vec<_> = decoded.numbers().iter().map(|it| it.start).collect();
            // A unit with one region may also leave a hole between the halves.
            let is_unbroken = starts.len() == 3 || !unit::has("topa_multiple_entries");
            require!(
                is_unbroken && [0, step, 2 * step].iter().all(|it| starts.contains(it)),
                "tracing did not recover: the trace shows {}",
                decoded.outline()
            );
            Ok(())
        })?;
    }
    Ok(())
}

pub fn slow_reader() -> Outcome {
    for (pages, chunk) in [(2, 1100), (4, 1300), (4, 2500), (16, 7000)] {
        case(format_args!("{pages} pages, read every {chunk} numbers"), || {
            let mut tracer = Shape::page_aligned_tail(pages).open()?;
            tracer.stream(0..6 * chunk, chunk)?;
            let decoded = tracer.accounts_for(0..6 * chunk)?;
            let last = decoded.numbers().last().map_or(0, |span| span.end);
            require!(
                decoded.spans.len() > 1 && last > 4 * chunk,
                "tracing did not recover: the trace shows {}",
                decoded.outline()
            );
            Ok(())
        })?;
    }
    case("4 pages, read only once", || (50..filling(4)).step_by(50).try_for_each(read_once))?;
    hog_the_cpu()?;
    case("1 page, with switches near its end", || (0..140).try_for_each(switch_near_the_end))?;
    // This comes last, so that its known bug hides no other.
    case("4 pages, with the tail inside the first", || {
        (0..4).try_for_each(restart_in_the_last_page)
    })
}

/// The reader frees all that it has read, as perf does. The unit is then started with less than a
/// page of room, which reaches round the end of the ring to that tail. The head is a further `step`
/// into the ring's last page each time.
fn restart_in_the_last_page(step: u64) -> Outcome {
    let mut tracer = Shape { pages: 4, ..Shape::USER }.open()?;
    tracer.count(0..2)?;
    let (start, mut next) = (3 * PAGE as u64 + tracer.position + 256 * step, 2);
    while tracer.head() < start && next < filling(4) {
        tracer.enable()?;
        count(next..next + 2);
        tracer.disable()?;
        next += 2;
    }
    tracer.count(next..next + filling(6))?;
    tracer.accounts_for(0..next + filling(6)).map(drop)
}

/// The reader takes a part of the first page, and the task is switched after `numbers`.
fn read_once(numbers: u32) -> Outcome {
    let mut tracer = Shape::page_aligned_tail(4).open()?;
    tracer.during(|tracer| {
        count(0..20);
        switch_away();
        tracer.collect()?;
        count(20..numbers);
        switch_away();
        count(numbers..filling(6));
        Ok(())
    })?;
    tracer.accounts_for(0..filling(6)).map(drop)
}

/// A task that comes back to its CPU may find any few bytes left. Each of `calls` takes some more.
fn switch_near_the_end(calls: u32) -> Outcome {
    let mut tracer = Shape { pages: 1, ..Shape::USER }.open()?;
    let (traced, switches) = with_yielding_thread(|| {
        tracer.during(|_| {
            (0..calls).for_each(|_| call_mark(black_box(0)));
            count(0..200);
            for number in 200..220 {
                count(number..number + 1);
                // With the extra system calls of `switch_away`, most units step over the last byte.
                std::thread::yield_now();
            }
            Ok(())
        })
    });
    traced?;
    require!(switches >= 20, "20 calls of sched_yield make {switches} switches");
    tracer.accounts_for(0..220).map(drop)
}

pub fn pause_and_resume() -> Outcome {
    const START_PAUSED: u32 = 1;
    const PAUSE: u32 = 2;
    const RESUME: u32 = 4;
    let shape =
        Shape { tune: |attr| attr.__bindgen_anon_5.aux_action = START_PAUSED, ..Shape::USER };
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    if shape.try_event()?.is_err() && crate::catalogue::version(&release) < [6, 13, 0] {
        return Err(Stop::Skip("needs AUX pause and resume, of Linux 6.13".into()));
    }
    let mut tracer = shape.open()?;
    let act_at = |number, action| {
        let mut attr = attribute(sys::PERF_TYPE_BREAKPOINT, 0, 1);
        attr.bp_type = sys::HW_BREAKPOINT_X;
        (attr.__bindgen_anon_3.bp_addr, attr.__bindgen_anon_4.bp_len) = (mark(number), 8);
        attr.__bindgen_anon_5.aux_action = action;
        Event::open(attr, shape.scope, Some(&tracer.event))
            .doing("open a breakpoint that steers the trace")
    };
    let _breakpoints = (act_at(0, RESUME)?, act_at(1, PAUSE)?);
    tracer.during(|_| {
        for round in 0..3 {
            count(900_000..900_010);
            call_mark(0);
            count(round * 50..(round + 1) * 50);
            call_mark(1);
        }
        Ok(())
    })?;
    tracer.holds(0..150).map(drop)
}
