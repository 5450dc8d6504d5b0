//! Debian's kernels and perf record and decode real programs.

use crate::common::{Vm, on_both_kernels};
use crate::tracing::decode::record;
use crate::tracing::{build_bursts, script};

fn dynamic_programs_decode(kernel: &str) {
    let [ls, gzip, python] = record(
        Vm::shared(kernel),
        [
            "-e intel_pt//u -- ls -l /",
            "-e intel_pt//u -- gzip -c input",
            "-e intel_pt//u -m,32M -- /usr/bin/python3 -Sc 'import time; print(sum(range(9999)), time.time())'",
        ],
    );
    for (run, program, least) in
        [(ls, "/ls", 5000), (gzip, "/gzip", 10_000_000), (python, "/python3", 5_000_000)]
    {
        run.assert_whole();
        assert!(
            run.instructions_in(program) >= least,
            "{program}: {}",
            run.instructions_in(program)
        );
        assert!(run.instructions_in("/ld-linux") > 0 && run.instructions_in("/libc") > 0);
        assert_eq!(run.instructions_in("kernel"), 0);
    }
}

fn the_kernel_decodes(kernel: &str) {
    let [both, system_wide, kernel_only] = record(
        Vm::shared(kernel),
        [
            "--kcore -e intel_pt// -m,32M -- sh -c 'ls -l / | gzip; sleep 0.01'",
            "--kcore -e intel_pt// -m,32M -a -- sleep 0.05",
            "--kcore -e intel_pt//k -m,32M -- ls /",
        ],
    );
    for run in [&both, &system_wide, &kernel_only] {
        run.assert_whole();
        assert!(run.instructions_in("[kernel.kallsyms]") >= 500_000);
    }
    assert!(both.instructions_in("/gzip") > 0);
    assert_eq!(kernel_only.instructions_in("/ld-linux"), 0);
}

/// Retpolines and return thunks upset the decoder's return stack at every indirect branch.
fn the_kernel_decodes_with_its_mitigations(kernel: &str) {
    let vm = Vm::new()
        .kernel(kernel)
        .arg("--cmdline=mitigations=auto spectre_v2=retpoline pti=on retbleed=off");
    let [run] = record(vm, ["--kcore -e intel_pt// -m,32M -- sh -c 'ls -l / | gzip; sleep 0.01'"]);
    run.assert_whole();
    assert!(
        run.instructions_in("[kernel.kallsyms]") >= 500_000 && run.instructions_in("/gzip") > 0
    );
}

fn small_buffers_wrap_and_tiny_ones_lose_data(kernel: &str) {
    let vm = Vm::shared(kernel);
    build_bursts(&vm);
    // perf shares the one vCPU. It preempts the program in the first run, and cannot in the second.
    let [small, tiny] = record(
        vm,
        ["-e intel_pt//u -m,64K --realtime=1 -- gzip -c input", "-e intel_pt//u -m,8K -- ./bursts"],
    );
    small.assert_whole();
    assert!(small.recording.trace.len() >= 10 * (64 << 10), "{}", small.recording.trace.len());
    assert!(small.instructions_in("/gzip") >= 10_000_000);

    assert!(tiny.recording.truncations > 0 && !tiny.samples.is_empty());
    assert_eq!(tiny.errors.len(), tiny.recording.truncations, "{}", tiny.errors.join("\n"));
    assert!(tiny.errors.iter().all(|error| error.contains("Lost trace data")));
}

fn the_newest_trace_can_be_sampled(kernel: &str) {
    // An overwritten buffer of one page is the driver's only use of single-range output.
    let runs = record(
        Vm::shared(kernel),
        [
            "-e intel_pt/psb_period=0/u -m,4K --snapshot=e -- gzip -c input",
            "--aux-sample -e '{intel_pt//u,cpu-clock/period=10000000/u}' -- gzip -c input",
        ],
    );
    for run in runs {
        run.assert_whole();
        assert!(run.instructions_in("/gzip") > 0);
    }
}

fn perf_can_convert_time(kernel: &str) {
    let vm = Vm::shared(kernel);
    vm.shell("perf record -e intel_pt//u -- true").success();
    let dump = script(&vm, "perf.data", "-D");
    let line = dump.lines().find(|line| line.trim_start().starts_with("Cap Time Zero")).unwrap();
    assert_eq!(line.split_whitespace().collect::<Vec<_>>(), ["Cap", "Time", "Zero", "1"]);
}

on_both_kernels! {
    new: dynamic_programs_decode,
    old: the_kernel_decodes,
    slow: the_kernel_decodes_with_its_mitigations,
    old: small_buffers_wrap_and_tiny_ones_lose_data,
    new: the_newest_trace_can_be_sampled,
    old: perf_can_convert_time,
}
