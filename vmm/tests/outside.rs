//! Other people's test suites, on the software CPU. docs/internals/cpu.md gives the reason for each exception.

use std::process::Command;

use images::{Cache, Packages};

use crate::common::{Output, Vm, generic_kernel};
use crate::tracing::on_host;

/// Ends a script, since a suite can pass while the kernel complains.
const WARNINGS: &str = "! dmesg | grep -A20 -E 'WARNING|BUG|Oops'";

/// Of lines with a name and a verdict: the names that have this one.
fn with<'a>(results: &'a str, verdict: &str) -> Vec<&'a str> {
    results.lines().filter_map(|line| line.strip_suffix(verdict)).map(str::trim).collect()
}

fn run_with(package: &Packages, vm: &Vm, script: &str) -> Output {
    let script = format!("PATH={:?}:$PATH; {script}; {WARNINGS}", package.root().join("usr/bin"));
    vm.command(&["sh", "-ec", &script])
        .env("LD_LIBRARY_PATH", package.library_path())
        .output()
        .unwrap()
        .into()
}

#[test]
#[ignore = "slow: make test-all"]
fn the_kernels_x86_selftests() {
    const SOURCE: &str = "linux-source-6.12";
    // The host has no 32-bit loader, so those programs are static.
    const BUILD: &str = r#"tar -xf "$0" --strip-components=1 --wildcards '*/tools/testing/selftests' '*/tools/include' '*/arch/x86/include' '*/include/uapi'
        cat >cc <<EOF
case " \$* " in *" -m32 "*) set -- "\$@" -static -B$1/usr/lib/gcc/x86_64-linux-gnu/$(gcc -dumpversion) -B$1/usr/lib32 \
    -idirafter $1/usr/include/x86_64-linux-gnu -idirafter /usr/include/x86_64-linux-gnu;; esac
exec gcc "\$@"
EOF
        chmod +x cc; make -C tools/testing/selftests/x86 CC="$PWD/cc""#;
    let cache = Cache::for_user().unwrap();
    let archive = cache.packages(&[SOURCE]).unwrap().path(format!("usr/src/{SOURCE}.tar.xz"));
    // The cloud kernel has no 16-bit segments.
    let vm = Vm::new().kernel(generic_kernel("6.12")).arg("--cpus=2").time_limit(600);
    let multilib = cache.packages(&["gcc-multilib"]).unwrap();
    on_host(
        Command::new("sh")
            .args(["-ec", BUILD])
            .arg(archive)
            .arg(multilib.root())
            .current_dir(vm.dir()),
    );

    let script = "cd tools/testing/selftests/x86; for test in *_32 *_64; do ./$test >&2 && echo $test passed || echo $test did not; done";
    let results = vm.shell(&format!("{script}; {WARNINGS}")).success();
    assert_eq!(with(&results, "did not"), ["amx_64", "lam_64", "test_shadow_stack_64"]);
    assert!(with(&results, "passed").len() >= 45, "{results}");
}

#[test]
#[ignore = "slow: make test-all"]
fn perf_test() {
    const EXCUSED: [&str; 4] = [
        "Setup struct perf_event_attr",
        "Test dwarf unwind",
        "kernel lock contention analysis test",
        "perf record tests",
    ];
    let vm = Vm::new().arg("--cpus=2").arg("--memory=2G").time_limit(1800);
    let perf = Cache::for_user().unwrap().perf_package().unwrap();
    let script =
        format!("cd /tmp; PERF_EXEC_PATH={:?} perf test 2>&1", perf.path("usr/lib/perf-core"));
    let results = run_with(&perf, &vm, &script).success();
    let failed = with(&results, ": FAILED!");
    assert!(failed.iter().all(|name| EXCUSED.iter().any(|it| name.ends_with(it))), "{results}");
    assert!(with(&results, ": Ok").len() >= 95, "{results}");
}

#[test]
#[ignore = "slow: make test-all"]
fn stress_ng_verifies_each_stressor() {
    // It exits with 3 where the guest has no such device, and refuses what may hang a machine.
    const SCRIPT: &str = r#"cd /tmp
        for name in $(stress-ng --stressors); do
            status=0; log=$(timeout -s KILL 120 stress-ng --$name 1 -t 1 --verify 2>&1) || status=$?
            case $status:$log in
                3:* | [01]:*" skip"[!l]* | [01]:*"be skipped"* | 1:*--pathological*) echo $name skipped;;
                0:*fail:* | [!0]*) echo $name failed; echo "$log" >&2;;
                *) echo $name passed;;
            esac
        done"#;
    let package = Cache::for_user().unwrap().packages(&["stress-ng"]).unwrap();
    let vm = Vm::new().arg("--memory=3G").time_limit(3000);
    let Output { stdout, stderr, .. } = run_with(&package, &vm, SCRIPT).expect_status(0);
    println!(
        "{} passed; skipped: {:?}; failed: {:?}",
        with(&stdout, "passed").len(),
        with(&stdout, "skipped"),
        with(&stdout, "failed")
    );
    assert!(
        with(&stdout, "failed")
            .iter()
            .all(|name| ["af-alg", "cyclic", "loop", "madvise"].contains(name)),
        "{stderr}"
    );
    assert!(with(&stdout, "passed").len() >= 270, "{stdout}");
}
