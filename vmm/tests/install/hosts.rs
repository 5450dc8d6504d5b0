//! Hosts that lack something.

use std::process::{Command, Stdio};

use crate::common::{Output, PTVMM, Vm, packaged, tools};

/// A mount namespace gives the host another /boot, and hides its modules.
#[test]
fn without_apt_or_curl_the_hosts_kernel_and_perf_serve() {
    const SCRIPT: &str = r#"mount -t tmpfs boot /boot; mkdir bin
        test ! -e /lib/modules || mount -t tmpfs modules /lib/modules
        ptvmm() { PATH=$PWD/bin XDG_CACHE_HOME=$PWD/cache "$PTVMM" "$@"; }
        ptvmm run --accel soft --timeout 200 /bin/true 2>no-kernel || echo $?
        ln -s "$KERNEL" /boot/vmlinuz-$(uname -r)
        ptvmm run --accel soft --timeout 200 /bin/uname -r 2>no-perf
        ln -s "$PERF" bin
        LD_LIBRARY_PATH=$LIBRARIES ptvmm test --accel soft --timeout 200 --format tap perf::pipe | grep ^ok"#;
    let (vm, perf) = (Vm::new(), tools(&["linux-perf"]));
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--mount", "sh", "-ec", SCRIPT]).current_dir(vm.dir());
    command.env("PTVMM", PTVMM).env("KERNEL", packaged("6.1").original());
    command.env("PERF", perf.path("usr/bin/perf")).env("LIBRARIES", perf.library_path());
    let stdout = Output::from(command.output().unwrap()).success();
    let lines: Vec<_> = stdout.lines().collect();
    assert!(
        lines[0] == "125" && lines[1].starts_with("6.1.") && !lines[2].contains("SKIP"),
        "{stdout}"
    );
    for (file, cure) in [("no-kernel", "--kernel"), ("no-perf", "--perf")] {
        assert!(
            vm.read(file).contains("neither apt nor curl") && vm.read(file).contains(cure),
            "{}",
            vm.read(file)
        );
    }
}

#[test]
fn a_processor_that_is_too_old_is_named_as_the_cause() {
    let qemu = tools(&["qemu-user"]);
    packaged("6.12");
    let on_an_old_processor = |arguments: &[&str]| -> Output {
        let mut command: Command = qemu.command("qemu-x86_64");
        command
            .args(["-cpu", "Nehalem", PTVMM])
            .args(arguments)
            .stdin(Stdio::null())
            .output()
            .unwrap()
            .into()
    };
    let run =
        on_an_old_processor(&["run", "--accel=soft", "--sandbox=off", "--timeout=60", "true"])
            .expect_status(125);
    for text in [run.stderr, on_an_old_processor(&["doctor"]).success()] {
        assert!(text.contains("lacks avx2") && text.contains("x86-64-v3"), "{text}");
    }
}
