//! Call stacks, as a flame graph and a timeline show them.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{build, run_report};
use crate::common::Vm;
use crate::tracing::RECORD;

/// Each function that marks a place, and its callers from `outer` on.
const PLACES: [(&str, &str); 10] = [
    ("after_signal", "signals"),
    ("after_fault", "signals"),
    ("after_siglongjmp", "signals"),
    ("after_longjmp", "recurse recurse"),
    ("in_cleanup", "exceptions throw throw throw"),
    ("after_unwinding", "exceptions"),
    ("after_swap", "coroutines"),
    ("after_jump", "jumps"),
    ("after_move", "moves"),
    ("before_rename", "renames"),
];

/// Likewise on other stacks, from their first functions on.
const COROUTINES: [(&str, &str); 3] = [
    ("in_first", "first first_inner"),
    ("in_second", "second"),
    ("in_generator", "generate generate_inner"),
];

/// The stack of each box, from the task's name to its own.
fn stacks(svg: &str) -> Vec<String> {
    let boxes = svg.split("<title>").skip(1).map(|text| {
        let number = |key| {
            text.split_once(key).unwrap().1.split('"').next().unwrap().parse::<u64>().unwrap()
        };
        let name = text.split(' ').next().unwrap().trim_end_matches(".cold");
        (number(" y=\""), number(" fg:x=\""), number(" fg:w=\""), name)
    });
    let boxes: BTreeSet<_> = boxes.collect();
    let stack = |&(y, x, ..): &(u64, u64, u64, &str)| {
        let below = boxes.iter().rev().filter(|it| it.0 >= y && (it.1..it.1 + it.2).contains(&x));
        below.skip(1).map(|it| it.3).collect::<Vec<_>>().join(" ")
    };
    boxes.iter().map(stack).collect()
}

fn assert_stacks_survive(vm: &Vm, file: &str) {
    let text = run_report(vm, &[file, "--flamegraph=graph", "--perfetto=timeline.json"]).success();
    assert!(text.starts_with("trace ") && text.contains("undecodable   none"), "{text}");
    let stacks = stacks(&vm.read("graph"));
    let only = |mark: &str| {
        let found: Vec<_> =
            stacks.iter().filter_map(|it| it.strip_suffix(&format!(" {mark}"))).collect();
        assert_eq!(found.len(), 1, "{file}: {mark} has {found:#?}");
        found[0]
    };
    // What the C library calls between these depends on its symbols.
    let (start, _) = only("before_rename").split_once(" main ").unwrap();
    let start = start.strip_prefix("stacks _start").unwrap();
    let outer = format!("_start{start} main outer");
    for (mark, callers) in PLACES {
        assert_eq!(only(mark), format!("stacks {outer} {callers}"), "{file}");
    }
    for (mark, callers) in COROUTINES {
        assert_eq!(only(mark), format!("stacks {callers}"), "{file}");
    }
    let handled = only("in_handler");
    assert!(
        handled.starts_with(&format!("stacks {outer} signals ")) && handled.ends_with(" handle")
    );
    // The name has U+FFFF, which XML forbids.
    assert_eq!(only("after_rename"), format!("a\u{FFFD} {outer} renames"), "{file}");

    let timeline: Value = serde_json::from_str(&vm.read("timeline.json")).unwrap();
    let mut calls = BTreeMap::<_, Vec<_>>::new();
    for call in timeline["traceEvents"].as_array().unwrap() {
        calls.entry(call["name"].as_str().unwrap()).or_default().push(call);
    }
    assert_eq!(calls["before_rename"][0]["args"]["comm"], "stacks");
    assert_eq!(calls["after_rename"][0]["args"]["comm"], "a\u{FFFF}");
    let span = |call: &Value| ["ts", "dur"].map(|it| call[it].as_f64().unwrap());
    for call in &calls["after_move"] {
        let holds = |outer: &&Value| {
            let ([start, length], [at, _]) = (span(outer), span(call));
            outer["pid"] == call["pid"] && (start..=start + length + 0.001).contains(&at)
        };
        assert!(calls["main"].iter().any(holds), "{file}: {call}");
    }
    let cpus: BTreeSet<_> = calls["after_move"].iter().map(|it| it["pid"].as_u64()).collect();
    assert_eq!(cpus.len(), 2);
}

fn guest(vm: Vm) -> Vm {
    let vm = vm.arg("--cpus=2").time_limit(300);
    build(&vm, "stacks", "stacks", &["-fexceptions"]);
    vm
}

#[test]
fn they_survive_every_way_out_of_a_function_in_a_recording() {
    let vm = guest(Vm::new()).arg("--record=trace");
    vm.run(&["./stacks"]).success();
    assert_stacks_survive(&vm, "trace");
}

#[test]
fn they_survive_every_way_out_of_a_function_in_perfs_files() {
    let vm = guest(Vm::shared("7.3"));
    vm.shell(&format!(
        "{RECORD} record user -m,8M -e intel_pt//u ./stacks
        record all -a --kcore -m,32M -e intel_pt// ./stacks",
    ))
    .success();
    assert_stacks_survive(&vm, "user");
    assert_stacks_survive(&vm, "all");
}
