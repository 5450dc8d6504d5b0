//! perf's own test of Intel PT, as Debian's source package has it.

use std::process::Command;
use std::sync::LazyLock;

use crate::common::{Vm, on_both_kernels};
use crate::tracing::on_host;

const PACKAGE: &str = "linux-source-6.1";

/// The few files that it needs, which are slow to find in the whole source.
static SCRIPTS: LazyLock<std::path::PathBuf> = LazyLock::new(|| {
    let packages = images::Cache::for_user().unwrap().packages(&[PACKAGE]).unwrap();
    let directory = std::path::Path::new(env!("CARGO_TARGET_TMPDIR"));
    let members = ["tests/shell", "util/jitdump.h"].map(|it| format!("{PACKAGE}/tools/perf/{it}"));
    let archive = packages.path(format!("usr/src/{PACKAGE}.tar.xz"));
    on_host(Command::new("tar").arg("-xf").arg(archive).args(&members).current_dir(directory));
    directory.join(&members[0])
});

fn it_passes_and_skips_only_power_events_and_event_trace(kernel: &str) {
    let vm = Vm::new().kernel(kernel).arg("--cpus=2").time_limit(600);
    let output = vm.shell(&format!("sh {:?} 2>&1", SCRIPTS.join("test_intel_pt.sh"))).success();
    let (mut part, mut passed, mut skipped) = ("", 0, Vec::new());
    for line in output.lines() {
        part = line.strip_prefix("--- ").unwrap_or(part);
        passed += usize::from(line == "OK");
        skipped.extend(line.to_lowercase().starts_with("skip").then_some(part));
    }
    assert_eq!(skipped, ["Test power events ---", "Test with event_trace ---"], "{output}");
    assert!(passed >= 11, "{output}");
}

on_both_kernels!(it_passes_and_skips_only_power_events_and_event_trace);
