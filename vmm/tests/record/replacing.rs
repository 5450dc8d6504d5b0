//! A good recording gives way only to a finished one, and nothing else is deleted.

use std::fs;
use std::io::Read;
use std::process::Stdio;

use super::{report, script};
use crate::common::Vm;
use crate::tracing::{cc, on_host};

#[test]
fn only_a_finished_recording_replaces_an_earlier_one() {
    let vm = Vm::new().arg("--record=trace,user");
    on_host(&mut cc("record/jit.c", &vm.dir().join("jit")));
    let precious = vm.write("trace", "precious");
    assert!(vm.run(&["true"]).expect_status(125).stderr.contains("is not a recording"));
    assert_eq!(vm.read("trace"), "precious");
    fs::remove_file(precious).unwrap();

    vm.run(&["./jit", "100", "2000"]).success();
    let (good, decoded) = (report(&vm, "trace"), script(&vm, "trace", "--itrace=i1ie -F ip"));
    let notes = ["trace/notes.txt", "trace/ptvmm-code/notes.txt", "trace/cpu0.txt"];
    notes.iter().for_each(|it| _ = vm.write(it, "mine"));

    let mut killed = vm.command(&["sh", "-c", "echo ready; sleep 100"]);
    let mut killed = killed.stdout(Stdio::piped()).spawn().unwrap();
    killed.stdout.as_mut().unwrap().read_exact(&mut [0; 6]).unwrap();
    killed.kill().and_then(|()| killed.wait()).unwrap();
    assert!(report(&vm, "trace") == good && report(&vm, "trace.new")["partial"].is_string());
    vm.run(&["./typo"]).expect_status(127);
    assert_eq!(report(&vm, "trace"), good);
    assert!(["trace.old", "trace.new"].iter().all(|it| !vm.dir().join(it).exists()));

    // perf finds the generated code of each where that is now.
    vm.run(&["./jit", "100", "0"]).success();
    assert!(
        report(&vm, "trace.old") == good
            && script(&vm, "trace.old", "--itrace=i1ie -F ip") == decoded
    );
    assert_eq!(script(&vm, "trace", "--itrace=e"), "");
    assert!(notes.iter().all(|it| vm.read(it) == "mine"));
}

#[test]
fn a_recording_that_the_command_deletes_fails_the_run_and_a_flight_recording_survives() {
    let vm = Vm::new().arg("--record=trace,user").arg("--flight-recorder=flight,user");
    let stderr = vm.shell("rm -r trace flight").expect_status(125).stderr;
    assert!(stderr.contains("/trace\" was deleted or moved"), "{stderr}");
    let report = report(&vm, "flight");
    assert!(report["instructions"] != 0 && report["partial"].is_null(), "{report}");
}
