//! The host source, whole: ptvmm on the guest's KVM, tracing with the guest's `intel_pt` driver.

use std::ops::Range;

use pt::packet::{Packet, Reader};
use serde_json::{Value, json};

use crate::common::{PTVMM, Vm, on_both_kernels};
use crate::tracing::decode::{assert_clean, record_in};
use crate::tracing::exactness::{PROGRAMS, assert_exact};
use crate::tracing::{cc, on_host, report, script};

fn inner(outer: &[&str], launcher: &[&str]) -> Vm {
    Vm::new()
        .nested(outer, launcher)
        .arg("--trace-source=host")
        .arg("--stats=stats")
        .time_limit(600)
}

/// Gives the causes of the loss that there was.
#[track_caller]
fn stayed_on_kvm(stats: &Value) -> Vec<&str> {
    assert_eq!(
        (&stats["trace_source"], &stats["handovers"]),
        (&json!("host"), &json!(0)),
        "{stats}"
    );
    stats["loss"]
        .as_object()
        .unwrap()
        .iter()
        .filter(|it| it.1["gaps"] != 0)
        .map(|it| it.0.as_str())
        .collect()
}

fn assert_exact_inside(vm: Vm, programs: &[&str]) {
    assert_exact(&vm, "-e intel_pt//u", programs, "dmesg >dmesg");
    assert_clean(&vm.read("dmesg"));
    assert_eq!(stayed_on_kvm(&vm.stats()), [""; 0]);
}

#[test]
fn a_trace_is_exact() {
    assert_exact_inside(inner(&[], &[]), &["page_fault", "signal"]);
}

#[test]
#[ignore = "nested KVM: make test-all"]
fn by_default_a_recording_comes_from_the_software_cpu() {
    let vm = Vm::new().nested(&[], &[]).arg("--stats=stats").arg("--record=trace").time_limit(600);
    vm.run(&["true"]).success();
    let stats = vm.stats();
    assert!(stats["trace_source"] == "host" && stats["handovers"].as_u64() > Some(0), "{stats}");
    assert_eq!(report(&vm, "trace")["decode_errors"], 0);
}

fn every_trace_is_exact(kernel: &str) {
    let vm = inner(&["--kernel", kernel, "--cpus=2"], &[]).kernel(kernel).arg("--cpus=2");
    assert_exact_inside(vm, &[&PROGRAMS[..], &["recursion_32"]].concat());
}

on_both_kernels!(slow: every_trace_is_exact);

#[test]
#[ignore = "slow: make test-all"]
fn a_kernel_trace_decodes_and_shows_nothing_of_the_host() {
    const NOTE_ADDRESSES: &str = r#""$@" & sleep 2; grep r-xp.*ptvmm /proc/$!/maps >vmm; grep ^kvm /proc/modules >kvm; wait $!"#;
    let vm = inner(&["--kernel=6.1"], &["sh", "-ec", NOTE_ADDRESSES, "sh"]);
    let [run] = record_in(
        &vm,
        [
            "--kcore -m,32M -e intel_pt// -- sh -c 'gzip <input; ls -lR /usr/share/doc/a*; sleep 0.1'",
        ],
    );
    run.assert_whole();
    assert!(run.instructions_in("kernel") > 1_000_000 && run.instructions_in("gzip") > 1_000_000);
    assert_eq!(stayed_on_kvm(&vm.stats()), [""; 0]);

    let number = |text: &str| u64::from_str_radix(text.trim_start_matches("0x"), 16).unwrap();
    let mapping = |line: &str| {
        line.split_once(' ')
            .unwrap()
            .0
            .split_once('-')
            .map(|it| number(it.0)..number(it.1))
            .unwrap()
    };
    let module = |line: &str| {
        let words: Vec<_> = line.split(' ').collect();
        number(words[5])..number(words[5]) + words[1].parse::<u64>().unwrap()
    };
    let hosts: Vec<Range<u64>> =
        vm.read("vmm").lines().map(mapping).chain(vm.read("kvm").lines().map(module)).collect();
    assert_eq!(hosts.len(), 3);
    let leaks = |packet: &Packet| match *packet {
        Packet::Tip(ip) | Packet::TipPge(ip) | Packet::TipPgd(Some(ip)) | Packet::Fup(ip) => {
            hosts.iter().any(|it| it.contains(&ip))
        }
        Packet::Pip { non_root, .. } => non_root,
        _ => matches!(packet, Packet::Vmcs(_)),
    };
    assert_eq!(Reader::new(&run.recording.trace).find(leaks), None);
}

#[test]
#[ignore = "slow: make test-all"]
fn the_guest_and_all_the_hosts_consumers_share_one_event() {
    let options = [
        "--record=trace,kernel",
        "--flight-recorder=flight,kernel",
        "--sample=event=kvm:kvm_exit,period=50,kernel",
    ];
    let vm = options.iter().fold(inner(&[], &[]), Vm::arg);
    assert_exact(&vm, "-e intel_pt//u", &["jump_table"], "");
    let stats = vm.stats();
    assert_eq!(stayed_on_kvm(&stats), [""; 0]);
    assert!(stats["samplers"][0]["samples"].as_u64() > Some(20), "{stats}");
    for file in ["trace", "flight", "samples.data"] {
        let report = report(&vm, file);
        assert!(report["instructions"].as_u64() > Some(100_000), "{file}: {report}");
        assert_eq!(report["decode_errors"], 0, "{file}: {report}");
    }
    let calls = script(&vm, "flight", "--itrace=c -F ip,sym");
    assert!(calls.contains("do_syscall_64"));
}

fn a_recording_follows_patches_up_to_a_crash(kernel: &str) {
    // The switch patches the scheduler, at some hundred sites.
    const SCRIPT: &str =
        "for on in 1 0 1 0 1; do echo $on >/proc/sys/kernel/sched_schedstats; ls / | cat; done
        echo c >/proc/sysrq-trigger";
    let vm = inner(&[], &[])
        .kernel(kernel)
        .arg("--record=trace,kernel")
        .arg("--flight-recorder=flight,kernel");
    let stderr = vm.shell(SCRIPT).expect_status(123).stderr.replace(".cold", "");
    assert!(stderr.ends_with("> __handle_sysrq > sysrq_handle_crash\n"), "{stderr}");
    assert_eq!(stayed_on_kvm(&vm.stats()), [""; 0]);
    for file in ["trace", "flight"] {
        assert_eq!(report(&vm, file)["decode_errors"], 0, "{file}");
        let errors = script(&vm, file, "--itrace=e");
        assert_eq!(errors, "", "{file}");
    }
}

on_both_kernels!(slow: a_recording_follows_patches_up_to_a_crash);

#[test]
#[ignore = "slow: make test-all"]
fn each_level_of_loss_has_its_cause() {
    const UNREAD: &str = "sh -c 'kill -STOP $PPID; gzip /tmp/input; kill -CONT $PPID'";
    for (outer, launcher, buffer, command, cause) in [
        (
            &["--inject=overflow,every=64K"][..],
            &[][..],
            "16M",
            "gzip /tmp/input",
            "hardware_overflow",
        ),
        // The ring is no larger than its watermark, so it is full before its reader wakes.
        (&[], &["env", "PTVMM_HOST_RING_KIB=16"], "16M", "gzip /tmp/input", "host_buffer_full"),
        (&[], &[], "1M", UNREAD, "guest_buffer_full"),
    ] {
        let vm = inner(outer, launcher);
        let script = format!(
            "seq 50000 >/tmp/input; perf record -o /tmp/data -e intel_pt//u -m,{buffer} {command}
            perf script -i /tmp/data --itrace=e"
        );
        let errors = vm.shell(&script).success();
        let is_marked =
            |line: &str| line.contains("Overflow packet") || line.contains("Lost trace data");
        assert!(!errors.is_empty() && errors.lines().all(is_marked), "{cause}: {errors}");
        assert_eq!(stayed_on_kvm(&vm.stats()), [cause]);
    }
}

#[test]
#[ignore = "slow: make test-all"]
fn a_watchpoint_fires_on_both_sides_of_a_hand_over() {
    let vm = Vm::new()
        .nested(&[], &[])
        .arg("--trace-source=emulated")
        .arg("--stats=stats")
        .time_limit(600);
    on_host(&mut cc("itrace/watchpoint.c", &vm.dir().join("watchpoint")));
    assert_eq!(vm.run(&["./watchpoint"]).success(), "10 20 30\n");
    assert_eq!(vm.stats()["handovers"], 2);
}

#[test]
#[ignore = "slow: make test-all"]
fn the_suite_passes() {
    let vm = Vm::new().arg("--cpu=vmx=on").arg("--cpus=2").arg("--memory=4G").time_limit(1500);
    // Those two groups run on the software CPU whatever is asked for.
    let options = "--accel=kvm --trace-source=host --jobs=1 --timeout=5m --exclude=races:: --exclude=errata::";
    let table = vm.shell(&format!("{PTVMM} test {options}")).success();
    assert!(table.lines().filter(|line| line.starts_with("pass")).count() > 55, "{table}");
}

#[test]
#[ignore = "nested KVM: make test-all"]
fn on_broadwell_the_software_cpu_is_the_source() {
    let vm = Vm::new().arg("--cpu=broadwell,vmx=on").arg("--memory=2G").time_limit(300);
    let doctor = vm
        .shell(&format!(
            "{PTVMM} doctor; {PTVMM} run --timeout=200 --stats=stats true; dmesg >dmesg"
        ))
        .success();
    assert!(
        doctor.starts_with("accelerator   kvm\ntrace source  emulated\n")
            && doctor.contains("does not trace under VMX"),
        "{doctor}"
    );
    assert_eq!([&vm.stats()["accel"], &vm.stats()["trace_source"]], ["kvm", "emulated"]);
    assert_clean(&vm.read("dmesg"));
}
