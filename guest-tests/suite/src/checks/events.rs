//! Which events the driver takes, and who may have them.

use libc::{EACCES, EBUSY, EINVAL, EPERM};
use perf_event_open_sys::bindings as sys;
use perf_host::{Mapping, Scope};
use rustix::process::{DumpableBehavior, Resource, Rlimit, set_dumpable_behavior, setrlimit};
use rustix::thread::{Uid, set_thread_uid};

use crate::intel_pt::*;
use crate::result::{Context, ExpectError, TestResult, needs, require};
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
        require!(shown == format!("config:{bits}"), "format/{term} is {shown}");
    }
    let (ticks, crystal_ticks) = rates(0).tsc_ratio;
    let shown = system::read(&format!("{SYSFS}/tsc_art_ratio"))?;
    require!(shown == format!("{ticks}:{crystal_ticks}"), "tsc_art_ratio is {shown}");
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
    first.expect_numbers(100..200).map(drop)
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
    let tracer = EventSpec::USER.trace(|| count(0..100))?;
    let starts: Vec<_> = tracer
        .records_of(sys::PERF_RECORD_ITRACE_START)
        .map(|it| (it.word(0) >> 32) as u32)
        .collect();
    require!(starts == [system::thread_id()], "ITRACE_START names the threads {starts:?}");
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
    const PARANOID: &str = "/proc/sys/kernel/perf_event_paranoid";
    pmu()?;
    system::needs_file(PARANOID, "CONFIG_PROC_SYSCTL")?;
    system::write(PARANOID, "2")?;
    setrlimit(Resource::Memlock, Rlimit { current: Some(0), maximum: Some(0) })
        .context("limit locked memory")?;
    needs(set_thread_uid(Uid::from_raw(65534)).is_ok(), "CONFIG_MULTIUSER")?;
    set_dumpable_behavior(DumpableBehavior::Dumpable).context("read our own memory")?;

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
