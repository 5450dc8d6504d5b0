//! However a run ends, the command's files and ptvmm's own are whole.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::symlink;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::common::{Output, PTVMM, Vm};

/// Returns once the command has printed a line.
fn started(mut command: Command) -> Child {
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(child.stdout.as_mut().unwrap()).lines().next();
    assert!(line.is_some(), "{:?}", child.wait_with_output());
    child
}

fn send(child: &Child, signal: Signal) {
    kill_process(Pid::from_child(child), signal).unwrap();
}

fn ptvmm(vm: &Vm, words: &[&str]) -> Output {
    Command::new(PTVMM).args(words).current_dir(vm.dir()).output().unwrap().into()
}

#[track_caller]
fn assert_whole(vm: &Vm, trace: &str) {
    let report = ptvmm(vm, &["report", "--json", trace]).success();
    let report: Value = serde_json::from_str(&report).unwrap();
    assert!(report["instructions"].as_u64() > Some(0) && report["partial"].is_null(), "{report}");
}

/// perf runs below a shell that SIGTERM ends at once, beside a file that stays open.
const RECORDING: &str = "exec 3> open; echo 2 >/proc/sys/kernel/kptr_restrict
    perf record -q -e intel_pt//u -- sh -c 'echo ready; while :; do sleep 0.2; done' &
    trap 'echo last >&3; exit' TERM; wait";

#[test]
fn a_signal_lets_perf_finish_and_completes_every_output() {
    assert_every_output_completes(Signal::TERM);
}

#[test]
#[ignore = "second signal: make test-all"]
fn so_does_a_hang_up() {
    assert_every_output_completes(Signal::HUP);
}

fn assert_every_output_completes(signal: Signal) {
    let vm = [
        "--flight-recorder=flight,size=1M",
        "--record=record,user",
        "--stats=stats",
        "--console=console",
    ];
    let vm = vm.into_iter().fold(Vm::new(), Vm::arg).arg("--sample=event=ptvmm:msr");
    let child = started(vm.command(&["sh", "-c", RECORDING]));
    // As timeout(1) does.
    send(&child, signal);
    send(&child, signal);
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.signal(), Some(signal.as_raw()), "{output:?}");
    assert_eq!(vm.read("open"), "last\n");
    ["perf.data", "flight", "record"].iter().for_each(|it| assert_whole(&vm, it));
    assert!(vm.stats()["samplers"][0]["samples"].as_u64() > Some(0));
    assert!(vm.read("console").ends_with("reboot: Power down\n"));
}

/// The limit doubles until the command has started within it, however slow the host is.
#[test]
fn a_timeout_lets_perf_finish() {
    for seconds in [4, 8, 16, 32, 64] {
        let vm = Vm::new().time_limit(seconds).arg("--stats=stats");
        let output = vm.run(&["sh", "-c", RECORDING]).expect_status(124);
        assert_eq!(vm.stats()["accel"], "soft");
        if output.stdout == "ready\n" {
            assert_eq!(vm.read("open"), "last\n");
            return assert_whole(&vm, "perf.data");
        }
    }
    panic!("the command never started");
}

#[test]
fn a_command_that_ignores_sigterm_is_killed_and_its_files_are_synced() {
    let vm = Vm::new();
    let script = "echo 9000 > /proc/sys/vm/dirty_writeback_centisecs; exec 3> open
        trap 'echo last >&3' TERM; trap 'echo passed on >&3; echo again' USR2
        echo ready; while :; do sleep 0.1; done 2> /dev/null";
    let mut child = started(vm.under_bash(r#"trap '' HUP; exec "$@""#, &["sh", "-c", script]));
    send(&child, Signal::HUP);
    send(&child, Signal::USR2);
    assert!(BufReader::new(child.stdout.as_mut().unwrap()).lines().next().is_some());
    send(&child, Signal::QUIT);
    let output = Output::from(child.wait_with_output().unwrap()).expect_status(128 + 3);
    assert_eq!((vm.read("open").as_str(), output.stderr.as_str()), ("passed on\nlast\n", ""));
}

#[test]
#[ignore = "waits out every grace period: make test-all"]
fn output_that_nobody_reads_does_not_hold_up_a_signal() {
    let vm = Vm::new().arg("--stats=stats");
    let script = "exec 3> open; trap 'echo last >&3' TERM; echo ready; yes >&2 & wait; wait";
    let mut child = started(vm.command(&["sh", "-c", script]));
    let stderr = child.stderr.take().unwrap();
    while rustix::io::ioctl_fionread(&stderr).unwrap() < 32 << 10 {
        std::thread::yield_now();
    }
    send(&child, Signal::TERM);
    assert_eq!(child.wait().unwrap().signal(), Some(Signal::TERM.as_raw()));
    assert_eq!((vm.read("open").as_str(), &vm.stats()["accel"]), ("last\n", &"soft".into()));
}

#[test]
fn a_guest_without_a_command_completes_its_outputs_too() {
    let vm = Vm::new().arg("--stats=stats").arg("--flight-recorder=flight");
    let vm = vm.assembled("mov dx, 0x3f8; mov al, 10; out dx, al; 1: pause; jmp 1b");
    let mut child = started(vm.command(&[]));
    send(&child, Signal::TERM);
    assert_eq!(child.wait().unwrap().signal(), Some(Signal::TERM.as_raw()));
    assert_eq!(vm.stats()["accel"], "soft");
    assert_whole(&vm, "flight");
}

#[test]
fn outputs_that_the_command_deletes_are_there_at_the_end() {
    let vm = Vm::new().arg("--stats=stats").arg("--console=logs/console");
    fs::create_dir(vm.dir().join("logs")).unwrap();
    vm.shell("rm -r stats logs").success();
    assert_eq!(vm.stats()["accel"], "soft");
    let console = vm.read("logs/console");
    assert!(console.contains("Linux version") && console.contains("Power down"), "{console}");
}

#[test]
fn an_output_may_be_named_by_its_descriptor() {
    let vm = Vm::new().arg("--stats=/dev/stdout");
    Output::from(vm.under_bash(r#""$@" > both"#, &["echo", "first"]).output().unwrap()).success();
    assert!(vm.read("both").starts_with("first\n{\n"));
}

#[test]
fn no_output_may_be_an_input_or_another_output() {
    let vm = Vm::new();
    let precious = vm.write("d", [b'x'; 4096]);
    fs::hard_link(&precious, vm.dir().join("hard")).unwrap();
    symlink("new", vm.dir().join("dangling")).unwrap();
    for options in [
        "--disk path=d --stats d",
        "--disk path=d,readonly=on --console hard",
        "--initramfs d --stats ./d",
        "--stats hard -- ./d",
        "--stats d -- true < d",
        "--console d -- true >> hard",
        "--stats d -- true 7< d",
        "--stats new --console dangling -- true",
        "--record new --stats new/stats -- true",
        "--record new --flight-recorder new.old -- true",
        "--record samples.data --sample event=cpu-clock -- true",
        "--api-socket new --stats new -- true",
    ] {
        let mut bash = Command::new("bash");
        bash.args(["-c", &format!(r#""$0" run --accel soft --timeout 60 {options}"#), PTVMM]);
        let output = Output::from(bash.current_dir(vm.dir()).output().unwrap()).expect_status(2);
        assert!(output.stderr.contains("a place of its own"), "{options}: {output:?}");
        assert_eq!(fs::read(&precious).unwrap(), [b'x'; 4096], "{options}");
        assert_eq!(fs::read_dir(vm.dir()).unwrap().count(), 3, "{options}");
    }
}

#[test]
fn good_statistics_outlive_a_run_that_fails_to_start() {
    let vm = Vm::new().arg("--stats=stats").arg("--record=no/such/place");
    vm.write("stats", "good");
    vm.run(&["true"]).expect_status(125);
    assert_eq!(vm.read("stats"), "good");
}

#[test]
fn an_interrupted_kernel_suite_still_reports() {
    let (vm, scratch) = (Vm::new(), tempfile::tempdir().unwrap());
    let mut suite = Command::new(PTVMM);
    suite.args(["test", "--accel=soft", "--jobs=1", "aux::", "flow::"]);
    suite.current_dir(vm.dir()).env("TMPDIR", scratch.path());
    let child = started(suite);
    send(&child, Signal::TERM);
    let output = Output::from(child.wait_with_output().unwrap()).expect_status(128 + 15);
    assert!(output.stdout.contains("SIGTERM has ended the run"), "{output:?}");
    assert!(output.stdout.contains(" passed, 0 failed, "), "{output:?}");
    assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 0);
}
