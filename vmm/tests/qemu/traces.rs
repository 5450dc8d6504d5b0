//! What the guest's perf records and counts under the plugin.

use std::fs;

use crate::common::{Vm, on_both_kernels};
use crate::tracing::decode::{assert_clean, record_in};
use crate::tracing::exactness::{PROGRAMS, assert_exact, build_and_step};
use crate::tracing::{RECORD, Recording, cc, on_host, script};

fn with_two_vcpus(kernel: &str, arguments: &str) -> Vm {
    Vm::in_qemu(kernel, arguments).arg("-smp").arg("2")
}

fn user_code_is_exact(kernel: &str) {
    let vm = with_two_vcpus(kernel, ",strict=on");
    assert_exact(&vm, "-e intel_pt//u", &["block_ends", "signal"], "dmesg >dmesg");
    assert_clean(&vm.read("dmesg"));
}

/// The shell's two children run the same pages at other addresses.
fn the_kernel_decodes(kernel: &str) {
    let vm = with_two_vcpus(kernel, ",strict=on,stats=stats");
    let job = "taskset 3 sh -c '/bin/true & /bin/true; wait'";
    // It starts on the second vCPU, whose account is checked.
    let record = format!("taskset -pc 1 $$; record whole --kcore -e intel_pt// -- {job}");
    let commands = format!("{RECORD} {record}; dmesg");
    assert_clean(&vm.shell(&commands).success());
    assert_eq!(Recording::read(&vm.dir().join("whole")).truncations, 0);
    let samples = script(&vm, "whole", "--itrace=i1000ie -F cpu,ip,dso");
    assert_eq!(samples.lines().find(|it| it.contains("error")), None);
    for place in ["[000]", "[001]", "kernel.kallsyms", "libc.so"] {
        assert!(samples.contains(place), "{place}");
    }
    let stats = vm.stats();
    assert!(stats["sinks"][1]["produced_bytes"].as_u64().unwrap() > 100_000, "{stats}");
    assert_eq!(stats["loss"]["guest_buffer_full"]["gaps"], 0);
}

fn every_program_is_exact(kernel: &str) {
    let programs = [&PROGRAMS[..], &["recursion_32", "jump_table_32", "system_call_32"]].concat();
    assert_exact(&with_two_vcpus(kernel, ""), "-e intel_pt/cyc/u", &programs, "");
}

/// In xAPIC mode, with the mitigations that such a processor gets, and with threads that share a core.
#[test]
#[ignore = "slow: make test-all"]
fn a_trace_with_the_kernel_passes_through_a_small_ring() {
    let vm = Vm::in_qemu("6.12", "").arg("-cpu").arg("max,x2apic=off");
    let vm = vm.arg("-smp").arg("2,threads=2");
    let [run] = record_in(&vm, ["--kcore -m,256K -e intel_pt// -- gzip -c input"]);
    run.assert_whole();
    assert!(run.recording.trace.len() > 1 << 20 && run.instructions_in("gzip") > 10_000_000);
}

#[test]
#[ignore = "slow: make test-all"]
fn backpressure_saves_what_a_full_ring_would_lose() {
    // perf is stopped for the first part of the job, or for all of it.
    let late = "(sleep 0.3; kill -CONT $PPID) & gzip -c input; wait";
    let never = "gzip -c input; kill -CONT $PPID";
    let [(saved, kept), (lost, losses)] = [("on", late), ("off", never)].map(|(state, job)| {
        let vm = Vm::in_qemu("6.12", &format!(",backpressure={state},stats=stats"));
        vm.shell(&format!(
            "{RECORD}seq 20000 >input
            record data -m,256K -e intel_pt//u -- sh -c 'kill -STOP $PPID; {job}' >/dev/null"
        ))
        .success();
        (Recording::read(&vm.dir().join("data")), vm.stats()["sinks"][0].take())
    });
    assert!(saved.truncations == 0 && kept["stalled_ns"] != 0, "{kept}");
    assert!(lost.truncations > 0 && losses["loss"]["guest_buffer_full"]["gaps"] != 0, "{losses}");
}

#[test]
#[ignore = "slow: make test-all"]
fn counters_are_exact_and_an_smi_leaves_no_mark() {
    let vm = with_two_vcpus("6.12", "");
    let programs = ["signal", "block_ends", "page_fault", "recursion_32"];
    let native = build_and_step(&vm, &programs);
    on_host(cc("processor/emulated.c", &vm.dir().join("emulated")).arg("-static"));
    let counts = vm.shell(&format!(
        "{RECORD} for it in {}; do perf stat -x, -e instructions:u ./$it 2>&1 | cut -d, -f1; done
        record data -e intel_pt//u ./emulated >wrong",
        programs.join(" ")
    ));
    let expected: String = native.iter().map(|it| format!("{}\n", it.lines().count())).collect();
    assert_eq!(counts.success(), expected);
    assert_eq!(fs::read_to_string(vm.dir().join("wrong")).unwrap(), "");
    let branches = script(&vm, "data", "--itrace=be -F flags,ip,sym,addr");
    assert_eq!(branches.lines().find(|it| it.contains("error")), None);
    let returns =
        branches.lines().filter(|it| it.contains("return") && it.contains("raise_smi =>"));
    assert_eq!(returns.count(), 20);
}

on_both_kernels! {
    new: user_code_is_exact,
    slow: the_kernel_decodes,
    slow: every_program_is_exact,
}
