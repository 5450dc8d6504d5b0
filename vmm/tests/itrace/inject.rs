//! `--inject`, `--strict`, `--log rtit` and `--fail-on`.

use std::collections::BTreeSet;
use std::process::Command;

use crate::common::{Vm, on_both_kernels, packaged, tools};
use crate::tracing::{FREESTANDING, RECORD, cc, exactness, on_host, script};

/// A script that records one thread's user code into `data`.
fn record(arguments: &str) -> String {
    format!("{RECORD} record data --per-thread -e intel_pt//u {arguments}")
}

/// What `--log rtit` says besides the accesses to registers.
fn events(stderr: &str) -> Vec<&str> {
    let events = stderr.lines().filter_map(|line| line.strip_prefix("rtit: cpu0 "));
    events.filter(|it| !it.starts_with("read") && !it.starts_with("write")).collect()
}

#[test]
fn rare_packets_leave_a_trace_exact() {
    let vm = Vm::new().arg("--inject=long-tnt").arg("--inject=padding").arg("--inject=cbr");
    let then = "record rare.data -e intel_pt//u ls -l / >/dev/null";
    exactness::assert_exact(&vm, "-e intel_pt//u", &["recursion", "signal", "jump_table"], then);

    let dump = script(&vm, "rare.data", "-D");
    let lines = |name| dump.lines().filter(move |line| line.contains(name));
    assert!(lines(" TNT ").count() > 100 && lines(" TNT ").all(|it| it.contains(":  02 a3")));
    assert!(lines(" PAD").count() > 500);
    let speeds = lines(" CBR ").filter_map(|line| line.split_whitespace().last());
    assert!(speeds.collect::<BTreeSet<_>>().len() > 5);
}

#[test]
fn injected_loss_is_in_the_ledger_and_in_the_trace() {
    let vm = Vm::new().arg("--inject=overflow,every=2K,count=5").arg("--stats=stats");
    let output = vm.shell(&record("ls -l / >/dev/null")).expect_status(0);
    assert!(output.stderr.contains("trace was lost: injected (5 gaps"), "{output:?}");
    let errors = script(&vm, "data", "--itrace=e");
    assert_eq!(errors.lines().count(), 5, "{errors}");
    assert!(errors.lines().all(|line| line.contains("Overflow packet")), "{errors}");
    assert_eq!(vm.stats()["loss"]["injected"]["gaps"], 5);
}

#[test]
fn a_seed_repeats_its_faults() {
    let drops = |seed: &str| {
        let vm = Vm::new().arg("--inject=pmi-drop,chance=0.5").arg("--log=rtit").arg(seed);
        let output = vm.shell(&record("-m,16K --realtime=1 gzip -1 </bin/ls >/dev/null"));
        let pmis =
            events(&output.stderr).into_iter().filter(|it| it.to_lowercase().contains("pmi"));
        let drops: Vec<_> = pmis.take(12).map(|it| it == "injected pmi-drop").collect();
        assert!(drops.len() == 12 && drops.contains(&true) && drops.contains(&false), "{drops:?}");
        drops
    };
    let first = drops("--seed=1");
    assert_eq!(first, drops("--seed=1"));
    assert_ne!(first, drops("--seed=2"));
}

fn a_stock_driver_breaks_no_rule(kernel: &str) {
    let vm = Vm::new().kernel(kernel).arg("--strict").arg("--fail-on=warn").arg("--log=rtit");
    let output = vm.shell(&record("-m,16K ls -l / >/dev/null")).expect_status(0);
    assert!(!output.stderr.contains("strict:"), "{output:?}");
    let enables = |line: &str| line.contains("write RTIT_CTL") && line.contains("pt_event_");
    assert!(output.stderr.lines().any(enables), "{output:?}");
    let events = events(&output.stderr);
    assert!(events.contains(&"PMI") && events.iter().any(|it| it.ends_with("INT")), "{events:?}");
}

/// The driver trusts its copy of the output registers, which a suspend makes wrong.
fn a_reset_in_sleep_sends_output_to_page_0(kernel: &str) {
    let vm = Vm::new().kernel(kernel).arg("--strict").arg("--fail-on=warn");
    let output = vm.arg("--inject=msr-reset").shell(&record("sleep 0.1")).expect_status(123);
    let is_report = |it: &str| it.contains("strict: output to page 0") && it.contains("pt_event_");
    assert!(output.stderr.lines().any(is_report), "{output:?}");
}

/// When it starts again after a sample, the driver notes that it traces only after it has begun to.
fn a_crash_just_after_the_start_writes_while_tracing(kernel: &str) {
    let kexec = tools(&["kexec-tools"]);
    let image = packaged(kernel);
    let vm = Vm::new()
        .kernel(kernel)
        .arg("--strict")
        .arg("--inject=nmi,after=RTIT_CTL,mask=1,in=pt_event_snapshot_aux");
    on_host(cc("exact/recursion.c", &vm.dir().join("program")).args(FREESTANDING));
    let output = vm.arg("--cmdline=crashkernel=256M unknown_nmi_panic").shell(&format!(
        "LD_LIBRARY_PATH={} {} -s -p {} --append 'panic=-1 reboot=panic_warm'
        perf record -o /tmp/data --per-thread --aux-sample \
            -e '{{intel_pt//u,page-faults/period=1/u}}' ./program",
        kexec.library_path().display(),
        kexec.path("sbin/kexec").display(),
        image.original().display(),
    ));
    let is_report = |it: &str| {
        it.contains("RTIT_STATUS was written while tracing") && it.contains("pt_handle_status")
    };
    assert!(output.stderr.lines().any(is_report), "{output:?}");
    output.expect_status(123);
}

on_both_kernels! {
    old: a_stock_driver_breaks_no_rule,
    new: a_reset_in_sleep_sends_output_to_page_0,
    slow: a_crash_just_after_the_start_writes_while_tracing,
}

#[test]
fn an_nmi_comes_at_the_very_instruction() {
    // A panic for an unknown NMI prints the registers that it interrupted.
    // Every function begins with five bytes for ftrace.
    for place in ["ksys_sync+0x0", "ksys_sync+0x5"] {
        let vm = Vm::new().kernel("6.1").arg("--cmdline=unknown_nmi_panic");
        let output = vm.arg(format!("--inject=nmi,at={place}")).run(&["sync"]).expect_status(123);
        assert!(output.stderr.contains(&format!("RIP: 0010:{place}/")), "{output:?}");
    }
}

/// The judge is a recording of the same run.
#[test]
fn a_sweep_meets_each_instruction_once() {
    let next = "grep -m1 -A1 ' pt_config_start$' /proc/kallsyms | cut -c -16";
    let bounds = Vm::shared("6.12").shell(next).success().replacen('\n', "-", 1);
    let vm = Vm::new().arg("--inject=nmi,pmi,sweep=pt_config_start");
    let vm = vm.arg(format!("--record=trace,range={}", bounds.trim_end()));
    on_host(Command::new("mkfifo").arg(vm.dir().join("silent")));
    let output =
        vm.shell(&record("bash -c 'for n in {1..80}; do read -t 0.001 <>silent; done; :'"));
    let listing = script(&vm, "trace", "--itrace=i1ie -F ip,sym");
    let ran: BTreeSet<_> = listing.lines().filter(|it| it.ends_with(" pt_config_start")).collect();
    let summary = format!("injected an NMI at {} ", ran.len());
    assert!(ran.len() >= 10 && output.stderr.contains(&summary), "{summary}\n{output:?}");
}

#[test]
fn a_function_that_is_missing_is_named() {
    let output =
        Vm::new().arg("--inject=nmi,at=no_such_function").run(&["true"]).expect_status(125);
    assert!(output.stderr.contains("has no function \"no_such_function\""), "{output:?}");
}

#[test]
fn fail_on_fires_at_its_level_and_above() {
    const WARNING: &str = "WARNING: CPU: 0 PID: 1 at f";
    const OOPS: &str = "BUG: unable to handle";
    for (level, lines, fired) in [
        ("warn", &[WARNING][..], Some(WARNING)),
        ("warn", &[OOPS], Some(OOPS)),
        ("oops", &[WARNING, OOPS], Some(OOPS)),
        ("panic", &[OOPS], None),
    ] {
        let vm = Vm::new().arg("--fail-on").arg(level);
        let status = if fired.is_some() { 123 } else { 0 };
        let logs: String = lines.iter().map(|it| format!("echo '<4>{it}' >/dev/kmsg; ")).collect();
        // A guest that is to be ended waits for that.
        let output = vm.shell(&format!("{logs}sleep {status}")).expect_status(status);
        let reported = output.stderr.lines().find_map(|it| it.split_once("--fail-on fired: "));
        assert_eq!(reported.map(|it| it.1), fired, "{output:?}");
    }
}
