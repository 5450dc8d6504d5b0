//! A recording names what JITs and eBPF generate, wherever it is moved.

use std::fs;
use std::process::Command;

use super::{build, report_with};
use crate::common::{Output, PTVMM, Vm, on_both_kernels};
use crate::tracing::{on_host, perf};

fn jit_and_ebpf_code_keep_their_names_in_another_place(kernel: &str) {
    let vm = Vm::new().kernel(kernel).arg("--record=trace");
    build(&vm, "code.c", "code", &[]);
    vm.shell("./code jit; ./code bpf").success();
    let errors = |file: &str| {
        let mut script = perf();
        script.args(["script", "--itrace=e", "-i", file]).env("HOME", vm.dir());
        on_host(script.current_dir(vm.dir()))
    };
    let folded = |file: &str| {
        report_with(&vm, &[file, "--folded=folded"]);
        let mut lines = Vec::from_iter(vm.read("folded").lines().map(String::from));
        lines.sort();
        lines
    };
    let stacks = folded("trace");
    let own = |start: &str, end: &str| -> u64 {
        let leaves = stacks.iter().filter_map(|it| it.rsplit_once(';')?.1.split_once(' '));
        let named = leaves.filter(|it| it.0.starts_with(start) && it.0.ends_with(end));
        named.map(|it| it.1.parse::<u64>().unwrap()).sum()
    };
    assert_eq!([own("v1", "v1"), own("v2", "v2")], [102, 402]);
    assert!(own("bpf_prog_", "_counts") > 50 * 200);

    // As on another machine, which has neither the program nor its dump.
    let moved = "a name that is longer than the room in any record";
    on_host(
        Command::new("sh")
            .args(["-ec", r#"rm code jit-*.dump; mv trace "$0""#, moved])
            .current_dir(vm.dir()),
    );
    assert_eq!(folded(moved), stacks);
    assert!(errors(moved).contains("Failed to get instruction"));
    let relocate = |file| {
        Output::from(
            Command::new(PTVMM).args(["relocate", file]).current_dir(vm.dir()).output().unwrap(),
        )
    };
    relocate(moved).success();
    assert_eq!((errors(moved), folded(moved)), (String::new(), stacks));

    fs::create_dir(vm.dir().join("other")).unwrap();
    assert!(relocate("other").expect_status(125).stderr.contains("is not a recording"));
}

on_both_kernels!(new: jit_and_ebpf_code_keep_their_names_in_another_place);
