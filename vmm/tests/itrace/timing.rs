//! Time in traces, under both clocks.

use super::guest::Guest;
use crate::common::{Vm, on_both_kernels};
use crate::tracing::Branch;

/// How far a decoded time may be off: MTC packets are microseconds apart, and perf rounds the TSC's rate.
const RESOLUTION_NS: u64 = 50_000;

/// The guest reads its clock between the call of `now` and the return, however long the host stops it there.
fn assert_sleeps_decode_as_measured(guest: &Guest) {
    let record = |file, terms| format!("record {file} -e intel_pt/{terms}/u ./workload sleeps 3");
    let outputs = guest.run([&record("plain", ""), &record("cyc", "cyc")]);
    for (measured, file) in outputs.iter().zip(["plain", "cyc"]) {
        let branches = Branch::all(&guest.branches(file));
        assert!(branches.is_sorted_by_key(|branch| branch.nanoseconds));
        let is_edge =
            |it: &&Branch| it.calls("now") || it.kind == "return" && it.from.symbol == "now";
        let times: Vec<_> = branches.iter().filter(is_edge).map(|it| it.nanoseconds).collect();
        assert_eq!((times.len(), measured.lines().count()), (12, 3));
        for (&[call, back, next_call, next_back], measured) in
            times.as_chunks().0.iter().zip(measured.lines())
        {
            let measured: u64 = measured.parse().unwrap();
            let possible = next_call - back - RESOLUTION_NS..=next_back - call + RESOLUTION_NS;
            assert!(
                measured >= 50_000_000 && possible.contains(&measured),
                "{measured} {possible:?}"
            );
        }
    }
}

fn a_sleep_decodes_as_the_guest_measured_it(kernel: &str) {
    assert_sleeps_decode_as_measured(&Guest::new(kernel));
}

fn the_instruction_clock_times_sleeps_on_two_vcpus(kernel: &str) {
    let guest = Guest::on(Vm::new().kernel(kernel).arg("--clock=instructions").arg("--cpus=2"));
    assert_sleeps_decode_as_measured(&guest);
}

fn the_instruction_clock_hides_translation(kernel: &str) {
    let guest = Guest::on(Vm::new().kernel(kernel).arg("--clock=instructions"));
    let [counts, _] = guest.run([
        "perf stat -x, -e '{cycles:u,instructions:u}' ./workload calls 1000 2>&1 | cut -d, -f1",
        // Only the first call of each function is translated.
        "record data -e intel_pt/cyc/u --filter 'filter leaf @ ./workload' ./workload calls 20",
    ]);
    let counts: Vec<_> = counts.lines().collect();
    assert_eq!(counts[0], counts[1]);
    let decoded = guest.script("data", "--itrace=be -F flags,ipc");
    let returns: Vec<_> =
        decoded.lines().filter(|it| it.contains("tr end  return") && it.contains("IPC")).collect();
    let one_a_cycle = returns.iter().filter(|line| line.contains("IPC: 1.00")).count();
    assert!(returns[0].contains("IPC: 1.00") && one_a_cycle >= 70, "{returns:?}");
}

on_both_kernels! {
    old: a_sleep_decodes_as_the_guest_measured_it,
    new: the_instruction_clock_hides_translation,
    slow: the_instruction_clock_times_sleeps_on_two_vcpus,
}

#[test]
fn kvm_cannot_have_the_instruction_clock() {
    let mut command = std::process::Command::new(crate::common::PTVMM);
    command.args(["run", "--accel=kvm", "--clock=instructions", "--timeout=10", "true"]);
    let output = crate::common::Output::from(command.output().unwrap());
    assert!(output.expect_status(2).stderr.contains("--accel soft"));
}
