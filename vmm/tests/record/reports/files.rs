//! A recording's files: old ones, unfinished ones, and outputs that would destroy them.
//!
//! `format-1/` is `guest-tests/exact/signal.c` as ptvmm 0.1.0 recorded it, less the code that is
//! outside the recording's `range`.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use serde_json::Value;

use super::{instructions_in, report, run_report};
use crate::common::{PTVMM, Vm};
use crate::tracing::on_host;

const INSTRUCTIONS: u64 = 1429;

fn with_old_recording() -> Vm {
    let (vm, fixture) = (Vm::new(), concat!(env!("CARGO_MANIFEST_DIR"), "/tests/record/format-1"));
    on_host(Command::new("cp").args(["-r", fixture]).arg(vm.dir().join("old")));
    vm
}

#[test]
fn a_recording_of_format_1_opens_whole() {
    let vm = with_old_recording();
    for name in ["old", "old/data"] {
        let report = report(&vm, name);
        let counts = ["handle_fault", "_start", "touch", "return_from_handler"]
            .map(|function| instructions_in(&report, |it| it == function));
        assert_eq!(counts, [650, 479, 200, 100]);
        assert!(report["instructions"] == INSTRUCTIONS && report["decode_errors"] == 0);
        assert_eq!(report["partial"], Value::Null);
    }
}

#[test]
fn perf_reads_a_recording_of_format_1_once_it_is_relocated() {
    let vm = with_old_recording();
    on_host(Command::new(PTVMM).args(["relocate", "old"]).current_dir(vm.dir()));
    assert_eq!(report(&vm, "old")["instructions"], INSTRUCTIONS);
    assert_eq!(
        super::script(&vm, "old", "--itrace=i1ie -F ip").lines().count() as u64,
        INSTRUCTIONS
    );
}

#[test]
fn a_recording_that_was_not_finished_is_partial() {
    let vm = with_old_recording();
    let whole = fs::read(vm.dir().join("old/data")).unwrap();
    // Its features, whose bits are at byte 72, are written last.
    let featureless = [&whole[..72], &[0; 8], &whole[80..]].concat();
    for (data, problem) in
        [(&featureless[..], "never finished"), (&whole[..whole.len() - 1], "cut short")]
    {
        vm.write("old/data", data);
        let report = report(&vm, "old");
        assert!(report["partial"].as_str().unwrap().contains(problem), "{report}");
        assert_eq!(report["instructions"], INSTRUCTIONS);
    }
    vm.write("old/data", whole);

    fs::create_dir(vm.dir().join("raw")).unwrap();
    vm.write("raw/cpu0.pt", pt::packet::PSB);
    for name in ["old", "raw"] {
        let first_line = |marker: &str| {
            vm.write(&format!("{name}/ptvmm-recording"), marker);
            let output = run_report(&vm, &[name]);
            (output.status, (output.stdout + &output.stderr).lines().next().unwrap().to_owned())
        };
        assert!(first_line("format 2\ncomplete\n").1.starts_with("trace "));
        assert!(first_line("format 2\n").1.contains("partial: the recording was never finished"));
        assert_eq!(
            first_line("format 2\nit\x1B fell\n"),
            (0, "This report is partial: it  fell.".into())
        );
        let (status, refusal) = first_line("format 3\ncomplete\n");
        assert!(status == 125 && refusal.contains("newer ptvmm"), "{refusal}");
    }
}

#[test]
fn no_output_is_an_input_or_the_other_output() {
    let vm = with_old_recording();
    let at = |name| vm.dir().join(name);
    fs::copy(at("old/data"), at("copy")).unwrap();
    fs::hard_link(at("copy"), at("hard")).unwrap();
    symlink("old/data", at("soft")).unwrap();
    symlink("new", at("dangling")).unwrap();
    let contents =
        || ["copy", "old/data", "old/ptvmm-recording"].map(|it| fs::read(at(it)).unwrap());
    let before = contents();
    for arguments in [
        "copy --flamegraph copy",
        "copy --perfetto hard",
        "old --flamegraph soft",
        "soft --perfetto old/ptvmm-recording",
        "old/data --perfetto old/ptvmm-code/files/tmp/format-1/signal",
        "old --flamegraph new --perfetto ./new",
        "old --flamegraph new --perfetto dangling",
    ] {
        run_report(&vm, &arguments.split(' ').collect::<Vec<_>>()).expect_status(2);
        assert!(contents() == before && !at("new").exists(), "{arguments}");
    }

    // Away from its directory it has no code, and so nothing to replace a picture with.
    vm.write("picture", "good");
    run_report(&vm, &["copy", "--flamegraph=picture"]).expect_status(125);
    assert_eq!(vm.read("picture"), "good");
}
