//! Every series of kernel is recorded with all its names, and what cannot be learnt of one is said.

use std::fs;

use serde_json::{Value, json};

use super::{guest, report, script};
use crate::common::{Vm, for_each_series, on_both_kernels, packaged};
use crate::tracing::decode::record_in;

fn is_recorded_with_symbols_tasks_and_stacks(kernel: &str) {
    let options = ["--record=trace", "--sample=event=guest:__task_pid_nr_ns,size=0"];
    let vm = &guest(kernel, &options).with_default_mounts();
    assert_eq!(vm.shell("./workload events 7; date >/dev/null").expect_status(0).stderr, "");
    let report = report(vm, "trace");
    assert_eq!((&report["decode_errors"], &report["unknown"]), (&json!(0), &json!([])));

    let calls = script(vm, "trace", "--itrace=ce -F comm,ip,sym,dso");
    assert!(!calls.contains("trace error"));
    let has = |words: [&str; 3]| calls.lines().any(|line| words.iter().all(|it| line.contains(it)));
    assert!(has(["workload ", " main ", "/workload)"]));
    assert!(has(["workload ", " do_syscall_64 ", "kernel"]));
    assert!(has(["date ", " clock_gettime", "/libc.so.6)"]));
    let stacks = script(vm, "samples.data", "-F comm,ip,sym");
    let is_whole = |it: &&str| it.contains("sys_getppid") && it.contains("entry_SYSCALL_64");
    assert_eq!(
        stacks.split("\n\n").filter(|it| it.contains("workload")).filter(is_whole).count(),
        7
    );
}

on_both_kernels!(both: is_recorded_with_symbols_tasks_and_stacks);

fn is_traced_from_inside_and_outside(kernel: &str) {
    let vm = Vm::new().kernel(kernel).with_default_mounts().arg("--overlay=/run");
    let release = vm.run(&["uname", "-r"]).success();
    assert!(release.starts_with(&format!("{kernel}.")), "{release}");
    let [run] = record_in(&vm, ["--kcore -m,32M -e intel_pt// -- ls /"]);
    run.assert_whole();
    assert!(run.instructions_in("kernel") > 100_000);
    is_recorded_with_symbols_tasks_and_stacks(kernel);
}

for_each_series!(is_traced_from_inside_and_outside);

/// The kernel's table is spoilt, as a stand-in for one of a form that is yet to be invented.
#[test]
fn what_cannot_be_learnt_is_said_at_the_start_and_in_the_recording() {
    let btf = b"\x9F\xEB\x01\x00\x18\x00\x00\x00";
    let kernel = fs::read(packaged("7.3").path()).unwrap();
    let vm = Vm::new().kernel("vmlinux").arg("--record=trace").with_default_mounts();
    let mut spoilt = kernel.clone();
    let places = kernel.windows(btf.len()).enumerate().filter(|it| it.1 == btf);
    places.for_each(|(at, _)| spoilt[at] = 0);
    vm.write("vmlinux", spoilt);
    let stderr = vm.run(&["true"]).expect_status(0).stderr;
    let report: Value = report(&vm, "trace");
    let [unknown] = &report["unknown"].as_array().unwrap()[..] else { panic!("{report}") };
    let unknown = unknown.as_str().unwrap();
    assert!(unknown.contains("BTF was not found") && stderr.contains(unknown), "{stderr}");
}
