//! What a failure leaves, and the formats.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use tempfile::TempDir;

use super::{Report, test};
use crate::common::{Output, PTVMM, Vm};
use crate::tracing::{on_host, perf};

/// A pass, a skip, a known failure and a failure.
const MIXED: [&str; 6] = [
    "--kernel=6.1",
    "--inject=overflow,every=4K,skip=2",
    "events::sysfs",
    "aux::pause",
    "filters::overlay",
    "aux::watermark",
];

fn mixed(options: &[&str]) -> (TempDir, String) {
    let directory = TempDir::new().unwrap();
    let output = test(directory.path(), &[options, &MIXED].concat()).expect_status(1);
    (directory, output.stdout)
}

#[test]
fn a_failure_comes_with_its_command_console_trace_and_replay_log() {
    let (directory, table) = mixed(&["--format=text"]);
    assert!(table.ends_with("1 passed, 1 failed, 1 skipped, 1 known\n"), "{table}");
    let failure = table.split_once("FAILED: aux::watermark").unwrap_or_else(|| panic!("{table}")).1;
    let detail = |label| {
        let line = failure.lines().find_map(|line| line.trim().strip_prefix(label));
        line.unwrap_or_else(|| panic!("{table}")).trim()
    };
    let console = fs::read_to_string(directory.path().join(detail("console"))).unwrap();
    assert!(console.contains("Linux version 6.1"), "{console}");

    let data = directory.path().join(detail("perf.data"));
    let mut script = perf();
    script.args(["script", "--itrace=ce", "-F", "ip", "-i"]).arg(&data);
    let calls = on_host(script.arg("--symfs").arg(data.parent().unwrap()));
    let mut errors = calls.lines().filter(|line| line.contains("error")).peekable();
    assert!(errors.peek().is_some() && errors.all(|line| line.contains("Overflow")));
    assert!(calls.lines().count() > 100_000);

    let mut replay = Command::new(PTVMM);
    replay.args(["replay", "--timeout=300", detail("replay")]).current_dir(&directory);
    let replayed = Output::from(replay.output().unwrap()).expect_status(0).stdout;
    assert!(replayed.contains(detail("reason")), "{replayed}");

    let mut again = Command::new("sh");
    again.arg("-c").arg(detail("repeat").replacen("ptvmm", PTVMM, 1)).current_dir(&directory);
    let again = Output::from(again.output().unwrap()).expect_status(1).stdout;
    assert!(again.ends_with("0 passed, 1 failed, 0 skipped, 0 known\n"), "{again}");
}

#[test]
fn tap_has_a_plan_and_directives() {
    let tap = mixed(&["--format=tap", "--no-replay-log"]).1;
    let lines: Vec<_> = tap.lines().filter(|line| !line.starts_with(' ')).collect();
    let beginnings = [
        "TAP version 13",
        "1..4",
        "ok 1 - events::sysfs on default",
        "not ok 2 - aux::watermark on default",
        "ok 3 - aux::pause_and_resume on default # SKIP needs",
        "not ok 4 - filters::overlay on default # TODO",
    ];
    assert_eq!(lines.len(), beginnings.len(), "{tap}");
    assert!(lines.iter().zip(beginnings).all(|(line, it)| line.starts_with(it)), "{tap}");
}

#[test]
fn junit_is_xml() {
    const COUNT: &str = "import sys, xml.etree.ElementTree as x
print([len(x.fromstring(sys.argv[1]).findall('.//' + t)) for t in ('testcase', 'failure', 'skipped')])";
    let xml = mixed(&["--format=junit", "--no-replay-log"]).1;
    assert_eq!(on_host(Command::new("python3").args(["-c", COUNT, &xml])), "[4, 1, 2]\n");
}

#[test]
fn a_known_bug_fails_on_request() {
    let report = Report::of(&["--kernel=6.1", "--fail-known", "filters::overlay"]);
    assert_eq!(report.names("failed"), ["filters::overlay"]);
}

#[test]
fn the_named_perf_is_the_one_that_runs() {
    let failures = Report::of(&["--perf=/bin/false", "perf::record"]).with("failed");
    assert!(failures[0].contains("\"/bin/perf\" \"record\""), "{failures:?}");

    let vm = Vm::new().arg("--perf=mine");
    let mine = vm.write("mine", "#!/bin/sh\necho mine\n");
    fs::set_permissions(mine, fs::Permissions::from_mode(0o755)).unwrap();
    assert_eq!(vm.shell("cd /; perf").success(), "mine\n");
}

#[test]
fn bad_options_are_refused_with_the_cure() {
    for (argument, status, words) in [
        ("no_such_test", 2, "--list"),
        ("--cpu=pentium", 2, "skylake"),
        ("--inject=gremlins", 2, "pmi-delay"),
        ("--kernel=./missing", 125, "missing"),
        ("--perf=./missing", 125, "missing"),
    ] {
        let output = test(TempDir::new().unwrap().path(), &[argument]).expect_status(status);
        assert!(output.stderr.contains(words), "{output:?}");
    }
}
