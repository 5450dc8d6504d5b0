//! Traces that follow tasks, signals and code that changes.

use std::collections::BTreeMap;

use super::guest::{Guest, outline, without_samples};
use crate::common::{Vm, on_both_kernels};
use crate::tracing::Branch;

/// How many calls of `middle` each task makes by its own word, and in the trace.
fn calls_by_task(announced: &str, decoded: &str) -> [BTreeMap<i32, usize>; 2] {
    let announcement = |line: &str| {
        let words: Vec<_> = line.split(' ').collect();
        (words[1].parse().unwrap(), words[2].parse().unwrap())
    };
    let mut traced = BTreeMap::new();
    for branch in Branch::all(decoded).iter().filter(|branch| branch.calls("middle")) {
        *traced.entry(branch.tid).or_default() += 1;
    }
    [announced.lines().map(announcement).collect(), traced]
}

fn children_inherit_the_trace_and_the_samples(kernel: &str) {
    let guest = Guest::on(Vm::shared(kernel).arg("--cpus=2"));
    let [announced, sampled] = guest.run([
        "record trace -e intel_pt//u ./workload family 1000",
        "record samples --aux-sample -e '{intel_pt//u,instructions/period=200003/u}' ./workload family 5000",
    ]);
    let (decoded, samples) = (guest.calls("trace"), without_samples(&guest.calls("samples")));
    let [expected, traced] = calls_by_task(&announced, &decoded);
    assert_eq!((expected.len(), &traced), (4, &expected));
    let [expected, traced] = calls_by_task(&sampled, &samples);
    assert!(expected.keys().eq(traced.keys()), "{expected:?} {traced:?}");
}

fn a_switch_is_recorded_where_the_trace_shows_it(kernel: &str) {
    let guest = Guest::new(kernel);
    guest.run([
        "record data -a --kcore -m,64M -e intel_pt// -e sched:sched_switch ./workload sleeps 3",
    ]);
    let events = guest.script("data", "--itrace=cre -F event,ip,sym,addr");
    assert!(!events.contains("error type"), "an instruction trace error");
    // An `s` for each tracepoint, and a `b` for each branch into the switch.
    let mark = |line: &str| {
        let is_switch = line.contains("=>") && line.ends_with(" __switch_to_asm");
        line.contains("sched_switch:").then_some('s').or(is_switch.then_some('b'))
    };
    let marks: String = events.lines().filter_map(mark).collect();
    // The two events do not start and end together.
    let paired = &marks[marks.find("sb").unwrap()..marks.rfind("sb").unwrap() + 2];
    assert!(paired.len() >= 12 && paired == "sb".repeat(paired.len() / 2), "{marks}");
}

fn signal_handlers_are_entered_and_left(kernel: &str) {
    let guest = Guest::new(kernel);
    guest.run(["record data -e intel_pt//u ./workload signals 25"]);
    let outline = outline(&guest.branches("data"));
    let count = |start: &str| outline.iter().filter(|line| line.starts_with(start)).count();
    assert_eq!([count("tr strt [unknown]>on_signal"), count("return on_signal>")], [25, 25]);
}

fn kernel_text_may_change_during_a_trace(kernel: &str) {
    let guest = Guest::new(kernel);
    guest.run(["record data -a --kcore -m,64M -e intel_pt//k sh -c \
        'for state in 1 0; do echo $state >/proc/sys/kernel/sched_schedstats; sleep 0.01; done'"]);
    let pokes = guest.script("data", "--no-itrace --show-text-poke-events");
    let branches = Branch::all(&guest.calls("data"));
    assert!(branches.iter().any(|branch| branch.to.symbol.starts_with("__update_stats_")));
    assert!(pokes.matches("PERF_RECORD_TEXT_POKE").count() >= 20, "{pokes}");
}

fn the_hosts_perf_decodes_the_guests_file(kernel: &str) {
    let guest = Guest::new(kernel);
    guest.run(["record data -e intel_pt//u ./workload sleeps 2"]);
    let decoded = guest.script("data", "--itrace=i1ie -F ip,dso");
    assert!(!decoded.contains("error"));
    assert!(decoded.matches("[vdso]").count() > 100 && decoded.contains("/workload"));
}

on_both_kernels! {
    new: children_inherit_the_trace_and_the_samples,
    old: a_switch_is_recorded_where_the_trace_shows_it,
    new: signal_handlers_are_entered_and_left,
    old: kernel_text_may_change_during_a_trace,
    new: the_hosts_perf_decodes_the_guests_file,
}
