//! Traces that follow tasks, signals and code that changes.

use std::collections::BTreeMap;

use super::guest::{Guest, outline};
use crate::common::{Vm, on_both_kernels};
use crate::tracing::{Branch, on_host, perf};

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
    let [announced, decoded, sampled, samples] = Guest::on(Vm::new().kernel(kernel).arg("--cpus=2")).run([
        "record -e intel_pt//u ./workload family 1000",
        "branches --itrace=ce",
        "record --aux-sample -e '{intel_pt//u,instructions/period=200003/u}' ./workload family 5000",
        "branches --itrace=ce | grep -F '=>'",
    ]);
    let [expected, traced] = calls_by_task(&announced, &decoded);
    assert_eq!((expected.len(), &traced), (4, &expected));
    let [expected, traced] = calls_by_task(&sampled, &samples);
    assert!(expected.keys().eq(traced.keys()), "{expected:?} {traced:?}");
}

fn a_switch_is_recorded_where_the_trace_shows_it(kernel: &str) {
    let [events] = Guest::new(kernel).run([
        "record -a --kcore -m,64M -e intel_pt// -e sched:sched_switch ./workload sleeps 3 >/dev/null
        script --itrace=cre -F event,ip,sym,addr |
            grep -E 'error type|sched_switch:|=> +[0-9a-f]+ __switch_to_asm$' | awk '{print $1}'",
    ]);
    // The two events do not start and end together.
    let marks: String = events.lines().map(|line| &line[..1]).collect();
    let paired = &marks[marks.find("sb").unwrap()..marks.rfind("sb").unwrap() + 2];
    assert!(!marks.contains('i'), "an instruction trace error");
    assert!(paired.len() >= 12 && paired == "sb".repeat(paired.len() / 2), "{marks}");
}

fn signal_handlers_are_entered_and_left(kernel: &str) {
    let [decoded] =
        Guest::new(kernel).run(["record -e intel_pt//u ./workload signals 25; branches"]);
    let outline = outline(&decoded);
    let count = |start: &str| outline.iter().filter(|line| line.starts_with(start)).count();
    assert_eq!([count("tr strt [unknown]>on_signal"), count("return on_signal>")], [25, 25]);
}

fn kernel_text_may_change_during_a_trace(kernel: &str) {
    let [decoded, pokes] = Guest::new(kernel).run([
        "record -a --kcore -m,64M -e intel_pt//k sh -c \
            'for state in 1 0; do echo $state >/proc/sys/kernel/sched_schedstats; sleep 0.01; done'
        branches --itrace=ce",
        "script --no-itrace --show-text-poke-events",
    ]);
    let branches = Branch::all(&decoded);
    assert!(branches.iter().any(|branch| branch.to.symbol.starts_with("__update_stats_")));
    assert!(pokes.matches("PERF_RECORD_TEXT_POKE").count() >= 20, "{pokes}");
}

fn the_hosts_perf_decodes_the_guests_file(kernel: &str) {
    let guest = Guest::new(kernel);
    guest.run(["record -e intel_pt//u ./workload sleeps 2; cp /tmp/data ."]);
    let mut script = perf();
    script
        .args(["script", "-i", "data", "--itrace=i1ie", "-F", "ip,dso"])
        .current_dir(guest.0.dir());
    let decoded = on_host(&mut script);
    assert!(!decoded.contains("error"));
    assert!(decoded.matches("[vdso]").count() > 100 && decoded.contains("/workload"));
}

on_both_kernels!(
    children_inherit_the_trace_and_the_samples,
    a_switch_is_recorded_where_the_trace_shows_it,
    signal_handlers_are_entered_and_left,
    kernel_text_may_change_during_a_trace,
    the_hosts_perf_decodes_the_guests_file,
);
