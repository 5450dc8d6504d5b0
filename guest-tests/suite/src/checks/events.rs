//! Which events the driver takes, and who may have them.

use libc::{EACCES, EBUSY, EINVAL, ENOENT, EPERM};
use perf_event_open_sys::bindings as sys;
use perf_host::{Event, Mapping, Rings, Scope};

use crate::intel_pt::*;
use crate::records::{Fields, attribute};
use crate::result::{Context, ExpectError, TestResult, case, require, require_eq};
use crate::system::{self, PAGE};
use crate::tracer::EventSpec;
use crate::workload::count;

pub fn sysfs() -> TestResult {
    pmu()?;
    for (name, ..) in CAPABILITIES {
        let shown = match system::read(&format!("{SYSFS}/caps/{name}")) {
            // These two came with Linux 5.18.
            Err(_) if matches!(name, "event_trace" | "tnt_disable") => continue,
            shown => shown?,
        };
        require!(
            shown == format!("{:x}", capability(name)),
            "caps/{name} is {shown}, and CPUID says {:x}",
            capability(name)
        );
    }
    for (term, bits) in [
        ("pt", "0"),
        ("cyc", "1"),
        ("pwr_evt", "4"),
        ("fup_on_ptw", "5"),
        ("mtc", "9"),
        ("tsc", "10"),
        ("noretcomp", "11"),
        ("ptw", "12"),
        ("branch", "13"),
        ("mtc_period", "14-17"),
        ("cyc_thresh", "19-22"),
        ("psb_period", "24-27"),
    ] {
        let shown = system::read(&format!("{SYSFS}/format/{term}"))?;
        require_eq!(shown, format!("config:{bits}"), "format/{term}");
    }
    let (ticks, crystal_ticks) = rates(0).tsc_ratio;
    let shown = system::read(&format!("{SYSFS}/tsc_art_ratio"))?;
    require_eq!(shown, format!("{ticks}:{crystal_ticks}"), "tsc_art_ratio");
    let ranges = Some(capability("num_address_ranges")).filter(|&it| it > 0);
    // Some kernels hide the file if it would hold 0.
    let shown = system::read(&format!("{SYSFS}/nr_addr_filters")).ok().filter(|it| it != "0");
    require_eq!(shown, ranges.map(|it| it.to_string()), "nr_addr_filters");
    Ok(())
}

pub fn configs() -> TestResult {
    let mut cases = vec![
        (POWER_EVENTS, has("power_event_trace")),
        (EVENT_TRACE, has("event_trace")),
        (NO_TNT, has("tnt_disable")),
        (PTW, has("ptwrite")),
        (PTW | FUP_ON_PTW, has("ptwrite")),
        (FUP_ON_PTW, false),
        (BRANCH, false),
        (PASS_THROUGH | BRANCH, true),
    ];
    for n in 0..16u32 {
        let offers = |name| capability(name) >> n & 1 != 0;
        let value = u64::from(n);
        cases.extend([
            (MTC | value << MTC_PERIOD_SHIFT, has("mtc") && offers("mtc_periods")),
            (
                CYC | value << CYC_THRESHOLD_SHIFT,
                has("psb_cyc") && (n == 0 || offers("cycle_thresholds")),
            ),
            (value << PSB_PERIOD_SHIFT, n == 0 || has("psb_cyc") && offers("psb_periods")),
        ]);
    }
    // A period is checked even if its packet is off.
    cases.push((15 << MTC_PERIOD_SHIFT, capability("mtc_periods") >> 15 != 0));
    // The driver's own bits, and reserved ones.
    cases.extend([2, 3, 6, 7, 8, 18, 23, 28, 32, 36, 63].map(|bit| (1 << bit, false)));
    for (config, is_offered) in cases {
        let spec = EventSpec { pages: 2, data_pages: 1, ..EventSpec::with_config(config) };
        if is_offered {
            // The processor would refuse what the driver should have.
            spec.trace(|| ())?;
        } else {
            spec.try_event()?.must_fail_with(&[EINVAL], format_args!("config {config:#x}"))?;
        }
    }
    Ok(())
}

pub fn exclusive() -> TestResult {
    let whole_cpu = EventSpec { scope: Scope::whole_cpu(0), ..EventSpec::USER };
    let mut first = EventSpec::USER.open()?;
    EventSpec::USER.try_event()?.must_fail_with(&[EBUSY], "a second event on the task")?;
    whole_cpu.try_event()?.must_fail_with(&[EBUSY], "an event on a CPU beside one on a task")?;
    first.count(0..100)?;
    first.expect_numbers(0..100)?;
    drop(first);

    let mut first = whole_cpu.open()?;
    whole_cpu.try_event()?.must_fail_with(&[EBUSY], "a second event on the CPU")?;
    EventSpec::USER
        .try_event()?
        .must_fail_with(&[EBUSY], "an event on a task beside one on a CPU")?;
    first.count(100..200)?;
    first.expect_numbers(100..200)?;
    drop(first);

    let on_cpu = EventSpec { scope: Scope::this_thread_on(0), ..EventSpec::USER };
    for (one, other) in [(on_cpu, on_cpu), (on_cpu, EventSpec::USER), (EventSpec::USER, on_cpu)] {
        let _first = one.event()?;
        let what = format!("an event for CPU {} beside one for {}", other.scope.cpu, one.scope.cpu);
        other.try_event()?.must_fail_with(&[EBUSY], what)?;
    }
    // The kernel offers an event of an unknown type to every driver.
    let unknown = EventSpec { customize: |attr| attr.type_ = 0x7FFF, ..EventSpec::USER };
    unknown.try_event()?.must_fail_with(&[ENOENT], "an event of an unknown type")?;
    whole_cpu.event().map(drop)
}

pub fn mappings() -> TestResult {
    let inherited = EventSpec { customize: |attr| attr.set_inherit(1), ..EventSpec::USER };
    inherited
        .map(&inherited.event()?)
        .must_fail_with(&[EINVAL], "mapping an inherited event of a thread")?;
    let odd = EventSpec { pages: 3, ..EventSpec::USER };
    odd.map(&odd.event()?).must_fail_with(&[EINVAL], "an AUX ring of three pages")?;
    Mapping::new(&EventSpec::USER.event()?, 1, 1, true)
        .must_fail_with(&[EINVAL], "an AUX ring without a data ring")?;
    EventSpec { scope: Scope::this_thread_on(0), ..inherited }
        .trace(|| count(0..100))?
        .expect_numbers(0..100)
        .map(drop)
}

pub fn start_record() -> TestResult {
    let trace = || {
        let mut tracer = EventSpec::USER.trace(|| count(0..100))?;
        tracer.count(100..200)?;
        let starts = tracer.records_of(sys::PERF_RECORD_ITRACE_START);
        let starts: Vec<_> =
            starts.map(|it| (it.word(0) as u32, (it.word(0) >> 32) as u32, it.thread())).collect();
        let (process, thread) = (std::process::id(), system::thread_id());
        require_eq!(
            starts,
            [(process, thread, thread)],
            "the pid, tid and sample's tid in ITRACE_START"
        );
        let threads: Vec<_> = tracer.records_of(sys::PERF_RECORD_AUX).map(Fields::thread).collect();
        require_eq!(threads, vec![thread; threads.len()], "the threads of the AUX records");
        Ok(())
    };
    // The number of a thread differs from that of its process.
    std::thread::spawn(trace).join().expect("the thread does not panic")?;

    let mut attr = attribute(sys::PERF_TYPE_SOFTWARE, sys::PERF_COUNT_SW_DUMMY.into(), 1);
    attr.set_disabled(1);
    let other = Event::open(attr, Scope::THIS_THREAD, None).context("open a software event")?;
    let mut rings = Rings::map(&other, 1).context("map its ring")?;
    other.set_enabled(true).context("enable it")?;
    require_eq!(
        rings.take_record().map(|it| it.kind()),
        None,
        "the type of a software event's first record"
    );
    Ok(())
}

pub fn without_ring() -> TestResult {
    let (spec, event) = (EventSpec::USER, EventSpec::USER.event()?);
    let run = || {
        event.set_enabled(true).context("enable the event")?;
        count(1000..1100);
        system::switch_away();
        event.set_enabled(false).context("disable the event")
    };
    run()?;
    let mut rings = Rings::map(&event, 1).context("map the data ring")?;
    run()?;
    require_eq!(rings.aux_head(), 0, "aux_head without an AUX ring");
    rings.map_aux(&event, spec.pages, false).context("map the AUX ring")?;
    let mut tracer = spec.attach(event, rings)?;
    tracer.count(0..100)?;
    tracer.expect_numbers(0..100).map(drop)
}

pub fn restart() -> TestResult {
    for spec in [EventSpec::USER, EventSpec::snapshot(16)] {
        case(if spec.overwrite { "a snapshot" } else { "a stream" }, || {
            let mut tracer = spec.open()?;
            tracer.during(|tracer| {
                (0..10).try_for_each(|round| {
                    let (mut value, before) = ([0xFF; 8], tracer.head());
                    count(round * 10..(round + 1) * 10);
                    rustix::io::read(&tracer.event, &mut value).context("read the event")?;
                    require_eq!(value, [0; 8], "the event's count");
                    tracer.event.set_period(2).context("set the period")?;
                    require!(tracer.head() > before, "aux_head stays at {before} after a restart");
                    Ok(())
                })
            })?;
            tracer.expect_numbers(0..100)
        })?;
    }
    Ok(())
}

pub fn teardown() -> TestResult {
    for overwrite in [false, true] {
        let spec = EventSpec { pages: 4, overwrite, ..EventSpec::USER };
        let event = spec.event()?;
        let mut rings = spec.map(&event).context("map the rings")?;
        event.set_enabled(true).context("enable the event")?;
        count(0..100);
        rings.unmap_aux();
        // The freed pages are the next to be handed out.
        let mut fresh = vec![0x55u8; 64 * PAGE];
        count(0..5000);
        let is_intact = std::hint::black_box(&mut fresh).iter().all(|&byte| byte == 0x55);
        require!(is_intact, "trace went on into pages that were unmapped");
        drop((rings, event));

        let mut closed_while_enabled = spec.open()?;
        closed_while_enabled.enable()?;
        count(0..100);
    }
    EventSpec::USER.trace(|| count(0..100))?.expect_numbers(0..100).map(drop)
}

pub fn unprivileged() -> TestResult {
    pmu()?;
    system::become_user(65534)?;
    EventSpec { kernel: true, ..EventSpec::USER }
        .try_event()?
        .must_fail_with(&[EACCES], "tracing the kernel")?;
    EventSpec { scope: Scope::whole_cpu(0), ..EventSpec::USER }
        .try_event()?
        .must_fail_with(&[EACCES], "tracing a CPU")?;
    let huge = EventSpec { pages: 1024, ..EventSpec::USER };
    huge.map(&huge.event()?).must_fail_with(&[EPERM], "a ring beyond the locked-memory limit")?;
    EventSpec::USER.trace(|| count(0..100))?.expect_numbers(0..100).map(drop)
}
