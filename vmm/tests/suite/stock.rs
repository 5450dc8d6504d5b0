//! Debian's kernels pass, but for their known bugs.

use std::thread;

use super::Report;
use crate::common::{for_each_series, on_both_kernels};

const KNOWN_EVERYWHERE: [&str; 6] = [
    "aux::slow_reader",
    "faults::late_pmi_mid_ring",
    "filters::adjacent",
    "inherit::parent_of_exec",
    "restart::kexec_while_tracing",
    "samples::of_a_stream",
];
const NEEDS_FAULT_INJECTION: [&str; 3] =
    ["memory::failed_allocations", "memory::first_page", "memory::uneven"];
pub const NEEDS_PAUSE: [&str; 7] = [
    "aux::pause_and_resume",
    "pause::persists",
    "pause::refusals",
    "pause::status",
    "races::pause",
    "races::pmi_in_resume",
    "tracepoints::pause",
];

fn assert_passes(kernel: &str, cpu: &str) {
    assert_outcome(&Report::of(&["--kernel", kernel, "--cpu", cpu]), kernel, &[]);
}

/// The machine, and not the kernel, is the cause of `other_skips`.
pub fn assert_outcome(report: &Report, kernel: &str, other_skips: &[&str]) {
    report.assert_success();
    assert_eq!(known_and_skipped(report), expected(kernel, other_skips));
}

fn known_and_skipped(report: &Report) -> [Vec<String>; 2] {
    ["known_failure", "skipped"].map(|it| report.names(it))
}

fn expected<'a>(kernel: &str, other_skips: &[&'a str]) -> [Vec<&'a str>; 2] {
    let (mut known, mut skipped) =
        (KNOWN_EVERYWHERE.to_vec(), [&NEEDS_FAULT_INJECTION, other_skips].concat());
    let (major, minor) = kernel.split_once('.').unwrap();
    let series: [u32; 2] = [major, minor].map(|it| it.parse().unwrap());
    if ["6.1", "6.16"].contains(&kernel) {
        known.push("filters::overlay");
    }
    if kernel == "6.1" {
        skipped.extend(NEEDS_PAUSE);
        known.push("races::pmi_in_start");
    } else {
        known.extend(["races::pmi_in_resume", "races::sample_in_restart", "shared::one_source"]);
    }
    if series >= [6, 16] {
        // Debian's older kernels are not preemptible, and so never meet the second.
        known.extend(["aux::failed_start", "mappings::redirected_at_a_switch"]);
    }
    if ([6, 16]..[7, 2]).contains(&series) {
        known.push("shared::throttled");
    }
    if series >= [6, 18] {
        known.push("mappings::through_redirection");
    }
    // Debian has dropped their modules, and so overlayfs and KVM.
    if ["6.19", "7.0", "7.1"].contains(&kernel) {
        skipped.extend(["filters::overlay", "errata::vmx"]);
    }
    known.retain(|it| !skipped.contains(it));
    known.sort();
    skipped.sort();
    skipped.dedup();
    [known, skipped]
}

/// Most tests of the other groups need a boot of their own.
fn in_the_groups_that_share_boots(kernel: &str) {
    const OTHERS: [&str; 5] = ["errata::", "faults::", "memory::", "perf::", "restart::"];
    let exclusions = OTHERS.iter().flat_map(|it| ["--exclude", it]);
    let report = Report::of(&Vec::from_iter(["--kernel", kernel].into_iter().chain(exclusions)));
    report.assert_success();
    let mut expected = expected(kernel, &[]);
    for names in &mut expected {
        names.retain(|name| !OTHERS.iter().any(|group| name.starts_with(group)));
    }
    assert_eq!(known_and_skipped(&report), expected);
}

fn on_every_profile(kernel: &str) {
    assert_passes(kernel, "all");
}

fn under_twenty_seeds(kernel: &str) {
    for seed in 1..=20 {
        eprintln!("seed {seed}");
        assert_outcome(&Report::of(&["--kernel", kernel, &format!("--seed={seed}")]), kernel, &[]);
    }
}

fn beside_two_busy_loops(kernel: &str) {
    thread::scope(|scope| {
        let run = scope.spawn(|| assert_passes(kernel, "default"));
        let spin = || while !run.is_finished() {};
        thread::scope(|loops| {
            loops.spawn(spin);
            loops.spawn(spin);
        });
    });
}

on_both_kernels! {
    new: in_the_groups_that_share_boots,
    slow: under_twenty_seeds,
    slow: beside_two_busy_loops,
}
for_each_series!(on_every_profile);

#[test]
fn a_run_in_which_nothing_passes_fails() {
    let report = Report::of(&["--kernel=6.1", "aux::pause"]);
    assert_eq!(report.names("skipped"), ["aux::pause_and_resume"]);
    assert_eq!(report.0["success"], false);
    let without_pt = Report::of(&["--cpu=default,pt=off", "enabled_at_boot", "flow::", "errata::"]);
    assert_eq!((&without_pt.0["passed"], &without_pt.0["success"]), (&0.into(), &false.into()));
}

/// Newer kernels stop a whole group when one of its events is throttled.
#[test]
fn a_low_limit_on_samples_is_no_false_alarm() {
    let limit = "--cmdline=sysctl.kernel.perf_event_max_sample_rate=250";
    let report = Report::of(&["--kernel=7.3", limit, "samples::cycles", "samples::group"]);
    assert_eq!(report.names("passed"), ["samples::cycles", "samples::group"]);
}

#[test]
fn a_kernel_that_does_not_boot_fails_every_test_with_the_status_that_bisect_skips() {
    let report = Report::of(&["--cmdline=rdinit=/nothing", "aux::snapshot", "aux::sizes"]);
    assert!(report.0["kernel"].is_null());
    let failures = report.with("failed");
    assert_eq!(failures.len(), 2);
    assert!(
        failures.iter().all(|it| it.contains("while booting, the kernel says")),
        "{failures:?}"
    );
}

/// A kernel without PCI has no ACPI either, and no configuration may lie beside it.
#[test]
fn a_kernel_that_reaches_init_without_what_every_guest_needs_is_refused() {
    let (scratch, arguments) =
        (tempfile::tempdir().unwrap(), ["--cmdline=acpi=off", "flow::exact"]);
    let output = super::test(scratch.path(), &arguments).expect_status(125);
    assert!(output.stderr.contains("lacks CONFIG_ACPI"), "{output:?}");
}

#[test]
fn a_broken_rule_fails_a_test() {
    let failures = Report::of(&["--inject=msr-reset", "time::switch_records"]).with("failed");
    assert!(failures[0].contains("the driver breaks a rule: output to page 0"), "{failures:?}");
}
