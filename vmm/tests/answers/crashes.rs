//! Deaths by signal, oopses and panics.

use std::fs;

use object::{Object, ObjectSection};
use serde_json::{Value, json};

use super::{build, frames_in, list, marked, report_with};
use crate::common::{Vm, modules_of, on_both_kernels, packaged};
use crate::tracing::{on_host, ptvmm_report, script};

const SOURCE: &str = "crash.c";

fn names(frames: &Value) -> Vec<&str> {
    list(frames)
        .iter()
        .filter_map(|it| Some(it["name"].as_str()?.trim_end_matches(".cold")))
        .collect()
}

#[track_caller]
fn assert_is_the_null_pointer(crash: &Value) {
    let stack =
        [("load", "load"), ("dereference", "dereference"), ("run", "null"), ("main", "main")];
    assert_eq!(frames_in(&crash["stack"], SOURCE), marked(SOURCE, &stack), "{crash}");
    assert_eq!([&crash["stack"][0]["inlined"], &crash["stack"][1]["inlined"]], [true, false]);
    assert_eq!(
        [&crash["comm"], &crash["signal"], &crash["signal_name"]],
        [&json!("crash"), &json!(11), &json!("SIGSEGV")]
    );
    assert!(crash["instruction"]["text"].as_str().unwrap().starts_with("mov (%r"), "{crash}");
    let call = list(&crash["last_calls"]).last().unwrap();
    assert_eq!(call["callee"], "prepare");
    assert_eq!(
        frames_in(&json!([call["caller"]]), SOURCE),
        marked(SOURCE, &[("dereference", "call prepare")])
    );
    let lines = frames_in(&crash["last_lines"], SOURCE);
    let [prepare, load] =
        marked(SOURCE, &[("prepare", "prepare"), ("load", "load")]).try_into().unwrap();
    assert!(lines.contains(&prepare) && lines.last() == Some(&load), "{lines:?}");
}

fn each_death_by_a_signal_is_shown_and_the_flight_recorder_keeps_the_first(kernel: &str) {
    let vm = Vm::new().kernel(kernel).arg("--cpus=2").arg("--record=trace");
    let vm = vm.arg("--flight-recorder=flight,size=1M");
    build(&vm, SOURCE, "crash", &["-pthread", "-fno-stack-protector"]);
    let script_text = "ulimit -c 0; for how in handled term null thread smash wild call abort; do
        ./crash $how & echo $!; wait; done; ls -lR /usr/include/linux >/dev/null";
    let output = vm.shell(script_text).expect_status(0);
    let pids: Vec<u64> = output.stdout.lines().map(|it| it.parse().unwrap()).collect();

    let report = report_with(&vm, &["trace"]);
    let crashes = list(&report["crashes"]);
    let found: Vec<_> =
        crashes.iter().map(|it| ["pid", "signal"].map(|key| it[key].as_u64().unwrap())).collect();
    // Faults come first.
    assert_eq!(
        found,
        [(2, 11), (3, 11), (4, 11), (5, 11), (6, 11), (7, 6), (1, 15)]
            .map(|(n, signal)| [pids[n], signal])
    );
    assert_is_the_null_pointer(&crashes[0]);
    let main = ("main", "main");
    for (crash, stack) in crashes[1..].iter().zip([
        &[("load", "load"), ("dereference", "dereference")][..],
        &[("smash", "return"), ("run", "not canonical"), main],
        &[("smash", "return"), ("run", "not mapped"), main],
        &[("run", "call"), main],
        &[("recurse", "abort"), ("recurse", "recurse"), ("run", "deep"), main],
        &[("run", "term"), main],
    ]) {
        assert_eq!(frames_in(&crash["stack"], SOURCE), marked(SOURCE, stack), "{crash}");
    }
    assert!(list(&crashes[5]["stack"]).iter().any(|it| it["recursions"] == 999));
    assert_ne!(crashes[1]["tid"], crashes[1]["pid"]);
    let instructions: Vec<_> = crashes[2..6].iter().map(|it| &it["instruction"]).collect();
    assert_eq!([&instructions[0]["text"], &instructions[3]["text"]], ["ret", "syscall"]);
    assert_eq!(
        instructions[1..3],
        [&json!({"address": "0x414141", "text": null}), &json!({"address": "0x0", "text": null})]
    );
    assert!(
        frames_in(&crashes[3]["last_lines"], SOURCE)
            .contains(&marked(SOURCE, &[("smash", "smash")])[0])
    );

    let text = on_host(&mut ptvmm_report(&vm, &["trace", "--pid", &pids[2].to_string()]));
    assert!(text.starts_with(&format!("crash (pid {}) died of SIGSEGV", pids[2])), "{text}");
    assert_eq!(text.matches(" died of ").count(), 1);

    assert!(
        output.stderr.contains(&format!("ends at the crash of process {}", pids[2])),
        "{output:?}"
    );
    let flight = report_with(&vm, &["flight"]);
    assert_eq!(flight["crashes"][0]["pid"], pids[2]);
    assert_is_the_null_pointer(&flight["crashes"][0]);
    assert_eq!(script(&vm, "flight", "--itrace=e"), "");
}

on_both_kernels!(new: each_death_by_a_signal_is_shown_and_the_flight_recorder_keeps_the_first);

/// A copy of a module whose init function begins with UD2, after its call for ftrace.
fn break_module(vm: &Vm) {
    let mut bytes =
        fs::read(modules_of(&packaged("6.1")).join("kernel/drivers/net/dummy.ko")).unwrap();
    let file = object::File::parse(&bytes[..]).unwrap();
    let start = file.section_by_name(".init.text").unwrap().file_range().unwrap().0 as usize;
    bytes[start + 5..][..2].copy_from_slice(&[0x0F, 0x0B]);
    // Without the end of its signature, it is merely unsigned.
    bytes.pop();
    vm.write("broken.ko", bytes);
}

#[test]
fn an_oops_and_a_panic_are_shown_and_the_flight_recorder_prefers_the_kernels_crash() {
    let vm = Vm::new().kernel("6.1").arg("--record=trace").arg("--flight-recorder=flight,size=2M");
    build(&vm, SOURCE, "crash", &["-pthread"]);
    break_module(&vm);
    vm.shell("./crash null || insmod broken.ko || echo c >/proc/sysrq-trigger").expect_status(123);

    let report = report_with(&vm, &["trace"]);
    let crashes = list(&report["crashes"]);
    let kinds: Vec<_> = crashes.iter().map(|it| [&it["kind"], &it["comm"]]).collect();
    assert_eq!(kinds, [["signal", "crash"], ["oops", "insmod"], ["panic", "sh"]]);
    let flight = report_with(&vm, &["flight"]);
    for oops in [&crashes[1], list(&flight["crashes"]).last().unwrap()] {
        assert_eq!([&oops["instruction"]["text"], &oops["signal"]], [&json!("ud2"), &Value::Null]);
        assert_eq!(names(&oops["stack"])[1..3], ["do_one_initcall", "do_init_module"], "{oops}");
    }
    let way = ["sysrq_handle_crash", "__handle_sysrq", "write_sysrq_trigger"];
    assert_eq!(names(&crashes[2]["stack"])[..3], way);
    let call = list(&crashes[2]["last_calls"]).last().unwrap();
    assert_eq!([&call["caller"]["name"], &call["callee"]], [way[0], "panic"]);
    assert_is_the_null_pointer(&report_with(&vm, &["flight.old"])["crashes"][0]);
}
