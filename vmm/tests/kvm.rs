//! The KVM accelerator and the hand-over, in the lab; and how an accelerator is chosen.

use std::process::Command;

use serde_json::Value;

use crate::common::{Output, PTVMM, Vm, on_both_kernels};
use crate::tracing::bare_metal::{assert_passed, build};
use crate::tracing::decode::assert_clean;
use crate::tracing::exactness::{PROGRAMS, assert_exact};
use crate::tracing::{cc, on_host};

/// Long enough for the VM to return to KVM.
const AWAIT_KVM: &str = "sleep 4";

fn with_stats(vm: Vm) -> Vm {
    vm.arg("--stats=stats").arg("--memory=512M").time_limit(900)
}

fn handovers(vm: &Vm) -> u64 {
    let stats = vm.stats();
    assert_eq!([&stats["accel"], &stats["trace_source"]], ["kvm", "emulated"]);
    stats["handovers"].as_u64().unwrap()
}

/// The VM must leave KVM for the traces, and come back.
fn assert_exact_on_kvm(vm: Vm, programs: &[&str]) {
    let vm = with_stats(vm);
    assert_exact(&vm, "-e intel_pt//u", programs, &format!("{AWAIT_KVM}; dmesg >dmesg"));
    assert_clean(&vm.read("dmesg"));
    assert!(handovers(&vm) >= 2 && handovers(&vm).is_multiple_of(2), "{}", vm.stats());
}

#[test]
#[ignore = "slow: make test-all"]
fn a_trace_is_exact_across_the_hand_over() {
    assert_exact_on_kvm(Vm::new().in_lab(&[], &[]), &["page_fault"]);
}

fn every_trace_is_exact_with_two_vcpus(kernel: &str) {
    let vm = Vm::new().kernel(kernel).arg("--cpus=2");
    assert_exact_on_kvm(vm.in_lab(&["--cpus", "2"], &[]), &PROGRAMS);
}

fn every_trace_is_exact_with_shadow_paging(kernel: &str) {
    assert_exact_on_kvm(Vm::new().kernel(kernel).in_lab(&["--no-npt"], &[]), &PROGRAMS);
}

on_both_kernels! {
    slow: every_trace_is_exact_with_two_vcpus,
    slow: every_trace_is_exact_with_shadow_paging,
}

#[test]
#[ignore = "slow: make test-all"]
fn only_tracing_and_counting_leave_kvm() {
    let vm = with_stats(Vm::new().in_lab(&[], &[]));
    vm.shell("perf stat -e task-clock true").success();
    assert_eq!(handovers(&vm), 0);
    assert_clean(&vm.shell(&format!("perf stat -e r00c0 true; {AWAIT_KVM}; dmesg")).success());
    assert_eq!(handovers(&vm), 2);
}

#[test]
#[ignore = "slow: make test-all"]
fn a_thousand_hand_overs_lose_nothing() {
    let forced = ["env", "PTVMM_FORCE_HANDOVERS=1000000"];
    let vm = with_stats(Vm::new().arg("--cpus=2").in_lab(&["--cpus", "2"], &forced));
    on_host(cc("parallel/endurance.c", &vm.dir().join("endurance")).args(["-mavx2", "-pthread"]));
    let script =
        "for state in 0 1 0 1 0 1; do echo $state >/sys/devices/system/cpu/cpu1/online; done
        ./endurance 90; dmesg >dmesg";
    let rounds = vm.shell(script).success();
    assert!(rounds.trim().parse::<u32>().unwrap() >= 100, "{rounds}");
    assert_clean(&vm.read("dmesg"));
    assert!(handovers(&vm) >= 1000, "{}", vm.stats());
}

#[test]
#[ignore = "slow: make test-all"]
fn a_processor_that_kvm_never_saw_reset_starts_in_real_mode() {
    // Sends a start-up IPI with no INIT. The second processor's 16-bit code powers off.
    let code = "mov esi, offset 1f; mov edi, 0x8000; mov ecx, 16; rep movsb; \
        mov ebx, 0xFEE00300; mov dword ptr [rbx], 0xC4608; hlt; \
        .code16; 1: mov dx, 0x600; mov al, 0x34; out dx, al";
    let vm = Vm::new().assembled(code).arg("--cpus=2").time_limit(30).in_lab(&[], &[]);
    vm.boot().success();
}

/// QEMU has no such controls, so the KVM is a guest's.
#[test]
fn the_hosts_controls_of_speculation_are_passed_on_and_survive_hand_overs() {
    let vm = Vm::new().nested(&[], &["env", "PTVMM_FORCE_HANDOVERS=1000000"]);
    let vm = build(with_stats(vm).arg("--trace-source=emulated"), "speculation", &[]);
    let output = vm.command(&[]).env("PTVMM_FORCE_SPEC_CTRL", "1").output().unwrap();
    assert_passed(&Output::from(output).success());
    assert!(handovers(&vm) >= 2, "{}", vm.stats());
}

#[test]
fn each_choice_of_accelerator_does_what_the_doctor_says() {
    let doctor: Value =
        serde_json::from_str(&on_host(Command::new(PTVMM).args(["doctor", "--json"]))).unwrap();
    let vm = Vm::new();
    let run = |accel: &str| {
        let mut command = Command::new(PTVMM);
        command.args(["run", "--timeout=120", "--stats=stats", "-v", "--accel", accel, "true"]);
        Output::from(command.current_dir(vm.dir()).output().unwrap())
    };
    run("soft").success();
    assert_eq!(
        (vm.stats()["accel"].as_str(), vm.stats()["handovers"].as_u64()),
        (Some("soft"), Some(0))
    );
    let auto = run("auto").expect_status(0).stderr;
    assert_eq!(vm.stats()["accel"], doctor["accel"]);

    let text = on_host(Command::new(PTVMM).arg("doctor"));
    assert!(
        text.starts_with(&format!("accelerator   {}\n", doctor["accel"].as_str().unwrap())),
        "{text}"
    );
    let first_lack = &doctor["lacks"][0];
    match first_lack["reason"].as_str().filter(|_| first_lack["what"] == "kvm") {
        None => _ = run("kvm").success(),
        Some(reason) => {
            assert_eq!([&text, &auto].map(|it| it.matches(reason).count()), [1, 1]);
            assert!(run("kvm").expect_status(125).stderr.contains(reason));
        }
    }
}
