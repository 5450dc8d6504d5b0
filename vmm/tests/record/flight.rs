//! `--flight-recorder`.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use super::{account, calls, guest, number, report};
use crate::common::{Vm, on_both_kernels};

fn assert_shows_the_way_to_a_crash(vm: Vm) {
    let vm = vm.arg("--flight-recorder=flight,size=256K").arg("--cpus=2");
    let stderr = vm.shell("echo c >/proc/sysrq-trigger").expect_status(123).stderr;
    let way = [
        "ksys_write",
        "vfs_write",
        "proc_reg_write",
        "write_sysrq_trigger",
        "__handle_sysrq",
        "sysrq_handle_crash",
    ];
    assert!(stderr.replace(".cold", "").ends_with(&format!("{}\n", way.join(" > "))), "{stderr}");

    let calls = calls(&vm, "flight");
    let crasher = calls.iter().find(|call| call.calls("panic")).unwrap().tid;
    let own: Vec<_> =
        calls.iter().filter(|call| call.tid == crasher && call.kind == "call").collect();
    // The recording ends before the first instruction of `panic`. An interrupt may come first.
    assert!(own.iter().all(|call| call.from.symbol != "panic") && crasher < 1000);
    let mut back = own.iter().rev().skip_while(|call| !call.calls("panic"));
    assert!(
        way.iter().rev().all(|function| back.any(|call| call.from.symbol.starts_with(function)))
    );
    assert!(number(&account(&vm, "flight_recorder")["overwritten_bytes"]) > 0);
}

fn it_shows_the_way_from_a_system_call_to_the_crash(kernel: &str) {
    assert_shows_the_way_to_a_crash(guest(kernel, &[]));
}

on_both_kernels!(old: it_shows_the_way_from_a_system_call_to_the_crash);

#[test]
#[ignore = "slow: make test-all"]
fn a_handler_that_has_just_returned_is_not_on_the_way() {
    assert_shows_the_way_to_a_crash(guest("6.12", &["--inject=nmi,at=panic"]));
}

#[test]
fn it_is_written_on_request_and_at_the_end() {
    let vm = guest("6.12", &["--flight-recorder=flight,user,size=64K"]);
    let mut command = vm.command(&[
        "sh",
        "-c",
        "./workload calls 9000; echo ready; read _; ./workload counted 900000",
    ]);
    let mut ptvmm = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(ptvmm.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    kill_process(Pid::from_child(&ptvmm), Signal::USR1).unwrap();
    while !vm.dir().join("flight/data").exists() && ptvmm.try_wait().unwrap().is_none() {
        std::thread::sleep(Duration::from_millis(5));
    }
    drop(ptvmm.stdin.take());
    assert!(ptvmm.wait().unwrap().success());
    for (file, function) in [("flight.old", "leaf"), ("flight", "counted")] {
        let report = report(&vm, file);
        assert!(
            number(&report["trace_bytes"]) <= 64 << 10 && report["decode_errors"] == 0,
            "{report}"
        );
        assert!(
            report["functions"].as_array().unwrap()[..3].iter().any(|it| it["name"] == function),
            "{report}"
        );
    }
}

#[test]
fn it_catches_the_triple_fault_of_a_guest_that_is_not_linux() {
    let code = "mov ecx, 5; 1: call 2f; loop 1b; ud2; 2: ret";
    let vm = Vm::new().assembled(code).arg("--flight-recorder=flight").time_limit(30);
    assert!(vm.boot().expect_status(123).stderr.contains("triple fault"));
    assert_eq!(report(&vm, "flight")["instructions"], 1 + 5 * 3);
}
