//! perf's own test of Intel PT, as Debian's source package has it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use crate::common::{Vm, on_both_kernels};
use crate::tracing::on_host;

const PACKAGE: &str = "linux-source-6.1";

/// The few files that it needs, which are slow to find in the whole source.
static SCRIPTS: LazyLock<PathBuf> = LazyLock::new(|| {
    let packages = images::Cache::for_user().unwrap().packages(&[PACKAGE]).unwrap();
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let members = ["tests/shell", "util/jitdump.h"].map(|it| format!("{PACKAGE}/tools/perf/{it}"));
    let archive = packages.path(format!("usr/src/{PACKAGE}.tar.xz"));
    on_host(Command::new("tar").arg("-xf").arg(archive).args(&members).current_dir(directory));
    let scripts = directory.join(&members[0]);
    name_the_jitted_function(&scripts.join("test_intel_pt.sh"));
    wait_for_a_slow_host(&scripts.join("lib/waiting.sh"));
    scripts
});

/// The jitdump format puts a function's name between a record and its code. The script leaves it out,
/// and since 6.1.195 Debian's `perf inject` refuses such a record, on real hardware too.
fn name_the_jitted_function(script: &Path) {
    let mut text = std::fs::read_to_string(script).unwrap();
    for (place, name) in [
        ("total_size  = sizeof(rec) +", r#" sizeof("jitted") +"#),
        (
            "fwrite(&rec,sizeof(rec),1,f) != 1 ||",
            r#" fwrite("jitted", sizeof("jitted"), 1, f) != 1 ||"#,
        ),
    ] {
        assert_eq!(text.matches(place).count(), 1, "perf's script has changed: {place}");
        text = text.replace(place, &format!("{place}{name}"));
    }
    std::fs::write(script, text).unwrap();
}

/// The script takes five seconds without a process's start or end for a hang. In QEMU on a busy host,
/// perf needs longer to start. Each wait still fails, after five minutes.
fn wait_for_a_slow_host(library: &Path) {
    const LIMIT: &str = "|| tm_out=50\n";
    let text = std::fs::read_to_string(library).unwrap();
    assert_eq!(text.matches(LIMIT).count(), 3, "perf's script has changed");
    std::fs::write(library, text.replace(LIMIT, "|| tm_out=3000\n")).unwrap();
}

fn assert_passes(vm: &Vm) {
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

fn it_passes_and_skips_only_power_events_and_event_trace(kernel: &str) {
    assert_passes(&Vm::new().kernel(kernel).arg("--cpus=2").time_limit(600));
}

fn it_does_the_same_in_qemu(kernel: &str) {
    assert_passes(&Vm::in_qemu(kernel, "").arg("-smp").arg("2").time_limit(2400));
}

on_both_kernels! {
    slow: it_passes_and_skips_only_power_events_and_event_trace,
    slow: it_does_the_same_in_qemu,
}
