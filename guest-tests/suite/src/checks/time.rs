//! Time in a trace agrees with the kernel's clocks and with its other records.

use std::thread::sleep;
use std::time::Duration;

use libc::EINVAL;
use perf_event_open_sys::bindings as sys;
use perf_host::Event;
use pt::packet::{Packet, Reader};

use crate::intel_pt::{CYC, MTC, MTC_PERIOD_SHIFT, SYSFS, TSC, has};
use crate::records::{Fields, attribute};
use crate::result::{Context, ExpectError, TestResult, case, require, require_eq};
use crate::system::{self, raw_nanoseconds};
use crate::tracer::{EventSpec, Tracer};
use crate::workload::count;

/// The time, on perf's clock, at which each span of numbers begins.
pub fn span_times(tracer: &Tracer) -> TestResult<Vec<u64>> {
    let decoded = tracer.decode()?;
    require!(!decoded.time_goes_back, "time goes back in the trace");
    decoded.spans.iter().map(|span| tracer.perf_time(span.tsc)).collect()
}

pub fn sleep_decodes() -> TestResult {
    const WITH_MTC: u64 = TSC | MTC | 3 << MTC_PERIOD_SHIFT;
    for (config, packet, is_offered) in
        [(TSC, "tsc", true), (WITH_MTC, "mtc", has("mtc")), (WITH_MTC | CYC, "cyc", has("psb_cyc"))]
    {
        case(packet, || {
            if !is_offered {
                return EventSpec::with_config(config)
                    .try_event()?
                    .must_fail_with(&[EINVAL], "the event");
            }
            let mut clock = [0; 4];
            let tracer = EventSpec::with_config(config).trace(|| {
                clock[0] = raw_nanoseconds();
                count(0..500);
                clock[1] = raw_nanoseconds();
                sleep(Duration::from_millis(50));
                clock[2] = raw_nanoseconds();
                count(1000..1500);
                clock[3] = raw_nanoseconds();
            })?;
            require!(tracer.decode()?.packets(packet) > 0, "the trace has no such packet");
            let times = span_times(&tracer)?;
            require!(times.len() == 2, "the trace shows {}", tracer.decode()?.summary());
            let (decoded, least, most) =
                (times[1] - times[0], clock[2] - clock[1], clock[3] - clock[0]);
            let fits = (least - least / 100..most + most / 100).contains(&decoded);
            require!(fits, "a sleep of {least} to {most} ns decodes as {decoded} ns");
            Ok(())
        })?;
    }
    Ok(())
}

pub fn bus_ratio() -> TestResult {
    // The software CPU and the plugin always run at that ratio.
    let tracer = EventSpec::USER.trace(|| ())?;
    let ratio = Reader::new(&tracer.pieces[0]).find_map(|it| match it {
        Packet::Cbr(ratio) => Some(ratio.to_string()),
        _ => None,
    });
    require!(ratio.is_some(), "the trace should have a CBR packet, and has none");
    let shown = system::read(&format!("{SYSFS}/max_nonturbo_ratio"))?;
    require_eq!(Some(shown), ratio, "max_nonturbo_ratio");
    Ok(())
}

/// Sleeps between spans of numbers, and requires a record of `kind` within each sleep.
fn expect_record_per_sleep(mut tracer: Tracer, kind: u32) -> TestResult {
    tracer.during(|_| {
        for round in 0..6 {
            count(round * 100..round * 100 + 10);
            system::switch_away();
        }
        Ok(())
    })?;
    let times = span_times(&tracer)?;
    require!(times.len() == 6, "the trace shows {}", tracer.decode()?.summary());
    for (index, pair) in times.windows(2).enumerate() {
        let has_record = tracer.records_of(kind).any(|it| (pair[0]..pair[1]).contains(&it.time()));
        require!(has_record, "no switch is recorded where the trace shows sleep {index}");
    }
    Ok(())
}

pub fn switch_records() -> TestResult {
    let spec =
        EventSpec { customize: |attr| attr.set_context_switch(1), ..EventSpec::with_config(TSC) };
    expect_record_per_sleep(spec.open()?, sys::PERF_RECORD_SWITCH)
}

pub fn sched_switch() -> TestResult {
    let tracer = EventSpec::with_config(TSC).open()?;
    let mut attr =
        attribute(sys::PERF_TYPE_TRACEPOINT, system::tracepoint("sched/sched_switch")?, 1);
    attr.set_exclude_kernel(0);
    let tracepoint = Event::open(attr, EventSpec::USER.scope, None).context("open sched_switch")?;
    tracepoint.set_output(&tracer.event).context("share the ring")?;
    expect_record_per_sleep(tracer, sys::PERF_RECORD_SAMPLE)
}
