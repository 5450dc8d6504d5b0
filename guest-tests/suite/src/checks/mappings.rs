//! Which AUX mappings the kernel takes, how long they last, and what they count as.

use std::sync::atomic::Ordering::Relaxed;

use libc::{EBUSY, EINVAL, ENOMEM, EOPNOTSUPP, EPERM};
use perf_host::{Event, Scope};
use rustix::mm::MapFlags;

use super::samples::page_faults;
use crate::pages::{Pages, READ_WRITE};
use crate::result::{Context, ExpectError, TestResult, case, require, require_eq};
use crate::system::{self, PAGE};
use crate::tracer::EventSpec;
use crate::workload::count;

/// Maps the control page and a data ring of two pages.
fn base_of(event: &Event) -> TestResult<Pages> {
    Pages::of_event(event, 0, 3).context("map the data ring")
}

fn map_aux(event: &Event, base: &Pages, first: usize, pages: usize) -> std::io::Result<Pages> {
    base.set_aux_area(first, pages);
    Pages::of_event(event, first, pages)
}

/// How far the head moves while `event` is enabled and `work` runs.
fn traced_bytes(event: &Event, base: &Pages, work: impl FnOnce()) -> TestResult<u64> {
    let before = base.aux_head();
    event.set_enabled(true).context("enable the event")?;
    work();
    event.set_enabled(false).context("disable the event").map(|()| base.aux_head() - before)
}

pub fn refusals() -> TestResult {
    let event = EventSpec::USER.event()?;
    let base = base_of(&event)?;
    let refuse = |[claimed_first, claimed_pages, first, pages]: [usize; 4], error| {
        base.set_aux_area(claimed_first, claimed_pages);
        Pages::of_event(&event, first, pages).must_fail_with(
            &[error],
            format_args!("a mapping of {pages} pages at {first}, for an AUX area of {claimed_pages} at {claimed_first},"),
        )
    };
    for wrong in
        [[2, 2, 2, 2], [3, 2, 4, 2], [4, 2, 3, 2], [3, 2, 3, 4], [3, 4, 3, 2], [3, 6, 3, 6]]
    {
        refuse(wrong, EINVAL)?;
    }
    for huge in [1 << 22, 1 << 31, 1 << 32] {
        refuse([3, huge, 3, huge], ENOMEM)?;
    }
    base.set_aux_area(3, 2);
    Pages::of_file(&event, [3, 2], READ_WRITE, MapFlags::PRIVATE)
        .must_fail_with(&[EINVAL], "a private mapping")?;
    let aux = map_aux(&event, &base, 5, 2).context("map an AUX ring after a gap")?;
    require!(
        aux.words().iter().all(|it| it.load(Relaxed) == 0),
        "a new AUX ring should be zero, and is not"
    );
    for other in [[3, 2, 3, 2], [5, 4, 5, 4], [5, 1, 5, 1]] {
        case("beside a ring of 2 pages at 5", || refuse(other, EINVAL))?;
    }
    Pages::of_event(&event, 0, 5)
        .must_fail_with(&[EINVAL], "a second data ring, of another size")?;
    require!(traced_bytes(&event, &base, || count(0..10))? > 0, "aux_head does not move");

    let other =
        Event::open(page_faults(), Scope::THIS_THREAD, None).context("open a software event")?;
    map_aux(&other, &base_of(&other)?, 3, 2)
        .must_fail_with(&[EOPNOTSUPP], "an AUX ring of a software event")
}

pub fn lifetime() -> TestResult {
    const TRACE: u64 = 1000;
    let event = EventSpec::USER.event()?;
    let base = base_of(&event)?;
    let work = || crate::workload::pad(TRACE as usize);
    for pages in [4, 8] {
        let first =
            map_aux(&event, &base, 3, pages).context(format_args!("map {pages} AUX pages"))?;
        let mut second = map_aux(&event, &base, 3, pages).context("map them again")?;
        let (mut moved, start) = (Ok(()), base.aux_head() as usize / 8 + 1);
        let traced = traced_bytes(&event, &base, || {
            drop(first);
            moved = second.relocate();
            drop(base_of(&event));
            // A child gets no copy of either mapping, and so unmaps none.
            _ = system::in_child(|| ());
            work();
        })?;
        moved.context("move a mapping")?;
        require!(
            traced > TRACE,
            "with one of two mappings left, {traced} of {TRACE} bytes are traced"
        );
        let is_written = second.words()[start..start + 16].iter().any(|it| it.load(Relaxed) != 0);
        require!(is_written, "the trace is not in the mapping that is left");
        let traced = traced_bytes(&event, &base, || {
            drop(second);
            work();
        })?;
        require!(traced < TRACE, "{traced} bytes are traced after the last mapping has gone");
    }
    drop(base);

    case("with only the AUX ring mapped", || {
        let base = base_of(&event)?;
        require_eq!(base.aux_head(), 0, "aux_head in a new data ring");
        let aux = map_aux(&event, &base, 3, 4).context("map the AUX ring")?;
        drop(base);
        event.set_enabled(true).context("enable the event")?;
        work();
        event.set_enabled(false).context("disable the event")?;
        require!(base_of(&event)?.aux_head() > TRACE, "the trace stops");
        drop(aux);
        Ok(())
    })?;
    Pages::of_event(&event, 0, 5)
        .context("map a data ring of another size, after the last has gone")
        .map(drop)
}

pub fn whole() -> TestResult {
    let event = EventSpec::USER.event()?;
    let mut base = base_of(&event)?;
    let mut aux = map_aux(&event, &base, 3, 4).context("map the AUX ring")?;
    aux.split().must_fail_with(&[EINVAL], "splitting the AUX ring's mapping")?;
    base.split().must_fail_with(&[EINVAL], "splitting the data ring's mapping")
}

pub fn accounting() -> TestResult {
    const FREE_PAGES: u64 = 129;
    let allowance = system::read("/proc/sys/kernel/perf_event_mlock_kb");
    crate::result::needs(
        allowance.is_ok_and(|it| it == (FREE_PAGES * 4).to_string()),
        "CONFIG_PROC_SYSCTL, and perf_event_mlock_kb at 516",
    )?;
    system::become_user(65533)?;
    let event = EventSpec::USER.event()?;
    let pinned = || system::figure("/proc/self/status", "VmPin:").map(|it| it * 1024 / PAGE as u64);
    // Were anything not given back, or given back twice, a later round would show it.
    for round in 0..3 {
        for (data_pages, pages, beyond) in [(64, 64, 0), (128, 1, 1), (64, 128, 64)] {
            case(format_args!("round {round}, {data_pages} and {pages} pages"), || {
                let spec = EventSpec { data_pages, pages, ..EventSpec::USER };
                if beyond > 0 {
                    system::limit_locked_pages(beyond - 1)?;
                    spec.map(&event).must_fail_with(&[EPERM], "one page beyond the limit")?;
                }
                system::limit_locked_pages(beyond)?;
                let rings = spec.map(&event).context("map rings up to the limit")?;
                require_eq!(pinned()?, beyond as u64, "VmPin in pages");
                drop(rings);
                require_eq!(pinned()?, 0, "VmPin after the rings have gone");
                Ok(())
            })?;
        }
    }
    Ok(())
}

/// A PT event on another task, which never runs it. It is there for its rings.
fn ring_owner(spec: EventSpec) -> TestResult<Event> {
    EventSpec { scope: Scope { pid: 1, cpu: 0 }, ..spec }.event()
}

const REDIRECTED: EventSpec = EventSpec { scope: Scope::this_thread_on(0), ..EventSpec::USER };

/// An event with only a data ring, which lasts as long as the pages.
fn event_without_aux() -> TestResult<(Event, Pages)> {
    let event = Event::open(page_faults(), REDIRECTED.scope, None);
    let event = event.context("open a software event")?;
    base_of(&event).map(|ring| (event, ring))
}

pub fn redirected() -> TestResult {
    // A switch would meet the bug that the next test is for.
    system::become_realtime()?;
    let (event, owner) = (REDIRECTED.event()?, ring_owner(REDIRECTED)?);
    event.set_output(&owner).must_fail_with(&[EINVAL], "output to an event without a ring")?;
    let rings = REDIRECTED.map(&owner).context("map the rings")?;
    owner
        .set_output(&event)
        .must_fail_with(&[EINVAL, EBUSY], "output from an event that is mapped")?;
    event.set_output(&owner).context("set the output")?;
    let mut tracer = REDIRECTED.attach(event, rings)?;
    tracer.count(0..100)?;

    // Setting the output ends the trace in the old ring, and the event starts again at its next switch.
    let (dummy, _ring) = event_without_aux()?;
    tracer.during(|tracer| {
        count(100..200);
        tracer.event.set_output(&dummy).context("set the output elsewhere")?;
        count(900_000..900_100);
        Ok(())
    })?;
    tracer.event.set_output(&owner).context("set the output back")?;
    tracer.count(200..300)?;
    tracer.expect_numbers(0..300)?;

    // Its trace ends when the other event's AUX ring goes.
    tracer.enable()?;
    tracer.rings.unmap_aux();
    let head = tracer.head();
    count(0..100);
    tracer.disable()?;
    require_eq!(tracer.head(), head, "aux_head after the AUX ring has gone");
    Ok(())
}

pub fn redirected_at_a_switch() -> TestResult {
    let (event, owner) = (REDIRECTED.event()?, ring_owner(REDIRECTED)?);
    let rings = REDIRECTED.map(&owner).context("map the rings")?;
    let (dummy, _ring) = event_without_aux()?;
    let mut tracer = REDIRECTED.attach(event, rings)?;
    system::under_preemption(1500, || {
        tracer.event.set_output(&owner).context("set the output")?;
        tracer.during(|it| it.event.set_output(&dummy).context("set the output elsewhere"))
    })
}

pub fn through_redirection() -> TestResult {
    let spec = EventSpec { scope: Scope::this_thread_on(0), ..EventSpec::USER };
    let (event, owner) = (spec.event()?, ring_owner(spec)?);
    let base = base_of(&owner)?;
    event.set_output(&owner).context("set the output")?;
    if let Ok(_aux) = map_aux(&event, &base, 3, 4) {
        require!(traced_bytes(&event, &base, || count(0..10))? > 0, "aux_head does not move");
    }
    Ok(())
}
