//! A replay gives the output and the trace of its run, with nothing from outside.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::net::{Ipv4Addr, TcpStream};
use std::process::Command;

use rustix::process::Signal;

use super::{replay, replay_command};
use crate::background::{BackgroundVm, disks, free_port};
use crate::common::{Output, Vm, on_both_kernels};
use crate::snapshots::{mode, restore};
use crate::tracing::{RECORD, Recording, cc, on_host, report, script};

/// `mixed` under the guest's perf, whose trace and its hash are a part of what must be the same.
fn traced_script(event: &str) -> String {
    format!("{RECORD} record perf.data -e {event} -- ./mixed input network; sha256sum perf.data")
}

fn prepare(vm: Vm) -> Vm {
    on_host(cc("replay/mixed.c", &vm.dir().join("mixed")).arg("-pthread"));
    vm.write("input", "a file ".repeat(10_000));
    vm
}

/// Runs `mixed` with stdin, and with a client for the `port` that leads to its own.
fn run_with_inputs(vm: &Vm, mut command: Command, port: u16) -> Output {
    let stdin = File::open(vm.write("stdin", format!("typed {port}\n"))).unwrap();
    command.stdin(stdin);
    let mut guest = BackgroundVm::of(command, Vm::new(), port);
    guest.until("it listens", |it| it.vm.read("stdout").contains("listening"));
    TcpStream::connect((Ipv4Addr::LOCALHOST, port))
        .unwrap()
        .write_all(&port.to_le_bytes().repeat(50_000))
        .unwrap();
    guest.wait().expect_status(0)
}

#[track_caller]
fn assert_same(run: &Output, replayed: Output) {
    assert_eq!(
        (replayed.status, &replayed.stdout, &replayed.stderr),
        (run.status, &run.stdout, &run.stderr)
    );
}

fn threads_signals_files_the_network_and_traces_replay_exactly(kernel: &str) {
    let port = free_port();
    let vm =
        prepare(Vm::new().kernel(kernel).arg("--cpus=2").arg("--replay-log=log").arg("--net=user"));
    let vm = vm.arg(format!("--publish={port}:80"));
    let script = traced_script("intel_pt/cyc/u -e instructions/period=100000/u");
    let run = run_with_inputs(&vm, vm.command(&["sh", "-ec", &script]), port);
    assert!(Recording::read(&vm.dir().join("perf.data")).trace.len() > 100_000);
    assert_eq!(mode(&vm.dir().join("log")), 0o600);

    let elsewhere = Vm::new();
    fs::rename(vm.dir().join("log"), elsewhere.dir().join("log")).unwrap();
    drop(vm);
    // As on a host that cannot have windows.
    let mut without_windows = replay_command(&elsewhere, &["log"]);
    assert_same(&run, without_windows.env("PTVMM_WINDOWS", "never").output().unwrap().into());
    assert_eq!(elsewhere.dir().read_dir().unwrap().count(), 1);
    // This changes how the guest's code is translated, and where its time slices end.
    assert_same(&run, replay(&elsewhere, &["log", "--record=trace,user,range=0-0x7fffffffffff"]));
    let report = report(&elsewhere, "trace");
    assert!(
        report["instructions"].as_u64().unwrap() > 5_000_000
            && report["tasks"].to_string().contains("mixed"),
        "{report}"
    );
}

on_both_kernels!(old: threads_signals_files_the_network_and_traces_replay_exactly);

#[test]
#[ignore = "three traced runs: make test-all"]
fn a_crash_replays_and_so_does_the_hosts_recording() {
    let vm = Vm::new().arg("--replay-log=log").arg("--record=run").arg("--inject=pmi-delay");
    let run = vm.shell("ls / >/dev/null; echo c >/proc/sysrq-trigger").expect_status(123);
    let [first, second] = ["first", "second"].map(|name| {
        assert_same(&run, replay(&vm, &["log", "--record", name]));
        Recording::read(&vm.dir().join(name)).trace
    });
    assert!(first.len() > 100_000 && first == second, "{} and {} bytes", first.len(), second.len());
    let [run, replayed] =
        ["run", "first"].map(|it| script(&vm, it, "--itrace=be --comms ls -F ip,addr"));
    assert!(
        run.lines().count() > 10_000 && run == replayed,
        "{} and {} bytes",
        run.len(),
        replayed.len()
    );
}

#[test]
fn a_log_that_sigkill_has_cut_replays_up_to_the_cut() {
    let vm = Vm::new().arg("--replay-log=log");
    let command = vm.command(&["sh", "-c", "while :; do od -An -N8 -x /dev/urandom; done"]);
    let mut guest = BackgroundVm::of(command, vm, 0);
    guest.until("it prints", |it| !it.vm.read("stdout").is_empty());
    // Whatever is written from now on holds the first line, or comes after it.
    let size = |it: &BackgroundVm| fs::metadata(it.vm.dir().join("log")).unwrap().len();
    for _ in 0..2 {
        let before = size(&guest);
        guest.until("the log grows", |it| size(it) > before);
    }
    guest.signal(Signal::KILL);
    let (run, replayed) = (guest.wait(), replay(&guest.vm, &["log"]).expect_status(0));
    let lines = run.stdout.lines().zip(replayed.stdout.lines());
    assert!(
        lines.clone().count() > 0 && lines.into_iter().all(|it| it.0 == it.1),
        "{run:?}{replayed:?}"
    );
    assert!(replayed.stderr.contains("where its run was killed"), "{replayed:?}");
}

#[test]
#[ignore = "slow: make test-all"]
fn a_guest_with_a_disk_replays_across_a_reboot() {
    let vm = Vm::new().arg("--cpus=2").arg("--replay-log=log");
    disks::busybox(&vm.dir().join("disk.raw"));
    let mut guest = BackgroundVm::serving_from_disk(vm);
    guest.shell(
        "od -An -N8 -x /dev/urandom >/random; sync; (sleep 0.1; reboot -f) >/dev/null 2>&1 &",
    );
    guest.until("it has rebooted", |it| it.vm.read("stdout").matches("serving").count() == 2);
    guest.shell("cat /random >/dev/console; (sleep 0.1; poweroff -f) >/dev/null 2>&1 &");
    let run = guest.wait().expect_status(0);
    fs::remove_file(guest.vm.dir().join("disk.raw")).unwrap();
    assert_same(&run, replay(&guest.vm, &["log"]));
}

/// Each run starts from a snapshot, which saves its boot. Every tenth is replayed with a recording.
#[test]
#[ignore = "slow: make test-all"]
fn a_thousand_seeds_replay_exactly() {
    let vm = prepare(Vm::new().arg("--cpus=2").arg("--memory=256M").arg("--net=user"));
    let script = format!(
        "perf --version; cat mixed >/dev/null; echo ready; until [ -e go ]; do sleep 0.01; done; {}",
        traced_script("intel_pt//u")
    );
    let mut guest = BackgroundVm::start(vm, &["sh", "-ec", &script]);
    guest.until("it is ready", |it| it.vm.read("stdout").contains("ready"));
    guest.until("it is saved", |it| it.try_ctl(&["snapshot", "saved"]).status == 0);
    guest.signal(Signal::KILL);
    guest.wait();
    let (vm, mut orders) = (&guest.vm, BTreeSet::new());
    vm.write("go", "");
    for seed in 0..1000 {
        let port = free_port();
        let options = [
            "saved",
            "--replay-log=log",
            "--net=user",
            &format!("--seed={seed}"),
            &format!("--publish={port}:80"),
        ];
        let run = run_with_inputs(vm, restore(vm, &options), port);
        let replayed =
            replay(vm, &["log", "--record=trace,user"][..1 + usize::from(seed % 10 == 0)]);
        assert!(
            (&run.stdout, &run.stderr) == (&replayed.stdout, &replayed.stderr),
            "{seed}: {run:?}{replayed:?}"
        );
        orders.insert(vm.read("input.out"));
        if seed % 50 == 49 {
            eprintln!("{} seeds have replayed", seed + 1);
        }
    }
    assert!(orders.len() > 900, "{}", orders.len());
}
