//! Choosing tests, the user's own failures and scripts, and looking into a guest.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use super::{Report, test};
use crate::common::{Output, PTVMM, gdb};

/// It fails `aux::watermark`.
const OVERFLOWS: &str = "--inject=overflow,every=4K,skip=2";

fn script(directory: &Path, name: &str, body: &str) {
    fs::write(directory.join(name), format!("#!/bin/sh\n{body}\n")).unwrap();
    fs::set_permissions(directory.join(name), fs::Permissions::from_mode(0o755)).unwrap();
}

#[test]
fn tests_are_excluded_by_a_part_of_their_name() {
    let directory = TempDir::new().unwrap();
    let list = test(directory.path(), &["--list", "time::", "--exclude", "switch"]).success();
    assert_eq!(
        list.lines().map(|it| it.split(' ').next().unwrap()).collect::<Vec<_>>(),
        ["time::sleep", "time::bus_ratio"]
    );
    for arguments in
        [["--exclude=misspelt", "time::"], ["--exclude=::", "time::"], ["--gdb=1234", "faults::"]]
    {
        test(directory.path(), &arguments).expect_status(2);
    }
}

#[test]
fn a_listed_failure_is_known_only_with_its_reason_and_the_first_other_can_end_the_run() {
    let directory = TempDir::new().unwrap();
    let list = directory.path().join("known");
    fs::write(
        &list,
        "# ours\r\naux::watermark the workload counted\r\naux::sizes something else\r\n",
    )
    .unwrap();
    let known = format!("--known-failures={}", list.display());
    let report = Report::of(&[
        OVERFLOWS,
        &known,
        "--fail-fast",
        "aux::watermark",
        "aux::sizes",
        "aux::large",
    ]);
    let names = ["known_failure", "failed", "skipped"].map(|it| report.names(it));
    assert_eq!(names, [["aux::watermark"], ["aux::sizes"], ["aux::large"]]);
    assert!(report.0["tests"][0]["known_bug"].as_str().unwrap().ends_with("known, line 2"));
}

#[test]
fn rounds_go_on_with_further_seeds_until_one_fails() {
    let directory = TempDir::new().unwrap();
    // It fails the third time that it runs.
    script(directory.path(), "third", "echo >>rounds; [ $(wc -l <rounds) != 3 ]");
    let arguments = ["--script=third", "--seed=5", "--no-replay-log", "script::"];
    test(directory.path(), &[&arguments[..], &["--until-failure=1"]].concat()).success();
    let table = test(directory.path(), &[&arguments[..], &["--until-failure"]].concat())
        .expect_status(1)
        .stdout;
    assert!(table.contains("--seed 6 --script ./third --no-replay-log script::third\n"), "{table}");
    assert_eq!(fs::read(directory.path().join("rounds")).unwrap().len(), 3);
}

#[test]
fn scripts_are_judged_by_their_status_and_by_the_kernels_log() {
    let directory = TempDir::new().unwrap();
    let path = directory.path();
    script(path, "fails", "echo the head is wrong; exit 3");
    script(path, "passes", "test -d /sys/bus/event_source/devices/intel_pt");
    script(path, "skips", "echo no such driver; exit 4");
    script(path, "warns", "echo '<4>WARNING: made up' >/dev/kmsg");
    fs::write(path.join("notes"), "").unwrap();
    let report = Report::of(&["--script", path.to_str().unwrap(), "script::"]);
    assert_eq!(report.names("passed"), ["script::passes"]);
    assert_eq!(report.with("skipped"), ["script::skips: it skips: no such driver"]);
    let failures = [
        "script::fails: its status is 3, and should be 0: the head is wrong",
        "script::warns: the kernel says: WARNING: made up",
    ];
    assert_eq!(report.with("failed"), failures);
    assert!(test(path, &["--script=notes"]).expect_status(125).stderr.contains("chmod +x"));
}

#[test]
fn a_guest_can_be_logged_recorded_and_debugged() {
    let directory = TempDir::new().unwrap();
    let arguments = ["--log=rtit", "--record=trace,user", "--gdb=gdb.sock", "aux::large"];
    let (output, debugged) = std::thread::scope(|scope| {
        let commands = "file\ntarget remote gdb.sock\nstepi 3\nmonitor steps\ndetach";
        let debugger = scope.spawn(|| gdb(directory.path(), "/bin/true", commands));
        (
            test(directory.path(), &[&["--timeout=5m"], &arguments[..]].concat()),
            debugger.join().unwrap(),
        )
    });
    let stderr = output.expect_status(0).stderr;
    assert!(stderr.contains("target remote") && stderr.contains("write RTIT_CTL"), "{stderr}");
    assert!(debugged.contains("\n3\n"), "{debugged}");
    crate::tracing::on_host(Command::new(PTVMM).args(["report", "trace"]).current_dir(&directory));
}

/// `ptvmm doctor --check` would otherwise blame KVM for the hand-over.
#[test]
fn the_tests_that_check_kvm_enable_no_trace() {
    let directory = TempDir::new().unwrap();
    let enables = |tests: &[&str]| {
        let output = test(directory.path(), &[&["-v", "--log=rtit"], tests].concat());
        output.expect_status(0).stderr.contains("write RTIT_CTL")
    };
    assert_eq!([suite::UNTRACED_TESTS, &["time::bus_ratio"]].map(enables), [false, true]);
}

#[test]
fn a_tree_that_does_not_build_and_coverage_without_lines_give_125() {
    let directory = TempDir::new().unwrap();
    fs::write(directory.path().join(".config"), "").unwrap();
    fs::write(directory.path().join("Makefile"), "olddefconfig:\nbzImage:\n\tfalse\n").unwrap();
    for (arguments, cure) in [
        (["--kernel=.", "--build"], "make has failed"),
        (["--kernel=6.1", "--lcov=a.info"], "--symfs"),
    ] {
        let output = test(directory.path(), &arguments).expect_status(125);
        assert!(output.stdout.is_empty() && output.stderr.contains(cure), "{output:?}");
    }
}

#[test]
#[ignore = "slow: make test-all"]
fn a_race_that_a_countdown_has_found_replays() {
    let (directory, name) = (TempDir::new().unwrap(), "races::sample_in_restart");
    test(directory.path(), &["--kernel=7.3", "--fail-known", name]).expect_status(1);
    let mut replay = Command::new(PTVMM);
    replay.args([
        "replay",
        "--timeout=300",
        "-v",
        "ptvmm-failures/default/races-sample_in_restart/replay.log",
    ]);
    let replayed = Output::from(replay.current_dir(&directory).output().unwrap()).expect_status(0);
    assert!(replayed.stderr.contains("at pt_event_snapshot_aux+"), "{replayed:?}");
}
