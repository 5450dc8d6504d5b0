//! Time in traces, under both clocks.

use super::guest::Guest;
use crate::common::{Vm, on_both_kernels};
use crate::tracing::Branch;

fn assert_sleeps_decode_as_measured(guest: &Guest) {
    let record = |terms| format!("record -e intel_pt/{terms}/u ./workload sleeps 3");
    let [plain, plain_trace, cyc, cyc_trace] =
        guest.run([&record(""), "branches", &record("cyc"), "branches"]);
    for (measured, decoded) in [(plain, plain_trace), (cyc, cyc_trace)] {
        let branches = Branch::all(&decoded);
        assert!(branches.is_sorted_by_key(|branch| branch.nanoseconds));
        let returns = branches.iter().filter(|it| it.kind == "return" && it.from.symbol == "now");
        let times: Vec<_> = returns.map(|branch| branch.nanoseconds).collect();
        assert_eq!((times.len(), measured.lines().count()), (6, 3));
        for (pair, measured) in times.chunks(2).zip(measured.lines()) {
            let measured: u64 = measured.parse().unwrap();
            assert!(measured >= 50_000_000);
            assert!(
                (pair[1] - pair[0]).abs_diff(measured) <= measured / 100,
                "{pair:?} {measured}"
            );
        }
    }
}

fn a_sleep_decodes_as_the_guest_measured_it(kernel: &str) {
    assert_sleeps_decode_as_measured(&Guest::new(kernel));
}

fn the_instruction_clock_hides_translation(kernel: &str) {
    let guest = Guest::on(Vm::new().kernel(kernel).arg("--clock=instructions").arg("--cpus=2"));
    assert_sleeps_decode_as_measured(&guest);

    let [counts, cycles] = Guest::on(Vm::new().kernel(kernel).arg("--clock=instructions")).run([
        "perf stat -x, -e '{cycles:u,instructions:u}' ./workload calls 1000 2>&1 | cut -d, -f1",
        // Only the first call of each function is translated.
        "record -e intel_pt/cyc/u --filter 'filter leaf @ ./workload' ./workload calls 20
        script --itrace=be -F flags,ipc | grep 'tr end  return.*IPC'",
    ]);
    let counts: Vec<_> = counts.lines().collect();
    assert_eq!(counts[0], counts[1]);
    let one_a_cycle = cycles.lines().filter(|line| line.contains("IPC: 1.00")).count();
    assert!(cycles.lines().next().unwrap().contains("IPC: 1.00") && one_a_cycle >= 70, "{cycles}");
}

on_both_kernels!(a_sleep_decodes_as_the_guest_measured_it, the_instruction_clock_hides_translation);

#[test]
fn kvm_cannot_have_the_instruction_clock() {
    let mut command = std::process::Command::new(crate::common::PTVMM);
    command.args(["run", "--accel=kvm", "--clock=instructions", "--timeout=10", "true"]);
    let output = crate::common::Output::from(command.output().unwrap());
    assert!(output.expect_status(2).stderr.contains("--accel soft"));
}
