//! Guests with several processors.

use crate::common::{Vm, on_both_kernels, tools};
use crate::tracing::decode::{assert_clean, record};
use crate::tracing::{cc, on_host, report};

fn four_cpus(kernel: &str) -> Vm {
    Vm::shared(kernel).arg("--cpus=4").time_limit(300)
}

/// Runs `script`, and gives its output if the kernel has no warning afterwards.
fn run_cleanly(vm: &Vm, script: &str) -> String {
    let output = vm.shell(&format!("{script}\ndmesg >dmesg")).success();
    assert_clean(&vm.read("dmesg"));
    output
}

fn processors_go_offline_and_come_back(kernel: &str) {
    let script = "cpus=/sys/devices/system/cpu
        cat $cpus/cpu3/topology/package_cpus_list $cpus/cpu3/topology/thread_siblings_list
        for state in 0 1 0 1; do
            for n in 1 3; do echo $state >$cpus/cpu$n/online; done
            cat $cpus/online
        done
        taskset -c 3 cut -d ' ' -f 39 /proc/self/stat";
    assert_eq!(run_cleanly(&four_cpus(kernel), script), "0-3\n3\n0,2\n0-3\n0,2\n0-3\n3\n");
}

fn threads_agree_on_memory_code_and_mappings(kernel: &str) {
    let vm = four_cpus(kernel);
    on_host(cc("parallel/totals.c", &vm.dir().join("totals")).arg("-pthread"));
    let triangle = |n: u64| n * (n + 1) / 2;
    let (counter, queue, rounds) = (4 * 200_000, 2 * triangle(20_000), 4 * triangle(100));
    let expected = format!("counter {counter} queue {queue} code {rounds} page {rounds}\n");
    assert_eq!(run_cleanly(&vm, "./totals"), expected);
}

fn every_processor_is_traced(kernel: &str) {
    let programs = ["gzip -1", "base64", "sort", "wc"];
    let jobs: String =
        (0..).zip(programs).map(|(cpu, it)| format!("taskset -c {cpu} {it} <input & ")).collect();
    let [run] = record(
        four_cpus(kernel),
        [&format!("-a --kcore -e intel_pt// -m,32M -- sh -c '{jobs} wait'")],
    );
    run.assert_whole();
    for file in ["/gzip", "/base64", "/sort", "/wc", "[kernel.kallsyms]"] {
        assert!(run.instructions_in(file) >= 100_000, "{file}: {}", run.instructions_in(file));
    }
}

fn kernel_text_is_patched_under_load(kernel: &str) {
    let script = "for n in 1 2 3; do (while :; do /bin/true; done) & done
        tracing=/sys/kernel/tracing
        echo 'vfs_*' >$tracing/set_ftrace_filter
        for round in 1 2; do
            echo function >$tracing/current_tracer
            echo 1 >$tracing/events/sched/enable
            echo 1 >/proc/sys/kernel/sched_schedstats
            cat /proc/version >/dev/null
            echo 0 >/proc/sys/kernel/sched_schedstats
            echo 0 >$tracing/events/sched/enable
            echo 0 >$tracing/tracing_on
            grep -q 'vfs_read <-' $tracing/trace && grep -q sched_switch: $tracing/trace && echo seen
            echo nop >$tracing/current_tracer
            echo 1 >$tracing/tracing_on
        done";
    assert_eq!(run_cleanly(&Vm::new().kernel(kernel).arg("--cpus=4"), script), "seen\n".repeat(2));
}

/// Each change of the switch patches the scheduler, which the other processors are running.
fn a_recording_has_the_code_that_each_processor_ran(kernel: &str) {
    let vm = Vm::new().kernel(kernel).arg("--cpus=4").arg("--record=trace,kernel");
    vm.shell(
        "for n in 1 2 3; do (while :; do /bin/true; done) & done
        for on in $(seq 20); do echo $((on % 2)) >/proc/sys/kernel/sched_schedstats; done",
    )
    .success();
    let report = report(&vm, "trace");
    assert_eq!(report["undecodable"], serde_json::json!([]));
    assert!(report["instructions"].as_u64() > Some(1_000_000));
}

on_both_kernels! {
    new: a_recording_has_the_code_that_each_processor_ran,
    old: processors_go_offline_and_come_back,
    new: threads_agree_on_memory_code_and_mappings,
    slow: every_processor_is_traced,
    slow: kernel_text_is_patched_under_load,
}

#[test]
#[ignore = "a stress test: make test-all"]
fn stress_ng_verifies_its_stressors() {
    let packages = tools(&["stress-ng"]);
    let vm = four_cpus("6.12");
    // Counts, since a busy host may start no stressor in a given time. Each must follow its stressor.
    let script = "stress-ng --verify --cpu 4 --cpu-ops 700 --vm 2 --vm-bytes 16M --vm-ops 4500 \
        --fork 2 --fork-ops 200 --futex 2 --futex-ops 3000 --signal 2 --signal-ops 30000 \
        --yaml report --metrics-brief";
    let mut command =
        vm.command(&["sh", "-ec", &format!("PATH=$TOOLS:$PATH; {script}; dmesg >dmesg")]);
    command
        .env("TOOLS", packages.root().join("usr/bin"))
        .env("LD_LIBRARY_PATH", packages.library_path());
    crate::common::Output::from(command.output().unwrap()).success();
    assert_clean(&vm.read("dmesg"));
    let report = vm.read("report");
    let operations: Vec<_> =
        report.lines().filter_map(|line| line.trim().strip_prefix("bogo-ops: ")).collect();
    assert!(operations.len() == 5 && !operations.contains(&"0"), "{report}");
}
