//! Hosts whose processors or KVM differ from the usual, and `ptvmm doctor --check` on each kind.

use std::process::Command;

use serde_json::{Value, json};

use crate::common::{Output, PTVMM, Vm, on_both_kernels};
use crate::tracing::decode::assert_no_warning;
use crate::tracing::{cc, on_host, report};

const LAB: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tools/lab/run.sh");

fn with_vsyscall(vm: Vm) -> Vm {
    let flags = ["-m32", "-static", "-nostdlib", "-fno-pie", "-fno-stack-protector"];
    on_host(cc("processor/vsyscall.c", &vm.dir().join("vsyscall")).args(flags));
    vm
}

fn vendor(cpuinfo: &str) -> &str {
    cpuinfo.lines().find(|it| it.starts_with("vendor_id")).unwrap().rsplit(' ').next().unwrap()
}

fn the_hosts_vendor_is_kept_and_the_guest_is_still_recorded(kernel: &str) {
    let vm = Vm::new().kernel(kernel).arg("--cpu=host").arg("--cpus=2").arg("--record=trace");
    let vm = with_vsyscall(vm);
    let script = "./vsyscall; test ! -e /sys/devices/intel_pt; cat /proc/cpuinfo >cpuinfo; dmesg";
    assert_no_warning(&vm.shell(script).success());
    let own = std::fs::read_to_string("/proc/cpuinfo").unwrap();
    assert_eq!(vendor(&vm.read("cpuinfo")), vendor(&own));
    assert_eq!(vm.read("cpuinfo").matches("processor\t").count(), 2);
    let report = report(&vm, "trace");
    assert_eq!((&report["decode_errors"], &report["unknown"]), (&json!(0), &json!([])));
}

on_both_kernels!(new: the_hosts_vendor_is_kept_and_the_guest_is_still_recorded);

/// Linux's name for its cure of AMD's SYSRET is in `bugs`.
#[test]
#[ignore = "slow: make test-all"]
fn on_amds_kvm_no_32_bit_program_meets_an_uncured_sysret() {
    let script = "./vsyscall || echo $?; grep -c sysret_ss_attrs /proc/cpuinfo || :; dmesg >dmesg";
    for (cpu, expected) in [("default", "2\n0\n"), ("host", "1\n")] {
        let vm = with_vsyscall(Vm::new().in_lab(&[], &[]).arg("--cpu").arg(cpu).time_limit(600));
        assert_eq!(vm.shell(script).success(), expected, "{cpu}");
        assert_no_warning(&vm.read("dmesg"));
    }
}

#[test]
#[ignore = "slow: make test-all"]
fn a_feature_that_kvm_lacks_is_not_offered() {
    let vm = Vm::new().in_lab(&["--without", "smap"], &[]).time_limit(600);
    let flags = vm.shell("grep ^flags /proc/cpuinfo").success();
    assert!(flags.contains(" smep ") && !flags.contains(" smap "), "{flags}");
}

#[test]
#[ignore = "slow: make test-all"]
fn time_never_goes_back_on_a_host_with_an_unstable_tsc() {
    let forced = ["env", "PTVMM_FORCE_HANDOVERS=1000000"];
    let vm = Vm::new().in_lab(&["--cmdline", "tsc=unstable"], &forced);
    let vm = vm.arg("--stats=stats").time_limit(900);
    on_host(&mut cc("processor/monotonic.c", &vm.dir().join("monotonic")));
    vm.run(&["./monotonic", "300"]).success();
    assert!(vm.stats()["handovers"].as_u64() > Some(20), "{}", vm.stats());
}

/// The host's TSC restarts, as in a suspend, while the guest is on KVM. It has counted for days
/// before, so that no delay can make up for the step.
#[test]
#[ignore = "slow: make test-all"]
fn time_goes_on_after_a_hand_over_although_the_hosts_tsc_has_gone_back() {
    // The host's own timer waits for the old count, so it gets a deadline that has passed.
    const HOST: &str = r#"set_tsc() {
            python3 -c "import os; msrs = os.open('/dev/cpu/0/msr', os.O_RDWR); \
                [os.pwrite(msrs, value.to_bytes(8, 'little'), msr) for msr, value in [(0x10, $1), (0x6E0, 1)]]"
        }
        modprobe msr; set_tsc '1 << 50'; "$@" &
        until test -e ready; do sleep 0.2; done
        set_tsc 0; touch resumed; wait $!"#;
    const GUEST: &str = "./monotonic; touch ready; until test -e resumed; do sleep 0.2; done
        perf stat -e instructions -o /dev/null ./monotonic";
    let vm = Vm::new().nested(&["--cmdline=tsc=unstable"], &["sh", "-ec", HOST, "sh"]);
    let vm = vm.arg("--trace-source=emulated").arg("--stats=stats");
    on_host(&mut cc("processor/monotonic.c", &vm.dir().join("monotonic")));
    let times: Vec<u64> = vm.shell(GUEST).success().lines().map(|it| it.parse().unwrap()).collect();
    assert!((times[0]..1 << 48).contains(&times[1]), "{times:?}");
    assert!(vm.stats()["handovers"].as_u64() > Some(0));
}

/// A guest with VMX has the processor's flag, and here a device that is not KVM.
#[test]
fn a_kvm_that_is_there_but_unusable_gives_way_to_the_software_cpu() {
    let vm = Vm::new().assembled("mov dx, 0x600; mov al, 0x34; out dx, al");
    let script = r#"mount --bind /dev/null /dev/kvm
        "$0" run -v --timeout 100 --stats stats --kernel "$1"; "$0" doctor"#;
    let guest = vm.dir().join("guest");
    let host = Vm::new().arg("--cpu=vmx=on");
    let output = host.run(&["sh", "-ec", script, PTVMM, guest.to_str().unwrap()]);
    for text in [&output.stdout, &output.stderr] {
        assert!(text.contains("does not answer as KVM does"), "{output:?}");
    }
    assert_eq!((output.status, &host.stats()["accel"]), (0, &json!("soft")));
}

/// The status of each check in the file that `doctor --check` has left.
fn statuses(vm: &Vm) -> Vec<String> {
    let report: Value = serde_json::from_str(&vm.read("ptvmm-doctor.json")).unwrap();
    assert!(report["host"]["processor"]["model name"].is_string(), "{report}");
    let checks = report["checks"].as_array().unwrap().iter();
    checks.map(|it| it["status"].as_str().unwrap().into()).collect()
}

fn doctor(vm: &Vm, options: &[&str]) -> Output {
    let mut command = Command::new(PTVMM);
    command.args(["doctor", "--check"]).args(options).current_dir(vm.dir());
    command.output().unwrap().into()
}

#[test]
fn the_doctor_checks_what_this_host_offers() {
    let vm = Vm::new();
    assert!(doctor(&vm, &[]).success().contains("software CPU  passed"));
    assert_eq!(statuses(&vm)[0], "passed");
}

#[test]
fn a_check_that_fails_leaves_the_guests_console_in_the_file() {
    let vm = Vm::new().assembled("ud2");
    let output = doctor(&vm, &["--kernel=guest"]).expect_status(1);
    assert!(output.stdout.contains("software CPU  failed"), "{output:?}");
    let report: Value = serde_json::from_str(&vm.read("ptvmm-doctor.json")).unwrap();
    let console = report["checks"][0]["tests"][0]["console"].as_str();
    assert!(console.is_some_and(|it| it.contains("triple fault")), "{report}");
}

#[test]
#[ignore = "slow: make test-all"]
fn the_doctor_checks_kvm_and_the_hand_over_in_the_lab() {
    let (vm, mut lab) = (Vm::new(), Command::new(LAB));
    lab.env("PTVMM", PTVMM).args(["--timeout", "1200", "ptvmm", "doctor", "--check"]);
    on_host(lab.current_dir(vm.dir()));
    assert_eq!(statuses(&vm), ["passed", "passed", "passed", "skipped"]);
}

#[test]
#[ignore = "slow: make test-all"]
fn the_doctor_checks_the_hosts_pt_in_a_guest_with_vmx() {
    let vm = Vm::new().arg("--cpu=vmx=on").arg("--memory=3G").time_limit(1200);
    vm.run(&[PTVMM, "doctor", "--check"]).success();
    assert_eq!(statuses(&vm), ["passed"; 4]);
}
